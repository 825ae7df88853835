//! The STOMP dialects that a listener can be configured with.

use serde::{Deserialize, Serialize};

/// The broker whose behaviour a listener follows where other brokers contradict each other. The
/// headers and address spellings of all those brokers work in every dialect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// Uses none of the behaviours below.
    #[default]
    Default,
    /// A `content-length` marks a body as Bytes, whatever its content type, in both directions.
    ActiveMq,
    /// A name with no prefix is a topic.
    Artemis,
    /// A client that names a `/temp-queue/` in `reply-to` is subscribed to it automatically.
    /// Connections may share a client id.
    RabbitMq,
}
