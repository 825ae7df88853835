//! Renders the settings in force on a queue, and what is wrong with the settings file.

use ferrymq_router::manage::{QueueRef, SettingInForce, SettingSource, SettingValue};
use maud::{Markup, html};

use super::format::{clip, count, size};
use super::urls::Link;
use super::widgets::code;
use crate::reload::ReloadState;

/// Renders each setting with its source. A limit that nothing has set is left out.
pub(super) fn settings_card(settings: &[SettingInForce]) -> Markup {
    let rows = settings.iter().filter_map(|setting| {
        let is_set = setting.source != SettingSource::Default;
        Some((setting, value(setting).or_else(|| is_set.then(|| html! { "none" }))?))
    });
    html! {
        section #settings .card {
            div.toolbar { h2 { "Settings in force" } }
            div #settings-rows .rows data-live {
                table {
                    thead { tr { th { "Setting" } th { "Value" } th { "From" } } }
                    tbody {
                        @for (setting, value) in rows {
                            tr data-key=(setting.name) {
                                td { (code(setting.name)) } td { (value) } td { (source(setting)) }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Renders a notice for each way in which the settings in force differ from their file.
pub(super) fn reload_notices(state: &ReloadState) -> Markup {
    html! {
        @if let Some(why) = &state.error {
            p.callout.bad {
                b { "The settings file was refused, and the earlier settings stay in force. " }
                (clip(why, 2000))
            }
        }
        @if !state.needs_restart.is_empty() {
            p.callout.warning {
                b { "These settings need a restart. " } (code(&state.needs_restart.join(", ")))
            }
        }
    }
}

fn value(setting: &SettingInForce) -> Option<Markup> {
    let text = match &setting.value {
        SettingValue::Count(number) => count((*number)?),
        SettingValue::Size(bytes) => size((*bytes)?),
        SettingValue::Time(time) => humantime::format_duration((*time)?).to_string(),
        SettingValue::Text(text) => clip(text.as_ref()?, 200),
        SettingValue::Flag(is_on) => if *is_on { "on" } else { "off" }.into(),
        // The default dead-letter queue has no page until it gets its first message.
        SettingValue::Queue(name) if setting.source == SettingSource::Default => {
            clip(name.as_ref()?, 200)
        }
        SettingValue::Queue(name) => {
            let name = name.as_ref()?;
            let link = Link::queue(&QueueRef::Queue(name.clone()));
            return Some(html! { a href=(link) { (clip(name, 200)) } });
        }
    };
    Some(html! { (text) })
}

fn source(setting: &SettingInForce) -> Markup {
    html! {
        @match &setting.source {
            SettingSource::Default => span.muted { "Default" },
            SettingSource::Policy { pattern, line } => {
                "Policy " (code(pattern)) " at line " (line)
            },
            SettingSource::Client => "A client",
            SettingSource::Operator => "An operator",
        }
    }
}
