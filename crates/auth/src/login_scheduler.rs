//! Schedules the slow part of a login, which is a password hash or a request to a directory, so that
//! a flood of logins cannot starve other work.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use ferrymq_system::tasks;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::throttle_key;

const SHARDS: usize = 256;

/// A login waits here inside its connection's task, so the connection limits bound the queue.
pub(super) struct LoginScheduler {
    /// Limits how many logins have their turn at once.
    workers: Arc<Semaphore>,
    /// Each address first queues in one of these shards, so that a flood from one address delays
    /// few other addresses.
    shards: [Semaphore; SHARDS],
    shard_hasher: RandomState,
}

impl LoginScheduler {
    /// Creates a scheduler with this many workers, of which one address can use half.
    pub(super) fn new(workers: usize) -> Self {
        let shards = std::array::from_fn(|_| Semaphore::new(workers.div_ceil(2)));
        Self { workers: Semaphore::new(workers).into(), shards, shard_hasher: RandomState::new() }
    }

    /// Waits for this address's turn, which lasts until the permits are dropped.
    pub(super) async fn turn(
        &self,
        address: IpAddr,
    ) -> (SemaphorePermit<'_>, OwnedSemaphorePermit) {
        const OPEN: &str = "the semaphores are never closed";
        let shard = self.shard(address).acquire().await.expect(OPEN);
        (shard, Arc::clone(&self.workers).acquire_owned().await.expect(OPEN))
    }

    /// Waits for this address's turn, and then runs `hash` on a blocking thread.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        address: IpAddr,
        hash: impl FnOnce() -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let (_shard, turn) = self.turn(address).await;
        // The blocking thread keeps the turn, because it goes on if the client disconnects.
        let hash_in_turn = move || {
            let _turn = turn;
            hash()
        };
        tasks::spawn_blocking(hash_in_turn).await.ok()?
    }

    fn shard(&self, address: IpAddr) -> &Semaphore {
        &self.shards[self.shard_hasher.hash_one(throttle_key(address)) as usize % SHARDS]
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn an_abandoned_hash_keeps_its_turn_until_it_ends() {
        let (scheduler, address) = (LoginScheduler::new(1), IpAddr::from([192, 0, 2, 1]));
        let (finish, finished) = std::sync::mpsc::channel::<()>();
        assert_eq!(scheduler.run(address, move || finished.recv().ok()).now_or_never(), None);
        assert_eq!(scheduler.workers.available_permits(), 0);
        drop(finish);
        assert_eq!(scheduler.run(address, || Some(1)).await, Some(1));
    }

    #[tokio::test]
    async fn a_flood_from_one_address_is_overtaken() {
        let (scheduler, done) = (LoginScheduler::new(1), Arc::new(AtomicUsize::new(0)));
        let mut addresses = (1..=255).map(|last| IpAddr::from([192, 0, 2, last]));
        let flood = addresses.next().unwrap();
        let other = addresses
            .find(|address| !std::ptr::eq(scheduler.shard(*address), scheduler.shard(flood)));
        let places = join_all([flood; 20].into_iter().chain(other).map(|address| {
            let done = Arc::clone(&done);
            scheduler.run(address, move || Some(done.fetch_add(1, Ordering::SeqCst)))
        }));
        assert!(places.await[20].unwrap() < 10);
    }
}
