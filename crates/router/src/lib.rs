//! FerryMQ's messaging rules, written once for all protocols.
//!
//! Each connection has a [`ClientSession`], which gathers its commands and carries them out in
//! batches. An address resolves to a `Route`, the list of queues that a message sent there joins. A
//! topic subscription is a queue too. A `Queue` is a state machine behind a mutex that does no I/O.
//! It records the work that it needs done in `Effects`, and the `Change` guard carries that out.
//!
//! # Lock order
//!
//! 1. An XA branch. Then the schedules, the inbound stream from one node of the network or the gate
//!    of the XA branches. Then the retention gate.
//! 2. The registries of queues, subscriptions, temporary destinations, duplicate windows, XA branches
//!    and connection ids.
//! 3. The network's other locks.
//! 4. Duplicate windows, by id.
//! 5. Queues, by id.
//! 6. Any one of a mailbox, a transaction, the timers, the list of changed queues or a log's staging
//!    buffer.
//! 7. The settings that a reload replaces.
//!
//! None of these locks is held during disk or network I/O.

mod change;
mod connection_ids;
mod connections;
mod counters;
mod dead_letters;
mod declaration;
mod disk;
mod duplicates;
mod effects;
mod id_set;
mod live_settings;
mod mailbox;
pub mod manage;
mod names;
mod network;
mod pattern;
mod policy;
mod publish;
mod queue;
mod queue_store;
mod queue_watch;
mod queues;
mod quotas;
mod reads;
mod recent_keys;
mod reconfigure;
mod resources;
mod restore;
mod retention;
mod route_changes;
mod router;
mod routing;
mod schedules;
mod send_report;
mod session;
#[cfg(any(test, feature = "testing"))]
mod simulated_broker;
pub mod spool;
mod subscriptions;
mod temporaries;
mod tenants;
#[cfg(test)]
mod tests;
mod timers;
mod transactions;
mod trie;
mod users_marker;

pub use connections::{ClientKind, Origin};
pub use disk::Log;
pub use network::{DialledNodeName, LinkError, NodeAddress, NodeName, NodeReport, NodeSettings};
pub use policy::{DeclaredQueue, DeclaredSubscription, PolicyRule, TopicPattern};
pub use resources::{ConnectionMemory, Disks, Memory, MemoryPermit, Pinned, Resources};
pub use router::{Router, Settings};
pub use send_report::SendReport;
pub use session::{ClientSession, Frontend, Principal, TurnResult, poll_turns, run_turn};
#[cfg(any(test, feature = "testing"))]
pub use simulated_broker::SimulatedBroker;
pub use tenants::Quota;
