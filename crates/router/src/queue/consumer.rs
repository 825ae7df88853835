//! One consumer, as its queue sees it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrymq_jms::{
    Access, ConsumerId, Flow, MessageId, Outcome, Selector, SelectorInput, Subscribe, Tag,
    TransactionId,
};
use foldhash::{HashMap, HashSet};

use super::abroad::Proxy;
use super::backlog::QueuePosition;
use super::entry::{Entry, GroupId};
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use ferrymq_store::{Seq, SeqMap};

/// What is set aside for a consumer before its connection collects it: enough for one large write,
/// and little enough that a stalled consumer keeps no more from the others.
const OUTBOX_BYTES: usize = 512 << 10;

pub(crate) struct Consumer {
    pub(super) id: ConsumerId,
    pub(super) mailbox: Arc<Mailbox>,
    /// Whether its connection knows that there is news.
    pub(super) signalled: bool,
    /// Whether it is in line for a message.
    pub(super) hungry: bool,
    /// It has left, and remains only for deliveries that are being written or committed.
    pub(super) parted: bool,
    pub(super) attention: Attention,

    pub(super) access: Access,
    pub(super) settle_on_write: bool,
    pub(super) selector: Option<Selector>,
    /// Set if it stands for consumers on another node.
    pub(super) proxy: Option<Box<Proxy>>,
    /// Messages that it called undeliverable.
    pub(super) undeliverable_here: HashSet<Seq>,
    pub(super) flow: Flow,
    pub(super) credit: usize,

    /// Waiting messages of its groups that other consumers came upon.
    pub(super) owed: BTreeMap<QueuePosition, GroupId>,
    /// Dispatched, and not yet collected by its connection.
    pub(super) outbox: VecDeque<(Seq, Entry)>,
    pub(super) outbox_bytes: usize,
    /// Delivered and unsettled, by tag.
    pub(super) held: SeqMap<Unacked>,
    pub(super) held_bytes: usize,
    pub(super) next_tag: Tag,
    /// Deliveries below this tag pin no read buffer.
    pub(super) unpinned_to: Tag,
    pub(super) enlisted: HashMap<TransactionId, Vec<Enlisted>>,
    /// Built only as far as [`Self::find`] has needed it.
    tags_by_id: HashMap<MessageId, Tag>,
    indexed_to: Tag,
}

/// Whether a consumer's connection collects what is set aside for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    Present,
    /// Not since the last sweep.
    Doubtful,
    /// Its outbox was taken back to free memory, and it gets nothing until it next collects.
    Away,
}

/// A delivery that awaits its outcome.
pub(super) struct Unacked {
    pub(super) seq: Seq,
    pub(super) id: MessageId,
    pub(super) entry: Entry,
}

/// A delivery whose outcome awaits a commit.
pub(super) struct Enlisted {
    pub(super) tag: Tag,
    pub(super) held: Unacked,
    pub(super) outcome: Outcome,
    pub(super) forgotten: bool,
}

impl Consumer {
    pub(crate) fn new(id: ConsumerId, mailbox: Arc<Mailbox>, request: Subscribe) -> Self {
        Self {
            id,
            mailbox,
            signalled: false,
            hungry: false,
            parted: false,
            attention: Attention::Present,
            access: request.access,
            settle_on_write: request.settle_on_write,
            selector: request.selector,
            proxy: None,
            undeliverable_here: HashSet::default(),
            flow: request.flow,
            credit: if request.flow == Flow::Credit { 0 } else { usize::MAX },
            owed: BTreeMap::new(),
            outbox: VecDeque::new(),
            outbox_bytes: 0,
            held: SeqMap::default(),
            held_bytes: 0,
            next_tag: 0,
            unpinned_to: 0,
            enlisted: HashMap::default(),
            tags_by_id: HashMap::default(),
            indexed_to: 0,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        let unsettled = self.held.len() + self.outbox.len();
        let within_window = match self.flow {
            Flow::Window { messages, bytes } => {
                unsettled == 0
                    || (unsettled < messages && self.held_bytes + self.outbox_bytes < bytes)
            }
            Flow::Credit => true,
        };
        within_window
            && self.outbox.len() < self.credit
            && self.outbox_bytes < OUTBOX_BYTES
            && !self.parted
            && self.attention != Attention::Away
    }

    pub(super) fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.mailbox, &other.mailbox)
    }

    /// Whether it may pass over a message.
    pub(super) fn is_picky(&self) -> bool {
        self.selector.is_some()
            || !self.undeliverable_here.is_empty()
            || self.proxy.as_ref().is_some_and(|proxy| proxy.is_picky())
    }

    /// Of a message that is not in memory, tells only whether it is worth reading back.
    pub(super) fn wants(&self, seq: Seq, entry: &Entry) -> bool {
        let selects = |(selector, message): (&Selector, _)| {
            selector.matches(&SelectorInput::new(message, entry.attempts.redeliveries.into()))
        };
        self.selector.as_ref().zip(entry.message.as_ref()).is_none_or(selects)
            && !self.undeliverable_here.contains(&seq)
            && !self.proxy.as_ref().is_some_and(|proxy| proxy.spares(entry))
    }

    pub(super) fn assign(&mut self, seq: Seq, entry: Entry, effects: &mut Effects) {
        self.outbox_bytes += entry.size();
        self.outbox.push_back((seq, entry));
        self.signal(effects);
    }

    pub(super) fn signal(&mut self, effects: &mut Effects) {
        if !std::mem::replace(&mut self.signalled, true) {
            effects.wakers.extend(self.mailbox.post(self.id));
        }
    }

    pub(super) fn signal_cancellation(&self, effects: &mut Effects) {
        effects.wakers.extend(self.mailbox.post_cancellation(self.id));
    }

    /// The tag of its unsettled delivery of a message, for protocols that acknowledge by id.
    pub(super) fn find(&mut self, id: MessageId) -> Option<Tag> {
        let (oldest, first) = self.held.iter_from(0).next()?;
        if first.id == id {
            return Some(oldest);
        }
        if self.tags_by_id.len() > 2 * self.held.len() {
            self.forget_index();
        }
        let unindexed = self.held.iter_from(self.indexed_to);
        self.tags_by_id.extend(unindexed.map(|(tag, held)| (held.id, tag)));
        self.indexed_to = self.next_tag;
        self.tags_by_id.get(&id).copied().filter(|tag| self.held.get(*tag).is_some())
    }

    pub(super) fn forget_index(&mut self) {
        self.tags_by_id.clear();
        self.indexed_to = 0;
    }
}
