//! The mutable state of a queue, which coordinates the queue's parts.
//!
//! This file has the operations on the queue as a whole and the steps that end every change.
//! `consuming` has the operations of consumers, `settings` the queue's own settings, `inspect` the
//! queries, and `reports` the statistics.

mod consuming;
mod inspect;
mod member;
mod reports;
mod retention;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Message, Refusal};
use ferrymq_store::{AdminFlags, Position, QueueId, QueueOp, Seq, StoredQueue};
use ferrymq_system::clock::{MonotonicTime, Now};

use self::retention::RetentionRole;
use self::settings::OwnSettings;
use super::account::{Account, Lag};
use super::consumers::Consumers;
use super::demand::DemandWatch;
use super::entry::NewEntry;
use super::housekeeping::{DeadlineChange, Housekeeping};
use super::messages::Messages;
use super::paging::Paging;
use super::scan::ScannedMessage;
use super::stats::QueueStats;
use super::{Role, earlier};
use crate::disk::Log;
use crate::effects::Effects;
use crate::policy::Policy;
use crate::queue_store::QueueStore;
use crate::reads::Fetch;
use crate::resources::{ENTRY_SIZE, Resources};
use crate::tenants::Tenant;

/// A queue has stalled when no message has left it for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// How soon a consumer that has had to wait for metadata is tried again.
const METADATA_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The memory for a paged-out message in its log's ledger.
const LEDGER_ENTRY_SIZE: usize = 18;

/// Everything in a queue that changes. It does no I/O and reads no clock: it takes the time from
/// [`Effects`], and leaves there the records to write and the connections to wake.
///
/// The router ends every change by calling [`Self::dispatch`], staging the records, and then
/// calling [`Self::staged_at`], [`Self::next_fetch`], [`Self::update_permits`] and
/// [`Self::update_deadline`].
pub(crate) struct State {
    id: QueueId,
    is_durable: bool,
    /// Whether the queue belongs to another part of the broker rather than to clients.
    is_internal: bool,
    /// Whether the queue is deleted once it has been idle for its policy's timeout.
    is_removable: bool,
    /// Whether the settings file declares the queue, which is then never deleted.
    is_declared: bool,
    /// Why the queue was deleted, if it was.
    closed: Option<Box<Refusal>>,
    admin_flags: AdminFlags,
    settings: Option<Box<OwnSettings>>,
    messages: Messages,
    consumers: Consumers,
    housekeeping: Housekeeping,
    stats: QueueStats,
    demand_watch: DemandWatch,
    account: Account,
    /// How many of the attached consumers have reached the queue through a wildcard.
    wildcard_consumers: u32,
    retention: Option<Box<RetentionRole>>,
}

impl State {
    pub(super) fn new(
        role: &Role,
        policy: Arc<Policy>,
        is_durable: bool,
        store: QueueStore,
        tenant: Option<Arc<Tenant>>,
        resources: &Arc<Resources>,
        now: MonotonicTime,
    ) -> Self {
        let (is_shared, is_removable, is_internal) = match role {
            Role::Queue(name) => (true, !name.kind().is_temporary(), false),
            Role::Subscription(subscription) => (subscription.is_shared(), false, false),
            Role::Internal { .. } => (true, false, true),
        };
        let (id, paging) = (store.id, Paging::new(store, Arc::clone(resources)));
        Self {
            id,
            is_durable,
            is_internal,
            is_removable,
            is_declared: false,
            closed: None,
            admin_flags: AdminFlags::default(),
            settings: None,
            account: Account::new(role, tenant.as_deref(), resources),
            messages: Messages::new(id, policy, tenant, is_durable, paging, now),
            consumers: Consumers::new(is_shared),
            housekeeping: Housekeeping::default(),
            stats: if is_internal { QueueStats::unlisted() } else { QueueStats::default() },
            demand_watch: DemandWatch::default(),
            wildcard_consumers: 0,
            retention: None,
        }
    }

    /// Records a durable queue in the journal, so that it survives a restart even while empty.
    pub(crate) fn define(&mut self, effects: &mut Effects) {
        self.messages.define(effects);
    }

