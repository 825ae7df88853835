//! The model of expiry, message groups and last values.
//!
//! When a message expires or is replaced depends on timers, paging and dispatch, which clients cannot
//! see. This model therefore keeps what clients know about each message, and checks every delivery
//! and every restart against that.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use ferrymq_jms::{Delivery, Timestamp};

use super::super::frames;
use super::super::model::MessageNumber;
use super::{CONSUMERS, EXPIRY_QUEUE};

/// The group that some messages close, after which it may move to another consumer.
pub(super) const CLOSING_GROUP: u8 = 0;

/// A message as the producer sent it.
pub(super) struct Sent {
    pub(super) queue: &'static str,
    pub(super) encoded: Bytes,
    pub(super) persistent: bool,
    pub(super) expires: Option<Timestamp>,
    pub(super) group: Option<u8>,
    pub(super) last_value_key: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// The message is in its queue or in the expiry queue, and no client has it.
    Waiting,
    /// The message has waited beside a newer one with its key. That one has replaced it, unless
    /// dispatch had already assigned one of the two to the consumer.
    MaybeReplaced,
    /// The consumer with this index in [`CONSUMERS`] has the message.
    Unacked(usize),
    Accepted,
    Replaced,
}

struct Tracked {
    sent: Sent,
    state: State,
    is_send_confirmed: bool,
    is_removal_confirmed: bool,
}

/// What the confirmation of one request guarantees to be durable.
#[derive(Default)]
pub(super) struct Promise {
    pub(super) sent: Vec<MessageNumber>,
    pub(super) removed: Vec<MessageNumber>,
}

#[derive(Default)]
pub(in super::super) struct RulesModel {
    next_number: MessageNumber,
    /// The messages that the last restart recovered, and all that were sent since.
    messages: BTreeMap<MessageNumber, Tracked>,
    /// For each group, the consumer that received its last message, while that consumer stays.
    owners: BTreeMap<u8, usize>,
}

impl Sent {
    fn is_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expiry| expiry <= now)
    }

    /// Returns the only queue that may deliver the message at `now`.
    fn queue_at(&self, now: Timestamp) -> &'static str {
        if self.is_expired(now) { EXPIRY_QUEUE } else { self.queue }
    }
}

impl Tracked {
    fn new(sent: Sent) -> Self {
        Self { sent, state: State::Waiting, is_send_confirmed: false, is_removal_confirmed: false }
    }

    fn may_be_waiting(&self) -> bool {
        matches!(self.state, State::Waiting | State::MaybeReplaced)
    }

    fn is_removed(&self) -> bool {
        matches!(self.state, State::Accepted | State::Replaced)
    }
}

impl RulesModel {
    /// Adds the message that `create` makes for the next number.
    pub(super) fn send(
        &mut self,
        create: impl FnOnce(MessageNumber) -> Sent,
    ) -> (MessageNumber, &Sent) {
        let n = self.next_number;
        self.next_number += 1;
        (n, &self.messages.entry(n).or_insert(Tracked::new(create(n))).sent)
    }

    /// Returns the messages that a queue must deliver if its consumers go on accepting.
    pub(super) fn awaited(&self, queue: &str, now: Timestamp) -> Vec<MessageNumber> {
        self.select(|message| {
            message.state == State::Waiting && message.sent.queue_at(now) == queue
        })
    }

    /// Returns the messages that were accepted or replaced, and whose removal is not confirmed yet.
    pub(super) fn removed(&self) -> Vec<MessageNumber> {
        self.select(|message| message.is_removed() && !message.is_removal_confirmed)
    }

    /// Checks that a delivered message is unaltered, and that it comes from the expiry queue if and
    /// only if it has expired. Returns its number.
    pub(super) fn identify(
        &self,
        queue: &str,
        delivery: &Delivery,
        now: Timestamp,
    ) -> MessageNumber {
        let n = frames::number_of(delivery);
        let Some(Tracked { sent, .. }) = self.messages.get(&n) else {
            panic!("{queue} delivered {n}, which was gone at an earlier restart")
        };
        assert!(*delivery.message.encoded() == sent.encoded, "{n} differs from what was sent");
        let expires = sent.expires;
        assert!(
            queue == sent.queue_at(now),
            "the wrong queue, {queue}, delivered {n} at {now:?}: it expires at {expires:?}"
        );
        n
    }

    /// Checks and records a delivery to a consumer. Returns the message's number.
    pub(super) fn deliver(
        &mut self,
        consumer: usize,
        delivery: &Delivery,
        now: Timestamp,
    ) -> MessageNumber {
        let queue = CONSUMERS[consumer];
        let n = self.identify(queue, delivery, now);
        let message @ Tracked { sent, state, .. } = &self.messages[&n];
        assert!(message.may_be_waiting(), "{queue} delivered {n}, which is {state:?}");
        if let Some(group) = sent.group.filter(|_| queue != EXPIRY_QUEUE) {
            self.check_group(group, n, consumer, now);
        }
        self.set_state(n, State::Unacked(consumer));
        n
    }

