//! Tests of the order of receipts and errors, and of acknowledgements.

use ferrymq_jms::{CloseReason, Condition, Connection, Event, Outcome, Phase, RequestId};
use ferrymq_stomp::Dialect;
use ferrymq_stomp::frame::Version;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::peer::{Peer, Reply};

fn summary(replies: &[Reply]) -> Vec<String> {
    let line =
        |reply: &Reply| format!("{} {}", reply.command.name(), reply.get("receipt-id").unwrap());
    replies.iter().map(line).collect()
}

fn sends(receipts: &[&str]) -> String {
    receipts.iter().map(|id| format!("SEND\ndestination:a\nreceipt:{id}\n\n\0")).collect()
}

#[test]
fn a_receipt_waits_for_its_confirmation() {
    let mut peer = Peer::new();
    assert_eq!(peer.write(sends(&["a", "bb", "c\\cc"]) + "DISCONNECT\nreceipt:d\n\n\0"), []);
    assert_eq!(
        summary(&peer.handle_event(Event::Confirmed(RequestId(2)))),
        ["RECEIPT a", "RECEIPT bb"]
    );
    assert_eq!(peer.connection.phase(), Phase::Closing);
    assert_eq!(
        summary(&peer.handle_event(Event::Confirmed(RequestId(4)))),
        ["RECEIPT c:c", "RECEIPT d"]
    );
    assert_eq!(peer.connection.phase(), Phase::Closed(&CloseReason::ClientClosed(None)));
}

#[test]
fn an_error_follows_the_receipts_of_earlier_frames_and_ends_the_input() {
    let mut peer = Peer::new();
    assert_eq!(peer.write(sends(&["a"]) + "SEND\nreceipt:b\n\n\0" + &sends(&["c"])), []);
    assert_eq!(
        summary(&peer.handle_event(Event::Confirmed(RequestId(1)))),
        ["RECEIPT a", "ERROR b"]
    );
    assert_eq!(peer.router.sent.len(), 1);
}

#[test]
fn no_receipt_follows_a_refused_send_unless_its_destination_is_gone() {
    let mut peer = Peer::new();
    peer.write(sends(&["a", "b", "c"]));
    let refused = |request_id, condition: Condition| {
        Event::Refused(RequestId(request_id), condition.because("no"))
    };
    assert_eq!(summary(&peer.handle_event(refused(1, Condition::Gone))), ["RECEIPT a"]);
    assert_eq!(summary(&peer.handle_event(refused(2, Condition::LimitExceeded))), ["ERROR b"]);
    assert_eq!(peer.handle_event(Event::Confirmed(RequestId(3))), []);
}

#[test]
fn only_an_ack_that_this_connection_gave_out_settles_anything() {
    let mut peer = Peer::new();
    let message = peer.send(&[("a", "b")], b"").unwrap();
    peer.receive("ack:client\n", &message);
    let ack = peer.deliver(1, &message).get("ack").unwrap().to_owned();
    let not_yet_given = format!("{ack}0");
    let of_another_session = ack.replacen(".7.", ".8.", 1);
    for id in [not_yet_given, of_another_session, "nonsense".into(), ack] {
        assert_eq!(peer.write(format!("NACK\nid:{id}\n\n\0")), []);
    }
    assert_eq!(peer.router.settled, [(0..2, Outcome::Failed)]);
}

fn frame() -> impl Strategy<Value = String> {
    let words = |text: &'static str| prop::sample::select(text.split(' ').collect::<Vec<_>>());
    let command = words("SEND SEND SUBSCRIBE UNSUBSCRIBE ACK NACK BEGIN COMMIT ABORT");
    let name = words(
        "destination id receipt transaction reply-to expiration priority property-types n \
         property. body-type body-format transformation x-delay durable auto-delete browser",
    );
    let value = words(
        " é 0 -1 18446744073709551615 true false /temp-queue/x /topic/a.* a,b t\\c\\cq n=int \
         %ff=null map object typed-json jms-map-xml",
    );
    let lines = prop::collection::vec((name, value).prop_map(|(n, v)| format!("{n}:{v}\n")), 0..4);
    (command, lines, words(" {} [1] <map/> <map><entry>")).prop_map(|(command, lines, body)| {
        format!("{command}\n{}destination:a\nid:0\n\n{body}\0", lines.concat())
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 2000,
        ..Default::default()
    })]

    #[test]
    fn whatever_a_connection_accepts_can_be_delivered(
        frames in prop::collection::vec(frame(), 1..4),
        version in prop::sample::select(&Version::ALL[..]),
        dialect in prop::sample::select(&[Dialect::Artemis, Dialect::RabbitMq][..]),
    ) {
        let mut peer = Peer::with_dialect(version, dialect);
        peer.write(frames.concat());
        for message in &peer.router.sent {
            prop_assert_eq!(Peer::new().receive("", message).body.len(), {
                let frame = message.encoded();
                frame.len() - 3 - frame.windows(2).position(|pair| pair == b"\n\n").unwrap()
            });
            let typed = Peer::new().receive("body-format:typed-json\n", message);
            let relayed = Peer::new().send(&typed.headers, &typed.body).unwrap();
            prop_assert_eq!(relayed.body(), message.body());
        }
    }
}
