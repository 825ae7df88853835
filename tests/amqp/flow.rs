//! Tests of AMQP session windows, link credit, settlement and heart-beats.

use std::time::Duration;

use ferrymq_amqp::codec::*;
use ferrymq_amqp::message::Header;

use crate::common::Broker;
use crate::peer::{Peer, RECEIVER, SENDER, assert_error, next, text};

fn queue() -> Attach {
    Attach::receiver("in", "q")
}

#[test]
fn a_closed_session_window_stops_transfers_even_within_a_message() {
    let broker = Broker::start();
    let long = "x".repeat(1500);
    Peer::filled(&broker, "q", &[&long, "next"]);
    let mut peer = Peer::with(&broker, Open { max_frame_size: 512, ..Open::default() });
    peer.window = 1;
    peer.consumer(queue(), 2);
    let mut joined = Vec::new();
    loop {
        let (Performative::Transfer(Transfer { more, .. }), piece) = peer.next() else { panic!() };
        assert!(piece.len() < 512);
        joined.extend_from_slice(piece);
        // If the broker had sent another transfer, that transfer would arrive before this echo.
        peer.window = 0;
        peer.flow(Flow { echo: true, ..Flow::default() });
        assert_eq!(next!(peer, Flow).next_outgoing_id, peer.frames_received);
        peer.window = 1;
        peer.flow(Flow::default());
        if !more {
            break;
        }
    }
    assert_eq!(joined, text(&long));
    assert_eq!(peer.receive().text, "next");
}

#[test]
fn presettled_deliveries_blocked_by_the_session_window_are_requeued_on_detach() {
    let broker = Broker::start();
    let long = "x".repeat(1500);
    let mut other = Peer::filled(&broker, "q", &[&long, "next"]);
    let mut peer = Peer::with(&broker, Open { max_frame_size: 512, ..Open::default() });
    peer.window = 1;
    peer.consumer(Attach { snd_settle_mode: SenderSettleMode::Settled, ..queue() }, 10);
    assert!(next!(peer, Transfer).more);
    peer.detach(RECEIVER, true);
    other.consumer(queue(), 10);
    assert_eq!(other.texts(2), [&long, "next"]);
}

#[test]
fn a_message_that_expires_while_the_session_window_is_closed_is_not_delivered() {
    let broker = Broker::start();
    let mut producer = Peer::filled(&broker, "q", &[]);
    let mut peer = Peer::new(&broker);
    peer.window = 0;
    peer.consumer(queue(), 2);
    let mut brief = Vec::new();
    Header { ttl: Some(200), ..Header::default() }.encode(&mut brief);
    producer.round_trip(SENDER, None, &[brief, text("stale")].concat());
    producer.send("fresh");
    std::thread::sleep(Duration::from_millis(250));
    peer.window = 10;
    peer.flow(Flow::default());
    assert_eq!(peer.receive().text, "fresh");
    assert_eq!(broker.statistic("counts/expired"), 1);
}

#[test]
fn a_message_over_a_consumers_own_limit_closes_its_link_and_is_kept() {
    let broker = Broker::start();
    let long = "x".repeat(200);
    let mut other = Peer::filled(&broker, "q", &["short", &long, "next"]);
    let mut peer = Peer::new(&broker);
    let limited = Attach { max_message_size: Some(text("short").len() as u64), ..queue() };
    peer.consumer(Attach { snd_settle_mode: SenderSettleMode::Settled, ..limited }, 10);
    assert_eq!(peer.receive().text, "short");
    assert_error(next!(peer, Detach).error, condition::MESSAGE_SIZE_EXCEEDED, "max-message-size");
    other.consumer(Attach { max_message_size: Some(0), ..queue() }, 10);
    let (large, next) = (other.receive(), other.receive());
    assert_eq!((large.text, large.delivery_count), (long, 1));
    assert_eq!((&*next.text, next.delivery_count), ("next", 0));
}

#[test]
fn a_resumed_delivery_is_not_stored_again() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &["once"]);
    let again = Transfer { resume: true, ..peer.delivery(SENDER) };
    peer.transfer(&again, &text("once"));
    assert_error(next!(peer, Detach).error, condition::NOT_IMPLEMENTED, "resumed");
    assert_eq!(broker.depth("q"), 1);
}

#[test]
fn a_frame_above_the_highest_channel_is_a_framing_error() {
    let broker = Broker::with_settings("[limits]\nsessions = 4");
    for (channel, condition) in [(3, condition::ILLEGAL_STATE), (4, condition::FRAMING_ERROR)] {
        let (mut peer, mut end) = (Peer::new(&broker), Vec::new());
        frame::write(frame::AMQP, channel, &End::default(), 0, &mut end);
        peer.write(&end);
        assert_error(next!(peer, Close).error, condition, &format!("channel {channel}"));
    }
}

#[test]
fn credit_counts_from_the_receivers_delivery_count() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &["a", "b", "c", "d"]);
    peer.consumer(queue(), 2);
    assert_eq!(peer.texts(2), ["a", "b"]);
    // This flow is written as if "a" and "b" were still in flight, so it allows one more delivery.
    peer.grant(0, 3, false);
    assert_eq!(peer.receive().text, "c");
    peer.flow(Flow { handle: Some(RECEIVER), echo: true, ..Flow::default() });
    let echo = next!(peer, Flow);
    assert_eq!((echo.delivery_count, echo.link_credit), (Some(3), Some(0)));
    assert_eq!(echo.next_incoming_id, Some(1));
}

