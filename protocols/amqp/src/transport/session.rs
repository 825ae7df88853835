//! One session (section 2.5): its links, its incoming window, and the frames on its channel.

use ferrymq_jms::heap::{self, CountedMap, HeapSize};
use ferrymq_jms::{Output, Spool};
use slab::Slab;

use super::event::{Event, LinkId, SessionId};
use super::incoming::{DeliveryStart, dropped_work};
use super::link::Link;
use super::outgoing::{Outgoing, Payload, SendOptions};
use super::shared::Shared;
use crate::codec::{Attach, Begin, Detach, End, Error, Flow, Role, Transfer, TxnId, condition};

/// How many transfer frames the peer may send ahead. Link credit provides the back-pressure, so
/// this window is wide, and it is renewed when half of it is used.
const INCOMING_WINDOW: u32 = 1 << 20;
/// The outgoing window is in effect unlimited. Java peers read it as a signed number.
const OUTGOING_WINDOW: u32 = i32::MAX.cast_unsigned();
/// The highest handle that the peer may use. `Config::links` limits the number of links.
const HANDLE_MAX: u32 = i32::MAX.unsigned_abs();

/// This end of a session.
#[derive(Debug)]
pub(super) struct Session {
    id: SessionId,
    pub(super) outgoing: Outgoing,
    next_incoming_id: u32,
    /// What is left of the incoming window that this end last announced.
    incoming_window: u32,
    peer_handle_max: u32,
    /// The links, indexed by local handle.
    links: Slab<Link>,
    /// The local handle for each of the peer's handles.
    handles: CountedMap<u32, u32>,
    /// The handles of links whose attach the peer has not answered, by name and local role.
    unanswered: CountedMap<(String, Role), u32>,
    peer_begun: bool,
    peer_ended: bool,
    ended: bool,
    /// The session's part of the session table's total heap size.
    pub(super) counted_size: usize,
    /// Whether the session may have changed since `counted_size` was computed.
    pub(super) needs_recount: bool,
}

impl HeapSize for Session {
    fn heap_size(&self) -> usize {
        let links = heap::allocation(self.links.capacity() * size_of::<Link>());
        links + self.handles.heap_size() + self.unanswered.heap_size() + self.outgoing.heap_size()
    }
}

impl Session {
    pub(super) fn new(id: SessionId) -> Self {
        Self {
            id,
            outgoing: Outgoing::new(),
            next_incoming_id: 0,
            incoming_window: INCOMING_WINDOW,
            peer_handle_max: u32::MAX,
            links: Slab::new(),
            handles: CountedMap::default(),
            unanswered: CountedMap::default(),
            peer_begun: false,
            peer_ended: false,
            ended: false,
            counted_size: 0,
            needs_recount: false,
        }
    }

    pub(super) fn id(&self) -> SessionId {
        self.id
    }

    pub(super) fn has_peer_begun(&self) -> bool {
        self.peer_begun
    }

    pub(super) fn has_peer_ended(&self) -> bool {
        self.peer_ended
    }

