//! Fuzzes WebSocket framing. The first byte picks our role and the read size, and the rest is
//! frames. They must decode alike however they are split, and agree with tungstenite. Tungstenite
//! must also be able to read everything that we write.

use std::io::{self, Cursor, Read, Write};
use std::task::{Context, Waker};

use bytes::Buf;
use ferrymq_jms::Output;
use ferrymq_net::WebSocket;
use tungstenite::Message;
use tungstenite::protocol::{Role, WebSocketConfig};

pub(super) const DICTIONARY: &str = "é";

const ROLES: [Role; 2] = [Role::Server, Role::Client];

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let seed = |ours: u8| {
        let (wire, theirs) = (Cursor::new(Vec::new()), ROLES[usize::from(1 - ours)]);
        let mut peer = tungstenite::WebSocket::from_raw_socket(wire, theirs, None);
        let (ping, pong) = (Message::Ping("?".into()), Message::Pong("!".into()));
        let (text, binary) = (Message::text("é"), Message::binary(vec![7; 130]));
        for message in [text, ping, binary, pong, Message::Close(None)] {
            peer.send(message).expect("writing to a Vec succeeds");
        }
        [&[ours][..], peer.get_ref().get_ref()].concat()
    };
    vec![seed(0), seed(1)]
}

/// A fake socket that yields fixed bytes and discards writes.
struct Replay<'a>(&'a [u8]);

impl Read for Replay<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Replay<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the payload that tungstenite reads before its first error, and whether it reached a
/// close frame.
fn reference(wire: &[u8], role: Role) -> (Vec<u8>, bool) {
    let config = WebSocketConfig::default().read_buffer_size(4096).max_frame_size(Some(1 << 20));
    let mut peer = tungstenite::WebSocket::from_raw_socket(Replay(wire), role, Some(config));
    let mut payload = Vec::new();
    loop {
        match peer.read() {
            Ok(Message::Ping(_) | Message::Pong(_)) => {}
            Ok(Message::Close(_)) => return (payload, true),
            Ok(data) => payload.extend_from_slice(&data.into_data()),
            Err(_) => return (payload, false),
        }
    }
}

fn read(wire: &[u8], step: usize, role: Role) -> (WebSocket, Vec<u8>) {
    let (mut socket, mut payload) = (WebSocket::new(role), Vec::new());
    for piece in wire.to_vec().chunks_mut(step) {
        let size = socket.decode(piece);
        payload.extend_from_slice(&piece[..size]);
    }
    (socket, payload)
}

pub(super) fn check(input: &[u8]) {
    let Some((&mode, wire)) = input.split_first() else { return };
    let (ours, theirs) = (ROLES[usize::from(mode % 2)], ROLES[usize::from(1 - mode % 2)]);
    let (whole, payload) = read(wire, usize::MAX, ours);
    let (mut cut, in_pieces) = read(wire, usize::from(mode / 2) + 1, ours);
    assert_eq!((&in_pieces, cut.is_open().ok()), (&payload, whole.is_open().ok()));
    // Our decoder passes on the start of an unfinished message, whereas tungstenite waits for its
    // end.
    let (expected, is_closed) = reference(wire, ours);
    assert!(payload.starts_with(&expected), "{payload:?} is not {expected:?}");
    assert!(!is_closed || whole.is_open().ok() == Some(false));

    let (mut output, mut written) = (Output::default(), Vec::new());
    output.track_frame_ends();
    for frame in payload.split_inclusive(|byte| *byte == 0) {
        output.frames().extend_from_slice(frame);
        output.end_frame();
    }
    while output.has_remaining() {
        cut.stage(&mut output);
    }
    cut.close();
    assert!(cut.poll_drain(&mut written, &mut Context::from_waker(Waker::noop())).is_ready());
    assert_eq!(reference(&written, theirs), (payload, true));
}
