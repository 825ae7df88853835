//! Tests of AMQP transactions: declaring, discharging, and transactional sends and outcomes.

use ferrymq_amqp::codec::*;
use ferrymq_amqp::message::write_value;

use crate::common::Broker;
use crate::peer::{Peer, RECEIVER, SENDER, assert_error, assert_rejected, next, text};

/// The handle of the link to the transaction coordinator.
const COORDINATOR: u32 = 2;

/// Returns a client that has sent `bodies` to `q` and has a link to the coordinator.
fn controller(broker: &Broker, bodies: &[&str]) -> Peer {
    attach_coordinator(Peer::filled(broker, "q", bodies))
}

fn attach_coordinator(mut peer: Peer) -> Peer {
    let target = Some(AnyTarget::Coordinator(Coordinator::default()));
    peer.producer(Attach { handle: COORDINATOR, target, ..Attach::sender("control", "") });
    peer
}

fn control(body: &impl Encode) -> Vec<u8> {
    let mut message = Vec::new();
    write_value(body, &mut message);
    message
}

fn declare(peer: &mut Peer) -> TxnId {
    match peer.round_trip(COORDINATOR, None, &control(&Declare::default())) {
        DeliveryState::Outcome(Outcome::Declared(id)) => id,
        other => panic!("{other:?}"),
    }
}

fn discharge(peer: &mut Peer, txn_id: TxnId, fail: bool) -> DeliveryState {
    peer.round_trip(COORDINATOR, None, &control(&Discharge { txn_id, fail: Some(fail) }))
}

fn accepted_in(id: TxnId) -> Option<DeliveryState> {
    Some(DeliveryState::Transactional(id, Some(Outcome::Accepted)))
}

#[test]
fn transactional_sends_are_delivered_only_after_a_commit() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &[]);
    let ids = ["rolled back", "committed", "abandoned"].map(|body| {
        let id = declare(&mut peer);
        assert_eq!(Some(peer.round_trip(SENDER, Some(id), &text(body))), accepted_in(id));
        id
    });
    assert_eq!(discharge(&mut peer, ids[0], true), Outcome::Accepted.into());
    assert_eq!(discharge(&mut peer, ids[1], false), Outcome::Accepted.into());
    assert_rejected(discharge(&mut peer, ids[1], false), condition::UNKNOWN_TRANSACTION, "id");
    peer.detach(COORDINATOR, true);
    assert_rejected(
        peer.round_trip(SENDER, Some(ids[2]), &text("late")),
        condition::UNKNOWN_TRANSACTION,
        "id",
    );
    peer.consumer(Attach::receiver("in", "q"), 10);
    assert_eq!(peer.receive().text, "committed");
    peer.expect_empty(1);
}

#[test]
fn a_malformed_send_fails_its_commit() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &[]);
    let id = declare(&mut peer);
    peer.round_trip(SENDER, Some(id), &text("good"));
    assert_rejected(
        peer.round_trip(SENDER, Some(id), &[0x01]),
        condition::DECODE_ERROR,
        "format code",
    );
    assert_rejected(
        discharge(&mut peer, id, false),
        condition::TRANSACTION_ROLLBACK,
        "format code",
    );
    peer.consumer(Attach::receiver("in", "q"), 0);
    peer.expect_empty(0);
}

#[test]
fn a_commit_before_the_last_frame_of_one_of_its_messages_rolls_back() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &[]);
    let [id, other] = [(); 2].map(|()| declare(&mut peer));
    peer.round_trip(SENDER, Some(id), &text("whole"));
    let state = Some(DeliveryState::Transactional(id, None));
    let first_frame = Transfer { state, more: true, ..peer.delivery(SENDER) };
    peer.transfer(&first_frame, &[]);
    assert_eq!(discharge(&mut peer, other, false), Outcome::Accepted.into());
    assert_rejected(discharge(&mut peer, id, false), condition::TRANSACTION_ROLLBACK, "last frame");
    assert_eq!(broker.depth("q"), 0);
}

#[test]
fn transactional_acquisition_closes_the_link_and_takes_nothing() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &["m"]);
    let properties = Fields(vec![("txn-id".into(), Encoded::new(&declare(&mut peer)))]);
    peer.consumer(Attach::receiver("in", "q"), 0);
    peer.flow(Flow { handle: Some(RECEIVER), link_credit: Some(1), properties, ..Flow::default() });
    assert_error(next!(peer, Detach).error, condition::NOT_IMPLEMENTED, "acquisition");
    assert_eq!(broker.depth("q"), 1);
}

#[test]
fn qpid_jms_gets_the_condition_that_it_reads_as_a_rollback() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nmax_messages = 1");
    for (product, condition) in
        [("other", condition::TRANSACTION_ROLLBACK), ("QpidJMS", condition::PRECONDITION_FAILED)]
    {
        let properties = Fields(vec![("product".into(), Encoded::new(&product))]);
        let mut peer =
            attach_coordinator(Peer::with(&broker, Open { properties, ..Open::default() }));
        peer.producer(Attach::sender("out", "q"));
        let id = declare(&mut peer);
        (0..2).for_each(|_| drop(peer.round_trip(SENDER, Some(id), &text("m"))));
        assert_rejected(discharge(&mut peer, id, false), condition, "/queue/q");
    }
}

