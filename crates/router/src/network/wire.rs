//! What nodes say to each other, in postcard's format. A variant is only ever added at the end.

use bytes::Bytes;
use ferrymq_jms::Formats;
use ferrymq_jms::{
    BodyType, Condition, Event, Headers, IncomingMessage, Limits, Message, Metadata, PeerBatch,
    Refusal, Timestamp,
};
use serde::{Deserialize, Serialize};

use super::NodeAddress;
use crate::queue::SelectorKey;
use ferrymq_store::{self as store, DeliveryCounts, Interest, Seq};

/// Raised when a node of the last version could no longer understand this one.
pub(super) const VERSION: u32 = 2;

/// A bundle ends at about this size, so that most arrive in one read.
const BUNDLE_SIZE: usize = 64 << 10;
/// From this size, a message is written from where it lies.
const SHARE_FROM: usize = 16 << 10;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum PeerFrame {
    /// Comes first, with [`VERSION`].
    Version(u32),
    /// Comes second.
    Hello(Box<Hello>),
    /// Names the outbox whose numbers follow. Another name means that they have started afresh.
    Stream(u64),
    /// A message's number and history. Its size, and itself as a journal holds it, follow.
    Message(Seq, DeliveryCounts),
    /// Every message up to this number is safe, unless it was refused.
    Have(Seq),
    /// This message can never be taken, for this reason.
    Refuse(Seq, String),
    /// Under this id, consumers want the messages of this queue that this selector chooses.
    Want(u64, String, SelectorKey),
    /// The want may have this many in all.
    Allow(u64, u64),
    /// The want has had this many in all, which came before this word.
    Sent(u64, u64),
    /// Its last consumer has left.
    Unwant(u64),
    Subscribe(Interest),
    Unsubscribe(Interest),
    /// Whatever was not subscribed to on this link is no longer of interest.
    Restated,
    /// The speaker is linked to this node, which may be dialled there.
    Knows(String, NodeAddress),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) node: String,
    /// Differs between two runs, and between two brokers with one name.
    pub(super) instance: u64,
    /// Without a host, it is dialled at the address that its link comes from.
    pub(super) host: Option<String>,
    pub(super) port: u16,
    pub(super) message_size: u64,
}

/// Gathers words into bundles.
#[derive(Default)]
pub(super) struct Speaker {
    head: Vec<u8>,
    bundles: Vec<Event>,
}

impl Speaker {
    pub(super) fn say(&mut self, word: &PeerFrame) {
        store::serialize(word, &mut self.head);
        if self.head.len() >= BUNDLE_SIZE {
            self.end_bundle(None);
        }
    }

    #[inline]
    pub(super) fn send(&mut self, seq: Seq, attempts: DeliveryCounts, message: &Message) {
        let (head, encoded) = (&mut self.head, message.encoded());
        head.reserve((BUNDLE_SIZE + SHARE_FROM).saturating_sub(head.len()));
        store::serialize(&PeerFrame::Message(seq, attempts), head);
        let start = head.len() + size_of::<u32>();
        head.resize(start, 0);
        store::write_preamble(message, &Default::default(), head);
        let size = u32::try_from(head.len() - start + encoded.len());
        let size = size.expect("limits keep a message under 4 GiB").to_le_bytes();
        head[start - size.len()..start].copy_from_slice(&size);
        if encoded.len() >= SHARE_FROM {
            return self.end_bundle(Some(encoded));
        }
        head.extend_from_slice(encoded);
        if head.len() >= BUNDLE_SIZE {
            self.end_bundle(None);
        }
    }

    pub(super) fn finish(&mut self, events: &mut Vec<Event>) {
        if !self.head.is_empty() {
            self.end_bundle(None);
        }
        events.append(&mut self.bundles);
    }

    fn end_bundle(&mut self, tail: Option<&Bytes>) {
        let head = std::mem::take(&mut self.head);
        let bundle = match tail {
            Some(tail) => PeerBatch { head, tail: tail.clone() },
            None => PeerBatch { head: Vec::new(), tail: head.into() },
        };
        self.bundles.push(Event::PeerBatch(bundle.into()));
    }
}

/// Takes the next word off the front of `bundle`.
#[inline]
pub(super) fn read_word(bundle: &mut &[u8]) -> Result<PeerFrame, Refusal> {
    let word;
    (word, *bundle) = postcard::take_from_bytes(bundle).map_err(|_| garbled())?;
    Ok(word)
}

/// Takes off what follows a [`PeerFrame::Message`].
#[inline]
pub(super) fn read_stored<'a>(bundle: &mut &'a [u8]) -> Result<&'a [u8], Refusal> {
    let (size, rest) = bundle.split_first_chunk().ok_or_else(garbled)?;
    let stored;
    (stored, *bundle) =
        rest.split_at_checked(u32::from_le_bytes(*size) as usize).ok_or_else(garbled)?;
    Ok(stored)
}

/// Validates a message as if a client had sent it, and keeps what its first node made of it.
#[inline]
pub(super) fn revive(
    stored: Bytes,
    formats: Formats,
    limits: &Limits,
    now: Timestamp,
) -> Result<(IncomingMessage, Metadata), Refusal> {
    let unchecked = store::decode_with(stored, formats, |_, _| Some(Default::default()));
    let (IncomingMessage { format, encoded, headers, broker_annotations, .. }, metadata) =
        unchecked.ok_or_else(garbled)?;
    let checked = format.validate(encoded, limits, now)?;
    // A dialect or a policy may have chosen between these two, and nothing else.
    let is_octets = |it: &Headers| matches!(it.body_type, BodyType::Text | BodyType::Bytes);
    let is_open = is_octets(&headers) && is_octets(&checked.headers);
    let body_type = if is_open { headers.body_type } else { checked.headers.body_type };
    let (expires, deliver_at) = (headers.expires, headers.deliver_at);
    let headers =
        Headers { body_type, expires, deliver_at, is_delay_relative: false, ..checked.headers };
    let mut incoming = IncomingMessage { headers, broker_annotations, ..checked };
    if incoming.broker_annotations.as_ref().is_some_and(|it| it.dead_letter.is_some()) {
        // That id would mean another subscription here.
        incoming.annotate().dead_letter.iter_mut().for_each(|letter| letter.subscription = None);
    }
    Ok((incoming, metadata))
}

pub(super) fn garbled() -> Refusal {
    Condition::Malformed.because("the other node said what this one cannot read")
}
