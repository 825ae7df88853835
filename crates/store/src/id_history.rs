//! The recent duplicate ids of one destination, in the order of their arrival.

use std::collections::VecDeque;
use std::sync::Arc;

use super::record::KeyHash;

/// With its reference counts, a chunk of this many ids fills 4 KiB.
const CHUNK_LEN: usize = 255;

/// An immutable run of consecutive ids.
pub type IdChunk = Arc<[KeyHash; CHUNK_LEN]>;

/// A list of ids that grows at one end and shrinks at the other.
///
/// The router and the ledger both need the list. All but its newest ids are in immutable chunks,
/// which the two share.
#[derive(Clone, Default)]
pub struct IdHistory {
    chunks: VecDeque<IdChunk>,
    /// The ids after the last chunk.
    tail: Vec<KeyHash>,
    /// How many ids at the start have been forgotten.
    forgotten: usize,
}

impl IdHistory {
    /// Returns the number of ids.
    pub fn len(&self) -> usize {
        self.chunks.len() * CHUNK_LEN + self.tail.len() - self.forgotten
    }

    /// Returns whether there are no ids.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the id at `index`, where the oldest is at zero.
    #[inline]
    pub fn get(&self, index: usize) -> &KeyHash {
        let (chunk, index) =
            ((index + self.forgotten) / CHUNK_LEN, (index + self.forgotten) % CHUNK_LEN);
        self.chunks.get(chunk).map_or_else(|| &self.tail[index], |chunk| &chunk[index])
    }

    /// Returns the ids, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &KeyHash> {
        self.chunks.iter().flat_map(|chunk| chunk.iter()).chain(&self.tail).skip(self.forgotten)
    }

    /// Adds an id, and forgets all but the latest `window`. Returns the chunk that this completes.
    pub fn push(&mut self, id: KeyHash, window: usize) -> Option<IdChunk> {
        self.tail.push(id);
        let completed =
            <&[KeyHash; CHUNK_LEN]>::try_from(&*self.tail).ok().map(|ids| Arc::new(*ids));
        if let Some(chunk) = &completed {
            self.chunks.push_back(Arc::clone(chunk));
            self.tail = Vec::new();
        }
        self.forgotten += self.len().saturating_sub(window);
        self.chunks.drain(..self.forgotten / CHUNK_LEN);
        self.forgotten %= CHUNK_LEN;
        completed
    }

    /// Replaces the newest chunk with an equal one from another history.
    pub fn share(&mut self, chunk: &IdChunk) {
        if let Some(newest) = self.chunks.back_mut().filter(|newest| *newest == chunk) {
            *newest = Arc::clone(chunk);
        }
    }

    /// Returns the memory that the chunks take.
    pub fn shared_size(&self) -> usize {
        self.chunks.len() * size_of::<[KeyHash; CHUNK_LEN + 1]>()
    }

    /// Returns the memory that the history takes besides its chunks.
    pub fn own_size(&self) -> usize {
        self.chunks.capacity() * size_of::<IdChunk>() + self.tail.capacity() * size_of::<KeyHash>()
    }
}

impl FromIterator<KeyHash> for IdHistory {
    fn from_iter<I: IntoIterator<Item = KeyHash>>(ids: I) -> Self {
        let mut history = Self::default();
        ids.into_iter().for_each(|id| drop(history.push(id, usize::MAX)));
        history
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_has_the_latest_ids_and_shares_its_chunks_with_an_equal_one() {
        let id = |number: usize| (number as u128).to_le_bytes();
        for window in [0, 1, 254, 255, 256, 700] {
            let [mut first, mut second] = [(); 2].map(|()| IdHistory::default());
            for count in 1..1200usize {
                second.push(id(count), window);
                first.push(id(count), window).inspect(|chunk| second.share(chunk));
                let oldest = count.saturating_sub(window) + 1;
                assert!(second.iter().copied().eq((oldest..=count).map(id)));
                assert!((0..first.len()).map(|index| first.get(index)).eq(second.iter()));
            }
            assert!(first.chunks.iter().all(|chunk| Arc::strong_count(chunk) == 2));
        }
    }
}
