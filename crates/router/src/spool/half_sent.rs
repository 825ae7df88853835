//! Large messages that a peer is slow to take. They count against the memory budget until they are
//! written, so a few stalled consumers could fill it. What is left of them goes to disk instead.

use std::io;
use std::time::Duration;

use tokio::task::block_in_place;
use tracing::warn;

use super::{RETRY, Spools};
use crate::memory::Pressure;
use ferrymq_system::Spill;

/// How long a peer may take over a large message while others want its memory.
pub const HALF_SENT_PATIENCE: Duration = Duration::from_millis(250);

/// A peer that has taken nothing for this long is cut off, if nothing else can make room.
const STALL: Duration = Duration::from_secs(5);

impl Spools {
    /// Has `fill` move `size` unwritten bytes into a file, if memory is crowded and the disk has
    /// room. Returns how long to wait before asking again.
    ///
    /// # Errors
    /// The peer, which has been `still` for so long, is to be disconnected.
    pub fn relieve_half_sent(
        &self,
        size: usize,
        still: Duration,
        fill: impl FnOnce(Spill) -> io::Result<()>,
    ) -> io::Result<Duration> {
        let pressure = self.memory().pressure();
        let Some(directory) = self.directory().filter(|_| pressure > Pressure::Low) else {
            return Ok(HALF_SENT_PATIENCE);
        };
        // One at a time, or all would count on the same free space.
        let Some(_turn) = self.setting_aside.try_lock() else { return Ok(RETRY) };
        let wait = match self.has_disk_to_spare(size) {
            false => HALF_SENT_PATIENCE,
            true => match block_in_place(|| fill(Spill::new_in(directory)?)) {
                Ok(()) => return Ok(HALF_SENT_PATIENCE),
                Err(error) => {
                    warn!(%error, "a half-sent message has to stay in memory");
                    STALL
                }
            },
        };
        self.check_stall(still).map(|()| wait)
    }

    /// For a peer whose unwritten bytes cannot go to disk. Without a disk at all, its messages
    /// would take the same memory back in their queues.
    pub fn check_stall(&self, still: Duration) -> io::Result<()> {
        if self.has_disk() && still >= STALL && self.memory().pressure() == Pressure::Full {
            let why = "memory is full, and the client has stopped reading a large message";
            return Err(io::Error::other(why));
        }
        Ok(())
    }
}
