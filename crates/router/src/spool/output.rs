//! Spills the unwritten output of slow consumers to disk.
//!
//! A large message counts against the memory budget until it is completely written to the socket,
//! so a few stalled consumers could exhaust the budget.

use std::io;
use std::time::Duration;

use ferrymq_system::Spill;
use tokio::task::block_in_place;
use tracing::warn;

use super::{RETRY_INTERVAL, SpoolManager};
use crate::memory::Pressure;

/// How long a peer may take to read a large message before the rest is spilled under memory
/// pressure.
pub const OUTPUT_SPILL_DELAY: Duration = Duration::from_millis(250);

/// A peer that has read nothing for this long is disconnected, if nothing else can free memory.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

impl SpoolManager {
    /// Calls `fill` to move `size` unwritten bytes into a spill file, if memory is under pressure
    /// and the disk has space. `stalled_for` is the time since the peer last read anything. Returns
    /// how long to wait before calling this again.
    ///
    /// # Errors
    /// Fails if the peer must be disconnected, as [`Self::check_stall`] decides.
    pub fn spill_output(
        &self,
        size: usize,
        stalled_for: Duration,
        fill: impl FnOnce(Spill) -> io::Result<()>,
    ) -> io::Result<Duration> {
        let pressure = self.memory().pressure();
        let Some(directory) = self.directory().filter(|_| pressure > Pressure::Low) else {
            return Ok(OUTPUT_SPILL_DELAY);
        };
        // Only one connection spills at a time, or several would count on the same free space.
        let Some(_guard) = self.output_spill_lock.try_lock() else { return Ok(RETRY_INTERVAL) };
        let wait = match self.has_disk_to_spare(size) {
            false => OUTPUT_SPILL_DELAY,
            true => match block_in_place(|| fill(Spill::new_in(directory)?)) {
                Ok(()) => return Ok(OUTPUT_SPILL_DELAY),
                Err(error) => {
                    warn!(%error, "a half-sent message has to stay in memory");
                    STALL_TIMEOUT
                }
            },
        };
        self.check_stall(stalled_for).map(|()| wait)
    }

    /// Checks a peer whose unwritten output cannot be spilled.
    ///
    /// # Errors
    /// Fails if the peer must be disconnected, because memory is full and the peer has stopped
    /// reading. A broker without a disk disconnects no peer, since the requeued messages would use
    /// the same memory.
    pub fn check_stall(&self, stalled_for: Duration) -> io::Result<()> {
        if self.has_disk()
            && stalled_for >= STALL_TIMEOUT
            && self.memory().pressure() == Pressure::Full
        {
            let reason = "memory is full, and the client has stopped reading a large message";
            return Err(io::Error::other(reason));
        }
        Ok(())
    }
}
