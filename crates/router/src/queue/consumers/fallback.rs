//! Fallback consumers, which are offered only the messages that ordinary consumers leave.

use ferrymq_jms::{Message, Selector, SelectorInput};

use crate::queue::entry::Entry;

/// What distinguishes a fallback consumer from an ordinary one.
pub(super) struct Fallback {
    /// The filter that the consumer's owner supplied. See
    /// [`Consumer::into_fallback`](super::Consumer::into_fallback).
    defers: Box<dyn Fn(&Message) -> bool + Send>,
    /// The distinct selectors of the ordinary consumers. `None` stands for one without a selector.
    ordinary_selectors: Vec<Option<Selector>>,
}

impl Fallback {
    pub(super) fn new(defers: impl Fn(&Message) -> bool + Send + 'static) -> Self {
        Self { defers: Box::new(defers), ordinary_selectors: Vec::new() }
    }

    /// Returns whether [`Self::leaves`] can be true for any message.
    pub(super) fn may_leave_any(&self) -> bool {
        !self.ordinary_selectors.is_empty()
    }

    /// Returns whether a message is left for an ordinary consumer, even one that has no room now.
    pub(super) fn leaves(&self, entry: &Entry) -> bool {
        let Some(message) = &entry.message else { return false };
        let redeliveries = entry.counts.redeliveries.into();
        let selects =
            |selector: &Selector| selector.matches(&SelectorInput::new(message, redeliveries));
        self.may_leave_any()
            && (self.defers)(message)
            && self.ordinary_selectors.iter().any(|selector| selector.as_ref().is_none_or(selects))
    }

    /// Replaces the selectors of the ordinary consumers, and returns whether they have changed.
    pub(super) fn set_ordinary_selectors(&mut self, selectors: &[Option<Selector>]) -> bool {
        let has_changed = self.ordinary_selectors != selectors;
        if has_changed {
            self.ordinary_selectors = selectors.to_vec();
        }
        has_changed
    }
}
