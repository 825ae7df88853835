//! Deleting, moving, copying and replaying messages.
//!
//! Each window's removals and arrivals are one record of the journal, so a crash leaves every
//! message in exactly one place. The next window waits until that is durable.

use crate::dead_letters::redirect;
use crate::names;
use crate::quotas;
use crate::routing::Route;
use std::collections::BTreeMap;
use std::sync::Arc;

use ferrymq_jms::{Condition, Destination, Message, Refusal, Target};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::scan::{Scan, Selection};
use super::{Manager, QueueRef};
use crate::Router;
use crate::effects::Effects;
use crate::queue::{NewEntry, Queue, ScannedMessage, Stage};
use crate::resources::ResourceAlarm;
use ferrymq_auth::Permission;
use ferrymq_store::QueueId;
use ferrymq_system::clock::Now;

/// Begins a target that names a subscription by its id, for when its name is ambiguous.
const SUBSCRIPTION_BY_ID: &str = "/subscriptions/";

/// What to do with chosen messages.
#[derive(Clone, Debug)]
pub enum Action {
    Delete,
    /// To a queue, or to a subscription such as `t::q`, in any spelling that a client could use.
    Move(String),
    /// As a move, with new ids for the copies.
    Copy(String),
    /// Moves dead letters back to the queue, or the one subscription, that they came from.
    Replay,
}

/// What came of an action.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Handled {
    /// Messages that were deleted, moved, copied or replayed.
    pub done: usize,
    /// Messages that were chosen and are left as they were, and ids that were not found.
    pub skipped: usize,
    /// Why the first of those was skipped.
    pub reason: Option<String>,
}

/// The queue of that name, or one subscription on that topic.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Goal {
    destination: Destination,
    subscription: Option<QueueId>,
}

/// An action under way.
struct Job<'a> {
    manager: &'a Manager,
    source: &'a Arc<Queue>,
    action: &'a Action,
    effects: Effects,
    handled: Handled,
}

