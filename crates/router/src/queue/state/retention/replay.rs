//! The subscription that a replay fills, and selectors that are applied when a message is paged in.

use ferrymq_jms::Message;
use ferrymq_store::{Position, Seq};
use ferrymq_system::Permit;

use super::{RetentionRole, State};
use crate::effects::Effects;
use crate::queue::NewEntry;
use crate::retention::ReplayCursor;

/// A subscription's sequence numbers are divided into ranges of this size.
///
/// A selector cannot be applied to a message that is paged out, so it is applied when the message is
/// read. A number in an odd range marks the messages for which that is necessary, and does so after
/// a restart too.
const RANGE_SIZE: Seq = 1 << 40;

/// A subscription stays in its odd range from here on, so that its numbers fit in a queue position.
const LAST_RANGE: Seq = 1 << 59;

/// Replayed messages are numbered below this and live ones from it on, so that live messages can
/// join the subscription while the replay runs.
const FIRST_LIVE_SEQ: Seq = 2 * RANGE_SIZE;

/// What a subscription knows about the replay that it began with.
pub(in crate::queue::state) struct Replayed {
    next_seq: Seq,
    /// The size of the messages that have been copied.
    bytes: usize,
    /// At most how many messages are still to come, and their total size.
    pending: (usize, usize),
    /// Reserves that size in the user's quota.
    quota: Option<Permit>,
    /// Whether a crash or a failover could have undone a message when it was copied.
    must_wait_for_journal: bool,
}

fn is_unselected(seq: Seq) -> bool {
    seq / RANGE_SIZE % 2 == 1
}

impl State {
    /// Makes a subscription hold its live messages back until [`Self::end_replay`]. At most `pending`
    /// messages and bytes will be copied. Copies that were made before a restart are dropped.
    pub(crate) fn begin_replay(
        &mut self,
        has_selector: bool,
        pending: (usize, usize),
        quota: Option<Permit>,
        effects: &mut Effects,
    ) {
        self.messages.discard_below(FIRST_LIVE_SEQ, effects);
        self.messages.skip_to(FIRST_LIVE_SEQ);
        self.messages.set_replaying(true);
        let next_seq = if has_selector { RANGE_SIZE } else { 0 };
        let must_wait_for_journal = self.is_durable;
        let replayed = Replayed { next_seq, bytes: 0, pending, quota, must_wait_for_journal };
        self.retention = Some(RetentionRole::Replays(replayed).into());
    }

    /// Copies the next message of `source`, unless it is gone or the subscription's selector rejects
    /// it. `durable` is how far the journal is synced.
    pub(crate) fn replay_next(
        &mut self,
        (source, cursor): (&mut Self, &mut ReplayCursor),
        selects: impl Fn(&Message) -> bool,
        durable: Position,
        effects: &mut Effects,
    ) {
        let Some(RetentionRole::Replays(replayed)) = self.retention.as_deref_mut() else { return };
        let Some((seq, found)) = source.advance_cursor(cursor) else { return };
        let ((count, bytes), size) = (replayed.pending, found.0.size());
        replayed.pending = (count.saturating_sub(1), bytes.saturating_sub(size));
        if found.0.message.as_ref().is_none_or(selects) {
            source.messages.barrier_mut().release(durable);
            replayed.must_wait_for_journal |= source.messages.barrier().awaited_by(seq).is_some();
            self.messages.add_replayed((source.id, seq), replayed.next_seq, found, effects);
            (replayed.next_seq, replayed.bytes) = (replayed.next_seq + 1, replayed.bytes + size);
        }
    }

    /// Moves the messages that were just copied from the replay's part of the quota to the queue's.
    pub(crate) fn end_replay_step(&mut self) {
        if let Some(RetentionRole::Replays(replayed)) = self.retention.as_deref_mut() {
            replayed.quota.iter_mut().for_each(|quota| quota.resize(replayed.pending.1));
            self.account.set_stored(self.messages.bytes());
        }
    }

    /// Lets the subscription deliver, beginning with the replayed messages.
    pub(crate) fn end_replay(&mut self, effects: &mut Effects) {
        let is_closed = self.is_closed();
        let Some(RetentionRole::Replays(replayed)) = self.retention.as_deref_mut() else { return };
        (replayed.pending, replayed.quota) = Default::default();
        self.messages.set_replaying(false);
        if replayed.must_wait_for_journal && !is_closed {
            self.messages.hold_behind_journal(effects);
        }
        self.housekeeping.restart_sweep(effects.now.monotonic);
    }

    /// Returns at most how many messages a replay has yet to add, and their total size.
    pub(crate) fn pending_replay(&self) -> (usize, usize) {
        self.replayed().map_or((0, 0), |replayed| replayed.pending)
    }

    /// Returns the size of the retained messages that a subscription began with.
    pub(crate) fn replayed_bytes(&self) -> usize {
        self.replayed().map_or(0, |replayed| replayed.bytes)
    }

    /// Adds messages that a transaction had paged out before the subscription began. If it
    /// `has_selector`, the caller must end its change with [`Self::end_unselected`].
    pub(crate) fn push_late(
        &mut self,
        new_entry: &NewEntry,
        has_selector: bool,
        effects: &mut Effects,
    ) {
        let next_seq = self.messages.next_seq();
        if has_selector && !is_unselected(next_seq) {
            self.messages.skip_to((next_seq + 1).next_multiple_of(RANGE_SIZE));
        }
        self.messages.set_refers_to_journal(true);
        self.push(new_entry, effects);
        self.messages.set_refers_to_journal(false);
    }

    /// Numbers the next messages as ones that have passed the selector.
    pub(crate) fn end_unselected(&mut self) {
        let next_seq = self.messages.next_seq();
        if is_unselected(next_seq) && next_seq < LAST_RANGE {
            self.messages.skip_to((next_seq + 1).next_multiple_of(RANGE_SIZE));
        }
    }

    /// Drops the messages among `fetched` that the selector has yet to be applied to, and rejects.
    pub(crate) fn drop_unselected(
        &mut self,
        fetched: &mut Vec<(Seq, Message)>,
        selects: impl Fn(&Message) -> bool,
        effects: &mut Effects,
    ) {
        let is_rejected =
            |(seq, message): &mut (Seq, Message)| is_unselected(*seq) && !selects(message);
        for (seq, _) in fetched.extract_if(.., is_rejected) {
            self.messages.remove_damaged(seq, true, effects);
        }
    }

    fn replayed(&self) -> Option<&Replayed> {
        match self.retention.as_deref() {
            Some(RetentionRole::Replays(replayed)) => Some(replayed),
            _ => None,
        }
    }
}
