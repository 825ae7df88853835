//! Puts a batch of messages into all their queues, with one lock on each and one journal record.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{Condition, ConsumerId, Refusal, RequestId, SelectorInput, TransactionId};
use parking_lot::MutexGuard;
use tracing::info;

use super::Router;
use super::destinations::Route;
use super::disk::Log;
use super::duplicates::{DuplicateIds, DuplicateWindow, scoped};
use super::effects::{Effects, Source};
use super::queue::{NewEntry, Queue, State};
use super::stash::QueueStore;
use super::subscriptions::Publisher;
use ferrymq_store::{KeyHash, QueueId, QueueOp, Seq};

/// How many queue entries one post makes, so that a wide fan-out holds its locks only briefly.
pub(super) const ENTRIES_PER_POST: usize = 16 << 10;

/// A message on its way in. Neighbours with one ticket are taken together or not at all.
pub(super) struct RoutedMessage {
    pub(super) request_id: RequestId,
    pub(super) new_entry: NewEntry,
    pub(super) route: Arc<Route>,
}

/// What a refusal means for the rest of a batch.
#[derive(Clone, Copy)]
pub(super) enum Mode<'a> {
    /// Nothing.
    Each,
    /// It is dropped.
    UntilRefused,
    /// The batch has one ticket, and completes a transaction.
    Commit(&'a Commit<'a>),
    /// Another node has confirmed the batch, so a full queue refuses none. Its inbox may get a new mark.
    Relay(Option<(QueueId, Seq)>),
}

/// The transaction that a batch completes, and the consumers that have settled within it.
pub(super) struct Commit<'a> {
    pub(super) transaction: TransactionId,
    pub(super) consumers: &'a [(ConsumerId, Arc<Queue>)],
}

/// What a batch will lock and where each message goes, worked out with no lock held.
#[derive(Default)]
struct Plan<'a> {
    /// In order of id.
    queues: Vec<&'a Arc<Queue>>,
    /// In order of id.
    windows: Vec<Arc<DuplicateWindow>>,
    steps: Vec<Step<'a>>,
    /// Indices into `queues`.
    targets: Vec<usize>,
}

struct Step<'a> {
    routed: &'a RoutedMessage,
    /// Its part of [`Plan::targets`].
    targets: Range<usize>,
    /// An index into [`Plan::windows`], and the message's duplicate id.
    duplicate_id: Option<(usize, KeyHash)>,
}

/// A plan with its locks held.
struct Posting<'a> {
    plan: &'a Plan<'a>,
    windows: Vec<MutexGuard<'a, DuplicateIds>>,
    states: Vec<MutexGuard<'a, State>>,
}

impl Router {
    /// Whether a post that has so much may take another message. The budget is looked at between
    /// posts, so one must be a small part of it.
    #[inline]
    pub(super) fn may_add_to_post(&self, entries: usize, bytes: usize) -> bool {
        entries < ENTRIES_PER_POST && bytes < self.memory.limit() / 64
    }

    /// Returns the refused tickets in order: those whose queue is full or can no longer be reached.
    pub(super) fn post(
        &self,
        batch_messages: &mut Vec<RoutedMessage>,
        from: &[Publisher],
        mode: Mode<'_>,
        effects: &mut Effects,
    ) -> Vec<(RequestId, Refusal)> {
        let mut unroutable = Vec::new();
        let mut refused = loop {
            while let Err((request_id, refusal)) = self.reroute(batch_messages, effects) {
                unroutable.push((request_id, refusal));
                match mode {
                    Mode::Each | Mode::Relay(_) => {
                        batch_messages.retain(|routed| routed.request_id != request_id)
                    }
                    Mode::UntilRefused => {
                        batch_messages.retain(|routed| routed.request_id < request_id)
                    }
                    Mode::Commit(_) => {
                        batch_messages.clear();
                        return unroutable;
                    }
                }
            }
            let plan = Plan::new(self, batch_messages, from, mode);
            let windows = plan.windows.iter().map(|window| window.seen.lock()).collect();
            let states = plan.queues.iter().map(|queue| queue.lock()).collect();
            let posting = Posting { plan: &plan, windows, states };
            if !posting.has_closed_target() {
                break match mode {
                    Mode::Relay(mark) => posting.relay(self, mark, effects),
                    _ => posting.carry_out(self, mode, effects),
                };
            }
        };
        batch_messages.clear();
        self.run_deferred(effects);
        refused.append(&mut unroutable);
        refused.sort_by_key(|(request_id, _)| *request_id);
        refused
    }

