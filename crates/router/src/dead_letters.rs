//! Moves failed, expired and dropped messages to their dead-letter or expiry queue.

use std::sync::Arc;

use ferrymq_jms::{DeadLetter, Destination, IncomingMessage, Kind, Message, Metadata};
use ferrymq_store::{QueueId, Seq};
use ferrymq_system::Permit;
use tracing::warn;

use crate::Router;
use crate::change::Change;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::{NewEntry, Queue};
use crate::queue_store::QueueStore;
use crate::tenants::Tenant;

/// The reasons of the dead letters that no consumer has caused.
const EXPIRED: &str = "expired";
const DROPPED: &str = "dropped from a full queue";

/// A longer chain of queues that each pass their messages on to the next is taken for a cycle.
const MAX_CHAIN_LENGTH: usize = 64;

/// A message that its queue has given up, and that the journal still lists in that queue.
pub(crate) struct PendingDeadLetter {
    pub(crate) message: Message,
    pub(crate) from: QueueId,
    /// Whether the journal has a definition of the queue `from`.
    pub(crate) is_from_journal: bool,
    /// The log and the sequence number under which the message is stored, if it is on disk.
    pub(crate) stored: Option<(Log, Seq)>,
    pub(crate) cause: Cause,
    /// The dead-letter queue that the settings of the queue `from` name, if they name one.
    pub(crate) own_dlq: Option<Destination>,
    /// The user whom the queue `from` belongs to.
    pub(crate) tenant: Option<Arc<Tenant>>,
    /// Reserves the room in the journal for the move.
    pub(crate) permits: Vec<Permit>,
    pub(crate) batch: MoveBatch,
}

/// Is shared by the dead letters that one change moves, and so lives until they have all moved. Their
/// queues give no dead letter to another change meanwhile, because it could overtake them.
pub(crate) type MoveBatch = Arc<()>;

/// Why a message is dead-lettered.
pub(crate) enum Cause {
    /// The message expired, and goes to this expiry queue.
    Expired(Destination),
    /// The message was dropped from a full queue, and goes to this queue.
    Dropped(Destination),
    /// Delivery failed for this reason.
    Failed(String),
}

/// Moves a message in one journal batch, so that a crash leaves it in exactly one queue.
pub(crate) fn move_to_dlq(change: &mut Change<'_>, pending: PendingDeadLetter) {
    let PendingDeadLetter {
        message,
        from,
        is_from_journal,
        stored,
        cause,
        own_dlq,
        tenant,
        permits,
        batch,
    } = pending;
    let router = change.router;
    let remove_from_source = |effects: &mut Effects| {
        stored.into_iter().for_each(|(log, seq)| effects.record_removal(log, from, seq));
    };
    let Some((dlq, reason)) = choose_dlq(router, &message, cause, own_dlq) else {
        return remove_from_source(change.effects);
    };
    let origin = message.metadata().destination.clone();
    let subscription = origin.kind().is_topic().then_some(from);
    if subscription.is_some() && !is_from_journal && router.disk.exists() {
        // The dead letter names its subscription by id and outlives it. Defining and deleting that
        // id in the journal keeps a later start from giving it to another queue.
        let mut store = QueueStore::new(from, None);
        store.define(Log::Journal, change.effects);
        store.delete(change.effects);
    }
    let (mut incoming, metadata) = redirect(router, &message, &dlq);
    let expired = incoming.headers.expires.take();
    incoming.headers.deliver_at = None;
    incoming.annotate().dead_letter = Some(DeadLetter { origin, subscription, reason, expired });
    incoming.annotate().revived = false;
    let entry = NewEntry::new(message.derive(incoming, metadata));
    let own_tenant = std::mem::replace(&mut change.effects.tenant, tenant.clone());
    router.queues.update_or_create(change, &dlq, |state, effects| {
        remove_from_source(effects);
        // A restart or a failover could undo the move, and then deliver the message a second time.
        if entry.persistent {
            state.hold_back_until_durable();
        }
        state.push_dead_letter(&entry, tenant.as_deref(), effects);
    });
    change.effects.tenant = own_tenant;
    drop((permits, batch));
}

/// Returns the name of a destination's dead-letter queue, which is always on this node.
pub(crate) fn dlq_name(router: &Router, destination: &Destination) -> Destination {
    let name = [Destination::DLQ_PREFIX, destination.name()].concat();
    router.network.without_node(&Destination::new(Kind::Queue, name))
}

