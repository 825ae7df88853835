//! Decides whether a bridge's message was refused because of the message or because of the target
//! broker.
//!
//! An error's code or text seldom says which, so the bridge finds out by probing. After a refusal
//! it probes the target in rounds, with a pause before each round. A round sends one message at a
//! time. It starts with the oldest message, and if that is refused it immediately tries the
//! following ones until the target accepts one.
//!
//! A target that was full or down has had the pause to recover, so it accepts either the oldest
//! message or none. If the target accepts later messages and keeps refusing the oldest, that
//! message is at fault and is dead-lettered.

use foldhash::HashMap;

use crate::heap::{self, HeapSize};
use crate::{MessageId, Tag};

/// A message is dead-lettered once a target that accepts other messages has refused it this many
/// times. A round with no other message to send counts twice, because its pause is longer.
const REFUSAL_LIMIT: u8 = 10;

/// Replaces [`REFUSAL_LIMIT`] once the target has accepted a message that it refused before. A
/// queue that several producers keep full does that, and may refuse the same message several times
/// by chance.
const ERRATIC_REFUSAL_LIMIT: u8 = 30;

/// A round ends after this many refusals that do not show whether the message or the target is at
/// fault.
const REFUSALS_PER_ROUND: usize = 16;

/// Probing starts over once the number of refused messages exceeds the bridge's window by this
/// much.
const SEARCH_DEPTH: usize = 256;

/// Orders sends in time, by the sequence number of the bridge's consumer and the delivery tag.
pub(super) type SendOrder = (u64, Tag);

/// The state of probing. It is kept when the bridge reconnects.
#[derive(Default)]
pub(super) struct Diagnosis {
    refused: HashMap<MessageId, RefusedMessage>,
    /// Probing ends once this many more messages have been accepted without a preceding refusal.
    probes_left: usize,
    last_accepted: Option<SendOrder>,
    /// The latest refusal that the target, rather than the message, may have caused.
    last_unexplained: Option<SendOrder>,
    /// The error text of the target's latest refusal.
    last_refusal: String,
    /// The size of the longest error text so far, which bounds the reasons in `refused`.
    longest_refusal: usize,
    /// Whether, since the last dead letter, the target has accepted a message that it refused
    /// before.
    is_erratic: bool,
    round: Round,
    /// A refused message that was last sent before the round with this number is due for a retry.
    retry_from_round: u64,
    consumers: u64,
}

impl HeapSize for Diagnosis {
    fn heap_size(&self) -> usize {
        let table = heap::hash_table::<(MessageId, RefusedMessage)>(self.refused.capacity());
        let reasons = self.refused.len() * heap::allocation(self.longest_refusal);
        table + reasons + self.last_refusal.heap_size()
    }
}

/// A message that the target has refused, and that may be at fault.
struct RefusedMessage {
    last_round: u64,
    refusals: u8,
    /// The target's error text. It is set once the message is known to be at fault.
    dead_letter_reason: Option<String>,
}

/// One round of probing.
#[derive(Default)]
struct Round {
    number: u64,
    has_refusal: bool,
    unexplained_refusals: usize,
    /// Whether the round continues on the next connection if the current one closes now.
    resumes: bool,
    is_over: bool,
}

/// What the bridge does with a message while it is probing.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Send,
    /// Leaves the message unsettled, and continues with the next one.
    Skip,
    /// Dead-letters the message, with the target's error text as the reason.
    DeadLetter(String),
}

impl Diagnosis {
    /// Returns whether messages must be sent one at a time.
    pub(super) fn is_probing(&self) -> bool {
        self.probes_left > 0
    }

    /// Returns whether the bridge must pause before it sends another message.
    pub(super) fn is_round_over(&self) -> bool {
        self.round.is_over
    }

    pub(super) fn last_refusal(&self) -> &str {
        &self.last_refusal
    }

    /// Returns the sequence number for a new consumer, which is the first part of a [`SendOrder`].
    pub(super) fn next_consumer(&mut self) -> u64 {
        self.consumers += 1;
        self.consumers
    }

    /// Chooses what to do with the next message of a round.
    pub(super) fn step(&mut self, id: MessageId) -> Step {
        let is_retried = !self.round.has_refusal || self.accepts_others();
        let Some(message) = self.refused.get_mut(&id) else { return Step::Send };
        if let Some(dead_letter_reason) = message.dead_letter_reason.take() {
            self.refused.remove(&id);
            self.is_erratic &= !self.refused.is_empty();
            if self.refused.is_empty() {
                self.stop_probing();
            }
            return Step::DeadLetter(dead_letter_reason);
        }
        let is_due = is_retried || message.last_round < self.retry_from_round;
        if is_due && message.last_round < self.round.number { Step::Send } else { Step::Skip }
    }

