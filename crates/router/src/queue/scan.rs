//! The types for scanning a queue: going through all of its messages, a few at a time, so that an
//! operator can browse, move or purge them.

use std::fmt;
use std::str::FromStr;

use ferrymq_jms::{ConsumerId, Message, Tag, Timestamp};
use ferrymq_store::{DeliveryCounts, Seq};
use serde::Deserialize;

use super::backlog::QueuePosition;
use super::entry::Entry;
use crate::disk::Log;

/// How far a message is on its way to a consumer. A queue's messages are listed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// A consumer has the message and has not acknowledged it.
    Unacknowledged,
    /// The message waits for its delivery time, for a retry, or to move to a dead-letter queue.
    Delayed,
    /// The message waits for a consumer.
    Ready,
}

/// A message's position in a scan of its queue. It stays valid after that message has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Cursor(Location);

/// The part of the queue that has a message, and the message's key in that part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Location {
    Unacked(ConsumerId, Tag),
    Deferred(Timestamp, Seq),
    /// Among the dead letters that have yet to move.
    DeadLetter(Seq),
    Backlog(QueuePosition),
}

/// A message that a scan found.
pub(crate) struct ScannedMessage {
    pub at: Cursor,
    pub(crate) seq: Seq,
    pub size: usize,
    pub attempts: DeliveryCounts,
    /// The message, or `None` if it is paged out.
    pub message: Option<Message>,
    /// The log that has a copy of the message, if any does.
    pub log: Option<Log>,
}

/// How much one scan returns.
#[derive(Clone, Copy)]
pub(crate) struct ScanLimit {
    pub messages: usize,
    /// The message that would exceed this size is left for the next scan, unless it is the first.
    pub bytes: usize,
    /// Messages with this sequence number or a higher one are left out.
    pub end: Seq,
    pub(crate) last_stage: Stage,
}

impl ScannedMessage {
    pub(super) fn new(location: Location, seq: Seq, entry: Entry) -> Self {
        let (size, Entry { counts, message, log, .. }) = (entry.size(), entry);
        Self { at: Cursor(location), seq, size, attempts: counts, message, log }
    }
}

impl ScanLimit {
    /// Returns the first of `messages` that are within this limit, and the cursor at which the next
    /// scan begins if any remain.
    pub(super) fn apply(
        self,
        messages: impl Iterator<Item = ScannedMessage>,
    ) -> (Vec<ScannedMessage>, Option<Cursor>) {
        let messages = messages.take_while(|scanned| scanned.at.stage() <= self.last_stage);
        let (mut found, mut bytes) = (Vec::new(), 0usize);
        for (examined, scanned) in messages.enumerate() {
            bytes = bytes.saturating_add(scanned.size);
            if examined > 0 && (examined >= self.messages || bytes > self.bytes) {
                return (found, Some(scanned.at));
            }
            found.extend((scanned.seq < self.end).then_some(scanned));
        }
        (found, None)
    }
}

impl Cursor {
    /// Returns the cursor that precedes all messages at `stage`.
    pub(crate) fn start_of(stage: Stage) -> Self {
        Self(match stage {
            Stage::Unacknowledged => Location::Unacked(ConsumerId(0), 0),
            Stage::Delayed => Location::Deferred(Timestamp::MIN, 0),
            Stage::Ready => Location::Backlog(QueuePosition(0)),
        })
    }

    /// Returns the stage of the message at this cursor.
    pub fn stage(self) -> Stage {
        match self.0 {
            Location::Unacked(..) => Stage::Unacknowledged,
            Location::Deferred(..) | Location::DeadLetter(_) => Stage::Delayed,
            Location::Backlog(_) => Stage::Ready,
        }
    }

    /// Returns the consumer that has the message at this cursor, if one does.
    pub fn consumer(self) -> Option<ConsumerId> {
        if let Location::Unacked(consumer, _) = self.0 { Some(consumer) } else { None }
    }

    /// Returns when the message at this cursor becomes ready, if it is delayed.
    pub fn due(self) -> Option<Timestamp> {
        if let Location::Deferred(due, _) = self.0 { Some(due) } else { None }
    }

    /// Returns this cursor, moved past the ready messages of its priority that precede `seq`.
    pub(crate) fn skip_to(self, seq: Seq) -> Self {
        let Location::Backlog(position) = self.0 else { return self };
        Self(Location::Backlog(QueuePosition(position.0 + seq.saturating_sub(position.seq()))))
    }

    pub(super) fn location(self) -> Location {
        self.0
    }
}

impl Default for Cursor {
    fn default() -> Self {
        Self::start_of(Stage::Unacknowledged)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Location::Unacked(ConsumerId(consumer), tag) => write!(f, "u{consumer}-{tag}"),
            Location::Deferred(due, seq) => write!(f, "d{}-{seq}", due.millis()),
            Location::DeadLetter(seq) => write!(f, "x{seq}"),
            Location::Backlog(QueuePosition(position)) => write!(f, "r{position}"),
        }
    }
}

impl FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (letter, numbers) = text.split_at_checked(1)?;
            Some(match (letter, numbers.split_once('-')) {
                ("u", Some((id, tag))) => {
                    Location::Unacked(ConsumerId(id.parse().ok()?), tag.parse().ok()?)
                }
                ("d", Some((due, seq))) => Location::Deferred(
                    Timestamp::from_millis(due.parse().ok()?)?,
                    seq.parse().ok()?,
                ),
                ("x", None) => Location::DeadLetter(numbers.parse().ok()?),
                ("r", None) => Location::Backlog(QueuePosition(numbers.parse().ok()?)),
                _ => return None,
            })
        };
        read().map(Self).ok_or_else(|| format!("{text:?} is not a cursor that the broker gave"))
    }
}

impl TryFrom<String> for Cursor {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
