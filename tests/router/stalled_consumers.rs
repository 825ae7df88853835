//! Tests of large messages that are partly written to consumers that have stopped reading.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use ferrymq_amqp::codec::{Attach, Flow, Open, Performative};

use crate::common::{Broker, Stomp, eventually};
use crate::large_messages::{MIB, body, expect_bodies, holds_under_a_mebibyte, send_by_stomp};
use crate::peer::Peer;

/// A message size that makes the memory crowded, and is far above what socket buffers hold.
const SIZE: usize = 20 * MIB;

fn broker() -> Broker {
    Broker::with_settings("[limits]\nmemory = '51 MiB'")
}

/// Subscribes without asking for a receipt, because the receipt could queue behind a message.
fn stalled_on(broker: &Broker, queue: &str, ack: &str) -> Stomp {
    let mut consumer = Stomp::connect(broker);
    consumer.write("SUBSCRIBE", &[("destination", queue), ("id", "0"), ("ack", ack)], "");
    consumer
}

/// Sends one large message to `q`, and returns a consumer of `q` that reads nothing.
fn stalled(broker: &Broker, ack: &str) -> Stomp {
    send_by_stomp(broker, 0, SIZE);
    eventually("the sender's file is closed", || broker.spill_files().is_empty());
    stalled_on(broker, "q", ack)
}

fn await_spills(broker: &Broker, count: usize) {
    let is_done = || broker.spill_files().len() == count && holds_under_a_mebibyte(broker);
    eventually("the unwritten output is spilled to disk", is_done);
}

#[test]
fn stalled_consumers_hold_no_memory_and_get_every_byte() {
    let broker = broker();
    let (idle, mut producer) = (broker.resident_bytes(), Stomp::connect(&broker));
    for n in 0..9 {
        producer.send(&format!("q{n}"), &[], body(n, SIZE));
        producer.send(&format!("q{n}"), &[], "behind");
    }
    let stomp = |n: usize| stalled_on(&broker, &format!("q{n}"), ["auto", "client"][n % 2]);
    let amqp = |n| {
        let open = Open { container_id: format!("c{n}"), ..Open::default() };
        let mut peer = Peer::with(&broker, open);
        peer.consumer(Attach::receiver("in", &format!("q{n}")), 2);
        peer
    };
    let (stomp, amqp): (Vec<_>, Vec<_>) = ((0..6).map(stomp).collect(), (6..9).map(amqp).collect());
    await_spills(&broker, 9);
    let growth = broker.peak_resident_bytes() - idle;
    assert!(growth < 96 * MIB, "180 MiB of messages took {} MiB", growth / MIB);

    let texts = stomp.into_iter().map(|mut consumer| consumer.texts(2));
    for (n, texts) in
        texts.chain(amqp.into_iter().map(|mut consumer| consumer.texts(2))).enumerate()
    {
        assert!(texts == [body(n, SIZE), "behind".into()], "consumer {n} got something else");
    }
    await_spills(&broker, 0);
}

#[test]
fn a_message_blocked_by_the_session_window_counts_toward_memory() {
    let broker = broker();
    send_by_stomp(&broker, 0, SIZE);
    let open = Open { container_id: "peer".into(), max_frame_size: 4096, ..Open::default() };
    let mut peer = Peer::with(&broker, open);
    peer.window = 1;
    peer.consumer(Attach::receiver("in", "q"), 1);
    assert!(matches!(peer.next().0, Performative::Transfer(first) if first.more));
    peer.flow(Flow { echo: true, ..Flow::default() });
    while !matches!(peer.next().0, Performative::Flow(_)) {}
    assert!(broker.statistic("memory_used") >= SIZE);
    drop(peer);
    expect_bodies(&broker, 1, SIZE);
}

