use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;

use crate::{
    Body, Destination, Fields, Format, Headers, Layout, MessageId, Property, ReplyTo, Timestamp,
};

/// A message as a protocol hands it in: validated, and not yet routed.
#[derive(Clone)]
pub struct IncomingMessage {
    /// How to read [`Self::encoded`].
    pub format: &'static dyn Format,
    /// The bytes it arrived in, usually a slice of the read buffer.
    pub encoded: Bytes,
    /// The format's notes on those bytes.
    pub layout: Layout,
    /// What routing needs.
    pub headers: Headers,
    /// What the broker says beside those bytes, which is seldom anything.
    pub broker_annotations: Option<Arc<BrokerAnnotations>>,
}

impl IncomingMessage {
    /// The amendments, to add to.
    pub fn annotate(&mut self) -> &mut BrokerAnnotations {
        Arc::make_mut(self.broker_annotations.get_or_insert_default())
    }
}

/// What the broker adds to a message whose own bytes never change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerAnnotations {
    /// Replaces a `reply-to` that means something only on the sender's connection.
    pub reply_to: Option<Destination>,
    /// The content type of an [untyped](Headers::untyped) body, from a policy.
    pub content_type: Option<String>,
    /// Who sent it, in place of any `JMSXUserID` of its own.
    pub user: Option<Arc<str>>,
    /// Set on a message that was moved to a dead-letter or expiry queue.
    pub dead_letter: Option<DeadLetter>,
    /// It was a dead letter, so the expiry in its own bytes no longer counts.
    pub revived: bool,
    /// The id that a published message had before it left its subscription and got one of its own.
    pub original_id: Option<MessageId>,
}

/// Why a message left its destination undelivered.
#[derive(Clone, Debug, PartialEq)]
pub struct DeadLetter {
    /// The destination that it was sent to.
    pub origin: Destination,
    /// If that is a topic, the broker's id for the subscription that had it.
    pub subscription: Option<u64>,
    /// The cause, for people.
    pub reason: String,
    /// The expiry that it had. A dead letter has none.
    pub expired: Option<Timestamp>,
}

/// What the router gives a message that it takes in.
#[derive(Clone, Debug, PartialEq)]
pub struct Metadata {
    /// Our id for it.
    pub id: MessageId,
    /// When it arrived.
    pub arrived: Timestamp,
    /// Where it was sent: always one concrete name.
    pub destination: Destination,
}

/// Lives as long as the messages that share it, so that its owner learns when their memory is free.
pub type MemoryHandle = Arc<dyn Send + Sync>;

/// One immutable message, shared by every queue and subscriber that has it.
#[derive(Clone)]
pub struct Message(Arc<Shared>);

struct Shared {
    incoming: IncomingMessage,
    metadata: Metadata,
    derived: OnceLock<Box<Derived>>,
    _hold: MemoryHandle,
}

/// Work done once for all who share a message.
#[derive(Default)]
struct Derived {
    renderings: Mutex<Vec<(&'static str, Bytes)>>,
    copy: OnceLock<Message>,
}

impl Message {
    /// The memory that a message takes beside its bytes.
    pub const OVERHEAD: usize = size_of::<Shared>() + 2 * size_of::<usize>();

    /// Completes a draft.
    #[inline]
    pub fn new(incoming: IncomingMessage, metadata: Metadata, hold: MemoryHandle) -> Self {
        Self(Arc::new(Shared { incoming, metadata, derived: OnceLock::new(), _hold: hold }))
    }

    /// All that the sender's protocol handed in.
    #[inline]
    pub fn incoming(&self) -> &IncomingMessage {
        &self.0.incoming
    }

    /// All that the router added.
    #[inline]
    pub fn metadata(&self) -> &Metadata {
        &self.0.metadata
    }

    /// What routing needs.
    #[inline]
    pub fn headers(&self) -> &Headers {
        &self.0.incoming.headers
    }

    /// The bytes it arrived in.
    #[inline]
    pub fn encoded(&self) -> &Bytes {
        &self.0.incoming.encoded
    }

    /// What the broker says beside those bytes. A protocol that forwards them unread adds these.
    #[inline]
    pub fn broker_annotations(&self) -> Option<&BrokerAnnotations> {
        self.0.incoming.broker_annotations.as_deref()
    }

    /// `JMSTimestamp`: the sender's, or else the time of arrival.
    #[inline]
    pub fn timestamp(&self) -> Timestamp {
        self.headers().timestamp.unwrap_or(self.0.metadata.arrived)
    }

    /// The other JMS headers, as amended.
    pub fn fields(&self) -> Fields<'_> {
        let mut fields = self.0.incoming.format.fields(self);
        if let Some(broker_annotations) = self.broker_annotations() {
            if let Some(to) = &broker_annotations.reply_to {
                let address = to.to_string().into();
                fields.reply_to = Some(ReplyTo { address, kind: Some(to.kind()) });
            }
            if let Some(content_type) = &broker_annotations.content_type {
                fields.content_type = Some(content_type.into());
            }
            if let Some(user) = broker_annotations.user.as_deref() {
                fields.user_id = Some(user.into());
            }
        }
        fields
    }

    /// Shows `visit` each property, until it breaks.
    pub fn properties<'a>(&'a self, mut visit: impl FnMut(Property<'a>) -> ControlFlow<()>) {
        self.0.incoming.format.properties(self, &mut visit);
    }

    /// The body. A structured one is decoded on each call: see [`Self::rendering`].
    pub fn body(&self) -> Body<'_> {
        self.0.incoming.format.body(self)
    }

    /// The result of `render`, which runs once for each `name` however many subscribers ask.
    pub fn rendering(&self, name: &'static str, render: impl FnOnce() -> Bytes) -> Bytes {
        let mut renderings = self.derived().renderings.lock().expect("rendering does not panic");
        if let Some((_, rendered)) = renderings.iter().find(|(known, _)| *known == name) {
            return rendered.clone();
        }
        renderings.push_mut((name, render())).1.clone()
    }

    /// The same message in an allocation of its own, so that it no longer pins a read buffer.
    /// All who share the original get the same copy.
    pub fn unpinned(&self, hold: impl FnOnce() -> MemoryHandle) -> Self {
        let copy = || {
            let encoded = Bytes::copy_from_slice(self.encoded());
            Self::new(
                IncomingMessage { encoded, ..self.0.incoming.clone() },
                self.0.metadata.clone(),
                hold(),
            )
        };
        if Arc::strong_count(&self.0) == 1 && self.0.derived.get().is_none() {
            return copy();
        }
        self.derived().copy.get_or_init(copy).clone()
    }

    fn derived(&self) -> &Derived {
        self.0.derived.get_or_init(Box::default)
    }
}

impl fmt::Debug for IncomingMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draft")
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
