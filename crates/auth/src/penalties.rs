//! Slows the guessing of passwords.

use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// Well within the time that a client has to log in.
const MAX_DELAY_OF_NAME: Duration = Duration::from_secs(4);
const MAX_DELAY_OF_ADDRESS: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);
const MAX_RECORDS: usize = 100_000;

/// Recent failures, by address and by name at an address. Nobody elsewhere is slowed, or else a
/// stranger could lock a user out.
#[derive(Default)]
pub(super) struct LoginThrottle {
    records: Mutex<HashMap<Key, Record>>,
    names: std::hash::RandomState,
}

type Key = (IpAddr, Option<u64>);

struct Record {
    failures: u32,
    until: Instant,
}

/// An attempt that counts as a failure unless it is forgiven.
#[must_use]
pub(super) struct Suspect<'a> {
    penalties: &'a LoginThrottle,
    key: Key,
    until: Instant,
}

impl LoginThrottle {
    /// Waits for the turn of this name at this address, and then runs `check`, which must be quick.
    /// A miss is charged at once, so that guessing on many connections, or without waiting for
    /// the answers, is no faster.
    pub(super) async fn attempt<T>(
        &self,
        address: IpAddr,
        name: &str,
        check: impl FnOnce() -> Option<T>,
    ) -> Result<T, Suspect<'_>> {
        let key = (throttle_key(address), Some(self.names.hash_one(name)));
        loop {
            let turn = {
                let (mut records, now) = (self.records.lock(), Instant::now());
                match records.get(&key).filter(|record| record.until > now) {
                    Some(record) => record.until,
                    None => {
                        let passed = check().inspect(|_| _ = records.remove(&key));
                        return passed.ok_or_else(|| {
                            let until = permit(&mut records, key, MAX_DELAY_OF_NAME);
                            Suspect { penalties: self, key, until }
                        });
                    }
                }
            };
            sleep_until(turn).await;
        }
    }
}

impl Suspect<'_> {
    pub(super) fn forgive(self) {
        self.penalties.records.lock().remove(&self.key);
    }

    /// Holds back the answer.
    pub(super) async fn convict(self) {
        let address = (self.key.0, None);
        let until = permit(&mut self.penalties.records.lock(), address, MAX_DELAY_OF_ADDRESS);
        sleep_until(until.max(self.until)).await;
    }
}

fn permit(records: &mut HashMap<Key, Record>, key: Key, most: Duration) -> Instant {
    let now = Instant::now();
    let is_recent = |record: &Record| record.until + FORGET_AFTER > now;
    // A flood of names must not make us forget the one that is being guessed at.
    let mut least = 0;
    while records.len() >= if least == 0 { MAX_RECORDS } else { MAX_RECORDS / 2 } {
        least = 2 * least + 1;
        records.retain(|_, record| is_recent(record) && record.failures > least);
    }
    let earlier = records.get(&key).filter(|it| is_recent(it)).map_or(0, |it| it.failures);
    let until = now + FIRST_DELAY.saturating_mul(2u32.saturating_pow(earlier)).min(most);
    records.insert(key, Record { failures: earlier.saturating_add(1), until });
    until
}

/// Whoever has one IPv6 address has its whole /64.
pub fn throttle_key(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        four => four,
    }
}
