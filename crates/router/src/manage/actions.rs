//! Deletes, moves, copies and replays messages.
//!
//! The removals and additions of one batch are one journal record, so a crash leaves every message
//! in exactly one place. The next batch starts when that record is durable.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;

use ferrymq_auth::Permission;
use ferrymq_jms::{Condition, Destination, Message, Refusal, Target};
use ferrymq_store::QueueId;
use ferrymq_system::clock::Now;

use super::manager::{Manager, QueueRef};
use super::scan::{Scan, Selection};
use crate::dead_letters::redirect;
use crate::effects::Effects;
use crate::queue::{NewEntry, Queue, ScannedMessage, Stage};
use crate::resources::{Admission, Demand, Holding, Shortage};
use crate::router::Router;
use crate::routing::Route;
use crate::tenants::QuotaCheck;
use crate::{names, quotas};

/// The prefix of a target that names a subscription by its id, because its name is ambiguous.
const SUBSCRIPTION_BY_ID: &str = "/subscriptions/";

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

/// The result of an [`Action`].
#[derive(Clone, Debug, Default)]
pub struct ActionReport {
    /// The number of messages that were deleted, moved, copied or replayed.
    pub done: usize,
    /// The number of selected messages that were left unchanged, plus the ids that were not found.
    pub skipped: usize,
    /// The reason why the first skipped message was skipped.
    pub reason: Option<String>,
}

/// Where messages are moved or copied to: a queue, or one subscription on a topic.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct MoveTarget {
    destination: Destination,
    subscription: Option<QueueId>,
}

/// The state of an [`Action`] while it runs.
struct RunningAction<'a> {
    manager: &'a Manager,
    source: &'a Arc<Queue>,
    action: &'a Action,
    effects: Effects,
    report: ActionReport,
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
        let (verb, permissions): (_, &[_]) = match action {
            Action::Delete => ("deleted", &[Permission::Manage]),
            Action::Replay => ("replayed", &[Permission::Manage]),
            // A move or a copy lets the user read the messages in another queue, so both need the
            // consume permission.
            Action::Move(_) => ("moved", &[Permission::Manage, Permission::Consume]),
            Action::Copy(_) => ("copied", &[Permission::Consume]),
        };
        let source = self.find_authorized(queue_ref, Some(permissions[0])).await?;
        permissions[1..]
            .iter()
            .try_for_each(|permission| self.check(Some(*permission), &source))?;
        let (effects, report) = (self.new_effects(), ActionReport::default());
        let mut running = RunningAction { manager: self, source: &source, action, effects, report };
        let result = running.run(selection, limit.unwrap_or(usize::MAX)).await;
        self.router().disk.written(&running.effects).await;
        if running.report.done > 0 {
            let noun = if running.report.done == 1 { "message" } else { "messages" };
            self.log_action(&format!("{verb} {} {noun}", running.report.done), &source);
        }
        match (result, running.report.done) {
            (Ok(()), _) => Ok(running.report),
            (Err(refusal), 0) => Err(refusal),
            (Err(Refusal { condition, reason }), done) => {
                Err(condition.because(format!("stopped after {done} messages: {reason}")))
            }
        }
    }

    /// Finds the subscription that lists show as `topic::name`. For a client that address means
    /// only the shared subscription, but a client's own subscription is displayed the same way.
    fn subscription_displayed_as(&self, target: &Target) -> Result<Option<Arc<Queue>>, Refusal> {
        let Some(name) = target.subscription.as_ref().filter(|_| !target.destination.is_pattern())
        else {
            return Ok(None);
        };
        let mut found = self.router().subscriptions.matching(&target.destination);
        found.retain(|queue| {
            let named = queue.subscription().and_then(|subscription| subscription.named.as_ref());
            named.is_some_and(|named| named.name.name == *name) && self.can_see(queue)
        });
        if found.len() > 1 {
            let ids: Vec<_> =
                found.iter().map(|queue| format!("{SUBSCRIPTION_BY_ID}{}", queue.id)).collect();
            return Err(Condition::Invalid.because(format!(
                "{} subscriptions on {} are named {name:?}; choose one of {}",
                found.len(),
                target.destination,
                ids.join(", ")
            )));
        }
        Ok(found.pop())
    }

    /// Deletes all messages except those that are delivered and not yet acknowledged.
    pub async fn purge(&self, queue_ref: &QueueRef) -> Result<ActionReport, Refusal> {
        self.apply(queue_ref, &Action::Delete, &Selection::default(), None).await
    }
}

