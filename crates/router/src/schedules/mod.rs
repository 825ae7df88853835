//! Repeating and cron schedules.
//!
//! A send that asks for a schedule is routed, admitted, checked for duplicates and committed like any
//! other, but publishing it starts the schedule and adds nothing to a queue. The message stays in
//! memory, where it counts as metadata. Each firing then publishes a new message.
//!
//! The journal has each schedule as one message in a queue of their own. A firing replaces that
//! message with one that has the new progress, in the same batch that stores the firing.

mod firing;
mod intake;
mod table;
mod timing;

use std::sync::{Arc, OnceLock};

use ferrymq_jms::{
    BrokerAnnotations, IncomingMessage, Message, MessageId, Refusal, Schedule, Target,
};
use ferrymq_store::{Definition, QueueId, QueueOp, Seq, StoredQueue, Writer};
use ferrymq_system::Budget;
use ferrymq_system::clock::Now;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::error;

pub(crate) use self::firing::run;
pub(crate) use self::intake::prepare;
pub(crate) use self::table::Entry;
use self::table::Table;
use crate::Router;
use crate::counters::Counter;
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::restore::for_each_message;

/// Schedules may take the metadata limit divided by this.
const METADATA_DIVISOR: usize = 2;

/// A scan releases the lock after this many schedules.
const SCAN_STEP: usize = 512;

/// Owns all schedules.
pub(crate) struct Scheduler {
    /// This lock is held for the whole of a firing, so that a cancellation cannot overlap with one.
    table: Mutex<Table>,
    /// Notified when a schedule is added that is due before all others.
    has_new_first: Notify,
    /// The part of the metadata budget that schedules may take.
    budget: Arc<Budget>,
    /// The journal's queue of schedules, once there has been one.
    store: OnceLock<QueueId>,
    next_seq: Counter,
}

impl Scheduler {
    pub(crate) fn new(metadata_limit: usize) -> Self {
        let (table, has_new_first, store, next_seq) = Default::default();
        Self {
            table,
            has_new_first,
            budget: Budget::new(metadata_limit / METADATA_DIVISOR),
            store,
            next_seq,
        }
    }

    pub(crate) fn set_metadata_limit(&self, metadata_limit: usize) {
        self.budget.set_limit(metadata_limit / METADATA_DIVISOR);
    }

    pub(crate) fn len(&self) -> usize {
        self.table.lock().len()
    }

    /// Returns how many schedules cannot send the message that is due.
    pub(crate) fn blocked(&self) -> usize {
        self.table.lock().blocked()
    }

    /// Records the schedule of a message that [`prepare`] accepted. The caller must [`Self::start`]
    /// it once the records are staged.
    #[cold]
    pub(crate) fn record_new(
        &self,
        router: &Router,
        message: &Message,
        target: &Target,
        effects: &mut Effects,
    ) -> Option<Box<Entry>> {
        let mut entry = split(message, message.incoming().clone())?;
        entry.schedule.subscription = target.subscription.as_deref().map(String::from);
        if router.disk.exists() && !target.destination.kind().is_temporary() {
            // Each schedule defines the queue, because any of them may be the first to be staged.
            let store = *self.store.get_or_init(|| router.ids.next());
            effects.record(Log::Journal, QueueOp::Define(store, Definition::Schedules.into()));
            let seq = *entry.seq.insert(self.next_seq.add(1));
            self.record(&entry.message, &entry.schedule, seq, effects);
        }
        Some(entry)
    }

    /// Lets schedules fire. The caller must hold no lock.
    #[cold]
    pub(crate) fn start(&self, entries: impl IntoIterator<Item = Box<Entry>>) {
        let mut table = self.table.lock();
        table.follow_clock(Now::read());
        let first = table.next_try();
        entries.into_iter().for_each(|entry| table.insert(entry));
        if table.next_try() != first {
            self.has_new_first.notify_one();
        }
    }

