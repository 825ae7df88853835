//! Presents WebSocket frames (RFC 6455) as one stream of bytes.
//!
//! tungstenite parses and formats the frame headers. Its socket type is not used, because it
//! buffers each whole message where the size limits and the memory budget cannot count it.

use std::io::{self, Cursor, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut};
use ferrymq_jms::Output;
use tokio::io::AsyncWrite;
use tungstenite::protocol::Role;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

/// How many payload bytes are framed for one write.
const STAGE_SIZE: usize = 128 << 10;
const MAX_HEADER: usize = 14;
const MAX_CONTROL_PAYLOAD: u64 = 125;
/// The largest frame that is cut from a stream of bytes, whatever the peer says it accepts. ProtonJ2
/// announces a max-frame-size of 65,536 bytes, but refuses WebSocket frames above this size.
const MAX_STREAM_FRAME: usize = 65_535;
/// The frame size that every AMQP peer must accept, which is used while the peer's limit is unknown.
const MIN_STREAM_FRAME: usize = 512;

/// The framing state of one WebSocket, in both directions.
pub struct WebSocket {
    role: Role,
    /// The start of a header, or of a control frame's payload, whose rest has not arrived yet.
    partial: Vec<u8>,
    incoming: Option<(OpCode, Payload)>,
    /// Whether a fragmented message has begun and its last frame has not arrived yet.
    is_fragmented: bool,
    /// Set when the peer has closed the WebSocket or violated the protocol.
    end: Option<Result<(), &'static str>>,
    has_pong: bool,

    /// Encoded frames, of which the first `written` bytes are on the socket.
    frames: Vec<u8>,
    written: usize,
    /// The unframed rest of a payload that is larger than one write. No other frame may be sent
    /// before it is complete.
    outgoing: Payload,
    /// Only the last ping is answered (section 5.5.3), so a flood of them takes no memory.
    pending_pong: Option<Vec<u8>>,
    is_ping_pending: bool,
    has_closed: bool,
}

/// The remaining length of a frame's payload, and its masking key.
#[derive(Default)]
struct Payload {
    left: u64,
    mask: Option<[u8; 4]>,
}

impl Payload {
    /// Returns how many of `available` bytes belong to this payload.
    fn len_within(&self, available: usize) -> usize {
        self.left.min(available as u64) as usize
    }

    /// Masks or unmasks the payload's next bytes, and counts them as consumed.
    fn apply_mask(&mut self, bytes: &mut [u8]) {
        self.left -= bytes.len() as u64;
        let Some(mask) = &mut self.mask else { return };
        let wide: [u8; 32] = std::array::from_fn(|index| mask[index % 4]);
        let apply =
            |bytes: &mut [u8]| bytes.iter_mut().zip(wide).for_each(|(byte, key)| *byte ^= key);
        let (blocks, rest) = bytes.as_chunks_mut::<32>();
        blocks.iter_mut().for_each(|block| apply(block));
        apply(rest);
        mask.rotate_left(rest.len() % 4);
    }
}

impl WebSocket {
    /// Creates the state for a WebSocket whose handshake is complete.
    pub fn new(role: Role) -> Self {
        Self {
            role,
            partial: Vec::new(),
            incoming: None,
            is_fragmented: false,
            end: None,
            has_pong: false,
            frames: Vec::new(),
            written: 0,
            outgoing: Payload::default(),
            pending_pong: None,
            is_ping_pending: false,
            has_closed: false,
        }
    }

    /// Returns whether the peer may still send data, or an error if it violated the protocol.
    pub fn is_open(&self) -> io::Result<bool> {
        match self.end {
            Some(Err(reason)) => Err(io::Error::new(ErrorKind::InvalidData, reason)),
            end => Ok(end.is_none()),
        }
    }

    /// Decodes received frames in place. It moves their payload to the start of `bytes`, and
    /// returns the payload's size.
    pub fn decode(&mut self, bytes: &mut [u8]) -> usize {
        let (mut at, mut kept) = (0, 0);
        while self.end.is_none() {
            let Some((opcode, payload)) = &mut self.incoming else {
                match self.read_header(&bytes[at..]) {
                    Ok(Some(size)) => at += size,
                    Ok(None) => break,
                    Err(reason) => self.end = Some(Err(reason)),
                }
                continue;
            };
            let part = at..at + payload.len_within(bytes.len() - at);
            at = part.end;
            payload.apply_mask(&mut bytes[part.clone()]);
            if let OpCode::Data(_) = opcode {
                bytes.copy_within(part.clone(), kept);
                kept += part.len();
            } else {
                self.partial.extend_from_slice(&bytes[part]);
            }
            if payload.left > 0 {
                break;
            } else if let Some((OpCode::Control(control), _)) = self.incoming.take() {
                self.on_control(control);
            }
        }
        kept
    }

