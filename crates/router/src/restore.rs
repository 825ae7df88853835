//! Rebuilds the router from a recovered journal, and converts between queues and their definitions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ferrymq_jms::{
    Address, Condition, Conversion, Destination, Kind, Limits, Message, NamedSubscription, Refusal,
    Scope, Selector, SubscriptionName,
};
use ferrymq_store::{Definition, QueueId, Seq, StoredQueue, SubscriptionRecord, Writer};

use crate::change::Change;
use crate::queue::{Queue, Role};
use crate::queue_store::QueueStore;
use crate::retention::{Replay, Reservation};
use crate::subscriptions::{Filter, Publisher, Subscription};
use crate::transactions::RestoredBranches;

/// About how many bytes of messages are read from the journal at once.
const READ_STEP_BYTES: u64 = 4 << 20;

/// Restores everything that the journal defines.
///
/// This is all one change, so pending dead letters move only once every dead-letter queue is back.
pub(crate) fn restore(change: &mut Change<'_>, journal: &Writer) -> Result<(), Refusal> {
    let router = change.router;
    router.network.record_node_name(change, journal)?;
    let mut retention = RestoredRetention::new(journal);
    let mut branches = RestoredBranches::new(router, journal);
    for stored in journal.queues() {
        change.effects.tenant = stored.creator().map(|user| router.tenants.get(user));
        match stored.definition().clone() {
            Definition::Queue(name) => {
                let name = Destination::new(Kind::Queue, name);
                let queue = change.new_queue(stored.id, Role::Queue(name.clone()));
                router.queues.insert(name, Arc::clone(&queue));
                change.update(&queue, |state, effects| {
                    state.restore(&stored, effects);
                    branches.hold_acknowledged(router, (&queue, state), &stored);
                });
            }
            Definition::Subscription(record) => {
                retention.restore_subscription(change, &stored, from_record(record)?, &mut branches)
            }
            Definition::OwnedSubscription(record, owner) => {
                let owner = Arc::<str>::from(owner).into();
                retention.restore_subscription(
                    change,
                    &stored,
                    Subscription { owner, ..from_record(record)? },
                    &mut branches,
                );
            }
            Definition::QueueDuplicates(name) => {
                router.duplicates.restore(router, Destination::new(Kind::Queue, name), &stored);
            }
            Definition::TopicDuplicates(name) => {
                router.duplicates.restore(router, Destination::new(Kind::Topic, name), &stored);
            }
            Definition::HasUsers => router.users_marker.restore(stored.id),
            Definition::Schedules => router.scheduler.restore(router, journal, &stored)?,
            Definition::SendHistory(id) => router.connection_ids.restore(change, &id, &stored),
            Definition::Replay(..) | Definition::Branch(_) => {}
            Definition::Transient => delete_transient(change, &stored),
            Definition::Outbox(..)
            | Definition::Inbox(..)
            | Definition::Interest(..)
            | Definition::Node(_) => {
                router.network.restore(change, &stored);
            }
        }
    }
    change.effects.tenant = None;
    retention.finish(change);
    branches.finish(change, journal)
}

/// Reads a queue's messages a few at a time, and passes each to `visit`. Returns how many are damaged.
pub(crate) fn for_each_message(
    journal: &Writer,
    stored: &StoredQueue<'_>,
    mut visit: impl FnMut(Seq, Message) -> Result<(), Refusal>,
) -> Result<usize, Refusal> {
    let (mut messages, mut damaged) = (stored.messages().peekable(), 0);
    while messages.peek().is_some() {
        let (mut seqs, mut bytes) = (Vec::new(), 0);
        while let Some((seq, size, _)) = messages.next_if(|_| bytes < READ_STEP_BYTES) {
            seqs.push(seq);
            bytes += u64::from(size);
        }
        let fetched = journal.read(stored.id, &seqs).map_err(|error| {
            Condition::Invalid.because(format!("cannot read the journal's messages: {error}"))
        })?;
        damaged += fetched.damaged.len();
        fetched.messages.into_iter().try_for_each(|(seq, message)| visit(seq, message))?;
    }
    Ok(damaged)
}

/// The retained messages and the unfinished replays of a journal that is being restored.
struct RestoredRetention {
    /// The queues that hold retained messages. They are older than the subscriptions that replay them.
    sources: BTreeMap<QueueId, Arc<Queue>>,
    /// The id and the sources of each replay's record, by the id of its subscription.
    records: BTreeMap<QueueId, (QueueId, BTreeMap<QueueId, Range<Seq>>)>,
    replays: Vec<Replay>,
}

impl RestoredRetention {
    fn new(journal: &Writer) -> Self {
        let records = journal.queues().filter_map(|stored| match stored.definition() {
            Definition::Replay(to, sources) => {
                Some((*to, (stored.id, sources.iter().cloned().collect())))
            }
            _ => None,
        });
        Self { sources: BTreeMap::new(), records: records.collect(), replays: Vec::new() }
    }

