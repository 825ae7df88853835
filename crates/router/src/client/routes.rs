//! Where a connection's messages go, and whether it may send there.

use std::sync::Arc;

use ferrymq_jms::{Refusal, Target};

use crate::Router;
use crate::destinations::Route;
use crate::effects::Effects;
use crate::route_cache::RouteCache;
use ferrymq_auth::{Permission, User};

/// The routes that a connection has used, and so is allowed to.
#[derive(Default)]
pub(super) struct Routes {
    /// Missing if it may do anything.
    pub(super) sender: Option<Arc<User>>,
    last: Option<Arc<Route>>,
    known: RouteCache<Target>,
}

impl Routes {
    #[inline]
    pub(super) fn get(
        &mut self,
        router: &Router,
        target: &Target,
        effects: &mut Effects,
    ) -> Result<Arc<Route>, Refusal> {
        match &self.last {
            Some(last) if last.generation == router.generation.get() && last.target == *target => {
                Ok(Arc::clone(last))
            }
            _ => self.look_up(router, target, effects),
        }
    }

    fn look_up(
        &mut self,
        router: &Router,
        target: &Target,
        effects: &mut Effects,
    ) -> Result<Arc<Route>, Refusal> {
        let generation = router.generation.get();
        let route = match self.known.get(target, generation) {
            Some(known) => known,
            None => {
                if let Some(sender) = &self.sender {
                    let destination = router.without_node(&target.destination);
                    sender.check_target(
                        Permission::Send,
                        &Target { destination, ..target.clone() },
                    )?;
                }
                router.check_room_for(target)?;
                self.known.insert(target.clone(), router.route(target, effects)?)
            }
        };
        Ok(Arc::clone(self.last.insert(route)))
    }
}
