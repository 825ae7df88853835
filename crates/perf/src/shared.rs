//! What all the connections of a run share.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::ledger::{Arrival, Ledger};
use super::payload::Payload;
use super::routing::Routing;
use super::template::Template;
use super::{Error, Options};
use ferrymq_net::Dialer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    /// Producers send the backlog.
    Filling,
    Sending {
        since: Instant,
    },
    Closing,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::SeqCst);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }
}

#[derive(Default)]
pub(super) struct Counts {
    /// Logins and subscriptions that the broker has answered.
    pub(super) answers: Counter,
    pub(super) ready_connections: Counter,
    pub(super) sent: Counter,
    pub(super) confirmed: Counter,
    /// Deliveries that the messages sent call for.
    pub(super) due: Counter,
    pub(super) received: Counter,
    /// Producers that have nothing more to send or to have confirmed.
    pub(super) finished_producers: Counter,
}

pub(super) struct Shared {
    pub(super) options: Options,
    pub(super) dialer: Dialer,
    pub(super) routing: Routing,
    pub(super) payload: Payload,
    pub(super) producers_template: OnceLock<Template>,
    pub(super) counts: Counts,
    /// The zero of the run's clock.
    pub(super) epoch: Instant,
    /// When the measured part began, or will begin after the warm-up.
    pub(super) started: OnceLock<Instant>,
    /// When the last producer finished.
    pub(super) all_sent: OnceLock<Instant>,
    /// Standard input has ended, and with it the sending.
    pub(super) input_ended: AtomicBool,
    /// Wakes producers that wait for room in the window.
    pub(super) arrived: Notify,
    ledger: Mutex<Ledger>,
}

impl Shared {
    pub(super) fn new(options: Options, dialer: Dialer) -> Self {
        let (routing, counts) = (Routing::new(&options), Counts::default());
        for producer in 0..options.producers {
            counts.due.add(routing.deliveries(options.share(options.inherited(), producer)));
        }
        Self {
            dialer,
            routing,
            payload: Payload::new(options.body, options.size as usize, options.seed),
            producers_template: OnceLock::new(),
            counts,
            epoch: Instant::now(),
            started: OnceLock::new(),
            all_sent: OnceLock::new(),
            input_ended: AtomicBool::new(false),
            arrived: Notify::new(),
            ledger: Mutex::new(Ledger::new(&options)),
            options,
        }
    }

    /// `instant` on the run's clock.
    pub(super) fn micros(&self, instant: Instant) -> u64 {
        (instant - self.epoch).as_micros() as u64
    }

    pub(super) fn delay(&self) -> Duration {
        self.options.delay.unwrap_or_default()
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    /// Deliveries that are still to arrive.
    pub(super) fn outstanding(&self) -> u64 {
        self.counts.due.get().saturating_sub(self.counts.received.get())
    }

    pub(super) fn finish_producer(&self, now: Instant) {
        self.counts.finished_producers.add(1);
        if self.counts.finished_producers.get() == u64::from(self.options.producers) {
            self.all_sent.get_or_init(|| now);
        }
    }

    /// Enters all that one read brought.
    pub(super) fn record(&self, arrivals: &[Arrival], now: Instant) -> Result<(), Error> {
        let measured = self.started.get().is_none_or(|started| now >= *started);
        let (now, sent) = (self.micros(now), self.counts.sent.get() + self.options.inherited());
        let mut ledger = self.ledger();
        arrivals.iter().try_for_each(|&arrival| ledger.check(arrival, now, sent))?;
        if measured {
            ledger.time(arrivals, now);
        }
        drop(ledger);
        self.counts.received.add(arrivals.len() as u64);
        self.arrived.notify_waiters();
        Ok(())
    }
}
