//! The settings that a session has declared for the destinations that it sends to.

use ferrymq_jms::{Condition, Kind, QueueSettings, Refusal, Target};
use ferrymq_system::Permit;
use ferrymq_system::clock::MonotonicTime;
use foldhash::HashMap;

use super::ClientSession;
use super::context::SessionContext;
use crate::declaration::Declaration;
use crate::effects::Effects;
use crate::queue::State;
use crate::routing::SMALL_CACHE;
use crate::subscriptions::Subscription;

/// The list is emptied when it has this many targets.
const CAPACITY: usize = 4096;

/// Some clients repeat their settings with every send. This list lets the session look at each
/// queue at most once in a millisecond.
pub(super) struct Declared {
    /// The settings of each target, and when its queue was last seen to exist.
    by_target: HashMap<Target, (QueueSettings, MonotonicTime)>,
    metadata: Permit,
}

impl Declared {
    fn insert(&mut self, target: &Target, settings: &QueueSettings, now: MonotonicTime) {
        let capacity = if self.metadata.budget().available() == 0 { SMALL_CACHE } else { CAPACITY };
        if self.by_target.len() >= capacity {
            self.by_target = HashMap::default();
            self.metadata.resize(0);
        }
        if self.by_target.insert(target.clone(), (settings.clone(), now)).is_none() {
            let names = target.destination.name().len()
                + target.subscription.as_deref().map_or(0, str::len)
                + settings.dead_letter_queue.as_ref().map_or(0, |queue| queue.name().len());
            self.metadata.add(2 * size_of::<(Target, QueueSettings, MonotonicTime)>() + names);
        }
    }
}

impl ClientSession {
    /// Implements [`Broker::declare`](ferrymq_jms::Broker::declare). If one target of a list is
    /// refused, none gets the settings.
    pub(super) fn declare_all(
        &mut self,
        targets: &[Target],
        settings: &QueueSettings,
    ) -> Result<(), Refusal> {
        if settings.is_empty() {
            return Ok(());
        }
        let mut queues = targets.iter().filter(|target| takes_settings(target));
        if targets.len() > 1 && !queues.clone().all(|target| self.has_declared(target, settings)) {
            self.flush();
            for target in targets {
                match takes_settings(target) {
                    true => declare(&mut self.context, target, settings, Step::Check)?,
                    false => check_send(&self.context, target)?,
                }
            }
        }
        queues.try_for_each(|target| self.declare_target(target, settings))
    }

    fn has_declared(&self, target: &Target, settings: &QueueSettings) -> bool {
        let known = self.declared.as_ref().and_then(|declared| declared.by_target.get(target));
        known.is_some_and(|(known, _)| known == settings)
    }

    fn declare_target(&mut self, target: &Target, settings: &QueueSettings) -> Result<(), Refusal> {
        let now = self.now().monotonic;
        let known = self.declared.as_mut().and_then(|declared| declared.by_target.get_mut(target));
        if let Some((_, seen)) = known.filter(|(known, _)| known == settings) {
            if *seen != now {
                declare(&mut self.context, target, settings, Step::Repeat)?;
                *seen = now;
            }
            return Ok(());
        }
        // The settings must not apply to earlier sends, or take effect after a fatal refusal.
        self.flush();
        if self.context.requests.fatal_refusal().is_none() {
            declare(&mut self.context, target, settings, Step::Apply)?;
            let metadata = || self.context.router.resources.metadata().charge(0);
            let new = || Declared { by_target: HashMap::default(), metadata: metadata() }.into();
            self.declared.get_or_insert_with(new).insert(target, settings, now);
        }
        Ok(())
    }
}

/// What to do with a sender's settings.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// Find out whether they would be refused, and create nothing.
    Check,
    Apply,
    /// Apply them only if the destination has none, as after it was deleted.
    Repeat,
}

/// A sender has no say in the subscriptions of a topic, or in another client's reply queue.
fn takes_settings(Target { destination, subscription }: &Target) -> bool {
    destination.kind() == Kind::Queue
        || subscription.is_some() && !destination.kind().is_temporary()
}

/// Refuses a target that the session may not send to.
fn check_send(context: &SessionContext, target: &Target) -> Result<(), Refusal> {
    if target.destination.is_pattern() {
        let reason = format!("cannot send to {}, which has a wildcard", target.destination);
        return Err(Condition::Invalid.because(reason));
    }
    super::routes::check_access(context, target)
}

/// Checks or applies a sender's settings. Applying them creates the queue or subscription if
/// necessary.
fn declare(
    context: &mut SessionContext,
    target: &Target,
    settings: &QueueSettings,
    step: Step,
) -> Result<(), Refusal> {
    let destination = &target.destination;
    if context.router.network.without_node(destination) != *destination {
        let reason = format!("{destination} is not one destination of this broker");
        return Err(Condition::Invalid.because(format!("{reason}, so it cannot have settings")));
    }
    check_send(context, target)?;
    let SessionContext { router, effects, identity, .. } = context;
    let user = identity.user()?;
    let wanted =
        target.subscription.as_ref().map(|name| Subscription::addressed(destination, name));
    let targets = std::slice::from_ref(target);
    let declaration = Declaration::new(router, user, targets, wanted.as_ref(), settings)?;
    if step == Step::Check && declaration.is_creating() {
        return Ok(());
    }
    let apply = |state: &mut State, effects: &mut Effects| {
        if step == Step::Check {
            return declaration.check(state);
        } else if step == Step::Apply || state.declared_settings().is_none() {
            declaration.apply(state, effects)?;
        }
        state.postpone_expiry();
        Ok(())
    };
    let change = &mut router.change(effects);
    match wanted {
        Some(wanted) => {
            router.subscriptions.update_or_create(change, wanted, None, apply).map(drop)
        }
        None => router.queues.update_or_create(change, destination, apply).1,
    }
}
