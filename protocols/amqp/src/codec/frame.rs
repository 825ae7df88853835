//! Protocol headers (section 2.2) and frames (section 2.3).

use nom::Parser;
use nom::number::complete::{be_u8, be_u16, be_u32};

use super::{Decode, DecodeError, Encode, Error, Item, condition};

/// The protocol header that starts the AMQP layer.
pub const AMQP_HEADER: [u8; 8] = *b"AMQP\x00\x01\x00\x00";
/// The protocol header that starts the SASL layer.
pub const SASL_HEADER: [u8; 8] = *b"AMQP\x03\x01\x00\x00";
/// The type of a frame that holds a [`Performative`](super::Performative).
pub const AMQP: u8 = 0;
/// The type of a frame that holds a step of the [SASL exchange](super::sasl).
pub const SASL: u8 = 1;
/// A frame with no body, which serves as a heartbeat.
pub const EMPTY: [u8; HEADER_SIZE] = [0, 0, 0, 8, 2, AMQP, 0, 0];
/// The frame size that every peer accepts.
pub const MIN_MAX_SIZE: u32 = 512;

const HEADER_SIZE: usize = 8;

/// One whole frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The size of the frame, including its header.
    pub size: usize,
    /// The frame type. Only [`AMQP`] and [`SASL`] are valid, but parsing does not check that.
    pub kind: u8,
    /// The sender's channel number for the session.
    pub channel: u16,
    /// The bytes after the header.
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Parses the frame at the start of `input`, or returns `None` if it is incomplete. A frame
    /// larger than `max_size` is refused as soon as its header has arrived.
    #[inline]
    pub fn parse(input: &'a [u8], max_size: usize) -> Result<Option<Self>, Error> {
        let mut header = (be_u32::<_, DecodeError>, be_u8, be_u8, be_u16);
        let Ok((_, (size, words, kind, channel))) = header.parse(input) else { return Ok(None) };
        let (size, offset) = (size as usize, 4 * usize::from(words));
        let description = if size > max_size {
            format!("a frame of {size} bytes is larger than the limit of {max_size}")
        } else if offset < HEADER_SIZE || offset > size {
            format!("the body of a frame of {size} bytes cannot start at byte {offset}")
        } else {
            return Ok(input.get(offset..size).map(|body| Self { size, kind, channel, body }));
        };
        Err(Error::new(condition::FRAMING_ERROR, description))
    }

    /// Returns a framing error unless the frame is of type `kind`.
    #[inline]
    pub(crate) fn expect_kind(&self, kind: u8) -> Result<(), Error> {
        if self.kind == kind {
            return Ok(());
        }
        let description =
            format!("a frame of type {} came in place of one of type {kind}", self.kind);
        Err(Error::new(condition::FRAMING_ERROR, description))
    }

    /// Decodes the body. Returns the performative and the payload that follows it.
    #[inline]
    pub fn decode<T: Decode<'a>>(&self) -> Result<(T, &'a [u8]), DecodeError> {
        let (payload, item) = Item::parse(self.body)?;
        Ok((T::decode(item)?, payload))
    }
}

/// Appends a frame, to which the caller must then append `payload_size` bytes of payload. Returns
/// the frame's size.
#[inline]
pub fn write(
    kind: u8,
    channel: u16,
    body: &impl Encode,
    payload_size: usize,
    out: &mut Vec<u8>,
) -> usize {
    let (start, [high, low]) = (out.len(), channel.to_be_bytes());
    out.extend_from_slice(&[0, 0, 0, 0, 2, kind, high, low]);
    body.encode(out);
    let size = out.len() - start + payload_size;
    out[start..start + 4].copy_from_slice(&(size as u32).to_be_bytes());
    size
}