    /// Renews stale routes. A message whose temporary destination has gone meanwhile is dropped.
    /// Any other routing error is returned with the ticket of the first message that has one.
    fn reroute(
        &self,
        batch_messages: &mut Vec<RoutedMessage>,
        effects: &mut Effects,
    ) -> Result<(), (RequestId, Refusal)> {
        let mut result = Ok(());
        let generation = self.generation.get();
        let mut renewed: Option<Arc<Route>> = None;
        batch_messages.retain_mut(|routed| {
            // One that waits on disk goes to those who subscribed when it was sent.
            let is_settled = routed.new_entry.message().is_none() && routed.route.fans_out();
            if routed.route.generation >= generation || is_settled || result.is_err() {
                return true;
            }
            let known = renewed.take().filter(|route| route.target == routed.route.target);
            match known.map_or_else(|| self.route(&routed.route.target, effects).map(Arc::new), Ok)
            {
                Ok(route) => routed.route = Arc::clone(renewed.insert(route)),
                Err(gone) if gone.condition == Condition::Gone => {
                    self.count_drop(&gone);
                    return false;
                }
                Err(refusal) => result = Err((routed.request_id, refusal)),
            }
            true
        });
        result
    }

    pub(super) fn count_drop(&self, gone: &Refusal) {
        self.counts.dropped.add(1);
        info!("a message was not delivered: {gone}");
    }
}

impl RoutedMessage {
    /// Moves the message to disk, once for each log that its queues use. Selectors see it first.
    pub(super) fn stash(
        &mut self,
        stash: &mut QueueStore,
        seq: Seq,
        from: &[Publisher],
        effects: &mut Effects,
    ) {
        let Self { new_entry, route, .. } = self;
        let Some(message) = new_entry.message() else { return };
        if route.unfiltered < route.queues.len() {
            let candidate = SelectorInput::new(message, 0);
            let admitted = route.queues.iter().filter(|it| route.admits(it, &candidate, from));
            let queues = admitted.cloned().collect();
            *route =
                Route::new(route.target.clone(), route.generation, route.policy.clone(), queues)
                    .into();
        }
        for log in Log::BOTH {
            if route.queues.iter().any(|queue| Log::of(queue.durable, new_entry.persistent) == log)
            {
                stash.put(log, Source::Memory(message), seq, effects);
            }
        }
        new_entry.leave_in(stash.id, seq);
    }
}

impl<'a> Mode<'a> {
    fn commit(self) -> Option<&'a Commit<'a>> {
        if let Self::Commit(commit) = self { Some(commit) } else { None }
    }
}

impl<'a> Plan<'a> {
    fn new(
        router: &Router,
        batch_messages: &'a [RoutedMessage],
        from: &[Publisher],
        mode: Mode<'a>,
    ) -> Self {
        let runs = || batch_messages.chunk_by(|a, b| Arc::ptr_eq(&a.route, &b.route));
        let sources =
            mode.commit().into_iter().flat_map(|commit| commit.consumers).map(|(_, queue)| queue);
        let mut plan = Self { steps: Vec::with_capacity(batch_messages.len()), ..Self::default() };
        plan.queues = runs().flat_map(|run| &run[0].route.queues).chain(sources).collect();
        plan.queues.sort_by_key(|queue| queue.id);
        plan.queues.dedup_by_key(|queue| queue.id);

        let mut indices = Vec::new();
        for run in runs() {
            indices.clear();
            indices.extend(run[0].route.queues.iter().map(|queue| plan.index_of(queue)));
            run.iter().for_each(|routed| plan.add(routed, &indices, from));
        }
        if batch_messages.iter().any(|routed| routed.new_entry.duplicate_id.is_some()) {
            plan.add_duplicate_ids(router);
        }
        plan
    }

    fn index_of(&self, queue: &Queue) -> usize {
        self.queues.partition_point(|other| other.id < queue.id)
    }

    fn add(&mut self, routed: &'a RoutedMessage, indices: &[usize], from: &[Publisher]) {
        let (start, route) = (self.targets.len(), &routed.route);
        match routed.new_entry.message() {
            Some(message) if route.unfiltered < indices.len() => {
                let candidate = SelectorInput::new(message, 0);
                let passing =
                    indices.iter().filter(|it| route.admits(self.queues[**it], &candidate, from));
                self.targets.extend(passing);
            }
            _ => self.targets.extend_from_slice(indices),
        }
        self.steps.push(Step { routed, targets: start..self.targets.len(), duplicate_id: None });
    }

