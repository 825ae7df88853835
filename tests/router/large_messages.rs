//! Tests of messages that are large relative to the memory limit, and of senders that stop halfway.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;

use ferrymq_amqp::codec::{Attach, Outcome, Transfer, condition};
use rustix::process::Signal;

use crate::common::{Broker, Stomp, eventually};
use crate::peer::{Peer, SENDER, assert_rejected, text};

pub(crate) const MIB: usize = 1 << 20;

/// Returns text that is different for each `n`, and in which any misplaced chunk is detectable.
pub(crate) fn body(n: usize, size: usize) -> String {
    let filler = "x".repeat(1000);
    let mut body: String = (0..size / 1000 + 1).map(|at| format!("{n}:{at}:{filler}")).collect();
    body.truncate(size);
    body
}

/// Encodes a `SEND` to `q` that asks for a receipt. It has a `content-length` if `n` is odd.
fn frame(n: usize, size: usize) -> Vec<u8> {
    let length = ("content-length", &*size.to_string());
    let headers = [("destination", "q"), ("receipt", "large"), length];
    Stomp::encode("SEND", &headers[..2 + n % 2], body(n, size))
}

/// Connects an AMQP client with `links` senders to `q`, whose handles start at zero.
fn amqp_sender(broker: &Broker, links: u32) -> Peer {
    let mut peer = Peer::new(broker);
    for handle in 0..links {
        peer.producer(Attach { handle, ..Attach::sender(&handle.to_string(), "q") });
    }
    peer
}

/// Starts a message of `size` bytes on each link, with their frames interleaved. Returns the
/// transfers, whose empty last frames the caller must send.
fn start_transfers(peer: &mut Peer, numbers: &[usize], size: usize) -> Vec<Transfer<'static>> {
    let messages: Vec<_> = numbers.iter().map(|n| text(&body(*n, size))).collect();
    let transfers: Vec<_> = (0..numbers.len() as u32).map(|link| peer.delivery(link)).collect();
    for piece in 0..messages[0].len().div_ceil(100_000) {
        for (transfer, message) in transfers.iter().zip(&messages) {
            let piece = message.chunks(100_000).nth(piece).unwrap();
            peer.transfer(&Transfer { more: true, ..transfer.clone() }, piece);
        }
    }
    transfers
}

fn send_by_amqp(broker: &Broker, numbers: &[usize], size: usize) {
    let mut peer = amqp_sender(broker, numbers.len() as u32);
    let transfers = start_transfers(&mut peer, numbers, size);
    transfers.iter().for_each(|last| peer.transfer(last, &[]));
    let mut unanswered = numbers.len() as u32;
    while unanswered > 0 {
        let answer = peer.disposition();
        assert_eq!(answer.state, Some(Outcome::Accepted.into()));
        unanswered -= answer.last.map_or(1, |last| last.wrapping_sub(answer.first) + 1);
    }
}

pub(crate) fn send_by_stomp(broker: &Broker, n: usize, size: usize) {
    let mut client = Stomp::connect(broker);
    client.write_bytes(frame(n, size));
    client.expect("RECEIPT");
}

/// Consumes the messages numbered below `count`, in any order.
pub(crate) fn expect_bodies(broker: &Broker, count: usize, size: usize) {
    let mut consumer = Stomp::consumer(broker, "q", &[("ack", "auto")]);
    let mut numbers: Vec<usize> = (0..count)
        .map(|_| {
            let message = consumer.receive();
            let n = message.text().split_once(':').unwrap().0.parse().unwrap();
            assert!(message.text() == body(n, size), "message {n} was altered");
            n
        })
        .collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..count));
}

/// Sends twelve messages at once: six over STOMP, and three on each of two AMQP connections.
fn send_a_dozen(broker: &Broker, size: usize) {
    thread::scope(|scope| {
        for n in 0..6 {
            scope.spawn(move || send_by_stomp(broker, n, size));
        }
        for numbers in [[6, 7, 8], [9, 10, 11]] {
            scope.spawn(move || send_by_amqp(broker, &numbers, size));
        }
    });
}

pub(crate) fn holds_under_a_mebibyte(broker: &Broker) -> bool {
    broker.statistic("memory_used") < 1 << 20
}

