//! From the other broker to a queue or topic here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Plan;
use crate::{Broker, Condition, DeadLetter, IncomingMessage, Refusal, RequestId};

/// A bridge's sends, each with the `R` that acknowledges it at its source once it is confirmed.
///
/// A message that is itself at fault is dead-lettered here, since many brokers drop what a consumer
/// rejects. Any other refusal pauses the bridge, and leaves the message at its source.
pub struct Inbound<R> {
    plan: Arc<Plan>,
    /// In the order of arrival.
    pending: VecDeque<(RequestId, R, Fate)>,
    trail: String,
}

enum Fate {
    /// With the means to dead-letter it.
    Sent(IncomingMessage),
    DeadLettered,
    Dropped,
}

/// What a message's trail says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visit {
    /// It is new here, or else is coming back to a queue for the first time.
    Welcome,
    /// It is a copy of one that was published on the local topic.
    Echo,
    /// It goes round and round between queues.
    Looping,
}

impl<R> Inbound<R> {
    /// Starts taking messages, now that the other broker is ready.
    pub fn start(plan: &Arc<Plan>, broker: &mut dyn Broker) -> Self {
        // The source sends again all that is behind a refused message, so none of it may be stored.
        broker.make_refusals_fatal();
        plan.progress.connected.store(true, Relaxed);
        Self { plan: Arc::clone(plan), pending: VecDeque::new(), trail: String::new() }
    }

    /// Judges a message by its [`TRAIL`](super::TRAIL), and returns the one to give it.
    #[inline]
    pub fn follow(&mut self, trail: &str) -> (Visit, Option<&str>) {
        let visit = match self.plan.crossings(trail) {
            0 => Visit::Welcome,
            _ if self.plan.takes_copies() => Visit::Echo,
            1 => Visit::Welcome,
            _ => Visit::Looping,
        };
        (visit, self.plan.extend(trail, &mut self.trail))
    }

    /// Takes a message in.
    #[inline]
    pub fn take(
        &mut self,
        broker: &mut dyn Broker,
        receipt: R,
        incoming: IncomingMessage,
        visit: Visit,
    ) {
        let limit = self.plan.limits.message_size;
        let (request_id, fate) = match visit {
            Visit::Echo => (broker.barrier(), Fate::Dropped),
            Visit::Looping => self.bury(broker, incoming, "it goes round in a loop of bridges"),
            Visit::Welcome if incoming.encoded.len() > limit => {
                let why = format!("it passes the limit of {limit} bytes (message_size)");
                self.bury(broker, incoming, &why)
            }
            Visit::Welcome => {
                (broker.send(&self.plan.local, incoming.clone(), None), Fate::Sent(incoming))
            }
        };
        self.pending.push_back((request_id, receipt, fate));
    }

    /// Dead-letters a message that is not valid. The body of `wrapper` is all of it, as it came.
    pub fn take_invalid(
        &mut self,
        broker: &mut dyn Broker,
        receipt: R,
        wrapper: IncomingMessage,
        why: &str,
    ) {
        let (request_id, fate) = self.bury(broker, wrapper, why);
        self.pending.push_back((request_id, receipt, fate));
    }

    /// Handles the router's refusal of a message, and dead-letters one that can never fit.
    ///
    /// # Errors
    /// The bridge is to pause, so the caller takes no more messages, and leaves.
    pub fn on_refused(
        &mut self,
        broker: &mut dyn Broker,
        request_id: RequestId,
        why: Refusal,
    ) -> Result<(), Refusal> {
        let Some(index) = self.pending.iter().position(|(sent, ..)| *sent == request_id) else {
            return Ok(());
        };
        let (Fate::Sent(incoming), Condition::TooLarge) = (&self.pending[index].2, why.condition)
        else {
            // No send from this one on has taken effect, even that of an earlier dead letter.
            let stored = self.pending.iter().take_while(|(sent, ..)| *sent < request_id).count();
            self.pending.truncate(stored);
            return Err(why);
        };
        (self.pending[index].0, self.pending[index].2) =
            self.bury(broker, incoming.clone(), &why.reason);
        Ok(())
    }

    /// Shows `acknowledge`, in order, the messages that are now safe here.
    #[inline]
    pub fn on_confirmed(&mut self, request_id: RequestId, mut acknowledge: impl FnMut(R)) {
        let (progress, mut moved) = (&self.plan.progress, 0);
        while let Some((_, receipt, fate)) = self.pending.pop_front_if(|(it, ..)| *it <= request_id)
        {
            match fate {
                Fate::Sent(_) => moved += 1,
                Fate::DeadLettered => _ = progress.dead_lettered.fetch_add(1, Relaxed),
                Fate::Dropped => _ = progress.looped.fetch_add(1, Relaxed),
            }
            acknowledge(receipt);
        }
        progress.moved.fetch_add(moved, Relaxed);
    }

    /// How many messages are not yet acknowledged.
    pub fn unacknowledged(&self) -> usize {
        self.pending.len()
    }

    #[cold]
    fn bury(
        &self,
        broker: &mut dyn Broker,
        mut incoming: IncomingMessage,
        why: &str,
    ) -> (RequestId, Fate) {
        let origin = self.plan.local.destination().clone();
        let reason = format!("refused from the bridge {:?}: {why}", self.plan.name);
        let expired = incoming.headers.expires.take();
        incoming.headers.deliver_at = None;
        incoming.annotate().dead_letter =
            Some(DeadLetter { origin, subscription: None, reason, expired });
        (broker.send(&self.plan.dead_letters, incoming, None), Fate::DeadLettered)
    }
}
