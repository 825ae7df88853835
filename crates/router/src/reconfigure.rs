//! Applies new settings to a router that is running.

use ferrymq_jms::{Address, Condition, Refusal, Target};
use ferrymq_system::clock::Now;

use crate::effects::Effects;
use crate::policy::Policies;
use crate::subscriptions::Subscription;
use crate::{Router, Settings, names};

impl Router {
    /// Refuses settings that would make a topic of a name while consumers wait on the queue of that
    /// name. They would stay there, and their producers' messages would go to nobody.
    pub fn check_new_topics(&self, settings: &Settings) -> Result<(), Refusal> {
        let (current, next) = (self.settings.policies(), Policies::new(settings));
        for queue in self.queues.all() {
            let Some(name) = queue.role.target().map(|target| target.destination) else { continue };
            let is_new_topic =
                next.declares_topic(name.name()) && !current.declares_topic(name.name());
            if is_new_topic && queue.lock().has_consumers() {
                return Err(Condition::Locked.because(format!(
                    "`topics` would take the producers of {name} from its consumers; stop those \
                     consumers, or restart the broker"
                )));
            }
        }
        Ok(())
    }

    /// Applies `settings` to the budgets, the quotas and every destination, and creates the
    /// destinations that they declare. It takes time in proportion to the number of queues.
    ///
    /// The formats, the node, `disk_free` and `journal_size` stay as they are, and so does whether
    /// a user's stored bytes are counted.
    pub fn reconfigure(&self, settings: &Settings, now: Now) {
        self.retention_gate.follow(&settings.rules);
        // A queue or window reads its policy while its registry is locked. One that is created from
        // now on therefore either has the new policy, or is found below.
        self.settings.replace(settings);
        let has_less_memory = settings.memory < self.memory().limit();
        self.resources.follow(settings);
        self.tenants.set_quotas(&settings.quotas);
        self.scheduler.set_metadata_limit(settings.metadata);
        self.branches.set_memory_limit(settings.memory);

        let (policies, effects) = (self.settings.policies(), &mut Effects::new(now));
        for queue in self.queues.all().iter().chain(&self.subscriptions.all()) {
            let assigned = policies.for_role(&queue.role);
            self.update(queue, effects, |state, effects| {
                state.follow(assigned, effects);
                if has_less_memory {
                    state.restart_sweep(effects.now.monotonic);
                }
            });
        }
        self.duplicates.follow(&policies);
        self.route_changes.record_general();
        self.network.queue_patterns_changed(effects);
        self.subscriptions.warn_of_unused_retention(&policies);
        self.create_declared(settings, now);
    }

    /// Creates the queues and subscriptions that the router's current `settings` declare, unless
    /// they exist. A new router needs this call before it serves clients.
    pub fn create_declared(&self, settings: &Settings, now: Now) {
        let effects = &mut Effects::new(now);
        let change = &mut self.change(effects);
        for Target { destination, subscription } in settings.declared_targets() {
            let Some(name) = subscription else {
                self.queues.get_or_create(change, &destination);
                continue;
            };
            let wanted = Subscription::addressed(&destination, &name);
            // A subscription that a client has given a selector would be replaced, and emptied.
            if !self.subscriptions.contains(&wanted) {
                // `check_declared` has ruled out the only name that could be refused.
                let _ = self.subscriptions.update_or_create(change, wanted, None, |_, _| Ok(()));
            }
        }
    }

    /// Refuses a declared queue or subscription that no client of this router could address.
    pub fn check_declared(&self, settings: &Settings) -> Result<(), Refusal> {
        settings.declared_targets().try_for_each(|target| {
            let subscription = (target.subscription.as_ref())
                .map(|name| Subscription::addressed(&target.destination, name));
            let is_usable = self.network.without_node(&target.destination) == target.destination
                && !subscription.is_some_and(|wanted| wanted.has_reserved_name());
            let address = Address::from(target);
            match names::resolve(self, &address.to_string(), None) {
                Ok(resolved) if is_usable && resolved == address => Ok(()),
                Ok(_) => Err("that name is reserved, or means another destination".into()),
                Err(refusal) => Err(refusal.reason),
            }
            .map_err(|why| Condition::Invalid.because(format!("cannot declare {address}: {why}")))
        })
    }
}
