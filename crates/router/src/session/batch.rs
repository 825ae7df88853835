//! Routes a session's sends, and gathers them into batches that are published as one.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{
    Address, Condition, Destination, IncomingMessage, Message, MessageId, Metadata, Refusal,
    RequestId, Target, Timestamp, TransactionId,
};
use ferrymq_system::Permit;

use super::context::SessionContext;
use super::routes::SessionRoutes;
use super::user_id::UserIdValidator;
use crate::disk::Log;
use crate::duplicates::DuplicateId;
use crate::publish::{MAX_BATCH_ENTRIES, PublishMode, RoutedMessage, batch_has_room, publish};
use crate::queue::NewEntry;
use crate::resources::{Admission, Demand, MemoryPermit, Shortage};
use crate::routing::Route;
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
    /// The permit that counts the message's bytes, and will be shared by the message.
    pub(super) memory: Arc<MemoryPermit>,
    /// The room that was reserved for the message while it was received, if any was.
    pub(super) reserved: Option<Box<Permit>>,
    /// The id by which the sender's history recognises a repeat, if the sender has one.
    pub(super) id: Option<Box<DuplicateId>>,
}

#[derive(Default)]
pub(super) struct Batcher {
    /// The batch that is being filled.
    batch: Option<Box<SendBatch>>,
    admission: Admission,
    routes: SessionRoutes,
    /// The serial numbers of the message ids that the session has reserved and not yet used.
    serials: Range<u64>,
}

/// The messages that are published together.
struct SendBatch {
    messages: Vec<RoutedMessage>,
    user_id_validator: Option<UserIdValidator>,
    /// The room that was reserved for large messages, which is kept until they are staged.
    reserved: Vec<Permit>,
    /// The permit of the latest messages, and the memory besides their bytes that it has yet to count.
    overhead: Option<(Arc<MemoryPermit>, usize)>,
    /// The memory that the messages take.
    bytes: usize,
    /// The most queue entries that the batch's messages can create.
    entries: usize,
}

/// What counts the bytes of a new message.
enum Backing {
    Permit(Arc<MemoryPermit>),
    /// Another copy of the same send.
    Copy(Message),
}

impl Batcher {
    pub(super) fn last_message_id(&self, router: &Router) -> MessageId {
        MessageId { epoch: router.ids.epoch(), serial: self.serials.start.saturating_sub(1) }
    }

    pub(super) fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Returns the route to a target, if the session may send there.
    #[inline]
    pub(super) fn route(
        &mut self,
        context: &mut SessionContext,
        target: &Target,
    ) -> Result<Arc<Route>, Refusal> {
        self.routes.get(context, target).cloned()
    }

    /// Returns whether there is a batch that may take another send.
    #[inline]
    pub(super) fn has_room(&self, context: &SessionContext) -> bool {
        let memory = context.router.memory();
        self.batch.as_ref().is_some_and(|batch| batch_has_room(memory, batch.entries, batch.bytes))
    }

    /// Makes sure that there is a batch with room for `send`. `following` is about how many bytes of
    /// other sends will follow.
    #[inline]
    pub(super) fn prepare(&mut self, context: &mut SessionContext, send: &Send, following: usize) {
        if !self.has_room(context) {
            self.begin_batch(context, following / (send.incoming.encoded.len() + FRAMING_SIZE) + 1);
        }
    }

    /// Admits a send in the usual case, where it is not stored and its batch has plenty of room.
    #[inline]
    pub(super) fn admit_if_plenty(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
        IncomingMessage { headers, encoded, .. }: &IncomingMessage,
    ) -> bool {
        let ([only], false) = (to.targets(), headers.persistent || headers.keyed) else {
            return false;
        };
        let route = self.routes.get(context, only);
        route.is_ok_and(|route| self.admission.admit_if_plenty(encoded.len(), route.max_copies()))
    }

