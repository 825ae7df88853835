//! Tests of the quotas that an operator sets for each user.

use crate::common::{Broker, Frame, Headers, KIB, Stomp, Users, eventually, login};

/// A broker on which `ann` has a quota, and `bob` has none.
struct Tenants {
    broker: Broker,
    _users: Users,
}

impl Tenants {
    fn with_quota(quota: &str) -> Self {
        Self::with_settings(&format!("[quotas.ann]\n{quota}"))
    }

    fn with_settings(settings: &str) -> Self {
        let users = Users::of(&[&["ann", "--admin"], &["bob", "--admin"]]);
        Self { broker: Broker::with_settings(&(users.setting() + settings)), _users: users }
    }

    fn connect(&self, user: &str) -> Stomp {
        Stomp::connect_with(&self.broker, &login(user))
    }

    /// Logs in, and returns the client with the broker's answer.
    fn try_connect(&self, user: &str) -> (Stomp, Frame) {
        let mut client = Stomp::dial(&self.broker);
        client.write("CONNECT", &[&login(user)[..], &[("accept-version", "1.2")]].concat(), "");
        let answer = client.read().unwrap();
        (client, answer)
    }

    /// Sends 100 KiB on a new connection, and returns the broker's answer.
    fn try_send(&self, user: &str, destination: &str, headers: Headers) -> Frame {
        let headers = [headers, &[("destination", destination)]].concat();
        self.connect(user).round_trip("SEND", &headers, "x".repeat(100 * KIB))
    }

    /// Sends until the quota of 1 MiB refuses a message, and returns how many were confirmed.
    fn fill(&self, client: &mut Stomp, destination: &str, headers: Headers) -> usize {
        let headers = [headers, &[("destination", destination)]].concat();
        let answers = (0..30).map(|_| client.round_trip("SEND", &headers, "x".repeat(100 * KIB)));
        let (count, refusal) = answers.enumerate().find(|(_, it)| it.command == "ERROR").unwrap();
        assert_refused(&refusal, "stored messages (1.0 MiB)");
        count
    }
}

#[track_caller]
fn assert_refused(answer: &Frame, quota: &str) {
    let reason = format!("the user \"ann\" has reached the quota on {quota}");
    assert!(answer.command == "ERROR" && answer.text().contains(&reason), "{answer:?}");
}

#[test]
fn connections_are_capped_for_one_user_until_one_closes() {
    let tenants = Tenants::with_quota("connections = 2");
    let [first, _second] = ["ann"; 2].map(|user| tenants.connect(user));
    assert_refused(&tenants.try_connect("ann").1, "connections (2)");
    let _others = ["bob"; 3].map(|user| tenants.connect(user));
    drop(first);
    eventually("ann may connect again", || tenants.try_connect("ann").1.command == "CONNECTED");
}

#[test]
fn the_default_quota_applies_to_each_user_who_has_none() {
    let tenants =
        Tenants::with_settings("[quotas.'*']\nconnections = 1\n[quotas.bob]\nconnections = 2");
    let _clients = ["ann", "bob", "bob"].map(|user| tenants.connect(user));
    assert_refused(&tenants.try_connect("ann").1, "connections (1)");
}

#[test]
fn a_quota_for_a_misspelt_user_is_reported() {
    let broker = Tenants::with_settings("[quotas.anne]\n[quotas.bob]\n[quotas.'*']").broker;
    broker.wait_for_log("the quota for \"anne\" applies to nobody");
    assert_eq!(broker.log().matches("applies to nobody").count(), 1);
}

#[test]
fn queues_subscriptions_and_temporary_queues_all_count_as_destinations() {
    let tenants = Tenants::with_quota("destinations = 3");
    let mut ann = tenants.connect("ann");
    ann.send("q", &[], "kept");
    ann.subscribe("/topic/t", &[("id", "topic")]);
    ann.subscribe("/temp-queue/replies", &[("id", "replies")]);
    assert_refused(&tenants.try_send("ann", "other", &[]), "destinations (3)");
    for destination in ["other", "/topic/u", "/temp-queue/more"] {
        let headers = [("destination", destination), ("id", "0")];
        let answer = tenants.connect("ann").round_trip("SUBSCRIBE", &headers, "");
        assert_refused(&answer, "destinations (3)");
    }

    // A queue that exists already is not counted again, whoever created it.
    tenants.connect("bob").send("shared", &[], "");
    ["q", "shared"].iter().for_each(|queue| ann.send(queue, &[], ""));
    ann.disconnect();
    eventually("the subscription and the temporary queue are no longer counted", || {
        tenants.try_send("ann", "other", &[]).command == "RECEIPT"
    });
}

