//! Decides whether a refusal is the fault of the message or of the target.
//!
//! An error's code or text seldom says which, so the bridge finds out by trying. After a refusal it
//! probes the target in rounds, with a pause before each. A round sends one message at a time: first
//! the oldest, and directly after its refusal those behind it, until one is accepted.
//!
//! A target that was full or down has had the pause to recover, so it accepts the oldest message or
//! none. A target that accepts a later message and goes on refusing the oldest objects to that
//! message, which is then dead-lettered.

use foldhash::HashMap;

use crate::{MessageId, Tag};

/// A message is dead-lettered once it has been refused this often by a target that accepts others.
/// A round in which there is no other message to send counts twice, since its pause is longer.
const STRIKES: u8 = 10;

/// The same for a target that has accepted a message which it had refused. A queue that several
/// producers keep full does that, and may refuse one message several times by chance.
const STRIKES_IF_ERRATIC: u8 = 30;

/// A round ends after this many refusals that say nothing about whose fault they are.
const REFUSALS_PER_ROUND: usize = 16;

/// Probing looks past at most this many refused messages more than the bridge's window holds.
const SEARCH_DEPTH: usize = 256;

/// When a message was sent: the number of the bridge's consumer, and the tag of the delivery.
pub(super) type SendOrder = (u64, Tag);

/// What the refusals so far have shown. It outlives the bridge's connections.
#[derive(Default)]
pub(super) struct Diagnosis {
    suspects: HashMap<MessageId, Suspect>,
    /// Probing ends once this many messages have been accepted with no refusal before them.
    probes_left: usize,
    last_accepted: Option<SendOrder>,
    /// The last refusal that the target itself may have caused.
    last_unexplained: Option<SendOrder>,
    /// The target's words for its last refusal.
    last_refusal: String,
    /// Since the last dead letter, the target has accepted a message that it had refused.
    is_erratic: bool,
    round: Round,
    /// A suspect that was last sent before this round is due to be sent again.
    sweep_start: u64,
    consumers: u64,
}

/// A message that the target has refused.
struct Suspect {
    last_round: u64,
    strikes: u8,
    /// The target's words, once it is certain that the message is at fault.
    verdict: Option<String>,
}

#[derive(Default)]
struct Round {
    number: u64,
    has_refusal: bool,
    unexplained_refusals: usize,
    /// If the connection ends now, the round goes on in the next one.
    resumes: bool,
    is_over: bool,
}

/// What to do with a message while probing.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Send,
    /// Keep it unsettled, and go on to the next.
    Skip,
    /// Dead-letter it with these words of the target's.
    DeadLetter(String),
}

impl Diagnosis {
    /// Whether messages must go one at a time.
    pub(super) fn is_probing(&self) -> bool {
        self.probes_left > 0
    }

    /// Whether the bridge is to pause before it sends anything more.
    pub(super) fn is_round_over(&self) -> bool {
        self.round.is_over
    }

    pub(super) fn last_refusal(&self) -> &str {
        &self.last_refusal
    }

    /// Numbers a new consumer, for [`SendOrder`].
    pub(super) fn next_consumer(&mut self) -> u64 {
        self.consumers += 1;
        self.consumers
    }

    /// Chooses what to do with the next message of a round.
    pub(super) fn step(&mut self, id: MessageId) -> Step {
        let is_retried = !self.round.has_refusal || self.accepts_others();
        let Some(suspect) = self.suspects.get_mut(&id) else { return Step::Send };
        if let Some(verdict) = suspect.verdict.take() {
            self.suspects.remove(&id);
            self.is_erratic &= !self.suspects.is_empty();
            if self.suspects.is_empty() {
                self.stop_probing();
            }
            return Step::DeadLetter(verdict);
        }
        let is_due = is_retried || suspect.last_round < self.sweep_start;
        if is_due && suspect.last_round < self.round.number { Step::Send } else { Step::Skip }
    }

    /// Notes the acceptance of a message that was sent while not probing.
    #[inline]
    pub(super) fn on_accepted(&mut self, order: SendOrder) {
        self.last_accepted = self.last_accepted.max(Some(order));
    }

    /// Notes the acceptance of a message that was sent alone.
    pub(super) fn on_probe_accepted(&mut self, id: MessageId, order: SendOrder) {
        if self.suspects.contains_key(&id) {
            // The target has changed its answer, so its other refusals prove nothing either.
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

    /// Notes a refusal in the words `why`. The bridge sends at most `window` messages at once.
    pub(super) fn on_refused(&mut self, id: MessageId, order: SendOrder, why: &str, window: usize) {
        self.probe(1);
        why.clone_into(&mut self.last_refusal);
        if says_full(why) {
            self.suspects.clear();
            self.round.is_over = true;
            return;
        }
        let is_strike = self.accepts_others() && self.suspects.contains_key(&id);
        let new = Suspect { last_round: 0, strikes: 0, verdict: None };
        let suspect = self.suspects.entry(id).or_insert(new);
        suspect.last_round = self.round.number;
        if is_strike {
            suspect.strikes = suspect.strikes.saturating_add(1);
            let limit = if self.is_erratic { STRIKES_IF_ERRATIC } else { STRIKES };
            suspect.verdict = (suspect.strikes >= limit).then(|| why.into());
        } else {
            self.last_unexplained = self.last_unexplained.max(Some(order));
            self.round.unexplained_refusals += 1;
        }
        self.round.has_refusal = true;
        self.round.resumes = true;
        self.round.is_over |= self.round.unexplained_refusals >= REFUSALS_PER_ROUND;
        if self.suspects.len() > window + SEARCH_DEPTH {
            self.suspects.clear();
            self.round.is_over = true;
        }
    }

    /// Has the next `count` messages sent one at a time, so that a refusal has only one cause.
    pub(super) fn probe(&mut self, count: usize) {
        self.probes_left = self.probes_left.max(count);
    }

    /// Has the bridge pause before it sends anything more.
    pub(super) fn end_round(&mut self) {
        self.round.is_over = true;
    }

    /// Notes that the source has no more messages to try. The round does not wait for one, because
    /// the target might recover meanwhile, and to accept that one would then prove nothing.
    pub(super) fn on_source_empty(&mut self) {
        if self.round.has_refusal {
            if self.accepts_others() {
                for suspect in self.suspects.values_mut() {
                    suspect.strikes = suspect.strikes.saturating_add(1);
                }
            }
            self.sweep_start = self.round.number + 1;
            self.round.is_over = true;
        } else {
            self.stop_probing();
        }
    }

    /// Notes the end of a connection, and tells whether its round goes on in the next.
    pub(super) fn on_disconnected(&mut self) -> bool {
        let resumes = std::mem::take(&mut self.round.resumes) && !self.round.is_over;
        if !resumes {
            self.round = Round { number: self.round.number + 1, ..Round::default() };
        }
        resumes
    }

    /// Whether the target has accepted a message that was sent after every suspect's first refusal.
    fn accepts_others(&self) -> bool {
        self.last_accepted > self.last_unexplained
    }

    fn stop_probing(&mut self) {
        let round = Round { number: self.round.number, ..Round::default() };
        let Self { consumers, is_erratic, .. } = *self;
        *self = Self { round, consumers, is_erratic, ..Self::default() };
    }
}

/// Whether the target says that it has no room. A queue that is short of bytes still accepts a
/// smaller message, which would wrongly count against the larger one, so nothing else is tried.
fn says_full(why: &str) -> bool {
    why.contains("is full") || why.contains("for room")
}