#[test]
fn a_drain_delivers_waiting_messages_and_uses_up_credit_across_counter_wraparound() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &[]);
    peer.consumer(queue(), 0);
    let mut count = 0u32;
    for credit in [1, 2_000_000_000, 2_000_000_000, 2_000_000_000, 5] {
        peer.send("only");
        peer.grant(count, credit, true);
        assert_eq!(peer.receive().text, "only");
        count = count.wrapping_add(credit);
        let flow = next!(peer, Flow);
        assert_eq!(
            (flow.delivery_count, flow.link_credit, flow.drain),
            (Some(count), Some(0), true)
        );
    }
}

#[test]
fn disposition_ranges_are_split_where_delivery_ids_wrap_around() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &[]);
    let (mut batch, mut ids) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        let (transfer, message) = (peer.delivery(SENDER), text("m"));
        frame::write(frame::AMQP, 0, &transfer, message.len(), &mut batch);
        batch.extend(message);
    }
    peer.write(&batch);
    while ids.len() < 6 {
        let Disposition { first, last, .. } = peer.disposition();
        ids.extend(first..=last.unwrap_or(first));
    }
    assert_eq!(ids, [u32::MAX - 2, u32::MAX - 1, u32::MAX, 0, 1, 2]);
}

#[test]
fn an_aborted_delivery_is_discarded_without_affecting_another_link() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &[]);
    peer.producer(Attach { handle: 2, ..Attach::sender("second", "q") });
    let message = text("kept whole");
    for handle in [SENDER, 2] {
        let first = Transfer { more: true, ..peer.delivery(handle) };
        peer.transfer(&first, &message[..6]);
    }
    peer.transfer(&Transfer { handle: SENDER, aborted: true, ..Transfer::default() }, b"junk");
    peer.transfer(&Transfer { handle: 2, ..Transfer::default() }, &message[6..]);
    assert_eq!(peer.disposition().first, u32::MAX - 1);
    peer.send("after");
    peer.consumer(queue(), 10);
    assert_eq!(peer.texts(2), ["kept whole", "after"]);
    peer.expect_empty(2);
}

#[test]
fn settled_transfers_need_no_outcome_in_either_direction() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &[]);
    let settled = Transfer { settled: Some(true), ..peer.delivery(SENDER) };
    peer.transfer(&settled, &text("once"));
    peer.consumer(Attach { snd_settle_mode: SenderSettleMode::Settled, ..queue() }, 10);
    assert!(peer.receive().settled);
    peer.detach(RECEIVER, true);
    peer.consumer(queue(), 0);
    peer.expect_empty(0);
}

#[test]
fn receiver_settle_mode_second_works_in_both_directions() {
    let broker = Broker::start();
    let (mut peer, rcv_settle_mode) = (Peer::new(&broker), ReceiverSettleMode::Second);
    peer.producer(Attach { rcv_settle_mode, ..Attach::sender("out", "q") });
    let transfer = peer.delivery(SENDER);
    peer.transfer(&transfer, &text("m"));
    let outcome = peer.disposition();
    assert_eq!((outcome.settled, outcome.state), (false, Some(Outcome::Accepted.into())));

    peer.consumer(Attach { rcv_settle_mode, ..queue() }, 1);
    let id = peer.receive().id;
    peer.dispose(id, id, false, Some(Outcome::Accepted.into()));
    let answer = peer.disposition();
    assert_eq!((answer.role, answer.first, answer.settled), (Role::Sender, id, true));
}

#[test]
fn each_outcome_removes_requeues_or_dead_letters_the_message() {
    let modified = |delivery_failed, undeliverable_here| {
        Some(Outcome::Modified { delivery_failed, undeliverable_here })
    };
    let broker = Broker::start();
    // Each case has an outcome, the prefix of the queue that then holds the message, and the
    // message's delivery count there.
    for (index, (outcome, found)) in [
        (Some(Outcome::Accepted), None),
        (Some(Outcome::Released), Some(("", 0))),
        (modified(false, false), Some(("", 0))),
        (modified(true, false), Some(("", 1))),
        (modified(true, true), Some(("", 1))),
        (Some(Outcome::Rejected(None)), Some(("DLQ.", 0))),
        (None, Some(("", 1))),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("q{index}");
        let mut peer = Peer::filled(&broker, &name, &["m"]);
        let mut attach = Attach::receiver("in", &name);
        attach.source.as_mut().unwrap().default_outcome = modified(true, false);
        peer.consumer(attach, 1);
        let id = peer.receive().id;
        // The range of a disposition may include delivery ids that were never used.
        peer.dispose(id.wrapping_sub(5), id + 2_000_000_000, true, outcome.map(Into::into));
        peer.detach(RECEIVER, true);
        let (prefix, count) = found.unwrap_or_default();
        peer.consumer(Attach::receiver("in", &format!("{prefix}{name}")), found.is_some().into());
        if found.is_some() {
            assert_eq!(peer.receive().delivery_count, count, "case {index}");
        }
        peer.expect_empty(found.is_some().into());
    }
}

#[test]
fn only_a_lost_connection_raises_the_delivery_count_of_unsettled_messages() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &["m"]);
    peer.consumer(queue(), 1);
    peer.receive();
    peer.write_performative(&End::default());
    assert_eq!(next!(peer, End).error, None);
    peer.begin();
    peer.consumer(queue(), 1);
    assert_eq!(peer.receive().delivery_count, 0);
    drop(peer);
    let mut peer = Peer::new(&broker);
    peer.consumer(queue(), 1);
    assert_eq!(peer.receive().delivery_count, 1);
}

#[test]
fn a_peer_with_an_idle_time_out_gets_heart_beats() {
    let broker = Broker::start();
    let mut peer = Peer::with(&broker, Open { idle_time_out: Some(40), ..Open::default() });
    assert!((0..5).all(|_| peer.frame().body.is_empty()));
    peer.write(&frame::EMPTY);
    peer.write_performative(&Close::default());
    assert_eq!(next!(peer, Close).error, None);
    peer.expect_end_of_stream();
}
