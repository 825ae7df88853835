//! Checks that the broker's frames are in an order that the standard allows.

use std::collections::BTreeMap;

use bytes::{Buf, BytesMut};
use ferrymq_amqp::codec::frame::{self, Frame};
use ferrymq_amqp::codec::{DeliveryState, Disposition, Outcome, Performative, Role, TxnId};
use ferrymq_jms::Limits;

use crate::samples::read_amqp;
use crate::scenario::MessageTracker;

#[derive(Default)]
pub(super) struct FrameChecker {
    has_opened: bool,
    has_closed: bool,
    /// The open sessions, keyed by the broker's channel.
    sessions: BTreeMap<u16, Session>,
    /// The ids of the client's deliveries that the broker has accepted.
    pub(super) accepted: Vec<u32>,
    pub(super) declared: Vec<TxnId>,
    /// The address of the last dynamic node.
    pub(super) dynamic: Option<String>,
}

#[derive(Default)]
pub(super) struct Session {
    client_channel: u16,
    pub(super) next_transfer: u32,
    pub(super) next_delivery: u32,
    /// The attached links, keyed by the broker's handle.
    links: BTreeMap<u32, Link>,
}

struct Link {
    role: Role,
    /// The bytes received so far of an unfinished message.
    partial: Option<Vec<u8>>,
}

impl FrameChecker {
    pub(super) fn session(&self, client_channel: u16) -> Option<&Session> {
        self.sessions.values().find(|session| session.client_channel == client_channel)
    }

    pub(super) fn read_frames(
        &mut self,
        wire: &mut BytesMut,
        max_size: usize,
        tracker: &mut MessageTracker,
    ) {
        loop {
            if [frame::AMQP_HEADER, frame::SASL_HEADER]
                .iter()
                .any(|header| wire.starts_with(header))
            {
                assert!(!self.has_opened, "a protocol header follows the open");
                wire.advance(frame::AMQP_HEADER.len());
                continue;
            }
            let Some(frame) = Frame::parse(wire, max_size)
                .expect("the broker's frames respect the maximum frame size")
            else {
                return;
            };
            assert!(!self.has_closed, "{frame:?} follows the close");
            if frame.kind == frame::AMQP && !frame.body.is_empty() {
                let (performative, payload) = frame.decode().expect("we write valid AMQP");
                self.check_frame(frame.channel, performative, payload, tracker);
            }
            let size = frame.size;
            wire.advance(size);
        }
    }

    fn check_frame(
        &mut self,
        channel: u16,
        received: Performative<'_>,
        payload: &[u8],
        tracker: &mut MessageTracker,
    ) {
        let is_open = matches!(received, Performative::Open(_));
        assert_ne!(std::mem::replace(&mut self.has_opened, true), is_open, "{received:?}");
        match (received, self.sessions.get_mut(&channel)) {
            (Performative::Open(_), _) => {}
            (Performative::Close(_), _) => self.has_closed = true,
            (Performative::Begin(begin), None) => {
                let client_channel =
                    begin.remote_channel.expect("the broker's begin names the client's channel");
                self.sessions.insert(channel, Session { client_channel, ..Session::default() });
            }
            (Performative::End(_), Some(_)) => drop(self.sessions.remove(&channel)),
            (Performative::Attach(attach), Some(session)) => {
                let link = Link { role: attach.role, partial: None };
                assert!(
                    session.links.insert(attach.handle, link).is_none(),
                    "{attach:?} uses a handle that is in use"
                );
                let source = attach.source.filter(|source| source.dynamic);
                self.dynamic = source.and_then(|source| source.address).or(self.dynamic.take());
            }
            (Performative::Detach(detach), Some(session)) => {
                assert!(
                    session.links.remove(&detach.handle).is_some(),
                    "{detach:?} names no attached link"
                );
            }
            (Performative::Flow(flow), Some(session)) => {
                assert!(
                    flow.handle.is_none_or(|handle| session.links.contains_key(&handle)),
                    "{flow:?}"
                );
                assert_eq!(flow.next_outgoing_id, session.next_transfer);
            }
            (Performative::Transfer(transfer), Some(session)) => {
                let link = session.links.get_mut(&transfer.handle);
                let link = link
                    .filter(|link| link.role == Role::Sender)
                    .expect("a transfer is on an attached sending link");
                session.next_transfer += 1;
                if link.partial.is_none() {
                    assert_eq!(transfer.delivery_id, Some(session.next_delivery));
                    session.next_delivery += 1;
                }
                link.partial.get_or_insert_default().extend_from_slice(payload);
                let message = link.partial.take_if(|_| !transfer.more || transfer.aborted);
                if let Some(message) = message.filter(|_| !transfer.aborted) {
                    read_amqp(&message, &Limits::default()).expect("we write valid messages");
                    tracker.record_delivery(&message);
                }
            }
            (Performative::Disposition(disposition), Some(_)) => {
                self.record_disposition(disposition)
            }
            (received, _) => panic!("{received:?} is out of place on channel {channel}"),
        }
    }

    fn record_disposition(&mut self, Disposition { role, first, last, state, .. }: Disposition) {
        match state {
            Some(DeliveryState::Outcome(Outcome::Declared(id))) => self.declared.push(id),
            Some(DeliveryState::Outcome(Outcome::Accepted)) if role == Role::Receiver => {
                self.accepted.extend(first..=last.unwrap_or(first));
            }
            _ => {}
        }
    }
}
