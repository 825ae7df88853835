//! The settings that a session has declared for the destinations that it sends to.

use ferrymq_auth::Permission;
use ferrymq_jms::{Condition, Kind, QueueSettings, Refusal, Target};
use ferrymq_system::Permit;
use ferrymq_system::clock::MonotonicTime;
use foldhash::HashMap;

use super::ClientSession;
use super::context::SessionContext;
use crate::declaration::Declaration;
use crate::effects::Effects;
use crate::queue::State;
use crate::quotas;
use crate::routing::SMALL_CACHE;
use crate::subscriptions::Subscription;

/// The list is emptied when it has this many targets.
const CAPACITY: usize = 4096;

/// Some clients repeat their settings with every send. This list lets the session look at each
/// queue at most once in a millisecond, and keeps two such clients from undoing each other's changes.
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
    /// Implements [`Broker::declare`](ferrymq_jms::Broker::declare) for one target.
    pub(super) fn declare_target(
        &mut self,
        target: &Target,
        settings: &QueueSettings,
    ) -> Result<(), Refusal> {
        // A sender has no say in the subscriptions of a topic, or in another client's reply queue.
        let has_queue = target.destination.kind() == Kind::Queue || target.subscription.is_some();
        if !has_queue || target.destination.kind().is_temporary() || settings.is_empty() {
            return Ok(());
        }
        let now = self.now().monotonic;
        let known = self.declared.as_mut().and_then(|declared| declared.by_target.get_mut(target));
        if let Some((_, seen)) = known.filter(|(known, _)| known == settings) {
            if *seen != now {
                declare(&mut self.context, target, settings, true)?;
                *seen = now;
            }
            return Ok(());
        }
        // The settings must not apply to earlier sends, or take effect after a fatal refusal.
        self.flush();
        if self.context.requests.fatal_refusal().is_none() {
            declare(&mut self.context, target, settings, false)?;
            let metadata = || self.context.router.resources.metadata().charge(0);
            let new = || Declared { by_target: HashMap::default(), metadata: metadata() }.into();
            self.declared.get_or_insert_with(new).insert(target, settings, now);
        }
        Ok(())
    }
}

/// Applies a sender's settings to a queue or subscription, which is created if necessary. A
/// declaration that `is_repeated` has no effect on one that has settings already.
fn declare(
    SessionContext { router, effects, identity, .. }: &mut SessionContext,
    target: &Target,
    settings: &QueueSettings,
    is_repeated: bool,
) -> Result<(), Refusal> {
    let (user, destination) = (identity.user()?, &target.destination);
    if destination.is_pattern() || router.network.without_node(destination) != *destination {
        let reason = format!("{destination} is not one destination of this broker");
        return Err(Condition::Invalid.because(format!("{reason}, so it cannot have settings")));
    }
    user.map_or(Ok(()), |user| user.check_target(Permission::Send, target))?;
    quotas::check_target(router, effects, target)?;
    let wanted =
        target.subscription.as_ref().map(|name| Subscription::addressed(destination, name));
    let targets = std::slice::from_ref(target);
    let declaration = Declaration::new(router, user, targets, wanted.as_ref(), settings)?;
    let apply = |state: &mut State, effects: &mut Effects| {
        if !is_repeated || state.declared_settings().is_none() {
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
