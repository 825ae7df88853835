//! Routes a session's sends, and gathers them into batches that are published as one.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use ferrymq_auth::Permission;
use ferrymq_jms::{
    Address, Condition, Destination, IncomingMessage, Message, MessageId, Metadata, Refusal,
    RequestId, Target, Timestamp, TransactionId,
};

use super::context::SessionContext;
use super::user_id::UserIdValidator;
use crate::memory::{Memory, MemoryPermit};
use crate::publish::{MAX_BATCH_ENTRIES, PublishMode, RoutedMessage, batch_has_room, publish};
use crate::queue::NewEntry;
use crate::resources::ResourceState;
use crate::routing::{Route, RouteCache};
use crate::{Router, quotas};

/// About how many bytes a protocol puts around a message. It is used to estimate how many messages a
/// read buffer holds.
const FRAMING_SIZE: usize = 32;

/// A session reserves this many message ids at a time.
const SERIALS_PER_RESERVATION: u64 = 1 << 12;

/// A message that a client has sent and that is not yet routed.
pub(super) struct Send {
    pub(super) incoming: IncomingMessage,
    pub(super) transaction: Option<TransactionId>,
    /// The memory that was reserved for the message while it was received, if any was.
    pub(super) reserved: Option<Arc<MemoryPermit>>,
}

#[derive(Default)]
pub(super) struct Batcher {
    /// The batch that is being filled.
    batch: Option<Box<SendBatch>>,
    /// The part of the read buffer that no batch has counted against the memory budget yet.
    uncounted_buffer: usize,
    routes: SessionRoutes,
    /// The serial numbers of the message ids that the session has reserved and not yet used.
    serials: Range<u64>,
}

/// The messages that are published together, and the memory that they use.
struct SendBatch {
    messages: Vec<RoutedMessage>,
    /// The state of memory and disk space when the batch was begun.
    resources: ResourceState,
    user_id_validator: Option<UserIdValidator>,
    /// All messages of the batch share this permit, as they share their read buffer.
    permit: Arc<MemoryPermit>,
    /// The encoded size of the messages that `permit` does not cover yet.
    bytes: usize,
    /// The memory for those messages' metadata and queue entries.
    overhead: usize,
    /// The most queue entries that the batch's messages can create.
    entries: usize,
}

/// The routes that a session has used, and is therefore known to have the permission for.
#[derive(Default)]
struct SessionRoutes {
    last: Option<Arc<Route>>,
    cache: RouteCache<Target>,
}

impl Batcher {
    #[inline]
    pub(super) fn set_buffer_size(&mut self, size: usize) {
        self.uncounted_buffer = size;
    }

    pub(super) fn last_message_id(&self, router: &Router) -> MessageId {
        MessageId { epoch: router.ids.epoch(), serial: self.serials.start.saturating_sub(1) }
    }

    /// Returns the route to a target, if the session may send there.
    #[inline]
    pub(super) fn route(
        &mut self,
        context: &mut SessionContext,
        target: &Target,
    ) -> Result<Arc<Route>, Refusal> {
        self.routes.get(context, target)
    }