    /// Returns whether this end has sent its end frame.
    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.ended
    }

    #[inline]
    pub(super) fn link(&self, id: LinkId) -> Option<&Link> {
        self.links.get(id.handle as usize).filter(|link| link.id() == id)
    }

    #[inline]
    fn link_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id.handle as usize).filter(|link| link.id() == id)
    }

    pub(super) fn is_receiving_in(&self, transaction: TxnId) -> bool {
        self.links.iter().any(|(_, link)| link.is_receiving_in(transaction))
    }

    /// Writes a begin frame, which answers the peer's if `remote_channel` is given.
    pub(super) fn begin(
        &self,
        shared: &mut Shared,
        remote_channel: Option<u16>,
        output: &mut Output,
    ) {
        let begin = Begin {
            remote_channel,
            next_outgoing_id: self.outgoing.next_transfer_id(),
            incoming_window: INCOMING_WINDOW,
            outgoing_window: OUTGOING_WINDOW,
            handle_max: HANDLE_MAX,
        };
        shared.writer.frame(self.id.channel, &begin, output);
    }

    pub(super) fn on_begin(&mut self, begin: &Begin) {
        self.peer_begun = true;
        self.next_incoming_id = begin.next_outgoing_id;
        self.outgoing.set_window(begin.incoming_window, self.outgoing.next_transfer_id());
        self.peer_handle_max = begin.handle_max;
    }

    /// Drops all links and writes an end frame.
    pub(super) fn end(&mut self, shared: &mut Shared, error: Option<Error>, output: &mut Output) {
        self.ended = true;
        self.outgoing.stop();
        let links = std::mem::take(&mut self.links);
        shared.link_count -= links.len();
        links.iter().for_each(|(_, link)| shared.remove_partial(link.partial_size()));
        let error = shared.writer.fit_error(error);
        shared.writer.frame(self.id.channel, &End { error }, output);
    }

    pub(super) fn on_end(&mut self, shared: &mut Shared, end: End) {
        self.peer_ended = true;
        shared.events.push_back(self.ended_event(end.error));
    }

    /// Returns whether an attach with this name and role is waiting for the peer's answer.
    pub(super) fn is_attaching(&self, attach: &Attach) -> bool {
        self.unanswered.contains_key(&(attach.name.clone(), attach.role))
    }

    /// Creates a link and writes its attach frame.
    pub(super) fn attach(
        &mut self,
        shared: &mut Shared,
        attach: Attach,
        output: &mut Output,
    ) -> Result<LinkId, Error> {
        let id = self.add_link(shared, attach.role)?;
        self.unanswered.insert((attach.name.clone(), attach.role), id.handle);
        self.write_attach(shared, id, attach, output);
        Ok(id)
    }

    /// Writes this end's attach frame for a link, unless it has been written before.
    pub(super) fn write_attach(
        &mut self,
        shared: &mut Shared,
        id: LinkId,
        mut attach: Attach,
        output: &mut Output,
    ) {
        let Some(link) = self.link_mut(id) else { return };
        if link.attach(&mut attach, shared.config.message_size as u64) {
            shared.writer.frame(id.channel, &attach, output);
            if link.has_deferred_flow() {
                self.write_link_flow(shared, id, false, output);
            }
        }
    }

    pub(super) fn on_attach(
        &mut self,
        shared: &mut Shared,
        attach: Box<Attach>,
    ) -> Result<(), Error> {
        let (handle, role) = (attach.handle, attach.role.opposite());
        if handle > HANDLE_MAX {
            let description = format!("handle {handle} is above the limit of {HANDLE_MAX}");
            return Err(Error::new(condition::FRAMING_ERROR, description));
        } else if self.handles.contains_key(&handle) {
            let description = format!("a link is already attached with handle {handle}");
            return Err(Error::new(condition::HANDLE_IN_USE, description));
        }
        let requested = self.unanswered.remove(&(attach.name.clone(), role));
        let local = match requested {
            Some(local) => local,
            None => self.add_link(shared, role)?.handle,
        };
        self.handles.insert(handle, local);
        let link = &mut self.links[local as usize];
        link.on_attach(&attach);
        shared.events.push_back(match requested {
            Some(_) => Event::Attached(link.id(), attach),
            None => Event::Attaching(link.id(), attach),
        });
        Ok(())
    }

    pub(super) fn detach(
        &mut self,
        shared: &mut Shared,
        id: LinkId,
        closed: bool,
        error: Option<Error>,
        output: &mut Output,
    ) {
        let Some(link) = self.link_mut(id).filter(|link| link.is_attached()) else { return };
        link.detach();
        let error = shared.writer.fit_error(error);
        shared.writer.frame(id.channel, &Detach { handle: id.handle, closed, error }, output);
        self.stop_link(shared, id);
    }

    pub(super) fn on_detach(&mut self, shared: &mut Shared, detach: Detach, output: &mut Output) {
        let Detach { handle, closed, error } = detach;
        let Some(local) = self.local_handle(shared, handle, output) else { return };
        self.handles.remove(&handle);
        let id = self.links[local].id();
        if self.links[local].on_detach() {
            shared.events.push_back(Event::Detached { link: id, closed, error });
        }
        self.stop_link(shared, id);
    }

    pub(super) fn grant(
        &mut self,
        shared: &mut Shared,
        id: LinkId,
        credit: u32,
        drain: bool,
        output: &mut Output,
    ) {
        if self.link_mut(id).is_some_and(|link| link.grant(credit, drain)) {
            self.write_link_flow(shared, id, drain, output);
        }
    }

    pub(super) fn finish_drain(&mut self, shared: &mut Shared, id: LinkId, output: &mut Output) {
        if self.link_mut(id).is_some_and(Link::finish_drain) {
            self.write_link_flow(shared, id, true, output);
        }
    }

    /// Updates the session's windows (section 2.5.6) and, if the frame names a link, its credit.
    pub(super) fn on_flow(&mut self, shared: &mut Shared, flow: &Flow, output: &mut Output) {
        let was_open = self.outgoing.is_window_open();
        self.outgoing.set_window(flow.incoming_window, flow.next_incoming_id.unwrap_or(0));
        self.next_incoming_id = flow.next_outgoing_id;
        let reopened = !was_open && self.outgoing.is_window_open();
        self.outgoing.resume(shared.writer.max_frame_size, output);

        if let Some(handle) = flow.handle {
            let Some(local) = self.local_handle(shared, handle, output) else { return };
            let link = &mut self.links[local];
            if flow.properties.get("txn-id").is_some_and(|id| !id.is_null()) {
                // Section 4.4.3: this credit must not be used outside the transaction.
                let description = "transactional acquisition is not supported: \
                             name the transaction in each disposition";
                let error = Error::new(condition::NOT_IMPLEMENTED, description);
                shared.events.push_back(Event::LinkError(link.id(), error));
            } else if link.on_flow(flow) {
                let (id, drain) = (link.id(), link.is_draining());
                shared.events.push_back(Event::Flow(id));
                if flow.echo {
                    self.write_link_flow(shared, id, drain, output);
                }
            }
        } else if flow.echo {
            self.write_flow(shared, Flow::default(), output);
        }
        shared.events.extend(reopened.then_some(Event::Writable(self.id)));
    }

    #[inline]
    pub(super) fn can_send(&self, id: LinkId) -> bool {
        self.link(id).is_some_and(Link::can_send) && self.outgoing.is_window_open()
    }

    /// Starts a delivery, and returns whether all of it was written. The caller has checked
    /// [`Self::can_send`].
    #[inline]
    pub(super) fn send(
        &mut self,
        link: LinkId,
        options: SendOptions,
        payload: Payload<'_>,
        max_frame_size: usize,
        output: &mut Output,
    ) -> bool {
        self.links[link.handle as usize].use_credit();
        self.outgoing.send(link, options, payload, max_frame_size, output)
    }

    /// Counts a transfer against the incoming window, and passes it to [`Link::on_transfer`].
    #[inline(always)]
    pub(super) fn on_transfer(
        &mut self,
        shared: &mut Shared,
        transfer: &Transfer<'_>,
        payload: &[u8],
        output: &mut Output,
        spool: &mut dyn Spool,
    ) -> Result<Option<DeliveryStart>, Error> {
        self.next_incoming_id = self.next_incoming_id.wrapping_add(1);
        self.incoming_window -= 1;
        if self.incoming_window <= INCOMING_WINDOW / 2 {
            self.write_flow(shared, Flow::default(), output);
        }
        let Some(local) = self.local_handle(shared, transfer.handle, output) else {
            shared.events.extend(dropped_work(transfer));
            return Ok(None);
        };
        self.links[local].on_transfer(shared, transfer, payload, spool)
    }

    fn write_link_flow(
        &mut self,
        shared: &mut Shared,
        id: LinkId,
        drain: bool,
        output: &mut Output,
    ) {
        if let Some(flow) = self.link_mut(id).and_then(|link| link.prepare_flow(drain)) {
            self.write_flow(shared, flow, output);
        }
    }

    /// Adds the session's fields to `flow` and writes it, which renews the incoming window.
    fn write_flow(&mut self, shared: &mut Shared, flow: Flow, output: &mut Output) {
        self.incoming_window = INCOMING_WINDOW;
        let flow = Flow {
            next_incoming_id: self.peer_begun.then_some(self.next_incoming_id),
            incoming_window: INCOMING_WINDOW,
            next_outgoing_id: self.outgoing.next_transfer_id(),
            outgoing_window: OUTGOING_WINDOW,
            ..flow
        };
        shared.writer.frame(self.id.channel, &flow, output);
    }

    /// Maps the peer's handle to the local one. An unknown handle ends the session (section
    /// 2.8.17).
    #[inline(always)]
    fn local_handle(
        &mut self,
        shared: &mut Shared,
        remote: u32,
        output: &mut Output,
    ) -> Option<usize> {
        let local = self.handles.get(&remote).map(|local| *local as usize);
        if local.is_none() {
            self.end_for_unattached_handle(shared, remote, output);
        }
        local
    }

    #[cold]
    fn end_for_unattached_handle(&mut self, shared: &mut Shared, remote: u32, output: &mut Output) {
        let description = format!("no link is attached with handle {remote}");
        let error = Some(Error::new(condition::UNATTACHED_HANDLE, description));
        shared.events.push_back(self.ended_event(error.clone()));
        self.end(shared, error, output);
    }

    fn ended_event(&self, error: Option<Error>) -> Event {
        let links = self.links.iter().map(|(_, link)| link.id()).collect();
        Event::Ended { session: self.id, links, error }
    }

    /// Stops the transfers of a link that one end has detached, and removes it once both have.
    fn stop_link(&mut self, shared: &mut Shared, id: LinkId) {
        self.outgoing.forget_link(id);
        let link = &mut self.links[id.handle as usize];
        link.stop_transfers(shared);
        if link.is_fully_detached() {
            self.links.remove(id.handle as usize);
            shared.link_count -= 1;
            if self.links.is_empty() {
                self.links = Slab::new();
            }
        }
    }

    fn add_link(&mut self, shared: &mut Shared, role: Role) -> Result<LinkId, Error> {
        let handle = self.links.vacant_key() as u32;
        let exceeded =
            |description| Err(Error::new(condition::RESOURCE_LIMIT_EXCEEDED, description));
        let limit = shared.config.links;
        if shared.link_count >= limit {
            return exceeded(format!("a connection may have at most {limit} links (links)"));
        } else if handle > self.peer_handle_max {
            return exceeded(format!("a handle-max of {} is used up", self.peer_handle_max));
        }
        let id = LinkId { serial: shared.next_serial(), handle, channel: self.id.channel };
        self.links.insert(Link::new(id, role));
        shared.link_count += 1;
        Ok(id)
    }
}
