//! A session's consumers: attaching them to queues, collecting their deliveries, and detaching them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use ferrymq_auth::Permission;
use ferrymq_jms::{
    Access, Condition, ConsumerId, DetachReason, Event, Kind, Refusal, Scope, Selector, Subscribe,
    Target,
};
use ferrymq_store::Position;
use foldhash::HashMap;

use super::context::SessionContext;
use super::identity::Identity;
use super::settlements::Settlement;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue::{Consumer, Queue, State};
use crate::subscriptions::{BRIDGE_OWNER, Filter, Publisher, Subscription};
use crate::{Router, names, quotas};

pub(super) struct Consumers {
    mailbox: Arc<Mailbox>,
    attached: HashMap<ConsumerId, Attachment>,
    /// The consumers that were added since the last flush.
    new: Vec<ConsumerId>,
    /// The consumers whose queues have deliveries or other events for them.
    ready: VecDeque<ConsumerId>,
    /// The consumers whose next delivery waits for the journal to reach a position.
    held_back: Vec<(Position, ConsumerId)>,
}

struct Attachment {
    queue: Arc<Queue>,
    /// Deliveries wait for this journal position, so none precedes the subscription's confirmation.
    held_until: Position,
}

impl Consumers {
    pub(super) fn new(SessionContext { router, identity, .. }: &SessionContext) -> Self {
        let (attached, new, ready, held_back) = Default::default();
        let mailbox = Mailbox::new(identity.connection(), Arc::clone(router.resources.metadata()));
        Self { mailbox: mailbox.into(), attached, new, ready, held_back }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.attached.is_empty()
    }

    pub(super) fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    pub(super) fn queue_of(&self, id: ConsumerId) -> Option<&Arc<Queue>> {
        self.attached.get(&id).map(|attachment| &attachment.queue)
    }

    /// Attaches a new consumer to its queue or subscription, which is created if necessary.
    pub(super) fn add(
        &mut self,
        SessionContext { router, effects, identity, .. }: &mut SessionContext,
        mut request: Subscribe,
    ) -> Result<ConsumerId, Refusal> {
        let limit = router.settings.limits.subscriptions;
        quotas::check_quota(
            self.attached.len(),
            limit,
            "consumers on a connection",
            "subscriptions",
        )?;
        check_request(router, identity, &request)?;
        let size = Consumer::BASE_SIZE + request.selector.as_ref().map_or(0, Selector::memory_size);
        router.resources.check_connection_metadata(self.attached.len() * size, size)?;
        let address = request.address.clone();
        let target @ Target { destination, subscription } = &address.targets()[0];
        let subscription = match subscription {
            Some(name) => Some(Subscription::addressed(destination, name)),
            None => {
                destination.kind().is_topic().then(|| take_subscription(identity, &mut request))
            }
        };
        match &subscription {
            Some(wanted) => quotas::check_subscription(router, effects, wanted)?,
            None => quotas::check_target(router, effects, target)?,
        }
        let (id, user) = (ConsumerId(router.ids.next()), identity.user()?);
        let consumer = Consumer::new(id, Arc::clone(&self.mailbox), request);
        if let Some(wanted) = &subscription {
            router.subscriptions.take_over(&mut router.change(effects), wanted, &consumer, user);
        }
        let attach = |state: &mut State, _: &mut Effects| {
            state.attach(consumer).map_err(|refusal| {
                refusal.condition.because(format!("cannot consume from {address}: {refusal}"))
            })
        };
        let mut change = router.change(effects);
        let queue = match (subscription, destination.kind()) {
            (Some(wanted), _) => {
                router.subscriptions.update_or_create(&mut change, wanted, user, attach)?
            }
            (None, Kind::TemporaryQueue) => {
                let queue = router.queues.temporary_queue(destination)?;
                change.update(&queue, attach).map(|()| queue)?
            }
            (None, _) => {
                let (queue, attached) =
                    router.queues.update_or_create(&mut change, destination, attach);
                attached.map(|()| queue)?
            }
        };
        change.commit();
        self.attached.insert(id, Attachment { queue, held_until: Position::MAX });
        self.new.push(id);
        Ok(id)
    }

    /// Holds back the new consumers' deliveries until the journal has reached `position`.
    #[inline]
    pub(super) fn hold_new_until(&mut self, position: Position) {
        for id in self.new.drain(..) {
            if let Some(attachment) = self.attached.get_mut(&id) {
                attachment.held_until = position;
            }
        }
    }

    /// Adds cancellations to `events`, and then deliveries until they fill `room` bytes.
    pub(super) fn collect(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
        durable: Position,
        mut room: usize,
        events: &mut Vec<Event>,
    ) {
        for id in self.mailbox.collect(&mut self.ready) {
            let attachment = self.attached.remove(&id);
            let reason = attachment.and_then(|attachment| attachment.queue.lock().cancellation(id));
            events.extend(reason.map(|reason| Event::Cancelled(id, reason)));
        }
        let released = self.held_back.extract_if(.., |(position, _)| *position <= durable);
        self.ready.extend(released.map(|(_, id)| id));
        while room > 0
            && let Some(id) = self.ready.pop_front()
        {
            let Some(Attachment { queue, held_until }) = self.attached.get(&id) else { continue };
            if *held_until > durable {
                self.held_back.push((*held_until, id));
                continue;
            }
            let taken = router
                .update(queue, effects, |state, effects| state.take(id, durable, events, effects));
            room = room.saturating_sub(taken.bytes);
            self.ready.extend(taken.has_more.then_some(id));
            self.held_back.extend(taken.held_back.map(|position| (position, id)));
        }
    }

