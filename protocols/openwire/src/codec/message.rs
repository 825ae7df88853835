//! A message, and the frame in which the broker dispatches one to a consumer.
#![expect(missing_docs, reason = "a field without a comment is that of the Java class")]

use bytes::Bytes;
use ferrymq_jms::Output;

use super::command::{BrokerPath, DestinationInfo};
use super::field::{object_type, optional};
use super::structure::structures;
use super::{
    CommandHeader, ConsumerId, Decode, DecodeError, Encode, MessageId, Parsed, ProducerId,
    Structure, Text, TransactionId, Version, WireDestination, decode, length_prefixed, type_code,
};

/// Content below this size is always copied to the output.
const MIN_SHARED_CONTENT: usize = 2048;

/// A message with any type of body. Its encoding begins with the type code.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WireMessage<'a> {
    /// The type code, which gives the type of the body.
    pub type_code: u8,
    pub header: CommandHeader,
    pub head: MessageHead<'a>,
    /// The encoded body.
    pub content: Option<&'a [u8]>,
    pub tail: MessageTail<'a>,
}

structures! {
    /// The fields of a message that precede its content.
    #[derive(Default)]
    MessageHead<'a> {
        producer_id: Option<ProducerId<'a>>,
        destination: WireDestination<'a>,
        transaction_id: Option<TransactionId<'a>>,
        original_destination: Option<WireDestination<'a>>,
        message_id: MessageId<'a>,
        original_transaction_id: Option<TransactionId<'a>>,
        group_id: Option<Text<'a>>,
        group_sequence: i32,
        correlation_id: Option<Text<'a>>,
        persistent: bool,
        expiration: i64,
        priority: i8,
        reply_to: Option<WireDestination<'a>>,
        timestamp: i64,
        jms_type: Option<Text<'a>>,
    }

    /// The fields of a message that follow its content.
    #[derive(Default)]
    MessageTail<'a> {
        /// A [primitive map](super::primitive).
        properties: Option<&'a [u8]>,
        /// What an advisory announces.
        data_structure: Option<Box<DestinationInfo<'a>>>,
        target_consumer_id: Option<ConsumerId<'a>>,
        /// Whether the content is a zlib stream.
        compressed: bool,
        redelivery_counter: i32,
        broker_path: BrokerPath<'a>,
        arrival: i64,
        user_id: Option<Text<'a>>,
        received_by_df_bridge: bool,
        droppable: bool,
        cluster: BrokerPath<'a>,
        broker_in_time: i64,
        broker_out_time: i64,
        group_first_for_consumer: bool where has_v10_fields,
    }
}

impl WireMessage<'_> {
    /// Appends the frame in which a client sends the message.
    pub fn write_frame(&self, version: Version, out: &mut Vec<u8>) {
        length_prefixed(out, |out| self.write(version, out));
    }
}

impl<'a> Structure<'a> for WireMessage<'a> {
    #[inline(always)]
    fn parse(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        let (input, (type_code, header)) = decode(input)?;
        if type_code == type_code::BLOB_MESSAGE {
            return DecodeError::Blob.fail();
        } else if !type_code::is_message(type_code) {
            return DecodeError::UnexpectedType(type_code).fail();
        }
        let (input, head) = MessageHead::parse(input, version)?;
        let (input, content) = decode(input)?;
        let (input, tail) = MessageTail::parse(input, version)?;
        Ok((input, Self { type_code, header, head, content, tail }))
    }

    fn write(&self, version: Version, out: &mut Vec<u8>) {
        (self.type_code, self.header).encode(out);
        self.head.write(version, out);
        self.content.encode(out);
        self.tail.write(version, out);
    }
}

/// A command that is nested in a message has a header of its own, which means nothing.
impl<'a> Decode<'a> for Box<DestinationInfo<'a>> {
    #[cold]
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        match object_type(input)? {
            (fields, type_code::DESTINATION_INFO) => {
                let (fields, _) = CommandHeader::decode(fields)?;
                DestinationInfo::parse(fields, Version::MAX).map(|(rest, info)| (rest, info.into()))
            }
            (_, other) => DecodeError::UnexpectedType(other).fail(),
        }
    }
}

impl Encode for Box<DestinationInfo<'_>> {
    #[cold]
    fn encode(&self, out: &mut Vec<u8>) {
        (true, type_code::DESTINATION_INFO, CommandHeader::default()).encode(out);
        DestinationInfo::write(self, Version::MAX, out);
    }
}

/// The fields of a `MessageDispatch` that follow its [`CommandHeader`].
#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch<'a> {
    pub consumer_id: ConsumerId<'a>,
    /// The message. A dispatch without one ends a pull or a browser's enumeration.
    pub message: Option<WireMessage<'a>>,
    pub redelivery_counter: i32,
}

impl<'a> Dispatch<'a> {
    /// Parses the fields.
    #[inline]
    pub fn parse(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        let (input, (consumer_id, _)): (_, (_, Option<WireDestination<'_>>)) = decode(input)?;
        let message = |present: &'a [u8]| WireMessage::parse(bool::decode(present)?.0, version);
        let (input, message) = optional(message)(input)?;
        let (input, redelivery_counter) = decode(input)?;
        Ok((input, Self { consumer_id, message, redelivery_counter }))
    }

    /// Appends a dispatch that has no message.
    pub(crate) fn write_empty(consumer_id: ConsumerId<'_>, out: &mut Vec<u8>) {
        length_prefixed(out, |out| {
            let start = (type_code::MESSAGE_DISPATCH, CommandHeader::default(), consumer_id);
            (start, false, false, 0).encode(out);
        });
    }

    /// Appends a dispatch of `message`, whose content begins with `prefix` and is otherwise shared
    /// with `owner` if it is large.
    #[inline(always)]
    pub(crate) fn write(
        consumer_id: ConsumerId<'_>,
        message: &WireMessage<'_>,
        (prefix, owner): (&[u8], &Bytes),
        version: Version,
        output: &mut Output,
    ) {
        let WireMessage { type_code, head, content, tail, .. } = message;
        let (out, header) = (output.frames(), CommandHeader::default());
        let start = out.len();
        (0_u32, type_code::MESSAGE_DISPATCH, header, consumer_id, &head.destination).encode(out);
        (true, type_code, header).encode(out);
        head.write(version, out);
        content.map(|content| (true, (prefix.len() + content.len()) as u32)).encode(out);
        out.extend_from_slice(prefix);
        let (copied, shared) = match content.unwrap_or_default() {
            small if small.len() < MIN_SHARED_CONTENT => (small, &[][..]),
            large => (&[][..], large),
        };
        out.extend_from_slice(copied);
        let content_end = out.len();
        tail.write(version, out);
        tail.redelivery_counter.encode(out);
        let length = (out.len() + shared.len() - start - size_of::<u32>()) as u32;
        out[start..][..size_of::<u32>()].copy_from_slice(&length.to_be_bytes());
        if !shared.is_empty() {
            let rest = out.split_off(content_end);
            output.share(owner, shared);
            output.frames().extend_from_slice(&rest);
        }
    }
}
