//! The two forms of a message. A protocol produces an [`IncomingMessage`], and the router adds
//! [`Metadata`] to make the shared, immutable [`Message`] that queues hold and consumers receive.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;

use crate::{
    Body, Destination, Fields, Format, Headers, Layout, MessageId, Property, ReplyTo, Timestamp,
};

/// A message that a protocol has received and validated, and that has not been routed yet.
#[derive(Clone)]
pub struct IncomingMessage {
    /// The format that can decode [`Self::encoded`].
    pub format: &'static dyn Format,
    /// The bytes that the message arrived as, which are usually a slice of the read buffer.
    pub encoded: Bytes,
    /// The offsets and flags that the format recorded for those bytes.
    pub layout: Layout,
    /// The headers that routing needs.
    pub headers: Headers,
    /// The broker's annotations. Most messages have none.
    pub broker_annotations: Option<Arc<BrokerAnnotations>>,
}

impl IncomingMessage {
    /// Returns the broker's annotations for modification, and creates them if there are none.
    pub fn annotate(&mut self) -> &mut BrokerAnnotations {
        Arc::make_mut(self.broker_annotations.get_or_insert_default())
    }
}

/// The values that the broker adds to a message or overrides in it. They are kept separately
/// because the encoded bytes never change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerAnnotations {
    /// Replaces a `reply-to` that is meaningful only on the sender's connection.
    pub reply_to: Option<Destination>,
    /// The content type that a policy gave to an [untyped](Headers::untyped) body.
    pub content_type: Option<String>,
    /// The user who sent the message. It replaces any `JMSXUserID` in the encoded bytes.
    pub user: Option<Arc<str>>,
    /// Set on a message that was moved to a dead-letter or expiry queue.
    pub dead_letter: Option<DeadLetter>,
    /// Whether the message was once a dead letter, in which case the expiry in its encoded bytes is
    /// ignored. Exports use the same name for this flag.
    pub revived: bool,
    /// The id that a topic message had before it was moved out of its subscription and given a new
    /// id.
    pub original_id: Option<MessageId>,
}

/// Records where a dead-lettered or expired message came from, and why it was moved.
#[derive(Clone, Debug, PartialEq)]
pub struct DeadLetter {
    /// The destination that the message was sent to.
    pub origin: Destination,
    /// If the origin is a topic, the broker's id for the subscription that held the message.
    pub subscription: Option<u64>,
    /// A human-readable reason.
    pub reason: String,
    /// The message's original expiry time. A dead letter itself does not expire.
    pub expired: Option<Timestamp>,
}

/// The values that the router assigns to a message when it accepts it.
#[derive(Clone, Debug, PartialEq)]
pub struct Metadata {
    /// The broker's id for the message.
    pub id: MessageId,
    /// The time at which the message arrived.
    pub arrived: Timestamp,
    /// The destination that the message was sent to. It is never a wildcard or a composite.
    pub destination: Destination,
}

/// A value that is dropped with the last message that shares it, which tells its owner that their
/// memory is free. The router puts a memory permit here.
pub type MemoryHandle = Arc<dyn Send + Sync>;

/// An immutable, reference-counted message, shared by every queue and subscription that holds it.
#[derive(Clone)]
pub struct Message(Arc<Shared>);

struct Shared {
    incoming: IncomingMessage,
    metadata: Metadata,
    cached: OnceLock<Box<Cached>>,
    _memory: MemoryHandle,
}

/// Results that are computed on first use, and cached for everyone who shares the message.
#[derive(Default)]
struct Cached {
    renderings: Mutex<Vec<(&'static str, Bytes)>>,
    copy: OnceLock<Message>,
}

impl Message {
    /// The memory that a message takes in addition to its encoded bytes.
    pub const OVERHEAD: usize = size_of::<Shared>() + 2 * size_of::<usize>();

    /// Creates a message. `memory` is kept until the last clone of the message is dropped.
    #[inline]
    pub fn new(incoming: IncomingMessage, metadata: Metadata, memory: MemoryHandle) -> Self {
        Self(Arc::new(Shared { incoming, metadata, cached: OnceLock::new(), _memory: memory }))
    }

