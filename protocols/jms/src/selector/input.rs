//! Looks up the headers and properties that a selector's identifiers refer to.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::ControlFlow;

use super::operand::Operand;
use super::variable::{ANNOTATION_PREFIX, Added, Alias, Header, Meaning, Variable};
use crate::{Fields, Message, Property, Timestamp};

/// The number of properties that are stored without a heap allocation.
const INLINE_PROPERTIES: usize = 8;

/// A message to evaluate selectors against. It caches what it decodes, so any number of selectors
/// can share one decoding of the message.
pub struct SelectorInput<'a> {
    message: &'a Message,
    redeliveries: u32,
    properties: OnceCell<Properties<'a>>,
    fields: OnceCell<Fields<'a>>,
    message_id: OnceCell<String>,
    correlation_id: OnceCell<String>,
    aliased: OnceCell<Box<Aliased<'a>>>,
}

/// The decoded values that only an [`Alias`] can refer to.
#[derive(Default)]
struct Aliased<'a> {
    annotations: OnceCell<Properties<'a>>,
    sender_id: OnceCell<String>,
    origin: OnceCell<String>,
    original_id: OnceCell<String>,
}

impl<'a> SelectorInput<'a> {
    /// Wraps a message. Nothing is decoded until a selector needs it.
    #[inline]
    pub fn new(message: &'a Message, redeliveries: u32) -> Self {
        Self {
            message,
            redeliveries,
            properties: OnceCell::new(),
            fields: OnceCell::new(),
            message_id: OnceCell::new(),
            correlation_id: OnceCell::new(),
            aliased: OnceCell::new(),
        }
    }

