//! Between what the router has and how the journal describes it.

use std::sync::{Arc, OnceLock};

use ferrymq_jms::{
    Address, Condition, Conversion, Destination, Kind, Limits, NamedSubscription, Refusal, Scope,
    Selector, SubscriptionName,
};

use super::Router;
use super::effects::Effects;
use super::queue::Role;
use super::stash::QueueStore;
use super::subscriptions::{Filter, Publisher, Subscription};
use ferrymq_store::{Definition, StoredQueue, SubscriptionRecord, Writer};
use ferrymq_system::clock::Now;

impl Router {
    pub(super) fn restore(&self, journal: &Writer, now: Now) -> Result<(), Refusal> {
        let mut effects = Effects::new(now);
        self.sign_journal(journal, &mut effects)?;
        for stored in journal.queues() {
            let role = match stored.definition().clone() {
                Definition::Queue(name) => Role::Queue(Destination::new(Kind::Queue, name)),
                Definition::Subscription(record) => Role::Subscription(subscription(record)?),
                Definition::OwnedSubscription(record, owner) => {
                    let owner = Arc::<str>::from(owner).into();
                    Role::Subscription(Subscription { owner, ..subscription(record)? })
                }
                Definition::QueueDuplicates(name) => {
                    self.restore_window(Destination::new(Kind::Queue, name), &stored);
                    continue;
                }
                Definition::TopicDuplicates(name) => {
                    self.restore_window(Destination::new(Kind::Topic, name), &stored);
                    continue;
                }
                Definition::Outbox(..) | Definition::Inbox(..) | Definition::Interest(..) => {
                    self.restore_abroad(&stored, &mut effects);
                    continue;
                }
                Definition::Node(_) => continue,
                Definition::HasUsers => {
                    self.users_marker.restore(stored.id);
                    continue;
                }
                Definition::Transient => {
                    self.wind_up(&stored, &mut effects);
                    continue;
                }
            };
            let queue = self.new_queue(stored.id, role, now);
            match &queue.role {
                Role::Queue(name) => _ = self.queues.insert(name.clone(), queue.clone()),
                _ => self.subscriptions.write().insert(&queue),
            }
            let mut state = queue.lock();
            state.restore(&stored, &mut effects);
            self.unlock(&[&queue], [state], &mut effects);
        }
        // Only now, when every dead-letter queue is back.
        self.run_deferred(&mut effects);
        Ok(())
    }

    /// Deletes an unfinished transaction, or a deleted subscription once its dead letters have left.
    fn wind_up(&self, stored: &StoredQueue<'_>, effects: &mut Effects) {
        if !stored.messages().any(|(.., summary)| summary.attempts.is_dead_letter_pending()) {
            return QueueStore::restored(stored.id).delete(effects);
        }
        let nameless = Role::Queue(Destination::new(Kind::TemporaryQueue, ""));
        let queue = self.new_queue(stored.id, nameless, effects.now);
        let mut state = queue.lock();
        state.restore(stored, effects);
        state.close(Condition::Gone.because("it was deleted"), effects);
        self.unlock(&[&queue], [state], effects);
    }
}

impl Role {
    /// How the journal describes the queue, if it is one that survives a restart.
    pub(super) fn definition(&self) -> Option<Definition> {
        match self {
            Self::Queue(name) if name.kind().is_temporary() => None,
            Self::Queue(name) => Some(Definition::Queue(name.name().into())),
            Self::Outbox(node, stream) => Some(Definition::Outbox(node.to_string(), *stream)),
            Self::Subscription(subscription) => Some(match subscription.owner.get() {
                Some(owner) => {
                    Definition::OwnedSubscription(record(subscription)?, owner.to_string())
                }
                None => Definition::Subscription(record(subscription)?),
            }),
        }
    }
}

fn record(Subscription { topics, filter, named, .. }: &Subscription) -> Option<SubscriptionRecord> {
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

fn subscription(record: SubscriptionRecord) -> Result<Subscription, Refusal> {
    let name = record.name.clone();
    let unfit = |why: Refusal| {
        why.condition.because(format!("the durable subscription {name:?} makes no sense: {why}"))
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
    // It met the limits of its day, which may since have been lowered.
    let limits = Limits { selector_size: usize::MAX, nesting: usize::MAX, ..Limits::default() };
    let selector = Selector::parse(&record.selector.unwrap_or_default(), conversion, &limits)
        .map_err(unfit)?;
    let topics = record.topics.into_iter().map(|name| Destination::new(Kind::Topic, name));
    let name = SubscriptionName { scope, name: record.name.into() };
    Ok(Subscription {
        topics: Address::composite(topics).map_err(unfit)?,
        filter: Filter { selector, local },
        named: Some(NamedSubscription { name, durable: true, shared: record.shared }),
        owner: OnceLock::new(),
    })
}
