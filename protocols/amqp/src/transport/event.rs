use std::hash::{Hash, Hasher};
use std::ops::Range;

use bytes::Bytes;
use ferrymq_jms::{LoginRequest, Refusal};

use crate::codec::{Attach, DeliveryState, Error, Open, TxnId};

/// Names a session on its connection. Never reused there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionId {
    pub(super) serial: u64,
    pub(super) channel: u16,
}

/// Names a link on its connection. Never reused there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub(super) serial: u64,
    pub(super) handle: u32,
    pub(super) channel: u16,
}

impl LinkId {
    /// Whether two links that both still exist are on one session.
    pub fn shares_session_with(self, other: Self) -> bool {
        self.channel == other.channel
    }
}

impl Hash for LinkId {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.serial.hash(state);
    }
}

/// What the peer did.
#[derive(Debug)]
#[repr(u64)]
pub enum Event {
    /// It says who it is. The accepting side answers with [`admit`](super::Transport::admit),
    /// [`challenge`](super::Transport::challenge) or [`close`](super::Transport::close), and reads
    /// nothing until then.
    Login(Box<LoginRequest>),
    /// It opened the connection. The accepting side answers with [`open`](super::Transport::open)
    /// or [`close`](super::Transport::close) before it polls again.
    Opened(Box<Open>),
    /// It asks for a link. Answer with [`answer_attach`](super::Transport::answer_attach).
    Attaching(LinkId, Box<Attach>),
    /// It answered our attach. If its own terminus is null it refuses, and a detach follows.
    Attached(LinkId, Box<Attach>),
    /// A link's credit or drain flag may have changed.
    Flow(LinkId),
    /// A session's window was shut, and has opened.
    Writable(SessionId),
    /// It sent a whole message.
    Message(Incoming),
    /// It sent a whole message, whose payload the spool could not keep.
    Discarded(Incoming, Box<Refusal>),
    /// It gave the state of deliveries that we sent unsettled. Their link may have been detached
    /// since, but only if the state is transactional.
    Disposition {
        /// Which.
        sent: Sent,
        /// What became of them.
        state: Option<DeliveryState>,
        /// Whether it has forgotten them. If not, it awaits
        /// [`settle_sent`](super::Transport::settle_sent).
        settled: bool,
    },
    /// A transfer or a disposition of this transaction was dropped, because its link or session had
    /// been closed. The transaction must not commit.
    WorkDropped(Box<TxnId>),
    /// It broke a link's rules, and its further transfers there are dropped. Answer with
    /// [`detach`](super::Transport::detach) and this error.
    Violated(LinkId, Error),
    /// It detached a link that we had not. Answer with [`detach`](super::Transport::detach).
    Detached {
        /// Which.
        link: LinkId,
        /// Whether it means the link to be gone for good.
        closed: bool,
        /// Its reason.
        error: Option<Error>,
    },
    /// It ended a session, or broke its rules. Answer with [`end`](super::Transport::end).
    Ended {
        /// Which.
        session: SessionId,
        /// The links that end with it.
        links: Vec<LinkId>,
        /// The reason.
        error: Option<Error>,
    },
    /// It closed the connection, with this reason. Answer with [`close`](super::Transport::close).
    Closed(Option<Error>),
}

/// A message that has arrived.
#[derive(Debug)]
pub struct Incoming {
    /// What [`settle`](super::Transport::settle) needs.
    pub delivery: Received,
    /// The transaction that it is part of.
    pub transaction: Option<Box<TxnId>>,
    /// Zero for the standard's own format.
    pub format: u32,
    /// Its sections: a slice of the input, if they came in one frame.
    pub payload: Bytes,
}

/// A delivery from the peer, or a run of them that share their fate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// The link that it came over.
    pub link: LinkId,
    /// Whether the peer has settled it, and so wants no outcome.
    pub settled: bool,
    pub(super) id: u32,
    /// How many more follow it.
    pub(super) more: u32,
    /// Whether the peer is to settle before we do.
    pub(super) settle_second: bool,
}

impl Received {
    /// How many deliveries it is.
    #[inline]
    pub fn count(&self) -> u32 {
        self.more + 1
    }

    /// Takes in the next delivery, if one disposition can answer both. No run wraps.
    #[inline]
    pub fn absorb(&mut self, next: &Self) -> bool {
        let follows = (self.id + self.more).checked_add(1) == Some(next.id)
            && (self.link.serial, self.settled, self.settle_second)
                == (next.link.serial, next.settled, next.settle_second);
        self.more += if follows { next.count() } else { 0 };
        follows
    }

    /// Gives up its first `count` deliveries, which must be fewer than all.
    pub fn split_to(&mut self, count: u32) -> Self {
        let first = Self { more: count - 1, ..*self };
        (self.id, self.more) = (self.id + count, self.more - count);
        first
    }
}

/// Consecutive deliveries of ours on one link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sent {
    /// The link.
    pub link: LinkId,
    /// The [tags](super::Sending::tag) that they were sent with.
    pub tags: Range<u64>,
    /// The delivery id of the first, in a form that does not wrap.
    pub(super) first_id: u64,
}

impl Sent {
    /// Those with these tags, which must be among its own.
    pub(crate) fn part(&self, tags: Range<u64>) -> Self {
        Self { link: self.link, first_id: self.first_id + (tags.start - self.tags.start), tags }
    }

    #[inline]
    pub(super) fn ids(&self) -> Range<u64> {
        self.first_id..self.first_id + (self.tags.end - self.tags.start)
    }

    /// Those whose ids are among `ids`, which must overlap its own.
    #[inline]
    pub(super) fn within(&self, ids: Range<u64>) -> Self {
        let (start, end) = (ids.start.max(self.first_id), ids.end.min(self.ids().end));
        let tag = |id| self.tags.start + (id - self.first_id);
        Self { link: self.link, tags: tag(start)..tag(end), first_id: start }
    }
}
