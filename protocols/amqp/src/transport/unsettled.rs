//! Tracks the unsettled outgoing deliveries of a session.

use std::collections::BTreeMap;
use std::ops::Range;

use ferrymq_jms::heap::{self, HeapSize};
use foldhash::HashSet;

use super::event::{LinkId, SentDeliveries};

/// Assigns a session's outgoing delivery ids, and records which deliveries are unsettled.
///
/// Consecutive deliveries on one link are stored as one run. A batch therefore costs one entry, and
/// an old unsettled delivery does not keep later entries alive.
#[derive(Debug)]
pub(super) struct Unsettled {
    /// The next delivery id. The high 32 bits count how often the id on the wire has wrapped
    /// around.
    next_id: u64,
    /// The runs, keyed by their original first id. The key stays when a run's first deliveries
    /// settle.
    runs: BTreeMap<u64, SentDeliveries>,
    /// Detached links whose runs are still in `runs`, until there are enough to be worth a sweep.
    unswept_links: HashSet<LinkId>,
    /// The runs that a sweep removed. They are kept so that a transaction which gives one of them
    /// an outcome can be made to fail its commit.
    detached: BTreeMap<u64, SentDeliveries>,
    /// A range that covers all runs that were dropped from `detached` to keep it small.
    forgotten: Option<Range<u64>>,
}

impl HeapSize for Unsettled {
    fn heap_size(&self) -> usize {
        let tree = heap::btree::<(u64, SentDeliveries)>;
        let detached = if self.detached.is_empty() { 0 } else { tree(self.detached.len()) };
        tree(self.runs.len()) + detached + heap::hash_table::<LinkId>(self.unswept_links.capacity())
    }
}

impl Unsettled {
    /// A sweep visits every run, so it waits until one link has detached per this many runs.
    const RUNS_PER_SWEPT_LINK: usize = 1024;
    const MAX_DETACHED_RUNS: usize = 256;

    pub(super) fn new(first_id: u32) -> Self {
        // The count starts at one wrap, so that `widen_id` cannot underflow for any id on the wire.
        let next_id = (1 << 32) + u64::from(first_id);
        let (runs, unswept_links, detached) = Default::default();
        Self { next_id, runs, unswept_links, detached, forgotten: None }
    }

    /// Assigns the next delivery id. The delivery is recorded as unsettled if `tag` is given.
    #[inline]
    pub(super) fn next_id(&mut self, link: LinkId, tag: Option<u64>) -> u32 {
        let id = self.next_id;
        self.next_id += 1;
        if let Some(tag) = tag {
            match self.runs.last_entry().map(|entry| entry.into_mut()) {
                Some(run) if (run.link, run.tags.end, run.ids().end) == (link, tag, id) => {
                    run.tags.end += 1;
                }
                _ => drop(
                    self.runs.insert(id, SentDeliveries { link, tags: tag..tag + 1, first_id: id }),
                ),
            }
        }
        id as u32
    }

    /// Returns the most recent 64-bit id whose low 32 bits are `id`.
    #[inline]
    pub(super) fn widen_id(&self, id: u32) -> u64 {
        self.next_id - u64::from((self.next_id as u32).wrapping_sub(id))
    }

    /// Calls `visit` in order for the unsettled runs among `ids` whose link is attached. With
    /// `settle`, the deliveries are also removed.
    pub(super) fn visit(
        &mut self,
        ids: Range<u64>,
        settle: bool,
        mut visit: impl FnMut(SentDeliveries),
    ) {
        self.visit_all(ids, settle, |sent, is_attached| {
            if is_attached {
                visit(sent);
            }
        });
    }

    /// Works like [`Self::visit`] for all links, and tells `visit` whether each run's link is
    /// attached.
    pub(super) fn visit_all(
        &mut self,
        ids: Range<u64>,
        settle: bool,
        mut visit: impl FnMut(SentDeliveries, bool),
    ) {
        visit_runs(&mut self.runs, &ids, settle, |sent| {
            let is_attached = !self.unswept_links.contains(&sent.link);
            visit(sent, is_attached);
        });
        if !self.detached.is_empty() {
            visit_runs(&mut self.detached, &ids, settle, |sent| visit(sent, false));
            self.trim_detached();
        }
    }

