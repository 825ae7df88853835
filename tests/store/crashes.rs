//! Kills the real binary repeatedly while clients of both protocols send, acknowledge and commit,
//! with backlogs larger than its memory. `FERRYMQ_KILLS=200` runs more rounds.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{Header, Message};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};

use crate::common::{Broker, Frame, Stomp, eventually};

const BURST: usize = 10;
const MAX_BACKLOG: usize = 500;
const TICK: Duration = Duration::from_millis(1);

/// The queues to which a transaction copies each message that it acknowledges.
const COPIES: [&str; 2] = ["left", "right"];

/// Numbered messages from one producer to one consumer. Each counter holds the number of the next
/// message to reach that stage.
#[derive(Default)]
struct Stream {
    to: &'static str,
    from: &'static str,
    sent: AtomicUsize,
    sends_confirmed: AtomicUsize,
    delivered: AtomicUsize,
    acknowledged: AtomicUsize,
    acknowledgements_confirmed: AtomicUsize,
}

/// One run of the broker, from a start to a kill. Clients return `None` when they lose the
/// connection.
struct Round {
    /// How many messages consumers leave waiting.
    backlog: usize,
    is_over: AtomicBool,
}

fn body(n: usize) -> String {
    format!("{n:08}").repeat(if n.is_multiple_of(397) { 25_000 } else { 1 + n * 31 % 250 })
}

fn number(text: &str) -> usize {
    let n = text[..8].parse().unwrap();
    assert!(text == body(n), "{n} was altered");
    n
}

fn write(client: &mut Stomp, frames: &[Vec<u8>]) -> Option<()> {
    client.stream.get_mut().write_all(&frames.concat()).ok()
}

/// Returns the number after the one that a `RECEIPT` confirms.
fn confirmed_by(frame: &Frame) -> usize {
    assert_eq!(frame.command, "RECEIPT", "{frame:?}");
    frame.header("receipt-id").unwrap().parse::<usize>().unwrap() + 1
}

impl Stream {
    fn new(to: &'static str, from: &'static str) -> Self {
        Self { to, from, ..Self::default() }
    }

    fn backlog(&self) -> usize {
        self.sent.load(SeqCst) - self.acknowledged.load(SeqCst)
    }

    fn next_burst(&self) -> Range<usize> {
        let first = self.sent.fetch_add(BURST, SeqCst);
        first..first + BURST
    }

    /// Checks a delivery, which is about to be acknowledged.
    fn take(&self, text: &str) -> usize {
        let n = number(text);
        assert_eq!(n, self.acknowledged.fetch_add(1, SeqCst), "in {}", self.from);
        self.delivered.fetch_max(n + 1, SeqCst);
        n
    }

    /// Checks which messages survived a restart, resets the counters to match, and returns the
    /// first waiting number. That number is `if_empty` if the queue is empty.
    fn resume(&self, broker: &Broker, if_empty: usize) -> usize {
        let mut browser =
            Stomp::consumer(broker, self.from, &[("browser", "true"), ("ack", "auto")]);
        let (name, mut numbers) = (self.from, Vec::new());
        while let message = browser.receive()
            && message.header("browser").is_none()
        {
            let n = *numbers.push_mut(number(message.text()));
            let is_marked = message.header("redelivered") == Some("true");
            assert!(is_marked || n >= self.delivered.load(SeqCst), "{n} is unmarked in {name}");
        }
        browser.disconnect();
        let first = numbers.first().copied().unwrap_or(if_empty);
        let end = first + numbers.len();
        assert!(numbers.iter().copied().eq(first..end), "{name} has {numbers:?}");
        let firsts = self.acknowledgements_confirmed.swap(first, SeqCst)
            ..=self.acknowledged.swap(first, SeqCst);
        let ends = self.sends_confirmed.swap(end, SeqCst)..=self.sent.swap(end, SeqCst);
        assert!(firsts.contains(&first), "{name} starts at {first}, outside {firsts:?}");
        assert!(ends.contains(&end), "{name} ends at {end}, outside {ends:?}");
        self.delivered.fetch_min(end, SeqCst);
        first
    }
}

