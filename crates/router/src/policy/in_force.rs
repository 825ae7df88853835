//! The settings that are in force on one queue, and where each came from.

use std::time::Duration;

use bytesize::ByteSize;
use ferrymq_jms::{Destination, Kind, Overflow, QueueSettings};

use super::{Policies, Policy, PolicyRule};

/// One setting of a queue or subscription.
#[derive(Clone, Debug)]
pub struct SettingInForce {
    /// The setting's key in a policy, or its name among a queue's own settings.
    pub name: &'static str,
    /// The value that applies now.
    pub value: SettingValue,
    /// What gave the setting that value.
    pub source: SettingSource,
}

/// The value of a setting. `None` means that there is no such limit, queue or type.
#[derive(Clone, Debug, PartialEq)]
pub enum SettingValue {
    /// A number of messages, failures or ids.
    Count(Option<u64>),
    /// A number of bytes.
    Size(Option<u64>),
    /// A length of time.
    Time(Option<Duration>),
    /// A keyword or a content type.
    Text(Option<String>),
    /// The bare name of a queue.
    Queue(Option<String>),
    /// A setting that is on or off.
    Flag(bool),
}

/// What gave a setting its value.
#[derive(Clone, Debug, PartialEq)]
pub enum SettingSource {
    /// Nothing has set it.
    Default,
    /// A `[[policy]]` table of the settings file.
    Policy {
        /// The table's pattern that matches the destination.
        pattern: String,
        /// The line on which the table begins.
        line: usize,
    },
    /// A client declared it for this queue.
    Client,
    /// An operator set it for this queue.
    Operator,
}

/// A setting's name, its value in a policy, and whether a rule sets it.
type Row = (&'static str, fn(&Policy) -> SettingValue, fn(&PolicyRule) -> bool);

#[rustfmt::skip]
const ROWS: &[Row] = {
    use SettingValue::{Flag, Text, Time};
    &[
        ("max_messages", |policy| count(policy.max_messages), |rule| rule.max_messages.is_some()),
        ("max_bytes", |policy| size(policy.max_bytes), |rule| rule.max_bytes.is_some()),
        ("overflow", |policy| overflow(policy.overflow), |rule| rule.overflow.is_some()),
        ("message_ttl", |policy| Time(policy.message_ttl), |rule| rule.message_ttl.is_some()),
        ("default_ttl", |policy| Time(policy.default_ttl), |rule| rule.default_ttl.is_some()),
        ("expiry_queue", |policy| queue(&policy.expiry_queue), |rule| rule.expiry_queue.is_some()),
        ("dead_letter_queue", |policy| queue(&policy.dead_letter_queue), |_| false),
        ("max_failures", |policy| count(Some(policy.max_failures.into())),
            |rule| rule.max_failures.is_some()),
        ("retry_delay", |policy| Time(Some(policy.retry_delay)), |rule| rule.retry_delay.is_some()),
        ("max_retry_delay", |policy| Time(Some(policy.max_retry_delay)),
            |rule| rule.max_retry_delay.is_some()),
        ("ack_timeout", |policy| Time(Some(policy.ack_timeout).filter(|time| !time.is_zero())),
            |rule| rule.ack_timeout.is_some()),
        ("single_active_consumer", |policy| Flag(policy.single_active_consumer), |_| false),
        ("expires_after", |_| Time(None), |_| false),
        ("idle_timeout", |policy| Time(Some(policy.idle_timeout)),
            |rule| rule.idle_timeout.is_some()),
        ("default_content_type", |policy| Text(policy.default_content_type.clone()),
            |rule| rule.default_content_type.is_some()),
        ("duplicate_window", |policy| count(Some(policy.duplicate_window)),
            |rule| rule.duplicate_window.is_some()),
        ("duplicate_timeout", |policy| Time(Some(policy.duplicate_timeout)),
            |rule| rule.duplicate_timeout.is_some()),
        ("retain_messages", |policy| count(policy.retention.messages),
            |rule| rule.retain_messages.is_some()),
        ("retain_bytes", |policy| size(policy.retention.bytes), |rule| rule.retain_bytes.is_some()),
        ("retain_for", |policy| Time(policy.retention.age), |rule| rule.retain_for.is_some()),
    ]
};

impl Policies {
    /// Returns every setting of a queue that has the policy of `destination`. `own` are the queue's
    /// own settings, and `declared` those that clients last declared.
    pub(crate) fn in_force(
        &self,
        destination: &Destination,
        own: &QueueSettings,
        declared: &QueueSettings,
    ) -> Vec<SettingInForce> {
        let (mut policy, rules) = self.steps(destination);
        let default = |(name, value_in, _): &Row| SettingInForce {
            name,
            value: value_in(&policy),
            source: SettingSource::Default,
        };
        let mut all: Vec<_> = ROWS.iter().map(default).collect();
        for rule in &rules {
            policy = rule.apply(policy);
            for (setting, (_, value_in, is_set_by)) in all.iter_mut().zip(ROWS) {
                // A rule's `retry_delay` can raise the maximum without naming it.
                if is_set_by(rule) || setting.value != value_in(&policy) {
                    (setting.value, setting.source) = (value_in(&policy), rule.source(destination));
                }
            }
        }
        let (policy, own_names) = (policy.with_settings(own), own.names());
        let by_operator = own.clone().differing_from(declared).names();
        for (setting, (name, value_in, _)) in all.iter_mut().zip(ROWS) {
            let own_name = if *name == "expiry_queue" { "dead_letter_queue" } else { name };
            if own_names.contains(&own_name) {
                setting.value = match own_name {
                    "expires_after" => SettingValue::Time(own.expires_after),
                    _ => value_in(&policy),
                };
                setting.source = match by_operator.contains(&own_name) {
                    true => SettingSource::Operator,
                    false => SettingSource::Client,
                };
            }
        }
        all
    }
}

impl PolicyRule {
    fn source(&self, destination: &Destination) -> SettingSource {
        let pattern = match destination.kind() {
            Kind::Topic => self.topics.as_ref().map(|pattern| pattern.0.name()),
            _ => self.queues.as_ref().map(|pattern| pattern.0.name()),
        };
        SettingSource::Policy { pattern: pattern.unwrap_or_default().into(), line: self.line }
    }
}

fn count(count: Option<usize>) -> SettingValue {
    SettingValue::Count(count.map(|count| count as u64))
}

fn size(size: Option<ByteSize>) -> SettingValue {
    SettingValue::Size(size.map(|size| size.0))
}

fn queue(queue: &Option<Destination>) -> SettingValue {
    SettingValue::Queue(queue.as_ref().map(|queue| queue.name().into()))
}

fn overflow(overflow: Overflow) -> SettingValue {
    let keyword = if overflow == Overflow::Refuse { "refuse" } else { "drop-oldest" };
    SettingValue::Text(Some(keyword.into()))
}