    /// Returns the message as the sender's protocol produced it.
    #[inline]
    pub fn incoming(&self) -> &IncomingMessage {
        &self.0.incoming
    }

    /// Returns the id, arrival time and destination that the router assigned.
    #[inline]
    pub fn metadata(&self) -> &Metadata {
        &self.0.metadata
    }

    /// Returns the headers that routing needs.
    #[inline]
    pub fn headers(&self) -> &Headers {
        &self.0.incoming.headers
    }

    /// Returns the bytes that the message arrived as.
    #[inline]
    pub fn encoded(&self) -> &Bytes {
        &self.0.incoming.encoded
    }

    /// Returns the broker's annotations. A protocol that forwards the encoded bytes without
    /// decoding them must apply these itself.
    #[inline]
    pub fn broker_annotations(&self) -> Option<&BrokerAnnotations> {
        self.0.incoming.broker_annotations.as_deref()
    }

    /// Returns `JMSTimestamp`, which is the sender's timestamp or else the time of arrival.
    #[inline]
    pub fn timestamp(&self) -> Timestamp {
        self.headers().timestamp.unwrap_or(self.0.metadata.arrived)
    }

    /// Decodes the remaining JMS header fields, and applies the broker's annotations to them.
    pub fn fields(&self) -> Fields<'_> {
        let mut fields = self.0.incoming.format.fields(self);
        if let Some(annotations) = self.broker_annotations() {
            if let Some(to) = &annotations.reply_to {
                let address = to.to_string().into();
                fields.reply_to = Some(ReplyTo { address, kind: Some(to.kind()) });
            }
            if let Some(content_type) = &annotations.content_type {
                fields.content_type = Some(content_type.into());
            }
            if let Some(user) = annotations.user.as_deref() {
                fields.user_id = Some(user.into());
            }
        }
        fields
    }

    /// Calls `visit` for each property, until it returns `Break`.
    pub fn properties<'a>(&'a self, mut visit: impl FnMut(Property<'a>) -> ControlFlow<()>) {
        self.0.incoming.format.properties(self, &mut visit);
    }

    /// Returns the body. A map, stream or object is decoded on every call, so cache what is made
    /// from it with [`Self::rendering`].
    pub fn body(&self) -> Body<'_> {
        self.0.incoming.format.body(self)
    }

    /// Returns the cached encoding called `name`, and calls `render` to create it on first use. A
    /// message is thus converted only once, however many subscribers receive it.
    pub fn rendering(&self, name: &'static str, render: impl FnOnce() -> Bytes) -> Bytes {
        let mut renderings = self
            .cached()
            .renderings
            .lock()
            .expect("no thread panics while it holds the lock on a message's renderings");
        if let Some((_, rendered)) = renderings.iter().find(|(known, _)| *known == name) {
            return rendered.clone();
        }
        renderings.push_mut((name, render())).1.clone()
    }

    /// Returns a copy of the message in its own allocation, so that it no longer keeps a read
    /// buffer alive. Everyone who shares the original gets the same copy.
    pub fn unpinned(&self, memory: impl FnOnce() -> MemoryHandle) -> Self {
        let copy = || {
            let encoded = Bytes::copy_from_slice(self.encoded());
            Self::new(
                IncomingMessage { encoded, ..self.0.incoming.clone() },
                self.0.metadata.clone(),
                memory(),
            )
        };
        if Arc::strong_count(&self.0) == 1 && self.0.cached.get().is_none() {
            return copy();
        }
        self.cached().copy.get_or_init(copy).clone()
    }

    fn cached(&self) -> &Cached {
        self.0.cached.get_or_init(Box::default)
    }
}

impl fmt::Debug for IncomingMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IncomingMessage")
            .field("headers", &self.headers)
            .field("size", &self.encoded.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(self.metadata()).field(self.incoming()).finish()
    }
}
