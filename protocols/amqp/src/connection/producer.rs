//! Links on which the client sends.

use bytes::Bytes;
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    Address, AddressCache, Condition, Context, Limits, Refusal, RequestId, TransactionId,
};

use super::address::resolve;
use crate::message::Inspection;

/// A producer's credit covers about this many bytes of unconfirmed messages of its recent size.
const CREDIT_BYTES: usize = 8 << 20;
const MIN_CREDIT: usize = 2;
const MAX_CREDIT: usize = 16_384;
/// The message size that is assumed for a new producer.
const INITIAL_MESSAGE_SIZE: usize = 16 << 10;

/// The target of a producer's link, and the message size that determines its credit.
#[derive(Debug)]
pub(super) struct Producer {
    /// The target. An anonymous producer has none, and names an address in each message.
    to: Option<Address>,
    /// The size of the largest recent message. It rises at once, and decays slowly.
    message_size: usize,
}

impl HeapSize for Producer {
    fn heap_size(&self) -> usize {
        self.to.heap_size()
    }
}

impl Producer {
    pub(super) fn new(to: Option<Address>) -> Self {
        Self { to, message_size: INITIAL_MESSAGE_SIZE }
    }

    /// Returns how many unconfirmed messages the producer may have.
    #[inline]
    pub(super) fn credit_limit(&self) -> u32 {
        match self.message_size {
            size if size <= CREDIT_BYTES / MAX_CREDIT => MAX_CREDIT as u32,
            size => (CREDIT_BYTES / size).max(MIN_CREDIT) as u32,
        }
    }

    /// Validates a message and sends it to the router. `addresses` caches the resolved addresses of
    /// anonymous producers.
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
        let to = match &self.to {
            Some(to) => to,
            None => {
                let nowhere = "neither the link nor the message's `to` names an address";
                let to = inspection.to().ok_or_else(|| Condition::Invalid.because(nowhere))?;
                let hint = inspection.to_kind;
                match addresses.get(to, hint) {
                    Some(known) => known,
                    None => addresses.insert(to, hint, resolve(context.broker, to, hint)?),
                }
            }
        };
        Ok(context.broker.send(to, inspection.into_constructor()(payload), transaction))
    }
}
