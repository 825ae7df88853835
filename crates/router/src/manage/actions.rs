//! Deletes, moves, copies and replays messages.
//!
//! The removals and additions of one batch are one journal record, so a crash leaves every message
//! in exactly one place. The next batch starts when that record is durable.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;

use ferrymq_auth::Permission;
use ferrymq_jms::{Destination, Message, Refusal};
use ferrymq_system::clock::Now;

use super::manager::{Manager, QueueRef};
use super::move_targets::{MoveTarget, MoveTargets};
use super::progress::{ActionReport, JobState, ProgressTracker};
use super::scan::{Scan, Selection};
use crate::dead_letters::redirect;
use crate::effects::Effects;
use crate::queue::{NewEntry, Queue, ScannedMessage, Stage};
use crate::resources::{Admission, Demand, Holding, Shortage};
use crate::router::Router;
use crate::tenants::QuotaCheck;

/// What to do with the selected messages.
#[derive(Clone, Debug)]
pub enum Action {
    /// Deletes the messages.
    Delete,
    /// Moves the messages to a queue, or to a subscription such as `t::q`. The address may have any
    /// spelling that a client could use.
    Move(String),
    /// Copies the messages to a target like that of a move. The copies get new ids.
    Copy(String),
    /// Moves dead letters back to the queue or subscription that each came from.
    Replay,
}

/// The state of an [`Action`] while it runs.
pub(super) struct RunningAction {
    manager: Manager,
    source: Arc<Queue>,
    action: Action,
    /// The target of a move or a copy.
    target: Option<MoveTarget>,
    targets: MoveTargets,
    effects: Effects,
    report: ActionReport,
}

impl Action {
    /// Returns the past participle of the action's verb, such as `deleted`.
    pub fn participle(&self) -> &'static str {
        match self {
            Self::Delete => "deleted",
            Self::Move(_) => "moved",
            Self::Copy(_) => "copied",
            Self::Replay => "replayed",
        }
    }

    /// Returns the target of a move or a copy.
    pub fn target(&self) -> Option<&str> {
        if let Self::Move(to) | Self::Copy(to) = self { Some(to) } else { None }
    }
}

impl Manager {
    /// Applies `action` to at most `limit` of the messages that are in the queue now, and returns
    /// once the result is durable. Dropping the future stops the action between two batches.
    pub async fn apply(
        &self,
        queue_ref: &QueueRef,
        action: &Action,
        selection: &Selection,
        limit: Option<usize>,
    ) -> Result<ActionReport, Refusal> {
        let mut running = RunningAction::new(self, queue_ref, action, selection).await?;
        match (running.run(selection, limit, &ProgressTracker::default()).await, running.report) {
            (Err(JobState::Failed(refusal)), ActionReport { done: 0, .. }) => Err(refusal),
            (Err(JobState::Failed(Refusal { condition, reason })), ActionReport { done, .. }) => {
                Err(condition.because(format!("stopped after {done} messages: {reason}")))
            }
            (_, report) => Ok(report),
        }
    }

    /// Deletes all messages except those that are delivered and not yet acknowledged.
    pub async fn purge(&self, queue_ref: &QueueRef) -> Result<ActionReport, Refusal> {
        self.apply(queue_ref, &Action::Delete, &Selection::default(), None).await
    }
}

impl RunningAction {
    /// Checks the user's permissions and the target, and changes nothing.
    pub(super) async fn new(
        manager: &Manager,
        queue_ref: &QueueRef,
        action: &Action,
        selection: &Selection,
    ) -> Result<Self, Refusal> {
        let is_copy = matches!(action, Action::Copy(_));
        let needed = if is_copy { Permission::Consume } else { Permission::Manage };
        let source = manager.find_authorized(queue_ref, Some(needed)).await?;
        // A move lets the user read the messages in another queue, and a search of their bodies
        // reveals what they contain.
        if action.target().is_some() || selection.text.is_some() {
            manager.check(Some(Permission::Consume), &source)?;
        }
        let targets = MoveTargets::new(manager.clone(), &source);
        let target = match action.target() {
            Some(to) => Some(targets.resolve(to).await?),
            None => None,
        };
        let (effects, report) = (manager.new_effects(), ActionReport::default());
        let (manager, action) = (manager.clone(), action.clone());
        Ok(Self { manager, source, action, target, targets, effects, report })
    }

