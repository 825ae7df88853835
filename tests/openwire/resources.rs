//! Tests that OpenWire clients keep within the broker's memory, and delay no other client.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::Shutdown;

use ferrymq_jms::Kind;
use ferrymq_openwire::codec::{CommandHeader, MessageTail, WireMessage, type_code};

use crate::client::*;
use crate::common::{Broker, KIB, Stomp, eventually};

const MIB: usize = KIB * KIB;

const SETTINGS: &str = "[limits]\nmemory = '32MiB'\nmetadata = '32MiB'\nmessage_size = '8MiB'";

/// The promised bound for those settings.
const BOUND: usize = (40 + 32 + 32) * MIB;

fn compressed(content: &[u8]) -> WireMessage<'_> {
    let tail = MessageTail { compressed: true, ..MessageTail::default() };
    WireMessage { type_code: type_code::OBJECT_MESSAGE, tail, ..message(content) }
}

#[test]
fn a_consumer_that_stops_reading_leaves_its_backlog_on_disk() {
    let broker = Broker::with_settings(SETTINGS);
    let (start, body) = (broker.resident_bytes(), vec![7; MIB / 4]);
    let [mut stalled, mut producer] = [(); 2].map(|()| OpenWire::connect(&broker));
    stalled.subscribe(Kind::Queue, "q", i32::MAX).unwrap();
    (0..800).for_each(|_| producer.send(&message(&body)).unwrap());
    assert!(broker.peak_resident_bytes() - start < BOUND);
    (0..800).for_each(|_| assert_eq!(dispatched(&stalled.receive()).content, Some(&*body)));
}

#[test]
fn small_messages_that_expand_greatly_are_translated_within_the_memory_limit() {
    let broker = Broker::with_settings(SETTINGS);
    let (start, content) = (broker.resident_bytes(), zlib(&vec![0; 4 * MIB]));
    let mut producer = OpenWire::connect(&broker);
    (0..60).for_each(|_| producer.send(&compressed(&content)).unwrap());
    let mut consumer = Stomp::consumer(&broker, "q", &[]);
    (0..60).for_each(|_| assert_eq!(consumer.receive().header("content-length"), Some("4194304")));
    assert!(broker.peak_resident_bytes() - start < BOUND);
}

#[test]
fn every_compressed_message_of_one_write_is_handled_while_others_are_served() {
    let mut broker = Broker::with_settings(SETTINGS);
    broker.kill();
    broker.restart_with(|command| command.env("TOKIO_WORKER_THREADS", "1"));
    let (content, mut frames) = (zlib(&vec![0; 4 * MIB]), Vec::new());
    let asynchronous = WireMessage { header: CommandHeader::default(), ..compressed(&content) };
    (0..40).for_each(|_| asynchronous.write_frame(VERSION, &mut frames));
    let mut producer = OpenWire::connect(&broker);
    producer.stream.write_all(&frames).unwrap();
    producer.stream.shutdown(Shutdown::Write).unwrap();

    let mut depths = BTreeSet::new();
    eventually("all messages have arrived", || {
        depths.insert(broker.depth("q"));
        depths.contains(&40)
    });
    assert!(depths.len() > 2, "the API answered only at the depths {depths:?}");
}

#[test]
fn a_consumer_can_log_in_while_the_metadata_is_full() {
    let broker = Broker::with_settings("[limits]\nmetadata = '4MiB'\nsend_wait = '100ms'");
    let mut producer = OpenWire::connect(&broker);
    producer.send(&message(b"kept")).unwrap();
    let refusal = (0..).find_map(|number| {
        let (mut filler, name) = (message(b""), format!("q{number}"));
        (filler.head.destination, filler.head.persistent) =
            (destination(Kind::Queue, &name), false);
        producer.send(&filler).err()
    });
    assert!(refusal.is_some_and(|cause| cause.contains("metadata limit")));
    let mut consumer = OpenWire::connect(&broker);
    consumer.subscribe(Kind::Queue, "q", 1).unwrap();
    assert_eq!(dispatched(&consumer.receive()).content, Some(&b"kept"[..]));
}
