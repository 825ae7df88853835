//! The events that a transport reports, and the ids of the sessions, links and deliveries in them.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{LoginRequest, Refusal};

use crate::codec::{Attach, DeliveryState, Error, Open, TxnId};

/// Identifies a session. Unlike a channel number, it is never reused on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionId {
    pub(super) serial: u64,
    pub(super) channel: u16,
}

/// Identifies a link. Unlike a handle, it is never reused on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub(super) serial: u64,
    pub(super) handle: u32,
    pub(super) channel: u16,
}

impl LinkId {
    /// Returns whether two links are on the same session. Both links must still exist.
    pub(crate) fn shares_session_with(self, other: Self) -> bool {
        self.channel == other.channel
    }
}

impl HeapSize for LinkId {}

impl Hash for LinkId {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.serial.hash(state);
    }
}

/// Something that the peer has done.
#[derive(Debug)]
#[repr(u64)]
pub enum Event {
    /// The peer wants to authenticate. The server answers with [`admit`](super::Transport::admit),
    /// [`challenge`](super::Transport::challenge) or [`close`](super::Transport::close). No input
    /// is read until then.
    Login(Box<LoginRequest>),
    /// The peer's open frame has arrived. The server answers with [`open`](super::Transport::open)
    /// or [`close`](super::Transport::close) before it polls again.
    Opened(Box<Open>),
    /// The peer attaches a new link. Answer with
    /// [`answer_attach`](super::Transport::answer_attach).
    Attaching(LinkId, Box<Attach>),
    /// The peer has answered our attach. If its own terminus is null, it refuses the link, and a
    /// detach follows.
    Attached(LinkId, Box<Attach>),
    /// A link's credit or drain flag may have changed.
    Flow(LinkId),
    /// The peer's incoming window for a session was closed, and has reopened.
    Writable(SessionId),
    /// A whole message has arrived.
    Message(IncomingDelivery),
    /// A whole message has arrived, but the spool could not keep its payload.
    Discarded(IncomingDelivery, Box<Refusal>),
    /// The peer has reported the state of deliveries that we sent unsettled. If the state is
    /// transactional, their link may already be detached.
    Disposition {
        /// The deliveries.
        sent: SentDeliveries,
        /// The state of the deliveries.
        state: Option<DeliveryState>,
        /// Whether the peer has settled the deliveries. If not, it waits for
        /// [`settle_sent`](super::Transport::settle_sent).
        settled: bool,
    },
    /// A transfer or a disposition of this transaction was dropped, because its link or session had
    /// been closed. The transaction must not commit.
    WorkDropped(Box<TxnId>),
    /// The peer has caused a link error, and its further transfers on the link are dropped. Answer
    /// with [`detach`](super::Transport::detach) and this error.
    LinkError(LinkId, Error),
    /// The peer has detached a link first. Answer with [`detach`](super::Transport::detach).
    Detached {
        /// The link.
        link: LinkId,
        /// Whether the peer closes the link, rather than suspending it.
        closed: bool,
        /// The peer's error, if it gave one.
        error: Option<Error>,
    },
    /// The peer has ended a session, or has caused a session error. Answer with
    /// [`end`](super::Transport::end).
    Ended {
        /// The session.
        session: SessionId,
        /// The links that end with the session.
        links: Vec<LinkId>,
        /// The error that ends the session, if there is one.
        error: Option<Error>,
    },
    /// The peer has closed the connection, perhaps with an error. Answer with
    /// [`close`](super::Transport::close).
    Closed(Option<Error>),
}

/// A complete incoming delivery.
#[derive(Debug)]
pub struct IncomingDelivery {
    /// Identifies the delivery to [`settle`](super::Transport::settle).
    pub delivery: ReceivedDeliveries,
    /// The transaction that the delivery belongs to.
    pub transaction: Option<Box<TxnId>>,
    /// The transfer's `message-format`, which is zero for the standard's own format.
    pub format: u32,
    /// The encoded message. It is a slice of the input if it arrived in one frame.
    pub payload: Bytes,
}

/// One or more consecutive incoming deliveries on a link, which get the same outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceivedDeliveries {
    /// The link on which the deliveries arrived.
    pub link: LinkId,
    /// Whether the deliveries were pre-settled, so that the peer wants no outcome.
    pub settled: bool,
    pub(super) id: u32,
    /// How many deliveries follow the first, whose delivery id is `id`.
    pub(super) more: u32,
    /// Whether `rcv-settle-mode` is `second`, so that the peer settles before we do.
    pub(super) settle_second: bool,
}

impl HeapSize for ReceivedDeliveries {}

impl ReceivedDeliveries {
    /// Returns the number of deliveries.
    #[inline]
    pub(crate) fn count(&self) -> u32 {
        self.more + 1
    }

    /// Appends `next` if one disposition can cover both, and returns whether it did. The ids of a
    /// run never wrap around.
    #[inline]
    pub(crate) fn try_merge(&mut self, next: &Self) -> bool {
        let follows = (self.id + self.more).checked_add(1) == Some(next.id)
            && (self.link.serial, self.settled, self.settle_second)
                == (next.link.serial, next.settled, next.settle_second);
        self.more += if follows { next.count() } else { 0 };
        follows
    }

    /// Splits off the first `count` deliveries. At least one must remain.
    pub(crate) fn split_to(&mut self, count: u32) -> Self {
        let first = Self { more: count - 1, ..*self };
        (self.id, self.more) = (self.id + count, self.more - count);
        first
    }
}

/// Consecutive outgoing deliveries on one link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SentDeliveries {
    /// The link.
    pub link: LinkId,
    /// The [tags](super::Sending::tag) that they were sent with.
    pub tags: Range<u64>,
    /// The first delivery id, widened to 64 bits so that it does not wrap around.
    pub(super) first_id: u64,
}

impl SentDeliveries {
    /// Returns the deliveries with these tags, which must lie within `self.tags`.
    pub(crate) fn part(&self, tags: Range<u64>) -> Self {
        Self { link: self.link, first_id: self.first_id + (tags.start - self.tags.start), tags }
    }

    #[inline]
    pub(super) fn ids(&self) -> Range<u64> {
        self.first_id..self.first_id + (self.tags.end - self.tags.start)
    }

    /// Returns the deliveries whose ids are among `ids`, which must overlap this run.
    #[inline]
    pub(super) fn within(&self, ids: Range<u64>) -> Self {
        let (start, end) = (ids.start.max(self.first_id), ids.end.min(self.ids().end));
        let tag = |id| self.tags.start + (id - self.first_id);
        Self { link: self.link, tags: tag(start)..tag(end), first_id: start }
    }
}