#[test]
fn a_restart_keeps_what_a_user_has_counted() {
    let mut tenants = Tenants::with_quota("destinations = 1\nstored = '1 MiB'");
    assert_eq!(tenants.fill(&mut tenants.connect("ann"), "q", &[]), 10);
    for _ in 0..2 {
        tenants.broker.crash_and_restart();
        assert_refused(&tenants.try_send("ann", "q", &[]), "stored messages (1.0 MiB)");
        assert_refused(&tenants.try_send("ann", "other", &[]), "destinations (1)");
    }
}

#[test]
fn stored_bytes_are_capped_over_all_queues_and_freed_by_consumers() {
    let tenants = Tenants::with_quota("stored = '1 MiB'");
    let mut ann = tenants.connect("ann");
    (0..4).for_each(|_| ann.send("a", &[("persistent", "false")], "x".repeat(100 * KIB)));
    assert_eq!(tenants.fill(&mut ann, "b", &[]), 6);
    (0..20).for_each(|_| assert_eq!(tenants.try_send("bob", "c", &[]).command, "RECEIPT"));

    let mut bob = tenants.connect("bob");
    bob.subscribe("a", &[("prefetch-count", "1")]);
    let message = bob.receive();
    bob.ack(&message);
    assert_eq!(tenants.fill(&mut tenants.connect("ann"), "b", &[]), 1);
}

#[test]
fn dead_letters_stay_on_the_account_of_their_queues_user() {
    let tenants = Tenants::with_quota("stored = '1 MiB'");
    let count = tenants.fill(&mut tenants.connect("ann"), "q", &[]);
    let mut bob = tenants.connect("bob");
    bob.subscribe("q", &[]);
    for _ in 0..count {
        let message = bob.receive();
        bob.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
    }
    assert_refused(&tenants.try_send("ann", "q", &[]), "stored messages (1.0 MiB)");
}

#[test]
fn a_dead_letter_queue_that_another_user_made_is_no_way_around_the_quota() {
    let tenants = Tenants::with_quota("stored = '1 MiB'");
    assert_eq!(tenants.try_send("bob", "DLQ.q", &[]).command, "RECEIPT");
    let count = tenants.fill(&mut tenants.connect("ann"), "q", &[]);
    let mut ann = tenants.connect("ann");
    ann.subscribe("q", &[]);
    for _ in 0..count {
        let message = ann.receive();
        ann.request("NACK", &[("id", message.header("ack").unwrap()), ("requeue", "false")], "");
    }
    assert_refused(&tenants.try_send("ann", "q", &[]), "stored messages (1.0 MiB)");

    let mut bob = tenants.connect("bob");
    bob.subscribe("DLQ.q", &[("ack", "auto")]);
    assert_eq!(bob.texts(count + 1).len(), count + 1);
    eventually("the quota is free", || tenants.try_send("ann", "q", &[]).command == "RECEIPT");
}

#[test]
fn temporary_queues_transactions_and_the_queues_of_others_are_no_way_around_the_quota() {
    let tenants = Tenants::with_quota("stored = '1 MiB'");
    tenants.connect("bob").send("bobs", &[], "");
    assert_eq!(tenants.fill(&mut tenants.connect("ann"), "bobs", &[]), 10);

    for (destination, headers) in [("/temp-queue/t", &[][..]), ("q", &[("transaction", "x")])] {
        let tenants = Tenants::with_quota("stored = '1 MiB'");
        let mut ann = tenants.connect("ann");
        ann.request("BEGIN", &[("transaction", "x")], "");
        assert_eq!(tenants.fill(&mut ann, destination, headers), 10);
    }
}

#[test]
fn a_stalled_subscriber_over_its_quota_is_cancelled_and_refuses_no_publisher() {
    let tenants = Tenants::with_quota("stored = '1 MiB'");
    let (mut ann, mut bob) = (tenants.connect("ann"), tenants.connect("bob"));
    ann.subscribe("/topic/t", &[("prefetch-count", "1")]);
    (0..30).for_each(|_| bob.send("/topic/t", &[], "x".repeat(100 * KIB)));
    ann.receive();
    let error = ann.expect("ERROR");
    assert!(error.text().contains("stored messages (1.0 MiB)"), "{error:?}");
}

#[test]
fn a_replay_that_would_exceed_the_quota_is_refused() {
    let policy = "[[policy]]\ntopics = 't'\nretain_messages = 6";
    let tenants = Tenants::with_settings(&format!("[quotas.ann]\nstored = '1 MiB'\n{policy}"));
    (0..6).for_each(|_| assert_eq!(tenants.try_send("bob", "/topic/t", &[]).command, "RECEIPT"));
    let replay = |name| {
        let headers = [("destination", name), ("x-stream-offset", "first"), ("ack", "client")];
        tenants.connect("ann").round_trip("SUBSCRIBE", &[&headers[..], &[("id", "0")]].concat(), "")
    };
    assert_eq!(replay("t::a").command, "RECEIPT");
    assert_refused(&replay("t::b"), "stored messages (1.0 MiB)");
}
