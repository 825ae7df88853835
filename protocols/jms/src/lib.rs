//! The model that FerryMQ's protocols and router share.
//!
//! A [`Message`] keeps the bytes it arrived in, and its protocol's [`Format`] reads them as JMS
//! headers, properties and one of six bodies. A protocol's [`Connection`] turns frames into
//! commands on a [`Broker`], and the broker's [`Event`]s back into frames. Nothing here knows a
//! socket, a runtime or a clock.

mod address;
mod address_cache;
pub mod bridge;
mod broker;
mod connection;
mod destination;
mod format;
mod headers;
mod id;
pub mod json;
mod limits;
mod login;
mod message;
mod name_set;
mod output;
mod peer;
mod refusal;
pub mod scan;
mod selector;
mod spool;
mod subscribe;
mod time;
mod value;

pub use address::{Address, Target};
pub use address_cache::AddressCache;
pub use broker::{
    Broker, ConsumerId, Delivery, DetachReason, Enlistment, Event, Outcome, RequestId, Tag,
    TransactionId,
};
pub use connection::{CloseReason, Connection, Context, Heartbeats, Phase};
pub use destination::{Destination, Kind, Wildcard};
pub use format::{
    Body, BodyType, Fields, Format, Formats, Layout, Property, ReplyTo, SERIALIZED_OBJECT,
    is_textual,
};
pub use headers::{Headers, Keys};
pub use id::{Id, MessageId};
pub use limits::Limits;
pub use login::{LoginRequest, LoginResult};
pub use message::{
    BrokerAnnotations, DeadLetter, IncomingMessage, MemoryHandle, Message, Metadata,
};
pub use name_set::NameSet;
pub use output::Output;
pub use peer::{PeerBatch, PeerChannel};
pub use refusal::{Condition, Refusal};
pub use selector::{Conversion, Selector, SelectorInput};
pub use spool::{HeapSpool, PartialMessage, Spool};
pub use subscribe::{Access, Flow, NamedSubscription, Scope, Subscribe, SubscriptionName};
pub use time::Timestamp;
pub use value::{Type, Value};
