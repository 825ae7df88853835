//! What all parts of a client session share.

use std::sync::Arc;

use ferrymq_system::clock::Now;

use super::identity::{Identity, Principal};
use super::requests::Requests;
use crate::Router;
use crate::change::Change;
use crate::effects::Effects;

/// The session passes this to each of its parts, which need nothing else of one another.
pub(super) struct SessionContext {
    pub(super) router: Arc<Router>,
    pub(super) effects: Effects,
    pub(super) identity: Identity,
    pub(super) requests: Requests,
}

impl SessionContext {
    pub(super) fn new(router: Arc<Router>, principal: Principal, now: Now) -> Self {
        let identity = Identity::new(router.ids.next_transient(), principal);
        let mut context =
            Self { router, effects: Effects::new(now), identity, requests: Requests::default() };
        context.find_tenant();
        context
    }

    /// Makes the session's new destinations and its sends count against its user's quotas.
    pub(super) fn find_tenant(&mut self) {
        self.effects.tenant = self.identity.user_name().map(|name| self.router.tenants.get(&name));
    }

    #[inline]
    pub(super) fn change(&mut self) -> Change<'_> {
        self.router.change(&mut self.effects)
    }
}
