//! The command-line options of `ferrymq perf`.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::value_parser;
use ferrymq_net::Url;

use super::Error;
use super::payload::STAMP_BYTES;

/// The placeholder for a message's key in `--to`, and for a subscription's key in `--from` and
/// `--selector`.
pub(super) const KEY: &str = "{key}";

const DEFAULT_DURATION: Duration = Duration::from_secs(5);
const MAX_SECONDS: f64 = 1e7;
const MAX_KEYS: i64 = 10_000_000;

/// The load to generate, and the broker to send it to.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// The broker: stomp://, amqp:// or openwire://, then [USER:PASSWORD@]HOST[:PORT]. For TLS,
    /// stomps://, amqps:// or openwires://; for WebSocket, stomp+ws(s):// or amqp+ws(s):// and any path
    #[arg(long, default_value = "stomp://127.0.0.1:61613")]
    url: Url,
    /// Where producers connect, if not to --url
    #[arg(long, value_name = "URL")]
    producer_url: Option<Url>,
    /// Where consumers connect, if not to --url. If it is repeated, consumers use the URLs in turn
    #[arg(long, value_name = "URL")]
    consumer_url: Vec<Url>,
    /// Trust the certificate authorities in this PEM file instead of the system's
    #[arg(long, value_name = "FILE")]
    pub(super) tls_ca: Option<PathBuf>,
    /// The address to send to
    #[arg(long, value_name = "ADDRESS", default_value = "/queue/perf")]
    pub(super) to: String,
    /// The address to consume from, if it differs from --to. If it is repeated, consumers use the
    /// addresses in turn
    #[arg(long, value_name = "ADDRESS")]
    from: Vec<String>,
    /// Print the report as JSON
    #[arg(long)]
    pub(super) json: bool,

    /// Bytes in each body
    #[arg(long, help_heading = "Load", value_name = "BYTES", default_value_t = 1024)]
    #[arg(value_parser = value_parser!(u32).range(STAMP_BYTES as i64..=1 << 30))]
    pub(super) size: u32,
    /// The type of each body. A map has nine strings, whose sizes add up to --size
    #[arg(long, help_heading = "Load", value_enum, default_value_t = Body::Bytes)]
    pub(super) body: Body,
    /// String properties on each message, which are checked on arrival
    #[arg(long, help_heading = "Load", value_name = "N", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u16).range(..=500))]
    pub(super) properties: u16,
    /// Send this many messages in all
    #[arg(long, help_heading = "Load", value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1..1 << 48))]
    pub(super) count: Option<u64>,
    /// Send for at most this long [default: 5, without --count or --until-eof]
    #[arg(long, help_heading = "Load", value_name = "SECONDS", value_parser = seconds)]
    #[arg(conflicts_with = "backlog")]
    duration: Option<Duration>,
    /// Send for this long before the --duration and the measurement begin
    #[arg(long, help_heading = "Load", value_name = "SECONDS", value_parser = seconds)]
    #[arg(conflicts_with_all = ["count", "delay", "send_only"])]
    warm_up: Option<Duration>,
    /// Stop sending when standard input ends
    #[arg(long, help_heading = "Load", conflicts_with = "backlog")]
    pub(super) until_eof: bool,
    /// Send this many messages a second in all, instead of as many as possible
    #[arg(long, help_heading = "Load", value_name = "N", conflicts_with = "backlog")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) rate: Option<u32>,
    /// Pause sending while this many deliveries are still to arrive
    #[arg(long, help_heading = "Load", value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub(super) window: Option<u64>,
    /// Sending connections
    #[arg(long, help_heading = "Load", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub(super) producers: u16,
    /// Receiving connections
    #[arg(long, help_heading = "Load", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub(super) consumers: u16,
    /// Subscriptions on each receiving connection
    #[arg(long, help_heading = "Load", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub(super) subscriptions: u16,
    /// Further connections, which log in as consumers do and then only send heart-beats
    #[arg(long, help_heading = "Load", value_name = "N", default_value_t = 0)]
    pub(super) idle: u32,
    /// Send no messages. Each producer repeatedly connects, logs in and disconnects, and the report
    /// counts those connections as "visits"
    #[arg(long, help_heading = "Load")]
    #[arg(conflicts_with_all = ["confirm", "window", "fan_out", "keys", "selector", "delay"])]
    #[arg(conflicts_with_all = ["consumers", "subscriptions", "receive_only"])]
    pub(super) reconnect: bool,
    /// Threads for all connections [default: half the cores]
    #[arg(long, help_heading = "Load", value_name = "N")]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// Send persistent messages
    #[arg(long, help_heading = "Guarantees")]
    pub(super) persistent: bool,
    /// Have each send confirmed, with this many in flight from each producer
    #[arg(long, help_heading = "Guarantees", value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub(super) confirm: Option<u64>,
    /// Send in transactions of this many messages, and confirm the commits
    #[arg(long, help_heading = "Guarantees", value_name = "N", requires = "confirm")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub(super) transaction: Option<u64>,
    /// How consumers acknowledge
    #[arg(long, help_heading = "Guarantees", value_enum, default_value_t = Ack::Settled)]
    pub(super) ack: Ack,
    /// Messages that a subscription may hold unacknowledged, or its AMQP credit
    #[arg(long, help_heading = "Guarantees", value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub(super) prefetch: u32,

    /// Expect every subscription to get every message, as on a topic
    #[arg(long, help_heading = "Features")]
    pub(super) fan_out: bool,
    /// Give messages this many keys in turn. "{key}" in --to is the message's key; in --from or
    /// --selector it is the subscription's number, which then expects that key alone
    #[arg(long, help_heading = "Features", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_KEYS))]
    pub(super) keys: u32,
    /// Subscribe with a selector. Messages then carry their key as the string property "shard",
    /// as in: shard = '{key}'
    #[arg(long, help_heading = "Features")]
    pub(super) selector: Option<String>,
    /// Make each key a message group, and check the order within each group
    #[arg(long, help_heading = "Features", conflicts_with = "fan_out")]
    pub(super) groups: bool,
    /// Check the order only within each key, as for one consumer of a queue wildcard
    #[arg(long, help_heading = "Features", conflicts_with = "fan_out")]
    pub(super) order_by_key: bool,
    /// Give each subscription its number as its consumer priority
    #[arg(long, help_heading = "Features")]
    pub(super) priorities: bool,
    /// Start each subscription at the oldest retained message. Use --backlog to send those first
    #[arg(long, help_heading = "Features")]
    pub(super) replay: bool,
    /// Delay each delivery. The delay is left out of the figures, and order is not checked
    #[arg(long, help_heading = "Features", value_name = "SECONDS", value_parser = seconds)]
    pub(super) delay: Option<Duration>,
    /// Have the broker deliver each message this many more times after its --delay
    #[arg(long, help_heading = "Features", value_name = "N", requires_all = ["delay", "period"])]
    #[arg(conflicts_with = "window")]
    pub(super) repeat: Option<u16>,
    /// The time between the deliveries of a message that has --repeat
    #[arg(long, help_heading = "Features", value_name = "SECONDS", value_parser = seconds)]
    #[arg(requires = "repeat")]
    pub(super) period: Option<Duration>,
    /// Send this many of the --count messages before consumers connect and the clock starts
    #[arg(long, help_heading = "Features", value_name = "N", requires_all = ["count", "confirm"])]
    pub(super) backlog: Option<u64>,
    /// Have consumers answer each message at this address, and measure the round trips
    #[arg(long, help_heading = "Features", value_name = "ADDRESS")]
    #[arg(conflicts_with_all = ["fan_out", "keys", "selector", "groups", "delay", "backlog"])]
    #[arg(conflicts_with_all = ["producers", "transaction"], requires = "window")]
    pub(super) reply_to: Option<String>,

    /// Connect no consumer, and leave the messages for --receive-only
    #[arg(long, help_heading = "Half a run", requires = "confirm")]
    #[arg(conflicts_with_all = ["receive_only", "window", "delay", "backlog", "reply_to"])]
    pub(super) send_only: bool,
    /// Connect no producer, and check the --count messages that --send-only left. Give both runs
    /// the same --seed, --size, --producers and --keys. The clock starts at the first arrival
    #[arg(long, help_heading = "Half a run", requires_all = ["count", "seed"])]
    #[arg(conflicts_with_all = ["duration", "until_eof", "rate", "window", "confirm"])]
    #[arg(conflicts_with_all = ["delay", "backlog", "reply_to"])]
    pub(super) receive_only: bool,
    /// Expect that a full queue has dropped exactly the first N of the --count messages
    #[arg(long, help_heading = "Half a run", value_name = "N", requires = "receive_only")]
    #[arg(conflicts_with = "producers")]
    pub(super) dropped: Option<u64>,
    /// Make the bodies from this number, so that another run can check them [default: random]
    #[arg(long, help_heading = "Half a run", value_name = "N")]
    pub(super) seed: Option<u64>,

    /// Add a header to each STOMP CONNECT
    #[arg(long, help_heading = "Dialect", value_name = "NAME:VALUE", value_parser = header)]
    pub(super) connect_header: Vec<(String, String)>,
    /// Add a header to each STOMP SEND
    #[arg(long, help_heading = "Dialect", value_name = "NAME:VALUE", value_parser = header)]
    pub(super) send_header: Vec<(String, String)>,
    /// Add a header to each STOMP SUBSCRIBE
    #[arg(long, help_heading = "Dialect", value_name = "NAME:VALUE", value_parser = header)]
    pub(super) subscribe_header: Vec<(String, String)>,
    /// The STOMP virtual host
    #[arg(long, help_heading = "Dialect", value_name = "NAME", default_value = "/")]
    pub(super) virtual_host: String,
    /// Add a capability, such as "queue" or "topic", to each AMQP source and target
    #[arg(long, help_heading = "Dialect", value_name = "NAME")]
    pub(super) capability: Vec<String>,
    /// Speak core NATS to the URL's host and port, to compare with that broker. The addresses are
    /// then subjects
    #[arg(long, help_heading = "Dialect")]
    #[arg(conflicts_with_all = ["persistent", "confirm", "ack", "body", "properties", "selector"])]
    #[arg(conflicts_with_all = ["groups", "priorities", "replay", "delay", "receive_only"])]
    pub(super) nats: bool,

    /// Fail when the run has made no progress for this long
    #[arg(long, help_heading = "Limits", value_name = "SECONDS", value_parser = seconds)]
    #[arg(default_value = "10")]
    pub(super) stall: Duration,
    /// Fail, with the rate reached, when the whole run has taken this long
    #[arg(long, help_heading = "Limits", value_name = "SECONDS", value_parser = seconds)]
    pub(super) time_limit: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Ack {
    /// Do not acknowledge: the broker settles each message as it sends it
    Settled,
    /// Acknowledge once for all the messages in one read
    Batch,
    /// Acknowledge each message
    Each,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Body {
    Bytes,
    Text,
    Map,
}

impl Body {
    pub(super) fn stamp_size(self) -> usize {
        if self == Self::Bytes { STAMP_BYTES } else { 2 * STAMP_BYTES }
    }
}

impl Options {
    pub(super) fn validate(&self) -> Result<(), Error> {
        let keyed = self.subscribes_by_key();
        let contradictions = [
            (self.backlog > self.count, "--backlog cannot be more than --count"),
            (self.dropped > self.count, "--dropped cannot be more than --count"),
            (self.transaction > self.confirm, "--transaction cannot be more than --confirm"),
            (
                self.body.stamp_size() > self.size as usize,
                "text and maps need a --size of 32 or more",
            ),
            (keyed && self.fan_out, "with --fan-out, subscriptions cannot depend on {key}"),
            (
                keyed && self.keys < self.all_subscriptions(),
                "with {key} in a subscription, --keys must be at least the number of subscriptions",
            ),
        ];
        match contradictions.into_iter().find(|(holds, _)| *holds) {
            Some((_, reason)) => Err(Error::Usage(reason)),
            None => Ok(()),
        }
    }

    pub(super) fn producer(&self) -> &Url {
        self.producer_url.as_ref().unwrap_or(&self.url)
    }

    pub(super) fn consumer(&self, index: u32) -> &Url {
        in_turn(&self.consumer_url, index).unwrap_or(&self.url)
    }

    pub(super) fn source(&self, consumer: u32) -> &str {
        in_turn(&self.from, consumer).unwrap_or(&self.to)
    }

    pub(super) fn warm_up(&self) -> Duration {
        self.warm_up.unwrap_or_default()
    }

    /// Returns how long to send, including the warm-up.
    pub(super) fn duration(&self) -> Option<Duration> {
        let endless = self.count.is_none() && !self.until_eof;
        self.duration.or(endless.then_some(DEFAULT_DURATION)).map(|time| time + self.warm_up())
    }

    /// Returns how many of `all` messages one producer sends.
    pub(super) fn share(&self, all: u64, producer: u16) -> u64 {
        (all + u64::from(producer)) / u64::from(self.producers)
    }

    /// Returns the number of messages that an earlier `--send-only` run left for this run.
    pub(super) fn sent_earlier(&self) -> u64 {
        self.count.filter(|_| self.receive_only).unwrap_or(0)
    }

    /// Returns how many times the broker should deliver each message to its subscription.
    pub(super) fn occurrences(&self) -> u32 {
        1 + self.repeat.map_or(0, u32::from)
    }

    pub(super) fn all_subscriptions(&self) -> u32 {
        u32::from(self.consumers) * u32::from(self.subscriptions)
    }

    pub(super) fn subscribes_by_key(&self) -> bool {
        self.source(0).contains(KEY)
            || self.selector.as_ref().is_some_and(|text| text.contains(KEY))
    }

    /// Returns the width of a key. Keys are padded to one width so that a message can be patched in
    /// place.
    pub(super) fn key_digits(&self) -> usize {
        (self.keys - 1).to_string().len()
    }

    /// Returns the number of threads. The default leaves half the cores to a broker on the same
    /// machine.
    pub(super) fn threads(&self) -> usize {
        let half = || thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        self.threads.map_or_else(half, usize::from)
    }
}

fn in_turn<T>(choices: &[T], index: u32) -> Option<&T> {
    choices.get((index as usize).checked_rem(choices.len())?)
}

fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) if seconds > 0.0 && seconds <= MAX_SECONDS => {
            Ok(Duration::from_secs_f64(seconds))
        }
        _ => Err(format!("expected seconds, above 0 and at most {MAX_SECONDS}")),
    }
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once(':').ok_or("expected NAME:VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

#[cfg(test)]
impl Options {
    pub(super) fn from_words(words: &str) -> Self {
        use clap::{Args, Command, FromArgMatches};

        let command = Self::augment_args(Command::new("perf")).no_binary_name(true);
        Self::from_arg_matches(&command.get_matches_from(words.split_whitespace())).unwrap()
    }
}
