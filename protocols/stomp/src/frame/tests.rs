//! Tests of the frame decoder and the frame writer.

use std::task::Poll;

use bytes::BytesMut;
use ferrymq_jms::{Limits, PartialMessage, Refusal, Spool};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

type Parts = (Command, Vec<(String, String)>, Vec<u8>);

fn small_limits() -> Limits {
    Limits { message_size: 400, header_size: 200, header_count: 8, ..Limits::default() }
}

/// A spool that returns a frame only on the second call to `finish`.
#[derive(Debug, Default)]
struct SlowSpool {
    bytes: Vec<u8>,
    asked: bool,
}

impl Spool for SlowSpool {
    fn begin(&mut self, _: Option<usize>) -> Box<dyn PartialMessage> {
        Box::new(Self::default())
    }
}

impl PartialMessage for SlowSpool {
    fn append(&mut self, piece: &[u8]) {
        assert!(!self.asked, "no bytes are appended to a frame after it is finished");
        self.bytes.extend_from_slice(piece);
    }

    fn finish(&mut self) -> Poll<Result<Bytes, Refusal>> {
        if std::mem::replace(&mut self.asked, true) { self.bytes.finish() } else { Poll::Pending }
    }
}

/// Decodes `wire` in pieces of `step` bytes. Returns the frames, followed by the first error if
/// there is one.
fn decode(
    version: Version,
    limits: Limits,
    wire: &[u8],
    step: usize,
) -> Vec<Result<Parts, Refusal>> {
    let (mut decoder, mut input) = (Decoder::new(version, &limits), BytesMut::new());
    let parts = |frame: Frame<'_>| {
        let headers = frame.headers().map(|h| (h.name().into(), h.value().into())).collect();
        (frame.command(), headers, frame.body().to_vec())
    };
    let mut results = Vec::new();
    for piece in wire.chunks(step).flat_map(|piece| [piece, &[]]) {
        input.extend_from_slice(piece);
        while let Some(result) =
            decoder.decode_with(&mut input, Some(&mut SlowSpool::default())).transpose()
        {
            if results.push_mut(result.map(parts)).is_err() {
                return results;
            }
        }
    }
    results
}

fn decode_one(version: Version, wire: &[u8]) -> Result<Parts, Refusal> {
    let [result] = decode(version, small_limits(), wire, 1).try_into().unwrap();
    result
}

#[test]
fn each_version_reads_a_header_its_own_way() {
    for (version, wire, value) in [
        (Version::V1_0, "SEND\n a : x\\cy:z \n\n\0", "x\\cy:z"),
        (Version::V1_1, "SEND\na: x\\cy:z\\\\n\\n\\r \n\n\0", " x:y:z\\n\n\r "),
        (Version::V1_1, "SEND\na:x\r\n\n\0", "x\r"),
        (Version::V1_1, "SEND\r\na:x\r\n\r\n\0", "x"),
        (Version::V1_2, "\r\n\nSEND\na:x\r\n\n\0\r\n", "x"),
        (Version::V1_2, "CONNECT\na: x\\t\n\n\0", " x\\t"),
        (Version::V1_1, "\0 \tSEND \r\na:x\r\n\r\n\0\0", "x"),
        (Version::V1_2, "SEND\na:Shop\\Order\n\n\0", "Shop\\Order"),
        (Version::V1_2, "SEND\na:App\\new\\Order\n\n\0", "App\\new\\Order"),
        (Version::V1_2, "SEND\na:x\\\r\n\n\0", "x\\"),
    ] {
        assert_eq!(decode_one(version, wire.as_bytes()).unwrap().1, [("a".into(), value.into())]);
    }
}

#[test]
fn a_byte_that_is_not_utf8_reads_as_latin_1_and_spoils_nothing_else() {
    let wire = b"SEND\n\xe9:d\xe9j\xe0\\c\xc3\xa9\nb:\xc3\xa9\n\n\0";
    let headers = decode_one(Version::V1_2, wire).unwrap().1;
    assert_eq!(headers, [("é".into(), "déjà:é".into()), ("b".into(), "é".into())]);
}

#[test]
fn a_content_length_counts_only_where_a_body_is_allowed() {
    assert_eq!(decode_one(Version::V1_2, b"ACK\ncontent-length:5\n\n\0").unwrap().2, b"");
}

#[test]
fn the_first_content_length_decides_where_the_body_ends() {
    let wire = b"SEND\ncontent-length:3\ncontent-length:1\n\na\0b\0";
    assert_eq!(decode_one(Version::V1_2, wire).unwrap().2, b"a\0b");
}

