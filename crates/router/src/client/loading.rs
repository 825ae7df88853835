//! Gathers a connection's sends into loads, each of which is posted as one.

use std::mem::take;
use std::sync::Arc;

use ferrymq_jms::{
    Address, Condition, Destination, IncomingMessage, Message, MessageId, Metadata, Refusal,
    RequestId, Target, Timestamp, TransactionId,
};

use super::ClientSession;
use super::identity::UserIdValidator;
use crate::destinations::Route;
use crate::memory::{Memory, MemoryPermit};
use crate::post::{ENTRIES_PER_POST, Mode, RoutedMessage};
use crate::queue::NewEntry;
use crate::shortage::ResourceState;

/// About what a protocol puts around a message, to tell how many a read has.
const FRAMING: usize = 32;

const SERIALS_PER_LEASE: u64 = 1 << 12;

pub(super) struct Send {
    pub(super) incoming: IncomingMessage,
    pub(super) transaction: Option<TransactionId>,
    pub(super) prepaid: Option<Arc<MemoryPermit>>,
}

/// The messages of one post, and what they cost.
pub(super) struct SendBatch {
    batch_messages: Vec<RoutedMessage>,
    supply: ResourceState,
    notary: Option<UserIdValidator>,
    permit: Arc<MemoryPermit>,
    bytes: usize,
    overhead: usize,
    entries: usize,
}

impl ClientSession {
    /// The id of the last message that was taken in, once there has been one.
    pub fn last_id(&self) -> MessageId {
        MessageId { epoch: self.router.epoch, serial: self.serials.start.saturating_sub(1) }
    }

    /// Has a load ready for `send`, and tells what there was for new messages when that began.
    #[inline]
    pub(super) fn supply_for(&mut self, send: &Send) -> ResourceState {
        match &self.load {
            Some(it) if self.router.may_add_to_post(it.entries, it.bytes + it.overhead) => {
                it.supply
            }
            _ => self.begin_load(send.incoming.encoded.len()),
        }
    }

    /// Makes a parcel for each target of a send: in the load, or in the send's transaction.
    #[inline]
    pub(super) fn load(
        &mut self,
        request_id: RequestId,
        arrived: Timestamp,
        to: &Address,
        send: Send,
    ) {
        if self.fatal.is_some() {
            return;
        }
        let Send { incoming, transaction, prepaid } = send;
        let mut load = self.load.take().expect("its supply was asked for");
        let (start, sent, prepaid) =
            (load.batch_messages.len(), (request_id, arrived), prepaid.as_ref());
        let wrapped = match to.targets() {
            [only] => self.wrap(only, incoming, sent, prepaid, &mut load),
            targets => self.wrap_for_each(targets, &incoming, sent, prepaid, &mut load),
        };
        match (&wrapped, transaction) {
            (Ok(()), None) => {}
            (Ok(()), Some(id)) => self.add_to_transaction(id, load.batch_messages.drain(start..)),
            (Err(_), _) => load.batch_messages.truncate(start),
        }
        self.load = Some(load);
        if let Err(refusal) = wrapped {
            self.refuse_send(request_id, transaction, refusal);
        }
    }

    pub(super) fn refuse_send(
        &mut self,
        request_id: RequestId,
        transaction: Option<TransactionId>,
        refusal: Refusal,
    ) {
        self.note_refused_send(transaction, &refusal);
        // What came before it may be refused too, and that comes first.
        self.post();
        self.refuse(request_id, refusal);
    }

    /// Posts what has been loaded so far.
    pub(super) fn post(&mut self) {
        let Some(load) = &mut self.load else { return };
        self.buffer_size = self.buffer_size.saturating_sub(load.bytes);
        load.permit.add(take(&mut load.bytes) + take(&mut load.overhead));
        if !load.batch_messages.is_empty() {
            let mode = if self.refusals_are_fatal { Mode::UntilRefused } else { Mode::Each };
            let full = self.router.post(
                &mut load.batch_messages,
                &self.identities,
                mode,
                &mut self.effects,
            );
            full.into_iter().for_each(|(request_id, refusal)| self.refuse(request_id, refusal));
        }
    }

    /// Posts the last messages of a read, which also answer for the part of it that none uses.
    pub(super) fn post_last(&mut self) {
        let Some(load) = &mut self.load else { return };
        if self.pending.is_empty() {
            load.bytes = load.bytes.max(self.buffer_size);
        }
        self.post();
        self.load = None;
    }

    fn begin_load(&mut self, first_size: usize) -> ResourceState {
        self.post();
        let sends = self.pending.len() + self.buffer_size / (first_size + FRAMING) + 1;
        let load = SendBatch {
            batch_messages: Vec::with_capacity(sends.min(ENTRIES_PER_POST)),
            supply: self.router.supply(self.effects.now),
            notary: self.notary(),
            permit: self.router.memory.permit(),
            bytes: 0,
            overhead: 0,
            entries: 0,
        };
        self.load.insert(load.into()).supply
    }

    fn wrap_for_each(
        &mut self,
        targets: &[Target],
        incoming: &IncomingMessage,
        sent: (RequestId, Timestamp),
        prepaid: Option<&Arc<MemoryPermit>>,
        load: &mut SendBatch,
    ) -> Result<(), Refusal> {
        for target in targets {
            match self.wrap(target, incoming.clone(), sent, prepaid, load) {
                // STOMP confirms such a send, so the other targets must get their copies.
                Err(gone) if gone.condition == Condition::Gone => self.router.count_drop(&gone),
                other => other?,
            }
        }
        Ok(())
    }

    #[inline]
    fn wrap(
        &mut self,
        target: &Target,
        mut incoming: IncomingMessage,
        (request_id, arrived): (RequestId, Timestamp),
        prepaid: Option<&Arc<MemoryPermit>>,
        load: &mut SendBatch,
    ) -> Result<(), Refusal> {
        let route = self.routes.get(&self.router, target, &mut self.effects)?;
        let metadata = Metadata { id: self.next_id(), arrived, destination: load.name_of(&route) };
        load.notary.iter().try_for_each(|notary| notary.attest(&mut incoming, &metadata))?;
        route.policy.complete(&mut incoming, &metadata);
        load.bytes += if prepaid.is_some() { 0 } else { incoming.encoded.len() };
        load.overhead += Memory::overhead(route.unfiltered.max(1));
        load.entries += route.queues.len();
        let new_entry = NewEntry::new(Message::new(
            incoming,
            metadata,
            prepaid.unwrap_or(&load.permit).clone(),
        ));
        if new_entry.duplicate_id.is_some() {
            self.router.check_room_for_duplicate_ids(&target.destination)?;
        }
        load.batch_messages.push(RoutedMessage { request_id, new_entry, route });
        Ok(())
    }

    #[inline]
    fn next_id(&mut self) -> MessageId {
        let serial = self.serials.next().unwrap_or_else(|| {
            let first = self.router.serials.add(SERIALS_PER_LEASE);
            self.serials = first + 1..first + SERIALS_PER_LEASE;
            first
        });
        MessageId { epoch: self.router.epoch, serial }
    }
}

impl SendBatch {
    /// Each run of messages has its own copy of the name. If all shared one, producers' and
    /// consumers' threads would fight over its reference count.
    #[inline]
    fn name_of(&self, route: &Arc<Route>) -> Destination {
        let last = self.batch_messages.last().filter(|last| Arc::ptr_eq(&last.route, route));
        match (last.and_then(|last| last.new_entry.message()), &route.target.destination) {
            (Some(message), _) => message.metadata().destination.clone(),
            (None, name) => Destination::new(name.kind(), name.name()),
        }
    }
}
