//! Links on which the client sends.

use bytes::Bytes;
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    Address, AddressCache, Condition, Context, Limits, Refusal, RequestId, TransactionId,
};

use super::address::resolve;
use crate::message::{Inspection, Sections};

/// A producer's credit covers about this many bytes of unconfirmed messages of its recent size.
const CREDIT_BYTES: usize = 8 << 20;
const MIN_CREDIT: usize = 2;
const MAX_CREDIT: usize = 16_384;
/// The message size that is assumed for a new producer.
const INITIAL_MESSAGE_SIZE: usize = 16 << 10;

/// What decides the address of a producer's messages.
#[derive(Debug)]
pub(super) enum Routing {
    /// The link's target.
    Fixed(Address),
    /// Each message's `to` property.
    Anonymous,
    /// Each message's subject, which is a routing key for this target of the link.
    BySubject(Box<str>),
}

/// The target of a producer's link, and the message size that determines its credit.
#[derive(Debug)]
pub(super) struct Producer {
    routing: Routing,
    /// The size of the largest recent message. It rises at once, and decays slowly.
    message_size: usize,
}

impl HeapSize for Producer {
    fn heap_size(&self) -> usize {
        match &self.routing {
            Routing::Fixed(to) => to.heap_size(),
            Routing::Anonymous => 0,
            Routing::BySubject(target) => target.heap_size(),
        }
    }
}

impl Producer {
    pub(super) fn new(routing: Routing) -> Self {
        Self { routing, message_size: INITIAL_MESSAGE_SIZE }
    }

    /// Returns how many unconfirmed messages the producer may have.
    #[inline]
    pub(super) fn credit_limit(&self) -> u32 {
        match self.message_size {
            size if size <= CREDIT_BYTES / MAX_CREDIT => MAX_CREDIT as u32,
            size => (CREDIT_BYTES / size).max(MIN_CREDIT) as u32,
        }
    }

    /// Validates a message and sends it to the router. `addresses` caches the addresses that were
    /// resolved for single messages.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        context: &mut Context<'_>,
        limits: &Limits,
        addresses: &mut AddressCache,
        payload: Bytes,
        transaction: Option<TransactionId>,
    ) -> Result<RequestId, Refusal> {
        let recent = self.message_size;
        self.message_size = payload.len().max(recent - recent / 8);
        let inspection = Inspection::of(&payload, limits, context.now)?;
        inspection.check_new_send()?;
        let by_subject;
        let to = 'resolved: {
            let (to, hint) = match &self.routing {
                Routing::Fixed(to) => break 'resolved to,
                Routing::Anonymous => {
                    let nowhere = "neither the link nor the message's `to` names an address";
                    let to = inspection.to().ok_or_else(|| Condition::Invalid.because(nowhere))?;
                    (to, inspection.to_kind)
                }
                Routing::BySubject(target) => {
                    by_subject = subject_address(target, &payload)?;
                    (&*by_subject, None)
                }
            };
            addresses.revalidate(context.broker);
            match addresses.get(to, hint) {
                Some(known) => known,
                None => addresses.insert(to, hint, resolve(context.broker, to, hint)?),
            }
        };
        Ok(context.broker.send(to, inspection.into_constructor()(payload), transaction))
    }
}

/// Returns the address that a message's subject selects. No subject is an empty routing key.
#[inline(never)]
fn subject_address(target: &str, payload: &[u8]) -> Result<String, Refusal> {
    let subject = Sections::parse(payload)?.properties()?.subject.unwrap_or_default();
    Ok(Address::by_subject(target, subject).expect("the target was checked at the attach"))
}
