//! The ids of connections, sessions, producers, consumers, transactions and messages. The client
//! chooses them all. `Display` writes an id as the Java client does.

use std::borrow::Cow;
use std::fmt;
use std::hash::BuildHasher;

use ferrymq_jms::heap::{self, HeapSize};
use foldhash::quality::FixedState;

use super::field::object_type;
use super::{Decode, DecodeError, Encode, Parsed, Version, decode, object, type_code};

/// Defines an id that is only a name.
macro_rules! named_id {
    ($(#[$doc:meta])* $name:ident = $code:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name<'a>(pub Cow<'a, str>);

        impl $name<'_> {
            /// Returns an id that does not borrow from its frame.
            pub fn into_owned(self) -> $name<'static> {
                $name(self.0.into_owned().into())
            }
        }

        impl<'a> Decode<'a> for $name<'a> {
            #[inline]
            fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
                object(type_code::$code, decode)(input).map(|(rest, name)| (rest, Self(name)))
            }
        }

        impl Encode for $name<'_> {
            fn encode(&self, out: &mut Vec<u8>) {
                (true, type_code::$code, &self.0).encode(out);
            }
        }

        impl fmt::Display for $name<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl HeapSize for $name<'_> {
            fn heap_size(&self) -> usize {
                heap::allocation(self.0.len())
            }
        }
    };
}

/// Defines an id within a connection. Its numbers are listed in their order on the wire.
macro_rules! numbered_id {
    (
        $(#[$doc:meta])* $name:ident = $code:ident, $text:literal,
        { $($(#[$number_doc:meta])* $number:ident,)* }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name<'a> {
            /// The id of the connection.
            pub connection: Cow<'a, str>,
            $($(#[$number_doc])* pub $number: i64,)*
        }

        impl $name<'_> {
            /// Returns an id that does not borrow from its frame.
            pub fn into_owned(self) -> $name<'static> {
                $name { connection: self.connection.into_owned().into(), $($number: self.$number),* }
            }
        }

        impl<'a> Decode<'a> for $name<'a> {
            #[inline]
            fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
                let (input, (connection, $($number),*)) = object(type_code::$code, decode)(input)?;
                Ok((input, Self { connection, $($number),* }))
            }
        }

        impl Encode for $name<'_> {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) {
                (true, type_code::$code, &self.connection, $(self.$number),*).encode(out);
            }
        }

        impl fmt::Display for $name<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $text, self.connection, $($number = self.$number),*)
            }
        }

        impl HeapSize for $name<'_> {
            fn heap_size(&self) -> usize {
                heap::allocation(self.connection.len())
            }
        }
    };
}

named_id! {
    /// Identifies a client's connection. It stays the same when the client fails over.
    ConnectionId = CONNECTION_ID
}

named_id! {
    /// Identifies a broker.
    BrokerId = BROKER_ID
}

numbered_id! {
    /// Identifies a JMS session.
    SessionId = SESSION_ID, "{}:{value}", {
        /// The session's number within the connection.
        value,
    }
}

numbered_id! {
    /// Identifies a producer.
    ProducerId = PRODUCER_ID, "{}:{session}:{value}", {
        /// The producer's number within the session.
        value,
        /// The session's number within the connection.
        session,
    }
}

numbered_id! {
    /// Identifies a consumer.
    ConsumerId = CONSUMER_ID, "{}:{session}:{value}", {
        /// The session's number within the connection.
        session,
        /// The consumer's number within the session.
        value,
    }
}

/// A list of brokers, which only a network of Classic brokers uses. It is skipped when it is read,
/// and written as null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BrokerPath;

impl Decode<'_> for BrokerPath {
    #[inline]
    fn decode(input: &[u8]) -> Parsed<'_, Self> {
        let (input, is_present) = bool::decode(input)?;
        let (mut input, count) = if is_present { u16::decode(input)? } else { (input, 0) };
        for _ in 0..count {
            input = Option::<BrokerId<'_>>::decode(input)?.0;
        }
        Ok((input, Self))
    }
}

impl Encode for BrokerPath {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        false.encode(out);
    }
}

/// Identifies a branch of an XA transaction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Xid<'a> {
    /// The transaction manager's number for the format of the other two parts.
    pub format: i32,
    /// The global transaction id.
    pub global: Cow<'a, [u8]>,
    /// The branch qualifier.
    pub branch: Cow<'a, [u8]>,
}

impl Xid<'_> {
    /// Returns an id that does not borrow from its frame.
    pub fn into_owned(self) -> Xid<'static> {
        let (global, branch) = (self.global.into_owned().into(), self.branch.into_owned().into());
        Xid { format: self.format, global, branch }
    }
}

