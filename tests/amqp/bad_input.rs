//! Tests that invalid AMQP input gets an error that names the cause, and closes no more than the
//! link, session or connection at fault.

use ferrymq_amqp::codec::condition::*;
use ferrymq_amqp::codec::*;
use ferrymq_amqp::message::write_value;
use ferrymq_jms::Value;

use crate::common::Broker;
use crate::peer::{Peer, SENDER, assert_error, assert_rejected, next, text};

fn framed(channel: u16, body: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::write(frame::AMQP, channel, body, 0, &mut bytes);
    bytes
}

/// Wraps `body` in an AMQP frame header without checking it.
fn raw(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes()[..], &[2, 0, 0, 0], body].concat()
}

fn nested(depth: usize) -> Value<'static> {
    (0..depth).fold(Value::Null, |inner, _| Value::List(vec![inner]))
}

#[test]
fn a_bad_frame_closes_only_its_own_connection() {
    let broker = Broker::start();
    let mut bystander = Peer::filled(&broker, "q", &["stored"]);
    let properties = Fields(vec![("deep".into(), Encoded::new(&nested(100)))]);
    let backwards = Disposition { first: 5, last: Some(3), ..Disposition::default() };
    let sender = |handle| Attach { handle, ..Attach::sender("other", "q") };
    for (bytes, condition, cause) in [
        (vec![0xff, 0xff, 0xff, 0xff, 2, 0, 0, 0], FRAMING_ERROR, "limit of 1048576"),
        (vec![0, 0, 0, 4, 2, 0, 0, 0], FRAMING_ERROR, "frame of 4 bytes"),
        (vec![0, 0, 0, 8, 1, 0, 0, 0], FRAMING_ERROR, "start at byte 4"),
        (vec![0, 0, 0, 8, 2, 1, 0, 0], FRAMING_ERROR, "type 1"),
        (raw(&[0x01]), DECODE_ERROR, "0x01 is not a format code"),
        (raw(&[0, 0x53, 0x99, 0x45]), DECODE_ERROR, "descriptor"),
        (raw(&[0, 0x53, 0x13, 0x45]), DECODE_ERROR, "flow.incoming_window"),
        (raw(&[0, 0x53, 0x14, 0xd0, 0x7f, 0, 0, 0]), DECODE_ERROR, "more bytes than there are"),
        (raw(&[0, 0x53, 0x17, 0xd0, 0, 0, 0, 4, 0xff, 0, 0, 0]), DECODE_ERROR, "more bytes than"),
        (raw(&[0; 10_000]), RESOURCE_LIMIT_EXCEEDED, "limit of 64"),
        (framed(0, &Attach { properties, ..sender(1) }), RESOURCE_LIMIT_EXCEEDED, "limit of 64"),
        (framed(0, &Open::default()), ILLEGAL_STATE, "second open"),
        (framed(0, &Begin::default()), ILLEGAL_STATE, "already begun"),
        (framed(u16::MAX, &Begin::default()), FRAMING_ERROR, "channel 65535"),
        (framed(7, &sender(1)), ILLEGAL_STATE, "no session has begun on channel 7"),
        (framed(0, &sender(SENDER)), HANDLE_IN_USE, "handle 0"),
        (framed(0, &sender(u32::MAX)), FRAMING_ERROR, "limit of 2147483647"),
        (framed(0, &backwards), INVALID_FIELD, "before its first"),
    ] {
        let mut peer = Peer::filled(&broker, "q", &[]);
        peer.write(&bytes);
        assert_error(next!(peer, Close).error, condition, cause);
        peer.expect_end_of_stream();
        broker.wait_for_log(cause);
    }
    bystander.consumer(Attach::receiver("in", "q"), 10);
    assert_eq!(bystander.receive().text, "stored");
}

#[test]
fn a_bad_first_frame_is_answered_with_an_open_and_a_close() {
    let broker = Broker::start();
    let open = |open: Open| framed(0, &open);
    for (bytes, condition, cause) in [
        (framed(0, &Begin::default()), ILLEGAL_STATE, "must be an open"),
        (vec![0, 0, 0x50, 0, 2, 0, 0, 0], FRAMING_ERROR, "16384 bytes may come before login"),
        (frame::EMPTY.repeat(2048), FRAMING_ERROR, "16384 bytes may come before login"),
        (open(Open { max_frame_size: 100, ..Open::default() }), INVALID_FIELD, "max-frame-size"),
        (open(Open { idle_time_out: Some(1), ..Open::default() }), INVALID_FIELD, "idle-time-out"),
    ] {
        let mut peer = Peer::after_header(&broker, frame::AMQP_HEADER);
        peer.write(&bytes);
        next!(peer, Open);
        assert_error(next!(peer, Close).error, condition, cause);
    }
}

