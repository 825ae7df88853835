//! The report of a run, as text or JSON.

use std::io::{self, Write};
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::Histogram;
use indicatif::HumanCount;
use serde::Serialize;

use super::Error;
use super::shared::Shared;

#[derive(Serialize)]
pub(super) struct Report {
    sent: u64,
    confirmed: u64,
    received: u64,
    /// The number of messages received after the warm-up. The rate and latencies cover only these.
    measured: u64,
    /// The start of the measured period, in seconds since 1970.
    started: Option<f64>,
    seconds: f64,
    /// Deliveries per second.
    rate: f64,
    /// Sends per second, up to the last send or, with `--confirm`, the last confirmation. The
    /// warm-up is included.
    send_rate: f64,
    /// The latencies, which `--send-only` and `--receive-only` cannot measure.
    latency_micros: Option<Percentiles>,
    /// The time between consecutive reads of messages. At a prefetch of 1 this is one round trip to
    /// the broker.
    gap_micros: Percentiles,
    /// The time of the first delivery in seconds since 1970, for comparison with events outside the
    /// run.
    first_arrival: Option<f64>,
    error: Option<String>,
    /// Whether the only error was the time limit, in which case the rate is still valid.
    timed_out: bool,
    /// Whether the run counted connections instead of messages (`--reconnect`).
    #[serde(skip)]
    counts_connections: bool,
}

#[derive(Serialize)]
struct Percentiles {
    p50: u64,
    p99: u64,
    p999: u64,
    max: u64,
}

impl Percentiles {
    fn of(times: &Histogram<u64>) -> Self {
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|rank| times.value_at_quantile(rank));
        Self { p50, p99, p999, max: times.max() }
    }
}

impl Report {
    pub(super) fn new(shared: &Shared, error: Option<&Error>) -> Self {
        let verifier = shared.verifier();
        let is_one_sided = shared.options.send_only || shared.options.receive_only;
        let all_sent = shared.all_sent.get().copied().unwrap_or_else(Instant::now);
        let ended = match error {
            None if shared.options.send_only => all_sent,
            None => shared.epoch + Duration::from_micros(verifier.last_arrival),
            Some(_) => Instant::now(),
        };
        let first_arrival =
            verifier.first_arrival.map(|micros| shared.epoch + Duration::from_micros(micros));
        // A broker may accept connections while it is still recovering the backlog, so
        // `--receive-only` starts its clock at the first delivery.
        let started =
            if shared.options.receive_only { first_arrival } else { shared.started.get().copied() };
        let until = |end: Instant| started.map_or(Duration::ZERO, |started| end - started);
        let elapsed = until(ended).saturating_sub(shared.delay());
        let (sent, measured) = (shared.counts.sent.get(), verifier.latency.len());
        let timed_sends = sent.saturating_sub(shared.options.backlog.unwrap_or(0));
        Self {
            sent,
            confirmed: shared.counts.confirmed.get(),
            received: shared.counts.received.get(),
            measured,
            started: started.and_then(unix_seconds),
            seconds: elapsed.as_secs_f64(),
            rate: rate(measured, elapsed),
            send_rate: rate(timed_sends, until(all_sent) + shared.options.warm_up()),
            latency_micros: (!is_one_sided).then(|| Percentiles::of(&verifier.latency)),
            gap_micros: Percentiles::of(&verifier.gaps),
            first_arrival: first_arrival.and_then(unix_seconds),
            error: error.map(Error::to_string),
            timed_out: matches!(error, Some(Error::TimeLimit(_))),
            counts_connections: shared.options.reconnect,
        }
    }

    pub(super) fn write(&self, output: &mut impl Write, json: bool) -> io::Result<()> {
        if json {
            serde_json::to_writer(&mut *output, self)?;
            return writeln!(output);
        }
        if self.sent == 0 && self.received == 0 {
            return Ok(());
        }
        let only_sent = self.latency_micros.is_none() && self.sent > 0;
        let rate = if only_sent { self.send_rate } else { self.rate };
        let [sent, confirmed, received, rate] =
            [self.sent, self.confirmed, self.received, rate.round() as u64].map(HumanCount);
        if self.counts_connections {
            writeln!(output, "visits    {received}")?;
        } else {
            writeln!(output, "messages  {sent} sent, {confirmed} confirmed, {received} received")?;
        }
        writeln!(output, "rate      {rate} a second over {:.2} s", self.seconds)?;
        let Some(Percentiles { p50, p99, p999, max }) = self.latency_micros else { return Ok(()) };
        let [p50, p99, p999, max] = [p50, p99, p999, max].map(Duration::from_micros);
        writeln!(output, "latency   p50 {p50:?}, p99 {p99:?}, p99.9 {p999:?}, max {max:?}")
    }
}

fn rate(messages: u64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { messages as f64 / time.as_secs_f64() }
}

fn unix_seconds(instant: Instant) -> Option<f64> {
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?;
    Some(now.checked_sub(instant.elapsed())?.as_secs_f64())
}
