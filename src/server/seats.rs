//! The limits on connections.

use std::net::IpAddr;
use std::sync::Arc;

use ferrymq_jms::{Condition, Refusal};
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::config::Limits;
use ferrymq_auth as auth;
use ferrymq_system::descriptors::{self, Descriptor};

pub(super) struct ConnectionLimiter {
    limits: Limits,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    in_all: Tally,
    by_address: HashMap<IpAddr, Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    connections: usize,
    before_login: usize,
}

/// One connection's place, which is free again once this is dropped.
pub(super) struct Seat {
    seats: Arc<ConnectionLimiter>,
    address: IpAddr,
    is_before_login: bool,
    _descriptor: Descriptor,
}

impl ConnectionLimiter {
    pub(super) fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self { limits, taken: Mutex::default() })
    }

    pub(super) fn take(self: &Arc<Self>, peer: IpAddr) -> Result<Seat, Refusal> {
        let (address, limits, mut taken) =
            (auth::throttle_key(peer), &self.limits, self.taken.lock());
        let (all, ours) =
            (taken.in_all, taken.by_address.get(&address).copied().unwrap_or_default());
        for (count, limit, setting) in [
            (all.connections, limits.connections, "connections"),
            (ours.connections, limits.connections_per_address, "connections_per_address"),
            (all.before_login, limits.connections_before_login, "connections_before_login"),
            (
                ours.before_login,
                limits.connections_before_login_per_address,
                "connections_before_login_per_address",
            ),
        ] {
            if count >= limit.get() {
                let reason = format!("the limit of {limit} connections is reached ({setting})");
                return Err(Condition::LimitExceeded.because(reason));
            }
        }
        let _descriptor =
            descriptors::for_connection().map_err(|why| Condition::LimitExceeded.because(why))?;
        taken.update(address, |tally| {
            tally.connections += 1;
            tally.before_login += 1;
        });
        Ok(Seat { seats: Arc::clone(self), address, is_before_login: true, _descriptor })
    }
}

impl Taken {
    fn update(&mut self, address: IpAddr, change: impl Fn(&mut Tally)) {
        change(&mut self.in_all);
        let tally = self.by_address.entry(address).or_default();
        change(tally);
        if tally.connections == 0 {
            self.by_address.remove(&address);
        }
    }
}

impl Seat {
    pub(super) fn note_login(&mut self) {
        if std::mem::take(&mut self.is_before_login) {
            self.seats.taken.lock().update(self.address, |tally| tally.before_login -= 1);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.note_login();
        self.seats.taken.lock().update(self.address, |tally| tally.connections -= 1);
    }
}
