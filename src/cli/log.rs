//! The broker's log, whose level can change while it runs.

use std::io::{self, IsTerminal, Write};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

/// The process's log, on standard error.
pub(super) struct Log(reload::Handle<Targets, Registry>);

impl LogFormat {
    /// Prints `line` to standard output in the log's format, because a container's log merges both
    /// streams.
    pub(super) fn print(self, line: &str) -> io::Result<()> {
        match self {
            Self::Text => writeln!(io::stdout(), "{line}"),
            Self::Json => writeln!(io::stdout(), "{}", serde_json::json!({ "message": line })),
        }
    }
}

impl Log {
    pub(super) fn start(format: LogFormat, level: Option<Level>) -> Self {
        let (filter, handle) = reload::Layer::new(filter(level));
        let filtered = tracing_subscriber::registry().with(filter);
        let lines =
            fmt::layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
        match format {
            LogFormat::Text => filtered.with(lines.with_ansi(io::stderr().is_terminal())).init(),
            LogFormat::Json => filtered.with(lines.json().flatten_event(true)).init(),
        }
        Self(handle)
    }

    pub(super) fn set_level(&self, level: Option<Level>) {
        self.0.reload(filter(level)).expect("the log lasts as long as the process");
    }
}

fn filter(level: Option<Level>) -> Targets {
    let level = level.unwrap_or(Level::INFO);
    // openraft logs every failed request as an error, and the replica reports what matters.
    let of_raft = (level >= Level::DEBUG).then_some(Level::INFO);
    Targets::new().with_default(level).with_target("openraft", of_raft)
}