impl RunningAction<'_> {
    async fn run(&mut self, selection: &Selection, limit: usize) -> Result<(), Refusal> {
        let router = self.manager.router();
        let move_target = match self.action {
            Action::Move(to) | Action::Copy(to) => Some(self.resolve_target(to).await?),
            Action::Delete | Action::Replay => None,
        };
        let deletes = matches!(self.action, Action::Delete);
        let mut scan = Scan::new(router, self.source, selection, limit);
        while self.report.done < limit
            && let Some(mut batch) = scan.next_batch(!deletes).await?
        {
            self.effects.now = Now::read();
            if !matches!(self.action, Action::Copy(_)) {
                let unacked =
                    batch.extract_if(.., |scanned| scanned.at.stage() == Stage::Unacknowledged);
                self.report.skip(unacked.count(), || "a consumer has it, unacknowledged".into());
            }
            let remaining = limit - self.report.done;
            match &move_target {
                Some(move_target) => {
                    self.move_messages(&batch[..remaining.min(batch.len())], move_target).await?
                }
                None if deletes => self.delete(&batch[..remaining.min(batch.len())]),
                None => self.replay(batch, remaining).await?,
            }
            router.disk.written(&self.effects).await;
        }
        if self.report.done < limit {
            self.report.skip(scan.missing(), || format!("{} has no such id", self.source));
        }
        Ok(())
    }

    async fn resolve_target(&mut self, text: &str) -> Result<MoveTarget, Refusal> {
        let (queue, destination) = match text.strip_prefix(SUBSCRIPTION_BY_ID).map(str::parse) {
            Some(Ok(id)) => self.subscription_by_id(id).await?,
            _ => self.queue_by_address(text)?,
        };
        if queue.id == self.source.id {
            return Err(Condition::Invalid.because(format!("the messages are in {queue} already")));
        }
        Ok(MoveTarget { destination, subscription: queue.subscription().map(|_| queue.id) })
    }

    /// Returns a subscription, and the topic that messages moved there will have as destination.
    async fn subscription_by_id(&self, id: QueueId) -> Result<(Arc<Queue>, Destination), Refusal> {
        let queue = self
            .manager
            .find_authorized(&QueueRef::Subscription(id), Some(Permission::Send))
            .await?;
        let topic = queue.topics().find(|topic| !topic.is_pattern()).cloned().ok_or_else(|| {
            let reason =
                format!("{queue} has only wildcards; name it as TOPIC::NAME with one topic");
            Condition::Invalid.because(reason)
        })?;
        Ok((queue, topic))
    }

    fn queue_by_address(&mut self, text: &str) -> Result<(Arc<Queue>, Destination), Refusal> {
        let router = self.manager.router();
        let address = names::resolve(router, text, None)?;
        let target = match address.targets() {
            [target] if target.subscription.is_some() || !target.destination.kind().is_topic() => {
                target
            }
            _ => {
                let reason =
                    format!("{address} is not one queue, or one subscription such as t::q");
                return Err(Condition::Invalid.because(reason));
            }
        };
        if let Some(queue) = self.manager.subscription_displayed_as(target)? {
            self.manager.check(Some(Permission::Send), &queue)?;
            return Ok((queue, target.destination.clone()));
        }
        self.manager.check_target(Some(Permission::Send), target)?;
        quotas::check_target(router, &self.effects, target)?;
        let queue = Route::find(&mut router.change(&mut self.effects), target)?.queues.remove(0);
        Ok((queue, target.destination.clone()))
    }

    fn delete(&mut self, batch: &[ScannedMessage]) {
        let done =
            self.manager.router().update(self.source, &mut self.effects, |state, effects| {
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
            let letter = scanned
                .message
                .as_ref()?
                .broker_annotations()
                .and_then(|annotations| annotations.dead_letter.clone());
            self.report.skip(letter.is_none().into(), || "it is not a dead letter".into());
            letter.map(|letter| {
                (
                    MoveTarget { destination: letter.origin, subscription: letter.subscription },
                    scanned,
                )
            })
        });
        for (origin, scanned) in dead.take(remaining) {
            by_origin.entry(origin).or_default().push(scanned);
        }
        for (origin, dead_letters) in by_origin {
            match self.check_origin(&origin) {
                Ok(()) => self.move_messages(&dead_letters, &origin).await?,
                Err(refusal) => self.report.skip(dead_letters.len(), || refusal.reason),
            }
        }
        Ok(())
    }

    fn check_origin(&mut self, origin: &MoveTarget) -> Result<(), Refusal> {
        let may_send = |to: Target| self.manager.check_target(Some(Permission::Send), &to);
        if origin.subscription.is_none() {
            // Check first, because `queue_for` creates the queue if it no longer exists.
            may_send(Target { destination: origin.destination.clone(), subscription: None })?;
        }
        let subscription = self.queue_for(origin)?.targets().find_map(|target| target.subscription);
        let target = Target { destination: origin.destination.clone(), subscription };
        self.manager.check_target(Some(Permission::Send), &target)
    }

    fn queue_for(&mut self, move_target: &MoveTarget) -> Result<Arc<Queue>, Refusal> {
        let (router, destination) = (self.manager.router(), move_target.destination.clone());
        let queue = if destination.kind().is_topic() {
            let subscriptions = router.subscriptions.matching(&destination);
            subscriptions
                .into_iter()
                .find(|queue| Some(queue.id) == move_target.subscription)
                .ok_or_else(|| {
                    let reason = match move_target.subscription {
                        Some(_) => format!("its subscription on {destination} no longer exists"),
                        None => {
                            format!("it does not say which subscription on {destination} had it")
                        }
                    };
                    Condition::Gone.because(reason)
                })?
        } else {
            let target = Target { destination, subscription: None };
            Route::find(&mut router.change(&mut self.effects), &target)?.queues.remove(0)
        };
        if queue.id == self.source.id {
            return Err(Condition::Invalid.because("it is where it came from"));
        }
        Ok(queue)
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
        let target = self.queue_for(move_target)?;
        let admission = self.admit(messages.clone(), &target, is_copy).await?;
        self.effects.has_reserved_scratch = admission.has_reserved_scratch();
        let sender = self.effects.tenant.clone().filter(|tenant| tenant.limits_stored());
        let entries: Vec<_> = messages
            .map(|message| readdress(router, message, &move_target.destination, is_copy))
            .collect();
        loop {
            let target = self.queue_for(move_target)?;
            let (mut done, mut tried) = (0, 0);
            let result = router.change(&mut self.effects).update_pair(
                self.source,
                &target,
                |from, to, effects| {
                    if to.is_closed() {
                        return None;
                    }
                    to.hold_back_until_durable();
                    Some(batch.iter().zip(&entries).try_for_each(|(scanned, new_entry)| {
                        let (_, size) = new_entry.amount();
                        to.check_spare_room(&target, size)?;
                        if is_copy || !target.has_same_tenant_as(self.source) {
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

impl ActionReport {
    fn count(&mut self, done: usize, tried: usize) {
        self.done += done;
        self.skip(tried - done, || "it was delivered, or expired, just then".into());
    }

    fn skip(&mut self, count: usize, reason: impl FnOnce() -> String) {
        self.skipped += count;
        if count > 0 {
            self.reason.get_or_insert_with(reason);
        }
    }
}
