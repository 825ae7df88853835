//! The waiting messages of one priority.

use std::collections::{BTreeMap, BTreeSet};

use ferrymq_jms::Message;

use super::backlog::earlier;
use super::entry::{Entry, Stub};
use crate::disk::Log;
use ferrymq_store::{Seq, SeqMap};

#[derive(Default)]
pub(super) struct PriorityLevel {
    /// The bulk that is in memory, which is all there is while consumers keep up.
    pub(super) fresh: SeqMap<Entry>,
    /// The bulk that is on disk, which is nearly all of a large backlog.
    pub(super) paged: SeqMap<Stub>,
    /// Those that came back, unless they could rejoin the bulk.
    pub(super) returned: BTreeMap<Seq, Entry>,
    /// Those that wait on their group. Only browsers and expiry see them.
    pub(super) parked: BTreeMap<Seq, Entry>,
}

/// How far a consumer has looked in each part of a lane. It is never rewound, so that no message
/// is examined, or read from disk, twice.
#[derive(Default)]
pub(super) struct Cursor {
    pub(super) bulk: Seq,
    returned: Seq,
    /// Messages that came back behind `returned`.
    missed: BTreeSet<Seq>,
}

impl Cursor {
    pub(super) fn note_return(&mut self, seq: Seq) {
        self.missed.extend((seq < self.returned).then_some(seq));
    }
}

impl PriorityLevel {
    pub(super) fn contains(&self, seq: Seq) -> bool {
        self.get(seq).is_some() || self.paged.get(seq).is_some()
    }

    /// Finds none that is only a stub.
    pub(super) fn get(&self, seq: Seq) -> Option<&Entry> {
        self.fresh.get(seq).or_else(|| self.returned.get(&seq)).or_else(|| self.parked.get(&seq))
    }

    /// A copy of what is known of a message, even of a stub.
    pub(super) fn describe(&self, seq: Seq, priority: u8) -> Option<Entry> {
        self.get(seq).cloned().or_else(|| Some(self.paged.get(seq)?.entry(priority)))
    }

    pub(super) fn remove_offered(&mut self, seq: Seq) -> Option<Entry> {
        self.fresh.remove(seq).or_else(|| self.returned.remove(&seq))
    }

    pub(super) fn first(&self) -> Option<Seq> {
        earlier(self.fresh.first_key(), self.first_of_the_rest())
    }

    pub(super) fn offers_nothing(&self) -> bool {
        self.fresh.is_empty() && self.paged.is_empty() && self.returned.is_empty()
    }

    /// Takes out the first message, if it is of the bulk in memory and `is_wanted`.
    #[inline]
    pub(super) fn pop_fresh_if(
        &mut self,
        is_wanted: impl FnOnce(&Entry) -> bool,
    ) -> Option<(Seq, Entry)> {
        let rival = self.first_of_the_rest();
        self.fresh.pop_first_if(|seq, entry| rival.is_none_or(|it| seq < it) && is_wanted(entry))
    }

    #[inline]
    fn first_of_the_rest(&self) -> Option<Seq> {
        earlier(self.returned.first_key_value().map(|(seq, _)| *seq), self.paged.first_key())
    }

    /// Moves `cursor` up to the first message that is wanted, or that must be read to tell.
    pub(super) fn search(
        &self,
        cursor: &mut Cursor,
        effort: &mut usize,
        wants: impl Fn(Seq, &Entry) -> bool,
    ) -> Option<Seq> {
        let is_wanted = |seq: &Seq| self.returned.get(seq).is_some_and(|entry| wants(*seq, entry));
        while cursor.missed.first().is_some_and(|seq| !is_wanted(seq)) {
            *effort = effort.checked_sub(1)?;
            cursor.missed.pop_first();
        }
        let returned = cursor.missed.first().copied().or_else(|| {
            let unseen = from(&self.returned, cursor.returned);
            advance(&mut cursor.returned, unseen, effort, &wants)
        });
        let paged = self.paged.iter_from(cursor.bulk).next().map(|(seq, _)| seq);
        let before_paged = |(seq, _): &(Seq, _)| paged.is_none_or(|paged| *seq < paged);
        let fresh = self.fresh.iter_from(cursor.bulk).take_while(before_paged);
        earlier(returned, advance(&mut cursor.bulk, fresh, effort, &wants).or(paged))
    }

    pub(super) fn entries_from(&self, seq: Seq) -> [Box<dyn Iterator<Item = Seq> + '_>; 3] {
        [
            Box::new(self.fresh.iter_from(seq).map(|(seq, _)| seq)),
            Box::new(from(&self.returned, seq).map(|(seq, _)| seq)),
            Box::new(from(&self.parked, seq).map(|(seq, _)| seq)),
        ]
    }

    /// The first message from `seq` on, wherever it is.
    pub(super) fn first_from(&self, seq: Seq) -> Option<Seq> {
        let firsts = [
            self.fresh.iter_from(seq).next().map(|(seq, _)| seq),
            self.paged.iter_from(seq).next().map(|(seq, _)| seq),
            from(&self.returned, seq).next().map(|(seq, _)| seq),
            from(&self.parked, seq).next().map(|(seq, _)| seq),
        ];
        firsts.into_iter().flatten().min()
    }

    /// The messages from `seq` on, in the same part as that one: each with its size, and its log if
    /// it is not in memory.
    pub(super) fn run_from(
        &self,
        seq: Seq,
    ) -> Box<dyn Iterator<Item = (Seq, usize, Option<Log>)> + '_> {
        if self.paged.get(seq).is_some() {
            let stubs = self.paged.iter_from(seq);
            return Box::new(stubs.map(|(seq, stub)| (seq, stub.size as usize, Some(stub.home))));
        }
        let part = if self.parked.contains_key(&seq) { &self.parked } else { &self.returned };
        Box::new(from(part, seq).map(|(seq, entry)| (seq, entry.size(), entry.only_in())))
    }

    /// Gives a message its bytes back, if it is still here.
    pub(super) fn page_in(&mut self, seq: Seq, message: Message) {
        if let Some(stub) = self.paged.remove(seq) {
            let mut entry = stub.entry(message.headers().priority);
            entry.fill(message);
            self.fresh.insert(seq, entry);
        } else if let Some(entry) = self.returned.get_mut(&seq).or(self.parked.get_mut(&seq)) {
            entry.fill(message);
        }
    }

    /// Lets `relieve` change a message, and makes a stub of it if that leaves it on disk.
    pub(super) fn relieve(&mut self, seq: Seq, relieve: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.fresh.get_mut(seq) {
            relieve(entry);
            if let Some(stub) = entry.stub() {
                self.fresh.remove(seq);
                self.paged.insert(seq, stub);
            }
        } else if let Some(entry) = self.returned.get_mut(&seq).or(self.parked.get_mut(&seq)) {
            relieve(entry);
        }
    }
}

fn from(entries: &BTreeMap<Seq, Entry>, seq: Seq) -> impl Iterator<Item = (Seq, &Entry)> {
    entries.range(seq..).map(|(seq, entry)| (*seq, entry))
}

fn advance<'a>(
    cursor: &mut Seq,
    entries: impl Iterator<Item = (Seq, &'a Entry)>,
    effort: &mut usize,
    wants: impl Fn(Seq, &Entry) -> bool,
) -> Option<Seq> {
    for (seq, entry) in entries {
        if wants(seq, entry) {
            *cursor = seq;
            return Some(seq);
        }
        *effort = effort.checked_sub(1)?;
        *cursor = seq + 1;
    }
    None
}
