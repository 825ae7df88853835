//! `ferrymq receive`, which consumes messages and writes them to standard output.

use std::io;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use fe2o3_amqp::Receiver;
use fe2o3_amqp::link::CreditMode;
use fe2o3_amqp::link::delivery::DeliveryInfo;
use fe2o3_amqp::types::messaging::{Outcome, Released, Source};
use fe2o3_amqp::types::primitives::Value;
use ferrymq_amqp::codec::descriptor::SELECTOR_FILTER;
use futures_util::FutureExt;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::amqp::{self, AddressOptions};
use crate::connection::HANDSHAKE_TIMEOUT;
use crate::failure::{Failure, FailureKind};
use crate::printer::Printer;

const EXAMPLES: &str = "Examples:
  ferrymq receive orders
  ferrymq receive scans > scan.pdf
  ferrymq receive orders --count 10 --timeout 5s --selector \"colour = 'red'\"
  ferrymq receive DLQ.orders --all --json > dead.jsonl
  ferrymq receive '/topic/prices.>' --follow

A message is acknowledged once it is written, and what a pipe has taken counts as written. So use
--count, and not `| head`.";

/// How long `--all` waits for another message.
const IDLE_WAIT: Duration = Duration::from_secs(1);

/// How long a write may still block after a signal to stop.
const LAST_WRITE_WAIT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    destination: AddressOptions,
    /// How many messages to take [default: 1]
    #[arg(long, short = 'n', group = "amount", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Takes messages until none has come for a second, or for --timeout
    #[arg(long, group = "amount")]
    all: bool,
    /// Takes messages until it is stopped
    #[arg(long, short, group = "amount", conflicts_with = "timeout")]
    follow: bool,
    /// Gives up when no message has come for this long, such as 5s [default: never]
    #[arg(long, short, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Takes only the messages that match a JMS selector
    #[arg(long, short, value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// How many messages to ask for at a time
    #[arg(long, value_name = "COUNT", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    prefetch: u32,
    /// Writes each message as a line of JSON, with its headers and properties
    #[arg(long)]
    json: bool,
    /// Writes no line end after a body
    #[arg(long, conflicts_with = "json")]
    raw: bool,
    #[command(flatten)]
    broker: amqp::BrokerOptions,
}

/// How many messages to receive, how long to wait for each, and how much credit to give.
struct ReceiveLimits {
    count: Option<u64>,
    wait: Duration,
    prefetch: u32,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let Options { destination, count, all, follow, selector, prefetch, json, raw, broker, .. } =
        options;
    let count = (!all && !follow).then(|| count.unwrap_or(1));
    let wait = options.timeout.unwrap_or(if all { IDLE_WAIT } else { Duration::MAX });
    let mut printer =
        Printer::new(json, raw, count == Some(1)).map_err(Failure::from_write_error)?;
    let source = source(&destination, selector)?;
    let mut client = broker.open().await?;
    let receiver = Receiver::builder().name("ferrymq-receive").source(source);
    let receiver = receiver.credit_mode(CreditMode::Manual).auto_accept(false);
    let mut receiver = receiver.attach(&mut client.session).await?;

    let stopping = on_signal().map_err(Failure::other)?;
    let received = receive_messages(
        &mut receiver,
        &ReceiveLimits { count, wait, prefetch },
        &mut printer,
        &stopping,
    )
    .await;
    // The broker's answer to the close shows that it has received the acknowledgements.
    let closed = timeout(HANDSHAKE_TIMEOUT, receiver.close()).await;
    client.close().await;
    let received = received?;
    let silent = |_| FailureKind::Unavailable.because("the broker does not answer");
    let closed = closed.map_err(silent).and_then(|closed| Ok(closed?));
    closed.map_err(|failure| failure.and("the last messages may be delivered again"))?;
    match count {
        _ if stopping.is_cancelled() && !follow => {
            Err(FailureKind::Interrupted.because("interrupted"))
        }
        Some(count) if received < count => Err(FailureKind::TimedOut.because(format!(
            "no message came for {}, after {received} of {count}",
            humantime::format_duration(wait)
        ))),
        _ => Ok(()),
    }
}

fn source(destination: &AddressOptions, selector: Option<String>) -> Result<Source, Failure> {
    let source = Source::builder().address(&destination.address);
    let mut source = source.default_outcome(Outcome::Released(Released {}));
    if let Some(text) = selector {
        let filter =
            Described { descriptor: Descriptor::Code(SELECTOR_FILTER), value: Value::String(text) };
        source = source.add_to_filter("jms-selector", filter);
    }
    Ok(Source { capabilities: destination.capabilities()?, ..source.build() })
}

/// Receives, writes and acknowledges messages in batches, and returns how many.
async fn receive_messages(
    receiver: &mut Receiver,
    limits: &ReceiveLimits,
    printer: &mut Printer,
    stopping: &CancellationToken,
) -> Result<u64, Failure> {
    let (mut received, mut credit) = (0, 0);
    while limits.count.is_none_or(|count| received < count) {
        if credit == 0 {
            credit =
                limits.count.map_or(u64::MAX, |all| all - received).min(limits.prefetch.into());
            receiver.set_credit(credit as u32).await?;
        }
        let first = stopping.run_until_cancelled(timeout(limits.wait, receiver.recv())).await;
        let Some(Ok(first)) = first else { break };
        let (mut written, mut next, mut result) = (Vec::new(), Some(first), Ok(()));
        while let Some(delivery) = next.take() {
            result = delivery.map_err(Failure::from).and_then(|delivery| {
                let info = DeliveryInfo::from(&delivery);
                printer.write(delivery.into_message()).map(|()| written.push(info))
            });
            if result.is_ok() && (written.len() as u64) < credit && !stopping.is_cancelled() {
                next = receiver.recv().now_or_never();
            }
        }
        (received, credit) = (received + written.len() as u64, credit - written.len() as u64);
        printer.sync()?;
        let accepted = receiver.accept_all(written).await;
        result?;
        accepted?;
    }
    Ok(received)
}

/// Returns a token that Ctrl-C or SIGTERM cancels. Stopping this way lets the messages that were
/// written be acknowledged.
pub(crate) fn on_signal() -> io::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stopping = CancellationToken::new();
    let stop = stopping.clone();
    tokio::spawn(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        stop.cancel();
        sleep(LAST_WRITE_WAIT).await;
        std::process::exit(FailureKind::Interrupted as i32);
    });
    Ok(stopping)
}
