//! The ids of connections, sessions, producers, consumers, transactions and messages. The client
//! chooses them all.

use std::fmt;

use super::field::{object, object_type, optional};
use super::{Decode, DecodeError, Encode, Parsed, Structure, Text, Version, decode, type_code};

/// Defines ids from their type codes and their parts in wire order.
macro_rules! ids {
    ($(
        $(#[$doc:meta])* $name:ident = $code:ident { $($(#[$part_doc:meta])* $part:ident: $type:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name<'a> {
            $($(#[$part_doc])* pub $part: $type,)*
        }

        impl<'a> Decode<'a> for $name<'a> {
            #[inline(always)]
            fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
                let (input, ($($part,)*)) = object(type_code::$code, decode)(input)?;
                Ok((input, Self { $($part),* }))
            }
        }

        impl Encode for $name<'_> {
            #[inline(always)]
            fn encode(&self, out: &mut Vec<u8>) {
                (true, type_code::$code, $(self.$part),*).encode(out);
            }
        }
    )*};
}

ids! {
    /// Identifies a client's connection. It stays the same when the client fails over.
    ConnectionId = CONNECTION_ID {
        /// The id.
        value: Text<'a>,
    }

    /// Identifies a broker.
    BrokerId = BROKER_ID {
        /// The id.
        value: Text<'a>,
    }

    /// Identifies a JMS session.
    SessionId = SESSION_ID {
        /// The id of the connection.
        connection: Text<'a>,
        /// The session's number within the connection.
        value: i64,
    }

    /// Identifies a producer.
    ProducerId = PRODUCER_ID {
        /// The id of the connection.
        connection: Text<'a>,
        /// The producer's number within the session.
        value: i64,
        /// The session's number within the connection.
        session: i64,
    }

    /// Identifies a consumer.
    ConsumerId = CONSUMER_ID {
        /// The id of the connection.
        connection: Text<'a>,
        /// The session's number within the connection.
        session: i64,
        /// The consumer's number within the session.
        value: i64,
    }

    /// Identifies a branch of an XA transaction.
    Xid = XA_TRANSACTION_ID {
        /// The transaction manager's number for the format of the other two parts.
        format: i32,
        /// The global transaction id.
        global: Option<&'a [u8]>,
        /// The branch qualifier.
        branch: Option<&'a [u8]>,
    }
}

/// Identifies anything that a client can close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant holds the id of what it names")]
pub enum ObjectId<'a> {
    Connection(ConnectionId<'a>),
    Session(SessionId<'a>),
    Producer(ProducerId<'a>),
    Consumer(ConsumerId<'a>),
}

impl<'a> Decode<'a> for ObjectId<'a> {
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        use nom::Parser;
        match object_type(input)?.1 {
            type_code::CONNECTION_ID => decode.map(Self::Connection).parse(input),
            type_code::SESSION_ID => decode.map(Self::Session).parse(input),
            type_code::PRODUCER_ID => decode.map(Self::Producer).parse(input),
            type_code::CONSUMER_ID => decode.map(Self::Consumer).parse(input),
            other => DecodeError::UnexpectedType(other).fail(),
        }
    }
}

impl Encode for ObjectId<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Connection(id) => id.encode(out),
            Self::Session(id) => id.encode(out),
            Self::Producer(id) => id.encode(out),
            Self::Consumer(id) => id.encode(out),
        }
    }
}

/// Identifies a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TransactionId<'a> {
    /// The transaction of one JMS session, by its number within the connection.
    Local(i64, ConnectionId<'a>),
    /// A branch of an XA transaction.
    Xa(Xid<'a>),
}

impl<'a> Decode<'a> for TransactionId<'a> {
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        match object_type(input)? {
            (fields, type_code::LOCAL_TRANSACTION_ID) => {
                let (rest, (value, connection)) = decode(fields)?;
                Ok((rest, Self::Local(value, connection)))
            }
            _ => Xid::decode(input).map(|(rest, xid)| (rest, Self::Xa(xid))),
        }
    }
}

impl Encode for TransactionId<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Local(value, connection) => {
                (true, type_code::LOCAL_TRANSACTION_ID, value, connection).encode(out);
            }
            Self::Xa(xid) => xid.encode(out),
        }
    }
}

/// Identifies a message. Clients compare only the producer and its sequence number. `Display` writes
/// what the Java client gives as `JMSMessageID`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageId<'a> {
    /// The text that a program sees as `JMSMessageID`, in place of the producer and sequence number.
    /// Version 9 does not have it.
    pub text: Option<Text<'a>>,
    /// The producer of the message.
    pub producer: ProducerId<'a>,
    /// The producer's number for the message.
    pub sequence: i64,
    /// The broker's number for one dispatch of the message. A client repeats it in its
    /// acknowledgements, and when it closes a consumer.
    pub broker_sequence: i64,
}

impl<'a> Structure<'a> for MessageId<'a> {
    #[inline(always)]
    fn parse(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        let (input, ()) = object(type_code::MESSAGE_ID, |fields| Ok((fields, ())))(input)?;
        let (input, text) = if version.has_v10_fields() { decode(input)? } else { (input, None) };
        let (input, (producer, sequence, broker_sequence)) = decode(input)?;
        Ok((input, Self { text, producer, sequence, broker_sequence }))
    }

    #[inline(always)]
    fn write(&self, version: Version, out: &mut Vec<u8>) {
        (true, type_code::MESSAGE_ID).encode(out);
        if version.has_v10_fields() {
            self.text.encode(out);
        }
        (self.producer, self.sequence, self.broker_sequence).encode(out);
    }
}

impl<'a> Structure<'a> for Option<MessageId<'a>> {
    #[inline(always)]
    fn parse(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        optional(|input| MessageId::parse(input, version))(input)
    }

    #[inline]
    fn write(&self, version: Version, out: &mut Vec<u8>) {
        match self {
            Some(id) => id.write(version, out),
            None => false.encode(out),
        }
    }
}

impl fmt::Display for MessageId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ProducerId { connection, session, value } = self.producer;
        match self.text.map(Text::decoded) {
            Some(text) if text.starts_with("ID:") => f.write_str(&text),
            Some(text) => write!(f, "ID:{text}"),
            None => write!(f, "{}:{session}:{value}:{}", connection.decoded(), self.sequence),
        }
    }
}
