//! A set of the most recent duplicate ids, at about 22 bytes for each.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use ferrymq_store::{IdChunk, IdHistory, KeyHash};
use foldhash::fast::RandomState;

/// The table of chains doubles when it has this many ids for each chain.
const MAX_CHAIN_LENGTH: usize = 4;

/// An [`IdHistory`] with an index.
///
/// Ids are numbered in order of arrival, and those with the same hash form a chain from the newest
/// to the oldest. A chain ends where it leaves the history, so forgetting an id needs no update.
#[derive(Default)]
pub(crate) struct IdSet {
    history: IdHistory,
    /// For each id, how much older the next id of its chain is, or zero if there is none.
    links: VecDeque<u32>,
    /// The number of the newest id of each chain.
    heads: Vec<u32>,
    /// The number of the newest id. Numbers wrap around, which at worst joins two chains.
    newest: u32,
    hasher: RandomState,
}

impl IdSet {
    pub(crate) fn of(history: IdHistory) -> Self {
        let mut set = Self { history, ..Self::default() };
        set.rebuild_index();
        set
    }

    pub(crate) fn len(&self) -> usize {
        self.history.len()
    }

    pub(crate) fn memory_size(&self) -> usize {
        let index = (self.links.capacity() + self.heads.capacity()) * size_of::<u32>();
        index + self.history.shared_size() + self.history.own_size()
    }

    pub(crate) fn contains(&self, id: &KeyHash) -> bool {
        let Some(head) = self.heads.get(self.chain_of(id)) else { return false };
        let mut age = self.newest.wrapping_sub(*head) as usize;
        while let Some(index) = self.len().checked_sub(age + 1) {
            match self.links[index] {
                _ if self.history.get(index) == id => return true,
                0 => break,
                link => age += link as usize,
            }
        }
        false
    }

    /// Adds an id that is not in the set, as [`IdHistory::push`] does.
    pub(crate) fn push(&mut self, id: KeyHash, window: usize) -> Option<IdChunk> {
        let completed = self.history.push(id, window);
        if self.len() > MAX_CHAIN_LENGTH * self.heads.len() {
            self.rebuild_index();
        } else if self.len() > 0 {
            self.links.drain(..self.links.len() + 1 - self.len());
            if self.links.len() == self.links.capacity() {
                self.links.reserve_exact(self.links.len() / 8 + 1);
            }
            self.link(self.chain_of(&id));
        }
        completed
    }

    fn rebuild_index(&mut self) {
        let chains = self.len().div_ceil(MAX_CHAIN_LENGTH).next_power_of_two();
        // An empty chain starts at a number that is older than any in the history.
        (self.heads, self.newest) = (vec![0; chains], 0);
        self.links = VecDeque::with_capacity(self.len());
        for index in 0..self.len() {
            self.link(self.chain_of(self.history.get(index)));
        }
    }

    /// Makes the newest id the head of its chain.
    fn link(&mut self, chain: usize) {
        self.newest = self.newest.wrapping_add(1);
        let previous = std::mem::replace(&mut self.heads[chain], self.newest);
        self.links.push_back(self.newest.wrapping_sub(previous));
    }

    fn chain_of(&self, id: &KeyHash) -> usize {
        self.hasher.hash_one(u128::from_le_bytes(*id)) as usize & self.heads.len().wrapping_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_has_exactly_the_latest_ids() {
        let mut rng = fastrand::Rng::with_seed(1);
        for window in [0, 1, 5, 300, 1000] {
            let (mut set, mut model) = (IdSet::default(), VecDeque::new());
            for step in 0..5000 {
                let id = rng.u128(..2 * window as u128 + 2).to_le_bytes();
                assert_eq!(set.contains(&id), model.contains(&id), "window {window}, step {step}");
                if !set.contains(&id) {
                    set.push(id, window);
                    model.push_back(id);
                    model.drain(..model.len().saturating_sub(window));
                }
                if step % 1700 == 0 {
                    set = IdSet::of(set.history.clone());
                }
            }
        }
    }

    #[test]
    fn an_id_takes_less_than_24_bytes() {
        let mut set = IdSet::default();
        for number in 0..300_000u128 {
            set.push(number.to_le_bytes(), 100_000);
            assert!(set.len() < 10_000 || set.memory_size() < 24 * set.len(), "at {number}");
        }
    }
}
