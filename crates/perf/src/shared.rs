//! The state that all connections of a run share.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ferrymq_net::Dialer;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::payload::Payload;
use super::routing::Routing;
use super::template::Template;
use super::verifier::{ReceivedMessage, Verifier};
use super::{Error, Options};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    /// Producers are sending the initial backlog (`--backlog`).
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
    /// The number of reads on connections that were still logging in or subscribing. It shows that
    /// the setup is making progress.
    pub(super) setup_reads: Counter,
    pub(super) ready_connections: Counter,
    pub(super) sent: Counter,
    pub(super) confirmed: Counter,
    /// The number of deliveries that the messages sent so far should cause.
    pub(super) due: Counter,
    pub(super) received: Counter,
    /// The number of producers that have sent everything and have no confirmation outstanding.
    pub(super) finished_producers: Counter,
}

pub(super) struct Shared {
    pub(super) options: Options,
    pub(super) dialer: Dialer,
    pub(super) routing: Routing,
    pub(super) payload: Payload,
    pub(super) producers_template: OnceLock<Template>,
    pub(super) counts: Counts,
    /// The instant from which the times in stamps are counted.
    pub(super) epoch: Instant,
    /// The start of the measured period, which is in the future during the warm-up.
    pub(super) started: OnceLock<Instant>,
    /// The time at which the last producer finished.
    pub(super) all_sent: OnceLock<Instant>,
    /// Whether standard input has ended, which stops the producers (`--until-eof`).
    pub(super) input_ended: AtomicBool,
    /// Wakes producers that are waiting for room in the send window.
    pub(super) arrived: Notify,
    verifier: Mutex<Verifier>,
}

impl Shared {
    pub(super) fn new(options: Options, dialer: Dialer) -> Self {
        let (routing, counts) = (Routing::new(&options), Counts::default());
        for producer in 0..options.producers {
            let sent = routing.deliveries(options.share(options.sent_earlier(), producer));
            counts.due.add(sent - routing.deliveries(options.dropped.unwrap_or(0)));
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
            verifier: Mutex::new(Verifier::new(&options)),
            options,
        }
    }

    /// Returns `instant` in microseconds since the run's epoch.
    pub(super) fn micros(&self, instant: Instant) -> u64 {
        (instant - self.epoch).as_micros() as u64
    }

    pub(super) fn delay(&self) -> Duration {
        self.options.delay.unwrap_or_default()
    }

    pub(super) fn verifier(&self) -> MutexGuard<'_, Verifier> {
        self.verifier.lock()
    }

    /// Returns the number of expected deliveries that have not arrived yet.
    pub(super) fn outstanding(&self) -> u64 {
        self.counts.due.get().saturating_sub(self.counts.received.get())
    }

    pub(super) fn finish_producer(&self, now: Instant) {
        self.counts.finished_producers.add(1);
        if self.counts.finished_producers.get() == u64::from(self.options.producers) {
            self.all_sent.get_or_init(|| now);
        }
    }

    /// Verifies and counts the messages that one read returned.
    pub(super) fn record(&self, messages: &[ReceivedMessage], now: Instant) -> Result<(), Error> {
        let measured = self.started.get().is_none_or(|started| now >= *started);
        let (now, sent) = (self.micros(now), self.counts.sent.get() + self.options.sent_earlier());
        let mut verifier = self.verifier();
        messages.iter().try_for_each(|&message| verifier.check(message, now, sent))?;
        if measured {
            verifier.time(messages, now);
        }
        drop(verifier);
        self.counts.received.add(messages.len() as u64);
        self.arrived.notify_waiters();
        Ok(())
    }
}
