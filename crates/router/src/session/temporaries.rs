//! A session's temporary destinations, and its watch on those of others.

use std::sync::Arc;

use ferrymq_jms::{Destination, Refusal};
use ferrymq_system::Permit;
use foldhash::HashMap;

use super::context::SessionContext;
use crate::mailbox::Mailbox;
use crate::quotas;
use crate::temporaries::{Owner, TemporaryWatch};

/// The memory for a temporary topic's entries in the registry and the session, besides its name.
const TEMPORARY_TOPIC_SIZE: usize = 256;

#[derive(Default)]
pub(super) struct SessionTemporaries {
    /// A topic has permits for its metadata and its user's quota. A queue holds its own.
    own: HashMap<Destination, Option<(Permit, Option<Permit>)>>,
    watch: Option<Arc<TemporaryWatch>>,
}

impl SessionTemporaries {
    /// Creates a temporary destination, unless the session has it already.
    pub(super) fn create(
        &mut self,
        context: &mut SessionContext,
        name: &Destination,
    ) -> Result<(), Refusal> {
        if self.own.contains_key(name) {
            return Ok(());
        }
        let owner = owner(context);
        let SessionContext { router, effects, identity, .. } = context;
        identity.user()?;
        let (limit, what) =
            (router.settings.limits().subscriptions, "temporary destinations on a connection");
        quotas::check_quota(self.own.len(), limit, what, "subscriptions")?;
        quotas::check_new_destination(router, effects)?;
        router.temporaries.create(&mut router.change(effects), name, owner)?;
        let permits = name.kind().is_topic().then(|| {
            let quota = effects.tenant.as_ref().map(|tenant| tenant.add_destination());
            effects.created += 1;
            (router.resources.metadata().charge(TEMPORARY_TOPIC_SIZE + name.name().len()), quota)
        });
        self.own.insert(name.clone(), permits);
        Ok(())
    }

    /// Deletes a temporary destination, if it is the session's.
    pub(super) fn delete(&mut self, context: &mut SessionContext, name: &Destination) {
        if self.own.remove(name).is_some() {
            let mut change = context.change();
            change.router.temporaries.delete(&mut change, name);
        }
    }

    /// Deletes all of the session's temporary destinations, and ends its watch.
    pub(super) fn close(&mut self, context: &mut SessionContext) {
        self.unwatch(context);
        let mut change = context.change();
        for (name, _) in self.own.drain() {
            change.router.temporaries.delete(&mut change, &name);
        }
    }

    #[inline]
    pub(super) fn watch(&self) -> Option<&Arc<TemporaryWatch>> {
        self.watch.as_ref()
    }

    /// Starts the watch, or starts it again from the beginning.
    pub(super) fn start_watch(&mut self, context: &mut SessionContext, mailbox: &Arc<Mailbox>) {
        let (owner, watch) = (owner(context), TemporaryWatch::new(Arc::clone(mailbox)));
        let change = context.change();
        change.router.temporaries.watch(owner, self.watch.insert(watch), change.effects);
    }

    pub(super) fn unwatch(&mut self, context: &SessionContext) {
        if self.watch.take().is_some() {
            context.router.temporaries.unwatch(owner(context));
        }
    }
}

fn owner(SessionContext { identity, .. }: &SessionContext) -> Owner {
    Owner { connection: identity.connection(), user: identity.user_name() }
}