    /// Fills a new queue with what the journal has of it. The messages stay paged out.
    pub(crate) fn restore(&mut self, stored: &StoredQueue<'_>, effects: &mut Effects) {
        self.admin_flags = stored.admin_flags();
        if let Some(record) = stored.settings() {
            self.apply_settings(record.current(), record.declared(), effects);
        }
        self.messages.restore(stored, effects);
        self.restore_arrivals(effects.now.wall);
        self.restore_retention(stored, effects);
    }

    /// Makes a new queue strictly ordered, and restores it if the journal has it.
    ///
    /// Such a queue delivers by sequence number alone, ignoring priority, expiry, delays, groups
    /// and last-value keys. A persistent message is delivered only once it is durable, and no number
    /// is used twice, even after a restart. One number therefore tells a receiver which messages it
    /// already has. `epoch` is the broker's epoch, from which the numbers start.
    pub(crate) fn open_strictly_ordered(
        &mut self,
        stored: Option<&StoredQueue<'_>>,
        epoch: u64,
        effects: &mut Effects,
    ) {
        self.admin_flags = stored.map(StoredQueue::admin_flags).unwrap_or_default();
        self.messages.open_strictly_ordered(stored, epoch, effects);
    }

    /// Adds a message, or the run of messages that `new_entry` stands for.
    pub(crate) fn push(&mut self, new_entry: &NewEntry, effects: &mut Effects) {
        self.housekeeping.schedule_sweep(effects.now.monotonic);
        if let Some(message) = new_entry.message().filter(|_| !self.is_internal) {
            self.stats.arrivals.push(self.messages.next_seq(), message.metadata().arrived);
        }
        self.messages.push(new_entry, self.has_consumers(), effects, |messages, effects| {
            dispatch(&mut self.consumers, self.admin_flags.paused, messages, effects);
        });
        self.retain(new_entry, effects);
        self.account.set_stored(self.messages.bytes());
    }

    /// Adds a dead letter from a queue of `user`. It stays on that user's quota, because the
    /// subscriptions of several users share their topic's dead-letter queue.
    pub(crate) fn push_dead_letter(
        &mut self,
        new_entry: &NewEntry,
        user: Option<&Tenant>,
        effects: &mut Effects,
    ) {
        self.push(new_entry, effects);
        user.inspect(|user| self.account.charge_to(user, new_entry.amount().1));
    }

    /// Adds a message that was [relayed](NewEntry::relayed) from another broker, unless the
    /// queue is closed or internal. A crash would make that broker send a persistent message again,
    /// so consumers get it only once it is durable.
    pub(crate) fn push_relayed(&mut self, new_entry: &NewEntry, effects: &mut Effects) {
        if self.is_internal || self.is_closed() {
            return;
        } else if new_entry.persistent {
            self.hold_back_until_durable();
        }
        let seq = self.messages.next_seq();
        self.push(new_entry, effects);
        if new_entry.persistent {
            self.messages.record_history(seq, new_entry.entry.counts, effects);
        }
    }

    /// Holds the next message, and all after it, until the current change is durable. A consumer
    /// must not see part of a transaction that a crash could still undo.
    pub(crate) fn hold_back_until_durable(&mut self) {
        self.messages.hold_back_until_durable();
    }

    /// Sets and journals an operator's flags. Pausing recalls the messages that are assigned to
    /// consumers and not yet taken.
    pub(crate) fn set_admin_flags(&mut self, flags: AdminFlags, effects: &mut Effects) {
        if self.is_closed() {
            return;
        }
        self.admin_flags = flags;
        self.consumers.wake_idle();
        if flags.paused {
            self.consumers.recall_all(&mut self.messages, effects);
        }
        if self.is_durable {
            self.define(effects);
            effects.record(Log::Journal, QueueOp::SetAdminFlags(self.id, flags));
        }
    }

    /// Removes a message that a scan found, and returns whether it did. A message is not removed if
    /// a consumer has it, or if it has moved since the scan.
    pub(crate) fn remove_scanned(
        &mut self,
        scanned: &ScannedMessage,
        effects: &mut Effects,
    ) -> bool {
        self.messages.remove_at(scanned.at.location(), effects)
    }

