//! A connection's consumers.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ferrymq_jms::{
    Access, Condition, ConsumerId, DetachReason, Enlistment, Event, Kind, Outcome, Refusal, Scope,
    Subscribe, Tag, Target,
};

use super::ClientSession;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::{Consumer, Queue, State};
use crate::quotas::check_quota;
use crate::subscriptions::{BRIDGE, Filter, Publisher, Subscription};
use ferrymq_auth::Permission;
use ferrymq_store::Position;

pub(super) struct Handle {
    pub(super) queue: Arc<Queue>,
    /// Deliveries wait for this position, as the confirmation of its subscription does.
    opens_at: Position,
}

pub(super) struct Settlement {
    pub(super) consumer: ConsumerId,
    pub(super) tags: Range<Tag>,
    pub(super) outcome: Outcome,
    pub(super) enlistment: Option<Enlistment>,
    /// The first ticket that was issued after it.
    pub(super) before: u64,
}

impl ClientSession {
    pub(super) fn add_consumer(&mut self, mut request: Subscribe) -> Result<ConsumerId, Refusal> {
        self.check_request(&request)?;
        if request.address.is_exclusive() && request.access == Access::Compete {
            request.access = Access::Exclusive;
        }
        let address = request.address.clone();
        let Target { destination, subscription } = &address.targets()[0];
        let subscription = match subscription {
            Some(name) => Some(Subscription::addressed(destination, name)),
            None => destination.kind().is_topic().then(|| self.subscription_for(&mut request)),
        };
        match &subscription {
            Some(wanted) if self.router.subscriptions.read().has(wanted) => {}
            Some(_) => self.router.check_room_for_destination()?,
            None => self.router.check_room_for(&address.targets()[0])?,
        }
        let user = self.routes.sender.as_deref();
        let id = ConsumerId(self.router.ids.add(1));
        let consumer = Consumer::new(id, Arc::clone(&self.mailbox), request);
        if let Some(subscription) = &subscription {
            self.router.take_over(subscription, (&consumer, user), &mut self.effects);
        }
        let attach = |state: &mut State, _: &mut Effects| {
            state.attach(consumer).map_err(|refusal| {
                refusal.condition.because(format!("cannot consume from {address}: {refusal}"))
            })
        };
        let (router, effects) = (&self.router, &mut self.effects);
        let attached = match (subscription, destination.kind()) {
            (Some(subscription), _) => {
                router.with_subscription(subscription, user, effects, attach)
            }
            (None, Kind::TemporaryQueue) => {
                let queue = router.temporary_queue(destination)?;
                router.update(&queue, effects, attach).map(|()| queue)
            }
            (None, _) => {
                let (queue, result) = router.with_queue(destination, effects, attach);
                result.map(|()| queue)
            }
        };
        router.run_deferred(effects);
        self.consumers.insert(id, Handle { queue: attached?, opens_at: Position::MAX });
        self.newcomers.push(id);
        Ok(id)
    }

    fn check_request(&self, request: &Subscribe) -> Result<(), Refusal> {
        let (address, named) = (&request.address, request.named.as_ref());
        let refuse = |condition: Condition, why| {
            Err(condition.because(format!("cannot consume from {address}: {why}")))
        };
        let (limit, what) =
            (self.router.settings.limits.subscriptions, "consumers on a connection");
        check_quota(self.consumers.len(), limit, what, "subscriptions")?;
        for target @ Target { destination, subscription } in address.targets() {
            self.user().map_or(Ok(()), |user| user.check_target(Permission::Consume, target))?;
            self.router.check_is_here(destination)?;
            let kind = destination.kind();
            let is_topic = kind.is_topic() && subscription.is_none();
            if kind.is_temporary() && self.router.owner(destination)? != self.connection {
                return refuse(Condition::Forbidden, "only the connection that made it may");
            } else if kind == Kind::TemporaryTopic && named.is_some_and(|named| named.durable) {
                return refuse(
                    Condition::Invalid,
                    "it is temporary, so no subscription is durable",
                );
            } else if !is_topic && address.targets().len() > 1 {
                return refuse(
                    Condition::Unsupported,
                    "only topics can be combined for a consumer",
                );
            } else if !kind.is_topic() && destination.is_pattern() {
                return refuse(Condition::Unsupported, "wildcards work on topics, not on queues");
            } else if !is_topic && request.no_local {
                return refuse(Condition::Unsupported, "no-local works on topics, not on queues");
            } else if is_topic && request.access == Access::Browse {
                return refuse(Condition::Unsupported, "a topic has no messages to browse");
            }
        }
        let Some(named) = named else { return Ok(()) };
        if request.no_local && (named.shared || !matches!(named.name.scope, Scope::Client(_))) {
            return refuse(Condition::Invalid, "a shared subscription cannot be no-local");
        }
        self.router.check_name("a subscription's name", &named.name.name)
    }