    /// Returns the first journal position that any consumer's delivery waits for.
    pub(super) fn held_back_until(&self) -> Option<Position> {
        self.held_back.iter().map(|(position, _)| *position).min()
    }

    pub(super) fn poll_ready(&self, has_room: bool, waker: &Waker) -> Poll<()> {
        if has_room && !self.ready.is_empty() { Poll::Ready(()) } else { self.mailbox.poll(waker) }
    }

    /// Applies settlements, with one update of the queue for each consumer.
    #[inline]
    pub(super) fn settle(
        &mut self,
        context: &mut SessionContext,
        mut settlements: Vec<Settlement>,
    ) {
        settlements.sort_by_key(|settlement| settlement.consumer);
        for run in settlements.chunk_by(|a, b| a.consumer == b.consumer) {
            self.update(context, run[0].consumer, |state, effects| {
                for Settlement { consumer, tags, outcome, enlistment, .. } in run {
                    state.settle(*consumer, tags.clone(), outcome, *enlistment, effects);
                }
            });
        }
    }

    /// Updates a consumer's queue, and forgets the consumer if the queue no longer knows it.
    pub(super) fn update(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
        id: ConsumerId,
        update: impl FnOnce(&mut State, &mut Effects),
    ) {
        let Some(queue) = self.queue_of(id) else { return };
        let remains = router.update(queue, effects, |state, effects| {
            update(state, effects);
            state.knows(id)
        });
        if !remains {
            self.attached.remove(&id);
        }
    }

    /// Detaches a consumer. It stays listed while the connection `is_writing` deliveries that are
    /// settled by being written.
    pub(super) fn detach(
        &mut self,
        SessionContext { router, effects, identity, .. }: &mut SessionContext,
        id: ConsumerId,
        reason: DetachReason,
        is_writing: bool,
    ) {
        let Some(queue) = self.queue_of(id).cloned() else { return };
        let ends_subscription =
            queue.is_transient() && !queue.subscription().is_some_and(Subscription::is_shared);
        let reason = match reason {
            // The messages of a subscription that ends here are dropped, and not dead-lettered.
            _ if ends_subscription => DetachReason::Clean,
            // A bridge finds out for itself whether a message broke its connection.
            DetachReason::Lost if identity.is_bridge() => DetachReason::Unsure,
            other => other,
        };
        let remains = router.update(&queue, effects, |state, effects| {
            state.detach(id, reason, is_writing, effects);
            state.has_unacked(id)
        });
        router.subscriptions.delete_if_abandoned(&mut router.change(effects), &queue);
        if !remains || queue.lock().is_closed() {
            self.attached.remove(&id);
        }
    }

    pub(super) fn detach_all(
        &mut self,
        context: &mut SessionContext,
        reason: DetachReason,
        is_writing: bool,
    ) {
        for id in self.attached.keys().copied().collect::<Vec<_>>() {
            self.detach(context, id, reason, is_writing);
        }
    }
}

/// Refuses a consumer that lacks a permission, or that asks for something its address cannot do.
fn check_request(router: &Router, identity: &Identity, request: &Subscribe) -> Result<(), Refusal> {
    let (address, named) = (&request.address, request.named.as_ref());
    let refuse = |condition: Condition, reason| {
        Err(condition.because(format!("cannot consume from {address}: {reason}")))
    };
    if request.priority != 0 || request.ack_timeout.is_some() {
        return refuse(Condition::Unsupported, "a consumer has no priority or time-out of its own");
    }
    let is_asking_for_retained = request.start != ferrymq_jms::StartPosition::Next;
    if is_asking_for_retained {
        return refuse(Condition::Unsupported, "topics retain no messages");
    }
    let has_settings = !request.settings.is_empty();
    if has_settings {
        return refuse(Condition::Unsupported, "a queue has no settings of its own");
    }
    for target @ Target { destination, subscription } in address.targets() {
        identity.user()?.map_or(Ok(()), |user| user.check_target(Permission::Consume, target))?;
        router.network.check_is_local(router, destination)?;
        let kind = destination.kind();
        let is_topic = kind.is_topic() && subscription.is_none();
        if kind.is_temporary()
            && router.queues.temporary_owner(destination)? != identity.connection()
        {
            return refuse(Condition::Forbidden, "only the connection that made it may");
        } else if kind == Kind::TemporaryTopic && named.is_some_and(|named| named.durable) {
            return refuse(Condition::Invalid, "it is temporary, so no subscription is durable");
        } else if !is_topic && address.targets().len() > 1 {
            return refuse(Condition::Unsupported, "only topics can be combined for a consumer");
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
    names::check_name(&router.settings.limits, "a subscription's name", &named.name.name)
}

/// Builds the subscription for a consumer of a topic. The selector moves from the request to the
/// subscription, where it keeps other messages from being queued at all.
fn take_subscription(identity: &Identity, request: &mut Subscribe) -> Subscription {
    let named = request.named.take();
    let local = request.no_local.then(|| match named.as_ref().map(|named| &named.name.scope) {
        Some(Scope::Client(id)) => Publisher::Client(Arc::clone(id)),
        _ => Publisher::Connection(identity.connection()),
    });
    let filter = Filter { selector: request.selector.take(), local };
    let owner =
        if identity.is_bridge() { Arc::<str>::from(BRIDGE_OWNER).into() } else { OnceLock::new() };
    Subscription { topics: request.address.clone(), filter, named, owner }
}