impl Round {
    fn wait_until(&self, condition: impl Fn() -> bool) -> Option<()> {
        while !condition() {
            (!self.is_over.load(SeqCst)).then(|| thread::sleep(TICK))?;
        }
        Some(())
    }

    fn produce_stomp(&self, mut client: Stomp, stream: &Stream) -> Option<()> {
        loop {
            self.wait_until(|| stream.backlog() < MAX_BACKLOG)?;
            for n in stream.next_burst() {
                let kept = [("destination", stream.to), ("receipt", &n.to_string())];
                let ballast = [("destination", "ballast"), ("persistent", "false")];
                write(
                    &mut client,
                    &[kept, ballast].map(|headers| Stomp::encode("SEND", &headers, body(n))),
                )?;
            }
            for _ in 0..BURST {
                stream.sends_confirmed.store(confirmed_by(&client.read()?), SeqCst);
            }
        }
    }

    /// Answers each message with the `frames` that acknowledge it, given its `ack` and number.
    fn consume_stomp(
        &self,
        mut client: Stomp,
        stream: &Stream,
        frames: fn(&str, usize) -> Vec<Vec<u8>>,
    ) -> Option<()> {
        loop {
            let frame = client.read()?;
            if frame.command == "MESSAGE" {
                self.wait_until(|| stream.backlog() > self.backlog)?;
                write(
                    &mut client,
                    &frames(frame.header("ack").unwrap(), stream.take(frame.text())),
                )?;
            } else {
                stream.acknowledgements_confirmed.store(confirmed_by(&frame), SeqCst);
            }
        }
    }

    async fn produce_amqp(&self, session: &mut SessionHandle<()>, stream: &Stream) -> Option<()> {
        let mut sender = Sender::attach(session, "out", stream.to).await.ok()?;
        loop {
            self.wait_until(|| stream.backlog() < MAX_BACKLOG)?;
            let mut outcomes = Vec::new();
            for n in stream.next_burst() {
                let header = Header { durable: true, ..Header::default() };
                let message = Message::builder().header(header).value(body(n)).build();
                outcomes.push((n, sender.send_batchable(message).await.ok()?));
            }
            for (n, outcome) in outcomes {
                assert!(outcome.await.ok()?.is_accepted());
                stream.sends_confirmed.store(n + 1, SeqCst);
            }
        }
    }

    /// Consumes over AMQP, where the broker does not confirm acknowledgements.
    async fn consume_amqp(&self, session: &mut SessionHandle<()>, stream: &Stream) -> Option<()> {
        let mut receiver = Receiver::attach(session, "in", stream.from).await.ok()?;
        loop {
            let delivery = receiver.recv::<String>().await.ok()?;
            self.wait_until(|| stream.backlog() > self.backlog)?;
            stream.take(delivery.body());
            receiver.accept(&delivery).await.ok()?;
        }
    }

