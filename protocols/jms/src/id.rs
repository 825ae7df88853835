//! Message ids: the one that the broker assigns, and those that senders choose.

use std::borrow::Cow;
use std::fmt;

use uuid::Uuid;

const BROKER_PREFIX: &str = "ID:ferrymq-";
const UUID: &str = "ID:AMQP_UUID:";
const ULONG: &str = "ID:AMQP_ULONG:";
const BINARY: &str = "ID:AMQP_BINARY:";
const STRING: &str = "ID:AMQP_STRING:";
const NO_PREFIX: &str = "ID:AMQP_NO_PREFIX:";

/// The id that the broker assigns to a message. It is unique across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId {
    /// Identifies the run of the broker that received the message.
    pub epoch: u64,
    /// A number that is unique within the epoch.
    pub serial: u64,
}

impl MessageId {
    /// Separates the broker's id from the sender's [`Id`] when one text holds both.
    pub const SEPARATOR: char = '/';

    /// The bits of a serial from this position up identify the node that assigned it.
    pub const NODE_SHIFT: u32 = 40;

    /// Returns the bits that identify the node that assigned this id. They are zero for a broker
    /// that is not part of a network.
    pub fn node(self) -> u64 {
        self.serial >> Self::NODE_SHIFT
    }

    /// Parses the text form of the broker's id. Also returns the text of the sender's id, if that
    /// is appended.
    pub fn parse(text: &str) -> Option<(Self, Option<&str>)> {
        let (epoch, rest) = text.strip_prefix(BROKER_PREFIX)?.split_once('-')?;
        let (serial, senders_id) = rest
            .split_once(Self::SEPARATOR)
            .map_or((rest, None), |(broker_id, id)| (broker_id, Some(id)));
        Some((Self { epoch: epoch.parse().ok()?, serial: serial.parse().ok()? }, senders_id))
    }

    /// Passes the text form to `write` in pieces, which is much faster than `Display`.
    #[inline]
    pub fn write(self, mut write: impl FnMut(&str)) {
        write("ID:");
        self.write_without_prefix(write);
    }

    /// Like [`Self::write`], but leaves out the `ID:` prefix that JMS requires of every id.
    #[inline(always)]
    pub fn write_without_prefix(self, mut write: impl FnMut(&str)) {
        let mut digits = itoa::Buffer::new();
        write(&BROKER_PREFIX["ID:".len()..]);
        write(digits.format(self.epoch));
        write("-");
        write(digits.format(self.serial));
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut result = Ok(());
        self.write(|piece| result = result.and_then(|()| f.write_str(piece)));
        result
    }
}

/// A message id or correlation id that a sender chose.
///
/// `Display` writes a string id as it is, and the other types with a prefix that preserves the
/// type.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants are AMQP's four types of id")]
pub enum Id<'a> {
    String(Cow<'a, str>),
    Uuid(Uuid),
    Ulong(u64),
    Binary(Cow<'a, [u8]>),
}

impl<'a> Id<'a> {
    /// Parses the text form. A [`MessageId`] with a sender's id appended parses as the sender's id,
    /// so a responder may copy either of them into its correlation id.
    pub fn from_text(text: Cow<'a, str>) -> Self {
        Self::from_prefixed(&text).unwrap_or(Self::String(text))
    }

    /// Like [`Self::from_text`], for text that may have come from [`Self::as_jms_message_id`].
    pub fn from_jms(text: Cow<'a, str>) -> Self {
        match text.strip_prefix(NO_PREFIX) {
            Some(id) => Self::String(id.to_owned().into()),
            None => Self::from_text(text),
        }
    }

    /// Parses a text form that has a prefix. Returns `None` if `text` is an ordinary string id.
    fn from_prefixed(text: &str) -> Option<Id<'static>> {
        match MessageId::parse(text) {
            Some((_, Some(senders_id))) => Self::from_typed(senders_id)
                .or_else(|| Some(Id::String(senders_id.to_owned().into()))),
            _ => Self::from_typed(text),
        }
    }

    fn from_typed(text: &str) -> Option<Id<'static>> {
        if let Some(string) = text.strip_prefix(STRING) {
            return Some(Id::String(string.to_owned().into()));
        }
        let id = if let Some(uuid) = text.strip_prefix(UUID) {
            Id::Uuid(uuid.parse().ok()?)
        } else if let Some(number) = text.strip_prefix(ULONG) {
            Id::Ulong(number.parse().ok()?)
        } else {
            Id::Binary(hex::decode(text.strip_prefix(BINARY)?).ok()?.into())
        };
        // A non-canonical spelling, such as a number with a leading zero, would change in a round
        // trip, so it stays a string.
        (id.to_string() == text).then_some(id)
    }

    /// Returns the text that a JMS client reports as `JMSMessageID`.
    pub fn as_jms_message_id(&self) -> Cow<'_, str> {
        match self {
            Self::String(text) if !text.starts_with("ID:") => format!("{NO_PREFIX}{text}").into(),
            _ => self.as_jms_correlation_id(),
        }
    }

    /// Returns the text that a JMS client reports as `JMSCorrelationID`.
    pub fn as_jms_correlation_id(&self) -> Cow<'_, str> {
        let reserved = [UUID, ULONG, BINARY, STRING, NO_PREFIX];
        match self {
            Self::String(text) if reserved.iter().any(|prefix| text.starts_with(prefix)) => {
                format!("{STRING}{text}").into()
            }
            Self::String(text) => Cow::Borrowed(text),
            _ => self.to_string().into(),
        }
    }
}

impl fmt::Display for Id<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::String(text) if Self::from_prefixed(text).is_some() => {
                write!(f, "{STRING}{text}")
            }
            Self::String(text) => f.write_str(text),
            Self::Uuid(uuid) => write!(f, "{UUID}{uuid}"),
            Self::Ulong(number) => write!(f, "{ULONG}{number}"),
            Self::Binary(bytes) => write!(f, "{BINARY}{}", hex::encode_upper(bytes)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_keeps_its_type_in_text_form_and_after_a_broker_id() {
        let broker_id = MessageId { epoch: 7, serial: 9 };
        for (id, text) in [
            (Id::String("order/1".into()), "order/1"),
            (Id::Ulong(42), "ID:AMQP_ULONG:42"),
            (Id::Binary(b"\x00\xab".into()), "ID:AMQP_BINARY:00AB"),
            (Id::Uuid(Uuid::from_u128(10)), "ID:AMQP_UUID:00000000-0000-0000-0000-00000000000a"),
            (Id::String("ID:AMQP_ULONG:42".into()), "ID:AMQP_STRING:ID:AMQP_ULONG:42"),
            (Id::String("ID:AMQP_ULONG:042".into()), "ID:AMQP_ULONG:042"),
            (Id::String("ID:ferrymq-1-2".into()), "ID:ferrymq-1-2"),
            (Id::String("ID:ferrymq-1-2/x".into()), "ID:AMQP_STRING:ID:ferrymq-1-2/x"),
        ] {
            assert_eq!(id.to_string(), text);
            assert_eq!(Id::from_text(text.into()), id);
            let combined = format!("{broker_id}{}{id}", MessageId::SEPARATOR);
            assert_eq!(MessageId::parse(&combined), Some((broker_id, Some(text))));
            assert_eq!(Id::from_text(combined.into()), id);
        }
    }
}
