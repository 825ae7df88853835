//! What the drivers share: numbered bodies of 1 KiB, their check, and the report.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;

const SIZE: usize = 1024;
/// A sender's digit, and then the message's number.
const STAMP: usize = 16;
/// Sending pauses while this many messages are on their way.
const WINDOW: u64 = 10_000;
static FILLER: [u8; SIZE - STAMP] = [b'x'; SIZE - STAMP];

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Pace {
    /// Seconds to send before the measured part.
    warm_up: f64,
    /// Seconds to measure.
    seconds: f64,
}

pub(crate) struct Tally {
    started: Instant,
    ends: Instant,
    /// By sender.
    sent: Vec<AtomicU64>,
    received: Vec<AtomicU64>,
    /// How many had arrived when the warm-up ended.
    unmeasured: OnceLock<(u64, Instant)>,
    unfinished: AtomicUsize,
    error: OnceLock<String>,
}

impl Tally {
    /// For up to ten senders, and one receiver.
    pub(crate) fn new(pace: Pace, senders: usize) -> Self {
        let started = Instant::now() + Duration::from_secs_f64(pace.warm_up);
        let counters = || (0..senders).map(|_| AtomicU64::new(0)).collect();
        Self {
            started,
            ends: started + Duration::from_secs_f64(pace.seconds),
            sent: counters(),
            received: counters(),
            unmeasured: OnceLock::new(),
            unfinished: senders.into(),
            error: OnceLock::new(),
        }
    }

    /// Reads the clock, so ask once for a batch.
    pub(crate) fn is_sending(&self) -> bool {
        let now = Instant::now();
        if now >= self.started {
            self.unmeasured.get_or_init(|| (total(&self.received), now));
        }
        now < self.ends && self.error.get().is_none()
    }

    /// `None` while the window is full.
    pub(crate) fn next_body(&self, sender: usize) -> Option<String> {
        let (received, sent) = (self.received[sender].load(SeqCst), self.sent[sender].load(SeqCst));
        (sent - received < WINDOW / self.sent.len() as u64).then(|| {
            self.sent[sender].store(sent + 1, SeqCst);
            let body = [&metadata(sender, sent + 1)[..], &FILLER].concat();
            String::from_utf8(body).expect("it is ASCII")
        })
    }

    pub(crate) fn finish_sender(&self) {
        self.unfinished.fetch_sub(1, SeqCst);
    }

    pub(crate) fn arrive(&self, body: &[u8]) -> Result<(), &'static str> {
        const FAULT: &str = "a message was lost, repeated, reordered or altered";
        let sender = usize::from(body.first().ok_or(FAULT)?.wrapping_sub(b'0'));
        let number = self.received.get(sender).ok_or(FAULT)?.fetch_add(1, SeqCst) + 1;
        let filler = body.strip_prefix(&metadata(sender, number));
        filler.filter(|filler| **filler == FILLER).map(drop).ok_or(FAULT)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.error.get().is_some()
            || self.unfinished.load(SeqCst) == 0 && total(&self.received) == total(&self.sent)
    }

    /// An error ends the run.
    pub(crate) fn unless_failed(&self, outcome: Result<(), impl Display>) {
        if let Err(error) = outcome {
            self.error.get_or_init(|| error.to_string());
        }
    }

    pub(crate) fn report(&self) {
        let (unmeasured, since) = *self.unmeasured.get().unwrap_or(&(0, self.started));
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

fn metadata(sender: usize, mut number: u64) -> [u8; STAMP] {
    let mut digits = [b'0' + sender as u8; STAMP];
    for digit in digits[1..].iter_mut().rev() {
        (*digit, number) = (b'0' + (number % 8) as u8, number / 8);
    }
    digits
}

fn total(counters: &[AtomicU64]) -> u64 {
    counters.iter().map(|counter| counter.load(SeqCst)).sum()
}