    /// Reads the schedules from a recovered journal.
    pub(crate) fn restore(
        &self,
        router: &Router,
        journal: &Writer,
        stored: &StoredQueue<'_>,
    ) -> Result<(), Refusal> {
        self.store.get_or_init(|| stored.id);
        self.next_seq.add(stored.messages().last().map_or(0, |(seq, ..)| seq + 1));
        let mut invalid = 0;
        let damaged = for_each_message(journal, stored, |seq, message| {
            let is_new = self.table.lock().get(message.metadata().id).is_none();
            match restored(router, seq, &message).filter(|_| is_new) {
                Some(entry) => self.start([entry]),
                None => invalid += 1,
            }
            Ok(())
        })?;
        if let schedules @ 1.. = damaged + invalid {
            error!(schedules, "skipping schedules that are damaged in the journal");
        }
        Ok(())
    }

    /// Calls `read` with the schedule that has this id.
    pub(crate) fn get<T>(&self, id: MessageId, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        self.table.lock().get(id).map(read)
    }

    /// Calls `visit` for some of the schedules whose ids are above `after`, oldest first. Returns the
    /// id after which to go on, unless there were none.
    pub(crate) fn scan(
        &self,
        after: Option<MessageId>,
        mut visit: impl FnMut(&Entry),
    ) -> Option<MessageId> {
        let table = self.table.lock();
        let visit_and_name = |_, entry| {
            visit(entry);
            Some(Entry::id(entry))
        };
        table.iter_after(after).take(SCAN_STEP).fold(None, visit_and_name)
    }

    /// Ends a schedule, and returns whether it existed. The caller stages the record.
    pub(crate) fn cancel(&self, id: MessageId, effects: &mut Effects) -> bool {
        let removed = self.table.lock().remove(id);
        removed.inspect(|entry| self.record_removal(entry.seq, effects)).is_some()
    }

    /// Records a schedule under a new number. The journal refers to large bytes that it has already.
    fn record(&self, message: &Message, schedule: &Schedule, seq: Seq, effects: &mut Effects) {
        let mut incoming = message.incoming().clone();
        incoming.annotate().schedule = Some(schedule.clone().into());
        let stored = message.derive(incoming, message.metadata().clone());
        effects.record_enqueue(Log::Journal, Source::Memory(&stored), self.store_id(), seq);
    }

    fn record_removal(&self, seq: Option<Seq>, effects: &mut Effects) {
        seq.into_iter().for_each(|seq| effects.record_removal(Log::Journal, self.store_id(), seq));
    }

    fn store_id(&self) -> QueueId {
        *self.store.get().expect("a stored schedule has a queue in the journal")
    }
}

/// Separates a message from its schedule. `incoming` is the message's, with bytes that are counted.
fn split(message: &Message, mut incoming: IncomingMessage) -> Option<Box<Entry>> {
    let schedule = *incoming.annotate().schedule.take()?;
    incoming.broker_annotations.take_if(|rest| **rest == BrokerAnnotations::default());
    incoming.headers.has_schedule = false;
    let message = Message::new(incoming, message.metadata().clone(), Arc::new(()));
    Some(Entry { message, schedule, seq: None, blocked: None }.into())
}

/// Returns a stored message that has a schedule, in the form in which publishing it starts that
/// schedule. It is counted even if a limit has been lowered since.
pub(crate) fn restore_unstarted(router: &Router, message: &Message) -> Option<Message> {
    let schedule = message.broker_annotations()?.schedule.as_ref()?;
    let tenant = schedule.user.as_deref().map(|user| router.tenants.get(user));
    let mut incoming = message.incoming().clone();
    let size = intake::size_of_schedule(&incoming, schedule, &message.metadata().destination);
    incoming.encoded = intake::counted_copy(router, tenant.as_deref(), &incoming.encoded, size);
    incoming.headers.has_schedule = true;
    Some(Message::new(incoming, message.metadata().clone(), Arc::new(())))
}

/// Returns the entry of a stored schedule.
fn restored(router: &Router, seq: Seq, message: &Message) -> Option<Box<Entry>> {
    let mut entry = split(message, restore_unstarted(router, message)?.incoming().clone())?;
    entry.seq = Some(seq);
    if let Some(frame) = message.stored_frame(Log::Journal as usize) {
        entry.message.remember_frame(Log::Journal as usize, frame);
    }
    Some(entry)
}
