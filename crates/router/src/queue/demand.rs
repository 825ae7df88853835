//! The demand query: how many more messages a queue's consumers could take than the queue has.

use ferrymq_jms::{Conversion, Selector};

/// A selector's text and whether it converts all strings, or `None` for no selector. Selectors with
/// equal keys match the same messages.
pub(crate) type SelectorKey = Option<(Box<str>, bool)>;

/// The demand of all ordinary consumers of a queue that have the same selector.
#[derive(Default)]
pub(crate) struct Demand {
    /// How many more messages the consumers have room for, and do not find in the queue.
    pub room: usize,
    /// How many deliveries the consumers have settled since they attached.
    pub settled: u64,
    /// The size of the backlog if the consumers have no room, and otherwise zero.
    pub waiting: usize,
}

/// Decides when an observer must be told to query the demand again. The observer is told once
/// after each query, so a busy queue costs it little.
#[derive(Default)]
pub(super) struct DemandWatch {
    /// Whether the observer has been told since its last query.
    is_notified: bool,
    /// Whether the last query found any consumer.
    had_consumers: bool,
}

impl DemandWatch {
    /// Returns whether the observer must be told of a change. A queue that `is_of_interest` neither
    /// now nor at the last query has nothing to tell.
    pub(super) fn take_change(&mut self, is_of_interest: bool) -> bool {
        (is_of_interest || self.had_consumers) && !std::mem::replace(&mut self.is_notified, true)
    }

    pub(super) fn record_query(&mut self, has_consumers: bool) {
        (self.is_notified, self.had_consumers) = (false, has_consumers);
    }

    /// Lets the observer be told once more, even if it has not queried since it was last told.
    pub(super) fn rearm(&mut self) {
        self.is_notified = false;
    }
}

/// Returns the [`SelectorKey`] of an optional selector.
pub(crate) fn selector_key(selector: Option<&Selector>) -> SelectorKey {
    selector
        .map(|selector| (selector.text().into(), selector.conversion() == Conversion::AllStrings))
}