#[test]
fn a_bad_frame_is_refused_with_the_cause_before_it_ends() {
    for (wire, cause) in [
        (b"GET / HTTP/1.1".to_vec(), "unknown command \"GET / HTTP/1.\""),
        (b"send\n".to_vec(), "unknown command \"send\""),
        (b"SEND\nname\n".to_vec(), "must be name:value"),
        (b"SEND\n:value\n".to_vec(), "must be name:value"),
        (b"SEND\na:b\0".to_vec(), "NUL comes before the blank line"),
        (b"SEND\ncontent-length:-1\n".to_vec(), "count of octets"),
        (b"SEND\ncontent-length:99999999999999999999\n".to_vec(), "count of octets"),
        (b"SEND\ncontent-length:18446744073709551615\n\n".to_vec(), "message_size"),
        (b"SEND\ncontent-length:1\n\nab".to_vec(), "no NUL follows"),
        ([&b"SEND\n\n"[..], &[b'x'; 394]].concat(), "400 bytes (message_size)"),
        ([&b"SEND\n"[..], &[b'x'; 195]].concat(), "200 bytes (header_size)"),
        ([&b"SEND\n"[..], &b"a:b\n".repeat(9)].concat(), "8 entries (header_count)"),
    ] {
        let reason = decode_one(Version::V1_2, &wire).unwrap_err().reason;
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn a_frame_of_exactly_the_limit_passes() {
    let wire = [&b"SEND\n\n"[..], &[b'x'; 393], b"\0"].concat();
    assert_eq!(decode_one(Version::V1_2, &wire).unwrap().2.len(), 393);
}

/// This test would take hours if the decoder rescanned the frame for each piece.
#[test]
fn a_large_frame_may_arrive_in_tiny_pieces() {
    let wire = [&b"SEND\na:"[..], &[b'x'; 1_000_000], b"\n\n", &[b'y'; 4_000_000], b"\0"].concat();
    let [result] = decode(Version::V1_2, Limits::default(), &wire, 8).try_into().unwrap();
    assert_eq!(result.unwrap().2.len(), 4_000_000);
}

#[test]
fn a_spooled_frame_gives_the_same_result_as_one_that_came_at_once() {
    let limits = Limits { message_size: 600_000, ..Limits::default() };
    for (head, size, outcome) in [
        ("SEND\n\n", 599_993, Ok(599_993)),
        ("SEND\n\n", 599_994, Err("message_size")),
        ("SEND\ncontent-length:500000\n\n", 500_000, Ok(500_000)),
        ("SEND\ncontent-length:499999\n\n", 500_000, Err("no NUL follows")),
    ] {
        let body = (0..size).map(|at| (at % 251 + 1) as u8);
        let frame: Vec<u8> = head.bytes().chain(body).chain(*b"\0\nACK\n\n\0").collect();
        let wire = frame.repeat(2);
        let whole = decode(Version::V1_2, limits, &wire, wire.len());
        match outcome {
            Ok(size) => assert_eq!((whole.len(), whole[2].as_ref().unwrap().2.len()), (4, size)),
            Err(cause) => assert!(whole[0].as_ref().unwrap_err().reason.contains(cause)),
        }
        for step in [7, 4096, 300_000, head.len() + size, head.len() + size + 1] {
            assert!(decode(Version::V1_2, limits, &wire, step) == whole, "{head:?} by {step}");
        }
    }
}

fn version() -> impl Strategy<Value = Version> {
    prop::sample::select(&Version::ALL[..])
}

fn headers(alphabet: &str) -> impl Strategy<Value = Vec<(String, String)>> + use<> {
    let text = |count| prop::string::string_regex(&format!("[{alphabet}]{count}")).unwrap();
    prop::collection::vec((text("{1,6}"), text("{0,6}")), 0..5)
}

fn encode(version: Version, headers: &[(String, String)], body: &[u8]) -> Vec<u8> {
    let mut wire = Vec::new();
    let mut frame = Writer::new(&mut wire, version, Command::Message);
    for (name, value) in headers {
        frame.header(name, value);
    }
    frame.sized_body(body);
    wire
}

/// Generates nearly valid streams, which exercise more of the decoder than random bytes do.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    let words = ["SEND\n", "\0ACK\r\n", "a:b\n", "content-length:2\n", "\n", "\r", "\0", ":", "\\"];
    let word = prop::sample::select(words.to_vec()).prop_map(|word| word.as_bytes().to_vec());
    let run = (any::<u8>(), 1..150usize).prop_map(|(byte, count)| vec![byte; count]);
    prop::collection::vec(prop_oneof![8 => word, 1 => run], 0..30)
        .prop_map(|pieces| [b"SEND\n".to_vec(), pieces.concat()].concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 1000,
        ..Default::default()
    })]

    #[test]
    fn what_is_written_is_read_back(
        version in prop::sample::select(&Version::ALL[1..]),
        mut headers in headers("nrcé :\\\\\n\r"),
        body in prop::collection::vec(any::<u8>(), 0..40),
        step in 1..50usize,
    ) {
        let wire = encode(version, &headers, &body).repeat(2);
        headers.push(("content-length".into(), body.len().to_string()));
        let frame = Ok((Command::Message, headers, body));
        prop_assert_eq!(decode(version, small_limits(), &wire, step), [frame.clone(), frame]);
    }

    #[test]
    fn any_bytes_in_a_header_are_read_back(
        version in prop::sample::select(&Version::ALL[1..]),
        name in prop::collection::vec(1..=255u8, 1..8),
        value in prop::collection::vec(1..=255u8, 0..30),
    ) {
        let mut wire = Vec::new();
        Writer::new(&mut wire, version, Command::Send).header_bytes(&name, &value).end();
        let mut decoder = Decoder::new(version, &small_limits());
        let header = decoder.decode_whole(wire.into()).unwrap().headers().next().unwrap();
        prop_assert_eq!(header.decoded_bytes(), (name.into(), value.into()));
    }

    #[test]
    fn no_text_forges_a_header_or_a_frame(
        version in version(),
        headers in headers("a:\\\\\n\r\0"),
    ) {
        let wire = encode(version, &headers, b"body");
        let (_, read, body) = decode_one(version, &wire).unwrap();
        prop_assert_eq!((read.len(), &*body), (headers.len() + 1, &b"body"[..]));
    }

    #[test]
    fn any_bytes_give_the_same_result_however_they_are_split(
        version in version(),
        wire in prop_oneof![4 => noise(), 1 => prop::collection::vec(any::<u8>(), 1..40)],
        step in 1..20usize,
    ) {
        let whole = decode(version, small_limits(), &wire, wire.len());
        prop_assert_eq!(decode(version, small_limits(), &wire, step), whole);
    }
}
