//! Resolves a selector's identifiers to headers, properties and annotations.

use crate::heap;

/// The header or property that an identifier refers to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Variable {
    Header(Header),
    Property(Box<str>),
    Alias(Box<Alias>),
}

/// An identifier that a sender may use for a property, and that also has a meaning in the broker.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Alias {
    pub(super) name: Box<str>,
    pub(super) meaning: Meaning,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Meaning {
    /// The STOMP name of a header. A property of that name takes precedence.
    Header(Header),
    /// A value that the broker has added. It takes precedence, so that a sender cannot forge it.
    Added(Added),
    /// The AMQP message annotation whose name follows [`ANNOTATION_PREFIX`]. A property with the
    /// whole name takes precedence.
    Annotation,
}

/// What the broker adds to a message that it moves, such as a dead letter.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Added {
    Reason,
    /// The address of the original destination.
    Origin,
    /// The name of the original destination, without a prefix.
    OriginName,
    OriginalExpiry,
    OriginalId,
}

/// The prefix with which Artemis's selectors name a message annotation.
pub(super) const ANNOTATION_PREFIX: &str = "m.";

impl Meaning {
    fn of(name: &str) -> Option<Self> {
        Some(match name {
            "amqp-message-id" => Self::Header(Header::SenderId),
            "content-encoding" => Self::Header(Header::ContentEncoding),
            "content-type" => Self::Header(Header::ContentType),
            "correlation-id" => Self::Header(Header::CorrelationId),
            "reply-to" => Self::Header(Header::ReplyTo),
            "dead-letter-reason"
            | "deadLetterReason"
            | "dlqDeliveryFailureCause"
            | "m.x-opt-dead-letter-reason" => Self::Added(Added::Reason),
            "original-destination" | "originalDestination" | "m.x-opt-original-destination" => {
                Self::Added(Added::Origin)
            }
            "_AMQ_ORIG_ADDRESS" | "m.x-opt-ORIG-ADDRESS" => Self::Added(Added::OriginName),
            "original-expires" | "m.x-opt-original-expiry" => Self::Added(Added::OriginalExpiry),
            "original-message-id" | "m.x-opt-original-message-id" => Self::Added(Added::OriginalId),
            _ => name.starts_with(ANNOTATION_PREFIX).then_some(Self::Annotation)?,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Header {
    DeliveryMode,
    Durability,
    Priority,
    Timestamp,
    Expiration,
    Redelivered,
    DeliveryCount,
    Destination,
    Size,
    MessageId,
    CorrelationId,
    Type,
    ReplyTo,
    UserId,
    GroupId,
    GroupSequence,
    SenderId,
    ContentType,
    ContentEncoding,
}

impl Variable {
    /// Resolves an identifier. The names that begin with `AMQ` come from Artemis.
    pub(super) fn named(name: &str) -> Self {
        Self::Header(match name {
            "JMSDeliveryMode" => Header::DeliveryMode,
            "AMQDurable" => Header::Durability,
            "JMSPriority" | "AMQPriority" => Header::Priority,
            "JMSTimestamp" | "AMQTimestamp" => Header::Timestamp,
            "JMSExpiration" | "AMQExpiration" => Header::Expiration,
            "JMSRedelivered" => Header::Redelivered,
            "JMSXDeliveryCount" => Header::DeliveryCount,
            "JMSDestination" | "AMQAddress" => Header::Destination,
            "AMQSize" => Header::Size,
            // Artemis's "user id" is the message id that the sender chose.
            "JMSMessageID" | "AMQUserID" => Header::MessageId,
            "JMSCorrelationID" => Header::CorrelationId,
            "JMSType" => Header::Type,
            "JMSReplyTo" => Header::ReplyTo,
            "JMSXUserID" => Header::UserId,
            "JMSXGroupID" | "AMQGroupID" => Header::GroupId,
            "JMSXGroupSeq" => Header::GroupSequence,
            _ => {
                return match Meaning::of(name) {
                    Some(meaning) => Self::Alias(Box::new(Alias { name: name.into(), meaning })),
                    None => Self::Property(name.into()),
                };
            }
        })
    }

    pub(super) fn heap_size(&self) -> usize {
        match self {
            Self::Header(_) => 0,
            Self::Property(name) => heap::allocation(name.len()),
            Self::Alias(alias) => heap::boxed::<Alias>() + heap::allocation(alias.name.len()),
        }
    }

    pub(super) fn may_be_boolean(&self) -> bool {
        matches!(self, Self::Property(_) | Self::Alias(_) | Self::Header(Header::Redelivered))
    }
}
