//! A message as a queue has it, which may be without its bytes.

use std::num::NonZeroU64;
use std::sync::Arc;

use ferrymq_jms::{Keys, Message, Timestamp};

use crate::disk::Log;
use crate::effects::Source;
use crate::memory::Memory;
use ferrymq_store::{DeliveryCounts, KeyHash, MessageSummary, QueueId, Seq, key_hash};

/// A message this large is most of the buffer that it arrived in, so a copy would free little.
const FILLS_ITS_BUFFER: usize = 128 << 10;

/// A hash of a group's name. Two groups that collide merely share a consumer.
pub(super) type GroupId = NonZeroU64;

/// A message, and what one queue knows about it.
#[derive(Clone)]
pub(super) struct Entry {
    /// Missing while it is only at [`Self::home`].
    pub(super) message: Option<Message>,
    pub(super) home: Option<Log>,
    pub(super) size: u32,
    pub(super) priority: u8,
    pub(super) attempts: DeliveryCounts,
    /// Whether it still holds on to a read buffer.
    pub(super) pinned: bool,
    // These are unknown until a message that went straight to disk has been read back.
    pub(super) expires: Option<Timestamp>,
    pub(super) group: Option<GroupId>,
    pub(super) closes_group: bool,
    pub(super) is_dead_letter: bool,
}

/// The least that can stand for a message on disk that has never been handed out.
#[derive(Clone, Copy)]
pub(super) struct Stub {
    pub(super) size: u32,
    pub(super) home: Log,
    /// It may have been delivered before a crash.
    pub(super) seen: bool,
}

/// A message on its way into any number of queues, or on disk a run of them.
pub(crate) struct NewEntry {
    pub(super) entry: Entry,
    pub persistent: bool,
    pub(super) deliver_at: Option<Timestamp>,
    pub(super) is_delay_relative: bool,
    pub(super) last_value: Option<Box<KeyHash>>,
    pub(crate) duplicate_id: Option<Box<KeyHash>>,
    /// Set if it waits for its transaction on disk.
    stashed: Option<Box<Run>>,
}

/// Messages in a row that differ only in size, so that millions of them cost four bytes each.
struct Run {
    stash: QueueId,
    first: Seq,
    sizes: Vec<u32>,
}

impl Entry {
    /// One that the journal has.
    pub(super) fn stored(
        size: u32,
        MessageSummary { priority, expires, attempts, .. }: MessageSummary,
    ) -> Self {
        Self { expires, attempts, ..Stub { size, home: Log::Journal, seen: false }.entry(priority) }
    }

    pub(super) fn size(&self) -> usize {
        self.size as usize
    }

    pub(super) fn is_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expiry| expiry <= now)
    }

    /// Its log, if it is not in memory.
    pub(super) fn only_in(&self) -> Option<Log> {
        self.home.filter(|_| self.message.is_none())
    }

    /// Lets go of its read buffer, which it would keep alive whole.
    pub(super) fn unpin(&mut self, memory: &Arc<Memory>) {
        if std::mem::take(&mut self.pinned)
            && let Some(message) = &mut self.message
        {
            *message = message.unpinned(|| memory.hold(self.size as usize));
        }
    }

    /// Takes back its bytes.
    pub(super) fn fill(&mut self, message: Message) {
        let Self { home, size, attempts, .. } = *self;
        let keys = message.keys();
        *self = Self { home, size, attempts, ..Self::describe(&message, &keys) };
        self.message = Some(message);
    }

    /// What can stand for it, if it is not in memory and nothing would be lost.
    pub(super) fn stub(&self) -> Option<Stub> {
        let DeliveryCounts { redeliveries: seen @ 0..=1, failures: 0 } = self.attempts else {
            return None;
        };
        Some(Stub { size: self.size, home: self.only_in()?, seen: seen > 0 })
    }

    fn describe(message: &Message, keys: &Keys<'_>) -> Self {
        let (headers, size) = (message.headers(), message.encoded().len());
        let hash = |group: &str| GroupId::MIN | xxhash_rust::xxh3::xxh3_64(group.as_bytes());
        Self {
            message: None,
            home: None,
            size: u32::try_from(size).expect("limits keep a message under 4 GiB"),
            priority: headers.priority,
            attempts: DeliveryCounts::default(),
            pinned: size < FILLS_ITS_BUFFER,
            expires: headers.expires,
            group: keys.group.as_deref().map(hash),
            closes_group: keys.closes_group,
            is_dead_letter: message.broker_annotations().is_some_and(|it| it.dead_letter.is_some()),
        }
    }
}

impl Stub {
    pub(super) fn entry(self, priority: u8) -> Entry {
        Entry {
            message: None,
            home: Some(self.home),
            size: self.size,
            priority,
            attempts: DeliveryCounts { redeliveries: self.seen.into(), failures: 0 },
            pinned: false,
            expires: None,
            group: None,
            closes_group: false,
            is_dead_letter: false,
        }
    }
}

impl NewEntry {
    #[inline]
    pub(crate) fn new(message: Message) -> Self {
        let keys = message.keys();
        let MessageSummary { deliver_at, last_value, .. } = MessageSummary::of(&message, &keys);
        let (mut entry, persistent) =
            (Entry::describe(&message, &keys), message.headers().persistent);
        let duplicate_id = keys.duplicate_id.as_deref().map(|id| key_hash(id).into());
        let is_delay_relative = message.headers().is_delay_relative;
        drop(keys);
        entry.message = Some(message);
        Self {
            entry,
            persistent,
            deliver_at,
            is_delay_relative,
            last_value: last_value.map(Box::new),
            duplicate_id,
            stashed: None,
        }
    }

    pub(crate) fn message(&self) -> Option<&Message> {
        self.entry.message.as_ref()
    }

    pub(crate) fn unpin(&mut self, memory: &Arc<Memory>) {
        self.entry.unpin(memory);
    }

    /// How many messages it is, and their size.
    pub(crate) fn amount(&self) -> (usize, usize) {
        self.stashed.as_ref().map_or((1, self.entry.size()), |run| {
            (run.sizes.len(), run.sizes.iter().map(|size| *size as usize).sum())
        })
    }

    /// Each message that it is, with where a log gets that from.
    #[inline]
    pub(super) fn for_each(&self, mut visit: impl FnMut(Entry, Source<'_>)) {
        if let Some(message) = self.message() {
            visit(self.entry.clone(), Source::Memory(message));
        } else if let Some(Run { stash, first, sizes }) = self.stashed.as_deref() {
            for (seq, &size) in (*first..).zip(sizes) {
                visit(Entry { size, ..self.entry.clone() }, Source::Stashed(*stash, seq));
            }
        }
    }

    /// Lets go of the message, which is now in the log of each queue that it is for.
    pub(crate) fn leave_in(&mut self, stash: QueueId, first: Seq) {
        self.entry.message = None;
        self.stashed = Some(Run { stash, first, sizes: vec![self.entry.size] }.into());
    }

    /// Makes the next message on disk part of its run, if that loses nothing.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let traits = |it: &Self| {
            let is_plain = it.last_value.is_none() && it.duplicate_id.is_none();
            let delay = (it.deliver_at, it.is_delay_relative);
            is_plain.then_some((it.persistent, it.entry.priority, it.entry.expires, delay))
        };
        let is_alike = traits(self).is_some() && traits(self) == traits(next);
        match (&mut self.stashed, &next.stashed) {
            (Some(run), Some(next))
                if is_alike && run.first + run.sizes.len() as Seq == next.first =>
            {
                run.sizes.extend(&next.sizes);
                true
            }
            _ => false,
        }
    }
}
