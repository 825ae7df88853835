//! The errors that end a run.

use std::io;
use std::time::Duration;

use super::payload::Stamp;

/// The reason why a run failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The options contradict each other.
    #[error("{0}")]
    Usage(&'static str),
    /// The generator could not start its threads or write its report.
    #[error("{0}")]
    Local(io::Error),
    /// The file of certificate authorities could not be used.
    #[error(transparent)]
    Tls(#[from] ferrymq_net::TlsError),
    /// A connection could not be made, or broke.
    #[error("connection to {address}: {cause}")]
    Connection {
        /// The broker's host and port.
        address: String,
        /// The error that the socket reported.
        cause: io::Error,
    },
    /// The broker answered with an error.
    #[error("the broker refused: {0:?}")]
    Refused(String),
    /// The broker's bytes do not follow the protocol.
    #[error("the broker broke the protocol: {0}")]
    Protocol(String),
    /// A message's body or properties match no message that was sent.
    #[error("a message was altered, or was in the destination before this run")]
    Altered,
    /// A message arrived twice.
    #[error("{0} was repeated")]
    Repeated(Stamp),
    /// A message arrived after one that was sent later.
    #[error("{0} was reordered: it came after message {1}")]
    Reordered(Stamp, u64),
    /// A message reached a subscription whose address or selector excludes it.
    #[error("{0} was misrouted to subscription {1}")]
    Misrouted(Stamp, u32),
    /// A delayed message arrived before its time.
    #[error("{0} came before its delay was over")]
    Early(Stamp),
    /// A message arrived that a full queue should have dropped.
    #[error("{0} arrived, although it should have been dropped")]
    NotDropped(Stamp),
    /// Every message was sent, but some never arrived.
    #[error("{missing} of {due} deliveries were lost")]
    Lost {
        /// The number of deliveries that did not happen.
        missing: u64,
        /// The number of deliveries that were expected.
        due: u64,
    },
    /// The broker stopped answering.
    #[error("stalled for {0:?} while {1}")]
    Stalled(Duration, &'static str),
    /// The run was still under way at `--time-limit`.
    #[error("reached the time limit while {0}")]
    TimeLimit(&'static str),
}

impl Error {
    pub(super) fn protocol(cause: impl ToString) -> Self {
        Self::Protocol(cause.to_string())
    }
}
