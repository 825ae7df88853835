//! Counts what a connection holds between turns, and acts when its peer is too slow to let go of it.

use bytes::Buf;
use ferrymq_jms::{CloseReason, Refusal};
use ferrymq_router::{ConnectionMemory, Pinned};
use tokio::time::Instant;

use super::Driver;
use crate::server::slow_peer::Slowness;

impl Driver<'_> {
    /// Updates the connection's permits, and spills its output or closes it if that is due. The
    /// turn has `read` and `written` so many bytes. Returns when to call this again.
    #[inline]
    pub(super) fn account_for_memory(&mut self, read: usize, written: usize) -> Option<Instant> {
        let is_sending = self.is_sending();
        let output_size =
            if is_sending { self.output.heap_size() + self.stream.buffered_size() } else { 0 };
        self.memory.set_output_size(output_size);
        if std::mem::take(&mut self.has_state_changed)
            && let Err(refusal) = self.count_state()
        {
            self.disconnect(refusal);
        }
        let pinned = self.pinned(output_size);
        // Sending does not make up for output that the peer leaves unread.
        self.slow_peer.record_progress(written + if pinned.output { 0 } else { read });
        if pinned == Pinned::default() && !self.memory.is_in_line() {
            self.slow_peer.stop();
        } else if let Some(slowness) = self.slow_peer.check(self.now) {
            self.relieve(pinned, slowness);
        }
        self.slow_peer.deadline()
    }

    #[inline]
    fn count_state(&mut self) -> Result<(), Refusal> {
        let Self { connection, stream, memory, .. } = self;
        memory.set_state_size(connection.state_size() + stream.state_size(), || {
            connection.drop_caches();
            connection.state_size() + stream.state_size()
        })
    }

    #[inline]
    fn pinned(&self, output_size: usize) -> Pinned {
        let (spool, is_large) = (self.spool.pinned(), |size| size > ConnectionMemory::UNCOUNTED);
        // While the broker has paused reading, the peer is not to blame.
        let may_send = !self.is_paused();
        Pinned {
            output: is_large(output_size)
                || self.output.retains_messages()
                || self.connection.withholds_messages(),
            input: may_send && (spool.input || is_large(self.input.bytes.len())),
            disk: (may_send && spool.disk) || self.stream.has_spilled(),
        }
    }

    #[cold]
    fn relieve(&mut self, pinned: Pinned, slowness: Slowness) {
        let Self { stream, output, spool, .. } = self;
        if (output.retains_messages() || output.remaining() > ConnectionMemory::UNCOUNTED)
            && !stream.has_spilled()
        {
            spool.manager().spill_output(output.remaining(), |spill| stream.spill(output, spill));
            if stream.has_spilled() {
                return;
            }
        }
        let checked = match slowness {
            Slowness::Brief => Ok(()),
            Slowness::Lasting => self.memory.check_slow_peer(pinned),
        };
        if let Err(refusal) = checked.and_then(|()| self.memory.check_wait()) {
            self.disconnect(refusal);
        }
    }

    /// Closes the connection to free what it holds. A peer that is not reading is not told why.
    #[cold]
    fn disconnect(&mut self, reason: Refusal) {
        if self.is_sending() {
            self.abort_writing(CloseReason::Refused(reason));
        } else if self.is_reading() {
            self.close(reason);
        }
        self.turn.must_repeat = true;
    }
}
