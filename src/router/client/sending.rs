//! Sends and commits in their order, and back-pressure.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Address, Condition, Refusal, Ticket, TransactionId};

use super::Client;
use super::bridging::Room;
use super::loading::Send;
use crate::router::memory::Charge;
use crate::router::shortage::{Shortage, Supply};
use crate::system::clock::Now;

/// How much a connection may have waiting for memory before we stop reading from it. Until then,
/// acknowledgements that come behind its sends still get through, and may be what frees memory.
/// It is more than an AMQP link gets credit for.
const MAX_PENDING_BYTES: usize = 12 << 20;

/// The same for a connection that has nothing to acknowledge.
const MAX_PENDING_OF_PRODUCER: usize = 256 << 10;

pub(super) struct Pending {
    pub(super) ticket: Ticket,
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
            Self::Send(_, send) => send.draft.encoded.len() + size_of::<Pending>(),
            Self::Commit(_) | Self::Refuse(_) => size_of::<Pending>(),
        }
    }
}

impl Client {
    /// Gives the next send memory that is already counted, so that it does not wait for more.
    pub(crate) fn prepay(&mut self, charge: Option<Arc<Charge>>) {
        self.prepaid = charge;
    }

    /// Whether so much waits for room, or for the disk, that the connection should read no more.
    pub(crate) fn is_congested(&self) -> bool {
        let most =
            if self.consumers.is_empty() { MAX_PENDING_OF_PRODUCER } else { MAX_PENDING_BYTES };
        self.pending_bytes >= most
            || self.pace.is_ahead()
            || self.link.as_ref().is_some_and(|link| link.is_congested())
    }

    /// When to try again the sends that wait for memory: soon at first, then less and less often.
    pub(crate) fn retry_in(&self) -> Option<Duration> {
        let relayed = || self.link.as_ref()?.waiting_since();
        let since = self.pending.front().map(|first| first.arrived.monotonic).or_else(relayed)?;
        let waited = self.effects.now.monotonic.since(since);
        Some((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)))
    }

    /// Lets the waiting sends in over the budget, because the broker is stopping.
    pub(crate) fn force_pending(&mut self) {
        self.work_off(Some(Supply::AMPLE));
        self.post_last();
    }

    /// Loads a send at once, unless it has to wait.
    #[inline]
    pub(super) fn take_in(&mut self, to: &Address, send: Send) -> Ticket {
        if self.pending.is_empty() {
            let supply = self.supply_for(&send);
            if self.shortage(to, &send, supply).is_none()
                && matches!(self.room_for(to, &send.draft), Room::Enough)
            {
                let ticket = self.issue_ticket();
                self.load(ticket, self.effects.now.wall, to, send);
                return ticket;
            }
        }
        self.enqueue(Work::Send(to.clone(), send))
    }

    /// Carries out a commit or a refusal at once, unless it is behind a send that waits.
    pub(super) fn take_in_turn(&mut self, work: Work) -> Ticket {
        let ticket = self.enqueue(work);
        if self.pending.len() == 1 {
            self.work_off(None);
        }
        ticket
    }

    fn enqueue(&mut self, work: Work) -> Ticket {
        let ticket = self.issue_ticket();
        self.pending_bytes += work.weight();
        self.pending.push_back(Pending { ticket, arrived: self.effects.now, work });
        ticket
    }

    /// Puts a commit that the client has not asked for behind the last pending work below `end`,
    /// whose ticket it shares.
    pub(super) fn insert_commit(&mut self, transaction: TransactionId, end: u64) {
        let index = self.pending.partition_point(|it| it.ticket.0 < end);
        let (Pending { ticket, arrived, .. }, work) =
            (&self.pending[index - 1], Work::Commit(transaction));
        self.pending_bytes += work.weight();
        self.pending.insert(index, Pending { ticket: *ticket, arrived: *arrived, work });
    }

    /// Carries out what is pending, up to the first send that has to wait.
    pub(super) fn work_off(&mut self, granted: Option<Supply>) {
        while let Some(Pending { ticket, arrived, work }) = self.pending.pop_front() {
            let shortage = match &work {
                Work::Send(to, send) => {
                    let supply = self.supply_for(send);
                    self.shortage(to, send, granted.unwrap_or(supply))
                }
                Work::Commit(_) | Work::Refuse(_) => None,
            };
            let shortage = shortage.filter(|_| !self.may_overdraw(ticket));
            let may_wait = || {
                self.is_bridge
                    || self.effects.now.monotonic.since(arrived.monotonic)
                        < self.router.settings.send_wait
            };
            if let Some(shortage) = shortage.filter(|_| may_wait()) {
                self.router.report(shortage, self.effects.now);
                return self.pending.push_front(Pending { ticket, arrived, work });
            }
            let room = match &work {
                Work::Send(to, send) if granted.is_none() => self.room_for(to, &send.draft),
                _ => Room::Enough,
            };
            if matches!(room, Room::NotYet) {
                return self.pending.push_front(Pending { ticket, arrived, work });
            }
            self.pending_bytes -= work.weight();
            if let Room::Never(refusal) = room {
                // This refusal is not fatal, because the bridge answers it with a dead letter.
                self.refusals.push((ticket, refusal));
                continue;
            }
            match (work, shortage) {
                (Work::Send(to, send), None) => self.load(ticket, arrived.wall, &to, send),
                (Work::Send(to, send), Some(shortage)) => {
                    self.refuse_send(ticket, send.transaction, self.give_up(&to, shortage));
                }
                (Work::Commit(transaction), _) => {
                    self.post();
                    if let Err(refusal) = self.carry_out_commit(transaction, ticket) {
                        self.refuse(ticket, refusal);
                    }
                }
                (Work::Refuse(refusal), _) => self.refuse_send(ticket, None, refusal),
            }
        }
    }

    #[inline]
    fn shortage(&mut self, to: &Address, send: &Send, supply: Supply) -> Option<Shortage> {
        if self.fatal.is_some() {
            return None;
        }
        let supply = if send.prepaid.is_some() { supply.prepaid() } else { supply };
        supply.lacks(send.draft.headers.persistent, || self.keeps_up(to))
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

    fn give_up(&self, to: &Address, shortage: Shortage) -> Refusal {
        let (wait, cause) = (self.router.settings.send_wait, self.router.describe(shortage));
        Condition::LimitExceeded
            .because(format!("a send to {to} waited {wait:?} for room: {cause}"))
    }
}
