//! Decides whether a client may give a queue or subscription the settings that it declares.

use ferrymq_auth::{Permission, User};
use ferrymq_jms::{Address, Condition, Destination, Kind, QueueSettings, Refusal, Target};
use tracing::info;

use crate::effects::Effects;
use crate::queue::{Consumer, State};
use crate::subscriptions::Subscription;
use crate::{Router, names, quotas};

/// Settings that a client has given for one queue or subscription.
///
/// Any client that may use a new destination may give it settings, within the caps of its policy.
/// A later client may repeat them, or leave them out. Changing them needs the manage permission.
pub(crate) struct Declaration<'a> {
    router: &'a Router,
    /// The user whose permissions apply, or `None` if the client may do anything.
    user: Option<&'a User>,
    /// The queue, or the topics of the subscription.
    targets: &'a [Target],
    settings: &'a QueueSettings,
    /// Whether the destination did not exist when the declaration was made.
    is_creating: bool,
}

/// The settings that a queue is to have, and those that it is to remember as declared.
struct Update {
    current: QueueSettings,
    declared: QueueSettings,
    /// The names of the settings that change, if the queue is not new.
    changed: Vec<&'static str>,
}

impl<'a> Declaration<'a> {
    /// Checks the values of `settings`, which are for `subscription` if there is one. If the
    /// destination does not exist yet, this also makes every other check, so that a declaration
    /// that is refused creates nothing.
    pub(crate) fn new(
        router: &'a Router,
        user: Option<&'a User>,
        targets: &'a [Target],
        subscription: Option<&Subscription>,
        settings: &'a QueueSettings,
    ) -> Result<Self, Refusal> {
        let exists = || match subscription {
            Some(wanted) => router.subscriptions.contains(wanted),
            None => router.queues.contains(&targets[0].destination),
        };
        let is_creating = !settings.is_empty() && !exists();
        let declaration = Self { router, user, targets, settings, is_creating };
        check_values(router, settings)?;
        if is_creating {
            declaration.check_first_settings()?;
        }
        Ok(declaration)
    }

    /// Applies a sender's settings to their queue or subscription.
    pub(crate) fn apply(&self, state: &mut State, effects: &mut Effects) -> Result<(), Refusal> {
        // An unused subscription is not like a new one to a sender, because it has an owner.
        let update =
            self.plan(state, self.targets[0].subscription.is_none() && state.is_blank())?;
        update.into_iter().for_each(|update| self.carry_out(update, state, effects));
        Ok(())
    }

    /// Attaches a consumer and applies its settings. If either is refused, neither happens.
    pub(crate) fn attach(
        &self,
        consumer: Consumer,
        state: &mut State,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let update = self.plan(state, state.is_blank())?;
        state.attach(consumer)?;
        update.into_iter().for_each(|update| self.carry_out(update, state, effects));
        Ok(())
    }

    /// Returns how the queue's settings must change, if at all. A queue that `is_like_new` takes them
    /// as a new one does.
    fn plan(&self, state: &State, is_like_new: bool) -> Result<Option<Update>, Refusal> {
        let given = self.settings;
        if given.is_empty() {
            return Ok(None);
        } else if is_like_new || self.is_creating && state.declared_settings().is_none() {
            self.check_first_settings()?;
            let (current, declared) = (given.clone(), given.clone());
            return Ok(Some(Update { current, declared, changed: Vec::new() }));
        }
        let current = state.settings().cloned().unwrap_or_default();
        let declared = state.declared_settings().cloned().unwrap_or_default();
        let effective = current.clone().or(state.policy().to_settings());
        let mut changes = given.clone().differing_from(&effective).differing_from(&declared);
        if !changes.is_empty() {
            if let Err(refusal) = self.check_manage() {
                changes = self.allowed_without_manage(changes, &current, &refusal)?;
            }
            check_dead_letter_access(self.user, self.targets, &changes)?;
        }
        let now_declared = changes.clone().or(declared.clone()).or(given.clone());
        let changed = changes.names();
        let is_update = !changed.is_empty() || now_declared != declared;
        Ok(is_update.then(|| Update {
            current: changes.or(current),
            declared: now_declared,
            changed,
        }))
    }

    fn carry_out(&self, update: Update, state: &mut State, effects: &mut Effects) {
        state.set_settings(update.current, update.declared, effects);
        if !update.changed.is_empty() {
            let user = self.user.and_then(User::name).map(|name| &**name);
            let (queue, settings) =
                (Address::from(self.targets[0].clone()), update.changed.join(", "));
            info!(user, %queue, settings, "a client changed the settings of a queue");
        }
    }

