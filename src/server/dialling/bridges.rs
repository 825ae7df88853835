//! Keeps a bridge connected.

use ferrymq_router::Principal;
use std::sync::Arc;

use tokio::time::Instant;
use tracing::warn;

use super::{BackOff, STEADY, Shared, call};
use crate::links::Bridge;
use ferrymq_system::clock;

pub(super) fn start(bridges: &[Arc<Bridge>], shared: &Arc<Shared>) {
    for bridge in bridges {
        // If this fails, so will its connection, which says why.
        let _ = bridge.prepare(&shared.router);
        shared.tasks.spawn(keep_up(Arc::clone(bridge), Arc::clone(shared)));
    }
}

async fn keep_up(bridge: Arc<Bridge>, shared: Arc<Shared>) -> Option<()> {
    let (progress, mut back_off) = (&bridge.plan.progress, BackOff::new());
    let done = || progress.moved() + progress.dead_lettered();
    loop {
        let (began, done_before) = (Instant::now(), done());
        let why = call(&shared, Principal::Bridge, bridge.dialer.dial(&bridge.url), |_, output| {
            Ok(bridge.connection(output))
        });
        let (why, was_connected) = (why.await, progress.disconnect());
        let why = why?.reason;
        let has_worked = was_connected && began.elapsed() >= STEADY || done() > done_before;
        if has_worked {
            back_off = BackOff::new();
        }
        if progress.redials_at_once() {
            continue;
        }
        if bridge.note_outage(&why, clock::now()) || has_worked {
            warn!(bridge = bridge.plan.name, url = %bridge.url, "a bridge is down: {why}");
        }
        shared.stopping.run_until_cancelled(back_off.wait()).await?;
    }
}
