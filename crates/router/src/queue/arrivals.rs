//! Finds out when a queue's oldest message reached the broker, without storing a time for each
//! message.
//!
//! Messages normally join a queue in order of arrival, so the first is the oldest. One that is moved,
//! dead-lettered or relayed can be older than those ahead of it. It then begins a new *run*, which is
//! a range of sequence numbers in order of arrival. The oldest message is the first of some run.

use std::time::Duration;

use ferrymq_jms::Timestamp;
use ferrymq_store::Seq;

use super::scan::ScannedMessage;

/// The messages of concurrent senders can be out of order by this much without beginning a run.
const TOLERANCE: Duration = Duration::from_secs(1);

/// With more runs than this, the youngest is merged into the run before it.
const MAX_RUNS: usize = 32;

/// The runs of one queue.
#[derive(Default)]
pub(super) struct Arrivals {
    /// The first message of the first run, as far as it is known.
    head: Option<Head>,
    /// The other runs, in order of sequence number.
    later: Vec<Run>,
    /// The latest arrival in the last run.
    latest: Option<Timestamp>,
}

struct Run {
    start: Seq,
    head: Option<Head>,
    /// The latest arrival in the run before, or any later time.
    preceded_by: Timestamp,
}

/// A message's sequence number and arrival time.
type Head = (Seq, Timestamp);

/// The result of [`Arrivals::update`].
#[derive(Default)]
pub(crate) struct Oldest {
    /// When the oldest message arrived, as far as that is known.
    pub(crate) arrived: Option<Timestamp>,
    /// A message that may be the oldest, and must be read from disk to learn when it arrived.
    pub(crate) undated: Option<ScannedMessage>,
}

