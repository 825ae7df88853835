use std::collections::VecDeque;

use ferrymq_jms::{Output, RequestId};

use crate::frame::{Command, Version, Writer};

/// An idle connection keeps room for no more ids than fit in this many bytes.
const IDLE_CAPACITY: usize = 16 << 10;

/// The receipts that a client has asked for, in order. Each waits for the router's confirmation,
/// because a client may drop its own copy of a message on seeing one.
#[derive(Default)]
pub(super) struct Receipts {
    /// Each receipt's ticket, and the length of its id.
    owed: VecDeque<(RequestId, usize)>,
    /// The ids, end to end. Those before `paid` have gone out.
    ids: String,
    paid: usize,
}

impl Receipts {
    #[inline]
    pub(super) fn owe(&mut self, request_id: RequestId, id: &str) {
        self.owed.push_back((request_id, id.len()));
        self.ids.push_str(id);
    }

    /// Writes the receipts up to a confirmed ticket.
    pub(super) fn pay(&mut self, output: &mut Output, version: Version, confirmed: RequestId) {
        while let Some((_, length)) =
            self.owed.pop_front_if(|(request_id, _)| *request_id <= confirmed)
        {
            let id = &self.ids[self.paid..][..length];
            Writer::new(output.frames(), version, Command::Receipt).header("receipt-id", id).end();
            output.end_frame();
            self.paid += length;
        }
        if self.owed.is_empty() && self.ids.capacity() > IDLE_CAPACITY {
            *self = Self::default();
        } else if self.paid >= self.ids.len() / 2 {
            self.ids.drain(..std::mem::take(&mut self.paid));
        }
    }

    /// Gives up on every receipt, since a receipt would vouch for the refused command before it.
    /// Returns the id that this command itself asked for.
    pub(super) fn withdraw_from(&mut self, refused: RequestId) -> Option<String> {
        let Self { owed, ids, paid } = std::mem::take(self);
        let (_, length) = owed.front().filter(|(request_id, _)| *request_id == refused)?;
        Some(ids[paid..][..*length].to_owned())
    }

    pub(super) fn last_awaited(&self) -> Option<RequestId> {
        self.owed.back().map(|(request_id, _)| *request_id)
    }
}
