//! The sessions of a connection, and the routing of each frame to its session by channel.

use ferrymq_jms::heap::{self, Buffer, CountedMap, HeapSize};
use ferrymq_jms::{Output, Spool};
use slab::Slab;

use super::event::{LinkId, SessionId};
use super::incoming::{DeliveryStart, dropped_work};
use super::link::Link;
use super::outgoing::dropped_outcome;
use super::session::Session;
use super::shared::Shared;
use crate::codec::{Begin, Disposition, End, Error, Transfer, TxnId, condition};

/// A session stays in this table until both ends have ended it.
#[derive(Debug, Default)]
pub(super) struct SessionTable {
    /// The sessions, indexed by local channel.
    sessions: Slab<Session>,
    /// The local channel for each of the peer's channels.
    channels: CountedMap<u16, u16>,
    /// The total heap size of the sessions at the last [recount](Self::recount).
    counted_size: usize,
    /// The local channels of the sessions that may have changed since then.
    changed: Vec<u16>,
}

impl HeapSize for SessionTable {
    #[inline]
    fn heap_size(&self) -> usize {
        let slab = heap::allocation(self.sessions.capacity() * size_of::<Session>());
        slab + self.channels.heap_size() + self.changed.buffer_size() + self.counted_size
    }
}

impl SessionTable {
    /// Brings the heap size up to date. It visits only the sessions that may have changed.
    #[inline]
    pub(super) fn recount(&mut self) {
        for channel in self.changed.drain(..) {
            if let Some(session) = self.sessions.get_mut(channel.into()) {
                self.counted_size -= session.counted_size;
                (session.counted_size, session.needs_recount) = (session.heap_size(), false);
                self.counted_size += session.counted_size;
            }
        }
        self.changed.trim();
    }

    /// Returns the session on a local channel, and includes it in the next recount. Every change
    /// to a session goes through this method.
    #[inline(always)]
    fn on_channel(&mut self, channel: u16) -> Option<&mut Session> {
        let session = self.sessions.get_mut(channel.into())?;
        if !session.needs_recount {
            session.needs_recount = true;
            self.changed.push(channel);
        }
        Some(session)
    }

    fn remove(&mut self, channel: u16) {
        self.counted_size -= self.sessions.remove(channel.into()).counted_size;
        if self.sessions.is_empty() {
            self.sessions = Slab::new();
        }
    }

