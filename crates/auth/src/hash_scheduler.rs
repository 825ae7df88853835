//! Schedules the slow password hashes, so that a flood of logins cannot starve other work.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use ferrymq_system::tasks;
use tokio::sync::Semaphore;

use super::throttle_key;

const SHARDS: usize = 256;

/// A login waits here inside its connection's task, so the connection limits bound the queue.
pub(super) struct HashScheduler {
    /// Allows one hash at a time, which leaves the other cores free for messages.
    worker: Arc<Semaphore>,
    /// Each address first queues in one of these shards, so that a flood from one address delays
    /// few other addresses.
    shards: [Semaphore; SHARDS],
    shard_hasher: RandomState,
}

impl HashScheduler {
    pub(super) fn new() -> Self {
        let shards = std::array::from_fn(|_| Semaphore::new(1));
        Self { worker: Semaphore::new(1).into(), shards, shard_hasher: RandomState::new() }
    }

    /// Waits for this address's turn, and then runs `hash` on a blocking thread.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        address: IpAddr,
        hash: impl FnOnce() -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let _shard = self.shard(address).acquire().await;
        let turn = Arc::clone(&self.worker).acquire_owned().await;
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
        let (hash_scheduler, address) = (HashScheduler::new(), IpAddr::from([192, 0, 2, 1]));
        let (finish, finished) = std::sync::mpsc::channel::<()>();
        assert_eq!(hash_scheduler.run(address, move || finished.recv().ok()).now_or_never(), None);
        assert_eq!(hash_scheduler.worker.available_permits(), 0);
        drop(finish);
        assert_eq!(hash_scheduler.run(address, || Some(1)).await, Some(1));
    }

    #[tokio::test]
    async fn a_flood_from_one_address_is_overtaken() {
        let (hash_scheduler, done) = (HashScheduler::new(), Arc::new(AtomicUsize::new(0)));
        let mut addresses = (1..=255).map(|last| IpAddr::from([192, 0, 2, last]));
        let flood = addresses.next().unwrap();
        let other = addresses.find(|address| {
            !std::ptr::eq(hash_scheduler.shard(*address), hash_scheduler.shard(flood))
        });
        let places = join_all([flood; 20].into_iter().chain(other).map(|address| {
            let done = Arc::clone(&done);
            hash_scheduler.run(address, move || Some(done.fetch_add(1, Ordering::SeqCst)))
        }));
        assert!(places.await[20].unwrap() < 10);
    }
}
