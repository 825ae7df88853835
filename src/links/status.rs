//! Describes bridges and peers for the HTTP API.

use ferrymq_admin::{BridgeView, DialFailure, LinkStatus};
use ferrymq_jms::bridge::Direction;

use super::{Bridge, Links, Outages};

impl LinkStatus for Links {
    fn bridges(&self) -> Vec<BridgeView> {
        self.bridges.lock().iter().map(|bridge| view(bridge)).collect()
    }

    fn dial_failures(&self) -> Vec<DialFailure> {
        let errors = self.peers.errors.lock().clone();
        errors.into_iter().map(|(peer, error)| DialFailure { peer, error }).collect()
    }
}

fn view(bridge: &Bridge) -> BridgeView {
    let (plan, Outages { count, last }) = (&bridge.plan, bridge.outages.lock().clone());
    let (last_error_at, last_error) = last.map(|(at, error)| (at.millis(), error)).unzip();
    BridgeView {
        name: plan.name.clone(),
        direction: if plan.direction == Direction::Out { "out" } else { "in" },
        local: plan.local.to_string(),
        url: bridge.url.to_string(),
        remote: plan.remote.address.clone(),
        selector: plan.selector.as_ref().map(|selector| selector.text().into()),
        connected: plan.progress.is_connected(),
        moved: plan.progress.moved(),
        dead_lettered: plan.progress.dead_lettered(),
        looped: plan.progress.looped(),
        outages: count,
        last_error,
        last_error_at,
    }
}
