//! Writes the sender's headers into an outgoing frame. They are copied from the `SEND`, or
//! converted if the message arrived over another protocol.

use ferrymq_jms::{Address, Fields, Kind, Message, ReplyTo};

use super::properties;
use super::reserved::{HeaderRole, ReservedHeader};
use super::send_frame::SendFrame;
use crate::frame::Writer;
use crate::{Dialect, queue_arguments};

/// Who reads a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Recipient {
    Subscriber,
    /// A bridge's remote broker. It gets no queue arguments, because it would declare its own queue
    /// with them.
    Broker,
}

impl Recipient {
    /// Returns whether the recipient gets the application property with this name.
    #[inline]
    pub(super) fn gets(self, name: &[u8]) -> bool {
        self == Self::Subscriber || !queue_arguments::may_declare(name)
    }

    /// Returns whether the recipient certainly gets all the properties of `send`.
    #[inline]
    fn gets_all_of(self, send: &SendFrame<'_>) -> bool {
        let head = &send.bytes[..send.bytes.len() - send.body().len()];
        self == Self::Subscriber || memchr::memmem::find(head, b"\nx-").is_none()
    }
}

/// Copies the forwarded headers of a `SEND`, and applies the broker's annotations. The headers that
/// describe the body are copied only if `with_body` is set.
#[inline]
pub(super) fn copy(
    frame: &mut Writer<'_>,
    message: &Message,
    send: &SendFrame<'_>,
    with_body: bool,
    recipient: Recipient,
) {
    let annotations = message.broker_annotations();
    let user = annotations.and_then(|annotations| annotations.user.as_deref());
    if let Some(user) = user {
        frame.header(ReservedHeader::UserId.name(), user);
    }
    if let Some(forwarded) = send.forwarded
        && with_body
        && recipient.gets_all_of(send)
        && annotations.is_none_or(|annotations| {
            annotations.reply_to.is_none() && annotations.content_type.is_none()
        })
    {
        for range in forwarded.ranges() {
            frame.verbatim(&send.bytes[range]);
        }
        return;
    }
    let reply_to = annotations.and_then(|annotations| annotations.reply_to.as_ref());
    if let Some(reply_to) = reply_to {
        frame.display(ReservedHeader::ReplyTo.name(), reply_to);
    }
    if let Some(content_type) =
        annotations.and_then(|annotations| annotations.content_type.as_ref())
    {
        frame.header(ReservedHeader::ContentType.name(), content_type);
    }
    for header in send.head().headers() {
        let forwarded =
            ReservedHeader::named(header.raw_name()).is_none_or(|reserved| match reserved.role() {
                HeaderRole::Frame => false,
                HeaderRole::Field if reserved == ReservedHeader::UserId => user.is_none(),
                HeaderRole::Field => reserved != ReservedHeader::ReplyTo || reply_to.is_none(),
                HeaderRole::Body => with_body,
            });
        let name = header.raw_name();
        if forwarded && !queue_arguments::is_argument(name) && recipient.gets(name) {
            let (name, value) = header.decoded_bytes();
            frame.header_bytes(&name, &value);
        }
    }
}

/// Writes the JMS headers and properties of a message that arrived over another protocol, except
/// for its content type.
pub(super) fn from_model(
    frame: &mut Writer<'_>,
    message: &Message,
    fields: &Fields<'_>,
    dialect: Dialect,
    recipient: Recipient,
) {
    for (header, id) in [
        (ReservedHeader::SendersId, &fields.message_id),
        (ReservedHeader::CorrelationId, &fields.correlation_id),
    ] {
        if let Some(id) = id {
            frame.display(header.name(), id);
        }
    }
    if let Some(reply_to) = &fields.reply_to {
        match qualified_reply_to(reply_to, dialect) {
            Some(address) => frame.display(ReservedHeader::ReplyTo.name(), address),
            None => frame.header(ReservedHeader::ReplyTo.name(), &reply_to.address),
        };
    }
    for (header, text) in [
        (ReservedHeader::Subject, &fields.subject),
        (ReservedHeader::ContentEncoding, &fields.content_encoding),
        (ReservedHeader::UserId, &fields.user_id),
        (ReservedHeader::GroupId, &fields.group_id),
    ] {
        if let Some(text) = text {
            frame.header(header.name(), text);
        }
    }
    if let Some(sequence) = fields.group_sequence {
        frame.number(ReservedHeader::GroupSequence.name(), sequence);
    }
    properties::write(frame, message, recipient);
}

/// Returns the full address for a `reply-to` without a prefix, if a `SEND` to the bare name might
/// reach a different kind of destination.
fn qualified_reply_to(reply_to: &ReplyTo<'_>, dialect: Dialect) -> Option<Address> {
    let kind = reply_to.kind.or((dialect == Dialect::Artemis).then_some(Kind::Queue))?;
    Address::is_bare(&reply_to.address)
        .then(|| Address::parse_with_options(&reply_to.address, |_| kind).ok())
        .flatten()
}
