//! Fuzzes structured bodies sent over STOMP. The first byte picks the body's type and format. An
//! accepted body must translate to both protocols, and must be readable in every format that a
//! subscriber can request.

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use ferrymq_jms::json::{self, Form};
use ferrymq_jms::{
    Body, Connection as _, Context, DetachReason, HeapSpool, Limits, LoginResult, Output, Value,
};
use ferrymq_router::{ClientSession, Principal, Router};
use ferrymq_stomp::frame::{Command, Decoder, Version};
use ferrymq_stomp::{Connection, Dialect};
use ferrymq_system::clock::Now;

use crate::samples::{compound_values, limits, now, settings, stamped};
use crate::translation;

pub(super) const DICTIONARY: &str = r#"{"map": {"array": {"described": {"list": {"float": {"long": "NaN"
    {"entry": "string" "byte-array" "char" "null" \u0000 \ud83d\ude00 1e308 -0.0 18446744073709551616
    <entry> </entry> <string> </string> <char> <float> <null/> <byte-array> &#13; &#0; &amp; <![CDATA[
    ]]> <!-- --> <?xml"#;

/// The header that selects each body format, on a `SEND` or a `SUBSCRIBE`.
const FORMS: [&str; 4] = [
    "body-format:json",
    "body-format:typed-json",
    "transformation:jms-map-json",
    "transformation:jms-map-xml",
];
const TYPES: [&str; 3] = ["map", "stream", "object"];

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![
        b"\x02{\"map\":{\"entry\":[{\"string\":\"n\",\"int\":7},{\"string\":[\"k\",\"v\"]}]}}"
            .into(),
        b"\x03<map><entry><string>n&lt;</string><double>1.5</double></entry></map>".into(),
    ];
    for value in compound_values() {
        for (form, mode) in [(Form::Plain, 8), (Form::Typed, 9)] {
            let is_map = matches!(value, Value::Map(_));
            json::write(seeds.push_mut(vec![if is_map { mode - 8 } else { mode }]), &value, form);
        }
    }
    seeds
}

pub(super) fn check(input: &[u8]) {
    let Some((&mode, body)) = input.split_first() else { return };
    let (form, kind) = (FORMS[usize::from(mode % 4)], TYPES[usize::from(mode / 4 % 3)]);
    let length = body.len();
    let head = format!("SEND\ndestination:/topic/t\nbody-type:{kind}\n{form}\ncontent-length:");
    let send = [format!("{head}{length}\n\n").as_bytes(), body, b"\0"].concat();
    let Ok(incoming) = ferrymq_stomp::read_send(send.clone().into(), &limits(), now()) else {
        return;
    };
    translation::check(incoming.clone());

    let (sent, mut wire, mut forms) = (stamped(incoming), deliveries(&send), 0);
    let mut decoder = Decoder::new(Version::V1_2, &Limits::default());
    while let Some(frame) = decoder.decode(&mut wire).expect("we write valid STOMP") {
        if frame.command() == Command::Message {
            let relayed = translation::relayed(frame.bytes()).expect("we read what we write");
            match frame.header("body-format").as_deref() {
                Some("typed-json") => {
                    assert_eq!(format!("{:?}", relayed.body()), format!("{:?}", sent.body()));
                }
                _ => assert_same_outline(sent.body(), relayed.body()),
            }
            forms += 1;
        }
    }
    assert_eq!(forms, FORMS.len());
}

/// Asserts that no key, string or element was lost. Untyped formats may lose only the types.
fn assert_same_outline<'a>(sent: Body<'a>, got: Body<'a>) {
    let pairs: Vec<_> = match (sent, got) {
        (Body::Map(sent), Body::Map(got)) if sent.len() == got.len() => {
            let flat = |map: Vec<_>| map.into_iter().flat_map(<[_; 2]>::from);
            flat(sent).zip(flat(got)).collect()
        }
        (Body::Stream(sent), Body::Stream(got)) if sent.len() == got.len() => {
            sent.into_iter().zip(got).collect()
        }
        (Body::Object(sent), Body::Object(got)) => vec![(sent, got)],
        (sent, got) => panic!("{sent:?} became {got:?}"),
    };
    for (sent, got) in pairs {
        assert!(
            sent.as_str().is_none() || sent.as_str() == got.as_str(),
            "{sent:?} became {got:?}"
        );
    }
}

/// Returns the bytes received by a client that subscribes in each format and then writes `send`.
fn deliveries(send: &[u8]) -> BytesMut {
    let mut settings = settings(1 << 20);
    settings.limits.subscriptions = FORMS.len();
    let mut connection = Connection::new(settings.limits, Dialect::Default, 0);
    let time = Now::simulated(now());
    let mut client =
        ClientSession::new(Arc::new(Router::in_memory(settings, time)), Principal::Broker, time);
    let (mut output, mut events) = (Output::default(), Vec::new());
    let subscribe = |form| format!("SUBSCRIBE\ndestination:/topic/t\nid:{form}\n{form}\n\n\0");
    let handshake = format!("CONNECT\naccept-version:1.2\n\n\0{}", FORMS.map(subscribe).concat());
    for bytes in [handshake.as_bytes(), send, b""] {
        let (broker, output, input) = (&mut client, &mut output, &mut bytes.into());
        let context = &mut Context { now: now(), broker, output, spool: &mut HeapSpool };
        connection.handle_events(context, events.drain(..));
        connection.handle_input(context, input);
        if connection.poll_login().is_some() {
            connection.handle_login_result(context, LoginResult::Admitted(Vec::new()));
            connection.handle_input(context, input);
        }
        client.flush();
        client.collect(usize::MAX, &mut events);
    }
    client.close(DetachReason::Clean, false);
    output.copy_to_bytes(output.remaining()).into()
}
