//! Works out which queues and duplicate windows a batch needs, before any of them is locked.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{Refusal, SelectorInput};
use ferrymq_store::KeyHash;

use super::locked_plan::LockedPlan;
use super::{NewSchedules, PublishMode, Refusals, RoutedMessage};
use crate::Router;
use crate::change::Change;
use crate::duplicates::DuplicateWindow;
use crate::effects::Effects;
use crate::queue::Queue;
use crate::subscriptions::Publisher;

/// What a batch will lock and where each message goes. It is computed with no lock held.
#[derive(Default)]
pub(super) struct Plan<'a> {
    /// The queues to lock, in order of id.
    pub(super) queues: Vec<&'a Arc<Queue>>,
    /// The duplicate windows to lock, in order of id.
    windows: Vec<Arc<DuplicateWindow>>,
    pub(super) steps: Vec<Step<'a>>,
    /// Indices into `queues`, for all steps.
    targets: Vec<usize>,
}

/// The part of a [`Plan`] for one message.
pub(super) struct Step<'a> {
    pub(super) message: &'a RoutedMessage,
    /// The message's range of [`Plan::targets`].
    targets: Range<usize>,
    /// An index into [`Plan::windows`], and the message's duplicate id.
    pub(super) duplicate_id: Option<(usize, KeyHash)>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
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
    pub(super) fn execute(
        &self,
        change: &mut Change<'_>,
        mode: PublishMode<'_>,
        new_schedules: &mut NewSchedules,
    ) -> Option<Refusals> {
        let router = change.router;
        self.with_locks(change, |mut locked, effects| {
            (!locked.has_closed_target()).then(|| match mode {
                PublishMode::Relayed(mark) => locked.push_relayed(router, mark, effects),
                _ => locked.push_all(router, mode, new_schedules, effects),
            })
        })
    }

    /// Checks that the queues have room for all the messages together, and changes nothing.
    pub(super) fn check_room(&self, change: &mut Change<'_>) -> Result<(), Refusal> {
        self.with_locks(change, |locked, effects| {
            locked.check_room(&self.steps, effects.tenant.as_ref())
        })
    }

    #[inline]
    fn with_locks<R>(
        &self,
        change: &mut Change<'_>,
        update: impl FnOnce(LockedPlan<'_, '_, '_>, &mut Effects) -> R,
    ) -> R {
        let mut windows: Vec<_> = self.windows.iter().map(|window| window.ids.lock()).collect();
        let result = change.update_all(&self.queues, |states, effects| {
            update(LockedPlan { plan: self, windows: &mut windows, states }, effects)
        });
        windows.iter_mut().for_each(|window| window.order_confirmations(change.effects));
        result
    }

    pub(super) fn index_of(&self, queue: &Queue) -> usize {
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
                let (window, id) = id.locate(router, &step.message.route.target);
                found.push((self.windows.push_mut(window).id, id, step));
            }
        }
        self.windows.sort_by_key(|window| window.id);
        self.windows.dedup_by_key(|window| window.id);
        for (window_id, id, step) in found {
            let index = self.windows.partition_point(|window| window.id < window_id);
            step.duplicate_id = Some((index, id));
        }
    }

    pub(super) fn targets_of(&self, step: &Step<'_>) -> &[usize] {
        &self.targets[step.targets.clone()]
    }
}
