//! Where messages go that failed or expired.

use ferrymq_jms::{DeadLetter, Destination, Draft, Kind, Message, MessageId, Stamp};
use tracing::warn;

use super::Router;
use super::disk::Log;
use super::effects::Effects;
use super::queue::Arrival;
use super::stash::Stash;
use crate::store::{QueueId, Seq};

/// Begins the name of a dead-letter queue.
pub(super) const DEAD_LETTERS: &str = "DLQ.";

/// A message that its queue has let go of, and that the journal still has there.
pub(super) struct Exile {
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
    pub(super) fn banish(&self, exiles: Vec<Exile>, effects: &mut Effects) {
        for Exile { message, from, is_from_journal, stored, cause } in exiles {
            let note_removal = |effects: &mut Effects| {
                stored.into_iter().for_each(|(log, seq)| effects.note_removal(log, from, seq));
            };
            let Some((refuge, reason)) = self.refuge(message.stamp(), cause) else {
                note_removal(effects);
                continue;
            };
            let subscription = message.stamp().destination.kind().is_topic().then_some(from);
            if subscription.is_some() && !is_from_journal && self.disk.is_some() {
                // The dead letter outlives its subscription, so no later start may reuse that id.
                let mut stash = Stash::new(from, None);
                stash.define(Log::Journal, effects);
                stash.delete(effects);
            }
            let arrival = Arrival::new(self.dead_letter(&message, subscription, &refuge, reason));
            self.with_queue(&refuge, effects, |state, effects| {
                note_removal(effects);
                // A restart or a failover could undo the move, and deliver the message again.
                if arrival.persistent {
                    state.hold_back_until_durable();
                }
                state.push(&arrival, effects);
            });
        }
    }

    fn refuge(&self, stamp: &Stamp, cause: Cause) -> Option<(Destination, String)> {
        let (id, from) = (stamp.id, &stamp.destination);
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
    pub(crate) fn dead_letters_of(&self, destination: &Destination) -> Destination {
        let queue = Destination::new(Kind::Queue, [DEAD_LETTERS, destination.name()].concat());
        self.without_node(&queue)
    }

    /// Prepares a message that leaves its queue or subscription for another destination.
    ///
    /// All copies of a published message share one id, and two of them may be moved to the same
    /// queue. A copy therefore gets an id of its own when it first leaves its subscription.
    pub(super) fn redirect(&self, message: &Message, to: &Destination) -> (Draft, Stamp) {
        let mut draft = message.draft().clone();
        let mut stamp = Stamp { destination: to.clone(), ..*message.stamp() };
        if message.stamp().destination.kind().is_topic() && draft.amend().original_id.is_none() {
            draft.amend().original_id = Some(std::mem::replace(&mut stamp.id, self.new_id()));
        }
        (draft, stamp)
    }

    pub(super) fn new_id(&self) -> MessageId {
        MessageId { epoch: self.epoch, serial: self.serials.add(1) }
    }

    fn dead_letter(
        &self,
        message: &Message,
        subscription: Option<QueueId>,
        refuge: &Destination,
        reason: String,
    ) -> Message {
        let (mut draft, stamp) = self.redirect(message, refuge);
        let origin = message.stamp().destination.clone();
        let expired = draft.headers.expires.take();
        draft.headers.deliver_at = None;
        draft.amend().dead_letter = Some(DeadLetter { origin, subscription, reason, expired });
        draft.amend().revived = false;
        self.memory.adopt(draft, stamp)
    }
}
