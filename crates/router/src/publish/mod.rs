//! Publishes a batch of messages to all their queues, locking each queue once and staging one
//! journal batch.

mod locked_plan;
mod plan;

use std::sync::Arc;

use ferrymq_jms::{Condition, ConsumerId, Refusal, RequestId, TransactionId};
use ferrymq_store::{QueueId, QueueOp, Seq};

use self::plan::Plan;
use crate::change::Change;
use crate::effects::Effects;
use crate::queue::{NewEntry, Queue};
use crate::resources::Memory;
use crate::retention::add_late_subscribers;
use crate::routing::Route;
use crate::schedules;
use crate::subscriptions::Publisher;

/// One batch creates at most this many queue entries, so a wide fan-out holds its locks briefly.
pub(crate) const MAX_BATCH_ENTRIES: usize = 16 << 10;

/// A message with its route. Adjacent messages with the same request id are accepted or refused
/// together.
pub(crate) struct RoutedMessage {
    pub(crate) request_id: RequestId,
    pub(crate) entry: NewEntry,
    pub(crate) route: Arc<Route>,
}

/// What kind of batch is published, which decides what a refusal means for the rest of it.
#[derive(Clone, Copy)]
pub(crate) enum PublishMode<'a> {
    /// A refusal affects only its own request.
    Independent,
    /// The messages after a refusal are dropped.
    UntilRefused,
    /// The whole batch has one request id, and commits a transaction.
    Commit(&'a TransactionCommit<'a>),
    /// Another broker has already confirmed the batch, so a full queue refuses nothing. The mark
    /// that records the batch as received, if there is one, goes into the same journal batch.
    Relayed(Option<(QueueId, Seq)>),
    /// The batch is one firing of a schedule. If it is accepted, the function adds the schedule's
    /// progress to the same journal batch.
    Firing(&'a dyn Fn(&mut Effects)),
}

/// The transaction that a batch commits, and the consumers that have settled deliveries in it.
pub(crate) struct TransactionCommit<'a> {
    pub(crate) transaction: TransactionId,
    pub(crate) consumers: &'a [(ConsumerId, Arc<Queue>)],
    /// If the transaction has been prepared, the operations that end its record, which go into the
    /// same journal batch. No limit refuses such a commit.
    pub(crate) ends_prepared: Option<&'a [QueueOp]>,
}

type Refusals = Vec<(RequestId, Refusal)>;

/// The schedules that a batch has recorded. They start once it is staged and no lock is held.
type NewSchedules = Vec<Box<schedules::Entry>>;

/// Returns whether a batch of this size may take another message. The memory budget is checked
/// between batches, so one batch must be a small part of it.
#[inline]
pub(crate) fn batch_has_room(memory: &Memory, entries: usize, bytes: usize) -> bool {
    entries < MAX_BATCH_ENTRIES && bytes < memory.limit() / 64
}

/// Checks that the queues have room for all of a transaction's `messages`, and renews their routes.
pub(crate) fn check_room(
    change: &mut Change<'_>,
    messages: &mut Vec<RoutedMessage>,
    from: &[Publisher],
) -> Result<(), Refusal> {
    renew_routes(change, messages).map_err(|(_, refusal)| refusal)?;
    Plan::new(change.router, messages, from, PublishMode::Independent).check_room(change)
}

/// Puts `messages` in their queues and empties the list. Returns, in order, the requests that were
/// refused because a queue is full or can no longer be reached. If a commit or a firing cannot reach
/// a queue, the list keeps its messages.
pub(crate) fn publish(
    change: &mut Change<'_>,
    messages: &mut Vec<RoutedMessage>,
    from: &[Publisher],
    mode: PublishMode<'_>,
) -> Refusals {
    let gate = change.router.retention_gate.enter(messages);
    if let Some(commit) = mode.commit().filter(|_| gate.is_some())
        && let Err(refusal) = add_late_subscribers(change, messages, from)
        && commit.ends_prepared.is_none()
    {
        return messages.first().map(|first| (first.request_id, refusal)).into_iter().collect();
    }
    let (mut unroutable, mut new_schedules) = (Vec::new(), Vec::new());
    let mut refused = loop {
        while let Err((request_id, refusal)) = renew_routes(change, messages) {
            unroutable.push((request_id, refusal));
            match mode {
                PublishMode::Independent | PublishMode::Relayed(_) => {
                    messages.retain(|message| message.request_id != request_id);
                }
                PublishMode::UntilRefused => {
                    messages.retain(|message| message.request_id < request_id)
                }
                PublishMode::Commit(_) | PublishMode::Firing(_) => return unroutable,
            }
        }
        let plan = Plan::new(change.router, messages, from, mode);
        if let Some(refused) = plan.execute(change, mode, &mut new_schedules) {
            break refused;
        }
    };
    drop(gate);
    if !new_schedules.is_empty() {
        change.router.scheduler.start(new_schedules);
    }
    messages.clear();
    refused.append(&mut unroutable);
    refused.sort_by_key(|(request_id, _)| *request_id);
    refused
}

/// Replaces outdated routes. A message whose temporary destination has been deleted is dropped. Any
/// other routing error is returned, with the request id of the first message that has one.
fn renew_routes(
    change: &mut Change<'_>,
    messages: &mut Vec<RoutedMessage>,
) -> Result<(), (RequestId, Refusal)> {
    let (mut renewed, mut result) = (None::<Arc<Route>>, Ok(()));
    messages.retain_mut(|message| {
        // A topic's message that is paged out keeps its route, which its selectors have narrowed.
        let keeps_route = message.entry.message().is_none() && message.route.fans_out();
        if message.route.is_current(change.router) || keeps_route || result.is_err() {
            return true;
        }
        let known = renewed.take().filter(|route| route.target == message.route.target);
        match known.map_or_else(|| Route::find(change, &message.route.target).map(Arc::new), Ok) {
            Ok(route) => message.route = Arc::clone(renewed.insert(route)),
            Err(gone) if gone.condition == Condition::Gone => {
                change.router.counts.count_drop(&gone);
                return false;
            }
            Err(refusal) => result = Err((message.request_id, refusal)),
        }
        true
    });
    result
}

impl<'a> PublishMode<'a> {
    fn commit(self) -> Option<&'a TransactionCommit<'a>> {
        if let Self::Commit(commit) = self { Some(commit) } else { None }
    }

    /// Returns the queues whose deliveries were settled in the transaction that the batch commits.
    fn consumed_from(self) -> impl Iterator<Item = &'a Arc<Queue>> {
        self.commit().into_iter().flat_map(|commit| commit.consumers).map(|(_, queue)| queue)
    }
}
