//! `ferrymq migrate`, which moves the messages of a running ActiveMQ Classic, Artemis or RabbitMQ.
//!
//! The source lists its backlogs. Each is transferred to the target in batches, and the source is
//! then listed again for the report.

mod client;
mod inventory;
mod message;
mod report;
mod room;
mod source;
mod state;
mod target;
mod transfer;

use std::path::PathBuf;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::sleep;

use self::inventory::{Inventory, Selection};
use self::report::Outcome;
use self::source::{Source, SourceOptions};
use self::state::State;
use self::target::{Target, TargetOptions};
use self::transfer::Migration;
use crate::failure::{Failure, FailureKind};
use crate::receive::on_signal;

const EXAMPLES: &str = "Examples:
  ferrymq migrate --from amqp://artemis:61616 --from-user admin --dry-run
  ferrymq migrate --from amqp://classic --from-user admin --no-local none
  ferrymq migrate --from amqp://rabbit --from-user admin --definitions rabbit.json
  ferrymq migrate --from amqp://artemis --only 'orders.*' --skip orders.test

Stop the old broker's producers and consumers first. After an interruption, run the same command
in the same directory again.";

/// A broker applies acknowledgements in the background, so its counts are read up to this many
/// times, at this interval, before a message counts as left behind.
const RECOUNTS: (usize, Duration) = (5, Duration::from_millis(300));

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Lists what would be moved and where to, and changes nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    selection: Selection,
    /// The file that records the messages in flight, for resuming after an interruption
    #[arg(long, value_name = "FILE", default_value = "ferrymq-migrate.json")]
    state: PathBuf,
    #[command(flatten)]
    source: SourceOptions,
    #[command(flatten)]
    target: TargetOptions,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let Options { dry_run, selection, state, source, target } = options;
    let source = Source::open(source).await?;
    let target = Target::open(target).await?;
    let mut before = source.list().await?;
    selection.check(&before)?;
    selection.apply(&mut before);
    for backlog in &mut before.backlogs {
        if backlog.obstacle.is_none() {
            backlog.obstacle = target.obstacle(&backlog.placement).await?;
        }
        // A real run checks the room just before each transfer, once the queue exists.
        if dry_run && backlog.obstacle.is_none() {
            let room = target.room(&backlog.placement).await?;
            backlog.obstacle =
                room.filter(|room| backlog.count > room.messages).map(|room| room.reason);
        }
    }
    before.warnings.extend(target.check_storage().await?);
    before.warnings.extend(target.ownership_warning(&before));
    before.warnings.extend(target.schedule_warning(&before));
    if dry_run {
        return report::plan(&before);
    }

    let mut migration = Migration {
        source: &source,
        target: &target,
        state: State::load(state, source.identity())?,
        room: None,
        progress: progress_bar(&before),
        stopping: on_signal().map_err(Failure::other)?,
    };
    let mut outcomes = Vec::new();
    for backlog in &before.backlogs {
        outcomes.push(migration.move_backlog(backlog).await);
    }
    let Migration { mut state, progress, stopping, .. } = migration;
    drop(progress);

    let after = recount(&source, &selection, &before, &outcomes).await;
    if let Ok(after) = &after {
        // A count of zero can be wrong, so the transfer must also have run to its end.
        let emptied = before.backlogs.iter().zip(&outcomes).filter(|(backlog, outcome)| {
            let is_finished = outcome.failure.is_none() && !stopping.is_cancelled();
            is_finished && after.count(&backlog.name) == 0 && !after.has_uncounted(&backlog.name)
        });
        state.forget(emptied.map(|(backlog, _)| &*backlog.name))?;
    }
    let result = report::comparison(&before, &outcomes, after);
    match stopping.is_cancelled() {
        true => Err(FailureKind::Interrupted.because("interrupted")),
        false => result,
    }
}

/// Lists the source again, once it has applied the acknowledgements.
async fn recount(
    source: &Source,
    selection: &Selection,
    before: &Inventory,
    outcomes: &[Outcome],
) -> Result<Inventory, Failure> {
    let (mut attempts, interval) = RECOUNTS;
    loop {
        let mut after = source.list().await?;
        selection.apply(&mut after);
        attempts -= 1;
        let is_settled = before.backlogs.iter().zip(outcomes).all(|(backlog, outcome)| {
            after.count(&backlog.name) <= backlog.count.saturating_sub(outcome.moved)
                && !after.has_uncounted(&backlog.name)
        });
        if is_settled || attempts == 0 {
            return Ok(after);
        }
        sleep(interval).await;
    }
}

/// Returns a bar on standard error, which is hidden unless that is a terminal.
fn progress_bar(inventory: &Inventory) -> ProgressBar {
    let movable = inventory.backlogs.iter().filter(|backlog| backlog.obstacle.is_none());
    let style = ProgressStyle::with_template("{bar:30} {human_pos}/{human_len} {eta} {wide_msg}");
    ProgressBar::new(movable.map(|backlog| backlog.count).sum())
        .with_style(style.expect("the progress bar template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
