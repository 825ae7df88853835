//! Publishes a batch of messages to all their queues, locking each queue once and staging one
//! journal batch.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{Condition, ConsumerId, Refusal, RequestId, SelectorInput, TransactionId};
use ferrymq_store::{KeyHash, QueueId, QueueOp, Seq};
use parking_lot::MutexGuard;

use crate::Router;
use crate::change::Change;
use crate::disk::Log;
use crate::duplicates::{DuplicateIds, DuplicateWindow, scoped_id};
use crate::effects::Effects;
use crate::queue::{NewEntry, Queue, State};
use crate::resources::Memory;
use crate::retention::add_late_subscribers;
use crate::routing::Route;
use crate::schedules;
use crate::subscriptions::Publisher;
use crate::tenants::{QuotaCheck, Tenant};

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
}

type Refusals = Vec<(RequestId, Refusal)>;

/// The schedules that a batch has recorded. They start once it is staged and no lock is held.
type NewSchedules = Vec<Box<schedules::Entry>>;

/// What a batch will lock and where each message goes. It is computed with no lock held.
#[derive(Default)]
struct Plan<'a> {
    /// The queues to lock, in order of id.
    queues: Vec<&'a Arc<Queue>>,
    /// The duplicate windows to lock, in order of id.
    windows: Vec<Arc<DuplicateWindow>>,
    steps: Vec<Step<'a>>,
    /// Indices into `queues`, for all steps.
    targets: Vec<usize>,
}

/// The part of a [`Plan`] for one message.
struct Step<'a> {
    message: &'a RoutedMessage,
    /// The message's range of [`Plan::targets`].
    targets: Range<usize>,
    /// An index into [`Plan::windows`], and the message's duplicate id.
    duplicate_id: Option<(usize, KeyHash)>,
}

/// A plan whose queues and duplicate windows are locked.
struct LockedPlan<'a, 'w, 'q> {
    plan: &'a Plan<'a>,
    windows: &'a mut [MutexGuard<'w, DuplicateIds>],
    states: &'a mut [MutexGuard<'q, State>],
    new_schedules: &'a mut NewSchedules,
}

/// Returns whether a batch of this size may take another message. The memory budget is checked
/// between batches, so one batch must be a small part of it.
#[inline]
pub(crate) fn batch_has_room(memory: &Memory, entries: usize, bytes: usize) -> bool {
    entries < MAX_BATCH_ENTRIES && bytes < memory.limit() / 64
}

