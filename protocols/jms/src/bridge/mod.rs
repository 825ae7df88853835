//! The protocol-independent logic of a bridge, which moves messages to or from another broker.
//!
//! Each protocol has a client-side [`Connection`](crate::Connection) that dials the remote broker
//! described by a [`BridgeSpec`]. That connection only encodes and decodes frames. [`Outbound`] and
//! [`Inbound`] decide which messages cross, and when each is settled.

mod diagnosis;
mod inbound;
mod outbound;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

pub use inbound::{Inbound, LoopCheck};
pub use outbound::Outbound;

use self::diagnosis::Diagnosis;
use crate::{Address, Kind, Limits, Selector};

/// The property in which a message lists the bridges that it has crossed, separated by commas.
/// Bridges use it to detect loops.
pub const VIA_PROPERTY: &str = "ferrymq_via";

/// Which way a bridge moves messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From this broker to the remote broker.
    Out,
    /// From the remote broker to this broker.
    In,
}

/// The configuration and statistics of one bridge, shared by its successive connections.
pub struct BridgeSpec {
    /// The bridge's name. If its source is a topic, this also names its durable subscription.
    pub name: String,
    /// Which way the bridge moves messages.
    pub direction: Direction,
    /// The local queue or topic.
    pub local: Address,
    /// The DLQ for inbound messages that this broker refuses.
    pub dead_letters: Address,
    /// The remote broker, and the address there.
    pub remote: Remote,
    /// If set, only the messages that match this selector cross the bridge.
    pub selector: Option<Selector>,
    /// The most messages that may be in flight at once.
    pub window: u32,
    /// The id that the bridge appends to a message's [`VIA_PROPERTY`], or `None` if it appends nothing.
    /// The bridge in the opposite direction has the same id.
    pub hop_id: Option<String>,
    /// The limits of this broker.
    pub limits: Limits,
    /// The size of the largest message that the local broker's memory can hold.
    pub largest_message: usize,
    /// The bridge's counters and connection state.
    pub progress: BridgeStats,
}

/// The remote end of a bridge.
pub struct Remote {
    /// The address of the queue or topic, in the remote broker's own spelling.
    pub address: String,
    /// Whether the address is a queue or a topic. It is `None` for a subscription such as `t::q`.
    pub kind: Option<Kind>,
    /// The host name of the remote broker.
    pub host: String,
    /// The virtual host to name in the handshake, if it differs from the protocol's default.
    pub virtual_host: Option<String>,
    /// The client id that owns the bridge's durable subscription on the remote broker.
    pub client_id: String,
    /// The user name and password to log in with.
    pub login: Option<(String, String)>,
}

/// The counters and connection state of a bridge, which are kept when it reconnects.
#[derive(Default)]
pub struct BridgeStats {
    connected: AtomicBool,
    moved: AtomicU64,
    dead_lettered: AtomicU64,
    looped: AtomicU64,
    diagnosis: Mutex<Diagnosis>,
}

impl BridgeSpec {
    /// Returns the limits for decoding what the remote broker sends. As far as memory allows,
    /// they are not below the defaults, because a message that exceeds only a lowered limit must still
    /// be read in order to be dead-lettered.
    pub fn reading_limits(&self) -> Limits {
        let (local, defaults) = (self.limits, Limits::default());
        Limits {
            message_size: local.message_size.max(defaults.message_size.min(self.largest_message)),
            header_size: local.header_size.max(defaults.header_size),
            header_count: local.header_count.max(defaults.header_count),
            ..local
        }
    }

    /// Returns how many times `via` lists this bridge or the one in the opposite direction.
    fn count_crossings(&self, via: &str) -> usize {
        self.hop_id.as_ref().map_or(0, |hop_id| via.split(',').filter(|id| id == hop_id).count())
    }

    /// Writes `via` followed by this bridge's id into `extended`, and returns the result. Returns
    /// `None` if the bridge has no id to append.
    fn append_hop<'a>(&self, via: &str, extended: &'a mut String) -> Option<&'a str> {
        let hop_id = self.hop_id.as_ref()?;
        extended.clear();
        extended.extend([via, if via.is_empty() { "" } else { "," }, hop_id]);
        Some(extended)
    }
}

impl BridgeStats {
    /// Returns whether the bridge has a connection that is ready to move messages.
    pub fn is_connected(&self) -> bool {
        self.connected.load(Relaxed)
    }

    /// Records that the connection closed. Returns whether it had become ready to move messages.
    pub fn disconnect(&self) -> bool {
        self.connected.swap(false, Relaxed)
    }

    /// Returns whether to reconnect without a pause, because the bridge must find out whether the
    /// target accepts the message after the one that it just refused. Call this exactly once after
    /// each connection attempt.
    pub fn redials_at_once(&self) -> bool {
        self.diagnosis().on_disconnected()
    }

    /// Returns the number of messages that the target has confirmed.
    pub fn moved(&self) -> u64 {
        self.moved.load(Relaxed)
    }

    /// Returns the number of messages that were dead-lettered because they were at fault.
    pub fn dead_lettered(&self) -> u64 {
        self.dead_lettered.load(Relaxed)
    }

    /// Returns the number of messages that were not moved because they had crossed before.
    pub fn looped(&self) -> u64 {
        self.looped.load(Relaxed)
    }

    fn diagnosis(&self) -> MutexGuard<'_, Diagnosis> {
        self.diagnosis
            .lock()
            .expect("no thread panics while it holds the lock on a bridge's diagnosis")
    }
}
