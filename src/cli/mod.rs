//! The `ferrymq` command line. The commands that need the server or its settings are in this
//! module, and the client commands are in `ferrymq_cli`.

mod log;
mod reload;
mod serve;
mod store;
mod user;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use ferrymq_perf as perf;
use ferrymq_store::{InvalidUrl, tools};

use crate::{config, server};

const COMPLETIONS: &str = "Examples:
  ferrymq completions bash > ~/.local/share/bash-completion/completions/ferrymq
  ferrymq completions fish > ~/.config/fish/completions/ferrymq.fish";

/// A message broker in which stock STOMP, AMQP 1.0 and OpenWire clients talk to each other.
#[derive(Parser)]
#[command(name = "ferrymq", version, after_help = ferrymq_cli::EXIT_CODES)]
enum Command {
    /// Runs the broker
    Serve(serve::Options),
    /// Checks the settings that `serve` would use, and starts nothing
    Check(serve::Options),
    /// Makes a running broker reload its settings file
    #[command(after_help = reload::DETAILS)]
    Reload(ferrymq_cli::BrokerOptions),
    #[command(flatten)]
    Client(ferrymq_cli::Command),
    /// Adds, changes, removes or lists users
    User(user::Options),
    /// Checks, repairs, exports, imports or recovers a journal
    Store(store::Options),
    /// Measures any STOMP, AMQP 1.0 or OpenWire broker, and checks what it delivers
    Perf(Box<perf::Options>),
    /// Prints completions for a shell
    #[command(after_help = COMPLETIONS)]
    Completions { shell: Shell },
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    Server(#[from] server::Error),
    #[error(transparent)]
    User(#[from] user::Error),
    #[error(transparent)]
    Perf(#[from] perf::Error),
    #[error(transparent)]
    Tool(#[from] tools::Error),
    #[error(transparent)]
    Url(#[from] InvalidUrl),
    #[error("the journal is damaged; `ferrymq store repair --into NEW` would keep {0}")]
    Damaged(tools::Totals),
    #[error("cannot use {0}: {1}")]
    File(PathBuf, io::Error),
    #[error("see the log")]
    Logged,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Parses the process's arguments, runs the command, and returns the exit code.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(options) => serve::run(options),
        Command::Check(options) => serve::check(options),
        Command::User(options) => user::run(options).map_err(Error::from),
        Command::Store(options) => store::run(options),
        Command::Perf(options) => perf::run(*options).map_err(Error::from),
        Command::Completions { shell } => completions(shell),
        Command::Reload(broker) => return reload::run(broker),
        Command::Client(command) => return ferrymq_cli::run(command),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Logged) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn completions(shell: Shell) -> Result<(), Error> {
    // The script goes to a buffer first, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "ferrymq", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
