//! Busy polling: a worker that has run out of tasks watches the sockets briefly before it sleeps.
//!
//! Tokio cannot poll its own reactor without waking a second worker each time, so the sockets are
//! also registered with a selector of this module. It only tells when to stop waiting. The worker
//! then parks as usual, and Tokio's reactor returns at once with the same event.

use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::Duration;
use std::{io, thread};

use ferrymq_system::AdaptiveSpin;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};

static REGISTRY: OnceLock<Registry> = OnceLock::new();

struct Selector {
    poll: Poll,
    events: Events,
}

/// Makes the workers of the process's main runtime poll, one at a time. A process that is limited to
/// one core does not poll, because it would spend time that its other threads need.
pub fn enable(runtime: &mut Builder) -> io::Result<()> {
    if thread::available_parallelism().is_ok_and(|cores| cores.get() > 1) {
        let poller = Mutex::new((Selector::install()?, AdaptiveSpin::default()));
        runtime.on_thread_park(move || {
            if let Some((selector, spin)) = poller.try_lock().as_deref_mut() {
                // Other threads, such as the journal's, put the tasks that they wake in this queue.
                let tasks = Handle::current().metrics();
                spin.spin_until(|| tasks.global_queue_depth() > 0 || selector.has_input());
            }
        });
    }
    Ok(())
}

/// Makes input on `socket` end a worker's polling, until the socket is closed.
pub fn watch(socket: &impl AsRawFd) {
    if let Some(registry) = REGISTRY.get() {
        // Input on a socket that could not be registered is noticed when the polling ends.
        let _ = registry.register(&mut SourceFd(&socket.as_raw_fd()), Token(0), Interest::READABLE);
    }
}

impl Selector {
    /// Creates the selector that [`watch`] adds sockets to.
    fn install() -> io::Result<Self> {
        let poll = Poll::new()?;
        let _ = REGISTRY.set(poll.registry().try_clone()?);
        Ok(Self { poll, events: Events::with_capacity(64) })
    }

    /// Returns whether a socket has unread input that has arrived since the last call.
    fn has_input(&mut self) -> bool {
        self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_err() || !self.events.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn only_new_and_unread_input_ends_the_polling() {
        let mut selector = Selector::install().unwrap();
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        watch(&ours);
        assert!(!selector.has_input());

        theirs.write_all(b"a").unwrap();
        assert!(selector.has_input());
        assert!(!selector.has_input(), "a paused connection must not keep a worker busy");

        theirs.write_all(b"b").unwrap();
        ours.read_exact(&mut [0; 2]).unwrap();
        assert!(!selector.has_input());
    }
}
