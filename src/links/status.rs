//! Describes bridges and peers for the HTTP API.

use ferrymq_admin::{BridgeView, DialFailure, LinkStatus};
use ferrymq_jms::bridge::Direction;
use ferrymq_router::Router;

use super::{Bridge, Links, Outages};

impl LinkStatus for Links {
    fn bridges(&self, router: &Router) -> Vec<BridgeView> {
        self.bridges.lock().iter().map(|bridge| view(bridge, router)).collect()
    }

    fn dial_failures(&self) -> Vec<DialFailure> {
        let errors = self.peers.errors.lock().clone();
        errors.into_iter().map(|(peer, error)| DialFailure { peer, error }).collect()
    }
}

fn view(bridge: &Bridge, router: &Router) -> BridgeView {
    let (plan, Outages { count, failures, since, last }) =
        (&bridge.plan, bridge.outages.lock().clone());
    let (last_error_at, last_error) = last.map(|(at, error)| (at.millis(), error)).unzip();
    let connected = plan.progress.is_connected();
    let is_outbound = plan.direction == Direction::Out;
    let (waiting_messages, waiting_bytes) =
        is_outbound.then(|| router.backlog_of(&plan.subscription())).unzip();
    BridgeView {
        name: plan.name.clone(),
        direction: if is_outbound { "out" } else { "in" },
        local: plan.local.to_string(),
        url: bridge.url.to_string(),
        remote: plan.remote.address.clone(),
        selector: plan.selector.as_ref().map(|selector| selector.text().into()),
        connected,
        waiting_messages,
        waiting_bytes,
        moved: plan.progress.moved(),
        dead_lettered: plan.progress.dead_lettered(),
        looped: plan.progress.looped(),
        outages: failures,
        interruptions: count,
        down_since: since.filter(|_| !connected).map(|since| since.millis()),
        last_error,
        last_error_at,
    }
}