    pub(super) fn source(&self) -> &Arc<Queue> {
        &self.source
    }

    /// Runs the action until what it has done is durable. If it ends early, the error says how.
    pub(super) async fn run(
        &mut self,
        selection: &Selection,
        limit: Option<usize>,
        tracker: &ProgressTracker,
    ) -> Result<(), JobState> {
        let result = self.run_batches(selection, limit.unwrap_or(usize::MAX), tracker).await;
        self.end_batch(tracker).await;
        if let done @ 1.. = self.report.done {
            let (verb, plural) = (self.action.participle(), if done == 1 { "" } else { "s" });
            self.manager.log_action(&format!("{verb} {done} message{plural}"), &self.source);
        }
        result
    }

    async fn run_batches(
        &mut self,
        selection: &Selection,
        limit: usize,
        tracker: &ProgressTracker,
    ) -> Result<(), JobState> {
        let (router, source) = (Arc::clone(self.manager.router()), Arc::clone(&self.source));
        let (target, deletes) = (self.target.clone(), matches!(self.action, Action::Delete));
        let mut scan = Scan::new(&router, &source, selection, limit);
        if !matches!(self.action, Action::Copy(_)) {
            scan.allow_repeats();
        }
        while self.report.done < limit
            && let Some(mut batch) = tracker.next_batch(&mut scan, !deletes).await?
        {
            self.manager.check_can_continue()?;
            self.effects.now = Now::read();
            if !matches!(self.action, Action::Copy(_)) {
                let unacked =
                    batch.extract_if(.., |scanned| scanned.at.stage() == Stage::Unacknowledged);
                self.report.skip(unacked.count(), || "a consumer has it, unacknowledged".into());
            }
            let remaining = limit - self.report.done;
            match &target {
                _ if batch.is_empty() => {}
                Some(target) => {
                    self.move_messages(&batch[..remaining.min(batch.len())], target).await?
                }
                None if deletes => self.delete(&batch[..remaining.min(batch.len())]),
                None => self.replay(batch, remaining).await?,
            }
            self.end_batch(tracker).await;
        }
        tracker.update(|progress| progress.examined = scan.examined);
        if self.report.done < limit {
            self.report.skip(scan.missing(), || format!("{source} has no such id"));
        }
        Ok(())
    }

    /// Waits until the changes so far are durable, and then reports them.
    async fn end_batch(&mut self, tracker: &ProgressTracker) {
        let has_created = self.targets.delete_unused(&mut self.effects);
        self.report.created = has_created && self.target.is_some();
        self.manager.router().disk.written(&self.effects).await;
        tracker.update(|progress| progress.report = self.report.clone());
    }

    fn delete(&mut self, batch: &[ScannedMessage]) {
        let done =
            self.manager.router().update(&self.source, &mut self.effects, |state, effects| {
                batch.iter().filter(|scanned| state.remove_scanned(scanned, effects)).count()
            });
        self.report.count(done, batch.len());
    }

    async fn replay(
        &mut self,
        batch: Vec<ScannedMessage>,
        remaining: usize,
    ) -> Result<(), Refusal> {
        let mut by_origin = BTreeMap::<MoveTarget, Vec<ScannedMessage>>::new();
        let dead = batch.into_iter().filter_map(|scanned| {
            let annotations = scanned.message.as_ref()?.broker_annotations();
            let letter = annotations.and_then(|annotations| annotations.dead_letter.as_ref());
            self.report.skip(letter.is_none().into(), || "it is not a dead letter".into());
            Some((MoveTarget::origin_of(letter?), scanned))
        });
        for (origin, scanned) in dead.take(remaining) {
            by_origin.entry(origin).or_default().push(scanned);
        }
        for (origin, dead_letters) in by_origin {
            match self.targets.check_origin(&origin, &mut self.effects) {
                Ok(()) => self.move_messages(&dead_letters, &origin).await?,
                Err(refusal) => self.report.skip(dead_letters.len(), || refusal.reason),
            }
        }
        Ok(())
    }