    /// Returns what is left of `changes` for a user whose manage permission was `refused`. Such a
    /// user may only name the destination's own dead-letter queue, while it has no other.
    fn allowed_without_manage(
        &self,
        mut changes: QueueSettings,
        current: &QueueSettings,
        refused: &Refusal,
    ) -> Result<QueueSettings, Refusal> {
        let own_dlq = (changes.dead_letter_queue)
            .take_if(|queue| current.dead_letter_queue.is_none() && is_dlq_of(queue, self.targets));
        if !changes.is_empty() {
            let (target, names) = (Address::from(self.targets[0].clone()), changes.names());
            let reason = format!("{target} exists with another {}", names.join(", "));
            return Err(Condition::Forbidden.because(format!("{reason}, and {refused}")));
        }
        // Dead letters go to the default queue already. Setting it would also send expired and
        // dropped messages there, against the policy.
        let default_dlq = self.router.dead_letters_of(&self.targets[0].destination);
        let dead_letter_queue = own_dlq.filter(|queue| *queue != default_dlq);
        Ok(QueueSettings { dead_letter_queue, ..changes })
    }

    fn check_first_settings(&self) -> Result<(), Refusal> {
        let destination = &self.targets[0].destination;
        let policy = self.router.policies.for_destination(destination).to_settings();
        for (name, cap, given) in [
            ("max_messages", policy.max_messages, self.settings.max_messages),
            ("max_bytes", policy.max_bytes, self.settings.max_bytes),
        ] {
            if let Some(cap) = cap.filter(|cap| given > Some(*cap))
                && let Err(refusal) = self.check_manage()
            {
                let reason = format!("the policy of {destination} limits {name} to {cap}");
                return Err(Condition::Forbidden.because(format!("{reason}, and {refusal}")));
            }
        }
        if destination.kind() == Kind::Queue {
            quotas::check_journal_space(self.router)?;
        }
        check_dead_letter_access(self.user, self.targets, self.settings)
    }

    /// Refuses a user who may not manage the destination. Only its owner can declare the settings of
    /// a temporary one.
    fn check_manage(&self) -> Result<(), Refusal> {
        let Some(user) = self.user else { return Ok(()) };
        let mut lasting = self.targets.iter().filter(|to| !to.destination.kind().is_temporary());
        lasting.try_for_each(|target| user.check_target(Permission::Manage, target))
    }
}

/// Refuses settings that no queue of this broker can have.
pub(crate) fn check_values(router: &Router, settings: &QueueSettings) -> Result<(), Refusal> {
    let Some(queue) = &settings.dead_letter_queue else { return settings.validate() };
    names::check_destination_name(&router.settings.limits, queue.name())?;
    if router.network.without_node(queue) != *queue {
        let reason = format!("the dead-letter queue {:?} cannot name a node", queue.name());
        return Err(Condition::Invalid.because(reason));
    }
    settings.validate()
}

/// Checks the permissions for a dead-letter queue that a user names. Dead letters would otherwise
/// let the user write to any queue, or read the messages of `targets` from another one.
pub(crate) fn check_dead_letter_access(
    user: Option<&User>,
    targets: &[Target],
    settings: &QueueSettings,
) -> Result<(), Refusal> {
    let queue = settings.dead_letter_queue.as_ref().filter(|queue| !is_dlq_of(queue, targets));
    let Some((user, queue)) = user.zip(queue) else { return Ok(()) };
    user.check(Permission::Send, queue)
        .and_then(|()| targets.iter().try_for_each(|on| user.check_target(Permission::Consume, on)))
        .map_err(|refusal| {
            refusal.condition.because(format!("cannot dead-letter to {queue}: {refusal}"))
        })
}

/// Returns whether the name of `queue` is `DLQ.` followed by a name of one of the `targets`.
fn is_dlq_of(queue: &Destination, targets: &[Target]) -> bool {
    let Some(name) = queue.name().strip_prefix(Destination::DLQ_PREFIX) else { return false };
    let address = Address::parse(name, |_| Kind::Queue).ok();
    targets.iter().any(|target| {
        target.destination.name() == name
            || address.as_ref().is_some_and(|found| found.targets() == std::slice::from_ref(target))
    })
}
