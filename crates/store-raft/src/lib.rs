//! Replicates FerryMQ's journal between the brokers of a group, with openraft.
//!
//! Raft orders changes to the bytes of the journal's segments, so every replica has an identical
//! copy and only the leader runs a router. A batch is confirmed once a majority has synced it to
//! the Raft log. Each replica writes its copy afterwards, and syncs that only for a snapshot.
//!
//! | Part | Modules |
//! |---|---|
//! | What is replicated | `types`, `manifest` |
//! | The Raft log and the copy of the journal | `log`, `copy`, `state_machine`, `retention` |
//! | Talking to other replicas | `wire`, `client`, `server`, `peers`, `transfer` |
//! | Forming and changing the group | `formation`, `membership` |
//! | One replica, and its time as the leader | `local`, `node`, `status`, `session` |
//! | The interface for the broker | `replica`, `election`, `storage`, `port`, `transport`, `freshness`, `recovery` |
//!
//! All but the last part reach the network, the disks and threads through a `Host`, which the
//! seeded simulation replaces. `docs/replication.md` describes the behaviour.

mod client;
mod copy;
mod election;
mod formation;
mod freshness;
#[cfg(feature = "testing")]
pub mod fuzzing;
mod host;
mod local;
mod log;
mod manifest;
mod membership;
mod node;
mod peers;
mod port;
mod recovery;
mod replica;
mod retention;
mod server;
mod session;
#[cfg(test)]
mod simulation;
mod state_machine;
mod status;
mod storage;
mod transfer;
mod transport;
mod types;
mod wire;

use std::io;

use ferrymq_net::HostPort;
use ferrymq_store::SegmentId;

pub use freshness::require_current_copy;
pub use port::{ReplicaPort, Tunnel};
pub use recovery::recover_survivor;
pub use replica::{Replica, Settings};
pub use status::{GroupStatus, Leadership, MemberStatus, Role};

/// Why a replica cannot start, go on, or do what an operator has asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The Raft log or the copy of the journal cannot be used.
    #[error(transparent)]
    Store(#[from] ferrymq_store::Error),
    /// A file or a socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The data directory was made under another address.
    #[error(
        "this data directory belongs to the replica {0}; name that in --replica, or start with an \
         empty directory"
    )]
    OtherReplica(HostPort),
    /// Most of the listed replicas are in a group that this one's data is not from.
    #[error(
        "this data directory belongs to another group than the replica {0} does; start with an \
         empty directory to join that group"
    )]
    OtherGroup(HostPort),
    /// The data directory has a journal, and so has another replica or the group.
    #[error(
        "this data directory has the journal of a single broker, and the replica {0} has data too; \
         start with an empty directory to join the group"
    )]
    OwnJournal(HostPort),
    /// A segment is damaged, and no other replica could supply it.
    #[error("segment {0} of the journal is damaged here, and no other replica has supplied it yet")]
    Unrepaired(SegmentId),
    /// This replica is not the leader, or has ceased to be.
    #[error("{0}")]
    NotLeader(String),
    /// An operator's request does not fit the state of the group.
    #[error("{0}")]
    Refused(String),
    /// An operator has named an address that no member has.
    #[error("{0} is not a replica of this group")]
    NoSuchReplica(HostPort),
    /// Raft has stopped, because its storage failed.
    #[error("replication has failed: {0}")]
    Failed(String),
}
