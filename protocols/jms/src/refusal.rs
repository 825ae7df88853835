//! The error type for everything that the broker refuses to do.

/// The reason why the broker will not do what a peer asked. Each protocol maps it to its own kind
/// of error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    /// The category of the error, which determines the protocol's error code.
    pub condition: Condition,
    /// A human-readable reason. Any text that came from a peer is quoted with `{:?}`.
    pub reason: String,
}

/// The categories of [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The bytes do not follow the protocol.
    Malformed,
    /// A value such as a name, a selector or a header is well-formed but not valid.
    Invalid,
    /// The broker understands the request, but does not support it.
    Unsupported,
    /// The message is larger than [`Limits::message_size`](crate::Limits::message_size).
    TooLarge,
    /// A limit other than the message size has been reached.
    LimitExceeded,
    /// The subscription does not exist.
    NotFound,
    /// The temporary destination or subscription has been deleted.
    Gone,
    /// The client lacks the permission, or the resource belongs to someone else.
    Forbidden,
    /// Another client is using the resource.
    Locked,
    /// The same client has taken the resource over on another connection.
    TakenOver,
    /// Another connection holds the client id.
    ClientIdInUse,
    /// No such transaction is open.
    UnknownTransaction,
    /// The transaction could not commit, and none of it took effect.
    RolledBack,
    /// An operator has already ended the XA branch, with the other outcome.
    Heuristic,
    /// The peer was silent for too long.
    TimedOut,
    /// The broker is stopping.
    ShuttingDown,
}

impl Condition {
    /// Creates a refusal with this condition and the given reason.
    #[cold]
    pub fn because(self, reason: impl Into<String>) -> Refusal {
        Refusal { condition: self, reason: reason.into() }
    }
}