    fn add_duplicate_ids(&mut self, router: &Router) {
        let mut found = Vec::new();
        for step in &mut self.steps {
            if let Some(id) = &step.routed.new_entry.duplicate_id {
                let window = router.window(&step.routed.route.target.destination);
                found.push((
                    self.windows.push_mut(window).id,
                    scoped(**id, &step.routed.route.target),
                    step,
                ));
            }
        }
        self.windows.sort_by_key(|window| window.id);
        self.windows.dedup_by_key(|window| window.id);
        for (window, id, step) in found {
            step.duplicate_id = Some((self.windows.partition_point(|it| it.id < window), id));
        }
    }

    fn targets_of(&self, step: &Step<'_>) -> &[usize] {
        &self.targets[step.targets.clone()]
    }
}

impl Posting<'_> {
    fn has_closed_target(&self) -> bool {
        self.states.iter().any(|state| state.is_closed())
            && (self.plan.steps.iter().filter(|step| !step.routed.route.fans_out()))
                .any(|step| self.states[self.plan.targets_of(step)[0]].is_closed())
    }

    fn carry_out(
        mut self,
        router: &Router,
        mode: Mode<'_>,
        effects: &mut Effects,
    ) -> Vec<(RequestId, Refusal)> {
        let plan = self.plan;
        let bounded = self.states.iter().any(|state| state.is_bounded());
        let mut refused = Vec::new();
        for unit in plan.steps.chunk_by(|a, b| a.routed.request_id == b.routed.request_id) {
            if bounded && let Err(full) = self.check_room(unit) {
                refused.push((unit[0].routed.request_id, full));
                match mode {
                    Mode::Each | Mode::Relay(_) => continue,
                    Mode::UntilRefused | Mode::Commit(_) => break,
                }
            }
            for step in unit {
                if self.is_new(step, effects) {
                    // No consumer may see what a broker that takes over would not have.
                    let is_shared = router.lease.is_some() && step.routed.new_entry.persistent;
                    self.push(step, mode.commit().is_some() || is_shared, effects);
                } else {
                    router.counts.duplicates.add(1);
                }
            }
        }
        if let Some(commit) = mode.commit().filter(|_| refused.is_empty()) {
            for (consumer, queue) in commit.consumers {
                self.states[plan.index_of(queue)].commit(*consumer, commit.transaction, effects);
            }
        }
        router.unlock(&plan.queues, self.states, effects);
        for seen in &mut self.windows {
            effects.depend_on(seen.position);
            seen.position = effects.position(Log::Journal);
        }
        refused
    }

    fn relay(
        mut self,
        router: &Router,
        mark: Option<(QueueId, Seq)>,
        effects: &mut Effects,
    ) -> Vec<(RequestId, Refusal)> {
        for step in &self.plan.steps {
            for &index in self.plan.targets_of(step) {
                self.states[index].push_relayed(&step.routed.new_entry, effects);
            }
        }
        if let Some((inbox, next)) = mark {
            effects.note(Log::Journal, QueueOp::Mark(inbox, next));
        }
        router.unlock(&self.plan.queues, self.states, effects);
        Vec::new()
    }

    fn check_room(&self, unit: &[Step<'_>]) -> Result<(), Refusal> {
        let known = |(window, id): &(usize, KeyHash)| self.windows[*window].contains(id);
        let mut additions: Vec<(usize, (usize, usize))> = Vec::new();
        for step in unit.iter().filter(|step| !step.duplicate_id.as_ref().is_some_and(known)) {
            let amount = step.routed.new_entry.amount();
            additions.extend(self.plan.targets_of(step).iter().map(|index| (*index, amount)));
        }
        additions.sort_unstable();
        additions.chunk_by(|a, b| a.0 == b.0).try_for_each(|same_queue| {
            let (index, _) = same_queue[0];
            let (count, bytes) =
                same_queue.iter().fold((0, 0), |all, (_, it)| (all.0 + it.0, all.1 + it.1));
            self.states[index].check_room(self.plan.queues[index], count, bytes)
        })
    }

    fn is_new(&mut self, step: &Step<'_>, effects: &mut Effects) -> bool {
        let persistent = step.routed.new_entry.persistent;
        step.duplicate_id
            .is_none_or(|(window, id)| self.windows[window].insert(id, persistent, effects))
    }

    fn push(&mut self, step: &Step<'_>, awaits_journal: bool, effects: &mut Effects) {
        for &index in self.plan.targets_of(step) {
            let state = &mut self.states[index];
            if awaits_journal {
                state.hold_back_until_durable();
            }
            if !state.is_closed() {
                state.push(&step.routed.new_entry, effects);
            }
        }
    }
}
