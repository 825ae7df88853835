//! The commands that talk to a running broker: over AMQP to send and receive, and over its HTTP API
//! for the rest.

mod access;
mod amqp;
mod api;
mod browse;
mod failure;
mod local;
pub(super) mod output;
mod printer;
mod purge;
mod queues;
mod receive;
mod replay;
mod send;
mod status;

use std::process::ExitCode;

pub(super) use failure::EXIT_CODES;
use failure::Failure;

#[derive(clap::Subcommand)]
pub(super) enum Command {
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
    /// Says whether the broker is ready, with its totals, bridges and nodes
    Status(status::Options),
}

pub(super) fn run(command: Command) -> ExitCode {
    carry_out(command).map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn carry_out(command: Command) -> Result<(), Failure> {
    // This thread blocks on standard input and output, while the worker keeps up the heart-beats.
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
            Command::Status(options) => status::run(options).await,
        }
    });
    // A look-up of a name may still hang.
    runtime.shutdown_background();
    result
}