/// Puts `messages` in their queues and empties the list. Returns, in order, the requests that were
/// refused because a queue is full or can no longer be reached.
pub(crate) fn publish(
    change: &mut Change<'_>,
    messages: &mut Vec<RoutedMessage>,
    from: &[Publisher],
    mode: PublishMode<'_>,
) -> Refusals {
    let gate = change.router.retention_gate.enter(messages);
    if gate.is_some()
        && mode.commit().is_some()
        && let Err(refusal) = add_late_subscribers(change, messages, from)
    {
        return messages
            .drain(..)
            .next()
            .map(|first| (first.request_id, refusal))
            .into_iter()
            .collect();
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
                PublishMode::Commit(_) | PublishMode::Firing(_) => {
                    messages.clear();
                    return unroutable;
                }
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

impl<'a> Plan<'a> {
    fn new(
        router: &Router,
        messages: &'a [RoutedMessage],
        from: &[Publisher],
        mode: PublishMode<'a>,
    ) -> Self {
        let runs = || messages.chunk_by(|a, b| Arc::ptr_eq(&a.route, &b.route));
        let mut plan = Self { steps: Vec::with_capacity(messages.len()), ..Self::default() };
        plan.queues =
            runs().flat_map(|run| &run[0].route.queues).chain(mode.consumed_from()).collect();
        plan.queues.sort_by_key(|queue| queue.id);
        plan.queues.dedup_by_key(|queue| queue.id);

        let mut indices = Vec::new();
        for run in runs() {
            indices.clear();
            indices.extend(run[0].route.queues.iter().map(|queue| plan.index_of(queue)));
            run.iter().for_each(|message| plan.add_step(message, &indices, from));
        }
        if plan.targets.len() < plan.queues.len() {
            plan.drop_unaffected_queues(mode);
        }
        if messages.iter().any(|message| message.entry.duplicate_id.is_some()) {
            plan.add_duplicate_ids(router);
        }
        plan
    }

    /// Carries the plan out. Returns `None`, having changed nothing, if a queue was deleted after the
    /// plan was made.
    fn execute(
        &self,
        change: &mut Change<'_>,
        mode: PublishMode<'_>,
        new_schedules: &mut NewSchedules,
    ) -> Option<Refusals> {
        let router = change.router;
        let mut windows: Vec<_> = self.windows.iter().map(|window| window.ids.lock()).collect();
        let refused = change.update_all(&self.queues, |states, effects| {
            let mut locked =
                LockedPlan { plan: self, windows: &mut windows, states, new_schedules };
            (!locked.has_closed_target()).then(|| match mode {
                PublishMode::Relayed(mark) => locked.push_relayed(mark, effects),
                _ => locked.push_all(router, mode, effects),
            })
        })?;
        windows.iter_mut().for_each(|window| window.order_confirmations(change.effects));
        Some(refused)
    }

    fn index_of(&self, queue: &Queue) -> usize {
        self.queues.partition_point(|other| other.id < queue.id)
    }

    /// Adds a message whose route has the queues at `indices`, and evaluates their selectors.
    fn add_step(&mut self, message: &'a RoutedMessage, indices: &[usize], from: &[Publisher]) {
        let (start, route) = (self.targets.len(), &message.route);
        match message.entry.message() {
            _ if message.entry.starts_schedule => {}
            Some(message) if route.unfiltered < indices.len() => {
                let input = SelectorInput::new(message, 0);
                let admits = |index: &&usize| route.admits(self.queues[**index], &input, from);
                self.targets.extend(indices.iter().filter(admits));
            }
            _ => self.targets.extend_from_slice(indices),
        }
        self.steps.push(Step { message, targets: start..self.targets.len(), duplicate_id: None });
    }

    /// Leaves out the subscriptions whose selectors matched no message, so that they are not locked.
    fn drop_unaffected_queues(&mut self, mode: PublishMode<'a>) {
        let consumed_from = mode.consumed_from().map(|queue| self.index_of(queue));
        let mut affected: Vec<_> = self.targets.iter().copied().chain(consumed_from).collect();
        affected.sort_unstable();
        affected.dedup();
        self.queues = affected.iter().map(|&index| self.queues[index]).collect();
        for target in &mut self.targets {
            *target = affected.partition_point(|index| index < target);
        }
    }

    fn add_duplicate_ids(&mut self, router: &Router) {
        let mut found = Vec::new();
        for step in &mut self.steps {
            if let Some(id) = &step.message.entry.duplicate_id {
                let target = &step.message.route.target;
                let window = router.duplicates.window(router, &target.destination);
                found.push((self.windows.push_mut(window).id, scoped_id(**id, target), step));
            }
        }
        self.windows.sort_by_key(|window| window.id);
        self.windows.dedup_by_key(|window| window.id);
        for (window_id, id, step) in found {
            let index = self.windows.partition_point(|window| window.id < window_id);
            step.duplicate_id = Some((index, id));
        }
    }

    fn targets_of(&self, step: &Step<'_>) -> &[usize] {
        &self.targets[step.targets.clone()]
    }
}

impl LockedPlan<'_, '_, '_> {
    fn has_closed_target(&self) -> bool {
        self.states.iter().any(|state| state.is_closed())
            && (self.plan.steps.iter().filter(|step| !step.message.route.fans_out()))
                .flat_map(|step| self.plan.targets_of(step))
                .any(|index| self.states[*index].is_closed())
    }

    fn push_all(
        &mut self,
        router: &Router,
        mode: PublishMode<'_>,
        effects: &mut Effects,
    ) -> Refusals {
        let plan = self.plan;
        if let Some((commit, first)) = mode.commit().zip(plan.steps.first())
            && let Err(refusal) = self.check_timeouts(commit)
        {
            return vec![(first.message.request_id, refusal)];
        }
        let sender = effects.tenant.as_ref().filter(|tenant| tenant.limits_stored()).cloned();
        let is_bounded = sender.is_some() || self.states.iter().any(|state| state.is_bounded());
        // A consumer must not see a persistent message that a standby would not recover, or that a
        // schedule would send again after a crash.
        let holds_persistent = router.lease().is_some() || matches!(mode, PublishMode::Firing(_));
        let mut refused = Vec::new();
        for request in plan.steps.chunk_by(|a, b| a.message.request_id == b.message.request_id) {
            if is_bounded && let Err(full) = self.check_room(request, sender.as_ref()) {
                refused.push((request[0].message.request_id, full));
                match mode {
                    PublishMode::Independent | PublishMode::Relayed(_) | PublishMode::Firing(_) => {
                        continue;
                    }
                    PublishMode::UntilRefused | PublishMode::Commit(_) => break,
                }
            }
            for step in request {
                let RoutedMessage { entry, route, .. } = step.message;
                if !self.is_new(step, effects) {
                    router.counts.duplicates.add(1);
                } else if entry.starts_schedule
                    && let Some(message) = entry.message()
                {
                    let new = router.scheduler.record_new(router, message, &route.target, effects);
                    self.new_schedules.extend(new);
                } else {
                    let waits = mode.commit().is_some() || holds_persistent && entry.persistent;
                    self.push(step, waits, effects);
                }
            }
        }
        if let PublishMode::Firing(record_progress) = mode
            && refused.is_empty()
        {
            record_progress(effects);
        }
        if let Some(commit) = mode.commit().filter(|_| refused.is_empty()) {
            let filtered = plan
                .queues
                .iter()
                .zip(&mut *self.states)
                .filter(|(queue, _)| queue.filter().is_some());
            filtered.for_each(|(_, state)| state.end_unselected());
            for (consumer, queue) in commit.consumers {
                self.states[plan.index_of(queue)].commit(*consumer, commit.transaction, effects);
            }
        }
        refused
    }

    fn push_relayed(&mut self, mark: Option<(QueueId, Seq)>, effects: &mut Effects) -> Refusals {
        for step in &self.plan.steps {
            for &index in self.plan.targets_of(step) {
                self.states[index].push_relayed(&step.message.entry, effects);
            }
        }
        if let Some((id, next)) = mark {
            effects.record(Log::Journal, QueueOp::Mark(id, next));
        }
        Vec::new()
    }

    /// Refuses the sends of a transaction that has settled a delivery which timed out. Another
    /// consumer may have that message now, and would repeat the sends.
    fn check_timeouts(&self, commit: &TransactionCommit<'_>) -> Result<(), Refusal> {
        for (consumer, queue) in commit.consumers {
            if self.states[self.plan.index_of(queue)]
                .has_timed_out_in(*consumer, commit.transaction)
            {
                let reason = format!("{queue} has taken a message back after its ack_timeout");
                return Err(Condition::TimedOut.because(reason));
            }
        }
        Ok(())
    }

    /// Checks that every queue has room for its share of one request. Duplicates do not count.
    fn check_room(
        &self,
        request: &[Step<'_>],
        sender: Option<&Arc<Tenant>>,
    ) -> Result<(), Refusal> {
        let is_known = |(window, id): &(usize, KeyHash)| self.windows[*window].contains(id);
        let mut additions: Vec<(usize, (usize, usize))> = Vec::new();
        for step in request.iter().filter(|step| !step.duplicate_id.as_ref().is_some_and(is_known))
        {
            let amount = step.message.entry.amount();
            additions.extend(self.plan.targets_of(step).iter().map(|index| (*index, amount)));
        }
        additions.sort_unstable();
        let mut quotas = QuotaCheck::new(sender);
        additions.chunk_by(|a, b| a.0 == b.0).try_for_each(|same_queue| {
            let (index, _) = same_queue[0];
            let (count, bytes) = (same_queue.iter())
                .fold((0, 0), |total, (_, (count, bytes))| (total.0 + count, total.1 + bytes));
            let (queue, state) = (self.plan.queues[index], &self.states[index]);
            state.check_room(queue, count, bytes)?;
            quotas.add(queue, state.bytes(), bytes)
        })
    }

    /// Returns whether a message is not a duplicate, and remembers its duplicate id.
    fn is_new(&mut self, step: &Step<'_>, effects: &mut Effects) -> bool {
        let persistent = step.message.entry.persistent;
        step.duplicate_id
            .is_none_or(|(window, id)| self.windows[window].insert(id, persistent, effects))
    }

    fn push(&mut self, step: &Step<'_>, waits_for_journal: bool, effects: &mut Effects) {
        for &index in self.plan.targets_of(step) {
            let state = &mut self.states[index];
            if waits_for_journal {
                state.hold_back_until_durable();
            }
            let (RoutedMessage { entry, route, .. }, queue) =
                (step.message, self.plan.queues[index]);
            if state.is_closed() {
                continue;
            } else if entry.message().is_none() && route.is_late(queue) {
                state.push_late(entry, queue.filter().is_some(), effects);
            } else {
                state.push(entry, effects);
            }
        }
    }
}
