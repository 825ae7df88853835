//! A client that forwards a message and acknowledges it, while the send has to wait for room.
//!
//! The acknowledgement must not stand if the send is then refused, and yet it may be the only thing
//! that would make room. So such a send may overdraw the limits a little. If it must wait even so,
//! the acknowledgement waits behind it, in a transaction of its own.

use ferrymq_jms::{Enlistment, RequestId};

use super::ClientSession;

impl ClientSession {
    pub(super) fn may_overdraw(&self, send: RequestId) -> bool {
        self.refusals_are_fatal && send.0 < self.settled_behind && self.router.has_overdraft()
    }

    /// Makes each gathered settlement that came behind a waiting send depend on it.
    pub(super) fn tie_settlements(&mut self) {
        let waiting = self.pending.front().filter(|_| self.refusals_are_fatal);
        let Some(RequestId(first)) = waiting.map(|it| it.request_id) else { return };
        let mut settlements = std::mem::take(&mut self.settlements);
        for it in settlements.iter_mut().filter(|it| it.enlistment.is_none() && it.before > first) {
            let transaction = self.new_transaction();
            (self.enlist(transaction, it.consumer).and_then(|()| self.seal(transaction)))
                .expect("it has just been opened");
            it.enlistment = Some(Enlistment { transaction, forgotten: false });
            self.insert_commit(transaction, it.before);
        }
        self.settlements = settlements;
    }
}
