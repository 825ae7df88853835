//! A queue's statistics, for the lists and for the history.

use std::sync::Arc;

use ferrymq_jms::Timestamp;
use ferrymq_store::Seq;

use super::State;
use crate::queue::Queue;
use crate::queue::arrivals::{Arrivals, Oldest};
use crate::queue::scan::{Cursor, ScanLimit, ScannedMessage, Stage};
use crate::queue::stats::{QueueChanges, QueueSnapshot, Symptoms};
use crate::queue::traffic::{Interval, Steady, TrafficSample};

impl State {
    /// Returns the queue's statistics, or `None` if it is closed. The queue's next change is then
    /// recorded in [`QueueChanges`] again.
    pub(crate) fn report(&mut self) -> Option<QueueSnapshot> {
        if self.is_closed() {
            return None;
        }
        self.stats.record_report();
        self.update_progress();
        Some(QueueSnapshot {
            ready: self.messages.backlog().len(),
            delayed: self.messages.delayed_count(),
            unacknowledged: self.messages.unacked_count(),
            bytes: self.messages.bytes(),
            consumers: self.consumers.attached_count(),
            tally: self.messages.tally(),
            orders: self.admin_flags,
            oldest: self.find_oldest(),
            symptoms: Symptoms {
                is_full: self.is_full(),
                has_retries: self.messages.first_retry_from(0).is_some(),
                has_blocked_dead_letters: self.messages.has_blocked_dead_letters(),
                stops_at: self.stats.progress.stops_at(),
            },
        })
    }

    /// Samples the queue at the end of `interval`, unless it is closed.
    pub(crate) fn sample_traffic(&mut self, interval: Interval) -> Option<TrafficSample> {
        if self.is_closed() {
            return None;
        }
        // These two must stay current while nobody asks for a report.
        self.update_progress();
        if self.stats.arrivals.is_out_of_order() {
            self.find_oldest();
        }
        Some(self.stats.meter.sample(interval, self.messages.count(), self.messages.tally()))
    }

    /// Returns the depth that the queue has had since its last traffic, if it has been sampled.
    pub(crate) fn steady_depth(&self) -> Option<Steady> {
        self.stats.meter.steady()
    }

    /// Remembers when an undated message arrived, after the caller has read it from disk.
    pub(crate) fn set_oldest_arrival(&mut self, seq: Seq, arrived: Timestamp) {
        self.stats.arrivals.set_head(seq, arrived);
    }

    /// Returns the next restored messages whose order of arrival is unknown, and the cursor to give
    /// to [`Self::record_checked`] once they have been read.
    pub(crate) fn unchecked_arrivals(
        &self,
        messages: usize,
        bytes: usize,
    ) -> Option<(Vec<ScannedMessage>, Option<Cursor>)> {
        let &(from, end) = self.stats.unchecked.as_deref()?;
        let limit = ScanLimit { messages, bytes, end, last_stage: Stage::Ready };
        let (found, next) = self.scan(from, limit);
        // The batches overlap, so that each message is compared with the one before it.
        let last = found.last().filter(|_| found.len() > 1).map(|last| last.at);
        Some((found, next.map(|next| last.unwrap_or(next))))
    }

    /// Takes the messages of [`Self::unchecked_arrivals`].
    pub(crate) fn record_checked(&mut self, read: &[ScannedMessage], next: Option<Cursor>) {
        let arrivals = read
            .iter()
            .filter_map(|found| Some((found.seq, found.message.as_ref()?.metadata().arrived)));
        self.stats.arrivals.discover(arrivals.collect());
        let rest = next.zip(self.stats.unchecked.take());
        self.stats.unchecked = rest.map(|(next, unchecked)| Box::new((next, unchecked.1)));
    }

    /// Records that the journal has given the queue messages without their arrival times.
    pub(super) fn restore_arrivals(&mut self, now: Timestamp) {
        self.stats.arrivals = Arrivals::restored(now);
        let all = (Cursor::default(), self.messages.next_seq());
        self.stats.unchecked = (self.messages.count() > 1).then(|| all.into());
    }

    /// Adds this state's `queue` to `changes`, as changed or as closed.
    #[inline]
    pub(in crate::queue) fn record_change(&mut self, queue: &Arc<Queue>, changes: &QueueChanges) {
        if self.is_closed() {
            self.stats.record_close(queue, self.messages.tally(), changes);
        } else {
            self.stats.record_change(queue, changes);
        }
    }

    fn find_oldest(&mut self) -> Oldest {
        let (messages, arrivals) = (&self.messages, &self.stats.arrivals);
        let waiting = (arrivals.starts())
            .flat_map(|start| [messages.first_ready_from(start), messages.first_retry_from(start)]);
        let candidates = self.consumers.first_unacked(arrivals).chain(waiting.flatten()).collect();
        self.stats.arrivals.update(candidates)
    }

    fn update_progress(&mut self) {
        let messages = &self.messages;
        let has_backlog = messages.count() > messages.delayed_count();
        let (acknowledged, at) = (messages.tally().acknowledged, messages.last_activity());
        self.stats.progress.update(acknowledged, at, has_backlog);
    }

    fn is_full(&self) -> bool {
        let (policy, count, bytes) = (self.policy(), self.depth(), self.bytes());
        let Some(average) = bytes.checked_div(count) else { return false };
        !policy.drops_oldest()
            && (policy.max_messages.is_some_and(|limit| count >= limit)
                || policy.max_bytes.is_some_and(|limit| (bytes + average) as u64 > limit.0))
    }
}
