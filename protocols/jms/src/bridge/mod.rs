//! What a bridge to another broker does, whichever protocol it speaks.
//!
//! Each protocol has a [`Connection`](crate::Connection) that dials out and carries out a [`Plan`].
//! It only translates: [`Outbound`] and [`Inbound`] decide what crosses, and when it is settled.

mod diagnosis;
mod inbound;
mod outbound;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

pub use inbound::{Inbound, Visit};
pub use outbound::Outbound;

use self::diagnosis::Diagnosis;
use crate::{Address, Kind, Limits, Selector};

/// The property in which a message lists the bridges that it has crossed.
pub const TRAIL: &str = "ferrymq_via";

/// Which way a bridge moves messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From this broker to the other.
    Out,
    /// From the other broker to this one.
    In,
}

/// One bridge, which outlives its connections.
pub struct Plan {
    /// Also names its durable subscription, if it takes from a topic.
    pub name: String,
    /// Which way it goes.
    pub direction: Direction,
    /// The queue or topic here.
    pub local: Address,
    /// Where a message waits that this broker refuses from the other.
    pub dead_letters: Address,
    /// The other end.
    pub remote: Remote,
    /// Which messages cross.
    pub selector: Option<Selector>,
    /// How many messages may be on their way at once.
    pub window: u32,
    /// What it adds to a message's [`TRAIL`], if anything. Its opposite has the same.
    pub mark: Option<String>,
    /// What this broker takes.
    pub limits: Limits,
    /// How it has fared.
    pub progress: Progress,
}

/// The other broker's end of a bridge.
pub struct Remote {
    /// In that broker's own spelling.
    pub address: String,
    /// Whether that is a queue or a topic, unless it is a subscription such as `t::q`.
    pub kind: Option<Kind>,
    /// Its name in DNS.
    pub host: String,
    /// What to call it in the greeting, if not the protocol's usual.
    pub virtual_host: Option<String>,
    /// Whom its durable subscription belongs to.
    pub client_id: String,
    /// A user and a password.
    pub login: Option<(String, String)>,
}

/// What a bridge's connections have done so far.
#[derive(Default)]
pub struct Progress {
    connected: AtomicBool,
    moved: AtomicU64,
    dead_lettered: AtomicU64,
    looped: AtomicU64,
    diagnosis: Mutex<Diagnosis>,
}

impl Plan {
    /// The limits on what is read from the other broker. What passes only this broker's lower
    /// ones must still be read, to be dead-lettered.
    pub fn reading_limits(&self) -> Limits {
        let (ours, usual) = (self.limits, Limits::default());
        Limits {
            message_size: ours.message_size.max(usual.message_size),
            header_size: ours.header_size.max(usual.header_size),
            header_count: ours.header_count.max(usual.header_count),
            ..ours
        }
    }

    /// How often a message with this trail has crossed this bridge or its opposite.
    fn crossings(&self, trail: &str) -> usize {
        self.mark.as_ref().map_or(0, |mark| trail.split(',').filter(|it| it == mark).count())
    }

    /// Sets `extended` to `trail` with this bridge at its end. `None` if it leaves no trail.
    fn extend<'a>(&self, trail: &str, extended: &'a mut String) -> Option<&'a str> {
        let mark = self.mark.as_ref()?;
        extended.clear();
        extended.extend([trail, if trail.is_empty() { "" } else { "," }, mark]);
        Some(extended)
    }
}

impl Progress {
    /// Whether a connection is ready to move messages.
    pub fn is_connected(&self) -> bool {
        self.connected.load(Relaxed)
    }

    /// Notes that the connection has ended, and tells whether it ever got ready.
    pub fn disconnect(&self) -> bool {
        self.connected.swap(false, Relaxed)
    }

    /// Comes once after each attempt to connect. Tells whether to redial without a pause, because
    /// the bridge must see whether the target accepts the message behind one that it just refused.
    pub fn redials_at_once(&self) -> bool {
        self.diagnosis().on_disconnected()
    }

    /// Messages that the target has confirmed.
    pub fn moved(&self) -> u64 {
        self.moved.load(Relaxed)
    }

    /// Messages that were refused for a fault of their own.
    pub fn dead_lettered(&self) -> u64 {
        self.dead_lettered.load(Relaxed)
    }

    /// Messages that were not moved, because they had crossed before.
    pub fn looped(&self) -> u64 {
        self.looped.load(Relaxed)
    }

    fn diagnosis(&self) -> MutexGuard<'_, Diagnosis> {
        self.diagnosis.lock().expect("nothing panics while the diagnosis is locked")
    }
}
