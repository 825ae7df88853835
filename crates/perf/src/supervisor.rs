//! Leads a run through its phases, shows its progress, and notices when it is stuck.

use std::panic;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::client::Role;
use super::options::Ack;
use super::shared::{Counts, Phase, Shared};
use super::{Error, connection};

/// The figures come from the connections' own clock readings, so this does not blur them.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// A broker limits the connections that have yet to log in, and the kernel those yet to be accepted.
const CONNECTING_AT_ONCE: u64 = 100;
/// RabbitMQ can drop acknowledgements that come just before a farewell, and would hand those
/// messages to the next run.
const LINGER: Duration = Duration::from_millis(300);

pub(super) async fn supervise(shared: &Arc<Shared>) -> Result<(), Error> {
    let options = &shared.options;
    let mut supervisor = Supervisor::new(shared);
    let producers = if options.receive_only { 0 } else { options.producers };
    let consumers = if options.send_only || options.reconnect { 0 } else { options.consumers };
    supervisor.connect((0..options.idle).map(Role::Idler)).await?;
    if options.reconnect {
        (0..producers).for_each(|index| supervisor.spawn(Role::PeerInfo(index)));
    } else {
        supervisor.connect((0..producers).map(Role::Producer)).await?;
    }
    if let Some(backlog) = options.backlog {
        supervisor.phase.send_replace(Phase::Filling);
        let filled = |run: &Supervisor| run.counts().confirmed.get() >= backlog;
        supervisor.wait("filling the backlog", filled).await?;
        // A broker starts on the backlog as soon as a consumer subscribes.
        shared.started.get_or_init(Instant::now);
    }
    supervisor.connect((0..consumers).map(Role::Consumer)).await?;

    let warm_up = options.warm_up();
    let since = *shared.started.get_or_init(|| Instant::now() + warm_up) - warm_up;
    supervisor.phase.send_replace(Phase::Sending { since });
    let producers = u64::from(producers);
    supervisor.wait("sending", |run| run.counts().finished_producers.get() == producers).await?;
    match supervisor.wait("receiving", |_| options.send_only || shared.outstanding() == 0).await {
        Err(Error::Stalled(..)) => {
            Err(Error::Lost { missing: shared.outstanding(), due: shared.counts.due.get() })
        }
        outcome => outcome,
    }?;

    if options.ack != Ack::Settled {
        tokio::time::sleep(LINGER).await;
    }
    // Waiting for the broker's farewell brings out late repeats.
    supervisor.phase.send_replace(Phase::Closing);
    supervisor.wait("closing", |run| run.connections.is_empty()).await
}

struct Supervisor {
    shared: Arc<Shared>,
    phase: watch::Sender<Phase>,
    connections: JoinSet<Result<(), Error>>,
    /// How many of them are to stay connected.
    staying: u64,
    progress: ProgressBar,
}

impl Supervisor {
    fn new(shared: &Arc<Shared>) -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}, {human_pos} received");
        let progress = ProgressBar::new_spinner()
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        Self {
            shared: Arc::clone(shared),
            phase: watch::Sender::new(Phase::Connecting),
            connections: JoinSet::new(),
            staying: 0,
            progress,
        }
    }

    fn counts(&self) -> &Counts {
        &self.shared.counts
    }

    fn spawn(&mut self, role: Role) {
        let (shared, phase) = (Arc::clone(&self.shared), self.phase.subscribe());
        self.connections.spawn(async move { connection::run(&shared, role, phase).await });
    }

    async fn connect(&mut self, roles: impl Iterator<Item = Role>) -> Result<(), Error> {
        const ACTIVITY: &str = "connecting and subscribing";
        let connecting = |run: &Self| run.staying - run.counts().ready_connections.get();
        for role in roles {
            self.wait(ACTIVITY, |run| connecting(run) < CONNECTING_AT_ONCE).await?;
            self.spawn(role);
            self.staying += 1;
        }
        self.wait(ACTIVITY, |run| connecting(run) == 0).await
    }

    /// Waits until `done`, unless a connection fails, nothing moves, or time is up.
    async fn wait(
        &mut self,
        activity: &'static str,
        done: impl Fn(&Self) -> bool,
    ) -> Result<(), Error> {
        let patience = self.shared.options.stall + self.shared.delay();
        let time_limit = self.shared.options.time_limit.unwrap_or(Duration::MAX);
        let (mut moves, mut moved_at) = (self.moves(), Instant::now());
        while !done(self) {
            tokio::time::sleep(CHECK_INTERVAL).await;
            while let Some(ended) = self.connections.try_join_next() {
                ended.unwrap_or_else(|failure| panic::resume_unwind(failure.into_panic()))?;
            }
            if self.moves() != moves {
                (moves, moved_at) = (self.moves(), Instant::now());
            } else if moved_at.elapsed() > patience {
                return Err(Error::Stalled(patience, activity));
            }
            if self.shared.epoch.elapsed() > time_limit {
                return Err(Error::TimeLimit(activity));
            }
            self.progress.set_position(self.counts().received.get());
            let sent = HumanCount(self.counts().sent.get());
            self.progress.set_message(format!("{activity}: {sent} sent"));
        }
        Ok(())
    }

    /// A number that grows whenever anything happens.
    fn moves(&self) -> u64 {
        let Counts { answers, sent, confirmed, received, .. } = self.counts();
        answers.get() + sent.get() + confirmed.get() + received.get()
    }
}