    /// Removes a message that could not be read. Its log keeps it unless its bytes have been `saved`
    /// elsewhere.
    pub(crate) fn remove_damaged(&mut self, seq: Seq, saved: bool, effects: &mut Effects) {
        self.messages.remove_damaged(seq, saved, effects);
    }

    /// Dead-letters every message that no consumer has.
    pub(crate) fn dead_letter_all(&mut self, reason: &str, effects: &mut Effects) {
        self.messages.dead_letter_all(reason, effects);
    }

    /// Deletes the queue: drops its messages, and cancels its consumers with the reason `why`.
    pub(crate) fn close(&mut self, why: Refusal, effects: &mut Effects) {
        self.messages.close(effects);
        self.consumers.cancel_all(effects);
        self.demand_watch.rearm();
        self.account.close();
        self.closed = Some(why.into());
    }

    /// Assigns messages to the consumers that have room, and keeps the rest within the queue's limits.
    pub(crate) fn dispatch(&mut self, effects: &mut Effects) {
        dispatch(&mut self.consumers, self.admin_flags.paused, &mut self.messages, effects);
    }

    /// Tells the queue the journal position of the current change, and how far the journal is synced.
    pub(crate) fn staged_at(&mut self, position: Position, durable: Position) {
        self.messages.barrier_mut().staged_at(position, durable);
    }

    /// Returns the messages to read from disk now, if any. The caller passes them to
    /// [`Self::page_in`], and then calls [`Self::end_fetch`].
    pub(crate) fn next_fetch(&mut self, now: MonotonicTime) -> Option<Fetch> {
        self.messages.next_fetch(self.consumers.readers(), now)
    }

    /// Makes the queue's permits cover what it holds now.
    #[inline]
    pub(crate) fn update_permits(&mut self) {
        let settings_size = self.settings.as_ref().map_or(0, |own| own.memory_size());
        let heap_size = self.messages.heap_size() + self.stats.arrivals.heap_size();
        self.account.set_heap_size(heap_size + settings_size);
        self.account.set_stored(self.messages.bytes());
        self.account.limit_lag(|| index_size(&self.messages));
    }

    /// For a non-durable subscription, returns the limit on lag that it has passed, if any.
    /// `max_bytes` is the limit on the size of its messages.
    pub(crate) fn excess_lag(&mut self, max_bytes: usize) -> Option<Lag> {
        if self.is_closed() {
            return None;
        } else if self.bytes() > max_bytes {
            return Some(Lag::Messages(max_bytes));
        }
        let (lag, has_backlog) = (self.consumers.index_lag()?, !self.messages.backlog().is_empty());
        self.account.check_lag(lag, index_size(&self.messages), has_backlog)
    }

    /// Takes the messages that a fetch has read.
    pub(crate) fn page_in(&mut self, fetched: Vec<(Seq, Message)>, effects: &mut Effects) {
        self.messages.page_in(fetched, effects);
        self.housekeeping.schedule_sweep(effects.now.monotonic);
    }

    /// Allows the next fetch. A closed queue whose last dead letter has left is deleted from disk.
    pub(crate) fn end_fetch(&mut self, effects: &mut Effects) {
        self.messages.paging_mut().end_fetch();
        self.delete_if_finished(effects);
    }

    /// Returns how the time of the next [`Self::tick`] must change, if at all.
    pub(crate) fn update_deadline(&mut self, now: Now) -> Option<DeadlineChange> {
        if self.is_finished() {
            return self.housekeeping.cancel_deadline();
        }
        if self.messages.paging().awaits_scratch() {
            self.housekeeping.schedule_sweep(now.monotonic);
        }
        let dispatch = match self.consumers.is_dispatch_unfinished() {
            true => Some(now.monotonic),
            false => (self.consumers.awaits_metadata() || self.messages.paging().awaits_metadata())
                .then(|| now.monotonic + METADATA_RETRY_INTERVAL),
        };
        if let Some(own) = &mut self.settings {
            own.record_use(!self.consumers.is_empty(), now.monotonic);
        }
        let consumers = earlier(dispatch, self.consumers.next_timeout());
        let due =
            earlier(consumers, earlier(self.messages.next_deadline(now), self.removal_time()));
        self.housekeeping.advance_deadline(earlier(due, self.next_trim(now)))
    }

