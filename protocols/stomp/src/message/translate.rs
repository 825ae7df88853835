//! The sender's headers in a `MESSAGE`: copied from a `SEND`, or else made from the model.

use ferrymq_jms::{Address, Fields, Kind, Message, ReplyTo};

use super::format::Sent;
use super::known::{Known, Role};
use super::properties;
use crate::Dialect;
use crate::frame::Writer;

/// Adds the headers of a `SEND`, with those about its body only if that goes out as it came.
#[inline]
pub(super) fn copy(frame: &mut Writer<'_>, message: &Message, sent: &Sent<'_>, with_body: bool) {
    let broker_annotations = message.broker_annotations();
    let user = broker_annotations.and_then(|broker_annotations| broker_annotations.user.as_deref());
    if let Some(user) = user {
        frame.header(Known::UserId.name(), user);
    }
    if let Some(runs) = sent.notes.runs
        && with_body
        && broker_annotations.is_none_or(|it| it.reply_to.is_none() && it.content_type.is_none())
    {
        for run in runs.ranges() {
            frame.verbatim(&sent.frame[run]);
        }
        return;
    }
    let reply_to =
        broker_annotations.and_then(|broker_annotations| broker_annotations.reply_to.as_ref());
    if let Some(reply_to) = reply_to {
        frame.display(Known::ReplyTo.name(), reply_to);
    }
    if let Some(content_type) = broker_annotations.and_then(|a| a.content_type.as_ref()) {
        frame.header(Known::ContentType.name(), content_type);
    }
    for header in sent.head().headers() {
        let forwarded = Known::named(header.raw_name()).is_none_or(|known| match known.role() {
            Role::Frame => false,
            Role::Field if known == Known::UserId => user.is_none(),
            Role::Field => known != Known::ReplyTo || reply_to.is_none(),
            Role::Body => with_body,
        });
        if forwarded {
            frame.header(&header.name(), &header.value());
        }
    }
}

/// Adds the JMS headers and properties of a message in another format, but for its content type.
pub(super) fn from_model(
    frame: &mut Writer<'_>,
    message: &Message,
    fields: &Fields<'_>,
    dialect: Dialect,
) {
    for (header, id) in
        [(Known::SendersId, &fields.message_id), (Known::CorrelationId, &fields.correlation_id)]
    {
        if let Some(id) = id {
            frame.display(header.name(), id);
        }
    }
    if let Some(reply_to) = &fields.reply_to {
        match spelled_out(reply_to, dialect) {
            Some(address) => frame.display(Known::ReplyTo.name(), address),
            None => frame.header(Known::ReplyTo.name(), &reply_to.address),
        };
    }
    for (header, text) in [
        (Known::Subject, &fields.subject),
        (Known::ContentEncoding, &fields.content_encoding),
        (Known::UserId, &fields.user_id),
        (Known::GroupId, &fields.group_id),
    ] {
        if let Some(text) = text {
            frame.header(header.name(), text);
        }
    }
    if let Some(sequence) = fields.group_sequence {
        frame.number(Known::GroupSequence.name(), sequence);
    }
    properties::write(frame, message);
}

/// The full address for a bare name that a `SEND` might take for another kind of destination.
fn spelled_out(reply_to: &ReplyTo<'_>, dialect: Dialect) -> Option<Address> {
    let kind = reply_to.kind.or((dialect == Dialect::Artemis).then_some(Kind::Queue))?;
    Address::is_bare(&reply_to.address)
        .then(|| Address::parse(&reply_to.address, |_| kind).ok())
        .flatten()
}