    pub(super) fn accept(&mut self, n: MessageNumber) {
        self.set_state(n, State::Accepted);
    }

    pub(super) fn requeue(&mut self, n: MessageNumber) {
        self.set_state(n, State::Waiting);
    }

    /// Records that a consumer has left, and has given its messages and its groups back.
    pub(super) fn detach(&mut self, consumer: usize) {
        for n in self.select(|message| message.state == State::Unacked(consumer)) {
            self.requeue(n);
        }
        self.owners.retain(|_, owner| *owner != consumer);
    }

    /// Applies the last-value rule after a command. Returns the messages that certainly this command,
    /// and no earlier one, has replaced.
    pub(super) fn replace_older_values(&mut self, may_have_assigned: bool) -> Vec<MessageNumber> {
        let (mut newest, mut replaced) = (BTreeMap::new(), Vec::new());
        for (n, message) in self.messages.iter_mut().rev() {
            let Some(key) = message.sent.last_value_key.filter(|_| message.may_be_waiting()) else {
                continue;
            };
            match newest.get(&key) {
                None => _ = newest.insert(key, message.state),
                Some(State::Waiting) if !may_have_assigned => {
                    replaced.extend((message.state == State::Waiting).then_some(*n));
                    message.state = State::Replaced;
                }
                Some(_) => message.state = State::MaybeReplaced,
            }
        }
        replaced
    }

    pub(super) fn confirm(&mut self, Promise { sent, removed }: Promise) {
        sent.iter().for_each(|n| self.messages.get_mut(n).unwrap().is_send_confirmed = true);
        removed.iter().for_each(|n| self.messages.get_mut(n).unwrap().is_removal_confirmed = true);
    }

    pub(in super::super) fn confirm_all(&mut self) {
        self.confirm(Promise { sent: self.select(|_| true), removed: self.removed() });
    }

    /// Checks the messages that a restart recovered, and continues with those.
    pub(in super::super) fn restart(&mut self, delivered: &[MessageNumber]) {
        let (mut found, mut keys) = (BTreeSet::new(), BTreeSet::new());
        for n in delivered {
            let Tracked { sent, state, is_removal_confirmed, .. } = &self.messages[n];
            assert!(found.insert(*n), "the restart recovered {n} twice");
            assert!(sent.persistent, "the restart recovered {n}, which is not persistent");
            assert!(!is_removal_confirmed, "the restart brought back {n}, which was {state:?}");
            assert!(
                sent.last_value_key.is_none_or(|key| keys.insert(key)),
                "the restart recovered {n} beside another value of its key"
            );
        }
        // A confirmed value may be missing only if a newer one took its place, and that one is either
        // still there or missing for a reason of its own.
        let is_accounted_for = |n: &MessageNumber, message: &Tracked| {
            found.contains(n) || message.state == State::Accepted || !message.sent.persistent
        };
        for (n, message) in self.messages.iter().filter(|(_, message)| message.is_send_confirmed) {
            let key = message.sent.last_value_key;
            let mut successors = (self.messages.range(n..))
                .filter(|(m, other)| *m == n || key.is_some() && other.sent.last_value_key == key);
            assert!(
                successors.any(|(m, other)| is_accounted_for(m, other)),
                "the restart lost {n}, which was confirmed in {}",
                message.sent.queue
            );
        }
        self.owners.clear();
        self.messages.retain(|n, _| found.contains(n));
        for message in self.messages.values_mut() {
            (message.state, message.is_send_confirmed) = (State::Waiting, true);
        }
    }

    /// Checks that the message `n` is the next of its group, and that the group may go to `consumer`.
    fn check_group(&mut self, group: u8, n: MessageNumber, consumer: usize, now: Timestamp) {
        for (m, other) in self.messages.iter().filter(|(_, other)| other.sent.group == Some(group))
        {
            match other.state {
                State::Waiting if !other.sent.is_expired(now) => {
                    assert!(*m >= n, "{n} overtook {m} of the same group");
                }
                State::Unacked(holder) if CONSUMERS[holder] != EXPIRY_QUEUE => {
                    assert!(holder == consumer, "two consumers have {m} and {n} of one group");
                }
                _ => {}
            }
        }
        let owner = self.owners.insert(group, consumer).filter(|_| group != CLOSING_GROUP);
        assert!(
            owner.is_none_or(|owner| owner == consumer),
            "the group of {n} moved away from a consumer that is still there"
        );
    }

    fn select(&self, is_wanted: impl Fn(&Tracked) -> bool) -> Vec<MessageNumber> {
        self.messages.iter().filter(|(_, message)| is_wanted(message)).map(|(n, _)| *n).collect()
    }

    fn set_state(&mut self, n: MessageNumber, state: State) {
        self.messages.get_mut(&n).unwrap().state = state;
    }
}