    /// Adds a batch of messages to the target, and removes them from the source unless the action
    /// is a copy.
    async fn move_messages(
        &mut self,
        batch: &[ScannedMessage],
        move_target: &MoveTarget,
    ) -> Result<(), Refusal> {
        let (router, is_copy) = (self.manager.router(), matches!(self.action, Action::Copy(_)));
        let messages = batch.iter().filter_map(|scanned| scanned.message.as_ref());
        let target = self.targets.queue_for(move_target, &mut self.effects)?;
        let admission = self.admit(messages.clone(), &target, is_copy).await?;
        self.effects.has_reserved_scratch = admission.has_reserved_scratch();
        let sender = self.effects.tenant.clone().filter(|tenant| tenant.limits_stored());
        let entries: Vec<_> = messages
            .map(|message| readdress(router, message, &move_target.destination, is_copy))
            .collect();
        loop {
            let target = self.targets.queue_for(move_target, &mut self.effects)?;
            let (mut done, mut tried) = (0, 0);
            let result = router.change(&mut self.effects).update_pair(
                &self.source,
                &target,
                |from, to, effects| {
                    if to.is_closed() {
                        return None;
                    }
                    to.hold_back_until_durable();
                    Some(batch.iter().zip(&entries).try_for_each(|(scanned, new_entry)| {
                        let (_, size) = new_entry.amount();
                        to.check_spare_room(&target, size)?;
                        if is_copy || !target.has_same_tenant_as(&self.source) {
                            QuotaCheck::new(sender.as_ref()).add(&target, to.bytes(), size)?;
                        }
                        tried += 1;
                        if is_copy || from.remove_scanned(scanned, effects) {
                            to.push(new_entry, effects);
                            done += 1;
                        }
                        Ok(())
                    }))
                },
            );
            let Some(result) = result else { continue };
            self.report.count(done, tried);
            return result;
        }
    }

    /// Reserves the room for a batch of messages in `target`. The action waits its turn to write, and
    /// stops at any other shortage.
    async fn admit(
        &self,
        messages: impl Iterator<Item = &Message>,
        target: &Arc<Queue>,
        is_copy: bool,
    ) -> Result<Admission, Refusal> {
        let (resources, mut admission) = (&self.manager.router().resources, Admission::default());
        let mut demand = Demand::default();
        for message in messages {
            demand.add_moved(message, target, is_copy, resources.disks().is_some());
        }
        loop {
            match admission.admit(resources, &demand, || Holding::of(std::slice::from_ref(target)))
            {
                Ok(()) => return Ok(admission),
                Err(Shortage::WriteBuffer) => {
                    poll_fn(|task| admission.poll_granted(task.waker())).await
                }
                Err(shortage) => return Err(resources.refusal(shortage)),
            }
        }
    }
}

/// Returns the entry that a message becomes in the destination `to`. A dead letter becomes an
/// ordinary message without an expiry, unless `to` is another dead-letter queue.
fn readdress(router: &Router, message: &Message, to: &Destination, is_copy: bool) -> NewEntry {
    let (mut incoming, mut metadata) = redirect(router, message, to);
    if !to.holds_dead_letters()
        && message.broker_annotations().is_some_and(|annotations| annotations.dead_letter.is_some())
    {
        let broker_annotations = incoming.annotate();
        (broker_annotations.dead_letter, broker_annotations.revived) = (None, true);
    }
    if is_copy {
        metadata.id = router.ids.next_message_id();
    }
    NewEntry::new(message.derive(incoming, metadata))
}
