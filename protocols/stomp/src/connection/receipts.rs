//! The `RECEIPT` frames that wait for the router's confirmation.

use std::collections::VecDeque;

use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{Output, RequestId};

use crate::frame::{Command, Version, Writer};

/// The receipts that a client has asked for, in order. Each waits for the router's confirmation,
/// because a client may discard its own copy of a message when it sees the receipt.
#[derive(Default)]
pub(super) struct Receipts {
    /// The request id that each receipt waits for, and the length of its receipt id.
    pending: VecDeque<(RequestId, usize)>,
    /// The receipt ids, concatenated. Those before the offset `written` have been sent.
    ids: String,
    written: usize,
}

impl HeapSize for Receipts {
    #[inline]
    fn heap_size(&self) -> usize {
        self.pending.buffer_size() + self.ids.buffer_size()
    }
}

impl Receipts {
    #[inline]
    pub(super) fn push(&mut self, request_id: RequestId, id: &str) {
        self.pending.push_back((request_id, id.len()));
        self.ids.push_str(id);
    }

    /// Writes the receipts of all requests up to and including `confirmed`.
    pub(super) fn write_confirmed(
        &mut self,
        output: &mut Output,
        version: Version,
        confirmed: RequestId,
    ) {
        while let Some((_, length)) =
            self.pending.pop_front_if(|(request_id, _)| *request_id <= confirmed)
        {
            let id = &self.ids[self.written..][..length];
            Writer::new(output.frames(), version, Command::Receipt).header("receipt-id", id).end();
            output.end_frame();
            self.written += length;
        }
        if self.written >= self.ids.len() / 2 {
            self.ids.drain(..std::mem::take(&mut self.written));
            Buffer::trim(&mut self.ids);
            self.pending.trim();
        }
    }

    /// Discards all pending receipts, because a later receipt would imply that the refused command
    /// had succeeded. Returns the receipt id of the refused command, if it had one.
    pub(super) fn discard_all(&mut self, refused: RequestId) -> Option<String> {
        let Self { pending, ids, written } = std::mem::take(self);
        let (_, length) = pending.front().filter(|(request_id, _)| *request_id == refused)?;
        Some(ids[written..][..*length].to_owned())
    }

    pub(super) fn last_request_id(&self) -> Option<RequestId> {
        self.pending.back().map(|(request_id, _)| *request_id)
    }
}
