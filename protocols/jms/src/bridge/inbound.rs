//! The inbound direction of a bridge, which moves messages from the remote broker to a local queue
//! or topic.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::BridgeSpec;
use crate::heap::{Buffer, HeapSize};
use crate::{Broker, Condition, DeadLetter, IncomingMessage, Refusal, RequestId};

/// Publishes the messages that a bridge receives, and tracks them until the router confirms them.
/// `R` is what the protocol needs to acknowledge one message to the remote broker.
///
/// A message that is itself at fault is dead-lettered locally, because many brokers drop what a
/// consumer rejects. Any other refusal pauses the bridge, and the message stays on the remote
/// broker.
pub struct Inbound<R> {
    spec: Arc<BridgeSpec>,
    /// The messages that await the router's confirmation, in order of arrival.
    pending: VecDeque<(RequestId, R, Handling)>,
    /// The total heap size of the acknowledgements in `pending`.
    ack_bytes: usize,
    via: String,
}

/// What the bridge did with a received message.
enum Handling {
    /// The message was published. This copy is kept so that it can still be dead-lettered.
    Sent(IncomingMessage),
    DeadLettered,
    Dropped,
}

/// The result of checking a message's [`VIA_PROPERTY`](super::TRAIL) for a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopCheck {
    /// The message is new to this bridge, or is returning to a queue for the first time. It is
    /// published.
    Passed,
    /// The message is a copy of one that was published on the local topic. It is dropped.
    Echo,
    /// The message keeps circulating between queues. It is dead-lettered.
    Looping,
}

/// The bodies of the pending messages are not included, because the router has them too.
impl<R> HeapSize for Inbound<R> {
    fn heap_size(&self) -> usize {
        self.pending.buffer_size() + self.ack_bytes + self.via.heap_size()
    }
}

impl<R: HeapSize> Inbound<R> {
    /// Starts the inbound direction. The protocol calls this once the remote broker is ready.
    pub fn start(spec: &Arc<BridgeSpec>, broker: &mut dyn Broker) -> Self {
        // The remote broker redelivers everything after a refused message, so none of those later
        // messages may be stored.
        broker.make_refusals_fatal();
        spec.progress.connected.store(true, Relaxed);
        Self { spec: Arc::clone(spec), pending: VecDeque::new(), ack_bytes: 0, via: String::new() }
    }

    /// Checks a message's [`VIA_PROPERTY`](super::TRAIL) value for a loop. Also returns the new value to
    /// set on the message, or `None` if this bridge does not record itself there.
    #[inline]
    pub fn check_loop(&mut self, via: &str) -> (LoopCheck, Option<&str>) {
        let check = match self.spec.count_crossings(via) {
            0 => LoopCheck::Passed,
            _ if self.spec.is_local_topic() => LoopCheck::Echo,
            1 => LoopCheck::Passed,
            _ => LoopCheck::Looping,
        };
        (check, self.spec.append_hop(via, &mut self.via))
    }

    /// Publishes, drops or dead-letters a received message, according to its loop check and its
    /// size.
    #[inline]
    pub fn receive(
        &mut self,
        broker: &mut dyn Broker,
        ack: R,
        incoming: IncomingMessage,
        check: LoopCheck,
    ) {
        let limit = self.spec.limits.message_size;
        let (request_id, handling) = match check {
            LoopCheck::Echo => (broker.barrier(), Handling::Dropped),
            LoopCheck::Looping => {
                self.dead_letter(broker, incoming, "it goes round in a loop of bridges")
            }
            LoopCheck::Passed if incoming.encoded.len() > limit => {
                let why = format!("it passes the limit of {limit} bytes (message_size)");
                self.dead_letter(broker, incoming, &why)
            }
            LoopCheck::Passed => {
                (broker.send(&self.spec.local, incoming.clone(), None), Handling::Sent(incoming))
            }
        };
        self.ack_bytes += ack.heap_size();
        self.pending.push_back((request_id, ack, handling));
    }

    /// Dead-letters a message that failed validation. `wrapper` is a valid message whose body holds
    /// the invalid one exactly as it arrived.
    pub fn receive_invalid(
        &mut self,
        broker: &mut dyn Broker,
        ack: R,
        wrapper: IncomingMessage,
        why: &str,
    ) {
        let (request_id, handling) = self.dead_letter(broker, wrapper, why);
        self.ack_bytes += ack.heap_size();
        self.pending.push_back((request_id, ack, handling));
    }

    /// Handles the router's refusal of a message. A message that can never fit is dead-lettered.
    ///
    /// # Errors
    /// Any other refusal is returned. The bridge must then pause, so the caller takes no more
    /// messages and disconnects.
    pub fn on_refused(
        &mut self,
        broker: &mut dyn Broker,
        request_id: RequestId,
        why: Refusal,
    ) -> Result<(), Refusal> {
        let Some(index) = self.pending.iter().position(|(sent, ..)| *sent == request_id) else {
            return Ok(());
        };
        let (Handling::Sent(incoming), Condition::TooLarge) =
            (&self.pending[index].2, why.condition)
        else {
            // No send from this request id on has taken effect, not even the dead-lettering of an
            // earlier message.
            let stored = self.pending.iter().take_while(|(sent, ..)| *sent < request_id).count();
            self.pending.drain(stored..).for_each(|(_, ack, _)| self.ack_bytes -= ack.heap_size());
            return Err(why);
        };
        (self.pending[index].0, self.pending[index].2) =
            self.dead_letter(broker, incoming.clone(), &why.reason);
        Ok(())
    }

    /// Handles the router's confirmation of all requests up to `request_id`. Calls `acknowledge`
    /// for each message that it covers, in order of arrival.
    #[inline]
    pub fn on_confirmed(&mut self, request_id: RequestId, mut acknowledge: impl FnMut(R)) {
        let (progress, mut moved) = (&self.spec.progress, 0);
        while let Some((_, ack, handling)) =
            self.pending.pop_front_if(|(pending, ..)| *pending <= request_id)
        {
            match handling {
                Handling::Sent(_) => moved += 1,
                Handling::DeadLettered => _ = progress.dead_lettered.fetch_add(1, Relaxed),
                Handling::Dropped => _ = progress.looped.fetch_add(1, Relaxed),
            }
            self.ack_bytes -= ack.heap_size();
            acknowledge(ack);
        }
        self.pending.trim();
        progress.moved.fetch_add(moved, Relaxed);
    }

    /// Returns the number of messages that have not been acknowledged to the remote broker yet.
    pub fn unacknowledged(&self) -> usize {
        self.pending.len()
    }

    /// Sends a message to the bridge's DLQ, without its expiry and its delivery time.
    #[cold]
    fn dead_letter(
        &self,
        broker: &mut dyn Broker,
        mut incoming: IncomingMessage,
        why: &str,
    ) -> (RequestId, Handling) {
        let origin = self.spec.local.destination().clone();
        let reason = format!("refused from the bridge {:?}: {why}", self.spec.name);
        let expired = incoming.headers.expires.take();
        incoming.headers.deliver_at = None;
        incoming.annotate().dead_letter =
            Some(DeadLetter { origin, subscription: None, reason, expired });
        (broker.send(&self.spec.dead_letters, incoming, None), Handling::DeadLettered)
    }
}