    #[inline]
    pub(super) fn get(&self, variable: &Variable) -> Operand<'_> {
        match variable {
            Variable::Property(name) => self.property(name),
            Variable::Header(header) => self.header(*header).unwrap_or(Operand::Null),
            Variable::Alias(alias) => self.alias(alias).unwrap_or(Operand::Null),
        }
    }

    #[inline(never)]
    fn alias(&self, Alias { name, meaning }: &Alias) -> Option<Operand<'_>> {
        let property = || self.property(name).non_null();
        let annotation = || self.annotation(name.strip_prefix(ANNOTATION_PREFIX)?);
        match *meaning {
            Meaning::Header(header) => property().or_else(|| self.header(header)),
            Meaning::Added(added) => self.added(added).or_else(property).or_else(annotation),
            Meaning::Annotation => property().or_else(annotation),
        }
    }

    fn aliased(&self) -> &Aliased<'a> {
        self.aliased.get_or_init(Box::default)
    }

    fn annotation(&self, name: &str) -> Option<Operand<'_>> {
        let (message, format) = (self.message, self.message.incoming().format);
        let read = || Properties::read(|visit| format.annotations(message, visit));
        let annotation = self.aliased().annotations.get_or_init(read).find(name)?;
        Some(Operand::of(&annotation.value, annotation.typed))
    }

    fn added(&self, added: Added) -> Option<Operand<'_>> {
        let annotations = self.message.broker_annotations()?;
        let letter = annotations.dead_letter.as_ref();
        Some(match added {
            Added::Reason => Operand::String(&letter?.reason),
            Added::Origin => {
                let origin = &letter?.origin;
                Operand::String(self.aliased().origin.get_or_init(|| origin.to_string()))
            }
            Added::OriginName => Operand::String(letter?.origin.name()),
            Added::OriginalExpiry => Operand::Integer(letter?.expired?.millis()),
            Added::OriginalId => {
                let id = annotations.original_id?;
                Operand::String(self.aliased().original_id.get_or_init(|| id.to_string()))
            }
        })
    }

    #[inline]
    fn property(&self, name: &str) -> Operand<'_> {
        let (message, format) = (self.message, self.message.incoming().format);
        let read = || Properties::read(|visit| format.properties(message, visit));
        let found = self.properties.get_or_init(read).find(name);
        found.map_or(Operand::Null, |property| Operand::of(&property.value, property.typed))
    }

    fn header(&self, header: Header) -> Option<Operand<'_>> {
        use Operand::{Boolean, Integer, String};
        let headers = self.message.headers();
        let fields = || self.fields.get_or_init(|| self.message.fields());
        let persistence = |yes, no| String(if headers.persistent { yes } else { no });
        // Some senders put the group id and sequence in properties, and others in header fields.
        let property = |name| self.property(name).non_null();
        Some(match header {
            Header::DeliveryMode => persistence("PERSISTENT", "NON_PERSISTENT"),
            Header::Durability => persistence("DURABLE", "NON_DURABLE"),
            Header::Priority => Integer(headers.priority.into()),
            Header::Timestamp => Integer(self.message.timestamp().millis()),
            Header::Expiration => Integer(headers.expires.map_or(0, Timestamp::millis)),
            Header::Redelivered => Boolean(self.redeliveries > 0),
            Header::DeliveryCount => Integer(i64::from(self.redeliveries) + 1),
            Header::Destination => String(self.message.metadata().destination.name()),
            Header::Size => Integer(self.message.encoded().len().try_into().ok()?),
            Header::MessageId => {
                String(cached_text(&self.message_id, || match &fields().message_id {
                    Some(id) => id.as_jms_message_id(),
                    None => self.message.metadata().id.to_string().into(),
                }))
            }
            Header::CorrelationId => {
                let id = fields().correlation_id.as_ref()?;
                String(cached_text(&self.correlation_id, || id.as_jms_correlation_id()))
            }
            Header::Type => String(fields().subject.as_deref()?),
            Header::ReplyTo => String(&fields().reply_to.as_ref()?.address),
            Header::UserId => String(fields().user_id.as_deref()?),
            Header::GroupId => (fields().group_id.as_deref().map(String))
                .or_else(|| property("JMSXGroupID"))
                .or_else(|| property("_AMQ_GROUP_ID"))?,
            Header::GroupSequence => (fields().group_sequence.map(|n| Integer(n.into())))
                .or_else(|| property("JMSXGroupSeq"))?,
            Header::SenderId => {
                let id = fields().message_id.as_ref()?;
                String(self.aliased().sender_id.get_or_init(|| id.to_string()))
            }
            Header::ContentType => String(fields().content_type.as_deref()?),
            Header::ContentEncoding => String(fields().content_encoding.as_deref()?),
        })
    }
}

/// Returns the text from `compute`, and stores it in `cache` if it had to be allocated.
fn cached_text<'c>(cache: &'c OnceCell<String>, compute: impl FnOnce() -> Cow<'c, str>) -> &'c str {
    match cache.get().map_or_else(compute, Cow::from) {
        Cow::Borrowed(text) => text,
        Cow::Owned(text) => cache.get_or_init(|| text),
    }
}

/// A message's properties or annotations, indexed for lookup by name.
#[derive(Default)]
struct Properties<'a> {
    /// The first properties, in the sender's order.
    inline: [Option<Property<'a>>; INLINE_PROPERTIES],
    /// The remaining properties, sorted by name.
    rest: Vec<Property<'a>>,
}

impl<'a> Properties<'a> {
    #[inline]
    fn read(visit_all: impl FnOnce(&mut dyn FnMut(Property<'a>) -> ControlFlow<()>)) -> Self {
        let mut properties = Self::default();
        let mut free = properties.inline.iter_mut();
        visit_all(&mut |property| {
            match free.next() {
                Some(slot) => *slot = Some(property),
                None => properties.rest.push(property),
            }
            ControlFlow::Continue(())
        });
        properties.rest.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        properties
    }

    #[inline]
    fn find(&self, name: &str) -> Option<&Property<'a>> {
        for slot in &self.inline {
            let property = slot.as_ref()?;
            if property.name == name {
                return Some(property);
            }
        }
        self.rest.get(self.rest.binary_search_by(|property| (*property.name).cmp(name)).ok()?)
    }
}
