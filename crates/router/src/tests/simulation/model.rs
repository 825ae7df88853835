//! The model: what the broker should contain, as plain lists, and every state that a restart may
//! recover.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use ferrymq_jms::{Delivery, Outcome};
use ferrymq_store::{KeyHash, key_hash};

use super::frames;

pub(super) const MAX_FAILURES: u16 = 3;

/// A queue or a subscription of the model. All subscriptions are on the topic `t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ModelQueue {
    Queue(&'static str),
    /// A durable subscription. The one named `even` selects the messages with even numbers.
    Durable(&'static str),
    NonDurable,
    Dlq(&'static str),
}

pub(super) const QUEUES: [ModelQueue; 8] = [
    ModelQueue::Queue("a"),
    ModelQueue::Queue("b"),
    ModelQueue::Durable("all"),
    ModelQueue::Durable("even"),
    ModelQueue::NonDurable,
    ModelQueue::Dlq("a"),
    ModelQueue::Dlq("b"),
    ModelQueue::Dlq("t"),
];

/// A message's index in [`Model::sent`].
pub(super) type MessageNumber = usize;

/// An index into the model's history of states since the last start.
pub(super) type Version = usize;

/// A message as the producer sent it.
pub(super) struct SentMessage {
    /// The queue `a` or `b`, both of them as `a,b`, or the topic `t`.
    pub(super) to: &'static str,
    pub(super) encoded: Bytes,
    pub(super) persistent: bool,
    pub(super) priority: u8,
    pub(super) duplicate_id: Option<String>,
}

/// The contents of the broker: either all that it has while running, or what survives a restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Contents {
    /// The messages of each queue with their failure counts, in the order of delivery. Dead letters
    /// have no guaranteed order, so they are sorted by number.
    pub(super) queues: BTreeMap<ModelQueue, Vec<(MessageNumber, u16)>>,
    pub(super) duplicate_ids: BTreeSet<KeyHash>,
}

#[derive(Default)]
pub(super) struct Model {
    pub(super) sent: Vec<SentMessage>,
    contents: Contents,
    /// The durable contents after each command that changed them.
    history: Vec<Contents>,
    /// The oldest version that a restart may recover.
    confirmed: Version,
    /// The known duplicate ids, each with the version that added its first message.
    originals: BTreeMap<KeyHash, Version>,
    /// For each message that was committed since the last start, the version that added it.
    commits: BTreeMap<MessageNumber, Version>,
    /// The messages that were delivered since the last start.
    delivered: BTreeSet<(ModelQueue, MessageNumber)>,
    /// The messages that a consumer has now.
    unacked: BTreeSet<(ModelQueue, MessageNumber)>,
    /// The messages that a consumer may have seen in any run. They must be marked as redelivered.
    seen: BTreeSet<(ModelQueue, MessageNumber)>,
}

impl ModelQueue {
    pub(super) fn is_subscription(self) -> bool {
        matches!(self, Self::Durable(_) | Self::NonDurable)
    }

    /// Returns the DLQ of this queue, if the simulation lets its messages fail.
    pub(super) fn dlq(self) -> Option<Self> {
        match self {
            Self::Queue(name) => Some(Self::Dlq(name)),
            Self::Durable(_) => Some(Self::Dlq("t")),
            Self::NonDurable | Self::Dlq(_) => None,
        }
    }
}

impl Contents {
    pub(super) fn empty() -> Self {
        let queues = QUEUES.into_iter().filter(|queue| !queue.is_subscription());
        Self { queues: queues.map(|queue| (queue, Vec::new())).collect(), ..Self::default() }
    }
}

impl Model {
    pub(super) fn new() -> Self {
        Self { contents: Contents::empty(), history: vec![Contents::empty()], ..Self::default() }
    }

    /// Returns the number of messages in a queue, or `None` if the queue does not exist.
    pub(super) fn len(&self, queue: ModelQueue) -> Option<usize> {
        self.contents.queues.get(&queue).map(Vec::len)
    }

    pub(super) fn create(&mut self, queue: ModelQueue) {
        self.contents.queues.entry(queue).or_default();
    }

    pub(super) fn delete(&mut self, queue: ModelQueue) {
        self.contents.queues.remove(&queue);
    }

    /// Adds a message to the queues that it is routed to. If it is a duplicate, returns the version
    /// of the original, which confirming the duplicate guarantees to be durable. Otherwise returns
    /// 0.
    pub(super) fn send(&mut self, n: MessageNumber, in_transaction: bool) -> Version {
        let SentMessage { to, persistent, priority, ref duplicate_id, .. } = self.sent[n];
        // A persistent message is part of the next version.
        let version = if persistent { self.history.len() } else { 0 };
        if let Some(id) = duplicate_id.as_deref().map(key_hash) {
            if let Some(original) = self.originals.get(&id) {
                return *original;
            }
            self.originals.insert(id, version);
            self.contents.duplicate_ids.extend(persistent.then_some(id));
        }
        for (queue, messages) in &mut self.contents.queues {
            let takes = match *queue {
                ModelQueue::Queue(name) => to.split(',').any(|target| target == name),
                ModelQueue::Durable("even") => to == "t" && n.is_multiple_of(2),
                ModelQueue::Durable(_) | ModelQueue::NonDurable => to == "t",
                ModelQueue::Dlq(_) => false,
            };
            if takes {
                let at =
                    messages.partition_point(|(other, _)| self.sent[*other].priority >= priority);
                messages.insert(at, (n, 0));
                if in_transaction && *queue != ModelQueue::NonDurable {
                    self.commits.insert(n, version);
                }
            }
        }
        0
    }

    /// Checks and records a delivery to a queue's only consumer. Returns the message's number.
    pub(super) fn deliver(&mut self, queue: ModelQueue, delivery: &Delivery) -> MessageNumber {
        let n = self.identify(queue, delivery);
        let messages = &self.contents.queues[&queue];
        let at = messages.iter().position(|(other, _)| *other == n);
        let at = at.unwrap_or_else(|| panic!("{queue:?} delivered {n}, and has only {messages:?}"));
        if matches!(queue, ModelQueue::Dlq(_)) {
            return n;
        }
        let overtaken = messages[..at].iter().find(|(other, _)| {
            self.sent[*other].priority == self.sent[n].priority
                && !self.delivered.contains(&(queue, *other))
        });
        assert_eq!(overtaken, None, "message {n} overtook an earlier message in {queue:?}");
        assert!(self.unacked.insert((queue, n)), "{queue:?} delivered {n} twice");
        self.delivered.insert((queue, n));
        self.seen.insert((queue, n));
        // No crash may undo a transaction once a consumer has received one of its messages.
        self.confirm(self.commits.get(&n).copied().unwrap_or(0));
        n
    }

    /// Checks that a delivered message is unaltered, and that it is marked as redelivered if it
    /// must be. Returns the message's number.
    pub(super) fn identify(&self, queue: ModelQueue, delivery: &Delivery) -> MessageNumber {
        let (encoded, headers) = (delivery.message.encoded(), delivery.message.headers());
        let n = frames::number_of(delivery);
        let sent = &self.sent[n];
        assert!(*encoded == sent.encoded, "message {n} differs from what was sent");
        assert_eq!((headers.persistent, headers.priority), (sent.persistent, sent.priority));
        let is_redelivered = delivery.redeliveries > 0;
        assert!(
            is_redelivered || !self.seen.contains(&(queue, n)),
            "message {n} is not marked as redelivered in {queue:?}"
        );
        n
    }

    /// Records that a consumer no longer has a message. `is_unseen` means that the consumer
    /// declared that it never processed the message.
    pub(super) fn end_delivery(&mut self, queue: ModelQueue, n: MessageNumber, is_unseen: bool) {
        self.unacked.remove(&(queue, n));
        if is_unseen {
            self.seen.remove(&(queue, n));
        }
    }

    pub(super) fn settle(&mut self, queue: ModelQueue, n: MessageNumber, outcome: &Outcome) {
        let messages = self.contents.queues.get_mut(&queue).unwrap();
        let at = messages.iter().position(|(other, _)| *other == n).unwrap();
        match outcome {
            Outcome::Released | Outcome::Requeued => {}
            Outcome::Accepted => _ = messages.remove(at),
            Outcome::Failed if messages[at].1 + 1 < MAX_FAILURES => messages[at].1 += 1,
            _ => {
                messages.remove(at);
                let dead = self.contents.queues.get_mut(&queue.dlq().unwrap()).unwrap();
                dead.push((n, 0));
                dead.sort_unstable();
            }
        }
    }

    /// Ends a command, which a crash must leave either complete or absent. Returns the version that
    /// the command created, or 0 if it changed nothing durable.
    pub(super) fn end_command(&mut self) -> Version {
        let mut durable = self.contents.clone();
        durable.queues.remove(&ModelQueue::NonDurable);
        durable
            .queues
            .values_mut()
            .for_each(|messages| messages.retain(|(n, _)| self.sent[*n].persistent));
        if self.history.last() == Some(&durable) {
            return 0;
        }
        self.history.push(durable);
        self.history.len() - 1
    }

    pub(super) fn confirm(&mut self, version: Version) {
        self.confirmed = self.confirmed.max(version);
    }

    pub(super) fn confirm_all(&mut self) {
        self.confirm(self.history.len() - 1);
    }

    /// Checks that a restart recovered an allowed state, and continues from that state.
    pub(super) fn restart(&mut self, found: Contents) {
        let allowed = &self.history[self.confirmed..];
        assert!(
            allowed.contains(&found),
            "the restart found neither what was confirmed nor a later state\n\
             found:     {:?}\nconfirmed: {:?}\nlatest:    {:?}",
            found.queues,
            allowed[0].queues,
            allowed[allowed.len() - 1].queues,
        );
        *self = Self {
            originals: found.duplicate_ids.iter().map(|id| (*id, 0)).collect(),
            history: vec![found.clone()],
            contents: found,
            sent: std::mem::take(&mut self.sent),
            seen: std::mem::take(&mut self.seen),
            ..Self::default()
        };
    }
}