#[test]
fn concurrent_large_messages_keep_memory_near_the_limit() {
    let broker = Broker::with_settings("[limits]\nmemory = '36 MiB'");
    let idle = broker.resident_bytes();
    send_a_dozen(&broker, 14 * MIB);
    let growth = broker.peak_resident_bytes() - idle;
    assert!(growth < 72 * MIB, "168 MiB of messages took {} MiB", growth / MIB);
    expect_bodies(&broker, 12, 14 * MIB);
}

#[test]
fn without_a_disk_large_messages_are_admitted_in_turn() {
    let broker = Broker::with_settings("in_memory = true\n[limits]\nmemory = '80 MiB'");
    thread::scope(|scope| {
        scope.spawn(|| expect_bodies(&broker, 12, 9 * MIB));
        send_a_dozen(&broker, 9 * MIB);
    });
}

#[test]
fn without_a_disk_or_a_consumer_a_large_message_is_refused_with_the_reason() {
    let settings = "in_memory = true\n[limits]\nmemory = '8 MiB'\nsend_wait = '200ms'";
    let broker = Broker::with_settings(settings);
    send_by_stomp(&broker, 0, 6 * MIB);
    let mut client = Stomp::connect(&broker);
    client.write_bytes(frame(1, 6 * MIB));
    let error = client.expect("ERROR");
    assert!(error.text().contains("memory limit of 8.0 MiB"), "{error:?}");
    assert_eq!(error.header("receipt-id"), Some("large"));
    expect_bodies(&broker, 1, 6 * MIB);
}

#[test]
fn a_message_larger_than_the_memory_limit_is_still_delivered() {
    for place in ["", "in_memory = true"] {
        let broker = Broker::with_settings(&format!("{place}\n[limits]\nmemory = '2 MiB'"));
        send_by_stomp(&broker, 0, 6 * MIB);
        expect_bodies(&broker, 1, 6 * MIB);
    }
}

#[test]
fn a_large_message_is_not_blocked_by_memory_that_its_own_connection_holds() {
    // Memory is filled either by the message's own last frame, or by two other unfinished messages.
    for (last_frame, begun) in [(100_000, 0), (0, 2)] {
        let broker = Broker::with_settings("[limits]\nmemory = '1 MiB'\nsend_wait = '1500ms'");
        let (mut peer, message) = (amqp_sender(&broker, 1 + begun), text(&body(0, MIB)));
        let (start, end) = message.split_at(message.len() - last_frame);
        let large = peer.delivery(0);
        for piece in start.chunks(100_000) {
            peer.transfer(&Transfer { more: true, ..large.clone() }, piece);
        }
        eventually("most of the message is on disk", || {
            broker.statistic("memory_used") < 256 << 10
        });
        for link in 1..=begun {
            let other = Transfer { more: true, ..peer.delivery(link) };
            peer.transfer(&other, &message[..40_000]);
        }
        peer.transfer(&large, end);
        assert_eq!(peer.disposition().state, Some(Outcome::Accepted.into()));
        expect_bodies(&broker, 1, MIB);
    }
}

#[test]
fn stalled_senders_hold_no_memory_and_block_no_other_sender() {
    let broker = Broker::with_settings("[limits]\nmemory = '26 MiB'");
    let stalled = [(0, 9 * MIB), (1, 3 * MIB)].map(|(n, sent)| {
        let (mut client, mut start) = (Stomp::connect(&broker), frame(n, 10 * MIB));
        let rest = start.split_off(sent);
        client.write_bytes(start);
        (client, rest)
    });
    let mut peer = amqp_sender(&broker, 1);
    let transfers = start_transfers(&mut peer, &[2], 10 * MIB);
    eventually("the partial messages are on disk", || holds_under_a_mebibyte(&broker));

    send_by_stomp(&broker, 3, 10 * MIB);
    for (mut client, rest) in stalled {
        client.write_bytes(rest);
        client.expect("RECEIPT");
    }
    peer.transfer(&transfers[0], &[]);
    assert_eq!(peer.disposition().state, Some(Outcome::Accepted.into()));
    expect_bodies(&broker, 4, 10 * MIB);
}

