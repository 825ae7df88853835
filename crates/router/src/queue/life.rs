//! How a queue is made, comes back from the journal, and is closed.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrymq_jms::Refusal;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    Backlog, Deferral, DeferredMessages, DurabilityBarrier, Entry, FederationState, Groups,
    Housekeeping, LastValues, Paging, Queue, QueueStats, Releases, Role, State,
};
use crate::dead_letters::Cause;
use crate::disk::Log;
use crate::effects::Effects;
use crate::memory::Memory;
use crate::policy::Policy;
use crate::stash::QueueStore;
use ferrymq_store::{AdminFlags, QueueId, StoredQueue};
use ferrymq_system::clock::Now;

impl Queue {
    pub(crate) fn new(
        id: QueueId,
        role: Role,
        policy: Policy,
        memory: &Arc<Memory>,
        has_journal: bool,
        now: Now,
    ) -> Arc<Self> {
        let (shared, removable) = match &role {
            Role::Queue(name) => (true, !name.kind().is_temporary()),
            Role::Subscription(it) => (it.is_shared(), false),
            Role::Outbox(..) => (true, false),
        };
        let definition = role.definition().filter(|_| has_journal);
        let durable = definition.is_some();
        let state = State {
            id,
            policy,
            durable,
            shared,
            closed: None,
            orders: AdminFlags::default(),
            next_seq: 0,
            messages: 0,
            bytes: 0,
            backlog: Backlog::default(),
            deferred: DeferredMessages::default(),
            releases: Releases::default(),
            groups: Groups::default(),
            last_values: LastValues::default(),
            paging: Paging::new(QueueStore::new(id, definition), Arc::clone(memory)),
            consumers: HashMap::default(),
            attached: 0,
            hungry: VecDeque::new(),
            exclusive: VecDeque::new(),
            draining: Vec::new(),
            ousted: Vec::new(),
            unfinished: false,
            gates: DurabilityBarrier::default(),
            upkeep: Housekeeping::new(removable, now.monotonic),
            books: QueueStats::default(),
            abroad: FederationState::default(),
        };
        Arc::new(Self { id, role, durable, state: Mutex::new(state) })
    }
}

impl State {
    /// Has the queue survive a restart even while it is empty, if it is durable.
    pub(crate) fn define(&mut self, effects: &mut Effects) {
        if self.durable {
            self.paging.stash.define(Log::Journal, effects);
        }
    }

    /// Takes back what the journal has, and leaves it there until it is wanted.
    pub(crate) fn restore(&mut self, stored: &StoredQueue<'_>, effects: &mut Effects) {
        self.paging.stash = QueueStore::restored(self.id);
        self.gates = DurabilityBarrier::restored(stored.mark());
        self.orders = stored.orders();
        for (seq, size, mut summary) in stored.messages() {
            if summary.attempts.is_dead_letter_pending() {
                let (entry, reason) =
                    (Entry::stored(size, summary), "failed just before a restart");
                self.count(seq, &entry);
                self.exile(seq, entry, Cause::Failed(reason.into()), effects);
                continue;
            } else if self.abroad.is_outbox {
                let mut entry = Entry::stored(size, summary);
                entry.flatten();
                self.admit(seq, entry, None, None, effects);
                continue;
            }
            let attempts = &mut summary.attempts;
            let due =
                summary.deliver_at.filter(|due| *due > effects.now.wall && attempts.failures == 0);
            if summary.deliver_at.is_some() && due.is_none() {
                self.record_due(seq, effects);
            }
            let may_have_been_seen = due.is_none() && seq < stored.mark();
            attempts.redeliveries = attempts.redeliveries.max(may_have_been_seen.into());
            self.admit(
                seq,
                Entry::stored(size, summary),
                due.map(|due| (due, Deferral::Scheduled)),
                summary.last_value.as_ref(),
                effects,
            );
        }
        self.next_seq = self.next_seq.max(stored.mark());
    }

    /// Dead-letters every message that no consumer has.
    pub(crate) fn dead_letter_all(&mut self, reason: &str, effects: &mut Effects) {
        while let Some(place) = self.backlog.oldest()
            && let Some(entry) = self.backlog.remove(place)
        {
            self.exile(place.seq(), entry, Cause::Failed(reason.into()), effects);
        }
        while let Some((seq, _, entry)) = self.deferred.pop_first() {
            self.exile(seq, entry, Cause::Failed(reason.into()), effects);
        }
    }

    /// Drops all its messages, and has its consumers cancelled.
    pub(crate) fn close(&mut self, why: Refusal, effects: &mut Effects) {
        if self.paging.exiling.is_empty() {
            self.paging.stash.delete(effects);
        } else {
            // Its dead letters are still to be read back, and the last fetch deletes it.
            self.paging.stash.abandon(effects);
        }
        self.consumers.drain().for_each(|(_, consumer)| consumer.signal_cancellation(effects));
        (self.backlog, self.deferred, self.last_values, self.groups) = Default::default();
        self.releases = Releases::default();
        self.hungry.clear();
        self.abroad.close();
        self.draining.clear();
        self.closed = Some(why);
    }
}
