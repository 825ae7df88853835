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
        let mut plan = Self { steps: Vec::with_capacity(messages.len()), ..Self::default() };
        let mut targets = Vec::new();
        for run in messages.chunk_by(|a, b| Arc::ptr_eq(&a.route, &b.route)) {
            plan.add_steps(run, from, &mut targets);
        }
        plan.number_queues(targets, mode);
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

    /// Adds messages that have the same route, and evaluates its selectors. The messages that go to
    /// all its queues share one range of `targets`.
    fn add_steps(
        &mut self,
        run: &'a [RoutedMessage],
        from: &[Publisher],
        targets: &mut Vec<&'a Arc<Queue>>,
    ) {
        let (route, mut whole_route) = (&run[0].route, None);
        for message in run {
            let start = targets.len();
            let range = match message.entry.message() {
                _ if message.entry.starts_schedule => start..start,
                Some(message) if route.is_filtered() => {
                    route
                        .select(&SelectorInput::new(message, 0), from, |queue| targets.push(queue));
                    start..targets.len()
                }
                _ => Range::clone(whole_route.get_or_insert_with(|| {
                    targets.extend(&route.queues);
                    start..targets.len()
                })),
            };
            self.steps.push(Step { message, targets: range, duplicate_id: None });
        }
    }

    /// Lists the queues to lock, and turns each of the steps' `targets` into an index of that list.
    fn number_queues(&mut self, targets: Vec<&'a Arc<Queue>>, mode: PublishMode<'a>) {
        self.targets = vec![0; targets.len()];
        let all = targets.into_iter().chain(mode.consumed_from()).enumerate();
        let mut by_id: Vec<_> = all.map(|(at, queue)| (queue.id, at, queue)).collect();
        by_id.sort_by_key(|(id, ..)| *id);
        for same_queue in by_id.chunk_by(|a, b| a.0 == b.0) {
            for (_, at, _) in same_queue {
                self.targets.get_mut(*at).into_iter().for_each(|index| *index = self.queues.len());
            }
            self.queues.push(same_queue[0].2);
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
