//! Enforces the limits on the number of connections, in total and per address.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_auth as auth;
use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::descriptors::{self, Descriptor};
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};

use crate::config::Limits;

pub(super) struct ConnectionLimiter {
    limits: RwLock<Limits>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    total: Count,
    by_address: HashMap<IpAddr, Count>,
}

#[derive(Clone, Copy, Default)]
struct Count {
    connections: usize,
    before_login: usize,
}

/// One connection's share of the limits, which is released when this is dropped.
pub(super) struct ConnectionPermit {
    limiter: Arc<ConnectionLimiter>,
    address: IpAddr,
    is_before_login: bool,
    _descriptor: Descriptor,
}

impl ConnectionLimiter {
    pub(super) fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self { limits: limits.into(), counts: Mutex::default() })
    }

    /// Replaces the limits. Connections that exceed the new ones stay open.
    pub(super) fn set_limits(&self, limits: Limits) {
        *self.limits.write() = limits;
    }

    pub(super) fn login_time(&self) -> Duration {
        self.limits.read().login_time
    }

    pub(super) fn take(self: &Arc<Self>, peer: IpAddr) -> Result<ConnectionPermit, Refusal> {
        let (address, limits, mut counts) =
            (auth::throttle_key(peer), self.limits.read(), self.counts.lock());
        let (total, of_address) =
            (counts.total, counts.by_address.get(&address).copied().unwrap_or_default());
        for (count, limit, setting) in [
            (total.connections, limits.connections, "connections"),
            (of_address.connections, limits.connections_per_address, "connections_per_address"),
            (total.before_login, limits.connections_before_login, "connections_before_login"),
            (
                of_address.before_login,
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
        counts.update(address, |count| {
            count.connections += 1;
            count.before_login += 1;
        });
        Ok(ConnectionPermit {
            limiter: Arc::clone(self),
            address,
            is_before_login: true,
            _descriptor,
        })
    }
}

impl Counts {
    fn update(&mut self, address: IpAddr, change: impl Fn(&mut Count)) {
        change(&mut self.total);
        let count = self.by_address.entry(address).or_default();
        change(count);
        if count.connections == 0 {
            self.by_address.remove(&address);
        }
    }
}

impl ConnectionPermit {
    /// Stops counting the connection against the limits on connections before login.
    pub(super) fn mark_logged_in(&mut self) {
        if std::mem::take(&mut self.is_before_login) {
            self.limiter.counts.lock().update(self.address, |count| count.before_login -= 1);
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.mark_logged_in();
        self.limiter.counts.lock().update(self.address, |count| count.connections -= 1);
    }
}
