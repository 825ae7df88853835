//! The network baseline: the throughput and latency of a loopback relay that only copies bytes.
//!
//! Every thread moves whole buffers with plain blocking `read` and `write`. Nothing is framed,
//! parsed or checked, so no broker can do less work. The report has the format of `ferrymq perf
//! --json`.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroUsize;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use hdrhistogram::Histogram;
use serde_json::json;

/// At a fixed rate, one batch is sent per tick, as `ferrymq perf` does.
const TICK: Duration = Duration::from_millis(1);

/// Measures a plain TCP relay.
#[derive(Parser)]
struct Options {
    /// Bytes that count as one message.
    #[arg(long, default_value = "1024")]
    size: NonZeroUsize,
    /// Bytes in each read and write.
    #[arg(long, default_value = "262144")]
    buffer: NonZeroUsize,
    /// How long to send, in milliseconds.
    #[arg(long, default_value_t = 2000)]
    millis: u64,
    /// Measure the latency of one message at a time, which crosses the relay this many times. Use 2
    /// for a request and its reply.
    #[arg(long, value_name = "N")]
    crossings: Option<NonZeroUsize>,
    /// Measure the latency at this many thousand messages a second.
    #[arg(long, value_name = "N", conflicts_with = "crossings")]
    thousands: Option<NonZeroUsize>,
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    let (producer, relay_in) = connected_pair()?;
    let (relay_out, consumer) = connected_pair()?;
    let (size, buffer) = (options.size.get(), options.buffer.get());
    thread::spawn(move || copy(relay_in, relay_out, buffer));

    let start = Instant::now();
    let deadline = start + Duration::from_millis(options.millis);
    let mut endpoints = Endpoints {
        producer,
        consumer,
        size,
        latency: Histogram::new(3).expect("a histogram supports three significant digits"),
    };
    let messages = match (options.crossings, options.thousands) {
        (Some(crossings), _) => endpoints.ping_pong(crossings.get(), deadline)?,
        (_, Some(each_tick)) => endpoints.fixed_rate(each_tick.get(), deadline)?,
        _ => endpoints.saturate(buffer, deadline)?,
    };
    let rate = messages as f64 / start.elapsed().as_secs_f64();
    let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|rank| endpoints.latency.value_at_quantile(rank));
    println!("{}", json!({"rate": rate, "latency_micros": {"p50": p50, "p99": p99, "p999": p999}}));
    Ok(())
}

/// The producer's and the consumer's sockets. Each load method returns the number of messages that
/// it transferred.
struct Endpoints {
    producer: TcpStream,
    consumer: TcpStream,
    size: usize,
    latency: Histogram<u64>,
}

impl Endpoints {
    fn saturate(&mut self, buffer: usize, deadline: Instant) -> io::Result<u64> {
        let (mut producer, batch) = (&self.producer, vec![b'x'; buffer]);
        thread::scope(|scope| {
            let consuming = scope.spawn(|| copy(&self.consumer, io::sink(), buffer));
            while Instant::now() < deadline {
                producer.write_all(&batch)?;
            }
            producer.shutdown(std::net::Shutdown::Write)?;
            Ok((consuming.join().expect("the consumer does not panic")? / self.size) as u64)
        })
    }

    /// Sends one message at a time. One thread is both producer and consumer, as in `ferrymq perf`.
    fn ping_pong(&mut self, crossings: usize, deadline: Instant) -> io::Result<u64> {
        let mut message = vec![b'x'; self.size];
        while let sent = Instant::now()
            && sent < deadline
        {
            (0..crossings).try_for_each(|_| self.cross(&mut message))?;
            self.record(sent, 1);
        }
        Ok(self.latency.len())
    }

    /// Sends one batch per tick. The latency of a batch that is more than a tick late is counted
    /// from its scheduled time.
    fn fixed_rate(&mut self, each_tick: usize, deadline: Instant) -> io::Result<u64> {
        let (mut batch, mut due) = (vec![b'x'; self.size * each_tick], Instant::now());
        while due < deadline {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let sent = if due.elapsed() > TICK { due } else { Instant::now() };
            self.cross(&mut batch)?;
            self.record(sent, each_tick);
            due += TICK;
        }
        Ok(self.latency.len())
    }

    /// Sends `bytes` through the relay and reads them back. They must fit in the socket buffers.
    fn cross(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.producer.write_all(bytes)?;
        self.consumer.read_exact(bytes)
    }

    fn record(&mut self, sent: Instant, messages: usize) {
        let micros = sent.elapsed().as_micros() as u64;
        self.latency
            .record_n(micros, messages as u64)
            .expect("an auto-resizing histogram accepts any value");
    }
}

fn connected_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let writer = TcpStream::connect(listener.local_addr()?)?;
    writer.set_nodelay(true)?;
    Ok((writer, listener.accept()?.0))
}

/// Copies a stream. Unlike `io::copy`, which may splice, it reads every byte into memory as a
/// broker must.
fn copy(mut from: impl Read, mut to: impl Write, buffer: usize) -> io::Result<usize> {
    let (mut buffer, mut total) = (vec![0; buffer], 0);
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(total);
        }
        to.write_all(&buffer[..length])?;
        total += length;
    }
}
