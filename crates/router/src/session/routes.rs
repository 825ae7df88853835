//! The routes that a session has used, and is therefore known to have the permission for.

use std::sync::Arc;

use ferrymq_auth::Permission;
use ferrymq_jms::{Address, Refusal, Target};

use super::batch::Send;
use super::context::SessionContext;
use crate::effects::Effects;
use crate::queue::Lag;
use crate::resources::Holding;
use crate::routing::{Route, RouteCache};
use crate::{Router, quotas};

#[derive(Default)]
pub(super) struct SessionRoutes {
    last: Option<Arc<Route>>,
    cache: RouteCache<Target>,
}

impl SessionRoutes {
    /// Returns the route to a target, if the session may send there.
    #[inline(always)]
    pub(super) fn get(
        &mut self,
        context: &mut SessionContext,
        target: &Target,
    ) -> Result<&Arc<Route>, Refusal> {
        let is_wanted =
            |last: &Arc<Route>| last.target == *target && last.is_current(&context.router);
        if !self.last.as_ref().is_some_and(is_wanted) {
            self.last = Some(self.look_up(context, target)?);
        }
        Ok(self.last.as_ref().expect("the last route has just been checked or set"))
    }

    /// Returns the most that a send's transaction, or any of its queues or duplicate windows, holds.
    ///
    /// This is asked when a budget is down to its reserve. Stalled non-durable subscribers are
    /// therefore cancelled here, so that they do not block producers for long.
    #[cold]
    pub(super) fn holding(
        &self,
        router: &Router,
        effects: &mut Effects,
        to: &Address,
        send: &Send,
    ) -> Holding {
        let mut holding =
            send.transaction.map(|id| router.transactions.holding(id)).unwrap_or_default();
        let (max_lag, now) = (router.memory().limit() / 8, effects.now.monotonic);
        for target in to.targets() {
            if send.incoming.headers.keyed {
                holding.include(0, router.duplicates.growing_len(&target.destination).unwrap_or(0));
            }
            for queue in self.cache.get(target, router).iter().flat_map(|route| &route.queues) {
                let state = queue.lock();
                holding.include(state.memory_size(), state.depth());
                let has_stalled = queue.is_transient() && state.has_stalled_with(max_lag, now);
                drop(state);
                if has_stalled && !router.resources.may_spill(max_lag) {
                    let change = &mut router.change(effects);
                    router.subscriptions.cancel_slow(change, queue, Lag::Messages(max_lag));
                }
            }
        }
        holding
    }

    #[inline(never)]
    fn look_up(
        &mut self,
        context: &mut SessionContext,
        target: &Target,
    ) -> Result<Arc<Route>, Refusal> {
        if let Some(cached) = self.cache.get(target, &context.router) {
            return Ok(cached);
        }
        check_access(context, target)?;
        let route = Route::find(&mut context.change(), target)?;
        Ok(self.cache.insert(target.clone(), route, &context.router))
    }
}

/// Checks that the session may send to a target, and may create it if it does not exist.
pub(super) fn check_access(context: &SessionContext, target: &Target) -> Result<(), Refusal> {
    if let Some(user) = context.identity.user()? {
        let destination = context.router.network.without_node(&target.destination);
        user.check_target(Permission::Send, &Target { destination, ..target.clone() })?;
    }
    quotas::check_target(&context.router, &context.effects, target)
}
