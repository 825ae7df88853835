//! When the messages of a queue joined it, as closely as the queue's time to live needs to know.

use std::collections::VecDeque;

use ferrymq_jms::Timestamp;

use super::record::Seq;

/// Divides a queue's messages into runs, and has for each run a time by which all of its messages
/// had joined the queue. The memory that this takes does not depend on the number of messages.
#[derive(Clone, Debug, Default)]
pub struct EnqueueTimes {
    /// The first sequence number and the time of each run, in ascending order.
    runs: VecDeque<(Seq, Timestamp)>,
}

impl EnqueueTimes {
    /// The most runs that are kept. The messages of earlier runs count as part of the first that is
    /// kept, which can only make them seem younger.
    pub const MAX_RUNS: usize = 2048;

    /// Forgets the runs that begin at `first` or later. With a `time`, a new run then begins there.
    pub fn set(&mut self, first: Seq, time: Option<Timestamp>) {
        while self.runs.pop_back_if(|(seq, _)| *seq >= first).is_some() {}
        if self.runs.is_empty() {
            self.runs.shrink_to(4);
        } else if self.runs.len() == Self::MAX_RUNS && time.is_some() {
            self.runs.pop_front();
        }
        self.runs.extend(time.map(|time| (first, time)));
    }

    /// Returns a time by which the message `seq` had joined the queue.
    pub fn get(&self, seq: Seq) -> Option<Timestamp> {
        let later_runs_start = self.runs.partition_point(|(first, _)| *first <= seq);
        self.runs.get(later_runs_start.saturating_sub(1)).map(|(_, time)| *time)
    }

    /// Returns the first sequence number and the time of the last run.
    #[inline]
    pub fn last(&self) -> Option<(Seq, Timestamp)> {
        self.runs.back().copied()
    }

    /// Returns the first sequence number and the time in milliseconds of each run.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (Seq, i64)> {
        self.runs.iter().map(|(first, time)| (*first, time.millis()))
    }

    /// Returns the memory that the runs take, with that of a box around this value.
    pub fn memory_size(&self) -> usize {
        size_of::<Self>() + self.runs.capacity() * size_of::<(Seq, Timestamp)>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_message_seems_older_than_it_is_when_runs_are_dropped_or_replaced() {
        let (mut times, time) =
            (EnqueueTimes::default(), |n: u64| Timestamp::from_millis(n as i64));
        (1..=3000).for_each(|run| times.set(10 * run, time(run)));
        assert_eq!(times.iter().len(), EnqueueTimes::MAX_RUNS);
        assert_eq!(
            [10, 9539, 9540, 99_999].map(|seq| times.get(seq)),
            [953, 953, 954, 3000].map(time)
        );
        times.set(9545, time(5000));
        assert_eq!([9544, 9545, 20_000].map(|seq| times.get(seq)), [954, 5000, 5000].map(time));
        times.set(0, None);
        assert_eq!(times.get(9544), None);
    }
}
