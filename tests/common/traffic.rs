//! A load generator whose producers and consumers reconnect after failures, and which records the
//! deliveries of every message.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Headers, Stomp, eventually};

const BATCH: usize = 40;
/// Producers pause while the slowest consumer group is this many confirmed messages behind.
const MAX_AHEAD: usize = 2000;

/// A stream of numbered persistent messages. Each number is sent only once.
#[derive(Default)]
pub(crate) struct Traffic {
    shared: Arc<Shared>,
    producers: Vec<JoinHandle<()>>,
    consumers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    next: AtomicUsize,
    confirmed: Mutex<HashSet<usize>>,
    /// The deliveries to each consumer group, by message number. A group is the consumers that
    /// share one queue or subscription.
    groups: Mutex<HashMap<String, HashMap<usize, DeliveryCounts>>>,
    sockets: Mutex<Vec<TcpStream>>,
    stops_sending: AtomicBool,
    stops_receiving: AtomicBool,
}

/// How often one message was delivered to one consumer group, and acknowledged by it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeliveryCounts {
    /// Deliveries that were not marked as redelivered.
    pub(crate) unmarked: usize,
    /// Acknowledgements that the broker confirmed.
    pub(crate) settled: usize,
}

impl Traffic {
    pub(crate) fn produce(&mut self, address: SocketAddr, destination: &str) {
        let (shared, destination) = (Arc::clone(&self.shared), destination.to_owned());
        self.producers.push(thread::spawn(move || {
            while !shared.stops_sending.load(SeqCst) {
                shared.send(address, &destination);
                thread::sleep(Duration::from_millis(20));
            }
        }));
    }

    /// Starts a consumer. Consumers in the same `group` share the messages. On a topic, `group` is
    /// also the name of their subscription.
    pub(crate) fn consume(&mut self, address: SocketAddr, destination: &str, group: &str) {
        let (shared, destination, group) =
            (Arc::clone(&self.shared), destination.to_owned(), group.to_owned());
        shared.groups.lock().unwrap().entry(group.clone()).or_default();
        self.consumers.push(thread::spawn(move || {
            while !shared.stops_receiving.load(SeqCst) {
                shared.receive(address, &destination, &group);
                thread::sleep(Duration::from_millis(20));
            }
        }));
    }

    /// Waits until `count` more messages are confirmed, or until the producers pause.
    pub(crate) fn await_sends(&self, count: usize) {
        let confirmed = || self.shared.confirmed.lock().unwrap().len();
        let goal = confirmed() + count;
        eventually("more sends are confirmed", || {
            confirmed() >= goal || self.shared.is_far_ahead()
        });
    }

    /// Waits until every consumer group has received `count` more messages.
    pub(crate) fn await_deliveries(&self, count: usize) {
        let goal = self.shared.groups.lock().unwrap().clone();
        eventually("more messages are delivered", || {
            let groups = self.shared.groups.lock().unwrap();
            groups.iter().all(|(name, group)| group.len() >= goal[name].len() + count)
        });
    }

    /// Stops sending, and waits until every group has received all confirmed messages and
    /// `is_drained` holds. Returns the counts for each message in each group.
    pub(crate) fn finish(mut self, is_drained: impl Fn() -> bool) -> Vec<(usize, DeliveryCounts)> {
        let shared = Arc::clone(&self.shared);
        shared.stops_sending.store(true, SeqCst);
        self.producers.drain(..).for_each(|thread| thread.join().unwrap());
        let confirmed = shared.confirmed.lock().unwrap().clone();
        assert!(!confirmed.is_empty());
        eventually("every confirmed message has arrived", || {
            let groups = shared.groups.lock().unwrap();
            groups.values().all(|group| confirmed.iter().all(|n| group.contains_key(n)))
        });
        eventually("all queues are drained", is_drained);
        shared.stop();
        self.consumers.drain(..).for_each(|thread| thread.join().unwrap());
        shared.groups.lock().unwrap().values().flatten().map(|(n, counts)| (*n, *counts)).collect()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.shared.stop();
    }
}

impl Shared {
    fn stop(&self) {
        self.stops_sending.store(true, SeqCst);
        self.stops_receiving.store(true, SeqCst);
        self.sockets.lock().unwrap().iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    fn is_far_ahead(&self) -> bool {
        let least = self.groups.lock().unwrap().values().map(HashMap::len).min().unwrap_or(0);
        self.confirmed.lock().unwrap().len() > least + MAX_AHEAD
    }

    fn connect(&self, address: SocketAddr, headers: Headers) -> Option<Stomp> {
        let (socket, mut sockets) =
            (TcpStream::connect(address).ok()?, self.sockets.lock().unwrap());
        sockets.push(socket.try_clone().ok().filter(|_| !self.stops_receiving.load(SeqCst))?);
        drop(sockets);
        let mut client = Stomp::over(socket);
        write(&mut client, "CONNECT", &[headers, &[("accept-version", "1.2")]].concat(), "")?;
        client.read().filter(|frame| frame.command == "CONNECTED").map(|_| client)
    }

    fn send(&self, address: SocketAddr, destination: &str) -> Option<()> {
        let mut client = self.connect(address, &[])?;
        while !self.stops_sending.load(SeqCst) && !self.is_far_ahead() {
            let first = self.next.fetch_add(BATCH, SeqCst);
            for n in first..first + BATCH {
                let (number, priority) = (n.to_string(), (n % 3 + 3).to_string());
                let headers =
                    [("destination", destination), ("receipt", &number), ("priority", &priority)];
                write(&mut client, "SEND", &headers, &body(n))?;
            }
            for _ in 0..BATCH {
                let receipt = client.read().filter(|frame| frame.command == "RECEIPT")?;
                self.confirmed
                    .lock()
                    .unwrap()
                    .insert(receipt.header("receipt-id")?.parse().unwrap());
            }
        }
        None
    }

    fn receive(&self, address: SocketAddr, destination: &str, group: &str) -> Option<()> {
        let is_topic = destination.starts_with("/topic/");
        let destination =
            if is_topic { format!("{destination}::{group}") } else { destination.into() };
        let mut client = self.connect(address, &[])?;
        let headers = [("id", "0"), ("ack", "client-individual"), ("prefetch-count", "100")];
        write(
            &mut client,
            "SUBSCRIBE",
            &[&headers[..], &[("destination", &destination)]].concat(),
            "",
        )?;
        loop {
            let frame = client.read().filter(|frame| frame.command != "ERROR")?;
            let number = frame.header("receipt-id").unwrap_or_else(|| &frame.text()[..8]);
            let n = number.parse().unwrap();
            let mut groups = self.groups.lock().unwrap();
            let counts = groups.get_mut(group).unwrap().entry(n).or_default();
            if frame.command == "RECEIPT" {
                counts.settled += 1;
                continue;
            }
            counts.unmarked += usize::from(frame.header("redelivered") == Some("false"));
            drop(groups);
            assert_eq!(frame.text(), body(n));
            write(&mut client, "ACK", &[("id", frame.header("ack")?), ("receipt", number)], "")?;
        }
    }
}

fn body(n: usize) -> String {
    format!("{n:08}").repeat(1 + n % 50)
}

fn write(client: &mut Stomp, command: &str, headers: Headers, body: &str) -> Option<()> {
    client.stream.get_mut().write_all(&Stomp::encode(command, headers, body)).ok()
}
