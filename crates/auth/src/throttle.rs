//! Slows down password guessing by delaying logins after a failure.

use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// The longest delay for one name, which is well within the time that a client has to log in.
const MAX_DELAY_PER_NAME: Duration = Duration::from_secs(4);
const MAX_DELAY_PER_ADDRESS: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);
/// With this many records, the table takes at most about 8 MiB.
const MAX_RECORDS: usize = 50_000;

/// Counts recent failed logins, per address and per user name at an address. Other addresses are
/// not delayed, because an attacker could otherwise lock a user out.
#[derive(Default)]
pub(super) struct LoginThrottle {
    records: Mutex<HashMap<Key, Record>>,
    names: std::hash::RandomState,
}

/// An address, and the hash of a user name if the record is for one name.
type Key = (IpAddr, Option<u64>);

struct Record {
    failures: u32,
    until: Instant,
}

/// A login attempt that has been counted as a failure, until it is marked as a success.
#[must_use]
pub(super) struct PendingFailure<'a> {
    throttle: &'a LoginThrottle,
    key: Key,
    until: Instant,
}

impl LoginThrottle {
    /// Waits until this name may be tried again from this address, and then runs `check`, which
    /// must be fast. If `check` returns `None`, the failure is counted at once. Guessing on many
    /// connections, or without waiting for the answers, is therefore no faster.
    pub(super) async fn attempt<T>(
        &self,
        address: IpAddr,
        name: &str,
        check: impl FnOnce() -> Option<T>,
    ) -> Result<T, PendingFailure<'_>> {
        let key = (throttle_key(address), Some(self.names.hash_one(name)));
        loop {
            let turn = {
                let (mut records, now) = (self.records.lock(), Instant::now());
                match records.get(&key).filter(|record| record.until > now) {
                    Some(record) => record.until,
                    None => {
                        let passed = check().inspect(|_| _ = records.remove(&key));
                        return passed.ok_or_else(|| {
                            let until = record_failure(&mut records, key, MAX_DELAY_PER_NAME);
                            PendingFailure { throttle: self, key, until }
                        });
                    }
                }
            };
            sleep_until(turn).await;
        }
    }

    /// Counts a failure against the address, and waits until the client may be answered.
    pub(super) async fn delay_address(&self, address: IpAddr) {
        let key = (throttle_key(address), None);
        let until = record_failure(&mut self.records.lock(), key, MAX_DELAY_PER_ADDRESS);
        sleep_until(until).await;
    }
}

impl PendingFailure<'_> {
    /// Clears the failures of this name at this address, because the login succeeded.
    pub(super) fn mark_succeeded(self) {
        self.throttle.records.lock().remove(&self.key);
    }

    /// Counts the failure against the address too, and waits until the client may be answered.
    pub(super) async fn mark_failed(self) {
        self.throttle.delay_address(self.key.0).await;
        sleep_until(self.until).await;
    }
}

/// Counts one failure for `key`, and returns when the next attempt is allowed.
fn record_failure(records: &mut HashMap<Key, Record>, key: Key, max_delay: Duration) -> Instant {
    let now = Instant::now();
    let is_recent = |record: &Record| record.until + FORGET_AFTER > now;
    // The records with the fewest failures are evicted first, so that a flood of other names cannot
    // evict the name that is under attack.
    let mut min_failures = 0;
    while records.len() >= if min_failures == 0 { MAX_RECORDS } else { MAX_RECORDS / 2 } {
        min_failures = 2 * min_failures + 1;
        records.retain(|_, record| is_recent(record) && record.failures > min_failures);
    }
    let earlier =
        records.get(&key).filter(|record| is_recent(record)).map_or(0, |record| record.failures);
    let until = now + FIRST_DELAY.saturating_mul(2u32.saturating_pow(earlier)).min(max_delay);
    records.insert(key, Record { failures: earlier.saturating_add(1), until });
    until
}

/// Returns the address by which a client is counted. For IPv6 that is the /64 prefix, since one
/// host usually controls all of it.
pub fn throttle_key(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        ipv4 => ipv4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_neither_grows_the_table_nor_evicts_the_name_under_attack() {
        let (mut records, address) = (HashMap::default(), IpAddr::from([192, 0, 2, 1]));
        for name in [0, 0, 0].into_iter().chain(1..5 * MAX_RECORDS as u64) {
            record_failure(&mut records, (address, Some(name)), MAX_DELAY_PER_NAME);
            assert!(records.capacity() * size_of::<(Key, Record)>() <= 8 << 20);
        }
        assert_eq!(records[&(address, Some(0))].failures, 3);
    }
}