    /// Returns whether `ids` may include a delivery of a detached link that is no longer recorded.
    pub(super) fn may_have_forgotten(&self, ids: &Range<u64>) -> bool {
        self.forgotten.as_ref().is_some_and(|span| span.start < ids.end && ids.start < span.end)
    }

    pub(super) fn forget_link(&mut self, link: LinkId) {
        self.unswept_links.insert(link);
        if self.unswept_links.len() * Self::RUNS_PER_SWEPT_LINK > self.runs.len() {
            self.detached
                .extend(self.runs.extract_if(.., |_, run| self.unswept_links.contains(&run.link)));
            self.unswept_links = HashSet::default();
            self.trim_detached();
        }
    }

    fn trim_detached(&mut self) {
        if self.detached.is_empty() {
            // This frees the root node, which an emptied tree keeps.
            self.detached = BTreeMap::new();
        }
        while self.detached.len() > Self::MAX_DETACHED_RUNS
            && let Some((_, run)) = self.detached.pop_first()
        {
            let ids = run.ids();
            let span = self.forgotten.get_or_insert(ids.clone());
            *span = span.start.min(ids.start)..span.end.max(ids.end);
        }
    }
}

/// Calls `visit` in order for the parts of `runs` among `ids`, and removes them if `settle` is set.
fn visit_runs(
    runs: &mut BTreeMap<u64, SentDeliveries>,
    ids: &Range<u64>,
    settle: bool,
    mut visit: impl FnMut(SentDeliveries),
) {
    let straddling = runs.range(..=ids.start).next_back();
    let mut from = straddling.map_or(ids.start, |(key, _)| *key);
    while from < ids.end
        && let Some((&key, run)) = runs.range_mut(from..ids.end).next()
    {
        let Range { start, end } = run.ids();
        from = end;
        if end <= ids.start || ids.end <= start {
            continue;
        }
        visit(run.within(ids.clone()));
        if settle {
            let kept = [start..ids.start, ids.end..end];
            match kept.map(|part| (!part.is_empty()).then(|| run.within(part))) {
                [None, None] => _ = runs.remove(&key),
                [Some(rest), None] | [None, Some(rest)] => *run = rest,
                [Some(before), Some(after)] => {
                    *run = before;
                    runs.insert(after.first_id, after);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn runs_agree_with_a_plain_list_across_the_wrap(
            rounds in prop::collection::vec((
                prop::collection::vec((prop::bool::weighted(0.2), prop::bool::weighted(0.9)), 1..12),
                (0..60u32, 1..20u64, any::<bool>()),
            ), 1..20),
        ) {
            let first_id = u32::MAX - 20;
            let (mut unsettled, mut plain, mut tags) = (Unsettled::new(first_id), vec![], [0, 0]);
            for (sends, (offset, count, settle)) in rounds {
                for (link, tracked) in sends {
                    let id = LinkId { serial: link.into(), handle: 0, channel: 0 };
                    let tag = tracked.then_some(tags[usize::from(link)]);
                    tags[usize::from(link)] += 1;
                    let expected = first_id.wrapping_add(plain.len() as u32);
                    prop_assert_eq!(unsettled.next_id(id, tag), expected);
                    plain.push(tag.map(|tag| (id, tag)));
                }
                let offset = offset % plain.len() as u32;
                let (start, mut seen) = (unsettled.widen_id(first_id.wrapping_add(offset)), vec![]);
                unsettled.visit(start..start + count, settle, |run| {
                    seen.extend(run.tags.map(|tag| (run.link, tag)));
                });
                let named = plain.iter_mut().skip(offset as usize).take(count as usize);
                let expected = named.filter_map(|slot| if settle { slot.take() } else { *slot });
                prop_assert_eq!(seen, expected.collect::<Vec<_>>());
            }
        }
    }
}