#[test]
fn an_unsettled_outcome_stays_after_a_rollback_and_is_settled_by_a_commit() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &["m"]);
    peer.consumer(Attach::receiver("in", "q"), 10);
    let delivery = peer.receive().id;
    let id = declare(&mut peer);
    peer.dispose(delivery, delivery, false, accepted_in(id));
    discharge(&mut peer, id, true);
    peer.expect_empty(1);

    let txn_id = declare(&mut peer);
    peer.dispose(delivery, delivery, false, accepted_in(txn_id));
    let commit = peer.delivery(COORDINATOR);
    peer.transfer(&commit, &control(&Discharge { txn_id, fail: None }));
    let settled = peer.disposition();
    assert_eq!((settled.role, settled.first, settled.settled), (Role::Sender, delivery, true));
    assert_eq!(peer.disposition().state, Some(Outcome::Accepted.into()));
}

#[test]
fn a_rollback_redelivers_messages_settled_with_or_after_their_outcome() {
    for at_once in [true, false] {
        let broker = Broker::start();
        let mut peer = controller(&broker, &["m"]);
        peer.consumer(Attach::receiver("in", "q"), 1);
        let (delivery, id) = (peer.receive().id, declare(&mut peer));
        peer.dispose(delivery, delivery, at_once, accepted_in(id));
        peer.dispose(delivery, delivery, true, accepted_in(id));
        discharge(&mut peer, id, true);
        peer.grant(1, 1, false);
        assert_eq!(peer.receive().delivery_count, 1);
    }
}

#[test]
fn an_outcome_after_a_detach_fails_the_commit() {
    for (closed, settled) in [(false, true), (false, false), (true, true)] {
        let broker = Broker::start();
        let mut peer = controller(&broker, &["m"]);
        peer.consumer(Attach::receiver("in", "q"), 1);
        let (delivery, id) = (peer.receive().id, declare(&mut peer));
        peer.round_trip(SENDER, Some(id), &text("reply"));
        peer.detach(RECEIVER, closed);
        peer.dispose(delivery, delivery, settled, accepted_in(id));
        let answer = discharge(&mut peer, id, false);
        assert_rejected(answer, condition::TRANSACTION_ROLLBACK, "link had been detached");
        peer.consumer(Attach::receiver("in", "q"), 10);
        assert_eq!(peer.receive().text, "m");
        peer.expect_empty(1);
    }
}

#[test]
fn an_outcome_before_a_detach_is_applied_even_if_it_is_settled_afterwards() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &["accepted", "released"]);
    peer.consumer(Attach::receiver("in", "q"), 2);
    let (first, second, id) = (peer.receive().id, peer.receive().id, declare(&mut peer));
    peer.dispose(first, first, false, accepted_in(id));
    peer.detach(RECEIVER, false);
    peer.dispose(first, first, true, accepted_in(id));
    let released = DeliveryState::Transactional(id, Some(Outcome::Released));
    peer.dispose(second, second, true, Some(released));
    assert_eq!(discharge(&mut peer, id, false), Outcome::Accepted.into());
    peer.consumer(Attach::receiver("in", "q"), 10);
    assert_eq!(peer.receive().text, "released");
    peer.expect_empty(1);
}

#[test]
fn an_outcome_fails_the_commit_however_many_links_have_detached_since() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &["m"]);
    let deliveries = [(); 300].map(|()| {
        peer.consumer(Attach::receiver("in", "q"), 1);
        let delivery = peer.receive().id;
        peer.detach(RECEIVER, false);
        delivery
    });
    let id = declare(&mut peer);
    peer.dispose(deliveries[0], deliveries[0], true, accepted_in(id));
    assert_rejected(discharge(&mut peer, id, false), condition::TRANSACTION_ROLLBACK, "its link");
}

#[test]
fn a_delivery_belongs_to_the_first_transaction_that_gives_it_an_outcome() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &["m"]);
    peer.consumer(Attach::receiver("in", "q"), 1);
    let delivery = peer.receive().id;
    let [first, second] = [(); 2].map(|()| declare(&mut peer));
    peer.dispose(delivery, delivery, false, accepted_in(first));
    peer.dispose(delivery, delivery, false, accepted_in(second));
    let answer = discharge(&mut peer, second, false);
    assert_rejected(answer, condition::TRANSACTION_ROLLBACK, "already had an outcome");
}

#[test]
fn a_send_on_a_link_that_the_broker_has_closed_fails_the_commit() {
    let broker = Broker::start();
    let mut peer = controller(&broker, &[]);
    let malformed = Transfer { settled: Some(true), ..peer.delivery(SENDER) };
    peer.transfer(&malformed, &[0x01]);
    next!(peer, Detach);
    let id = declare(&mut peer);
    let state = Some(DeliveryState::Transactional(id, None));
    let late = Transfer { state, ..peer.delivery(SENDER) };
    peer.transfer(&late, &text("dropped"));
    let answer = discharge(&mut peer, id, false);
    assert_rejected(answer, condition::TRANSACTION_ROLLBACK, "link had been closed");
}
