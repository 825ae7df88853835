//! The order in which dispatch serves the consumers that have room.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use ferrymq_jms::ConsumerId;

/// A consumer's priority, widened so that the broker can rank a consumer below every priority that
/// a client can give.
pub(super) type Rank = i64;

/// The consumers that have room: those of the highest rank first, and round-robin within a rank.
/// It may still name consumers that have detached.
///
/// A consumer that found no message is *idle*, and dispatch skips it until the backlog has news.
#[derive(Default)]
pub(super) struct ReadyList {
    /// The consumers of rank zero, which are usually all of them.
    ready: VecDeque<ConsumerId>,
    idle: VecDeque<ConsumerId>,
    ranked: Option<Box<Ranked>>,
}

/// The consumers whose rank is not zero.
#[derive(Default)]
struct Ranked {
    /// The consumers by rank, and then by turn.
    ready: BTreeMap<(Reverse<Rank>, i64), ConsumerId>,
    idle: Vec<(ConsumerId, Rank)>,
    /// The turns that have been given out are between this number and its negative.
    turns: i64,
}

impl ReadyList {
    #[inline]
    pub(super) fn pop_front(&mut self) -> Option<ConsumerId> {
        if let Some(first) = self.ranked.as_mut().and_then(|ranked| ranked.ready.first_entry())
            && (first.key().0.0 > 0 || self.ready.is_empty())
        {
            return Some(first.remove());
        }
        self.ready.pop_front()
    }

    #[inline]
    pub(super) fn push_back(&mut self, id: ConsumerId, rank: Rank) {
        match rank {
            0 => self.ready.push_back(id),
            _ => self.ranked.get_or_insert_default().push_back(id, rank),
        }
    }

    pub(super) fn push_front(&mut self, id: ConsumerId, rank: Rank) {
        match rank {
            0 => self.ready.push_front(id),
            _ => self.ranked.get_or_insert_default().push_front(id, rank),
        }
    }

    pub(super) fn push_idle(&mut self, id: ConsumerId, rank: Rank) {
        match rank {
            0 => self.idle.push_back(id),
            _ => self.ranked.get_or_insert_default().idle.push((id, rank)),
        }
    }

    /// Returns whether the consumer that was popped last, which has this rank, shares its turns.
    #[inline]
    pub(super) fn has_other_of(&self, rank: Rank) -> bool {
        match self.ranked.as_deref().filter(|_| rank != 0) {
            Some(ranked) => ranked.ready.first_key_value().is_some_and(|(key, _)| key.0.0 == rank),
            None => !self.ready.is_empty(),
        }
    }

    /// Lets the idle consumers look again. They keep their place at the front of their rank.
    #[inline]
    pub(super) fn wake_idle(&mut self) {
        if !self.idle.is_empty() {
            self.idle.append(&mut self.ready);
            std::mem::swap(&mut self.idle, &mut self.ready);
        }
        if let Some(ranked) = &mut self.ranked {
            while let Some((id, rank)) = ranked.idle.pop() {
                ranked.push_front(id, rank);
            }
        }
    }

    /// Removes the consumers that have detached, but only from the lists in which they outnumber the
    /// `attached` ones. Many consumers can therefore leave in linear time.
    pub(super) fn clean(&mut self, attached: usize, is_attached: impl Fn(&ConsumerId) -> bool) {
        let most = 2 * attached;
        for list in [&mut self.ready, &mut self.idle].into_iter().filter(|list| list.len() > most) {
            list.retain(&is_attached);
            list.shrink_to(most);
        }
        let Some(ranked) = &mut self.ranked else { return };
        if ranked.ready.len() + ranked.idle.len() > most {
            ranked.ready.retain(|_, id| is_attached(id));
            ranked.idle.retain(|(id, _)| is_attached(id));
            ranked.idle.shrink_to(most);
        }
        self.ranked.take_if(|_| attached == 0);
    }
}

impl Ranked {
    fn push_back(&mut self, id: ConsumerId, rank: Rank) {
        self.turns += 1;
        self.ready.insert((Reverse(rank), self.turns), id);
    }

    fn push_front(&mut self, id: ConsumerId, rank: Rank) {
        self.turns += 1;
        self.ready.insert((Reverse(rank), -self.turns), id);
    }
}
