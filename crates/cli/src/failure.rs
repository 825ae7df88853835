//! Why a command failed: a message for people, and an exit code for scripts.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use crate::output;

/// The table of exit codes that `ferrymq --help` prints.
pub const EXIT_CODES: &str = "Exit codes:
  0  done
  1  refused, or only partly done
  2  wrong arguments or input
  3  the broker is not there, or not ready
  4  the login is wrong, or lacks a permission
  5  no such queue or message
  6  fewer messages came than were asked for";

/// The kinds of failure, numbered by exit code. The last two are the codes that a shell reports for
/// SIGINT and SIGPIPE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Failed = 1,
    Usage = 2,
    Unavailable = 3,
    Denied = 4,
    NotFound = 5,
    TimedOut = 6,
    Interrupted = 130,
    PipeClosed = 141,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: FailureKind,
    pub(crate) reason: String,
}

impl FailureKind {
    pub(crate) fn because(self, reason: impl Display) -> Failure {
        Failure { code: self, reason: reason.to_string() }
    }
}

impl Failure {
    pub(crate) fn other(reason: impl Display) -> Self {
        FailureKind::Failed.because(reason)
    }

    pub(crate) fn from_write_error(error: io::Error) -> Self {
        let is_closed = error.kind() == ErrorKind::BrokenPipe;
        let code = if is_closed { FailureKind::PipeClosed } else { FailureKind::Failed };
        code.because(format!("cannot write to standard output: {error}"))
    }

    /// Appends advice, or a note of what had already been done.
    pub(crate) fn and(self, more: impl Display) -> Self {
        self.code.because(format!("{}; {more}", self.reason))
    }

    pub(crate) fn report(self) -> ExitCode {
        if !matches!(self.code, FailureKind::PipeClosed | FailureKind::Interrupted) {
            output::note(&format!("error: {}", self.reason));
        }
        ExitCode::from(self.code as u8)
    }
}
