//! The two forms of a message. A protocol produces an [`IncomingMessage`], and the router adds
//! [`Metadata`] to make the shared, immutable [`Message`] that queues hold and consumers receive.

use std::borrow::Cow;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use bytes::Bytes;

use crate::{
    Body, Destination, Fields, Format, Headers, Layout, MessageId, Property, ReplyTo, Schedule,
    Timestamp,
};

/// Subscribers share the decoded body of a message of at least this size. For a smaller message,
/// looking for a shared copy would slow down the usual case, in which nothing has to be decoded.
const MIN_SHARED_BODY: usize = 32 << 10;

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
    /// Set on a message that is not delivered itself, but that a schedule sends copies of.
    pub schedule: Option<Box<Schedule>>,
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

impl DeadLetter {
    /// The properties in which a JMS consumer reads the reason and the origin. Programs written for
    /// ActiveMQ Classic read the second, and those for Artemis the last.
    pub const JMS_PROPERTIES: [&str; 4] =
        ["deadLetterReason", "dlqDeliveryFailureCause", "originalDestination", "_AMQ_ORIG_ADDRESS"];

    /// Returns the [`Self::JMS_PROPERTIES`] with their values. They replace the sender's properties
    /// of those names.
    pub fn jms_properties(&self) -> impl Iterator<Item = (&'static str, Cow<'_, str>)> {
        let (reason, origin) = (Cow::from(&self.reason), &self.origin);
        let values = [reason.clone(), reason, origin.to_string().into(), origin.name().into()];
        Self::JMS_PROPERTIES.into_iter().zip(values)
    }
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

/// Counts the memory of the messages that share it, until it is dropped with the last of them. The
/// router implements it with a memory permit.
pub trait MemoryAccount: Send + Sync {
    /// Counts `bytes` more against the same budget, until the returned handle is dropped.
    fn charge(&self, bytes: usize) -> MemoryHandle;

    /// Returns whether the budget has room for data that could be computed again.
    fn may_cache(&self) -> bool;
}

/// A shared [`MemoryAccount`].
pub type MemoryHandle = Arc<dyn MemoryAccount>;

impl fmt::Debug for dyn MemoryAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MemoryAccount")
    }
}

/// The account of messages that count against no budget, as in a client or an offline tool.
impl MemoryAccount for () {
    fn charge(&self, _: usize) -> MemoryHandle {
        Arc::new(())
    }

    fn may_cache(&self) -> bool {
        true
    }
}

/// Where one of the store's logs has a message's encoded bytes. Only the store interprets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredFrame {
    /// The segment of the log.
    pub segment: u32,
    /// The offset of the frame in the segment.
    pub offset: u64,
    /// The size of the frame.
    pub size: u32,
    /// The frame's metadata is that of this message, and not only its bytes.
    pub is_own: bool,
}

/// An immutable, reference-counted message, shared by every queue and subscription that holds it.
#[derive(Clone)]
pub struct Message(Arc<Shared>);

struct Shared {
    incoming: IncomingMessage,
    metadata: Metadata,
    cached: OnceLock<Box<Cached>>,
    memory: MemoryHandle,
}

/// Results that are computed on first use, and cached for everyone who shares the message.
#[derive(Default)]
struct Cached {
    renderings: Mutex<Vec<CachedRendering>>,
    copy: OnceLock<Message>,
    /// The message whose encoded bytes this one shares, if it was [derived](Message::derive).
    original: Option<Message>,
    /// For each of the store's two logs, the frame that has the encoded bytes.
    frames: Mutex<[Option<StoredFrame>; 2]>,
}

/// Remembers a rendering for as long as it is in use, and longer if there is memory to spare.
struct CachedRendering {
    name: &'static str,
    rendering: Weak<Rendering>,
    _kept: Option<Arc<Rendering>>,
}

struct Rendering {
    bytes: Bytes,
    _memory: MemoryHandle,
}

/// Lets [`Bytes`] own a shared rendering.
struct SharedRendering(Arc<Rendering>);

impl AsRef<[u8]> for SharedRendering {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl Message {
    /// The memory that a message takes in addition to its encoded bytes.
    pub const OVERHEAD: usize = size_of::<Shared>() + 2 * size_of::<usize>();

    /// Creates a message. `memory` is kept until the last clone of the message is dropped.
    #[inline]
    pub fn new(incoming: IncomingMessage, metadata: Metadata, memory: MemoryHandle) -> Self {
        Self(Arc::new(Shared { incoming, metadata, cached: OnceLock::new(), memory }))
    }

