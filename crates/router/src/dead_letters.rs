//! Where messages go that failed or expired.

use ferrymq_jms::{DeadLetter, Destination, IncomingMessage, Kind, Message, MessageId, Metadata};
use tracing::warn;

use super::Router;
use super::disk::Log;
use super::effects::Effects;
use super::queue::NewEntry;
use super::stash::QueueStore;
use ferrymq_store::{QueueId, Seq};

/// Begins the name of a dead-letter queue.
pub(super) const DEAD_LETTERS: &str = "DLQ.";

/// A message that its queue has let go of, and that the journal still has there.
pub(super) struct PendingDeadLetter {
    pub(super) message: Message,
    pub(super) from: QueueId,
    /// Whether the journal knows that queue.
    pub(super) is_from_journal: bool,
    /// Its place on disk, if it has one.
    pub(super) stored: Option<(Log, Seq)>,
    pub(super) cause: Cause,
}

pub(super) enum Cause {
    /// With the expiry queue.
    Expired(Destination),
    /// With the reason.
    Failed(String),
}

impl Router {
    /// Moves each exile in one journal batch, so a crash leaves it in exactly one of the places.
    pub(super) fn dead_letter_pending(
        &self,
        dead_letters: Vec<PendingDeadLetter>,
        effects: &mut Effects,
    ) {
        for PendingDeadLetter { message, from, is_from_journal, stored, cause } in dead_letters {
            let note_removal = |effects: &mut Effects| {
                stored.into_iter().for_each(|(log, seq)| effects.note_removal(log, from, seq));
            };
            let Some((dlq, reason)) = self.dlq(message.metadata(), cause) else {
                note_removal(effects);
                continue;
            };
            let subscription = message.metadata().destination.kind().is_topic().then_some(from);
            if subscription.is_some() && !is_from_journal && self.disk.is_some() {
                // The dead letter outlives its subscription, so no later start may reuse that id.
                let mut stash = QueueStore::new(from, None);
                stash.define(Log::Journal, effects);
                stash.delete(effects);
            }
            let new_entry = NewEntry::new(self.dead_letter(&message, subscription, &dlq, reason));
            self.with_queue(&dlq, effects, |state, effects| {
                note_removal(effects);
                // A restart or a failover could undo the move, and deliver the message again.
                if new_entry.persistent {
                    state.hold_back_until_durable();
                }
                state.push(&new_entry, effects);
            });
        }
    }

    fn dlq(&self, metadata: &Metadata, cause: Cause) -> Option<(Destination, String)> {
        let (id, from) = (metadata.id, &metadata.destination);
        match cause {
            Cause::Expired(queue) => Some((queue, "expired".into())),
            Cause::Failed(reason) if from.kind().is_temporary() => {
                self.counts.dropped.add(1);
                warn!(%id, reason, "dropped a message that failed on a temporary destination");
                None
            }
            Cause::Failed(reason) => {
                warn!(%id, %from, reason, "dead-lettered a message");
                Some((self.dead_letters_of(from), reason))
            }
        }
    }

    /// The dead-letter queue of a destination, which is always on this node.
    pub fn dead_letters_of(&self, destination: &Destination) -> Destination {
        let queue = Destination::new(Kind::Queue, [DEAD_LETTERS, destination.name()].concat());
        self.without_node(&queue)
    }

    /// Prepares a message that leaves its queue or subscription for another destination.
    ///
    /// All copies of a published message share one id, and two of them may be moved to the same
    /// queue. A copy therefore gets an id of its own when it first leaves its subscription.
    pub(super) fn redirect(
        &self,
        message: &Message,
        to: &Destination,
    ) -> (IncomingMessage, Metadata) {
        let mut incoming = message.incoming().clone();
        let mut metadata = Metadata { destination: to.clone(), ..*message.metadata() };
        if message.metadata().destination.kind().is_topic()
            && incoming.annotate().original_id.is_none()
        {
            incoming.annotate().original_id =
                Some(std::mem::replace(&mut metadata.id, self.new_id()));
        }
        (incoming, metadata)
    }

    pub(super) fn new_id(&self) -> MessageId {
        MessageId { epoch: self.epoch, serial: self.serials.add(1) }
    }

    fn dead_letter(
        &self,
        message: &Message,
        subscription: Option<QueueId>,
        dlq: &Destination,
        reason: String,
    ) -> Message {
        let (mut incoming, metadata) = self.redirect(message, dlq);
        let origin = message.metadata().destination.clone();
        let expired = incoming.headers.expires.take();
        incoming.headers.deliver_at = None;
        incoming.annotate().dead_letter =
            Some(DeadLetter { origin, subscription, reason, expired });
        incoming.annotate().revived = false;
        self.memory.adopt(incoming, metadata)
    }
}
