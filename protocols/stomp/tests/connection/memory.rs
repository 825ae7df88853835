//! Tests that `state_size` follows what a client makes its connection hold, and that subscribers
//! share a converted body.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use ferrymq_jms::{
    Body, Connection as _, Event, Fields, Format, IncomingMessage, Layout, Limits, Message,
    Property, Refusal, RequestId, Timestamp,
};
use ferrymq_stomp::Dialect;
use ferrymq_stomp::frame::Version;

use crate::peer::Peer;

const IDLE: usize = 4096;

/// Writes the frame that `frame` returns for each number below `count`, and returns the new size.
fn size_after(peer: &mut Peer, count: usize, frame: impl Fn(usize) -> String) -> usize {
    assert_eq!(peer.write((0..count).map(frame).collect::<String>()), []);
    peer.connection.state_size()
}

#[test]
fn subscriptions_count_until_they_are_removed() {
    let mut peer = Peer::new();
    let subscribe = |n| format!("SUBSCRIBE\nid:{n}\nack:client\ndestination:/queue/q{n}\n\n\0");
    let each = size_after(&mut peer, 1000, subscribe) / 1000;
    assert!((200..500).contains(&each), "{each}");
    assert!(size_after(&mut peer, 1000, |n| format!("UNSUBSCRIBE\nid:{n}\n\n\0")) < IDLE);
}

#[test]
fn unsubscribing_by_destination_removes_only_its_subscriptions() {
    let mut peer = Peer::with_dialect(Version::V1_0, Dialect::Default);
    let subscribe = |n| format!("SUBSCRIBE\nid:{n}\ndestination:/queue/q{}\n\n\0", n % 2);
    let all = size_after(&mut peer, 1000, subscribe);
    let unsubscribe = |n| format!("UNSUBSCRIBE\ndestination:/queue/q{n}\n\n\0");
    let half = size_after(&mut peer, 1, unsubscribe);
    assert!((all / 2..all * 3 / 4).contains(&half), "{half} of {all}");
    assert!(size_after(&mut peer, 2, unsubscribe) < IDLE);
}

#[test]
fn transactions_and_receipts_count_while_they_are_pending() {
    let (mut peer, name) = (Peer::new(), "x".repeat(200));
    let begin = |n| format!("BEGIN\ntransaction:{name}{n}\n\n\0");
    assert!(size_after(&mut peer, 100, begin) > 100 * 200);
    let abort = |n| format!("ABORT\ntransaction:{name}{n}\nreceipt:{name}{name}\n\n\0");
    assert!(size_after(&mut peer, 100, abort) > 100 * 400);
    assert_eq!(peer.handle_event(Event::Confirmed(RequestId(u64::MAX))).len(), 100);
    assert!(peer.connection.state_size() < IDLE);
}

/// A format whose bodies have to be joined, as those of an AMQP message with several sections do.
/// It counts the copies that it makes.
struct SplitFormat(AtomicUsize);

impl Format for SplitFormat {
    fn tag(&self) -> u8 {
        0
    }

    fn protocol(&self) -> &'static str {
        "stomp"
    }

    fn validate(&self, _: Bytes, _: &Limits, _: Timestamp) -> Result<IncomingMessage, Refusal> {
        unreachable!("this test neither imports nor relays a message")
    }

    fn layout(&self, _: &[u8]) -> Option<Layout> {
        None
    }

    fn fields<'a>(&self, _: &'a Message) -> Fields<'a> {
        Fields::default()
    }

    fn properties<'a>(&self, _: &'a Message, _: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>) {}

    fn body<'a>(&self, message: &'a Message) -> Body<'a> {
        self.0.fetch_add(1, Relaxed);
        Body::Text(message.encoded().to_vec().into())
    }
}

#[test]
fn a_large_body_is_joined_once_for_all_subscribers() {
    static FORMAT: SplitFormat = SplitFormat(AtomicUsize::new(0));
    let (mut peer, encoded) = (Peer::new(), Bytes::from(vec![b'x'; 100_000]));
    let text = peer.send(&[("body-type", "text")], b"").unwrap();
    let incoming = IncomingMessage { format: &FORMAT, encoded, ..text.incoming().clone() };
    let message = Message::new(incoming, text.metadata().clone(), Arc::new(()));
    for _ in 0..3 {
        assert!(peer.receive("", &message).body == **message.encoded());
    }
    assert_eq!(FORMAT.0.load(Relaxed), 1);
}

#[test]
fn the_copies_for_a_composite_still_share_their_bytes_outside_the_read_buffer() {
    use ferrymq_jms::{Destination, Kind, Limits, Message, MessageId, Metadata, Timestamp};

    let (frame, arrived) = (bytes::Bytes::from_static(b"SEND\n\nbody\0"), Timestamp::MIN);
    let incoming = ferrymq_stomp::read_send(frame.clone(), &Limits::default(), arrived).unwrap();
    let metadata = |serial| {
        let destination = Destination::new(Kind::Queue, format!("q{serial}"));
        Metadata { id: MessageId { epoch: 1, serial }, arrived, destination }
    };
    let first = Message::new(incoming.clone(), metadata(0), std::sync::Arc::new(()));
    let [second, third] = [1, 2].map(|serial| first.derive(incoming.clone(), metadata(serial)));

    let moved = [second, first, third].map(|message| message.unpinned());
    assert_eq!(moved.each_ref().map(|message| message.metadata().id.serial), [1, 0, 2]);
    let addresses = moved.each_ref().map(|message| message.encoded().as_ptr());
    assert!(addresses[0] != frame.as_ptr() && addresses == [addresses[0]; 3]);
}