#[test]
fn shut_session_windows_delay_no_small_send_and_give_way_to_a_large_message() {
    let broker = broker();
    let mut producer = Stomp::connect(&broker);
    (0..2).for_each(|n| producer.send(&format!("q{n}"), &[], body(n, SIZE)));
    let _shut = [0, 1].map(|n| {
        let open = Open { container_id: format!("c{n}"), max_frame_size: 4096, ..Open::default() };
        let mut peer = Peer::with(&broker, open);
        peer.window = 1;
        peer.consumer(Attach::receiver("in", &format!("q{n}")), 1);
        assert!(matches!(peer.next().0, Performative::Transfer(first) if first.more));
        peer
    });
    std::thread::scope(|scope| {
        let large = scope.spawn(|| send_by_stomp(&broker, 0, SIZE));
        broker.wait_for_log("producers are waiting");
        ["true", "false"]
            .iter()
            .for_each(|persistent| producer.send("small", &[("persistent", persistent)], "x"));
        assert!(!large.is_finished());
    });
    broker.wait_for_log("others wait for memory, and the client has stopped reading");
    assert_eq!([broker.depth("q0"), broker.depth("q1")], [1, 1]);
}

#[test]
fn a_spilled_delivery_is_not_auto_acknowledged_before_it_is_written() {
    let broker = broker();
    let consumer = stalled(&broker, "auto");
    await_spills(&broker, 1);
    drop(consumer);
    expect_bodies(&broker, 1, SIZE);
}

#[test]
fn a_corrupted_spill_file_is_never_sent() {
    let broker = broker();
    let mut consumer = stalled(&broker, "auto");
    await_spills(&broker, 1);
    let file = File::options().write(true).open(&broker.spill_files()[0]).unwrap();
    file.write_all_at(b"!", file.metadata().unwrap().len() - 1000).unwrap();

    let mut received = Vec::new();
    std::io::copy(&mut consumer.stream, &mut received).unwrap();
    assert!(!received.contains(&b'!') && received.len() < SIZE);
    broker.wait_for_log("the disk did not give back what was written");
    expect_bodies(&broker, 1, SIZE);
}

#[test]
fn a_delivery_that_cannot_be_spilled_stays_in_memory_and_is_counted() {
    let broker = Broker::with_settings("[limits]\nmemory = '90 MiB'");
    send_by_stomp(&broker, 0, SIZE);
    let (mut consumer, elsewhere) =
        (stalled_on(&broker, "q", "client"), broker.data_dir().with_file_name("elsewhere"));
    eventually("the message is delivered", || broker.json("/api/queues/q")["unacknowledged"] == 1);
    fs::rename(broker.data_dir(), &elsewhere).unwrap();
    // The room for five partial messages makes the memory too crowded for the delivery.
    let _partial = [(); 5].map(|()| {
        let mut sender = Stomp::connect(&broker);
        sender.write_bytes(
            [b"SEND\ndestination:q\ncontent-length:3000000\n\n", &[0; 400_000][..]].concat(),
        );
        sender
    });
    broker.wait_for_log("a half-sent message has to stay in memory");
    assert!(broker.statistic("memory_used") >= SIZE);
    fs::rename(&elsewhere, broker.data_dir()).unwrap();
    assert!(consumer.texts(1) == [body(0, SIZE)]);
}

#[test]
fn under_a_disk_alarm_stalled_consumers_are_disconnected_before_they_starve_others() {
    let mut broker = broker();
    let mut producer = Stomp::connect(&broker);
    (0..3).for_each(|n| producer.send(&format!("q{n}"), &[], body(n, SIZE)));
    producer.send("q", &[], body(0, MIB));
    let file = broker.data_dir().with_file_name("settings.toml");
    let settings = fs::read_to_string(&file).unwrap();
    fs::write(file, settings.replace("[limits]", "[limits]\ndisk_free = '1000 TiB'")).unwrap();
    broker.stop_and_restart();

    let _stalled = [0, 1, 2].map(|n| stalled_on(&broker, &format!("q{n}"), "client"));
    eventually("the stalled deliveries fill memory", || {
        broker.statistic("memory_used") >= 2 * SIZE
    });
    expect_bodies(&broker, 1, MIB);
    broker.wait_for_log("the client has stopped reading");
    assert!(broker.spill_files().is_empty());
    assert_eq!([0, 1, 2].map(|n| broker.depth(&format!("q{n}"))), [1; 3]);
}
