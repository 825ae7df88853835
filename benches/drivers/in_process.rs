//! A load generator that sends and receives non-persistent messages through an embedded broker,
//! with no socket. It prints a report in the format of `ferrymq perf --json`.

mod tracker;

use std::error::Error;
use std::time::Duration;

use clap::Parser;
use ferrymq::{Broker, Client, Consumer, Message};
use tracker::{Timing, Tracker};

const QUEUE: &str = "/queue/perf";
/// The number of messages sent between two clock readings.
const BATCH: usize = 100;
const PAUSE: Duration = Duration::from_millis(1);

type DriverResult = Result<(), Box<dyn Error>>;

/// The same allocator as the `ferrymq` binary uses.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    timing: Timing,
}

/// Runs the producer and the consumer on one thread, as `ferrymq perf` does.
#[tokio::main(flavor = "current_thread")]
async fn main() -> DriverResult {
    let timing = Options::parse().timing;
    let broker = Broker::in_memory()?;
    let consumer = broker.client().subscribe(QUEUE).await?;
    let tracker = Tracker::new(timing, 1);
    tracker.record_error(tokio::select! {
        outcome = send_all(broker.client(), &tracker) => outcome,
        outcome = receive_all(consumer, &tracker) => outcome,
    });
    tracker.report();
    Ok(broker.stop()?)
}

/// Sends until the time is up, and returns when every message has been received.
async fn send_all(mut client: Client, tracker: &Tracker) -> DriverResult {
    while tracker.is_sending() {
        for body in (0..BATCH).map_while(|_| tracker.next_body(0)) {
            client.feed(QUEUE, &Message::bytes(body.as_bytes()).persistent(false)).await?;
        }
        tokio::task::yield_now().await;
    }
    client.flush().await?;
    tracker.finish_sender();
    while !tracker.is_done() {
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}

async fn receive_all(mut consumer: Consumer, tracker: &Tracker) -> DriverResult {
    loop {
        let delivery = consumer.receive().await?;
        tracker.record_received(&delivery.bytes().unwrap_or_default())?;
        delivery.ack()?;
    }
}