    /// Makes sure that there is a batch with room for `send`, and returns the state of the resources
    /// when that batch was begun. `waiting` is the number of other sends that are known to follow.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        context: &mut SessionContext,
        send: &Send,
        waiting: usize,
    ) -> ResourceState {
        match &self.batch {
            Some(batch)
                if batch_has_room(
                    &context.router.memory,
                    batch.entries,
                    batch.bytes + batch.overhead,
                ) =>
            {
                batch.resources
            }
            _ => self.begin_batch(context, send.incoming.encoded.len(), waiting),
        }
    }

    /// Routes a send to each of its targets, and adds the copies to the batch or to the send's
    /// transaction. [`Self::prepare`] must have been called for it.
    #[inline]
    pub(super) fn add(
        &mut self,
        context: &mut SessionContext,
        request_id: RequestId,
        arrived: Timestamp,
        to: &Address,
        Send { incoming, transaction, reserved }: Send,
    ) {
        if context.requests.fatal_refusal().is_some() {
            return;
        }
        let mut batch = self.batch.take().expect("a batch is prepared before each send is added");
        let (start, request) = (batch.messages.len(), (request_id, arrived, reserved.as_ref()));
        let added = match to.targets() {
            [only] => self.add_copy(context, &mut batch, only, incoming, request),
            targets => targets.iter().try_for_each(|target| {
                match self.add_copy(context, &mut batch, target, incoming.clone(), request) {
                    // STOMP confirms a send to a deleted temporary, so the other targets get a copy.
                    Err(gone) if gone.condition == Condition::Gone => {
                        context.router.counts.count_drop(&gone)
                    }
                    other => other?,
                }
                Ok(())
            }),
        };
        match (&added, transaction) {
            (Ok(()), None) => {}
            (Ok(()), Some(id)) => {
                let SessionContext { router, effects, identity, .. } = context;
                let messages = batch.messages.drain(start..);
                router.transactions.add_messages(
                    id,
                    messages,
                    identity.publishers(),
                    router,
                    effects,
                );
            }
            (Err(_), _) => batch.messages.truncate(start),
        }
        self.batch = Some(batch);
        if let Err(refusal) = added {
            self.refuse(context, request_id, transaction, refusal);
        }
    }

    /// Refuses a send, and makes its transaction fail.
    pub(super) fn refuse(
        &mut self,
        context: &mut SessionContext,
        request_id: RequestId,
        transaction: Option<TransactionId>,
        refusal: Refusal,
    ) {
        if refusal.condition == Condition::Gone {
            // A reply to a requester that has left must not make the responder retry for ever.
            context.router.counts.count_drop(&refusal);
        } else if let Some(id) = transaction {
            context.router.transactions.fail(id, &refusal);
        }
        // Earlier sends may be refused too, and refusals must be in order.
        self.publish(context);
        context.requests.refuse(request_id, refusal);
    }

    /// Publishes the messages that the batch has so far.
    pub(super) fn publish(
        &mut self,
        SessionContext { router, effects, identity, requests }: &mut SessionContext,
    ) {
        let Some(batch) = &mut self.batch else { return };
        self.uncounted_buffer = self.uncounted_buffer.saturating_sub(batch.bytes);
        batch.permit.add(take(&mut batch.bytes) + take(&mut batch.overhead));
        if !batch.messages.is_empty() {
            let mode = match requests.are_refusals_fatal() {
                true => PublishMode::UntilRefused,
                false => PublishMode::Independent,
            };
            let refused = publish(
                &mut router.change(effects),
                &mut batch.messages,
                identity.publishers(),
                mode,
            );
            refused
                .into_iter()
                .for_each(|(request_id, refusal)| requests.refuse(request_id, refusal));
        }
    }

    /// Publishes the batch and ends it. The last batch of a read also counts the part of the read
    /// buffer that no message uses, because its messages keep the whole buffer allocated.
    #[inline]
    pub(super) fn finish(&mut self, context: &mut SessionContext, is_last_of_read: bool) {
        let Some(batch) = &mut self.batch else { return };
        if is_last_of_read {
            batch.bytes = batch.bytes.max(self.uncounted_buffer);
        }
        self.publish(context);
        self.batch = None;
    }

    fn begin_batch(
        &mut self,
        context: &mut SessionContext,
        first_size: usize,
        waiting: usize,
    ) -> ResourceState {
        self.publish(context);
        let expected = waiting + self.uncounted_buffer / (first_size + FRAMING_SIZE) + 1;
        let batch = SendBatch {
            messages: Vec::with_capacity(expected.min(MAX_BATCH_ENTRIES)),
            resources: context.router.resources.state(context.effects.now),
            user_id_validator: context
                .identity
                .user()
                .ok()
                .flatten()
                .and_then(UserIdValidator::new),
            permit: context.router.memory.empty_permit(),
            bytes: 0,
            overhead: 0,
            entries: 0,
        };
        self.batch.insert(batch.into()).resources
    }

    /// Adds the copy of a message for one target, with an id of its own.
    #[inline]
    fn add_copy(
        &mut self,
        context: &mut SessionContext,
        batch: &mut SendBatch,
        target: &Target,
        mut incoming: IncomingMessage,
        (request_id, arrived, reserved): (RequestId, Timestamp, Option<&Arc<MemoryPermit>>),
    ) -> Result<(), Refusal> {
        let route = self.routes.get(context, target)?;
        let id = self.next_message_id(&context.router);
        let metadata = Metadata { id, arrived, destination: batch.destination_of(&route) };
        if let Some(validator) = &batch.user_id_validator {
            validator.validate(&mut incoming, &metadata)?;
        }
        route.policy.apply_defaults(&mut incoming, &metadata);
        batch.bytes += if reserved.is_some() { 0 } else { incoming.encoded.len() };
        batch.overhead += Memory::overhead(route.unfiltered.max(1));
        batch.entries += route.queues.len();
        let entry = NewEntry::new(Message::new(
            incoming,
            metadata,
            reserved.unwrap_or(&batch.permit).clone(),
        ));
        if entry.duplicate_id.is_some() {
            quotas::check_duplicate_window(&context.router, &target.destination)?;
        }
        batch.messages.push(RoutedMessage { request_id, entry, route });
        Ok(())
    }

    #[inline]
    fn next_message_id(&mut self, router: &Router) -> MessageId {
        if self.serials.is_empty() {
            self.serials = router.ids.reserve_serials(SERIALS_PER_RESERVATION);
        }
        self.serials.start += 1;
        self.last_message_id(router)
    }
}

impl SendBatch {
    /// Returns the destination to record in a message. Each run of messages gets its own copy of the
    /// name. If all shared one, producers' and consumers' threads would contend for its reference count.
    #[inline]
    fn destination_of(&self, route: &Arc<Route>) -> Destination {
        let last = self.messages.last().filter(|last| Arc::ptr_eq(&last.route, route));
        match (last.and_then(|last| last.entry.message()), &route.target.destination) {
            (Some(message), _) => message.metadata().destination.clone(),
            (None, name) => Destination::new(name.kind(), name.name()),
        }
    }
}

impl SessionRoutes {
    #[inline]
    fn get(
        &mut self,
        context: &mut SessionContext,
        target: &Target,
    ) -> Result<Arc<Route>, Refusal> {
        let generation = context.router.route_generation.get();
        match &self.last {
            Some(last) if last.generation == generation && last.target == *target => {
                Ok(Arc::clone(last))
            }
            _ => self.look_up(context, target, generation),
        }
    }

    fn look_up(
        &mut self,
        context: &mut SessionContext,
        target: &Target,
        generation: u64,
    ) -> Result<Arc<Route>, Refusal> {
        let route = match self.cache.get(target, generation) {
            Some(cached) => cached,
            None => {
                if let Some(user) = context.identity.user()? {
                    let destination = context.router.network.without_node(&target.destination);
                    user.check_target(Permission::Send, &Target { destination, ..target.clone() })?;
                }
                quotas::check_target(&context.router, target)?;
                self.cache.insert(target.clone(), Route::find(&mut context.change(), target)?)
            }
        };
        Ok(Arc::clone(self.last.insert(route)))
    }
}