    /// Creates a message that has this one's encoded bytes, and other metadata. The two share the
    /// bytes in memory and in the store.
    pub fn derive(&self, incoming: IncomingMessage, metadata: Metadata) -> Self {
        let shares_bytes = std::ptr::eq(&*incoming.encoded, &**self.encoded());
        let size = if shares_bytes { size_of::<Cached>() } else { incoming.encoded.len() };
        let original = shares_bytes.then(|| self.original().unwrap_or(self).clone());
        let cached = Box::new(Cached { original, ..Cached::default() }).into();
        let memory = self.0.memory.charge(Self::OVERHEAD + size);
        Self(Arc::new(Shared { incoming, metadata, cached, memory }))
    }

    /// Returns the handle that counts the message's encoded bytes.
    #[inline]
    pub fn memory(&self) -> &MemoryHandle {
        &self.original().unwrap_or(self).0.memory
    }

    /// Returns whether anything else holds this message or its encoded bytes.
    #[inline]
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1 || self.original().is_some()
    }

    /// Returns the frame in which the store's log number `log` has the encoded bytes, if that was
    /// [remembered](Self::remember_frame) for this message or one that shares them.
    #[inline]
    pub fn stored_frame(&self, log: usize) -> Option<StoredFrame> {
        let frame = lock(&self.original().unwrap_or(self).0.cached.get()?.frames)[log]?;
        Some(StoredFrame { is_own: frame.is_own && self.original().is_none(), ..frame })
    }

    /// Remembers where the store's log number `log` has the encoded bytes.
    pub fn remember_frame(&self, log: usize, frame: StoredFrame) {
        let frame = StoredFrame { is_own: frame.is_own && self.original().is_none(), ..frame };
        lock(&self.original().unwrap_or(self).cached().frames)[log] = Some(frame);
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

    /// Returns at most how many bytes the message has once its body is decompressed.
    #[inline]
    pub fn decoded_size(&self) -> usize {
        self.0.incoming.format.decoded_size(self)
    }

    /// Returns the octets of a large text, binary or serialized body that cannot be borrowed from the
    /// encoded bytes. They are decoded once for all subscribers. Returns `None` for any other body.
    #[inline]
    pub fn shared_octets(&self) -> Option<Bytes> {
        if self.decoded_size() < MIN_SHARED_BODY {
            return None;
        }
        let octets = self.rendering("octets", || match self.body() {
            Body::Text(Cow::Owned(octets))
            | Body::Bytes(Cow::Owned(octets))
            | Body::Serialized(Cow::Owned(octets)) => octets.into_boxed_slice().into(),
            _ => Bytes::new(),
        });
        (!octets.is_empty()).then_some(octets)
    }

    /// Returns the cached encoding called `name`, and calls `render` to create it if there is none.
    /// A message is thus converted only once for all the subscribers that receive it together.
    pub fn rendering(&self, name: &'static str, render: impl FnOnce() -> Bytes) -> Bytes {
        let mut renderings = lock(&self.cached().renderings);
        let cached = renderings.iter().find(|cached| cached.name == name);
        let rendering = cached.and_then(|cached| cached.rendering.upgrade()).unwrap_or_else(|| {
            let bytes = render();
            let size = bytes.len() + size_of::<(Cached, CachedRendering, Rendering)>();
            let rendering = Arc::new(Rendering { bytes, _memory: self.0.memory.charge(size) });
            let _kept = self.0.memory.may_cache().then(|| Arc::clone(&rendering));
            renderings.retain(|cached| cached.name != name);
            renderings.push(CachedRendering { name, rendering: Arc::downgrade(&rendering), _kept });
            rendering
        });
        Bytes::from_owner(SharedRendering(rendering))
    }

    /// Returns a copy of the message in its own allocation, so that it no longer keeps a read
    /// buffer alive. Everyone who shares the message gets the same copy, and
    /// [derived](Self::derive) messages go on sharing their bytes.
    pub fn unpinned(&self) -> Self {
        let copy = || {
            if let Some(original) = self.original().map(Self::unpinned) {
                let incoming = IncomingMessage {
                    encoded: original.encoded().clone(),
                    ..self.0.incoming.clone()
                };
                return original.derive(incoming, self.0.metadata.clone());
            }
            let encoded = Bytes::copy_from_slice(self.encoded());
            let memory = self.0.memory.charge(encoded.len() + Self::OVERHEAD);
            let incoming = IncomingMessage { encoded, ..self.0.incoming.clone() };
            let copy = Self::new(incoming, self.0.metadata.clone(), memory);
            for log in 0..2 {
                self.stored_frame(log).inspect(|frame| copy.remember_frame(log, *frame));
            }
            copy
        };
        if Arc::strong_count(&self.0) == 1 && self.0.cached.get().is_none() {
            return copy();
        }
        self.cached().copy.get_or_init(copy).clone()
    }

    #[inline]
    fn original(&self) -> Option<&Self> {
        self.0.cached.get()?.original.as_ref()
    }

    fn cached(&self) -> &Cached {
        self.0.cached.get_or_init(Box::default)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics while it holds a lock on a message's cache")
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
