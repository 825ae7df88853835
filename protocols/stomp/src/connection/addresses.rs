//! Resolves the destinations in a client's frames, including its private temporary destinations.

use ferrymq_jms::heap::{CountedMap, HeapSize};
use ferrymq_jms::{Address, AddressCache, Broker, Kind, Refusal};

use crate::values;

/// The addresses and temporary destinations that one connection has used.
#[derive(Default)]
pub(super) struct Addresses {
    pub(super) cache: AddressCache,
    temporaries: CountedMap<Box<str>, Temporary>,
}

/// A `/temp-queue/` or `/temp-topic/` destination, which is created when its name is first used.
pub(super) struct Temporary {
    pub(super) address: Address,
    /// Whether the client has ever been subscribed to this destination.
    pub(super) was_subscribed: bool,
}

impl HeapSize for Addresses {
    fn heap_size(&self) -> usize {
        self.cache.heap_size() + self.temporaries.heap_size()
    }
}

impl HeapSize for Temporary {
    fn heap_size(&self) -> usize {
        self.address.heap_size()
    }
}

impl Addresses {
    /// Resolves `text`, and adds the result to the cache.
    pub(super) fn resolve(
        &mut self,
        broker: &mut dyn Broker,
        text: &str,
        hint: Option<Kind>,
        name_size: usize,
    ) -> Result<&Address, Refusal> {
        let address = self.resolve_once(broker, text, hint, name_size)?;
        Ok(self.cache.insert(text, hint, address))
    }

    /// Resolves `text` without caching the result.
    pub(super) fn resolve_once(
        &mut self,
        broker: &mut dyn Broker,
        text: &str,
        hint: Option<Kind>,
        name_size: usize,
    ) -> Result<Address, Refusal> {
        match self.temporary(broker, text, name_size)? {
            Some(temporary) => Ok(temporary.address.clone()),
            None => broker.resolve(without_padding(text), hint),
        }
    }

    /// Returns the temporary destination that `text` names, and creates it on first use. Returns
    /// `None` if `text` is not the name of a temporary destination.
    pub(super) fn temporary(
        &mut self,
        broker: &mut dyn Broker,
        text: &str,
        name_size: usize,
    ) -> Result<Option<&mut Temporary>, Refusal> {
        let text = without_padding(text);
        let kind = match text {
            _ if text.starts_with("/temp-queue/") => Kind::TemporaryQueue,
            _ if text.starts_with("/temp-topic/") => Kind::TemporaryTopic,
            _ => return Ok(None),
        };
        if !self.temporaries.contains_key(text) {
            let name = values::name("the name of a temporary destination", text, name_size)?;
            let address = broker.create_temporary(kind)?.into();
            self.temporaries.insert(name, Temporary { address, was_subscribed: false });
        }
        Ok(self.temporaries.get_mut(text))
    }
}

/// Removes the spaces before a prefix such as `/queue/`, as ActiveMQ does for clients that write
/// `destination: /queue/a`. The text would otherwise name a different queue.
#[inline]
fn without_padding(text: &str) -> &str {
    let trimmed = text.trim_ascii_start();
    let has_prefix = || trimmed.starts_with('/') || !Address::is_bare(trimmed);
    if trimmed.len() < text.len() && has_prefix() { trimmed } else { text }
}