    /// Reserves what a send needs in its queues, or returns what it must wait for. `demand` says what
    /// the caller knows of it. [`Self::prepare`] must have been called for the send.
    #[inline]
    pub(super) fn admit<'a>(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
        send: &'a Send,
        mut demand: Demand<'a>,
    ) -> Result<(), Shortage> {
        let Self { admission, routes, .. } = self;
        demand.reserved = send.reserved.as_deref();
        for target in to.targets() {
            match routes.get(context, target) {
                Ok(route) => demand.add(route, &send.incoming),
                // STOMP confirms a send to a deleted temporary, so the other targets get a copy.
                Err(gone) if gone.condition == Condition::Gone => {}
                // A send that cannot be routed does not wait, and is refused at once.
                Err(_) => {
                    admission.leave_lines();
                    return Ok(());
                }
            }
        }
        let SessionContext { router, effects, .. } = context;
        admission.admit(&router.resources, &demand, || routes.holding(router, effects, to, send))
    }

    /// Gives up the place in line of a send that has waited too long, or need not wait any more.
    pub(super) fn leave_lines(&mut self) {
        self.admission.leave_lines();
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
        Send { incoming, transaction, memory, reserved, id }: Send,
    ) {
        if context.requests.fatal_refusal().is_some() {
            return;
        }
        let mut batch = self.batch.take().expect("a batch is prepared before each send is added");
        batch.count(&memory, incoming.encoded.len());
        batch.reserved.extend(reserved.map(|permit| *permit));
        let (start, request) = (batch.messages.len(), (request_id, arrived));
        let mut added = match to.targets() {
            [only] => self.add_copy(
                context,
                &mut batch,
                only,
                (incoming, Backing::Permit(memory)),
                request,
            ),
            targets => targets.iter().try_for_each(|target| {
                // The later copies share the bytes of the first.
                let first = batch.messages.get(start).and_then(|first| first.entry.message());
                let backing = first
                    .cloned()
                    .map_or_else(|| Backing::Permit(Arc::clone(&memory)), Backing::Copy);
                match self.add_copy(
                    context,
                    &mut batch,
                    target,
                    (incoming.clone(), backing),
                    request,
                ) {
                    // STOMP confirms a send to a deleted temporary, so the other targets get a copy.
                    Err(gone) if gone.condition == Condition::Gone => {
                        context.router.counts.count_drop(&gone)
                    }
                    other => other?,
                }
                Ok(())
            }),
        };
        if let Some(id) = id {
            for RoutedMessage { entry, .. } in &mut batch.messages[start..] {
                entry.duplicate_id.get_or_insert_with(|| id.clone());
            }
        }
        match (&added, transaction) {
            (Ok(()), None) => {}
            (Ok(()), Some(id)) => {
                let SessionContext { router, effects, identity, .. } = context;
                let (messages, from) = (batch.messages.drain(start..), identity.publishers());
                effects.has_reserved_scratch = self.admission.has_reserved_scratch();
                added = router.transactions.add_messages(id, messages, from, router, effects);
                effects.has_reserved_scratch = false;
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
        batch.settle_overhead();
        if !batch.messages.is_empty() {
            effects.has_reserved_scratch = self.admission.has_reserved_scratch();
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
            effects.has_reserved_scratch = false;
        }
    }

    /// Publishes the batch, and gives back its reservations.
    #[inline]
    pub(super) fn finish(&mut self, context: &mut SessionContext) {
        if self.batch.is_some() {
            self.publish(context);
            // A large transaction's messages are recorded without being published.
            context.router.disk.stage(&mut context.effects);
            self.batch = None;
            self.admission.end_batch();
        }
    }

    fn begin_batch(&mut self, context: &mut SessionContext, expected: usize) {
        self.finish(context);
        for log in Log::BOTH {
            if context.effects.position(log) <= context.router.disk.durable(log) {
                self.admission.record_written(log);
            }
        }
        let batch = SendBatch {
            messages: Vec::with_capacity(expected.min(MAX_BATCH_ENTRIES)),
            user_id_validator: context
                .identity
                .user()
                .ok()
                .flatten()
                .and_then(UserIdValidator::new),
            reserved: Vec::new(),
            overhead: None,
            bytes: 0,
            entries: 0,
        };
        self.batch = Some(batch.into());
    }

    /// Adds the copy of a message for one target, with an id of its own.
    #[inline]
    fn add_copy(
        &mut self,
        context: &mut SessionContext,
        batch: &mut SendBatch,
        target: &Target,
        (mut incoming, backing): (IncomingMessage, Backing),
        (request_id, arrived): (RequestId, Timestamp),
    ) -> Result<(), Refusal> {
        let route = self.route(context, target)?;
        let id = self.next_message_id(&context.router);
        let metadata = Metadata { id, arrived, destination: batch.destination_of(&route) };
        if let Some(validator) = &batch.user_id_validator {
            validator.validate(&mut incoming, &metadata)?;
        }
        route.policy.apply_defaults(&mut incoming, &metadata);
        batch.entries += route.max_copies();
        let entry = NewEntry::new(match backing {
            Backing::Permit(permit) => Message::new(incoming, metadata, permit),
            Backing::Copy(first) => first.derive(incoming, metadata),
        });
        if entry.duplicate_id.is_some() {
            quotas::check_duplicate_window(
                &context.router,
                &mut context.effects,
                &target.destination,
            )?;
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
    /// Counts a message whose `size` bytes `permit` covers already. The permit is updated once for
    /// all the messages that share it.
    #[inline]
    fn count(&mut self, permit: &Arc<MemoryPermit>, size: usize) {
        self.bytes += size + Message::OVERHEAD;
        match &mut self.overhead {
            Some((last, bytes)) if Arc::ptr_eq(last, permit) => *bytes += Message::OVERHEAD,
            _ => {
                self.settle_overhead();
                self.overhead = Some((Arc::clone(permit), Message::OVERHEAD));
            }
        }
    }

    fn settle_overhead(&mut self) {
        self.overhead.take().inspect(|(permit, bytes)| permit.add(*bytes));
    }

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
