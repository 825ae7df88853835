//! Seeded tests of three routers whose links carry, lose and corrupt batches of frames.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use ferrymq_jms::{
    Broker, ConsumerId, DetachReason, Event, Flow, Limits, Outcome, PeerChannel, Subscribe,
    Timestamp,
};
use ferrymq_system::clock::Now;

use super::{DialledNodeName, NodeSettings};
use crate::{ClientSession, Principal, Router, Settings};

const NAMES: [&str; 3] = ["a", "b", "c"];

struct Cluster {
    routers: [Arc<Router>; 3],
    /// One connection for each pair of nodes.
    connections: [Connection; 3],
    consumers: [Option<(ClientSession, ConsumerId)>; 3],
    now: Now,
    sent: usize,
    consumed: Vec<usize>,
}

/// The two ends of a link, each with the batches that are on their way to it.
struct Connection([(ClientSession, VecDeque<Bytes>); 2]);

fn router(name: &str) -> Arc<Router> {
    let expected = NAMES.map(|name| name.parse().unwrap()).into();
    let settings = Settings {
        node: Some(NodeSettings { name: name.parse().unwrap(), expected, host: None, port: 0 }),
        ..Settings::for_tests(ferrymq_jms::Formats(&ferrymq_stomp::FORMATS))
    };
    Router::in_memory(settings, Now::simulated(Timestamp::MIN)).into()
}

impl Connection {
    fn new(routers: &[Arc<Router>; 3], index: usize) -> Self {
        Self([0, 1].map(|end| {
            let mut client = ClientSession::new(
                Arc::clone(&routers[(index + end) % 3]),
                Principal::Broker,
                Now::simulated(Timestamp::MIN),
            );
            client.link_to_node(None, (end == 0).then(DialledNodeName::default)).unwrap();
            (client, VecDeque::new())
        }))
    }

    /// Has one end receive a batch, as changed by `tamper`, and send what it has. Returns false if
    /// that end closes the link.
    fn turn(&mut self, end: usize, now: Now, tamper: impl FnOnce(Bytes) -> Bytes) -> bool {
        let ((client, incoming), mut events) = (&mut self.0[end], Vec::new());
        client.begin_turn(now);
        let received = incoming.pop_front().map_or(Ok(()), |batch| client.receive(&tamper(batch)));
        client.flush();
        client.collect(usize::MAX, &mut events);
        for event in events {
            let Event::PeerBatch(batch) = event else { return false };
            self.0[1 - end].1.push_back([&batch.head, &batch.tail[..]].concat().into());
        }
        received.is_ok()
    }
}

impl Cluster {
    fn new() -> Self {
        let routers = NAMES.map(router);
        let connections = [0, 1, 2].map(|index| Connection::new(&routers, index));
        let (consumers, sent, consumed) = Default::default();
        Self {
            routers,
            connections,
            consumers,
            now: Now::simulated(Timestamp::MIN),
            sent,
            consumed,
        }
    }

    fn step(&mut self, random: &mut Rng) {
        let index = random.usize(..3);
        self.now = self.now + Duration::from_millis(random.u64(..4));
        match random.u8(..20) {
            0 => self.reconnect(index),
            1 => self.replace_consumer(index, random.usize(..4)),
            2..5 => self.send(index, ["q", "q", "q@a", "q@b"][random.usize(..4)], random.u8(..10)),
            5..8 => self.consume(index),
            _ => assert!(self.connections[index].turn(random.usize(..2), self.now, |batch| batch)),
        }
    }

    fn reconnect(&mut self, index: usize) {
        self.connections[index]
            .0
            .iter_mut()
            .for_each(|(end, _)| end.close(DetachReason::Lost, false));
        self.connections[index] = Connection::new(&self.routers, index);
    }

    fn send(&mut self, node: usize, to: &str, priority: u8) {
        let frame = format!("SEND\npriority:{priority}\n\n{}\0", self.sent);
        let incoming =
            ferrymq_stomp::read_send(frame.into(), &Limits::default(), self.now.wall).unwrap();
        let mut producer =
            ClientSession::new(Arc::clone(&self.routers[node]), Principal::Broker, self.now);
        let to = producer.resolve(to, None).unwrap();
        producer.send(&to, incoming, None);
        producer.flush();
        self.sent += 1;
    }

    /// Replaces a node's consumer. With a prefetch of zero, the node is left without one.
    fn replace_consumer(&mut self, node: usize, prefetch: usize) {
        if let Some((mut old, _)) = self.consumers[node].take() {
            old.close(DetachReason::Clean, false);
        }
        self.consumers[node] = (prefetch > 0).then(|| {
            let mut client =
                ClientSession::new(Arc::clone(&self.routers[node]), Principal::Broker, self.now);
            let flow = Flow::Prefetch { messages: prefetch, bytes: usize::MAX };
            let request = Subscribe::new(client.resolve("q", None).unwrap(), flow);
            let id = client.subscribe(request).unwrap();
            client.flush();
            (client, id)
        });
    }

    fn consume(&mut self, node: usize) {
        let (Some((client, id)), mut events) = (&mut self.consumers[node], Vec::new()) else {
            return;
        };
        client.collect(usize::MAX, &mut events);
        for event in events {
            let Event::Delivery(delivery) = event else { continue };
            let text = String::from_utf8_lossy(delivery.message.encoded());
            let number = text.rsplit('\n').next().unwrap().trim_end_matches('\0');
            self.consumed.push(number.parse().unwrap_or(usize::MAX));
            client.settle(*id, delivery.tag..delivery.tag + 1, Outcome::Accepted, None).unwrap();
        }
        client.flush();
    }
}

#[test]
fn every_message_is_consumed_once_whichever_node_is_left_with_a_consumer() {
    for seed in 0..150 {
        let (mut cluster, mut random) = (Cluster::new(), Rng::with_seed(seed));
        (0..400).for_each(|_| cluster.step(&mut random));
        let last = random.usize(..3);
        (0..3).for_each(|node| cluster.replace_consumer(node, usize::from(node == last)));
        for _ in 0..1000 {
            if cluster.consumed.len() < cluster.sent {
                for (connection, end) in
                    (0..3).flat_map(|connection| [(connection, 0), (connection, 1)])
                {
                    assert!(cluster.connections[connection].turn(end, cluster.now, |batch| batch));
                }
                cluster.consume(last);
            }
        }
        cluster.consumed.sort_unstable();
        assert!(
            cluster.consumed.iter().copied().eq(0..cluster.sent),
            "seed {seed}: {:?}",
            cluster.consumed
        );
    }
}

#[test]
fn a_corrupt_batch_ends_its_link_at_worst() {
    let mut refused = 0;
    for seed in 0..300 {
        let (mut cluster, mut random) = (Cluster::new(), Rng::with_seed(seed));
        (0..100).for_each(|_| cluster.step(&mut random));
        for turn in 0..60 {
            let (index, end) = (random.usize(..3), random.usize(..2));
            let corrupt = |batch: Bytes| {
                let mut bytes = batch.to_vec();
                let at = random.usize(..bytes.len());
                bytes[at] = [0, 0xff, random.u8(..), random.u8(..16)][turn % 4];
                bytes.into()
            };
            if !cluster.connections[index].turn(end, cluster.now, corrupt) {
                cluster.reconnect(index);
                refused += 1;
            }
            cluster.send(index, "q", 4);
            cluster.consume(index);
        }
    }
    assert!(refused > 0);
}
