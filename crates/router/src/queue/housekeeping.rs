//! A queue's timer, and the periodic sweep that frees the memory of messages that stay a while.

use std::time::Duration;

use ferrymq_store::Seq;
use ferrymq_system::clock::MonotonicTime;

use super::consumers::Consumers;
use super::earlier;
use super::messages::Messages;
use crate::effects::Effects;

/// A message that stays for between one and two of these intervals is shrunk by a sweep.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// How many sequence numbers of the backlog one step of a sweep covers.
const SWEEP_STEP: Seq = 1024;

/// The deadline of a queue's timer, and the progress of its sweep.
#[derive(Default)]
pub(super) struct Housekeeping {
    /// When the router will next call [`State::tick`](super::State::tick).
    deadline: Option<MonotonicTime>,
    sweep_at: Option<MonotonicTime>,
    /// The next sweep covers the messages below this, which were here at the end of the last one.
    sweep_end: Seq,
    /// The backlog has been swept below this sequence number.
    swept_to: Seq,
}

/// A change of the time at which a timer fires.
pub(crate) struct DeadlineChange {
    pub from: Option<MonotonicTime>,
    pub to: Option<MonotonicTime>,
}

impl Housekeeping {
    /// Schedules a sweep, unless one is scheduled already.
    pub(super) fn schedule_sweep(&mut self, now: MonotonicTime) {
        self.sweep_at.get_or_insert_with(|| now + SWEEP_INTERVAL);
    }

    /// Schedules a sweep that also covers the messages below those that have been swept.
    pub(super) fn restart_sweep(&mut self, now: MonotonicTime) {
        self.swept_to = 0;
        self.schedule_sweep(now);
    }

    /// Brings the deadline forward if `due` or the next sweep is sooner. The deadline is never put
    /// back, because a tick with nothing to do costs less than an update for each message.
    pub(super) fn advance_deadline(
        &mut self,
        due: Option<MonotonicTime>,
    ) -> Option<DeadlineChange> {
        self.set_deadline(earlier(self.deadline, earlier(due, self.sweep_at)))
    }

    pub(super) fn cancel_deadline(&mut self) -> Option<DeadlineChange> {
        self.set_deadline(None)
    }

    /// Records that the timer for `deadline` has fired.
    pub(super) fn record_timer_fired(&mut self, deadline: MonotonicTime) {
        self.deadline.take_if(|current| *current == deadline);
    }

    /// Does one step of the sweep if it is due, and takes messages back from stalled consumers.
    pub(super) fn sweep_if_due(
        &mut self,
        messages: &mut Messages,
        consumers: &mut Consumers,
        effects: &mut Effects,
    ) {
        let now = effects.now.monotonic;
        if self.sweep_at.is_none_or(|due| due > now) {
            return;
        }
        if messages.paging_mut().end_wait_for_scratch() {
            // Earlier sweeps left messages in memory that can be paged out now.
            self.swept_to = 0;
            consumers.restart_sweep();
            messages.shrink_dead_letters(effects);
        }
        // The step begins at the first remaining entry, and so skips all that has been consumed.
        let from = messages.backlog().first_entry_from(self.swept_to).unwrap_or(self.sweep_end);
        self.swept_to = self.sweep_end.min(from + SWEEP_STEP);
        messages.shrink_backlog(from..self.swept_to, effects);
        if self.swept_to >= self.sweep_end {
            consumers.shrink_below(self.sweep_end, messages.paging_mut(), effects);
            let has_newer = self.sweep_end < messages.next_seq() && messages.count() > 0;
            self.sweep_at = has_newer.then(|| now + SWEEP_INTERVAL);
            self.sweep_end = messages.next_seq();
        }
        if consumers.recall_from_stalled(messages, effects) {
            self.schedule_sweep(now);
        }
    }

    fn set_deadline(&mut self, to: Option<MonotonicTime>) -> Option<DeadlineChange> {
        let from = std::mem::replace(&mut self.deadline, to);
        (from != to).then_some(DeadlineChange { from, to })
    }
}