    /// Does a bounded amount of the work that is due. `deadline` is that of the timer that fired.
    /// Returns how many deliveries have timed out.
    pub(crate) fn tick(&mut self, deadline: MonotonicTime, effects: &mut Effects) -> usize {
        self.housekeeping.record_timer_fired(deadline);
        let timed_out = self.consumers.take_back_overdue(&mut self.messages, effects);
        self.messages.process_due(effects);
        self.trim_retained(effects);
        self.housekeeping.sweep_if_due(&mut self.messages, &mut self.consumers, effects);
        self.delete_if_finished(effects);
        if self.messages.drop_expired_pages(effects.now.monotonic) {
            // Some of their messages may have been assigned to a stalled consumer since the last sweep.
            self.housekeeping.schedule_sweep(effects.now.monotonic);
        }
        timed_out
    }

    /// Makes the sweep look again at the messages that it has left in memory, to page them out.
    pub(crate) fn restart_sweep(&mut self, now: MonotonicTime) {
        self.housekeeping.restart_sweep(now);
        self.consumers.restart_sweep();
    }

    /// Returns whether the queue has been unused for long enough to be deleted.
    pub(crate) fn is_idle(&self, now: MonotonicTime) -> bool {
        self.removal_time().is_some_and(|due| due <= now)
    }

    /// Returns whether the queue has at least `bytes` of messages, and its consumers have stalled.
    pub(crate) fn has_stalled_with(&self, bytes: usize, now: MonotonicTime) -> bool {
        self.memory_size() >= bytes && now.since(self.messages.last_activity()) >= STALL_TIMEOUT
    }

    fn delete_if_finished(&mut self, effects: &mut Effects) {
        if self.is_finished() {
            self.messages.paging_mut().store_mut().delete(effects);
        }
    }

    /// Returns when the queue is deleted, unless it is used before then. A queue with settings of its
    /// own is kept while it is idle, because the next client to create it might not give them.
    fn removal_time(&self) -> Option<MonotonicTime> {
        match &self.settings {
            _ if self.is_declared => None,
            Some(_) if self.is_closed() || self.admin_flags.paused => None,
            Some(own) if self.settings().is_some() => own.expires_at(),
            _ => self.idle_at(),
        }
    }

    fn idle_at(&self) -> Option<MonotonicTime> {
        let is_removable = self.is_removable && self.admin_flags.are_none();
        let is_unused = is_removable && self.messages.count() == 0 && !self.is_named_by_consumer();
        is_unused.then(|| self.messages.last_activity() + self.messages.policy().idle_timeout)
    }

    /// Returns whether the queue is closed and its last dead letter has left.
    fn is_finished(&self) -> bool {
        self.is_closed() && !self.messages.has_dead_letters()
    }
}

/// Implements [`State::dispatch`]. Messages that are too old leave first, so that no consumer gets
/// them. Those that do not fit leave afterwards, so that none is dropped that a consumer can take.
#[inline]
fn dispatch(
    consumers: &mut Consumers,
    is_paused: bool,
    messages: &mut Messages,
    effects: &mut Effects,
) {
    if !messages.has_backlog_limits() {
        return consumers.dispatch(is_paused, messages, effects);
    } else if !messages.expire_by_age(consumers.attached_count() > 0, effects) {
        return consumers.postpone_dispatch();
    }
    consumers.dispatch(is_paused, messages, effects);
    if messages.drop_oldest(effects) {
        // A dropped message may have held back its group, or a consumer that waited for the disk.
        consumers.dispatch(is_paused, messages, effects);
    }
}

/// Returns about how much metadata a queue's messages take, here and in the ledger.
fn index_size(messages: &Messages) -> usize {
    messages.heap_size()
        + messages.unacked_count() * ENTRY_SIZE
        + messages.count() * LEDGER_ENTRY_SIZE
}
