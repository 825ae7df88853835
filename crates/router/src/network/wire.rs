//! The frames that nodes exchange, encoded with postcard. A variant is encoded as its index, so new
//! variants are only ever added at the end.

use bytes::Bytes;
use ferrymq_jms::{
    BodyType, Condition, Event, Formats, Headers, IncomingMessage, Limits, Message, Metadata,
    PeerBatch, Refusal, Timestamp,
};
use ferrymq_store::{self as store, DeliveryCounts, Interest, Seq};
use serde::{Deserialize, Serialize};

use super::NodeAddress;
use crate::queue::SelectorKey;

/// The protocol version. It is raised when a node of the previous version could no longer
/// understand this one.
pub(super) const VERSION: u32 = 2;

/// A batch of frames ends at about this size, so that most batches arrive in one read.
const BATCH_BYTES: usize = 64 << 10;
/// A message of this size or more is written from its own buffer instead of being copied into the
/// batch.
const ZERO_COPY_BYTES: usize = 16 << 10;

/// One frame of the protocol between nodes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum PeerFrame {
    /// The first frame of a link, with [`VERSION`].
    Version(u32),
    /// The second frame of a link.
    Hello(Box<Hello>),
    /// The stream id of the sender's store-and-forward queue. A new id means that the sequence
    /// numbers have restarted.
    Stream(u64),
    /// A message's sequence number and delivery counts. The frame is followed by the message's
    /// size, and by the message in the journal's format.
    Message(Seq, DeliveryCounts),
    /// The sender has safely received every message up to this sequence number, except those that
    /// it refused.
    Ack(Seq),
    /// The sender can never accept this message, for this reason.
    Refuse(Seq, String),
    /// The sender has consumers for a queue: a new demand id, the queue's name, and their selector.
    /// A name with a wildcard asks only for [`Self::MatchingQueue`] frames.
    AddDemand(u64, String, SelectorKey),
    /// A demand id, and how many messages may be forwarded for it in all.
    DemandLimit(u64, u64),
    /// A demand id, and how many messages were forwarded for it in all before this frame.
    Forwarded(u64, u64),
    /// The last consumer behind this demand id has detached.
    RemoveDemand(u64),
    /// The sender has a subscription with this interest.
    Subscribe(Interest),
    /// The sender's last subscription with this interest has ended.
    Unsubscribe(Interest),
    /// The sender has listed all its interests. Any others, known from an earlier link, have ended.
    SubscriptionsComplete,
    /// The sender is linked to the node of this name, which can be dialled at this address.
    KnownNode(String, NodeAddress),
    /// The sender has a queue of this name, which matches a wildcard that the receiver has sent in
    /// [`Self::AddDemand`].
    MatchingQueue(String),
}

/// How a node introduces itself.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) node: String,
    /// A number that differs between two runs, and between two brokers with the same name.
    pub(super) instance: u64,
    /// Without a host, the node is dialled at the address that its link comes from.
    pub(super) host: Option<String>,
    pub(super) port: u16,
    pub(super) message_size: u64,
}

/// Encodes frames and gathers them into batches.
#[derive(Default)]
pub(super) struct FrameWriter {
    head: Vec<u8>,
    batches: Vec<Event>,
}

impl FrameWriter {
    pub(super) fn write_frame(&mut self, frame: &PeerFrame) {
        store::serialize(frame, &mut self.head);
        if self.head.len() >= BATCH_BYTES {
            self.end_batch(None);
        }
    }

    #[inline]
    pub(super) fn write_message(&mut self, seq: Seq, counts: DeliveryCounts, message: &Message) {
        let (head, encoded) = (&mut self.head, message.encoded());
        head.reserve((BATCH_BYTES + ZERO_COPY_BYTES).saturating_sub(head.len()));
        store::serialize(&PeerFrame::Message(seq, counts), head);
        let start = head.len() + size_of::<u32>();
        head.resize(start, 0);
        store::write_preamble(message, &Default::default(), head);
        let size = u32::try_from(head.len() - start + encoded.len());
        let size = size.expect("limits keep a message under 4 GiB").to_le_bytes();
        head[start - size.len()..start].copy_from_slice(&size);
        if encoded.len() >= ZERO_COPY_BYTES {
            return self.end_batch(Some(encoded));
        }
        head.extend_from_slice(encoded);
        if head.len() >= BATCH_BYTES {
            self.end_batch(None);
        }
    }

    pub(super) fn finish(&mut self, events: &mut Vec<Event>) {
        if !self.head.is_empty() {
            self.end_batch(None);
        }
        events.append(&mut self.batches);
    }

    fn end_batch(&mut self, tail: Option<&Bytes>) {
        let head = std::mem::take(&mut self.head);
        let batch = match tail {
            Some(tail) => PeerBatch { head, tail: tail.clone() },
            None => PeerBatch { head: Vec::new(), tail: head.into() },
        };
        self.batches.push(Event::PeerBatch(batch.into()));
    }
}

/// Reads the next frame from the front of `batch`.
#[inline]
pub(super) fn read_frame(batch: &mut &[u8]) -> Result<PeerFrame, Refusal> {
    let frame;
    (frame, *batch) = postcard::take_from_bytes(batch).map_err(|_| malformed())?;
    Ok(frame)
}

/// Reads the encoded message that follows a [`PeerFrame::Message`].
#[inline]
pub(super) fn read_stored<'a>(batch: &mut &'a [u8]) -> Result<&'a [u8], Refusal> {
    let (size, rest) = batch.split_first_chunk().ok_or_else(malformed)?;
    let stored;
    (stored, *batch) =
        rest.split_at_checked(u32::from_le_bytes(*size) as usize).ok_or_else(malformed)?;
    Ok(stored)
}

/// Decodes a forwarded message and validates it as if a client had sent it. The body type, times
/// and annotations that the first node gave it are kept.
#[inline]
pub(super) fn decode_message(
    stored: Bytes,
    formats: Formats,
    limits: &Limits,
    now: Timestamp,
) -> Result<(IncomingMessage, Metadata), Refusal> {
    let unchecked = store::decode_with(stored, formats, |_, _| Some(Default::default()));
    let (IncomingMessage { format, encoded, headers, broker_annotations, .. }, metadata) =
        unchecked.ok_or_else(malformed)?;
    let checked = format.validate(encoded, limits, now)?;
    // A dialect or a policy on the first node may have chosen between text and bytes, but no other
    // body type.
    let is_octets =
        |headers: &Headers| matches!(headers.body_type, BodyType::Text | BodyType::Bytes);
    let may_differ = is_octets(&headers) && is_octets(&checked.headers);
    let body_type = if may_differ { headers.body_type } else { checked.headers.body_type };
    let (expires, deliver_at) = (headers.expires, headers.deliver_at);
    let headers =
        Headers { body_type, expires, deliver_at, is_delay_relative: false, ..checked.headers };
    let mut incoming = IncomingMessage { headers, broker_annotations, ..checked };
    if incoming
        .broker_annotations
        .as_ref()
        .is_some_and(|annotations| annotations.dead_letter.is_some())
    {
        // The subscription's id would mean a different subscription on this node.
        incoming.annotate().dead_letter.iter_mut().for_each(|letter| letter.subscription = None);
    }
    Ok((incoming, metadata))
}

pub(super) fn malformed() -> Refusal {
    Condition::Malformed.because("the other node sent a frame that this one cannot read")
}
