//! Splits a byte stream into frames, however the stream is fragmented.

use std::task::Poll;

use bytes::{Buf, Bytes, BytesMut};
use ferrymq_jms::heap::{self, HeapSize};
use ferrymq_jms::{Condition, PartialMessage, Refusal, Spool};

use super::type_code;

/// The size of the length that precedes each frame.
const PREFIX: usize = 4;

/// An incomplete message is moved to the spool once this many of its bytes have arrived.
const SPOOL_THRESHOLD: usize = 256 << 10;

/// The number of bytes that are kept of a refused message. They hold its ids and its destination.
const HEAD_SIZE: usize = 16 << 10;

/// What a [`Decoder`] finds in the stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// A frame's type code and fields. It is never empty.
    Whole(Bytes),
    /// A message that was skipped. A client that uses the loose encoding does not check the size of
    /// what it sends, so the message is answered and the connection stays open.
    Refused {
        /// The start of the frame, from its type code.
        head: Bytes,
        /// The size of the whole frame.
        size: usize,
        /// The reason why the message was skipped.
        refusal: Refusal,
    },
}

/// Splits a byte stream into [`Frame`]s. It allocates nothing for bytes that have not arrived.
#[derive(Debug)]
pub struct Decoder {
    max_command_size: usize,
    max_message_size: usize,
    large: Option<Box<LargeMessage>>,
}

/// A message that is being moved out of the input as it arrives.
#[derive(Debug)]
struct LargeMessage {
    head: Bytes,
    size: usize,
    /// The number of bytes that have yet to arrive.
    missing: usize,
    /// Where the bytes go, or the reason why they are discarded.
    sink: Result<Box<dyn PartialMessage>, Refusal>,
}

impl Decoder {
    /// Creates a decoder with one size limit for the frames that hold a message, and one for the
    /// others.
    pub fn new(max_command_size: usize, max_message_size: usize) -> Self {
        Self { max_command_size, max_message_size, large: None }
    }

    /// Replaces the limits, from the next frame on.
    pub fn set_limits(&mut self, max_command_size: usize, max_message_size: usize) {
        (self.max_command_size, self.max_message_size) = (max_command_size, max_message_size);
    }

    /// Removes the next frame from `input`. Call this until it returns `None`. After an error, the
    /// rest of the stream cannot be decoded.
    #[inline]
    pub fn decode(
        &mut self,
        input: &mut BytesMut,
        spool: &mut dyn Spool,
    ) -> Result<Option<Frame>, Refusal> {
        if self.large.is_some() {
            return Ok(self.continue_large(input));
        }
        let Some((prefix, arrived)) = input.split_first_chunk::<PREFIX>() else { return Ok(None) };
        let size = u32::from_be_bytes(*prefix) as usize;
        if size == 0 || size > i32::MAX as usize {
            return Err(Condition::Malformed.because("an OpenWire frame has no positive length"));
        }
        let Some(&code) = arrived.first() else { return Ok(None) };
        let holds_message = type_code::is_message(code) || code == type_code::MESSAGE_DISPATCH;
        let limit = if holds_message { self.max_message_size } else { self.max_command_size };
        if size <= limit && size <= arrived.len() {
            input.advance(PREFIX);
            return Ok(Some(Frame::Whole(input.split_to(size).freeze())));
        }
        let sink = if size <= limit {
            if !holds_message || arrived.len() < SPOOL_THRESHOLD {
                return Ok(None);
            }
            Ok(spool.begin(Some(size)))
        } else if !type_code::is_message(code) {
            return Err(too_large("command", size, limit));
        } else if arrived.len() < size.min(HEAD_SIZE) {
            return Ok(None);
        } else {
            Err(too_large("message", size, limit))
        };
        let head = Bytes::copy_from_slice(&arrived[..size.min(HEAD_SIZE)]);
        self.large = Some(Box::new(LargeMessage { head, size, missing: size, sink }));
        input.advance(PREFIX);
        Ok(self.continue_large(input))
    }

    /// Moves the bytes of the large message out of `input`. Returns its frame once the message is
    /// complete and the spool has handed it back.
    #[cold]
    fn continue_large(&mut self, input: &mut BytesMut) -> Option<Frame> {
        let large = self.large.as_mut()?;
        let count = large.missing.min(input.len());
        if let (Ok(partial), 1..) = (&mut large.sink, count) {
            partial.append(&input[..count]);
        }
        input.advance(count);
        large.missing -= count;
        let result = match &mut large.sink {
            _ if large.missing > 0 => return None,
            Ok(partial) => match partial.finish() {
                Poll::Ready(result) => result,
                Poll::Pending => return None,
            },
            Err(refusal) => Err(refusal.clone()),
        };
        let LargeMessage { head, size, .. } = *self.large.take()?;
        Some(result.map_or_else(|refusal| Frame::Refused { head, size, refusal }, Frame::Whole))
    }
}

impl HeapSize for Decoder {
    #[inline]
    fn heap_size(&self) -> usize {
        self.large.as_ref().map_or(0, |_| heap::boxed::<LargeMessage>() + HEAD_SIZE)
    }
}

fn too_large(what: &str, size: usize, limit: usize) -> Refusal {
    Condition::TooLarge.because(format!("a {what} of {size} bytes passes the limit of {limit}"))
}