#[test]
fn an_unsupported_version_or_a_bad_sasl_init_is_refused() {
    let broker = Broker::start();
    let mut peer = Peer::socket(&broker);
    peer.write(b"AMQP\x00\x02\x00\x00");
    assert_eq!(peer.header(), frame::AMQP_HEADER);
    peer.expect_end_of_stream();

    for mechanism in ["EXTERNAL", "PLAIN"] {
        let mut peer = Peer::after_header(&broker, frame::SASL_HEADER);
        peer.frame();
        let (mechanism, initial_response) = (mechanism.into(), Some(&b"no NUL"[..]));
        peer.write_frame(
            frame::SASL,
            &sasl::Init { mechanism, initial_response, hostname: None },
            &[],
        );
        assert_eq!(peer.frame().decode::<sasl::Outcome>().unwrap().0.code, sasl::AUTH);
        peer.expect_end_of_stream();
    }
}

#[test]
fn an_unknown_handle_ends_only_its_session() {
    let broker = Broker::start();
    let mut peer = Peer::new(&broker);
    let transfer = peer.delivery(9);
    (0..2).for_each(|_| peer.transfer(&transfer, &text("lost")));
    assert_error(next!(peer, End).error, UNATTACHED_HANDLE, "handle 9");
    peer.write_performative(&End::default());
    peer.begin();
}

#[test]
fn a_malformed_message_is_rejected_and_its_link_stays_usable() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &[]);
    let value = |encoding: &[u8]| [&[0, 0x53, 0x77], encoding].concat();
    let mut deep = Vec::new();
    write_value(&nested(65), &mut deep);
    for (message, condition, cause) in [
        (b"just text".to_vec(), DECODE_ERROR, "section"),
        (value(&[0xb1, 0xff, 0xff, 0xff, 0xff, b'a']), DECODE_ERROR, "more bytes than there are"),
        (value(&[0xa1, 1, 0xff]), DECODE_ERROR, "not UTF-8"),
        (deep, RESOURCE_LIMIT_EXCEEDED, "limit of 64"),
        (value(&[0xf0, 0, 0, 0, 5, 0, 0x0f, 0x42, 0x41, 0x40]), RESOURCE_LIMIT_EXCEEDED, "1000000"),
        (
            value(&[0xf0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, 0x45]),
            RESOURCE_LIMIT_EXCEEDED,
            "1000000",
        ),
    ] {
        assert_rejected(peer.round_trip(SENDER, None, &message), condition, cause);
    }
    broker.wait_for_log("rejected a message");
    peer.send("good");
    peer.consumer(Attach::receiver("in", "q"), 10);
    assert_eq!(peer.receive().text, "good");
}

#[test]
fn a_send_that_can_get_no_outcome_closes_its_link_with_the_cause() {
    let broker = Broker::with_settings(
        "[limits]\nmessage_size = '2000 B'\n[[policy]]\nqueues = 'q'\nmax_messages = 1",
    );
    Peer::filled(&broker, "q", &["fills it"]);
    let settled = Transfer { delivery_id: Some(0), settled: Some(true), ..Transfer::default() };
    let endless = Transfer { delivery_id: Some(0), more: true, ..Transfer::default() };
    for (transfer, message, condition, cause) in [
        (&settled, vec![0x01], DECODE_ERROR, "format code"),
        (&settled, text("one too many"), RESOURCE_LIMIT_EXCEEDED, "/queue/q"),
        (&settled, vec![0; 2001], MESSAGE_SIZE_EXCEEDED, "2000 bytes (message_size)"),
        (&endless, vec![0; 700], MESSAGE_SIZE_EXCEEDED, "2000 bytes (message_size)"),
        (&Transfer::default(), text("m"), INVALID_FIELD, "no delivery-id"),
    ] {
        let mut peer = Peer::filled(&broker, "q", &[]);
        (0..3).for_each(|_| peer.transfer(transfer, &message));
        let detach = next!(peer, Detach);
        assert!(detach.closed);
        assert_error(detach.error, condition, cause);
        broker.wait_for_log(cause);
    }
}

#[test]
fn half_received_messages_are_bounded_in_total() {
    let broker = Broker::with_settings("[limits]\nmessage_size = '2000 B'");
    let mut peer = Peer::new(&broker);
    for handle in 0..34 {
        peer.producer(Attach { handle, ..Attach::sender(&handle.to_string(), "q") });
        let first = Transfer { more: true, ..peer.delivery(handle) };
        peer.transfer(&first, &[0; 1900]);
    }
    assert_error(next!(peer, Detach).error, RESOURCE_LIMIT_EXCEEDED, "64000 bytes in all");
}