    fn with_amqp(&self, url: &str, work: impl AsyncFnOnce(&mut SessionHandle<()>) -> Option<()>) {
        let client = async {
            let mut connection = Connection::open("crashes", url).await.ok()?;
            work(&mut Session::begin(&mut connection).await.ok()?).await
        };
        let end = async {
            while !self.is_over.load(SeqCst) {
                tokio::time::sleep(50 * TICK).await;
            }
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        runtime.unwrap().block_on(async { tokio::select!(_ = client => (), () = end => ()) });
    }

    /// Runs all clients until each stream has advanced by `progress`, waits for `after`, and then
    /// kills the broker.
    fn run(&self, broker: &mut Broker, streams: &[Stream; 3], progress: usize, after: Duration) {
        let [to_amqp, to_stomp, forwarded] = streams;
        let url = &format!("amqp://{}", broker.address);
        let consumer =
            |stream: &Stream| Stomp::consumer(broker, stream.from, &[("prefetch-count", "20")]);
        let (producer, plain, forwarder) =
            (Stomp::connect(broker), consumer(to_stomp), consumer(forwarded));
        let goals =
            streams.each_ref().map(|stream| (stream, stream.acknowledged.load(SeqCst) + progress));
        thread::scope(|scope| {
            // The guard also kills the broker if the test fails. Otherwise the scope would wait for
            // the clients forever.
            let _kill = KillGuard(self, broker);
            scope.spawn(|| self.produce_stomp(producer, to_amqp));
            scope.spawn(|| {
                self.with_amqp(url, async |session| self.consume_amqp(session, to_amqp).await)
            });
            scope.spawn(|| {
                self.with_amqp(url, async |session| self.produce_amqp(session, to_stomp).await)
            });
            scope.spawn(|| self.consume_stomp(plain, to_stomp, acknowledge));
            scope.spawn(|| {
                self.with_amqp(url, async |session| self.produce_amqp(session, forwarded).await)
            });
            scope.spawn(|| self.consume_stomp(forwarder, forwarded, forward));
            eventually("every stream has moved on", || {
                goals.iter().all(|(stream, goal)| stream.acknowledged.load(SeqCst) >= *goal)
            });
            thread::sleep(after);
        });
    }
}

/// A guard that kills the broker and ends the round when it is dropped.
struct KillGuard<'a>(&'a Round, &'a mut Broker);

impl Drop for KillGuard<'_> {
    fn drop(&mut self) {
        self.1.kill();
        self.0.is_over.store(true, SeqCst);
    }
}

fn acknowledge(ack: &str, n: usize) -> Vec<Vec<u8>> {
    vec![Stomp::encode("ACK", &[("id", ack), ("receipt", &n.to_string())], "")]
}

fn forward(ack: &str, n: usize) -> Vec<Vec<u8>> {
    let name = n.to_string();
    let within = ("transaction", &*name);
    let [left, right] =
        COPIES.map(|to| Stomp::encode("SEND", &[within, ("destination", to)], body(n)));
    let ack = Stomp::encode("ACK", &[within, ("id", ack)], "");
    let commit = Stomp::encode("COMMIT", &[within, ("receipt", &name)], "");
    vec![Stomp::encode("BEGIN", &[within], ""), left, ack, right, commit]
}

/// Empties a queue, and returns its numbers.
fn drain(broker: &Broker, queue: &str) -> Vec<usize> {
    let mut client =
        Stomp::consumer(broker, queue, &[("ack", "client"), ("prefetch-count", "100000")]);
    client.send(queue, &[], "end");
    let mut numbers = Vec::new();
    loop {
        let message = client.receive();
        if message.text() == "end" {
            client.ack(&message);
            return numbers;
        }
        numbers.push(number(message.text()));
    }
}

#[test]
fn kill_9_under_mixed_load_keeps_confirmed_sends_and_acks_and_splits_no_transaction() {
    let rounds = std::env::var("FERRYMQ_KILLS").map_or(10, |text| text.parse().unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    let mut broker = Broker::with_settings("[limits]\nmemory = '1 MiB'");
    let streams = [("a", "a"), ("b", "b"), ("/topic/t", "/topic/t::durable")]
        .map(|(to, from)| Stream::new(to, from));
    let mut forwarded = 0;
    for _ in 0..rounds {
        let round = Round { backlog: rng.choice([0, 400, 400]).unwrap(), is_over: false.into() };
        round.run(&mut broker, &streams, rng.usize(1..300), rng.u32(..30) * TICK);
        broker.restart();

        for stream in &streams[..2] {
            stream.resume(&broker, stream.acknowledged.load(SeqCst));
        }
        let [left, right] = COPIES.map(|queue| drain(&broker, queue));
        let first_waiting = streams[2].resume(&broker, forwarded + left.len());
        assert_eq!(left, right);
        assert_eq!(left, Vec::from_iter(forwarded..first_waiting));
        assert_eq!(drain(&broker, "ballast"), [0; 0]);
        forwarded = first_waiting;
    }
}