    /// Records that the target accepted a message that was sent while not probing.
    #[inline]
    pub(super) fn on_accepted(&mut self, order: SendOrder) {
        self.last_accepted = self.last_accepted.max(Some(order));
    }

    /// Records that the target accepted a message that was sent while probing.
    pub(super) fn on_probe_accepted(&mut self, id: MessageId, order: SendOrder) {
        if self.refused.contains_key(&id) {
            // The target accepted a message that it refused before, so its other refusals prove
            // nothing either.
            self.is_erratic = true;
            self.stop_probing();
        } else if self.round.has_refusal {
            self.on_accepted(order);
            self.round.is_over = true;
        } else if self.probes_left > 1 {
            self.probes_left -= 1;
        } else {
            self.stop_probing();
        }
    }

    /// Records that the target refused a message with the error text `reason`. `window` is the most
    /// messages that the bridge has in flight.
    pub(super) fn on_refused(
        &mut self,
        id: MessageId,
        order: SendOrder,
        reason: &str,
        window: usize,
    ) {
        self.probe(1);
        reason.clone_into(&mut self.last_refusal);
        self.longest_refusal = self.longest_refusal.max(reason.len());
        if says_full(reason) {
            self.refused.clear();
            self.round.is_over = true;
            return;
        }
        let is_message_at_fault = self.accepts_others() && self.refused.contains_key(&id);
        let new = RefusedMessage { last_round: 0, refusals: 0, dead_letter_reason: None };
        let message = self.refused.entry(id).or_insert(new);
        message.last_round = self.round.number;
        if is_message_at_fault {
            message.refusals = message.refusals.saturating_add(1);
            let limit = if self.is_erratic { ERRATIC_REFUSAL_LIMIT } else { REFUSAL_LIMIT };
            message.dead_letter_reason = (message.refusals >= limit).then(|| reason.into());
        } else {
            self.last_unexplained = self.last_unexplained.max(Some(order));
            self.round.unexplained_refusals += 1;
        }
        self.round.has_refusal = true;
        self.round.resumes = true;
        self.round.is_over |= self.round.unexplained_refusals >= REFUSALS_PER_ROUND;
        if self.refused.len() > window + SEARCH_DEPTH {
            self.refused.clear();
            self.round.is_over = true;
        }
    }

    /// Makes the bridge send the next `count` messages one at a time, so that a refusal can be
    /// attributed to one message.
    pub(super) fn probe(&mut self, count: usize) {
        self.probes_left = self.probes_left.max(count);
    }

    /// Makes the bridge pause before it sends another message.
    pub(super) fn end_round(&mut self) {
        self.round.is_over = true;
    }

    /// Records that the source has no more messages to try. The round does not wait for a new
    /// message: the target might recover in the meantime, and its accepting that message would then
    /// prove nothing.
    pub(super) fn on_source_empty(&mut self) {
        if self.round.has_refusal {
            if self.accepts_others() {
                for message in self.refused.values_mut() {
                    message.refusals = message.refusals.saturating_add(1);
                }
            }
            self.retry_from_round = self.round.number + 1;
            self.round.is_over = true;
        } else {
            self.stop_probing();
        }
    }

    /// Records that the connection closed. Returns whether the round continues on the next
    /// connection.
    pub(super) fn on_disconnected(&mut self) -> bool {
        let resumes = std::mem::take(&mut self.round.resumes) && !self.round.is_over;
        if !resumes {
            self.round = Round { number: self.round.number + 1, ..Round::default() };
        }
        resumes
    }

    /// Returns whether the target has accepted a message that was sent after the first refusal of
    /// every refused message.
    fn accepts_others(&self) -> bool {
        self.last_accepted > self.last_unexplained
    }

    fn stop_probing(&mut self) {
        let round = Round { number: self.round.number, ..Round::default() };
        let Self { consumers, is_erratic, .. } = *self;
        *self = Self { round, consumers, is_erratic, ..Self::default() };
    }
}

/// Returns whether the error text says that the target is full. A nearly full queue still accepts a
/// smaller message, which would wrongly put the blame on the larger one, so the bridge tries no
/// other message after such an error.
fn says_full(reason: &str) -> bool {
    reason.contains("is full") || reason.contains("for room")
}