impl Arrivals {
    /// Returns the arrivals of a queue whose messages all arrived before `now`.
    pub(super) fn restored(now: Timestamp) -> Self {
        Self { latest: Some(now), ..Self::default() }
    }

    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        self.later.capacity() * size_of::<Run>()
    }

    /// Returns whether some message may be older than the first.
    pub(super) fn is_out_of_order(&self) -> bool {
        !self.later.is_empty()
    }

    /// Records the message that joins the end of the queue.
    #[inline]
    pub(super) fn push(&mut self, seq: Seq, arrived: Timestamp) {
        match self.latest {
            Some(latest) if arrived >= latest || latest.since(arrived) <= TOLERANCE => {
                self.latest = Some(latest.max(arrived));
            }
            Some(latest) => {
                self.begin_run((seq, arrived), latest);
                self.latest = Some(arrived);
            }
            None => self.latest = Some(arrived),
        }
    }

    /// Finds the runs among restored messages, which have been read from disk.
    pub(super) fn discover(&mut self, mut messages: Vec<Head>) {
        messages.sort_unstable();
        for pair in messages.windows(2).filter(|pair| pair[0].1.since(pair[1].1) > TOLERANCE) {
            self.begin_run(pair[1], self.latest.unwrap_or(pair[0].1));
        }
    }

    #[cold]
    fn begin_run(&mut self, head @ (start, _): Head, preceded_by: Timestamp) {
        if let Err(index) = self.later.binary_search_by_key(&start, |run| run.start) {
            self.later.insert(index, Run { start, head: Some(head), preceded_by });
        }
        if self.later.len() >= MAX_RUNS {
            let arrived = |index: &usize| self.later[*index].head.map(|(_, arrived)| arrived);
            let youngest = (0..self.later.len()).max_by_key(arrived);
            self.later.remove(youngest.expect("the list of runs is full"));
        }
    }

    /// Returns the first sequence number of each run.
    pub(super) fn starts(&self) -> impl Iterator<Item = Seq> {
        [0].into_iter().chain(self.later.iter().map(|run| run.start))
    }

    /// Keeps the first of `messages` in each run.
    pub(super) fn first_of_each_run<T>(
        &self,
        messages: impl Iterator<Item = T>,
        seq_of: impl Fn(&T) -> Seq,
    ) -> impl Iterator<Item = T> {
        let mut seen = [false; MAX_RUNS];
        let is_first =
            move |message: &T| !std::mem::replace(&mut seen[self.index_of(seq_of(message))], true);
        messages.filter(is_first).take(self.later.len() + 1)
    }

    /// Takes `candidates`, which must include the first message of each run that has any. Forgets
    /// the other runs.
    pub(super) fn update(&mut self, mut candidates: Vec<ScannedMessage>) -> Oldest {
        candidates.sort_unstable_by_key(|found| found.seq);
        candidates.dedup_by_key(|found| self.index_of(found.seq));
        self.keep_runs_of(&candidates);
        let mut oldest = Oldest::default();
        for found in candidates {
            let head = self.head_mut(found.seq);
            if let Some(message) = &found.message {
                *head = Some((found.seq, message.metadata().arrived));
            }
            oldest.arrived = super::earlier(oldest.arrived, head.map(|(_, arrived)| arrived));
            if head.is_none_or(|(seq, _)| seq != found.seq) {
                oldest.undated.get_or_insert(found);
            }
        }
        oldest
    }

    /// Records the arrival time of an [undated](Oldest::undated) message.
    pub(super) fn set_head(&mut self, seq: Seq, arrived: Timestamp) {
        *self.head_mut(seq) = Some((seq, arrived));
    }

    /// Forgets the runs that have none of the messages in `heads`.
    fn keep_runs_of(&mut self, heads: &[ScannedMessage]) {
        let is_first_empty = heads.first().is_none_or(|first| self.index_of(first.seq) > 0);
        let mut end = Seq::MAX;
        for index in (0..self.later.len()).rev() {
            let Run { start, preceded_by, .. } = self.later[index];
            if !heads.iter().any(|head| (start..end).contains(&head.seq)) {
                if index + 1 == self.later.len() {
                    self.latest = self.latest.max(Some(preceded_by));
                } else {
                    let next = &mut self.later[index + 1].preceded_by;
                    *next = preceded_by.max(*next);
                }
                self.later.remove(index);
            }
            end = start;
        }
        if is_first_empty {
            self.head = self.is_out_of_order().then(|| self.later.remove(0).head).flatten();
        }
        if self.later.is_empty() {
            self.later = Vec::new();
        }
    }

    fn index_of(&self, seq: Seq) -> usize {
        self.later.partition_point(|run| run.start <= seq)
    }

    fn head_mut(&mut self, seq: Seq) -> &mut Option<Head> {
        match self.index_of(seq) {
            0 => &mut self.head,
            index => &mut self.later[index - 1].head,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use ferrymq_store::DeliveryCounts;

    use super::*;
    use crate::queue::Cursor;

    /// Returns the oldest arrival of a queue whose messages are all paged out.
    fn oldest(arrivals: &mut Arrivals, queue: &BTreeMap<Seq, Timestamp>) -> Option<Timestamp> {
        let scanned = |seq| {
            let (at, attempts) = (Cursor::default(), DeliveryCounts::default());
            ScannedMessage { at, seq, size: 0, attempts, message: None, log: None }
        };
        loop {
            let heads = arrivals.first_of_each_run(queue.keys().copied(), |seq| *seq);
            let heads = heads.map(scanned).collect();
            match arrivals.update(heads) {
                Oldest { undated: Some(found), .. } => {
                    arrivals.set_head(found.seq, queue[&found.seq])
                }
                Oldest { arrived, .. } => return arrived,
            }
        }
    }

    fn second(number: i64) -> Timestamp {
        Timestamp::from_millis(1_000_000_000 + number * 1000).unwrap()
    }

    #[test]
    fn the_oldest_is_found_in_any_order_of_joining_and_leaving() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut arrivals, mut queue) = (Arrivals::default(), BTreeMap::new());
            for seq in 0..200 {
                if queue.len() < 25 && rng.bool() {
                    let age = if rng.u8(..3) == 0 { rng.i64(0..500) } else { 0 };
                    let arrived = second(2 * (seq as i64 - age));
                    arrivals.push(seq, arrived);
                    queue.insert(seq, arrived);
                } else if let Some(leaving) = rng.choice(queue.keys()).copied() {
                    queue.remove(&leaving);
                }
                if rng.bool() {
                    let expected = queue.values().min().copied();
                    assert_eq!(oldest(&mut arrivals, &queue), expected, "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn too_many_runs_keep_the_oldest_in_bounded_memory() {
        let mut rng = fastrand::Rng::with_seed(1);
        let queue: BTreeMap<_, _> =
            (0..5000).map(|seq| (seq, second(2 * rng.i64(0..9999)))).collect();
        let (mut pushed, mut restored) = (Arrivals::default(), Arrivals::restored(second(20_000)));
        queue.iter().for_each(|(seq, arrived)| pushed.push(*seq, *arrived));
        restored.discover(queue.clone().into_iter().collect());
        for mut arrivals in [pushed, restored] {
            assert_eq!(oldest(&mut arrivals, &queue), queue.values().min().copied());
            assert!(arrivals.heap_size() <= MAX_RUNS * size_of::<Run>());
        }
    }
}
