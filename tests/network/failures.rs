//! Tests of broken links and crashed nodes, which account for every message.

use crate::common::*;
use crate::fixture::*;

const Q: &str = "/queue/q";

#[test]
fn an_unconfirmed_forwarded_message_is_not_delivered_locally_and_arrives_once() {
    // Either the message itself is lost in transit, or only its confirmation is.
    for (has_arrived, crashes) in [(false, false), (true, false), (false, true), (true, true)] {
        let [mut a, mut b] = chain();
        let mut remote = Stomp::consumer(&b, Q, &[]);
        Stomp::connect(&a).send(Q, &[], "the demand is known");
        let first = remote.receive();
        remote.ack(&first);
        a.await_peer_status("b", "sent", 1);
        a.proxy.discard(true, !has_arrived);
        Stomp::connect(&a).send(Q, &[], "in doubt");
        a.await_peer_status("b", "waiting_messages", 1);
        if has_arrived {
            let message = remote.receive();
            remote.ack(&message);
        }
        partition(&a, &b);
        a.proxy.close_connections();
        remote.disconnect();
        if crashes {
            a.crash_and_restart();
            b.crash_and_restart();
        }
        let mut local = Stomp::consumer(&a, Q, &[]);
        local.expect_silence();
        local.disconnect();

        heal(&[&a, &b]);
        a.await_peer_status("b", "waiting_messages", 0);
        assert_eq!((a.depth("q"), b.depth("q")), (0, u64::from(!has_arrived)));
    }
}

#[test]
fn sequence_numbers_lost_in_a_crash_are_not_reused() {
    let [mut a, b] = chain();
    let mut consumer = Stomp::consumer(&b, Q, &[]);
    for text in ["one", "two"] {
        Stomp::connect(&a).send("/queue/q@b", &[("persistent", "false")], text);
        assert_eq!(consumer.texts(1), [text]);
        a.crash_and_restart();
    }
    a.kill();
    std::fs::remove_dir_all(a.data_dir()).unwrap();
    a.restart();
    a.await_peer_status("b", "linked", true);
    Stomp::connect(&a).send("/queue/q@b", &[], "from a new store");
    assert_eq!(consumer.texts(1), ["from a new store"]);
}

/// Alternates between killing a node and partitioning two, under load. `FERRYMQ_NETWORK_ROUNDS`
/// sets the number of rounds.
fn inject_faults(nodes: &mut [Node; 3], traffic: &Traffic) {
    let rounds = std::env::var("FERRYMQ_NETWORK_ROUNDS").map_or(6, |text| text.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(8);
    for round in 0..rounds {
        traffic.await_deliveries(300);
        let (one, other) = (round / 2 % 3, (round / 2 + random.usize(1..3)) % 3);
        if round % 2 == 0 {
            nodes[one].kill();
            traffic.await_sends(random.usize(..200));
            nodes[one].restart();
        } else {
            partition(&nodes[one], &nodes[other]);
            traffic.await_sends(random.usize(..200));
        }
        heal(&nodes.each_ref());
    }
    traffic.await_deliveries(300);
}

fn assert_no_loss_or_duplicates(nodes: &[Node; 3], traffic: Traffic) {
    let is_drained = |node: &Node| {
        let peers = node.json("/api/network")["nodes"].take();
        peers.as_array().unwrap().iter().all(|peer| peer["waiting_messages"] == 0)
            && node.json("/api/overview")["messages"] == 0
    };
    for (n, counts) in traffic.finish(|| nodes.iter().all(is_drained)) {
        assert!(
            counts.unmarked <= 1 && counts.settled <= 1,
            "message {n} was repeated: {counts:?}"
        );
    }
}

#[test]
fn a_queue_on_three_nodes_loses_and_repeats_nothing() {
    let mut nodes = chain();
    let mut traffic = Traffic::default();
    let [a, b, c] = nodes.each_ref().map(|node: &Node| node.proxy.address);
    traffic.consume(b, Q, "all");
    traffic.consume(c, Q, "all");
    traffic.produce(a, Q);
    traffic.produce(b, Q);
    traffic.produce(c, "/queue/q@a");
    inject_faults(&mut nodes, &traffic);
    assert_no_loss_or_duplicates(&nodes, traffic);
}

#[test]
fn a_topic_on_three_nodes_loses_and_repeats_nothing() {
    let mut nodes = chain();
    let mut traffic = Traffic::default();
    for node in &nodes {
        traffic.consume(node.proxy.address, "/topic/t", node.name);
    }
    for node in &nodes {
        let others = nodes.iter().filter(|other| other.name != node.name);
        others.for_each(|other| node.await_peer_status(other.name, "subscriptions", 1));
    }
    nodes.iter().for_each(|node| traffic.produce(node.proxy.address, "/topic/t"));
    inject_faults(&mut nodes, &traffic);
    assert_no_loss_or_duplicates(&nodes, traffic);
}
