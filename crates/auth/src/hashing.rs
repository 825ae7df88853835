//! Where slow hashes wait their turn.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use tokio::sync::Semaphore;

use super::throttle_key;
use ferrymq_system::tasks;

const LANES: usize = 256;

pub(super) struct Hashing {
    /// One hash at a time, so that a flood of logins leaves the other cores to the messages.
    worker: Semaphore,
    /// Each address queues in one of these first, so that its flood holds up few others.
    lanes: [Semaphore; LANES],
    lane_of: RandomState,
}

impl Hashing {
    pub(super) fn new() -> Self {
        let lanes = std::array::from_fn(|_| Semaphore::new(1));
        Self { worker: Semaphore::new(1), lanes, lane_of: RandomState::new() }
    }

    /// Runs `hash` on a thread that moves no messages.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        address: IpAddr,
        hash: impl FnOnce() -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let _lane = self.lane(address).acquire().await;
        let _turn = self.worker.acquire().await;
        tasks::spawn_blocking(hash).await.ok()?
    }

    fn lane(&self, address: IpAddr) -> &Semaphore {
        &self.lanes[self.lane_of.hash_one(throttle_key(address)) as usize % LANES]
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_flood_from_one_address_is_overtaken() {
        let (hashing, done) = (Hashing::new(), Arc::new(AtomicUsize::new(0)));
        let mut addresses = (1..=255).map(|last| IpAddr::from([192, 0, 2, last]));
        let flood = addresses.next().unwrap();
        let other = addresses.find(|it| !std::ptr::eq(hashing.lane(*it), hashing.lane(flood)));
        let places = join_all([flood; 20].into_iter().chain(other).map(|address| {
            let done = Arc::clone(&done);
            hashing.run(address, move || Some(done.fetch_add(1, Ordering::SeqCst)))
        }));
        assert!(places.await[20].unwrap() < 10);
    }
}
