//! Counts dead letters by group, in a bounded amount of memory.

use std::cmp::Reverse;
use std::sync::Arc;

use ferrymq_jms::{Destination, Message};
use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_64;

use super::pattern::{ReasonGroupId, dead_letter, reason_pattern};

/// The largest number of groups that are counted separately in one queue.
pub(super) const MAX_GROUPS: usize = 500;

/// How much of a reason is kept for display. All of it decides the group.
const MAX_REASON_BYTES: usize = 300;

/// The dead letters of a queue that have one origin, and whose reasons differ only by numbers and
/// ids.
#[derive(Clone, Debug)]
pub struct ReasonGroup {
    /// The id with which a selection names the group.
    pub id: ReasonGroupId,
    /// The number of letters.
    pub letters: usize,
    /// When the oldest of them first reached the broker, in milliseconds since 1970.
    pub oldest_arrived: i64,
    /// Whether the reasons of the letters differ.
    pub varies: bool,
    /// What the letters have in common, or `None` for the messages that are not dead letters.
    pub cause: Option<Arc<GroupCause>>,
}

/// The origin and the reason of a [`ReasonGroup`]. A long reason is cut, and ends with `…`.
#[derive(Debug)]
pub struct GroupCause {
    /// The queue or topic that the letters were sent to.
    pub origin: Destination,
    /// The id of the subscription in which they failed, if the origin is a topic.
    pub subscription: Option<u64>,
    /// The reason of the first letter.
    pub reason: String,
    /// That reason with `#` in place of each number and id.
    pub pattern: String,
    reason_hash: u64,
}

/// Exact counts of at most [`MAX_GROUPS`] groups. A group gets a count when its first letter is
/// seen, or never.
#[derive(Clone, Default)]
pub(super) struct ReasonTally {
    groups: HashMap<ReasonGroupId, ReasonGroup>,
    /// The groups that have a place, and no letter yet.
    reserved: HashSet<ReasonGroupId>,
    /// The number of letters in the groups that found no place.
    others: usize,
}

/// Finds the largest groups in one pass, with the Misra-Gries algorithm. A group's weight is less
/// than its size by at most one in [`MAX_GROUPS`] of all letters.
#[derive(Default)]
pub(super) struct FrequentGroups(HashMap<ReasonGroupId, usize>);

impl ReasonTally {
    pub(super) fn add(&mut self, id: ReasonGroupId, message: &Message) {
        let (letter, arrived) = (dead_letter(message), message.metadata().arrived.millis());
        let reason_hash = letter.map(|letter| xxh3_64(letter.reason.as_bytes()));
        let cause = || {
            letter.zip(reason_hash).map(|(letter, reason_hash)| GroupCause {
                origin: letter.origin.clone(),
                subscription: letter.subscription,
                reason: shorten(&letter.reason),
                pattern: shorten(&reason_pattern(&letter.reason)),
                reason_hash,
            })
        };
        if let Some(group) = self.count(id, cause) {
            group.oldest_arrived = group.oldest_arrived.min(arrived);
            group.varies |= group.cause.as_ref().map(|cause| cause.reason_hash) != reason_hash;
        }
    }

    /// Returns the groups, largest first.
    pub(super) fn groups(&self) -> Vec<ReasonGroup> {
        let mut groups: Vec<_> = self.groups.values().cloned().collect();
        groups.sort_by_key(|group| (Reverse(group.letters), group.oldest_arrived, group.id));
        groups
    }

    pub(super) fn others(&self) -> usize {
        self.others
    }

    pub(super) fn letters(&self) -> usize {
        self.others + self.groups.values().map(|group| group.letters).sum::<usize>()
    }

    pub(super) fn memory_size(&self) -> usize {
        let causes = self.groups.values().filter_map(|group| group.cause.as_deref());
        let texts = causes.map(|cause| 2 * cause.reason.len() + cause.origin.name().len());
        texts.sum::<usize>()
            + self.groups.capacity() * size_of::<(ReasonGroupId, ReasonGroup, GroupCause)>()
    }

    /// Counts one letter, and returns its group if that has a place.
    fn count(
        &mut self,
        id: ReasonGroupId,
        cause: impl FnOnce() -> Option<GroupCause>,
    ) -> Option<&mut ReasonGroup> {
        let has_room = self.groups.len() + self.reserved.len() < MAX_GROUPS;
        if !(self.groups.contains_key(&id) || self.reserved.remove(&id) || has_room) {
            self.others += 1;
            return None;
        }
        let group = self.groups.entry(id).or_insert_with(|| {
            let cause = cause().map(Arc::new);
            ReasonGroup { id, letters: 0, oldest_arrived: i64::MAX, varies: false, cause }
        });
        group.letters += 1;
        Some(group)
    }
}

impl FrequentGroups {
    pub(super) fn add(&mut self, id: ReasonGroupId) {
        if self.0.len() < MAX_GROUPS || self.0.contains_key(&id) {
            *self.0.entry(id).or_default() += 1;
        } else {
            self.0.retain(|_, weight| {
                *weight -= 1;
                *weight > 0
            });
        }
    }

    /// If `tally` had no place for a large group, returns an empty tally for a second pass, with a
    /// place for each large group.
    pub(super) fn second_tally(self, tally: &ReasonTally) -> Option<ReasonTally> {
        let large = self.0.into_iter().filter(|(_, weight)| *weight > 1);
        let reserved: HashSet<_> = large.map(|(id, _)| id).collect();
        let is_needed = reserved.iter().any(|id| !tally.groups.contains_key(id));
        is_needed.then(|| ReasonTally { reserved, ..ReasonTally::default() })
    }
}

fn shorten(text: &str) -> String {
    match text.len() > MAX_REASON_BYTES {
        true => format!("{}…", &text[..text.floor_char_boundary(MAX_REASON_BYTES)]),
        false => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default()
        })]

        #[test]
        fn counts_are_exact_and_no_large_group_is_left_out(
            runs in prop::collection::vec((any::<bool>(), 0..6u128, 1..400u128), 0..14),
        ) {
            // Each run is one of a few common reasons, or reasons that are all different.
            let letters = runs.iter().zip(1..).flat_map(|(&(is_common, common, length), run)| {
                (0..length).map(move |index| if is_common { common } else { 1000 * run + index })
            });
            let letters: Vec<_> = letters.map(ReasonGroupId).collect();
            let count_all = |mut tally: ReasonTally| {
                letters.iter().for_each(|id| _ = tally.count(*id, || None));
                tally
            };
            let (first, mut frequent) = (count_all(Default::default()), FrequentGroups::default());
            letters.iter().for_each(|id| frequent.add(*id));
            let tally = frequent.second_tally(&first).map_or(first, count_all);

            let mut sizes = HashMap::<_, usize>::default();
            letters.iter().for_each(|id| *sizes.entry(*id).or_default() += 1);
            prop_assert_eq!(tally.letters(), letters.len());
            prop_assert_eq!(tally.groups.len(), sizes.len().min(MAX_GROUPS));
            for (id, size) in sizes {
                match tally.groups.get(&id) {
                    Some(group) => prop_assert_eq!(group.letters, size),
                    None => prop_assert!(size < letters.len() / MAX_GROUPS + 2),
                }
            }
        }
    }
}
