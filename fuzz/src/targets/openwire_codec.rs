//! Fuzzes OpenWire's frames, commands and messages. Frames decode alike however they are split, what
//! is decoded survives a round trip, and a message translates.

use std::io::Write;

use bytes::BytesMut;
use ferrymq_jms::{HeapSpool, Refusal, Value};
use ferrymq_openwire::FORMATS;
use ferrymq_openwire::codec::command::{
    ConnectionInfo, ConsumerInfo, DestinationInfo, MessageAck, MessagePull, ProducerInfo,
    RemoveInfo, TransactionInfo,
};
use ferrymq_openwire::codec::primitive::{TextForm, write_map, write_stream};
use ferrymq_openwire::codec::{
    Command, CommandHeader, Decoder, Frame, MessageHead, MessageId, MessageTail, Structure, Text,
    Version, WireFormatInfo, WireMessage, type_code,
};
use flate2::Compression;
use flate2::write::ZlibEncoder;

use crate::openwire::{FRAME_START, offer, queue};
use crate::samples::{compound_values, limits, now};
use crate::translation;

pub(super) const DICTIONARY: &str = "content-type JMSXGroupID AMQ_SCHEDULED_DELAY _AMQ_DUPL_ID ID:AMQP_ULONG: topic:// temp-queue://";

/// Asserts that each of these structures that `input` holds survives a round trip.
macro_rules! round_trip {
    ($input:expr, $version:expr, $($structure:ident)*) => {$(
        if let Ok(decoded) = $structure::parse_all($input, $version) {
            let mut encoded = Vec::new();
            decoded.write($version, &mut encoded);
            assert_eq!($structure::parse_all(&encoded, $version), Ok(decoded));
        }
    )*};
}

pub(super) fn check(input: &[u8]) {
    let whole = frames(input, input.len().max(1));
    assert_eq!(whole, frames(input, 7), "frames should not depend on how the input is split");
    for frame in whole.into_iter().flatten() {
        let Frame::Whole(frame) = frame else { continue };
        let _ = WireFormatInfo::parse(&frame, &limits());
        let fields = frame.get(FRAME_START..).unwrap_or_default();
        for (version, format) in [Version::MIN, Version::MAX].into_iter().zip(FORMATS) {
            round_trip!(&frame, version, WireMessage);
            round_trip!(fields, version, ConnectionInfo ConsumerInfo ProducerInfo DestinationInfo);
            round_trip!(fields, version, TransactionInfo MessageAck MessagePull RemoveInfo);
            if let Ok(mut incoming) = format.validate(frame.clone(), &limits(), now()) {
                // A layout that is recomputed has upper bounds in place of what validation found.
                incoming.layout = format.layout(&frame).expect("a valid message has a layout");
                translation::check(incoming);
            }
        }
    }
}

fn frames(input: &[u8], piece_size: usize) -> Vec<Result<Frame, Refusal>> {
    let (mut decoder, mut buffer) = (Decoder::new(1000, limits().message_size), BytesMut::new());
    let mut frames = Vec::new();
    for piece in input.chunks(piece_size) {
        buffer.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut buffer, &mut HeapSpool).transpose() {
            frames.push(frame);
            if frames.last().is_some_and(Result::is_err) {
                return frames;
            }
        }
    }
    frames
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let [Value::List(values), Value::Map(entries), ..] = compound_values() else { unreachable!() };
    let (mut map, mut stream, mut properties) = (Vec::new(), Vec::new(), Vec::new());
    write_map(&mut map, &entries, TextForm::Modified);
    write_stream(&mut stream, &values);
    write_map(
        &mut properties,
        &[("k\0".into(), "🚢".into()), ("n".into(), 7.into())],
        TextForm::Modified,
    );
    let bodies = [
        (type_code::TEXT_MESSAGE, &b"\0\0\0\x04hi\xc0\x80"[..]),
        (type_code::MAP_MESSAGE, &map),
        (type_code::STREAM_MESSAGE, &stream),
        (type_code::OBJECT_MESSAGE, b"\xac\xed"),
    ];
    let mut seeds = vec![Vec::new()];
    offer().write_frame(&mut seeds[0]);
    let header = CommandHeader::default();
    ConnectionInfo::default().write_frame(header, Version::MAX, &mut seeds[0]);
    ConsumerInfo::default().write_frame(header, Version::MAX, &mut seeds[0]);
    let ack = MessageAck { last_message_id: Some(MessageId::default()), ..MessageAck::default() };
    ack.write_frame(header, Version::MAX, &mut seeds[0]);
    for ((type_code, plain), compressed) in
        bodies.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::none());
        zlib.write_all(plain).expect("a vector takes any bytes");
        let zlib = zlib.finish().expect("a vector takes any bytes");
        let head = MessageHead {
            destination: queue("a"),
            reply_to: Some(queue("b,topic://c")),
            correlation_id: Some(Text(b"c")),
            group_id: Some(Text(b"g")),
            ..MessageHead::default()
        };
        let tail = MessageTail { properties: Some(&properties), compressed, ..Default::default() };
        let content = Some(if compressed { &zlib } else { plain });
        let mut seed = Vec::new();
        WireMessage { type_code, header, head, content, tail }.write_frame(Version::MAX, &mut seed);
        seeds.push(seed);
    }
    seeds
}
