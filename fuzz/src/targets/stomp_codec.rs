//! Fuzzes the STOMP codec. The first byte picks the version and the read size, and the rest is
//! frames. They must decode alike however they are split, and survive a round trip. A valid `SEND`
//! must translate to both protocols.

use bytes::BytesMut;
use ferrymq_jms::{Limits, Refusal};
use ferrymq_stomp::frame::{Command, Decoder, Frame, Version, Writer};

use crate::samples::{SENDS, limits, now};
use crate::translation;

pub(super) const DICTIONARY: &str = "SEND MESSAGE CONNECT UNSUBSCRIBE content-length: content-type: \
    body-type: body-format: transformation: amq-msg-type: property-types: property. expires: \
    x-delay: AMQ_SCHEDULED_TIME: _AMQ_GROUP_ID: application/x-java-serialized-object ;charset= \
    text bytes object stream =binary =char =uuid =symbol =null =decimal32 %20 \\c \\n \\r \\\\ \
    ID:AMQP_STRING: ID:ferrymq-1-2/ 18446744073709551615";

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let others = "CONNECT\nlogin: a\\b\n\n\0\r\n\nACK\nid:1\n\n\0";
    let frames = SENDS.into_iter().chain([others]);
    frames.flat_map(|frame| [0, 1, 8].map(|mode| [&[mode], frame.as_bytes()].concat())).collect()
}

type Content = (Command, Vec<(String, String)>, Vec<u8>);

fn content(frame: &Frame<'_>) -> Content {
    let headers = frame.headers().map(|header| match (header.name(), header.value()) {
        // Before STOMP 1.2 a trailing CR is part of a value, but the length parser ignores it.
        (name, length) if name == "content-length" => (name.into(), length.trim_end().into()),
        (name, value) => (name.into(), value.into()),
    });
    (frame.command(), headers.collect(), frame.body().into())
}

/// Calls `visit` with each frame of a stream that arrives `step` bytes at a time.
fn read(
    wire: &[u8],
    step: usize,
    mut decoder: Decoder,
    mut visit: impl FnMut(Frame<'_>),
) -> Result<(), Refusal> {
    let mut input = BytesMut::new();
    wire.chunks(step).try_for_each(|piece| {
        input.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut input)? {
            visit(frame);
        }
        Ok(())
    })
}

pub(super) fn check(input: &[u8]) {
    let Some((&mode, wire)) = input.split_first() else { return };
    let (version, step) = (Version::ALL[usize::from(mode % 3)], usize::from(mode / 3) + 1);
    let (decoder, mut whole, mut cut) = (|| Decoder::new(version, &limits()), vec![], vec![]);
    let result = read(wire, usize::MAX, decoder(), |frame| {
        let format = ferrymq_stomp::FORMATS[version as usize];
        if let Ok(incoming) = format.validate(frame.bytes().clone(), &limits(), now()) {
            translation::check(incoming);
        }
        whole.push(content(&frame));
    });
    assert_eq!(read(wire, step, decoder(), |frame| cut.push(content(&frame))), result);
    assert_eq!(cut, whole);

    // Only STOMP 1.2 can escape every header, and it escapes none in the frames of the handshake.
    whole
        .retain(|frame| !matches!(frame.0, Command::Connect | Command::Stomp | Command::Connected));
    let (mut written, mut again) = (Vec::new(), Vec::new());
    for (command, headers, body) in &whole {
        let mut frame = Writer::new(&mut written, Version::V1_2, *command);
        headers
            .iter()
            .fold(&mut frame, |frame, (name, value)| frame.header(name, value))
            .body(body);
    }
    let decoder = Decoder::new(Version::V1_2, &Limits::default());
    assert_eq!(read(&written, usize::MAX, decoder, |frame| again.push(content(&frame))), Ok(()));
    assert_eq!(again, whole);
}
