//! The `ferrymq` commands that talk to a running broker. `send` and `receive` use AMQP 1.0, and
//! work with any broker. `migrate` moves another broker's messages to FerryMQ. The others use
//! FerryMQ's HTTP API.
//!
//! The commands that need the server or its settings, such as `serve`, are in the `ferrymq` crate,
//! which also has the binary.

mod amqp;
mod api;
mod browse;
mod connection;
mod failure;
mod local_broker;
mod migrate;
mod output;
mod post;
mod printer;
mod purge;
mod queues;
mod receive;
mod replay;
mod replicas;
mod sasl;
mod schedules;
mod send;
mod status;

use std::process::ExitCode;

pub use api::BrokerOptions;
pub use failure::EXIT_CODES;
use failure::Failure;
pub use output::tabulate;
pub use post::post;

/// A client command.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Sends messages to any AMQP 1.0 broker
    Send(Box<send::Options>),
    /// Takes messages from any AMQP 1.0 broker, and writes them out
    Receive(receive::Options),
    /// Lists the queues
    Queues(queues::Options),
    /// Shows a queue's messages, and takes none
    Browse(browse::Options),
    /// Deletes a queue's messages
    Purge(purge::Options),
    /// Sends dead letters back to where they came from
    Replay(replay::Options),
    /// Lists the repeating and cron schedules
    Schedules(schedules::ListOptions),
    /// Cancels repeating and cron schedules
    Unschedule(schedules::CancelOptions),
    /// Says whether the broker is ready, with its totals, bridges and nodes
    Status(status::Options),
    /// Lists, adds or removes the replicas of a group, or moves its leader
    Replicas(Box<replicas::Options>),
    /// Moves the messages of ActiveMQ Classic, Artemis or RabbitMQ to FerryMQ
    Migrate(Box<migrate::Options>),
}

/// Runs `command`, prints any error, and returns the process's exit code.
pub fn run(command: Command) -> ExitCode {
    execute(command).map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn execute(command: Command) -> Result<(), Failure> {
    // This thread blocks on standard input and output, so a worker thread sends the heart-beats.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(Failure::other)?;
    let result = runtime.block_on(async {
        match command {
            Command::Send(options) => send::run(*options).await,
            Command::Receive(options) => receive::run(options).await,
            Command::Queues(options) => queues::run(options).await,
            Command::Browse(options) => browse::run(options).await,
            Command::Purge(options) => purge::run(options).await,
            Command::Replay(options) => replay::run(options).await,
            Command::Schedules(options) => schedules::list(options).await,
            Command::Unschedule(options) => schedules::cancel(options).await,
            Command::Status(options) => status::run(options).await,
            Command::Replicas(options) => replicas::run(*options).await,
            Command::Migrate(options) => migrate::run(*options).await,
        }
    });
    // A DNS lookup may still be blocked, and must not delay the exit.
    runtime.shutdown_background();
    result
}
