//! What a queue can say of itself, and how those who watch learn that it has something new to say.

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use ferrymq_jms::{Access, Timestamp};
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::survey::ScannedMessage;
use super::{Queue, State};
use ferrymq_store::{AdminFlags, QueueId, Seq};

/// What has become of messages since the broker started, or the queue was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tally {
    pub enqueued: u64,
    /// Each delivery counts, so one message may count several times.
    pub delivered: u64,
    pub acknowledged: u64,
    /// Deliveries that were marked as redelivered.
    pub redelivered: u64,
    pub dead_lettered: u64,
    pub expired: u64,
    /// Purged, deleted, moved or replayed by an operator.
    pub removed: u64,
}

/// One consumer of a queue or subscription.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ConsumerFigures {
    pub id: u64,
    pub connection: u64,
    /// `compete`, `exclusive`, `private` or `browse`.
    pub access: String,
    pub selector: Option<String>,
    /// Whether a message needs no acknowledgement.
    pub auto_acknowledge: bool,
    /// How many more messages it would take now.
    pub room: usize,
    pub unacknowledged: usize,
    pub delivered: u64,
}

/// A queue at one moment.
#[derive(Default)]
pub(crate) struct Reading {
    pub ready: usize,
    pub delayed: usize,
    pub unacknowledged: usize,
    pub bytes: usize,
    pub consumers: usize,
    pub tally: Tally,
    pub orders: AdminFlags,
    /// When the oldest message arrived, as far as that is known.
    pub oldest: Option<Timestamp>,
    /// The oldest message, if it must be read from disk to tell.
    pub(crate) undated: Option<ScannedMessage>,
}

#[derive(Default)]
pub(super) struct QueueStats {
    pub(super) tally: Tally,
    /// The last message that was found to be the oldest.
    oldest: Option<(Seq, Timestamp)>,
    /// Whether [`Changes`] has the queue.
    is_flagged: bool,
    /// Whether it was ever taken from there.
    is_listed: bool,
    /// Whether its closing was noted.
    is_written_off: bool,
}

/// The queues that changed since someone last looked. A busy queue joins once for each look, so
/// while nobody looks it costs nothing.
#[derive(Default)]
pub(crate) struct Changes(Mutex<News>);

#[derive(Default)]
pub(crate) struct News {
    pub changed: HashMap<QueueId, Arc<Queue>>,
    /// Queues that were listed, and have closed.
    pub closed: Vec<QueueId>,
    /// The final tallies of all that closed, listed or not.
    pub(crate) written_off: Tally,
}

impl QueueStats {
    /// For a queue that is in no list and no total.
    pub(super) fn unlisted() -> Self {
        Self { is_flagged: true, is_written_off: true, ..Self::default() }
    }
}

impl Changes {
    /// Called at the end of each change to a queue.
    #[inline]
    pub(crate) fn note(&self, queue: &Arc<Queue>, state: &mut State) {
        let (is_closed, books) = (state.is_closed(), &mut state.books);
        if !is_closed && !std::mem::replace(&mut books.is_flagged, true) {
            self.0.lock().changed.insert(queue.id, Arc::clone(queue));
        } else if is_closed && !std::mem::replace(&mut books.is_written_off, true) {
            let mut news = self.0.lock();
            news.changed.remove(&queue.id);
            news.closed.extend(books.is_listed.then_some(queue.id));
            news.written_off += books.tally;
        }
    }

    /// All the news, unless it is of more than `most` queues.
    pub(crate) fn take(&self, most: usize) -> Option<News> {
        let mut news = self.0.lock();
        (news.changed.len() + news.closed.len() <= most).then(|| std::mem::take(&mut *news))
    }

    pub(crate) fn find(&self, id: QueueId) -> Option<Arc<Queue>> {
        self.0.lock().changed.get(&id).cloned()
    }
}

impl State {
    /// A reading for the lists, after which its next change is news again. None once it is closed.
    pub(crate) fn report(&mut self) -> Option<Reading> {
        if self.is_closed() {
            return None;
        }
        (self.books.is_flagged, self.books.is_listed) = (false, true);
        let (ready, delayed) = (self.backlog.len(), self.deferred.len());
        let oldest = self.oldest();
        match &oldest {
            Some(ScannedMessage { seq, message: Some(it), .. }) => {
                self.date(*seq, it.metadata().arrived)
            }
            Some(_) => {}
            None => self.books.oldest = None,
        }
        Some(Reading {
            ready,
            delayed,
            unacknowledged: self.messages - ready - delayed - self.paging.exiling.len(),
            bytes: self.bytes,
            consumers: self.attached,
            tally: self.books.tally,
            orders: self.orders,
            oldest: self.books.oldest.map(|(_, arrived)| arrived),
            undated: oldest.filter(|it| self.books.oldest.is_none_or(|(seq, _)| seq != it.seq)),
        })
    }

    /// Remembers when the oldest message arrived, since a message on disk does not say.
    pub(crate) fn date(&mut self, seq: Seq, arrived: Timestamp) {
        self.books.oldest = Some((seq, arrived));
    }

    /// Its consumers, oldest first.
    pub(crate) fn consumer_figures(&self) -> Vec<ConsumerFigures> {
        let mut consumers: Vec<_> = self.consumers.values().filter(|it| !it.parted).collect();
        consumers.sort_unstable_by_key(|consumer| consumer.id);
        consumers
            .into_iter()
            .map(|it| {
                let unsettled = it.held.len() + it.outbox.len();
                ConsumerFigures {
                    id: it.id.0,
                    connection: it.mailbox.connection,
                    access: format!("{:?}", it.access).to_lowercase(),
                    selector: it.selector.as_ref().map(|selector| selector.text().into()),
                    auto_acknowledge: it.settle_on_write,
                    room: it.room().min(u32::MAX as usize),
                    unacknowledged: match it.access {
                        Access::Browse => 0,
                        _ => unsettled + it.enlisted.values().map(Vec::len).sum::<usize>(),
                    },
                    delivered: it.next_tag,
                }
            })
            .collect()
    }
}

impl Tally {
    fn combine(&mut self, other: Self, combine: fn(&mut u64, u64)) {
        combine(&mut self.enqueued, other.enqueued);
        combine(&mut self.delivered, other.delivered);
        combine(&mut self.acknowledged, other.acknowledged);
        combine(&mut self.redelivered, other.redelivered);
        combine(&mut self.dead_lettered, other.dead_lettered);
        combine(&mut self.expired, other.expired);
        combine(&mut self.removed, other.removed);
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.combine(other, u64::add_assign);
    }
}

impl SubAssign for Tally {
    fn sub_assign(&mut self, other: Self) {
        self.combine(other, u64::sub_assign);
    }
}
