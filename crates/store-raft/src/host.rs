//! What a replica needs from the machine that it runs on.

use std::io;

use ferrymq_net::HostPort;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

/// A connection to another replica, which has been authenticated.
pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// The network, the threads and the source of randomness.
pub(crate) trait Host: Send + Sync {
    /// Connects to another replica. The caller sets the time limit.
    fn connect(&self, address: HostPort) -> BoxFuture<'_, io::Result<Box<dyn Socket>>>;

    /// Starts work that blocks on a disk.
    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>);

    /// Returns how many bytes the disk has beyond what must stay free. This may block.
    fn headroom(&self) -> u64;

    /// Returns whether the broker has users. One that has none cannot serve a journal that has had some.
    fn has_users(&self) -> bool;

    fn random(&self) -> u64;
}

impl dyn Host {
    /// Does work that blocks on a disk. It is carried out even if the result is no longer awaited.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, result) = oneshot::channel();
        self.spawn_blocking(Box::new(|| _ = sender.send(work())));
        result.await.unwrap_or_else(|_| Err(stopped()))
    }
}

/// Returns the error for work that was given up because the replica is stopping or has failed.
pub(crate) fn stopped() -> io::Error {
    io::Error::other("the replica has stopped")
}

/// The sizes that bound a replica's memory and disk space. The simulation makes them tiny.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    /// A larger write is split into entries of this size, and one request carries about as much.
    pub(crate) chunk: usize,
    /// The newest entries stay in memory, up to this size.
    pub(crate) cache: u64,
    /// No more entries are taken while the log or the copy has this much still to write.
    pub(crate) backlog: u64,
    /// A segment of the Raft log is sealed at this size.
    pub(crate) log_segment: u64,
    /// A snapshot is taken when the log has grown by this much.
    pub(crate) snapshot_interval: u64,
    /// The log is kept for this far behind its end, so that a new leader has it for the others.
    pub(crate) min_retained: u64,
    /// A replica that is further behind the leader than this gets a snapshot.
    pub(crate) max_retained: u64,
}

impl Default for Sizes {
    fn default() -> Self {
        Self {
            chunk: 1 << 20,
            cache: 16 << 20,
            backlog: 16 << 20,
            log_segment: 32 << 20,
            snapshot_interval: 64 << 20,
            min_retained: 16 << 20,
            max_retained: 256 << 20,
        }
    }
}
