//! Fuzzes a link between nodes. The input is the batches that the other node sends, each after its
//! length. Meanwhile a local client sends and consumes.
//!
//! No batch may cause a panic or leave a journal that does not open, and every message that the link
//! has stored must translate.

use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{
    Broker, Conversion, DetachReason, Event, Flow, PeerChannel, Selector, Subscribe,
};
use ferrymq_router::{ClientSession, NodeSettings, Principal, Settings, SimulatedBroker};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;

use crate::samples::{limits, now, settings};
use crate::translation;

pub(super) const DICTIONARY: &str = "ours theirs third ours.queue news.* > shard IS NULL";

/// One node, with its end of the link and a client.
struct Node {
    broker: SimulatedBroker,
    link: ClientSession,
    client: ClientSession,
}

fn boot(name: &str, disk: &SimulatedDisk) -> SimulatedBroker {
    let name = name.parse().expect("the name is valid");
    let node = Some(NodeSettings { name, expected: Vec::new(), host: None, port: 1 });
    SimulatedBroker::boot(disk, Settings { node, ..settings(1 << 20) }, Now::simulated(now()))
        .expect("the journal opens")
}

impl Node {
    fn start(name: &str, disk: &SimulatedDisk) -> Self {
        let broker = boot(name, disk);
        let open = || ClientSession::new(Arc::clone(&broker.router), Principal::Broker, broker.now);
        let (mut link, mut client) = (open(), open());
        link.link_to_node(None, None).expect("the broker is a node");
        for (address, selector) in
            [(&*format!("{name}.queue"), ""), ("/topic/news.*", "shard IS NULL")]
        {
            let address = client.resolve(address, None).expect("the address is valid");
            let selector =
                Selector::parse(selector, Conversion::Untyped, &limits()).expect("it is valid");
            let flow = Flow::Prefetch { messages: 3, bytes: usize::MAX };
            client
                .subscribe(Subscribe { selector, ..Subscribe::new(address, flow) })
                .expect("there is room");
        }
        client.flush();
        Self { broker, link, client }
    }

    /// Sends local messages, takes `incoming` from the link, and returns the link's next batches.
    /// Returns `None` if the link has ended.
    fn turn(&mut self, to_queue: &str, incoming: &[u8]) -> Option<Vec<u8>> {
        let Self { broker, link, client } = self;
        for address in [to_queue, "/topic/news.today"] {
            let send =
                ferrymq_stomp::read_send("SEND\ncolour:red\n\nhello\0".into(), &limits(), now());
            let to = client.resolve(address, None).expect("the address is valid");
            client.send(&to, send.expect("the frame is valid"), None);
        }
        client.flush();
        link.begin_turn(broker.now);
        link.receive(&Bytes::copy_from_slice(incoming)).ok()?;
        link.flush();
        broker.try_round(20).expect("the disk has no fault");
        let (mut events, mut outgoing) = (Vec::new(), Vec::new());
        link.collect(usize::MAX, &mut events);
        for event in events {
            let Event::PeerBatch(batch) = event else { return None };
            outgoing.extend([&batch.head, &batch.tail[..]].concat());
        }
        Some(outgoing)
    }
}

/// Records what a real node sends.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let [mut ours, mut theirs] =
        ["ours", "theirs"].map(|name| Node::start(name, &SimulatedDisk::new(0)));
    let (mut seed, mut answer) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        let batch = theirs.turn("ours.queue", &answer).expect("the link holds");
        answer = ours.turn("theirs.queue", &batch).expect("the link holds");
        seed.extend((batch.len() as u16).to_le_bytes().into_iter().chain(batch));
    }
    assert!(memchr::memmem::find(&seed, b"hello").is_some(), "the seed has a forwarded message");
    vec![seed]
}

pub(super) fn check(mut input: &[u8]) {
    let disk = SimulatedDisk::new(0);
    let mut node = Node::start("ours", &disk);
    while let Some((length, rest)) = input.split_first_chunk() {
        let batch;
        (batch, input) = rest.split_at(usize::from(u16::from_le_bytes(*length)).min(rest.len()));
        if batch.is_empty() || node.turn("theirs.queue", batch).is_none() {
            break;
        }
    }
    node.link.close(DetachReason::Lost, false);
    node.client.close(DetachReason::Lost, false);
    node.broker.try_round(0).expect("the disk has no fault");
    drop(node);
    let translates =
        |message: &ferrymq_jms::Message| translation::check(message.incoming().clone());
    boot("ours", &disk).consume_all(translates).expect("the disk has no fault");
}