    /// Returns a session that this end has not ended.
    pub(super) fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        let session = self.on_channel(id.channel)?;
        (session.id() == id && !session.has_ended()).then_some(session)
    }

    /// Returns the session on a link's channel, even if the link no longer exists.
    #[inline]
    pub(super) fn of_link(&self, link: LinkId) -> Option<&Session> {
        self.sessions.get(link.channel.into())
    }

    #[inline]
    pub(super) fn of_link_mut(&mut self, link: LinkId) -> Option<&mut Session> {
        self.on_channel(link.channel)
    }

    #[inline]
    pub(super) fn link(&self, id: LinkId) -> Option<&Link> {
        self.of_link(id)?.link(id)
    }

    /// Returns the session for a frame on the peer's `channel`, or `None` if this end has already
    /// ended it. The peer may have sent the frame before it saw our end frame.
    #[inline(always)]
    pub(super) fn for_frame(
        &mut self,
        shared: &Shared,
        channel: u16,
    ) -> Result<Option<&mut Session>, Error> {
        let local = *self.channels.get(&channel).ok_or_else(|| unknown_channel(shared, channel))?;
        Ok(self.on_channel(local).filter(|session| !session.has_ended()))
    }

    pub(super) fn is_receiving_in(&self, transaction: TxnId) -> bool {
        self.sessions.iter().any(|(_, session)| session.is_receiving_in(transaction))
    }

    /// Creates a session on the lowest free channel.
    pub(super) fn add(&mut self, shared: &mut Shared) -> Result<&mut Session, Error> {
        let limit = usize::from(shared.config.open.channel_max.min(shared.peer_channel_max)) + 1;
        let channel = self.sessions.vacant_key();
        if channel >= limit {
            let description = format!("a connection may have at most {limit} sessions (sessions)");
            return Err(Error::new(condition::RESOURCE_LIMIT_EXCEEDED, description));
        }
        let id = SessionId { serial: shared.next_serial(), channel: channel as u16 };
        if channel == 0 {
            // Many connections have only one session, and the slab would make room for four.
            self.sessions.reserve_exact(1);
        }
        self.sessions.insert(Session::new(id));
        Ok(self.on_channel(id.channel).expect("the session has just been inserted"))
    }

    pub(super) fn end(
        &mut self,
        shared: &mut Shared,
        id: SessionId,
        error: Option<Error>,
        output: &mut Output,
    ) {
        let Some(session) = self.get_mut(id) else { return };
        session.end(shared, error, output);
        if session.has_peer_ended() {
            self.remove(id.channel);
        }
    }

    pub(super) fn on_begin(
        &mut self,
        shared: &mut Shared,
        channel: u16,
        begin: &Begin,
        output: &mut Output,
    ) -> Result<(), Error> {
        if channel > shared.config.open.channel_max {
            return Err(unknown_channel(shared, channel));
        } else if self.channels.contains_key(&channel) {
            let description = format!("a session has already begun on channel {channel}");
            return Err(Error::illegal_state(description));
        }
        let session = match begin.remote_channel {
            None => self.add(shared)?,
            Some(local) => self
                .on_channel(local)
                .filter(|session| !session.has_peer_begun())
                .ok_or_else(|| {
                    Error::illegal_state(format!("no begin on channel {local} awaits an answer"))
                })?,
        };
        session.on_begin(begin);
        if begin.remote_channel.is_none() {
            session.begin(shared, Some(channel), output);
        }
        let local = session.id().channel;
        self.channels.insert(channel, local);
        Ok(())
    }

    pub(super) fn on_end(
        &mut self,
        shared: &mut Shared,
        channel: u16,
        end: End,
    ) -> Result<(), Error> {
        let local =
            self.channels.remove(&channel).ok_or_else(|| unknown_channel(shared, channel))?;
        let session = self.on_channel(local).expect("each of the peer's channels has a session");
        if session.has_ended() {
            self.remove(local);
        } else {
            session.on_end(shared, end);
        }
        Ok(())
    }

    /// Handles a transfer frame, and returns the start of its delivery if the frame holds all of
    /// it.
    #[inline(always)]
    pub(super) fn on_transfer(
        &mut self,
        shared: &mut Shared,
        channel: u16,
        transfer: &Transfer<'_>,
        payload: &[u8],
        output: &mut Output,
        spool: &mut dyn Spool,
    ) -> Result<Option<DeliveryStart>, Error> {
        let Some(session) = self.for_frame(shared, channel)? else {
            shared.events.extend(dropped_work(transfer));
            return Ok(None);
        };
        session.on_transfer(shared, transfer, payload, output, spool)
    }

    #[inline]
    pub(super) fn on_disposition(
        &mut self,
        shared: &mut Shared,
        channel: u16,
        frame: &Disposition,
    ) -> Result<(), Error> {
        let Some(session) = self.for_frame(shared, channel)? else {
            shared.events.extend(dropped_outcome(frame));
            return Ok(());
        };
        session.outgoing.on_disposition(frame, &mut shared.events)
    }
}

/// Returns the error for a frame on a channel that has no session.
#[cold]
fn unknown_channel(shared: &Shared, channel: u16) -> Error {
    let channel_max = shared.config.open.channel_max;
    if channel <= channel_max {
        return Error::illegal_state(format!("no session has begun on channel {channel}"));
    }
    let description = format!("channel {channel} is above the limit of {channel_max} (sessions)");
    Error::new(condition::FRAMING_ERROR, description)
}