/// Prepares a message that leaves its queue or subscription for another destination.
///
/// All copies of a published message share one id, and two of them may be moved to the same queue.
/// A copy therefore gets an id of its own when it first leaves its subscription.
pub(crate) fn redirect(
    router: &Router,
    message: &Message,
    to: &Destination,
) -> (IncomingMessage, Metadata) {
    let mut incoming = message.incoming().clone();
    let mut metadata = Metadata { destination: to.clone(), ..*message.metadata() };
    if message.metadata().destination.kind().is_topic() && incoming.annotate().original_id.is_none()
    {
        let original = std::mem::replace(&mut metadata.id, router.ids.next_message_id());
        incoming.annotate().original_id = Some(original);
    }
    (incoming, metadata)
}

/// Returns the queue and the reason for a dead letter, or `None` if the message is dropped instead.
fn choose_dlq(
    router: &Router,
    message: &Message,
    cause: Cause,
    own_dlq: Option<Destination>,
) -> Option<(Destination, String)> {
    let (id, from) = (message.metadata().id, &message.metadata().destination);
    let size = message.encoded().len();
    let (to, reason) = match cause {
        Cause::Expired(to) => (to, EXPIRED),
        Cause::Dropped(to) => (to, DROPPED),
        Cause::Failed(reason) if from.kind().is_temporary() && own_dlq.is_none() => {
            router.counts.dropped.add(1);
            warn!(%id, reason, "dropped a message that failed on a temporary destination");
            return None;
        }
        Cause::Failed(reason) => {
            warn!(%id, %from, reason, "dead-lettered a message");
            let to = own_dlq.clone().unwrap_or_else(|| dlq_name(router, from));
            return Some((unless_full(router, from, to, own_dlq.as_ref(), size), reason));
        }
    };
    let to = unless_full(router, from, to, own_dlq.as_ref(), size);
    if would_circle(router, message, &to, reason == DROPPED) {
        router.counts.dropped.add(1);
        warn!(%id, %from, %to, reason, "discarded a message that would circle among queues");
        return None;
    }
    Some((to, reason.into()))
}

/// Returns the queue `to`, unless the settings of `from` chose it as their `own_dlq` and it would
/// refuse a send of `size` bytes. The default dead-letter queue then takes its place, so that the
/// cap holds and the message is kept.
fn unless_full(
    router: &Router,
    from: &Destination,
    to: Destination,
    own_dlq: Option<&Destination>,
    size: usize,
) -> Destination {
    let is_full = |queue: Arc<Queue>| queue.lock().check_room(&queue, 1, size).is_err();
    match own_dlq == Some(&to) && router.queues.get(&to).is_some_and(is_full) {
        true => dlq_name(router, from),
        false => to,
    }
}

/// Returns whether a message would go round a cycle of queues for ever if it moved to the queue `to`.
/// Only a message that has expired or been dropped before can be in a cycle.
///
/// It does not circle if a queue on the way keeps it. A consumer gets its chance in every round, if
/// a round takes time. Otherwise the message goes only as far as the next queue with a consumer.
fn would_circle(router: &Router, message: &Message, to: &Destination, is_dropped: bool) -> bool {
    let letter = message.broker_annotations().and_then(|found| found.dead_letter.as_ref());
    if !letter.is_some_and(|letter| [EXPIRED, DROPPED].contains(&letter.reason.as_str())) {
        return false;
    }
    let (from, size) = (&message.metadata().destination, message.encoded().len());
    let (mut name, mut visited) = (to.clone(), Vec::new());
    let (mut takes_time, mut has_consumers, mut was_offered) = (false, false, false);
    while visited.len() < MAX_CHAIN_LENGTH {
        let Some(queue) = router.queues.get(&name) else { return false };
        let (state, is_source) = (queue.lock(), name == *from);
        let policy = state.policy();
        let stays = !policy.drops_oldest()
            || !(is_source && is_dropped) && state.check_spare_room(&queue, size).is_ok();
        let next = policy.automatic_target().filter(|_| !stays || policy.message_ttl.is_some());
        let Some(next) = next.cloned() else { return false };
        takes_time |= stays && policy.message_ttl.is_some_and(|ttl| !ttl.is_zero());
        has_consumers |= state.has_consumers();
        if is_source {
            was_offered = state.has_consumers();
            break;
        }
        let own_dlq = policy.dead_letter_queue.clone();
        drop(state);
        let next = unless_full(router, &name, next, own_dlq.as_ref(), size);
        visited.push(std::mem::replace(&mut name, next));
        if visited.contains(&name) {
            // The message has yet to enter this cycle, and is examined again once it has.
            return false;
        }
    }
    !has_consumers || was_offered && !takes_time
}
