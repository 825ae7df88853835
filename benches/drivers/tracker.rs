//! The code that the load drivers share. It builds numbered bodies of 1 KiB, checks them on receipt
//! and prints the report.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;

const SIZE: usize = 1024;
/// The size of a body's stamp, which is the sender's digit followed by the message's number.
const STAMP: usize = 16;
/// Sending pauses while this many messages have been sent and not yet received.
const WINDOW: u64 = 10_000;
static FILLER: [u8; SIZE - STAMP] = [b'x'; SIZE - STAMP];

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Timing {
    /// Seconds to send before the measured part.
    warm_up: f64,
    /// Seconds to measure.
    seconds: f64,
}

pub(crate) struct Tracker {
    started: Instant,
    ends: Instant,
    /// The number of messages sent, indexed by sender.
    sent: Vec<AtomicU64>,
    received: Vec<AtomicU64>,
    /// The number of messages received during the warm-up, and the time at which it ended.
    warm_up_end: OnceLock<(u64, Instant)>,
    unfinished: AtomicUsize,
    error: OnceLock<String>,
}

impl Tracker {
    /// Creates a tracker for up to ten senders and one receiver.
    pub(crate) fn new(timing: Timing, senders: usize) -> Self {
        let started = Instant::now() + Duration::from_secs_f64(timing.warm_up);
        let counters = || (0..senders).map(|_| AtomicU64::new(0)).collect();
        Self {
            started,
            ends: started + Duration::from_secs_f64(timing.seconds),
            sent: counters(),
            received: counters(),
            warm_up_end: OnceLock::new(),
            unfinished: senders.into(),
            error: OnceLock::new(),
        }
    }

    /// Returns whether senders should continue. It reads the clock, so call it once per batch.
    pub(crate) fn is_sending(&self) -> bool {
        let now = Instant::now();
        if now >= self.started {
            self.warm_up_end.get_or_init(|| (total(&self.received), now));
        }
        now < self.ends && self.error.get().is_none()
    }

    /// Returns the sender's next body, or `None` while its share of the send window is full.
    pub(crate) fn next_body(&self, sender: usize) -> Option<String> {
        let (received, sent) = (self.received[sender].load(SeqCst), self.sent[sender].load(SeqCst));
        (sent - received < WINDOW / self.sent.len() as u64).then(|| {
            self.sent[sender].store(sent + 1, SeqCst);
            let body = [&stamp(sender, sent + 1)[..], &FILLER].concat();
            String::from_utf8(body).expect("the stamp and the filler are ASCII")
        })
    }

    pub(crate) fn finish_sender(&self) {
        self.unfinished.fetch_sub(1, SeqCst);
    }

    pub(crate) fn record_received(&self, body: &[u8]) -> Result<(), &'static str> {
        const FAULT: &str = "a message was lost, repeated, reordered or altered";
        let sender = usize::from(body.first().ok_or(FAULT)?.wrapping_sub(b'0'));
        let number = self.received.get(sender).ok_or(FAULT)?.fetch_add(1, SeqCst) + 1;
        let filler = body.strip_prefix(&stamp(sender, number));
        filler.filter(|filler| **filler == FILLER).map(drop).ok_or(FAULT)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.error.get().is_some()
            || self.unfinished.load(SeqCst) == 0 && total(&self.received) == total(&self.sent)
    }

    /// Records the first error, which ends the run.
    pub(crate) fn record_error(&self, outcome: Result<(), impl Display>) {
        if let Err(error) = outcome {
            self.error.get_or_init(|| error.to_string());
        }
    }

    pub(crate) fn report(&self) {
        let (unmeasured, since) = *self.warm_up_end.get().unwrap_or(&(0, self.started));
        let seconds = since.elapsed().as_secs_f64();
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() - seconds;
        let (rate, error) =
            ((total(&self.received) - unmeasured) as f64 / seconds, self.error.get());
        println!(
            "{}",
            json!({"rate": rate, "started": started, "seconds": seconds, "error": error})
        );
    }
}

fn stamp(sender: usize, mut number: u64) -> [u8; STAMP] {
    let mut digits = [b'0' + sender as u8; STAMP];
    for digit in digits[1..].iter_mut().rev() {
        (*digit, number) = (b'0' + (number % 8) as u8, number / 8);
    }
    digits
}

fn total(counters: &[AtomicU64]) -> u64 {
    counters.iter().map(|counter| counter.load(SeqCst)).sum()
}
