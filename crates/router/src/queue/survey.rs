//! Going through all of a queue's messages a few at a time, wherever each of them is.

use std::fmt;
use std::str::FromStr;

use ferrymq_jms::{Access, ConsumerId, Message, Tag, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::State;
use super::backlog::QueuePosition;
use super::consumer::Consumer;
use super::deferred::Deferral;
use super::entry::Entry;
use crate::disk::Log;
use crate::effects::Effects;
use ferrymq_store::{DeliveryCounts, Seq};

/// Where a message is on its way to a consumer. A queue is gone through in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// A consumer has it.
    Unacknowledged,
    /// It awaits its delivery time, or a retry.
    Delayed,
    /// It awaits a consumer.
    Ready,
}

/// Where a message stands among all of its queue. It stays valid when that message has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Cursor(Spot);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Spot {
    Unacked(ConsumerId, Tag),
    Deferred(Timestamp, Seq),
    Waiting(QueuePosition),
}

/// A message where it was found.
pub(crate) struct ScannedMessage {
    pub at: Cursor,
    pub(crate) seq: Seq,
    pub size: usize,
    pub attempts: DeliveryCounts,
    /// Missing while it is only at [`Self::home`].
    pub message: Option<Message>,
    pub home: Option<Log>,
}

/// How far one look goes.
#[derive(Clone, Copy)]
pub(crate) struct ScanLimit {
    pub messages: usize,
    /// The message that reaches this is left for the next look, unless it is the first.
    pub bytes: usize,
    /// Messages from this number on are left out.
    pub end: Seq,
    pub(crate) last_stage: Stage,
}

impl State {
    /// Above the numbers of all the messages that it has now.
    pub(crate) fn end(&self) -> Seq {
        self.next_seq
    }

    /// The messages from `from` on, and where the next look begins if there are more.
    pub(crate) fn scan(
        &self,
        Cursor(from): Cursor,
        reach: ScanLimit,
    ) -> (Vec<ScannedMessage>, Option<Cursor>) {
        let all = (self.held_from(from, reach.messages + 1))
            .chain(self.deferred_from(from))
            .chain(self.waiting_from(from, reach.end))
            .take_while(|scanned| scanned.at.stage() <= reach.last_stage);
        let (mut found, mut bytes) = (Vec::new(), 0usize);
        for (examined, scanned) in all.enumerate() {
            bytes = bytes.saturating_add(scanned.size);
            if examined > 0 && (examined >= reach.messages || bytes > reach.bytes) {
                return (found, Some(scanned.at));
            }
            found.extend((scanned.seq < reach.end).then_some(scanned));
        }
        (found, None)
    }

    /// Drops a message, unless it is with a consumer or has moved since it was seen.
    pub(crate) fn remove_scanned(
        &mut self,
        scanned: &ScannedMessage,
        effects: &mut Effects,
    ) -> bool {
        let entry = match scanned.at.0 {
            Spot::Unacked(..) => None,
            Spot::Deferred(due, seq) => self.deferred.remove(due, seq).map(|(deferral, entry)| {
                self.end_retry(entry.group.filter(|_| deferral == Deferral::Retry));
                entry
            }),
            Spot::Waiting(place) => self.backlog.remove(place),
        };
        let Some(entry) = entry else { return false };
        self.books.tally.removed += 1;
        self.discard(scanned.seq, &entry, effects);
        true
    }

    /// The message that has waited longest for a consumer or for its acknowledgement.
    pub(super) fn oldest(&self) -> Option<ScannedMessage> {
        let waiting = self.backlog.oldest().into_iter();
        let waiting = waiting.flat_map(|at| self.waiting_from(Spot::Waiting(at), Seq::MAX).next());
        let held = self.takers().flat_map(|consumer| deliveries(consumer, 0, 1));
        held.chain(waiting).min_by_key(|scanned| scanned.seq)
    }

    fn takers(&self) -> impl Iterator<Item = &Consumer> {
        self.consumers.values().filter(|consumer| consumer.access != Access::Browse)
    }

    /// Up to `most` for each consumer.
    fn held_from(&self, from: Spot, most: usize) -> impl Iterator<Item = ScannedMessage> {
        let mut consumers: Vec<_> = match from {
            Spot::Unacked(first, tag) => (self.takers().filter(|it| it.id >= first))
                .map(|it| (it, if it.id == first { tag } else { 0 }))
                .collect(),
            _ => Vec::new(),
        };
        consumers.sort_unstable_by_key(|(consumer, _)| consumer.id);
        consumers.into_iter().flat_map(move |(consumer, tag)| deliveries(consumer, tag, most))
    }

