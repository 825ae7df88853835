//! Keeps each bridge connected, and reconnects it with a back-off.

use std::sync::Arc;

use ferrymq_router::Principal;
use ferrymq_system::clock;
use tokio::time::Instant;
use tracing::warn;

use super::{BackOff, STABLE_AFTER, Shared, run_connection};
use crate::links::Bridge;

pub(super) fn start(bridges: &[Arc<Bridge>], shared: &Arc<Shared>) {
    for bridge in bridges {
        // If this fails, the bridge's connection fails in the same way and reports the reason.
        let _ = bridge.prepare(&shared.router);
        shared.tasks.spawn(keep_connected(Arc::clone(bridge), Arc::clone(shared)));
    }
}

async fn keep_connected(bridge: Arc<Bridge>, shared: Arc<Shared>) -> Option<()> {
    let (progress, mut back_off) = (&bridge.plan.progress, BackOff::new());
    let done = || progress.moved() + progress.dead_lettered();
    loop {
        let (began, done_before) = (Instant::now(), done());
        let why = run_connection(
            &shared,
            Principal::Bridge,
            bridge.dialer.dial(&bridge.url),
            |_, output| Ok(bridge.connection(output)),
        );
        let (why, was_connected) = (why.await, progress.disconnect());
        let why = why?.reason;
        let has_worked = was_connected && began.elapsed() >= STABLE_AFTER || done() > done_before;
        if has_worked {
            back_off = BackOff::new();
        }
        if progress.redials_at_once() {
            continue;
        }
        if bridge.record_outage(&why, clock::now()) || has_worked {
            warn!(bridge = bridge.plan.name, url = %bridge.url, "a bridge is down: {why}");
        }
        shared.stopping.run_until_cancelled(back_off.wait()).await?;
    }
}