impl Manager {
    /// Acts on up to `limit` of the messages that the queue has now, and returns once that is
    /// durable. To drop the future is to stop between two windows.
    pub async fn apply(
        &self,
        which: &QueueRef,
        action: &Action,
        selection: &Selection,
        limit: Option<usize>,
    ) -> Result<Handled, Refusal> {
        let (verb, needs): (_, &[_]) = match action {
            Action::Delete => ("deleted", &[Permission::Manage]),
            Action::Replay => ("replayed", &[Permission::Manage]),
            // Either would let someone read the messages in a queue of their own.
            Action::Move(_) => ("moved", &[Permission::Manage, Permission::Consume]),
            Action::Copy(_) => ("copied", &[Permission::Consume]),
        };
        let source = self.open(which, Some(needs[0])).await?;
        needs[1..].iter().try_for_each(|need| self.check(Some(*need), &source))?;
        let (effects, handled) = (Effects::new(Now::read()), Handled::default());
        let mut job = Job { manager: self, source: &source, action, effects, handled };
        let result = job.run(selection, limit.unwrap_or(usize::MAX)).await;
        self.router.disk.written(&job.effects).await;
        if job.handled.done > 0 {
            let noun = if job.handled.done == 1 { "message" } else { "messages" };
            self.log(&format!("{verb} {} {noun}", job.handled.done), &source);
        }
        match (result, job.handled.done) {
            (Ok(()), _) => Ok(job.handled),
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
        let mut found = self.router.subscriptions.matching(&target.destination);
        found.retain(|queue| {
            let named = queue.subscription().and_then(|subscription| subscription.named.as_ref());
            named.is_some_and(|named| named.name.name == *name) && self.sees(queue)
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

    /// Deletes all messages but those that consumers have.
    pub async fn purge(&self, which: &QueueRef) -> Result<Handled, Refusal> {
        self.apply(which, &Action::Delete, &Selection::default(), None).await
    }
}

impl Job<'_> {
    async fn run(&mut self, selection: &Selection, limit: usize) -> Result<(), Refusal> {
        let router = &self.manager.router;
        let goal = match self.action {
            Action::Move(to) | Action::Copy(to) => Some(self.goal_named(to).await?),
            Action::Delete | Action::Replay => None,
        };
        let deletes = matches!(self.action, Action::Delete);
        let mut scan = Scan::new(router, self.source, selection, limit);
        while self.handled.done < limit
            && let Some(mut window) = scan.step(!deletes).await?
        {
            self.effects.now = Now::read();
            if !matches!(self.action, Action::Copy(_)) {
                let held = window.extract_if(.., |it| it.at.stage() == Stage::Unacknowledged);
                self.handled.skip(held.count(), || "a consumer has it, unacknowledged".into());
            }
            let wanted = limit - self.handled.done;
            match &goal {
                Some(goal) => self.shift(&window[..wanted.min(window.len())], goal)?,
                None if deletes => self.delete(&window[..wanted.min(window.len())]),
                None => self.replay(window, wanted)?,
            }
            router.disk.written(&self.effects).await;
        }
        if self.handled.done < limit {
            self.handled.skip(scan.missing(), || format!("{} has no such id", self.source));
        }
        Ok(())
    }

    async fn goal_named(&mut self, text: &str) -> Result<Goal, Refusal> {
        let (queue, destination) = match text.strip_prefix(SUBSCRIPTION_BY_ID).map(str::parse) {
            Some(Ok(id)) => self.subscription_by_id(id).await?,
            _ => self.queue_by_address(text)?,
        };
        if queue.id == self.source.id {
            return Err(Condition::Invalid.because(format!("the messages are in {queue} already")));
        }
        Ok(Goal { destination, subscription: queue.subscription().map(|_| queue.id) })
    }

    /// Returns a subscription, and the topic that messages moved there will have as destination.
    async fn subscription_by_id(&self, id: QueueId) -> Result<(Arc<Queue>, Destination), Refusal> {
        let queue = self.manager.open(&QueueRef::Subscription(id), Some(Permission::Send)).await?;
        let topic = queue.topics().find(|topic| !topic.is_pattern()).cloned().ok_or_else(|| {
            let reason =
                format!("{queue} has only wildcards; name it as TOPIC::NAME with one topic");
            Condition::Invalid.because(reason)
        })?;
        Ok((queue, topic))
    }

    fn queue_by_address(&mut self, text: &str) -> Result<(Arc<Queue>, Destination), Refusal> {
        let router = &self.manager.router;
        let address = names::resolve(router, text, None)?;
        let target = match address.targets() {
            [it] if it.subscription.is_some() || !it.destination.kind().is_topic() => it,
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
        quotas::check_target(router, target)?;
        let queue = Route::find(&mut router.change(&mut self.effects), target)?.queues.remove(0);
        Ok((queue, target.destination.clone()))
    }

    fn delete(&mut self, window: &[ScannedMessage]) {
        let done = self.manager.router.update(self.source, &mut self.effects, |state, effects| {
            window.iter().filter(|scanned| state.remove_scanned(scanned, effects)).count()
        });
        self.handled.count(done, window.len());
    }

    fn replay(&mut self, window: Vec<ScannedMessage>, wanted: usize) -> Result<(), Refusal> {
        let mut by_origin = BTreeMap::<Goal, Vec<ScannedMessage>>::new();
        let dead = window.into_iter().filter_map(|scanned| {
            let letter = scanned
                .message
                .as_ref()?
                .broker_annotations()
                .and_then(|it| it.dead_letter.clone());
            self.handled.skip(letter.is_none().into(), || "it is not a dead letter".into());
            letter
                .map(|it| (Goal { destination: it.origin, subscription: it.subscription }, scanned))
        });
        for (origin, scanned) in dead.take(wanted) {
            by_origin.entry(origin).or_default().push(scanned);
        }
        for (origin, letters) in by_origin {
            match self.check_origin(&origin) {
                Ok(()) => self.shift(&letters, &origin)?,
                Err(refusal) => self.handled.skip(letters.len(), || refusal.reason),
            }
        }
        Ok(())
    }

    fn check_origin(&mut self, origin: &Goal) -> Result<(), Refusal> {
        let may_send = |to: Target| self.manager.check_target(Some(Permission::Send), &to);
        if origin.subscription.is_none() {
            // Before the queue is made afresh.
            may_send(Target { destination: origin.destination.clone(), subscription: None })?;
        }
        let subscription = self.queue_for(origin)?.targets().find_map(|it| it.subscription);
        let target = Target { destination: origin.destination.clone(), subscription };
        self.manager.check_target(Some(Permission::Send), &target)
    }

    fn queue_for(&mut self, goal: &Goal) -> Result<Arc<Queue>, Refusal> {
        let (router, destination) = (&self.manager.router, goal.destination.clone());
        let queue = if destination.kind().is_topic() {
            let subscriptions = router.subscriptions.matching(&destination);
            subscriptions.into_iter().find(|it| Some(it.id) == goal.subscription).ok_or_else(
                || {
                    let reason = match goal.subscription {
                        Some(_) => format!("its subscription on {destination} no longer exists"),
                        None => {
                            format!("it does not say which subscription on {destination} had it")
                        }
                    };
                    Condition::Gone.because(reason)
                },
            )?
        } else {
            let target = Target { destination, subscription: None };
            Route::find(&mut router.change(&mut self.effects), &target)?.queues.remove(0)
        };
        if queue.id == self.source.id {
            return Err(Condition::Invalid.because("it is where it came from"));
        }
        Ok(queue)
    }

    /// Puts messages in the goal's queue, and unless they are copies takes them out of their own.
    fn shift(&mut self, window: &[ScannedMessage], goal: &Goal) -> Result<(), Refusal> {
        let (router, copies) = (&*self.manager.router, matches!(self.action, Action::Copy(_)));
        let messages = window.iter().filter_map(|scanned| scanned.message.as_ref());
        self.check_supply(messages.clone(), copies)?;
        let arrivals: Vec<_> =
            messages.map(|it| readdress(router, it, &goal.destination, copies)).collect();
        loop {
            let target = self.queue_for(goal)?;
            let (mut done, mut tried) = (0, 0);
            let result = router.change(&mut self.effects).update_pair(
                self.source,
                &target,
                |from, to, effects| {
                    if to.is_closed() {
                        return None;
                    }
                    to.hold_back_until_durable();
                    Some(window.iter().zip(&arrivals).try_for_each(|(scanned, new_entry)| {
                        to.check_room(&target, 1, new_entry.amount().1)?;
                        tried += 1;
                        if copies || from.remove_scanned(scanned, effects) {
                            to.push(new_entry, effects);
                            done += 1;
                        }
                        Ok(())
                    }))
                },
            );
            let Some(result) = result else { continue };
            self.handled.count(done, tried);
            return result;
        }
    }

    /// A move frees as much memory as it takes, but the journal records its messages again.
    fn check_supply<'m>(
        &self,
        mut messages: impl Iterator<Item = &'m Message>,
        copies: bool,
    ) -> Result<(), Refusal> {
        let router = &self.manager.router;
        let persistent = messages.any(|message| message.headers().persistent);
        match router.resources.state(self.effects.now).alarm_for(persistent, || false) {
            Some(it) if it == ResourceAlarm::Disk || (copies && !router.disk.exists()) => {
                Err(Condition::LimitExceeded.because(router.resources.describe(it)))
            }
            _ => Ok(()),
        }
    }
}

/// A dead letter lives again, with no expiry, unless it goes to another dead-letter queue.
fn readdress(router: &Router, message: &Message, to: &Destination, is_copy: bool) -> NewEntry {
    let (mut incoming, mut metadata) = redirect(router, message, to);
    if !to.holds_dead_letters()
        && message.broker_annotations().is_some_and(|it| it.dead_letter.is_some())
    {
        let broker_annotations = incoming.annotate();
        (broker_annotations.dead_letter, broker_annotations.revived) = (None, true);
    }
    if is_copy {
        metadata.id = router.ids.next_message_id();
    }
    NewEntry::new(router.memory.adopt(incoming, metadata))
}

impl Handled {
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
