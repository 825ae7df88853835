//! Takes a run through its phases, shows its progress, and detects a stall.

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

/// How often the supervisor checks progress. Connections take their own clock readings, so this
/// interval does not affect the measurements.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The limit on concurrent connection attempts. A broker limits connections that have not logged
/// in, and the kernel limits those that have not been accepted.
const CONNECTING_AT_ONCE: u64 = 100;
/// The pause before closing. RabbitMQ can drop acknowledgements that arrive just before a close,
/// and would deliver those messages to the next run.
const LINGER: Duration = Duration::from_millis(300);

pub(super) async fn supervise(shared: &Arc<Shared>) -> Result<(), Error> {
    let options = &shared.options;
    let mut supervisor = Supervisor::new(shared);
    let producers = if options.receive_only { 0 } else { options.producers };
    let consumers = if options.send_only || options.reconnect { 0 } else { options.consumers };
    supervisor.connect((0..options.idle).map(Role::Idle)).await?;
    if options.reconnect {
        (0..producers).for_each(|index| supervisor.spawn(Role::Reconnect(index)));
    } else {
        supervisor.connect((0..producers).map(Role::Producer)).await?;
    }
    if let Some(backlog) = options.backlog {
        supervisor.phase.send_replace(Phase::Filling);
        let filled = |run: &Supervisor| run.counts().confirmed.get() >= backlog;
        supervisor.wait("filling the backlog", filled).await?;
        // The clock starts here, because a broker begins to deliver the backlog as soon as a
        // consumer subscribes.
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
    // Waiting for the broker to confirm each close reveals any late duplicates.
    supervisor.phase.send_replace(Phase::Closing);
    supervisor.wait("closing", |run| run.connections.is_empty()).await
}

struct Supervisor {
    shared: Arc<Shared>,
    phase: watch::Sender<Phase>,
    connections: JoinSet<Result<(), Error>>,
    /// The number of connections started that stay open until the run ends.
    long_lived: u64,
    progress: ProgressBar,
}

impl Supervisor {
    fn new(shared: &Arc<Shared>) -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}, {human_pos} received");
        let progress = ProgressBar::new_spinner()
            .with_style(style.expect("the progress bar template is valid"))
            .with_finish(ProgressFinish::AndClear);
        Self {
            shared: Arc::clone(shared),
            phase: watch::Sender::new(Phase::Connecting),
            connections: JoinSet::new(),
            long_lived: 0,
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
        let connecting = |run: &Self| run.long_lived - run.counts().ready_connections.get();
        for role in roles {
            self.wait(ACTIVITY, |run| connecting(run) < CONNECTING_AT_ONCE).await?;
            self.spawn(role);
            self.long_lived += 1;
        }
        self.wait(ACTIVITY, |run| connecting(run) == 0).await
    }

    /// Waits until `done` returns true. Fails if a connection fails, the run stalls or the time
    /// limit is reached.
    async fn wait(
        &mut self,
        activity: &'static str,
        done: impl Fn(&Self) -> bool,
    ) -> Result<(), Error> {
        let stall_timeout = self.shared.options.stall + self.shared.delay();
        let time_limit = self.shared.options.time_limit.unwrap_or(Duration::MAX);
        let (mut progress_count, mut progressed_at) = (self.progress_count(), Instant::now());
        while !done(self) {
            tokio::time::sleep(CHECK_INTERVAL).await;
            while let Some(ended) = self.connections.try_join_next() {
                ended.unwrap_or_else(|failure| panic::resume_unwind(failure.into_panic()))?;
            }
            if self.progress_count() != progress_count {
                (progress_count, progressed_at) = (self.progress_count(), Instant::now());
            } else if progressed_at.elapsed() > stall_timeout {
                return Err(Error::Stalled(stall_timeout, activity));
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

    /// Returns a number that increases whenever the run makes progress.
    fn progress_count(&self) -> u64 {
        let Counts { setup_reads, sent, confirmed, received, .. } = self.counts();
        setup_reads.get() + sent.get() + confirmed.get() + received.get()
    }
}