#[test]
fn the_memory_of_an_abandoned_message_is_released() {
    let broker = Broker::with_settings("in_memory = true");
    let mut client = Stomp::connect(&broker);
    client.write_bytes(&frame(0, 6 * MIB)[..5 * MIB]);
    eventually("the partial message counts toward memory", || {
        broker.statistic("memory_used") >= 5 * MIB
    });
    drop(client);
    eventually("the memory is released", || holds_under_a_mebibyte(&broker));

    let mut peer = amqp_sender(&broker, 1);
    let transfer = start_transfers(&mut peer, &[0], 5 * MIB).remove(0);
    eventually("the partial message counts toward memory", || {
        broker.statistic("memory_used") >= 5 * MIB
    });
    peer.transfer(&Transfer { aborted: true, ..transfer }, &[]);
    eventually("the memory is released", || holds_under_a_mebibyte(&broker));
}

#[test]
fn frames_after_a_large_message_keep_their_order_when_the_client_closes_at_once() {
    let mut broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    let sizes = [6 * MIB, 10, 5 * MIB, 10];
    let send = |size| Stomp::encode("SEND", &[("destination", "q")], body(0, size));
    client.write_bytes(sizes.map(send).concat());
    client.stream.get_ref().shutdown(Shutdown::Both).unwrap();
    broker.wait_for_log("closed its socket");
    assert!(broker.stop_with(Signal::TERM).success());
    broker.restart();
    let mut consumer = Stomp::consumer(&broker, "q", &[("ack", "auto")]);
    assert!(consumer.texts(4) == sizes.map(|size| body(0, size)));
}

#[test]
fn a_failure_to_create_a_spool_file_refuses_only_that_message() {
    let broker = Broker::start();
    let elsewhere = broker.data_dir().with_file_name("elsewhere");
    let (mut client, mut peer) = (Stomp::connect(&broker), amqp_sender(&broker, 1));
    fs::rename(broker.data_dir(), &elsewhere).unwrap();
    client.write_bytes(frame(0, 6 * MIB));
    let error = client.expect("ERROR");
    assert!(error.text().contains("cannot keep a large message"), "{error:?}");
    let transfers = start_transfers(&mut peer, &[0], 6 * MIB);
    peer.transfer(&transfers[0], &[]);
    let state = peer.disposition().state.unwrap();
    assert_rejected(state, condition::RESOURCE_LIMIT_EXCEEDED, "No such file");

    fs::rename(&elsewhere, broker.data_dir()).unwrap();
    assert_eq!(peer.round_trip(SENDER, None, &text(&body(0, 100))), Outcome::Accepted.into());
    expect_bodies(&broker, 1, 100);
}

#[test]
fn unfinished_messages_per_connection_are_limited() {
    let broker = Broker::start();
    let mut peer = amqp_sender(&broker, 1025);
    let transfers = start_transfers(&mut peer, &[0; 1025], 10);
    peer.transfer(&transfers[1024], &[]);
    let state = peer.disposition().state.unwrap();
    assert_rejected(state, condition::RESOURCE_LIMIT_EXCEEDED, "1024 messages at once");
    peer.transfer(&transfers[1023], &[]);
    assert_eq!(peer.disposition().state, Some(Outcome::Accepted.into()));
}

#[test]
fn under_a_disk_alarm_a_sender_gets_heart_beats_and_then_a_refusal() {
    let broker = Broker::with_settings("[limits]\ndisk_free = '1000 TiB'\nsend_wait = '3s'");
    let mut client = Stomp::connect_with(&broker, &[("heart-beat", "500,500")]);
    let mut socket = client.stream.get_ref().try_clone().unwrap();
    let sending = thread::spawn(move || socket.write_all(&frame(0, 6 * MIB)).unwrap());
    // The first newline may be the end of the `CONNECTED` frame.
    let mut beats = [0; 3];
    client.stream.read_exact(&mut beats).unwrap();
    assert_eq!(&beats, b"\n\n\n");
    broker.wait_for_log("producers are waiting");
    let error = client.expect("ERROR");
    assert!(error.text().contains("disk has less than"), "{error:?}");
    sending.join().unwrap();
}