impl<'a> Decode<'a> for Xid<'a> {
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        let (input, (format, global, branch)) =
            object(type_code::XA_TRANSACTION_ID, decode)(input)?;
        let part = |bytes: Option<&'a [u8]>| bytes.unwrap_or_default().into();
        Ok((input, Self { format, global: part(global), branch: part(branch) }))
    }
}

impl Encode for Xid<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        (true, type_code::XA_TRANSACTION_ID, self.format, &self.global, &self.branch).encode(out);
    }
}

impl fmt::Display for Xid<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (global, branch) = (hex::encode(&self.global), hex::encode(&self.branch));
        write!(f, "XID:[{},globalId={global},branchId={branch}]", self.format)
    }
}

impl HeapSize for Xid<'_> {
    fn heap_size(&self) -> usize {
        heap::allocation(self.global.len()) + heap::allocation(self.branch.len())
    }
}

/// Identifies a transaction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TransactionId<'a> {
    /// The transaction of one JMS session.
    Local {
        /// The id of the connection.
        connection: Cow<'a, str>,
        /// The transaction's number within the connection.
        value: i64,
    },
    /// A branch of an XA transaction.
    Xa(Xid<'a>),
}

impl TransactionId<'_> {
    /// Returns an id that does not borrow from its frame.
    pub fn into_owned(self) -> TransactionId<'static> {
        match self {
            Self::Local { connection, value } => {
                TransactionId::Local { connection: connection.into_owned().into(), value }
            }
            Self::Xa(xid) => TransactionId::Xa(xid.into_owned()),
        }
    }
}

impl<'a> Decode<'a> for TransactionId<'a> {
    fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        match object_type(input)? {
            (fields, type_code::LOCAL_TRANSACTION_ID) => {
                let (rest, (value, ConnectionId(connection))) = decode(fields)?;
                Ok((rest, Self::Local { connection, value }))
            }
            (_, type_code::XA_TRANSACTION_ID) => {
                Xid::decode(input).map(|(rest, xid)| (rest, Self::Xa(xid)))
            }
            (_, other) => DecodeError::UnexpectedType(other).fail(),
        }
    }
}

impl Encode for TransactionId<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Local { connection, value } => {
                let connection = ConnectionId(Cow::Borrowed(connection));
                (true, type_code::LOCAL_TRANSACTION_ID, value, connection).encode(out);
            }
            Self::Xa(xid) => xid.encode(out),
        }
    }
}

impl fmt::Display for TransactionId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local { connection, value } => write!(f, "TX:{connection}:{value}"),
            Self::Xa(xid) => xid.fmt(f),
        }
    }
}

impl HeapSize for TransactionId<'_> {
    fn heap_size(&self) -> usize {
        match self {
            Self::Local { connection, .. } => heap::allocation(connection.len()),
            Self::Xa(xid) => xid.heap_size(),
        }
    }
}

/// Identifies a message. Clients compare only the producer and its sequence number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MessageId<'a> {
    /// The text that a program sees as `JMSMessageID`, in place of the producer and sequence number.
    /// Version 9 does not have it.
    pub text: Option<Cow<'a, str>>,
    /// The producer of the message.
    pub producer: ProducerId<'a>,
    /// The producer's number for the message.
    pub sequence: i64,
    /// The broker's number for one dispatch of the message. A client repeats it in its
    /// acknowledgements, and when it closes a consumer.
    pub broker_sequence: i64,
}

/// A fixed-size digest of the parts of a [`MessageId`] that clients compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    producer: u64,
    sequence: i64,
}

impl<'a> MessageId<'a> {
    /// Returns the parser of a message id in `version`.
    #[inline]
    pub fn parser(version: Version) -> impl FnMut(&'a [u8]) -> Parsed<'a, Self> {
        object(type_code::MESSAGE_ID, move |input| {
            let (input, text) =
                if version.has_v10_fields() { decode(input)? } else { (input, None) };
            let (input, (producer, sequence, broker_sequence)) = decode(input)?;
            Ok((input, Self { text, producer, sequence, broker_sequence }))
        })
    }

    /// Appends the id as a field in `version`.
    #[inline]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        (true, type_code::MESSAGE_ID).encode(out);
        if version.has_v10_fields() {
            self.text.encode(out);
        }
        (&self.producer, self.sequence, self.broker_sequence).encode(out);
    }

    /// Returns the value by which an acknowledgement is matched with a dispatch.
    #[inline]
    pub fn identity(&self) -> Identity {
        let producer = FixedState::default().hash_one(&self.producer);
        Identity { producer, sequence: self.sequence }
    }
}

impl fmt::Display for MessageId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.text {
            Some(text) if text.starts_with("ID:") => f.write_str(text),
            Some(text) => write!(f, "ID:{text}"),
            None => write!(f, "{}:{}", self.producer, self.sequence),
        }
    }
}
