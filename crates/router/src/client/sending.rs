//! Sends and commits in their order, and back-pressure.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Address, Condition, Refusal, RequestId, TransactionId};

use super::ClientSession;
use super::bridging::Room;
use super::loading::Send;
use crate::memory::MemoryPermit;
use crate::shortage::{ResourceAlarm, ResourceState};
use ferrymq_system::clock::Now;

/// How much a connection may have waiting for memory before we stop reading from it. Until then,
/// acknowledgements that come behind its sends still get through, and may be what frees memory.
/// It is more than an AMQP link gets credit for.
const MAX_PENDING_BYTES: usize = 12 << 20;

/// The same for a connection that has nothing to acknowledge.
const MAX_PENDING_OF_PRODUCER: usize = 256 << 10;

pub(super) struct Pending {
    pub(super) request_id: RequestId,
    arrived: Now,
    work: Work,
}

pub(super) enum Work {
    Send(Address, Send),
    Commit(TransactionId),
    /// A command that is known to fail, in its place among the others.
    Refuse(Refusal),
}

impl Work {
    fn weight(&self) -> usize {
        match self {
            Self::Send(_, send) => send.incoming.encoded.len() + size_of::<Pending>(),
            Self::Commit(_) | Self::Refuse(_) => size_of::<Pending>(),
        }
    }
}

impl ClientSession {
    /// Gives the next send memory that is already counted, so that it does not wait for more.
    pub fn set_reserved_memory(&mut self, permit: Option<Arc<MemoryPermit>>) {
        self.prepaid = permit;
    }

    /// Whether so much waits for room, or for the disk, that the connection should read no more.
    pub fn is_congested(&self) -> bool {
        let most =
            if self.consumers.is_empty() { MAX_PENDING_OF_PRODUCER } else { MAX_PENDING_BYTES };
        self.pending_bytes >= most
            || self.pace.is_ahead()
            || self.link.as_ref().is_some_and(|link| link.is_congested())
    }

    /// When to try again the sends that wait for memory: soon at first, then less and less often.
    pub fn retry_in(&self) -> Option<Duration> {
        let relayed = || self.link.as_ref()?.waiting_since();
        let since = self.pending.front().map(|first| first.arrived.monotonic).or_else(relayed)?;
        let waited = self.effects.now.monotonic.since(since);
        Some((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)))
    }

    /// Lets the waiting sends in over the budget, because the broker is stopping.
    pub fn admit_pending_sends(&mut self) {
        self.work_off(Some(ResourceState::AMPLE));
        self.post_last();
    }

    /// Loads a send at once, unless it has to wait.
    #[inline]
    pub(super) fn take_in(&mut self, to: &Address, send: Send) -> RequestId {
        if self.pending.is_empty() {
            let supply = self.supply_for(&send);
            if self.resource_alarm(to, &send, supply).is_none()
                && matches!(self.room_for(to, &send.incoming), Room::Enough)
            {
                let request_id = self.issue_request_id();
                self.load(request_id, self.effects.now.wall, to, send);
                return request_id;
            }
        }
        self.enqueue(Work::Send(to.clone(), send))
    }

    /// Carries out a commit or a refusal at once, unless it is behind a send that waits.
    pub(super) fn take_in_turn(&mut self, work: Work) -> RequestId {
        let request_id = self.enqueue(work);
        if self.pending.len() == 1 {
            self.work_off(None);
        }
        request_id
    }

    fn enqueue(&mut self, work: Work) -> RequestId {
        let request_id = self.issue_request_id();
        self.pending_bytes += work.weight();
        self.pending.push_back(Pending { request_id, arrived: self.effects.now, work });
        request_id
    }

    /// Puts a commit that the client has not asked for behind the last pending work below `end`,
    /// whose ticket it shares.
    pub(super) fn insert_commit(&mut self, transaction: TransactionId, end: u64) {
        let index = self.pending.partition_point(|it| it.request_id.0 < end);
        let (Pending { request_id, arrived, .. }, work) =
            (&self.pending[index - 1], Work::Commit(transaction));
        self.pending_bytes += work.weight();
        self.pending.insert(index, Pending { request_id: *request_id, arrived: *arrived, work });
    }

    /// Carries out what is pending, up to the first send that has to wait.
    pub(super) fn work_off(&mut self, granted: Option<ResourceState>) {
        while let Some(Pending { request_id, arrived, work }) = self.pending.pop_front() {
            let shortage = match &work {
                Work::Send(to, send) => {
                    let supply = self.supply_for(send);
                    self.resource_alarm(to, send, granted.unwrap_or(supply))
                }
                Work::Commit(_) | Work::Refuse(_) => None,
            };
            let shortage = shortage.filter(|_| !self.may_overdraw(request_id));
            let may_wait = || {
                self.is_bridge
                    || self.effects.now.monotonic.since(arrived.monotonic)
                        < self.router.settings.send_wait
            };
            if let Some(shortage) = shortage.filter(|_| may_wait()) {
                self.router.report(shortage, self.effects.now);
                return self.pending.push_front(Pending { request_id, arrived, work });
            }
            let room = match &work {
                Work::Send(to, send) if granted.is_none() => self.room_for(to, &send.incoming),
                _ => Room::Enough,
            };
            if matches!(room, Room::NotYet) {
                return self.pending.push_front(Pending { request_id, arrived, work });
            }
            self.pending_bytes -= work.weight();
            if let Room::Never(refusal) = room {
                // This refusal is not fatal, because the bridge answers it with a dead letter.
                self.refusals.push((request_id, refusal));
                continue;
            }
            match (work, shortage) {
                (Work::Send(to, send), None) => self.load(request_id, arrived.wall, &to, send),
                (Work::Send(to, send), Some(shortage)) => {
                    self.refuse_send(request_id, send.transaction, self.give_up(&to, shortage));
                }
                (Work::Commit(transaction), _) => {
                    self.post();
                    if let Err(refusal) = self.carry_out_commit(transaction, request_id) {
                        self.refuse(request_id, refusal);
                    }
                }
                (Work::Refuse(refusal), _) => self.refuse_send(request_id, None, refusal),
            }
        }
    }

    #[inline]
    fn resource_alarm(
        &mut self,
        to: &Address,
        send: &Send,
        supply: ResourceState,
    ) -> Option<ResourceAlarm> {
        if self.fatal.is_some() {
            return None;
        }
        let supply = if send.prepaid.is_some() { supply.prepaid() } else { supply };
        supply.lacks(send.incoming.headers.persistent, || self.keeps_up(to))
    }

    /// Whether a message would go straight to consumers. It is asked when there is no disk to hold
    /// a backlog, so stalled subscribers in the way are cancelled, and hold up nobody for long.
    fn keeps_up(&mut self, to: &Address) -> bool {
        let (router, effects) = (&self.router, &mut self.effects);
        let (share, mut keeps_up) = (router.memory.limit() / 8, true);
        for target in to.targets() {
            // One that cannot be routed is refused at once.
            let Ok(route) = self.routes.get(router, target, effects) else { return true };
            for queue in &route.queues {
                keeps_up &= queue.lock().keeps_up();
                if queue.is_transient()
                    && queue.lock().has_stalled_with(share, effects.now.monotonic)
                {
                    router.cut_off(queue, share, effects);
                }
            }
        }
        keeps_up
    }

    fn give_up(&self, to: &Address, shortage: ResourceAlarm) -> Refusal {
        let (wait, cause) = (self.router.settings.send_wait, self.router.describe(shortage));
        Condition::LimitExceeded
            .because(format!("a send to {to} waited {wait:?} for room: {cause}"))
    }
}