    /// Restores a subscription, and begins its replay again if that was unfinished.
    fn restore_subscription(
        &mut self,
        change: &mut Change<'_>,
        stored: &StoredQueue<'_>,
        subscription: Subscription,
        branches: &mut RestoredBranches,
    ) {
        let router = change.router;
        let queue = change.new_queue(stored.id, Role::Subscription(subscription));
        change.router.subscriptions.insert(&queue);
        let mut replay = self.records.remove(&queue.id).map(|(record, sources)| {
            let find = |(id, seqs)| Some((Arc::clone(self.sources.get(&id)?), seqs));
            let sources = sources.into_iter().filter_map(find).collect();
            let reservation = Reservation::measure(&change.router.resources, &sources);
            (Replay::new(&queue, sources, reservation), QueueStore::restored(record))
        });
        change.update(&queue, |state, effects| {
            state.restore(stored, effects);
            branches.hold_acknowledged(router, (&queue, state), stored);
            if queue.filter().is_some() {
                state.end_unselected();
            }
            if let Some((replay, record)) = replay.take() {
                self.replays.push_mut(replay).begin(state, Some(record), effects);
            }
        });
        if queue.is_retention() {
            self.sources.insert(queue.id, queue);
        }
    }

    /// Applies the limits on retained messages, now that the replays keep what they need, and deletes
    /// the records of replays whose subscriptions are gone.
    fn finish(self, change: &mut Change<'_>) {
        for source in self.sources.values() {
            change.update(source, |state, effects| state.trim_retained(effects));
        }
        for (record, _) in self.records.into_values() {
            QueueStore::restored(record).delete(change.effects);
        }
        self.replays.into_iter().for_each(|replay| replay.run(change));
    }
}

/// Deletes an unfinished transaction or a deleted subscription. Any pending dead letters of the
/// subscription are moved first.
fn delete_transient(change: &mut Change<'_>, stored: &StoredQueue<'_>) {
    if !stored.messages().any(|(.., summary)| summary.attempts.is_dead_letter_pending()) {
        return QueueStore::restored(stored.id).delete(change.effects);
    }
    let unnamed = Role::Queue(Destination::new(Kind::TemporaryQueue, ""));
    let queue = change.new_queue(stored.id, unnamed);
    change.update(&queue, |state, effects| {
        state.restore(stored, effects);
        state.close(Condition::Gone.because("the subscription was deleted"), effects);
    });
}

impl Role {
    /// Returns the journal's definition of the queue, if the queue survives a restart.
    pub(crate) fn definition(&self) -> Option<Definition> {
        match self {
            Self::Queue(name) if name.kind().is_temporary() => None,
            Self::Queue(name) => Some(Definition::Queue(name.name().into())),
            Self::Internal { definition, .. } => Some(Definition::clone(definition)),
            Self::Subscription(subscription) => Some(match subscription.owner.get() {
                Some(owner) => {
                    Definition::OwnedSubscription(to_record(subscription)?, owner.to_string())
                }
                None => Definition::Subscription(to_record(subscription)?),
            }),
        }
    }
}

fn to_record(
    Subscription { topics, filter, named, .. }: &Subscription,
) -> Option<SubscriptionRecord> {
    let NamedSubscription { name, shared, .. } = named.as_ref().filter(|named| named.durable)?;
    let (of_client, of_topic) = match &name.scope {
        Scope::Client(id) => (Some(id.to_string()), None),
        Scope::Topic(topic) => (None, Some(topic.to_string())),
        Scope::Global => (None, None),
    };
    let conversion = filter.selector.as_ref().map(Selector::conversion);
    Some(SubscriptionRecord {
        name: name.name.to_string(),
        of_client,
        of_topic,
        shared: *shared,
        topics: topics.targets().iter().map(|topic| topic.destination.name().into()).collect(),
        selector: filter.selector.as_ref().map(|selector| selector.text().into()),
        selector_converts_strings: conversion == Some(Conversion::AllStrings),
        no_local: filter.local.is_some(),
    })
}

fn from_record(record: SubscriptionRecord) -> Result<Subscription, Refusal> {
    let name = record.name.clone();
    let invalid = |cause: Refusal| {
        cause
            .condition
            .because(format!("the durable subscription {name:?} makes no sense: {cause}"))
    };
    let scope = match (record.of_client, record.of_topic) {
        (Some(id), _) => Scope::Client(id.into()),
        (_, Some(topic)) => Scope::Topic(topic.into()),
        _ => Scope::Global,
    };
    let local = match &scope {
        Scope::Client(id) if record.no_local => Some(Publisher::Client(id.clone())),
        _ => None,
    };
    let conversion =
        if record.selector_converts_strings { Conversion::AllStrings } else { Conversion::Untyped };
    // The selector met the limits when it was stored, and they may have been lowered since.
    let limits = Limits { selector_size: usize::MAX, nesting: usize::MAX, ..Limits::default() };
    let selector = Selector::parse(&record.selector.unwrap_or_default(), conversion, &limits)
        .map_err(invalid)?;
    let topics = record.topics.into_iter().map(|name| Destination::new(Kind::Topic, name));
    let name = SubscriptionName { scope, name: record.name.into() };
    Ok(Subscription {
        topics: Address::composite(topics).map_err(invalid)?,
        filter: Filter { selector, local },
        named: Some(NamedSubscription { name, durable: true, shared: record.shared }),
        owner: OnceLock::new(),
    })
}