    /// Takes the selector out of `request`: on a topic, it keeps messages from being queued at all.
    fn subscription_for(&self, request: &mut Subscribe) -> Subscription {
        let named = request.named.take();
        let local = request.no_local.then(|| match named.as_ref().map(|it| &it.name.scope) {
            Some(Scope::Client(id)) => Publisher::Client(Arc::clone(id)),
            _ => Publisher::Connection(self.connection),
        });
        let filter = Filter { selector: request.selector.take(), local };
        let owner = if self.is_bridge { Arc::<str>::from(BRIDGE).into() } else { OnceLock::new() };
        Subscription { topics: request.address.clone(), filter, named, owner }
    }

    pub(super) fn admit_newcomers(&mut self) {
        for id in self.newcomers.drain(..) {
            if let Some(handle) = self.consumers.get_mut(&id) {
                handle.opens_at = self.effects.position(Log::Journal);
            }
        }
    }

    pub(super) fn collect_deliveries(
        &mut self,
        durable: Position,
        mut room: usize,
        events: &mut Vec<Event>,
    ) {
        for id in self.mailbox.collect(&mut self.ready) {
            let why = self.consumers.remove(&id).and_then(|it| it.queue.lock().cancellation(id));
            events.extend(why.map(|why| Event::Cancelled(id, why)));
        }
        let released = self.held_back.extract_if(.., |(position, _)| *position <= durable);
        self.ready.extend(released.map(|(_, id)| id));
        while room > 0
            && let Some(id) = self.ready.pop_front()
        {
            let Some(Handle { queue, opens_at }) = self.consumers.get(&id) else { continue };
            if *opens_at > durable {
                self.held_back.push((*opens_at, id));
                continue;
            }
            let taken = self.router.update(queue, &mut self.effects, |state, effects| {
                state.take(id, durable, events, effects)
            });
            room = room.saturating_sub(taken.bytes);
            self.held_back.extend(taken.held_back.map(|position| (position, id)));
        }
    }

    /// Adds a settlement to those gathered, in one range with the last if it can.
    pub(super) fn gather(&mut self, next: Settlement) {
        match self.settlements.last_mut() {
            Some(last)
                if (last.consumer, last.enlistment, last.before)
                    == (next.consumer, next.enlistment, next.before)
                    && last.outcome == next.outcome
                    && (last.tags.start..=last.tags.end).contains(&next.tags.start) =>
            {
                last.tags.end = last.tags.end.max(next.tags.end);
            }
            _ => self.settlements.push(next),
        }
    }

    /// Applies the settlements that came before the ticket `end`, and none behind a fatal refusal.
    pub(super) fn apply_settlements(&mut self, end: u64) {
        let due = self.settlements.extract_if(.., |settlement| settlement.before <= end);
        let mut due: Vec<_> =
            due.filter(|it| self.fatal.is_none_or(|fatal| it.before <= fatal.0)).collect();
        due.sort_by_key(|settlement| settlement.consumer);
        for run in due.chunk_by(|a, b| a.consumer == b.consumer) {
            self.update(run[0].consumer, |state, effects| {
                for Settlement { consumer, tags, outcome, enlistment, .. } in run {
                    state.settle(*consumer, tags.clone(), outcome, *enlistment, effects);
                }
            });
        }
    }

    /// Accepts deliveries that needed no more than to be written.
    pub fn settle_written(&mut self, consumer: ConsumerId, tags: Range<Tag>) {
        let outcome = Outcome::Accepted;
        self.gather(Settlement { consumer, tags, outcome, enlistment: None, before: 0 });
    }

    pub(super) fn detach(&mut self, id: ConsumerId, detach_reason: DetachReason, writing: bool) {
        let Some(queue) = self.consumers.get(&id).map(|it| Arc::clone(&it.queue)) else { return };
        // What a subscription that ends here still has is gone with it, and is no dead letter.
        let ends =
            queue.is_transient() && !queue.subscription().is_some_and(Subscription::is_shared);
        let detach_reason = match detach_reason {
            _ if ends => DetachReason::Clean,
            // A bridge finds out for itself whether a message broke its connection.
            DetachReason::Lost if self.is_bridge => DetachReason::Unsure,
            other => other,
        };
        let remains = self.router.update(&queue, &mut self.effects, |state, effects| {
            state.detach(id, detach_reason, writing, effects);
            state.is_writing(id)
        });
        self.router.delete_if_abandoned(&queue, &mut self.effects);
        if !remains || queue.lock().is_closed() {
            self.consumers.remove(&id);
        }
    }

    /// Changes a consumer's queue, and forgets the consumer if that was the last of it.
    pub(super) fn update(&mut self, id: ConsumerId, change: impl FnOnce(&mut State, &mut Effects)) {
        let Some(Handle { queue, .. }) = self.consumers.get(&id) else { return };
        let remains = self.router.update(queue, &mut self.effects, |state, effects| {
            change(state, effects);
            state.knows(id)
        });
        if !remains {
            self.consumers.remove(&id);
        }
    }
}