    /// Parses a frame header, and returns how many of `bytes` it used. If the header is incomplete,
    /// it buffers all of `bytes` and returns `None`.
    fn read_header(&mut self, bytes: &[u8]) -> Result<Option<usize>, &'static str> {
        let known = self.partial.len();
        self.partial.extend_from_slice(&bytes[..bytes.len().min(MAX_HEADER)]);
        let mut cursor = Cursor::new(&self.partial);
        let parsed = FrameHeader::parse(&mut cursor).or(Err("a WebSocket opcode is unknown"))?;
        let Some((header, left)) = parsed else { return Ok(None) };
        let size = cursor.position() as usize - known;
        let FrameHeader { is_final, rsv1, rsv2, rsv3, opcode, mask } = header;
        if rsv1 || rsv2 || rsv3 {
            return Err("a WebSocket frame uses an extension that was not agreed");
        } else if mask.is_some() != (self.role == Role::Server) {
            return Err("WebSocket frames are masked by a client, and only by a client");
        } else if matches!(opcode, OpCode::Control(_)) && (!is_final || left > MAX_CONTROL_PAYLOAD)
        {
            return Err("a WebSocket control frame is split or too long");
        }
        if let OpCode::Data(data) = opcode {
            // Section 5.4 gives the order of a fragmented message's frames.
            if self.is_fragmented != (data == Data::Continue) {
                return Err("the frames of a WebSocket message are out of order");
            }
            self.is_fragmented = !is_final;
        }
        self.partial.clear();
        self.incoming = Some((opcode, Payload { left, mask }));
        Ok(Some(size))
    }

    fn on_control(&mut self, control: Control) {
        let payload = std::mem::take(&mut self.partial);
        match control {
            Control::Ping => self.pending_pong = Some(payload),
            Control::Pong => self.has_pong = true,
            Control::Close | Control::Reserved(_) => self.end = Some(Ok(())),
        }
    }

    /// Frames some of `output`, and returns the number of bytes taken.
    ///
    /// Each protocol frame whose end is marked in `output` becomes one WebSocket message, which is
    /// text if it is valid UTF-8. Unmarked output is cut into binary messages that are no larger
    /// than the peer accepts.
    pub fn stage(&mut self, output: &mut Output) -> usize {
        let before = output.remaining();
        let limit = output.max_frame_size().unwrap_or(MIN_STREAM_FRAME).min(MAX_STREAM_FRAME);
        self.frames.reserve((before + before / 16 + MAX_HEADER).min(STAGE_SIZE + MAX_HEADER));
        while output.has_remaining() && before - output.remaining() < STAGE_SIZE {
            if self.outgoing.left == 0 {
                let (kind, size) = match output.next_frame() {
                    Some(size) if output.starts_with_text(size) => (Data::Text, size),
                    size => (Data::Binary, size.unwrap_or(output.remaining().min(limit))),
                };
                self.begin(OpCode::Data(kind), size);
            }
            self.put((&mut *output).take(self.outgoing.len_within(STAGE_SIZE)));
        }
        before - output.remaining()
    }

    /// Frames some of `bytes` as binary messages, and says how many. The caller is a client library
    /// that does not report the peer's limit, so each message has a size that any peer accepts.
    pub(super) fn stage_bytes(&mut self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..bytes.len().min(STAGE_SIZE)];
        for chunk in bytes.chunks(MIN_STREAM_FRAME) {
            self.queue_frame(OpCode::Data(Data::Binary), chunk);
        }
        bytes.len()
    }

    /// Removes and returns the frames that have not been written yet.
    pub(super) fn take_frames(&mut self) -> Vec<u8> {
        self.frames.drain(..std::mem::take(&mut self.written));
        std::mem::take(&mut self.frames)
    }

    pub(super) fn buffered_size(&self) -> usize {
        self.frames.capacity()
    }

    pub(super) fn ping(&mut self) {
        self.is_ping_pending = true;
    }

    pub(super) fn take_pong(&mut self) -> bool {
        std::mem::take(&mut self.has_pong)
    }

    /// Queues a close frame, unless one was queued before or another frame is incomplete.
    pub fn close(&mut self) {
        if self.outgoing.left == 0 && !std::mem::replace(&mut self.has_closed, true) {
            let (code, reason) = match self.end {
                Some(Err(reason)) => (CloseCode::Protocol, reason),
                _ => (CloseCode::Normal, ""),
            };
            let payload = [&u16::from(code).to_be_bytes(), reason.as_bytes()].concat();
            self.queue_frame(OpCode::Control(Control::Close), &payload);
        }
    }

    pub(super) fn is_sending(&self) -> bool {
        !self.frames.is_empty() || self.has_pending_control()
    }

    fn has_pending_control(&self) -> bool {
        (self.is_ping_pending || self.pending_pong.is_some())
            && self.outgoing.left == 0
            && !self.has_closed
    }

    /// Writes all queued frames to `socket`.
    pub fn poll_drain(
        &mut self,
        socket: &mut (impl AsyncWrite + Unpin),
        task: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.is_sending() {
            if self.frames.is_empty() {
                self.stage_control();
            }
            match ready!(Pin::new(&mut *socket).poll_write(task, &self.frames[self.written..]))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
            if self.written == self.frames.len() {
                (self.frames, self.written) = (Vec::new(), 0);
            }
        }
        Poll::Ready(Ok(()))
    }

    fn stage_control(&mut self) {
        if let Some(payload) = self.pending_pong.take() {
            self.queue_frame(OpCode::Control(Control::Pong), &payload);
        }
        if std::mem::take(&mut self.is_ping_pending) {
            self.queue_frame(OpCode::Control(Control::Ping), &[]);
        }
    }

    fn queue_frame(&mut self, opcode: OpCode, payload: &[u8]) {
        self.begin(opcode, payload.len());
        self.put(payload);
    }

    fn begin(&mut self, opcode: OpCode, size: usize) {
        let mask = (self.role == Role::Client).then(rand::random);
        let header = FrameHeader { opcode, mask, ..FrameHeader::default() };
        header
            .format(size as u64, &mut self.frames)
            .expect("writing a header to a Vec cannot fail");
        self.outgoing = Payload { left: size as u64, mask };
    }

    fn put(&mut self, payload: impl Buf) {
        let start = self.frames.len();
        self.frames.put(payload);
        self.outgoing.apply_mask(&mut self.frames[start..]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tungstenite::Message;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn another_implementations_messages_are_one_stream_however_they_are_cut(
            payloads in vec(vec(any::<u8>(), 0..300), 0..8),
            step in 1..200usize,
        ) {
            let wire = Cursor::new(Vec::new());
            let mut peer = tungstenite::WebSocket::from_raw_socket(wire, Role::Client, None);
            for payload in &payloads {
                peer.send(Message::binary(payload.clone())).unwrap();
                peer.send(Message::Ping("ping".into())).unwrap();
            }
            let (mut websocket, mut read) = (WebSocket::new(Role::Server), Vec::new());
            for chunk in peer.get_mut().get_mut().chunks_mut(step) {
                let size = websocket.decode(chunk);
                read.extend_from_slice(&chunk[..size]);
            }
            prop_assert_eq!(read, payloads.concat());
            prop_assert_eq!(websocket.pending_pong, payloads.first().map(|_| b"ping".to_vec()));
        }

        #[test]
        fn any_bytes_give_no_more_payload_than_they_are(mut bytes in vec(any::<u8>(), 0..64)) {
            prop_assert!(WebSocket::new(Role::Server).decode(&mut bytes) <= bytes.len());
        }
    }

    #[test]
    fn a_stream_is_cut_into_messages_that_the_peer_accepts() {
        let stream: Vec<u8> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
        let largest_message = |websocket: WebSocket| {
            let wire = Cursor::new(websocket.frames);
            let mut peer = tungstenite::WebSocket::from_raw_socket(wire, Role::Server, None);
            let messages = std::iter::from_fn(|| peer.read().ok()).map(Message::into_data);
            let messages: Vec<_> = messages.collect();
            assert!(messages.concat() == stream);
            messages.iter().map(|message| message.len()).max()
        };
        for (limit, expected) in [(None, 512), (Some(4096), 4096), (Some(usize::MAX), 65_535)] {
            let (mut websocket, mut output) = (WebSocket::new(Role::Client), Output::default());
            limit.into_iter().for_each(|limit| output.set_max_frame_size(limit));
            // An idle connection releases its output's memory, and must keep the limit.
            output.release();
            output.frames().extend_from_slice(&stream);
            while websocket.stage(&mut output) > 0 {}
            assert_eq!(largest_message(websocket), Some(expected));
        }
        let (mut websocket, mut rest) = (WebSocket::new(Role::Client), &stream[..]);
        while !rest.is_empty() {
            rest = &rest[websocket.stage_bytes(rest)..];
        }
        assert_eq!(largest_message(websocket), Some(512));
    }

    #[test]
    fn only_an_unfinished_message_is_continued() {
        let [first, middle, last, whole, ping] = [0x02, 0x00, 0x80, 0x82, 0x89];
        let is_taken = |starts: &[u8]| {
            let mut websocket = WebSocket::new(Role::Client);
            websocket.decode(&mut starts.iter().flat_map(|start| [*start, 0]).collect::<Vec<_>>());
            websocket.is_open().is_ok()
        };
        assert!(is_taken(&[whole, first, ping, middle, last, whole]));
        assert!(!is_taken(&[whole, last]));
        assert!(!is_taken(&[first, whole]));
    }

    #[test]
    fn each_marked_frame_is_one_message_and_text_if_it_can_be() {
        let large = "é".repeat(STAGE_SIZE);
        let mut output = Output::default();
        output.track_frame_ends();
        for frame in [b"text", &b"\xff"[..], large.as_bytes(), b"\n"] {
            let frame = bytes::Bytes::copy_from_slice(frame);
            output.share(&frame, &frame);
            output.end_frame();
        }
        let mut websocket = WebSocket::new(Role::Client);
        while websocket.stage(&mut output) > 0 {}
        let wire = Cursor::new(websocket.frames);
        let mut peer = tungstenite::WebSocket::from_raw_socket(wire, Role::Server, None);
        let binary = Message::binary(&b"\xff"[..]);
        for expected in [Message::text("text"), binary, Message::text(large), Message::text("\n")] {
            assert_eq!(peer.read().unwrap(), expected);
        }
    }
}
