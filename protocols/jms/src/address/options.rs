//! The options at the end of an address, as in `orders?consumer.priority=5&ring-size=100`. Those
//! that begin with `consumer.` are ActiveMQ Classic's, and the others are Artemis's.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::heap::{self, HeapSize};
use crate::{
    Access, Conversion, Flow, Kind, Limits, Overflow, QueueSettings, Refusal, Selector,
    StartPosition, Subscribe,
};

/// Options that tune another broker's internals, and change no delivery whatever their value.
const WITHOUT_EFFECT: [&str; 5] = [
    "consumer.dispatchAsync",
    "consumer.noRangeAcks",
    "consumer.optimizedAcknowledge",
    "auto-delete-delay",
    "durable",
];

/// Options that are supported with only one value, which describes what every queue does anyway.
const FIXED: [(&str, &str); 14] = [
    ("auto-delete-message-count", "0"),
    ("auto-create-address", "true"),
    ("consumer.browser", "false"),
    ("consumers-before-dispatch", "0"),
    ("delay-before-dispatch", "-1"),
    ("enabled", "true"),
    ("group-buckets", "-1"),
    ("group-rebalance", "false"),
    ("group-rebalance-pause-dispatch", "false"),
    ("last-value", "true"),
    ("last-value-key", "_AMQ_LVQ_NAME"),
    ("max-consumers", "-1"),
    ("non-destructive", "false"),
    ("purge-on-no-consumers", "false"),
];

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Options {
    /// The kind of destination that a name without a prefix means.
    pub(super) routing_type: Option<Kind>,
    /// Whether the queue is to be removed once it is empty and unused. Every queue is, but a
    /// durable subscription is not.
    pub(super) auto_delete: bool,
    pub(super) settings: QueueSettings,
    priority: i32,
    exclusive: bool,
    retroactive: bool,
    no_local: bool,
    selector: Option<Box<str>>,
    prefetch: Option<usize>,
    /// The most messages that wait for a non-durable subscriber, which loses the oldest.
    pending_limit: Option<u64>,
}

impl Options {
    /// Parses the text after the `?`. An error continues a sentence that begins with the address.
    pub(super) fn parse(query: &str) -> Result<Self, String> {
        let mut options = Self::default();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            // Both brokers decode a value as they would a field of an HTML form.
            let value = value.replace('+', " ");
            let value = percent_decode_str(&value).decode_utf8().or(Err("is not UTF-8".into()));
            value
                .and_then(|value| options.set(name, &value))
                .map_err(|problem| format!("has the option {name:?}, which {problem}"))?;
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "consumer.priority" | "consumer-priority" => self.priority = number(value)?,
            "consumer.exclusive" => self.exclusive |= boolean(value)?,
            "exclusive" if boolean(value)? => {
                (self.exclusive, self.settings.single_active_consumer) = (true, Some(true));
            }
            "exclusive" => {}
            "consumer.retroactive" => self.retroactive = boolean(value)?,
            "consumer.noLocal" => self.no_local = boolean(value)?,
            "consumer.selector" if self.selector.is_some() => return Err("is repeated".into()),
            "consumer.selector" => self.selector = Some(value.into()),
            "consumer.prefetchSize" => self.prefetch = Some(number(value)?),
            "consumer.maximumPendingMessageLimit" => {
                let limit = u64::try_from(number::<i64>(value)?).ok();
                self.pending_limit = limit.filter(|limit| *limit > 0);
            }
            "ring-size" => match number::<i64>(value)? {
                -1 => {}
                size @ 1.. => keep_newest(&mut self.settings, size.unsigned_abs()),
                _ => return Err("must be positive, or -1 for no limit".into()),
            },
            "auto-delete" => self.auto_delete = boolean(value)?,
            "routing-type" => {
                self.routing_type = Some(match &*value.to_ascii_uppercase() {
                    "ANYCAST" => Kind::Queue,
                    "MULTICAST" => Kind::Topic,
                    _ => return Err("must be ANYCAST or MULTICAST".into()),
                });
            }
            _ if WITHOUT_EFFECT.contains(&name) => {}
            _ => match FIXED.iter().find(|(known, _)| *known == name) {
                Some((_, only)) if value == *only || value.to_ascii_lowercase() == *only => {}
                Some((_, only)) => return Err(format!("is supported only with the value {only}")),
                None => return Err("is not supported".into()),
            },
        }
        Ok(())
    }

    /// Returns the heap memory of the options, including the `Arc` that holds them.
    pub(super) fn memory_size(&self) -> usize {
        heap::allocation(heap::ARC_HEADER + size_of::<Self>()) + self.selector.heap_size()
    }
}

impl Subscribe {
    /// Moves the options of the request's address into its other fields. A priority, start position
    /// or setting that the request already has takes precedence, and two selectors both apply.
    pub fn with_address_options(mut self, limits: &Limits) -> Result<Self, Refusal> {
        let Some(options) = self.address.options.take() else { return Ok(self) };
        if self.priority == 0 {
            self.priority = options.priority;
        }
        if options.exclusive && self.access == Access::Competing {
            self.access = Access::Exclusive;
        }
        self.no_local |= options.no_local;
        if let Some(text) = &options.selector {
            self.selector = Selector::narrow(self.selector, text, Conversion::Untyped, limits)?;
        }
        // A consumer that grants credit decides its own prefetch.
        if let (Flow::Prefetch { messages, .. }, Some(size)) = (&mut self.flow, options.prefetch) {
            *messages = size.max(1);
        }
        if let Some(size) = options.settings.max_messages {
            keep_newest(&mut self.settings, size);
        }
        // As in Classic, the remaining options have no effect on a queue.
        let has_topic = self.address.targets().iter().any(|one| one.destination.kind().is_topic());
        if options.retroactive
            && has_topic
            && self.start == StartPosition::Next
            && !self.has_own_start
        {
            self.start = StartPosition::First;
        }
        if self.address.is_topics() {
            let is_durable = self.named.as_ref().is_some_and(|named| named.durable);
            if let Some(limit) = options.pending_limit.filter(|_| !is_durable) {
                keep_newest(&mut self.settings, limit);
            }
        }
        Ok(self)
    }
}

/// Limits a queue to its newest `size` messages, unless it already has a limit.
fn keep_newest(settings: &mut QueueSettings, size: u64) {
    if settings.max_messages.is_none() {
        settings.max_messages = Some(size);
        settings.overflow.get_or_insert(Overflow::DropOldest);
    }
}

fn number<T: FromStr>(value: &str) -> Result<T, String> {
    value.trim().parse().or(Err("must be a whole number within its range".into()))
}

fn boolean(value: &str) -> Result<bool, String> {
    value.trim().to_ascii_lowercase().parse().or(Err("must be true or false".into()))
}
