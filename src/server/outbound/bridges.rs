//! Keeps each bridge connected, and reconnects it with a back-off.

use std::sync::Arc;

use ferrymq_router::{ClientKind, Principal};
use ferrymq_system::clock;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{BackOff, STABLE_AFTER, Shared, run_connection};
use crate::links::Bridge;

/// The bridges that one service keeps connected.
#[derive(Default)]
pub(in crate::server) struct RunningBridges(Vec<RunningBridge>);

struct RunningBridge {
    bridge: Arc<Bridge>,
    stopping: CancellationToken,
    /// This is cancelled when the bridge's task has ended.
    stopped: CancellationToken,
}

impl RunningBridges {
    /// Stops the bridges that are not `wanted`, and then starts those that are not running. A
    /// changed bridge thus finds its subscription free.
    pub(in crate::server) async fn follow(&mut self, wanted: &[Arc<Bridge>], shared: &Arc<Shared>) {
        let is_unwanted = |running: &mut RunningBridge| {
            !wanted.iter().any(|one| Arc::ptr_eq(one, &running.bridge))
        };
        let unwanted: Vec<_> = self.0.extract_if(.., is_unwanted).collect();
        unwanted.iter().for_each(|running| running.stopping.cancel());
        for running in unwanted {
            running.stopped.cancelled().await;
        }
        for bridge in wanted {
            if !self.0.iter().any(|running| Arc::ptr_eq(&running.bridge, bridge)) {
                self.0.push(start(Arc::clone(bridge), shared));
            }
        }
    }
}

fn start(bridge: Arc<Bridge>, shared: &Arc<Shared>) -> RunningBridge {
    // If this fails, the bridge's connection fails in the same way and reports the reason.
    let _ = bridge.prepare(&shared.router);
    let (stopping, stopped) = (shared.stopping.child_token(), CancellationToken::new());
    let (guard, task) = (
        stopped.clone().drop_guard(),
        keep_connected(Arc::clone(&bridge), Arc::clone(shared), stopping.clone()),
    );
    shared.tasks.spawn(async move {
        let _guard = guard;
        task.await
    });
    RunningBridge { bridge, stopping, stopped }
}

async fn keep_connected(
    bridge: Arc<Bridge>,
    shared: Arc<Shared>,
    stopping: CancellationToken,
) -> Option<()> {
    let (progress, mut back_off) = (&bridge.plan.progress, BackOff::new());
    let done = || progress.moved() + progress.dead_lettered();
    loop {
        let (began, done_before) = (Instant::now(), done());
        let why = run_connection(
            &shared,
            &stopping,
            Principal::Bridge,
            bridge.dialer.dial(&bridge.url),
            |session, output| {
                session
                    .register_internal(ClientKind::Bridge, Some(bridge.plan.name.as_str().into()));
                Ok(bridge.connection(output))
            },
        );
        let (why, was_connected) = (why.await, progress.disconnect());
        let why = why?.reason;
        let has_worked = was_connected && began.elapsed() >= STABLE_AFTER || done() > done_before;
        if has_worked {
            back_off = BackOff::new();
            bridge.outages.lock().end();
        }
        if progress.redials_at_once() {
            continue;
        }
        if bridge.outages.lock().record_failure(&why, clock::now()) || has_worked {
            warn!(bridge = bridge.plan.name, url = %bridge.url, "a bridge is down: {why}");
        }
        stopping.run_until_cancelled(back_off.wait()).await?;
    }
}
