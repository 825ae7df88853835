//! What the targets share of an OpenWire client.

use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use ferrymq_jms::{
    Broker, Connection as _, Context, Destination, HeapSpool, IncomingMessage, Kind, Limits,
    LoginResult, Output,
};
use ferrymq_openwire::Connection;
use ferrymq_openwire::codec::command::{ConnectionInfo, ConsumerInfo};
use ferrymq_openwire::codec::{
    Command, CommandHeader, Decoder, Dispatch, Frame, Structure, Version, WireDestination,
    WireFormatInfo, type_code,
};
use ferrymq_router::{ClientSession, Principal, Router};
use ferrymq_system::clock::Now;

use super::samples::{now, settings};

/// The size of a frame's type code and its command header.
pub(super) const FRAME_START: usize = 6;

pub(super) fn offer() -> WireFormatInfo {
    WireFormatInfo {
        version: 12,
        max_inactivity_ms: 300,
        provider_name: None,
        provider_version: None,
    }
}

pub(super) fn queue(name: &str) -> WireDestination<'_> {
    WireDestination { kind: Kind::Queue, name: name.into() }
}

/// Removes the next frame that the broker has written. Panics if it is not a valid one.
pub(super) fn next_frame(wire: &mut BytesMut) -> Option<Bytes> {
    let frame = Decoder::new(1 << 20, 1 << 20).decode(wire, &mut HeapSpool);
    match frame.expect("we write valid frames")? {
        Frame::Whole(frame) => Some(frame),
        refused => panic!("we write valid frames, and not {refused:?}"),
    }
}

/// Returns a message as an OpenWire consumer receives it, encoded as if that client sent it on.
pub(super) fn dispatched(mut incoming: IncomingMessage) -> Bytes {
    let headers = &mut incoming.headers;
    (headers.expires, headers.deliver_at, headers.has_schedule) = (None, None, false);
    let time = Now::simulated(now());
    let router = Arc::new(Router::in_memory(settings(1 << 20), time));
    let (mut input, header) = (Vec::new(), CommandHeader::default());
    offer().write_frame(&mut input);
    ConnectionInfo::default().write_frame(header, Version::MAX, &mut input);
    let consumer = ConsumerInfo { destination: queue("a"), prefetch_size: 1, ..Default::default() };
    consumer.write_frame(header, Version::MAX, &mut input);

    let mut connection = Connection::new(Limits::default(), "broker".into(), 1);
    let (mut session, mut output) =
        (ClientSession::new(router, Principal::Broker, time), Output::default());
    let (mut input, mut events) = (BytesMut::from(&*input), Vec::new());
    let context = &mut Context {
        now: now(),
        broker: &mut session,
        output: &mut output,
        spool: &mut HeapSpool,
    };
    connection.handle_input(context, &mut input);
    // A connection that is counted as large cannot log in while the metadata is full.
    assert!(connection.state_size() < 1024, "a short login should be counted as small");
    connection.handle_login_result(context, LoginResult::Admitted(Vec::new()));
    connection.handle_input(context, &mut input);
    session.send(&Destination::new(Kind::Queue, "a").into(), incoming, None);
    session.flush();
    session.collect(usize::MAX, &mut events);
    let context = &mut Context {
        now: now(),
        broker: &mut session,
        output: &mut output,
        spool: &mut HeapSpool,
    };
    connection.handle_events(context, events.drain(..));

    let mut wire = BytesMut::from(output.copy_to_bytes(output.remaining()));
    let frame = std::iter::from_fn(|| next_frame(&mut wire))
        .find(|frame| frame[0] == type_code::MESSAGE_DISPATCH);
    let frame = frame.expect("the message should be dispatched");
    let (rest, dispatch) =
        Dispatch::parse(&frame[FRAME_START..], Version::MAX).expect("a valid dispatch");
    assert!(rest.is_empty(), "nothing should follow a dispatch");
    let mut encoded = Vec::new();
    dispatch.message.expect("the dispatch should have a message").write(Version::MAX, &mut encoded);
    encoded.into()
}