    fn deferred_from(&self, from: Spot) -> impl Iterator<Item = ScannedMessage> {
        let start = match from {
            Spot::Unacked(..) => Some((Timestamp::MIN, 0)),
            Spot::Deferred(due, seq) => Some((due, seq)),
            Spot::Waiting(_) => None,
        };
        let deferred = start.into_iter().flat_map(|start| self.deferred.iter_from(start));
        deferred.map(|(due, seq, entry)| sight(Spot::Deferred(due, seq), seq, entry.clone()))
    }

    fn waiting_from(&self, from: Spot, end: Seq) -> impl Iterator<Item = ScannedMessage> {
        let start = if let Spot::Waiting(place) = from { place } else { QueuePosition(0) };
        self.backlog.walk(start, end).map(|(at, entry)| sight(Spot::Waiting(at), at.seq(), entry))
    }
}

/// The first of a consumer's messages from the tag `from` on. Those in its outbox are given the
/// tags that they are about to have.
fn deliveries(consumer: &Consumer, from: Tag, most: usize) -> Vec<ScannedMessage> {
    let held = consumer.held.iter_from(from).take(most);
    let enlisted = consumer.enlisted.values().flatten().map(|it| (it.tag, &it.held));
    let outbox = (consumer.next_tag..).zip(&consumer.outbox).filter(|(tag, _)| *tag >= from);
    let mut all: Vec<_> = (held.chain(enlisted.filter(|(tag, _)| *tag >= from)))
        .map(|(tag, held)| (tag, held.seq, &held.entry))
        .chain(outbox.take(most).map(|(tag, (seq, entry))| (tag, *seq, entry)))
        .collect();
    all.sort_by_key(|(tag, ..)| *tag);
    let first = all.into_iter().take(most);
    first
        .map(|(tag, seq, entry)| sight(Spot::Unacked(consumer.id, tag), seq, entry.clone()))
        .collect()
}

fn sight(spot: Spot, seq: Seq, entry: Entry) -> ScannedMessage {
    let (size, Entry { attempts, message, home, .. }) = (entry.size(), entry);
    ScannedMessage { at: Cursor(spot), seq, size, attempts, message, home }
}

impl Cursor {
    /// Before all messages at that stage.
    pub(crate) fn start_of(stage: Stage) -> Self {
        Self(match stage {
            Stage::Unacknowledged => Spot::Unacked(ConsumerId(0), 0),
            Stage::Delayed => Spot::Deferred(Timestamp::MIN, 0),
            Stage::Ready => Spot::Waiting(QueuePosition(0)),
        })
    }

    pub fn stage(self) -> Stage {
        match self.0 {
            Spot::Unacked(..) => Stage::Unacknowledged,
            Spot::Deferred(..) => Stage::Delayed,
            Spot::Waiting(_) => Stage::Ready,
        }
    }

    /// Who has the message here, if anyone does.
    pub fn consumer(self) -> Option<ConsumerId> {
        if let Spot::Unacked(consumer, _) = self.0 { Some(consumer) } else { None }
    }

    /// The number of the message here, if it is ready.
    pub(super) fn waiting(self) -> Option<Seq> {
        if let Spot::Waiting(place) = self.0 { Some(place.seq()) } else { None }
    }

    /// When the message here will be ready, if it is delayed.
    pub fn due(self) -> Option<Timestamp> {
        self.deferred().map(|(due, _)| due)
    }

    /// The due time and the number of the message here, if it is delayed.
    pub(super) fn deferred(self) -> Option<(Timestamp, Seq)> {
        if let Spot::Deferred(due, seq) = self.0 { Some((due, seq)) } else { None }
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
            Spot::Unacked(ConsumerId(consumer), tag) => write!(f, "u{consumer}-{tag}"),
            Spot::Deferred(due, seq) => write!(f, "d{}-{seq}", due.millis()),
            Spot::Waiting(QueuePosition(place)) => write!(f, "r{place}"),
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
                    Spot::Unacked(ConsumerId(id.parse().ok()?), tag.parse().ok()?)
                }
                ("d", Some((due, seq))) => {
                    Spot::Deferred(Timestamp::from_millis(due.parse().ok()?)?, seq.parse().ok()?)
                }
                ("r", None) => Spot::Waiting(QueuePosition(numbers.parse().ok()?)),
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
