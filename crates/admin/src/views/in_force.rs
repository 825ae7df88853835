//! The settings that are in force on a queue or subscription.

use ferrymq_router::manage::{SettingInForce, SettingSource, SettingValue};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::settings::millis;

/// Every setting that applies to a queue or subscription.
#[derive(Serialize, ToSchema)]
pub(crate) struct SettingList {
    items: Vec<SettingView>,
}

/// The value of one setting, and where it came from.
#[derive(Serialize, ToSchema)]
#[schema(as = SettingInForce)]
struct SettingView {
    /// The setting's key. That of a length of time ends in `_ms`.
    name: String,
    /// A number, a text or a boolean, or null if there is no such limit, queue or type.
    value: Value,
    /// `default`, `policy`, `client` for a client's declaration, or `operator` for a `PUT`.
    source: &'static str,
    /// The pattern of the policy that is the source.
    pattern: Option<String>,
    /// The line of the settings file on which that policy begins.
    line: Option<usize>,
}

impl From<Vec<SettingInForce>> for SettingList {
    fn from(settings: Vec<SettingInForce>) -> Self {
        Self { items: settings.into_iter().map(SettingView::from).collect() }
    }
}

impl From<SettingInForce> for SettingView {
    fn from(SettingInForce { name, value, source }: SettingInForce) -> Self {
        let (unit, value) = match value {
            SettingValue::Count(number) | SettingValue::Size(number) => ("", number.into()),
            SettingValue::Time(time) => ("_ms", time.map(millis).into()),
            SettingValue::Text(text) | SettingValue::Queue(text) => ("", text.into()),
            SettingValue::Flag(is_on) => ("", is_on.into()),
        };
        let (source, policy) = match source {
            SettingSource::Default => ("default", None),
            SettingSource::Policy { pattern, line } => ("policy", Some((pattern, line))),
            SettingSource::Client => ("client", None),
            SettingSource::Operator => ("operator", None),
        };
        let (pattern, line) = policy.unzip();
        Self { name: [name, unit].concat(), value, source, pattern, line }
    }
}
