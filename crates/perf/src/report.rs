//! The figures of a run, as text or JSON.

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
    /// Those of them that came after the warm-up, and that the figures are for.
    measured: u64,
    /// When the `seconds` began, in seconds since 1970.
    started: Option<f64>,
    seconds: f64,
    /// Deliveries a second.
    rate: f64,
    /// Messages a second, until the last was sent and, with `--confirm`, confirmed. It includes
    /// the warm-up.
    send_rate: f64,
    /// Half a run has none.
    latency_micros: Option<Spread>,
    /// From one arrival to the next, which at a prefetch of 1 is a round trip to the broker.
    gap_micros: Spread,
    /// In seconds since 1970, to compare with events outside the run.
    first_arrival: Option<f64>,
    error: Option<String>,
    /// Nothing was wrong but the time limit, so the rate is one that the broker did reach.
    timed_out: bool,
    /// It counted connections, and not messages.
    #[serde(skip)]
    of_visits: bool,
}

#[derive(Serialize)]
struct Spread {
    p50: u64,
    p99: u64,
    p999: u64,
    max: u64,
}

impl Spread {
    fn of(times: &Histogram<u64>) -> Self {
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|rank| times.value_at_quantile(rank));
        Self { p50, p99, p999, max: times.max() }
    }
}

impl Report {
    pub(super) fn new(shared: &Shared, error: Option<&Error>) -> Self {
        let ledger = shared.ledger();
        let half = shared.options.send_only || shared.options.receive_only;
        let all_sent = shared.all_sent.get().copied().unwrap_or_else(Instant::now);
        let ended = match error {
            None if shared.options.send_only => all_sent,
            None => shared.epoch + Duration::from_micros(ledger.last_arrival),
            Some(_) => Instant::now(),
        };
        let first_arrival =
            ledger.first_arrival.map(|micros| shared.epoch + Duration::from_micros(micros));
        // A broker may take connections while it is still recovering the backlog.
        let started =
            if shared.options.receive_only { first_arrival } else { shared.started.get().copied() };
        let until = |end: Instant| started.map_or(Duration::ZERO, |started| end - started);
        let elapsed = until(ended).saturating_sub(shared.delay());
        let (sent, measured) = (shared.counts.sent.get(), ledger.latency.len());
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
            latency_micros: (!half).then(|| Spread::of(&ledger.latency)),
            gap_micros: Spread::of(&ledger.gaps),
            first_arrival: first_arrival.and_then(unix_seconds),
            error: error.map(Error::to_string),
            timed_out: matches!(error, Some(Error::TimeLimit(_))),
            of_visits: shared.options.reconnect,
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
        if self.of_visits {
            writeln!(output, "visits    {received}")?;
        } else {
            writeln!(output, "messages  {sent} sent, {confirmed} confirmed, {received} received")?;
        }
        writeln!(output, "rate      {rate} a second over {:.2} s", self.seconds)?;
        let Some(Spread { p50, p99, p999, max }) = self.latency_micros else { return Ok(()) };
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
