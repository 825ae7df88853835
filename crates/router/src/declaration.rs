//! Decides whether a client may give a queue or subscription the settings that it declares.

mod policy_limits;

use ferrymq_auth::{Permission, User};
use ferrymq_jms::{
    Address, Condition, Destination, Kind, Overflow, QueueSettings, Refusal, Target,
};
use tracing::info;

use crate::effects::Effects;
use crate::queue::{Consumer, State};
use crate::subscriptions::Subscription;
use crate::{Router, names, quotas};

/// Settings that a client has given for one queue or subscription.
///
/// Any client that may use a new destination may give it settings, within the limits of its policy.
/// A later client may repeat them, or leave them out. No client, whatever its permissions, can make
/// a change that endangers the messages of a destination which is in use.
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
            declaration.first_settings()?;
        }
        Ok(declaration)
    }

    /// Returns whether the destination does not exist yet.
    pub(crate) fn is_creating(&self) -> bool {
        self.is_creating
    }

    /// Returns the refusal that [`Self::apply`] would return, and changes nothing.
    pub(crate) fn check(&self, state: &State) -> Result<(), Refusal> {
        self.plan_for_sender(state).map(drop)
    }

    /// Applies a sender's settings to their queue or subscription.
    pub(crate) fn apply(&self, state: &mut State, effects: &mut Effects) -> Result<(), Refusal> {
        let update = self.plan_for_sender(state)?;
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
        // A new subscription may begin with copies of its topic's retained messages.
        let is_new_subscription = self.is_creating
            && self.targets[0].destination.kind().is_topic()
            && !state.has_consumers()
            && state.declared_settings().is_none();
        let update = self.plan(state, is_new_subscription || state.is_blank())?;
        state.attach(consumer)?;
        update.into_iter().for_each(|update| self.carry_out(update, state, effects));
        Ok(())
    }

    fn plan_for_sender(&self, state: &State) -> Result<Option<Update>, Refusal> {
        // An unused subscription is not like a new one to a sender, because it has an owner.
        let may_be_new = self.is_creating || self.targets[0].subscription.is_none();
        self.plan(state, may_be_new && state.is_blank())
    }

    /// Returns how the queue's settings must change, if at all. A queue that `is_like_new` takes them
    /// as a new one does.
    fn plan(&self, state: &State, is_like_new: bool) -> Result<Option<Update>, Refusal> {
        let given = self.settings;
        if given.is_empty() {
            return Ok(None);
        } else if is_like_new {
            let current = self.first_settings()?;
            let declared = current.clone().or(given.clone());
            return Ok(Some(Update { current, declared, changed: Vec::new() }));
        }
        let current = state.settings().cloned().unwrap_or_default();
        let declared = state.declared_settings().cloned().unwrap_or_default();
        let effective = current.clone().or(state.policy().to_settings());
        let differences = given.clone().differing_from(&effective).differing_from(&declared);
        let changes = self.harmless_changes(differences, &current, state)?;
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

    /// Returns the changes to make to a queue that is in use, or refuses the `differences` by name.
    /// Two settings endanger no message, and can be added: the destination's own dead-letter queue,
    /// and, by a user who may manage it, a single active consumer.
    fn harmless_changes(
        &self,
        mut differences: QueueSettings,
        current: &QueueSettings,
        state: &State,
    ) -> Result<QueueSettings, Refusal> {
        if differences.is_empty() {
            return Ok(differences);
        }
        let manage = self.check_manage();
        let own_dlq = (differences.dead_letter_queue)
            .take_if(|queue| current.dead_letter_queue.is_none() && is_dlq_of(queue, self.targets));
        let single_active_consumer = (differences.single_active_consumer)
            .take_if(|_| current.single_active_consumer.is_none() && manage.is_ok());
        if !differences.is_empty() {
            let (target, names) = (Address::from(self.targets[0].clone()), differences.names());
            let reason = format!("{target} exists with another {}", names.join(", "));
            return Err(match manage {
                Ok(()) => Condition::Locked
                    .because(format!("{reason}, which only a PUT in the HTTP API can change")),
                Err(refusal) => Condition::Forbidden.because(format!("{reason}, and {refusal}")),
            });
        }
        // Dead letters go to the default queue already. Setting it would also send expired and
        // dropped messages there, which is for a manager to decide.
        let may_set_default = manage.is_ok() && state.policy().expiry_queue.is_none();
        let dead_letter_queue =
            own_dlq.filter(|queue| may_set_default || !self.is_default_dlq(queue));
        Ok(QueueSettings { dead_letter_queue, single_active_consumer, ..differences })
    }

    /// Returns the settings that a new destination gets.
    fn first_settings(&self) -> Result<QueueSettings, Refusal> {
        let (mut settings, manage) = (self.settings.clone(), self.check_manage());
        let destination = &self.targets[0].destination;
        let policy = self.router.settings.policies().for_destination(destination);
        let stated = policy.stated_settings();
        // As in RabbitMQ, a client's own cap drops the oldest messages unless it says otherwise.
        let own = settings.clone().differing_from(&stated);
        if own.max_messages.or(own.max_bytes).is_some()
            && (stated.overflow.is_none() || manage.is_ok())
        {
            settings.overflow.get_or_insert(Overflow::DropOldest);
        }
        if let Err(refusal) = manage {
            if policy.keeps_dead_letters || policy.expiry_queue.is_some() {
                // Some libraries name the default queue on every frame. It gets the failed messages
                // anyway, and the policy decides about the others.
                settings.dead_letter_queue.take_if(|queue| self.is_default_dlq(queue));
            }
            let is_own_dlq = |queue| is_dlq_of(queue, self.targets);
            let names_other_dlq = settings.dead_letter_queue.iter().any(|queue| !is_own_dlq(queue));
            if let Some(limit) = policy_limits::exceeded(&policy, &settings, names_other_dlq) {
                let reason = format!("the policy of {destination} {limit}, and {refusal}");
                return Err(Condition::Forbidden.because(reason));
            }
        }
        if destination.kind() == Kind::Queue {
            quotas::check_journal_space(self.router)?;
        }
        check_dead_letter_access(self.user, self.targets, &settings)?;
        Ok(settings)
    }

    fn is_default_dlq(&self, queue: &Destination) -> bool {
        *queue == self.router.dead_letters_of(&self.targets[0].destination)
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
    names::check_destination_name(&router.settings.limits(), queue.name())?;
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
