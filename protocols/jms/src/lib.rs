//! The JMS message model, and the interfaces between FerryMQ's protocols, router and server. This
//! crate uses no socket, async runtime or clock.
//!
//! # Messages
//!
//! A protocol validates each message that it receives, and hands it to the router as an
//! [`IncomingMessage`]. The router adds [`Metadata`], such as an id, which makes it a [`Message`].
//! A message keeps the bytes that it arrived in, and is converted only for a consumer that uses
//! another protocol. The [`Format`] of the sender's protocol reads those bytes as:
//!
//! - [`Headers`], the few JMS headers that routing needs, which are extracted on arrival;
//! - [`Fields`], the other JMS headers, which are decoded on demand;
//! - a list of [`Property`] values, and a [`Body`] of one of the six JMS types.
//!
//! A client names an [`Address`], in any supported spelling, which resolves to one or more queues
//! or topics, each a [`Destination`]. A consumer is created with a [`Subscribe`] request, and may
//! filter messages with a [`Selector`].
//!
//! # Connections
//!
//! 1. The server reads from a socket, and passes the bytes to the protocol's [`Connection`].
//! 2. The connection decodes frames, and gives the router commands through [`Broker`].
//! 3. The router answers with [`Event`]s, such as a confirmation or a [`Delivery`].
//! 4. The connection encodes those as frames in its [`Output`], which the server writes to the
//!    socket.
//!
//! Whatever the broker will not do is reported as a [`Refusal`]. The [`bridge`] module has the
//! protocol-independent logic of bridges to other brokers.

mod address;
mod address_cache;
pub mod bridge;
mod broker;
mod connection;
mod destination;
mod format;
mod headers;
pub mod heap;
mod id;
pub mod json;
mod limits;
mod login;
mod message;
mod name_set;
mod output;
mod peer;
mod queue_settings;
mod refusal;
pub mod scan;
mod schedule;
mod selector;
mod spool;
mod subscribe;
mod time;
mod value;
mod xa;

pub use address::{Address, Target};
pub use address_cache::AddressCache;
pub use broker::{
    Broker, ConsumerId, Delivery, DetachReason, Enlistment, Event, Outcome, RequestId, SendId, Tag,
    TransactionId,
};
pub use connection::{CloseReason, Connection, ConnectionClaim, Context, Heartbeats, Phase};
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
    BrokerAnnotations, DeadLetter, IncomingMessage, MemoryAccount, MemoryHandle, Message, Metadata,
    StoredFrame,
};
pub use name_set::NameSet;
pub use output::Output;
pub use peer::{PeerBatch, PeerChannel};
pub use queue_settings::{Overflow, QueueSettings};
pub use refusal::{Condition, Refusal};
pub use schedule::{Firing, Schedule, ScheduleField, ScheduleRequest};
pub use selector::{Conversion, Selector, SelectorIndex, SelectorInput};
pub use spool::{HeapSpool, PartialMessage, Spool};
pub use subscribe::{
    Access, Flow, NamedSubscription, Scope, StartPosition, Subscribe, SubscriptionName,
};
pub use time::Timestamp;
pub use value::{Type, Value};
pub use xa::{BranchStep, XaResource, Xid};
