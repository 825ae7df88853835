//! Tests of the options that an AMQP client can request in SASL, `open` and `attach`.

use ferrymq_amqp::codec::*;
use ferrymq_amqp::message::{Properties, write_application_properties};
use ferrymq_jms::Value;

use crate::common::Broker;
use crate::peer::{Peer, RECEIVER, SENDER, assert_error, assert_rejected, next, text};

/// Builds the attach of a receiver on `address`, after `change` has edited its source.
fn receiver_with(name: &str, address: &str, change: impl FnOnce(&mut Source)) -> Attach {
    let mut attach = Attach { handle: RECEIVER, ..Attach::receiver(name, address) };
    change(attach.source.as_mut().unwrap());
    attach
}

fn filtered(address: &str, descriptor: &str, value: &str) -> Attach {
    let halves = (Value::Symbol(descriptor.into()), Value::String(value.into()));
    let filter = ("any key".into(), Encoded::new(&Value::Described(Box::new(halves))));
    receiver_with("in", address, |source| source.filter.0.push(filter))
}

fn durable() -> Attach {
    receiver_with("s", "/topic/t", |source| source.durable = 2)
}

/// Attaches a link that the broker must refuse, and returns the error of the detach.
fn refusal(peer: &mut Peer, attach: Attach) -> Option<Error> {
    assert_eq!(peer.attach(attach).source, None);
    let detach = next!(peer, Detach);
    assert!(detach.closed);
    peer.write_performative(&Detach { handle: RECEIVER, closed: true, error: None });
    detach.error
}

fn addressed(to: Option<&str>) -> Vec<u8> {
    let mut message = Vec::new();
    Properties { to, ..Properties::default() }.encode(&mut message);
    [message, text("m")].concat()
}

#[test]
fn sasl_plain_may_send_its_response_after_a_challenge() {
    let broker = Broker::start();
    let mut peer = Peer::after_header(&broker, frame::SASL_HEADER);
    let (offer, _) = peer.frame().decode::<sasl::Mechanisms>().unwrap();
    assert!(offer.sasl_server_mechanisms.contains("PLAIN"));
    peer.write_frame(frame::SASL, &sasl::Init { mechanism: "PLAIN".into(), ..<_>::default() }, &[]);
    peer.frame().decode::<sasl::Challenge<'_>>().unwrap();
    peer.write_frame(frame::SASL, &sasl::Response { response: b"\0user\0secret" }, &[]);
    assert_eq!(peer.frame().decode::<sasl::Outcome>().unwrap().0.code, sasl::OK);
}

#[test]
fn a_second_sole_connection_with_the_same_container_id_is_refused() {
    let broker = Broker::start();
    let desired_capabilities = ["sole-connection-for-container"].into_iter().collect();
    let open = Open { container_id: "one".into(), desired_capabilities, ..Open::default() };
    let _holder = Peer::with(&broker, open.clone());
    let mut peer = Peer::after_header(&broker, frame::AMQP_HEADER);
    peer.write_performative(&open);
    assert!(next!(peer, Open).properties.get("amqp:connection-establishment-failed").is_some());
    let error = next!(peer, Close).error.unwrap();
    assert_eq!(error.info.get("invalid-field").unwrap().text(), Ok("container-id"));
}

#[test]
fn a_selector_is_echoed_and_applied() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &["plain"]);
    let mut message = Vec::new();
    write_application_properties([("n", 7u32)], &mut message);
    peer.round_trip(SENDER, None, &[message, text("seven")].concat());
    let attach = filtered("q", "apache.org:selector-filter:string", "n = 7");
    assert_eq!(peer.attach(attach.clone()).source, attach.source);
    peer.grant(0, 10, false);
    assert_eq!(peer.receive().text, "seven");
    peer.expect_empty(1);
}

#[test]
fn no_local_leaves_out_a_connections_own_messages() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "/topic/t", &[]);
    peer.consumer(filtered("/topic/t", "apache.org:no-local-filter:list", "NoLocalFilter{}"), 10);
    peer.send("own");
    let mut other = Peer::with(&broker, Open { container_id: "other".into(), ..Open::default() });
    other.producer(Attach::sender("out", "/topic/t"));
    other.send("foreign");
    assert_eq!(peer.receive().text, "foreign");
}

#[test]
fn a_refused_attach_names_the_cause_and_leaves_the_session_usable() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &[]);
    for (attach, condition, cause) in [
        (
            filtered("q", "apache.org:selector-filter:string", "n ="),
            condition::INVALID_FIELD,
            "selector",
        ),
        (filtered("q", "example:other", ""), condition::NOT_IMPLEMENTED, "any key"),
        (
            receiver_with("in", "q", |source| source.distribution_mode = Some("peek".into())),
            condition::NOT_IMPLEMENTED,
            "\"peek\"",
        ),
        (receiver_with("in", "/queue/", |_| ()), condition::INVALID_FIELD, "empty name"),
        (
            receiver_with(&"n".repeat(5000), "q", |_| ()),
            condition::RESOURCE_LIMIT_EXCEEDED,
            "link name",
        ),
        (Attach { source: None, ..durable() }, condition::NOT_FOUND, "\"s\""),
    ] {
        assert_error(refusal(&mut peer, attach), condition, cause);
    }
    peer.send("still works");
}

#[test]
fn qpid_jms_gets_the_condition_that_it_reads_as_an_invalid_destination() {
    let broker = Broker::start();
    let properties = Fields(vec![("product".into(), Encoded::new(&"QpidJMS"))]);
    let mut peer = Peer::with(&broker, Open { properties, ..Open::default() });
    let error = refusal(&mut peer, receiver_with("in", "/queue/", |_| ()));
    assert_error(error, condition::NOT_FOUND, "empty name");
    assert_eq!(peer.attach(Attach::sender("out", "/topic/a.*")).target, None);
    assert_error(next!(peer, Detach).error, condition::NOT_FOUND, "wildcard");
}

#[test]
fn a_browser_does_not_consume_messages() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "q", &["a", "b"]);
    for mode in ["copy", "move"] {
        peer.consumer(
            receiver_with("in", "q", |source| source.distribution_mode = Some(mode.into())),
            10,
        );
        assert_eq!(peer.texts(2), ["a", "b"]);
        peer.expect_empty(2);
        peer.detach(RECEIVER, true);
    }
}

#[test]
fn detaching_keeps_a_durable_subscription_and_closing_deletes_it() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "/topic/t", &[]);
    peer.consumer(durable(), 0);
    peer.detach(RECEIVER, false);
    peer.send("while away");
    peer.consumer(durable(), 1);
    assert_eq!(peer.receive().text, "while away");

    let lookup = || Attach { source: None, ..durable() };
    let mut other = Peer::new(&broker);
    assert_eq!(other.attach(lookup()).source.unwrap().address.unwrap(), "/topic/t");
    assert_error(other.detach(RECEIVER, true), condition::RESOURCE_LOCKED, "\"s\"");
    assert_eq!(peer.detach(RECEIVER, true), None);
    assert_error(refusal(&mut other, lookup()), condition::NOT_FOUND, "\"s\"");
}

#[test]
fn a_link_that_is_closed_over_an_error_keeps_its_durable_subscription() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "/topic/t", &[]);
    let source = peer.attach(durable()).source.unwrap();
    assert_eq!(source.expiry_policy, Some("never".into()));
    peer.send("unreadable");
    let error = Some(Error::new(condition::DECODE_ERROR, "cannot read it"));
    peer.write_performative(&Detach { handle: RECEIVER, closed: true, error });
    next!(peer, Detach);
    peer.consumer(durable(), 1);
    assert_eq!(peer.receive().text, "unreadable");
}

#[test]
fn a_sender_that_does_not_support_the_rejected_outcome_is_detached_instead() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nmax_messages = 0");
    let sender_supporting = |outcomes: &[&str]| {
        let source = Source { outcomes: outcomes.iter().copied().collect(), ..Source::default() };
        let mut peer = Peer::new(&broker);
        peer.producer(Attach { source: Some(source), ..Attach::sender("out", "q") });
        let transfer = peer.delivery(SENDER);
        peer.transfer(&transfer, &text("m"));
        peer
    };
    let full = condition::RESOURCE_LIMIT_EXCEEDED;
    assert_error(next!(sender_supporting(&["amqp:accepted:list"]), Detach).error, full, "/queue/q");
    let mut peer = sender_supporting(&["amqp:accepted:list", "amqp:rejected:list"]);
    assert_rejected(peer.disposition().state.unwrap(), full, "/queue/q");
}

#[test]
fn closing_a_link_never_deletes_a_subscription_that_its_address_names() {
    let broker = Broker::start();
    let mut peer = Peer::filled(&broker, "/topic/t", &[]);
    peer.consumer(receiver_with("in", "t::q", |source| source.durable = 2), 0);
    peer.detach(RECEIVER, true);
    peer.send("kept");
    peer.consumer(receiver_with("other", "t::q", |_| ()), 1);
    assert_eq!(peer.receive().text, "kept");
}

#[test]
fn a_second_link_of_one_name_steals_from_the_first() {
    let broker = Broker::start();
    let mut peer = Peer::new(&broker);
    peer.consumer(durable(), 0);
    peer.write_performative(&Attach { handle: 2, ..durable() });
    assert_error(next!(peer, Detach).error, condition::STOLEN, "same name");
    assert!(next!(peer, Attach).source.is_some());
}

#[test]
fn a_durable_subscriber_that_reconnects_steals_from_its_old_connection() {
    let broker = Broker::start();
    let mut old = Peer::filled(&broker, "/topic/t", &[]);
    old.consumer(durable(), 1);
    Peer::filled(&broker, "/topic/t", &["unsettled"]);
    old.receive();
    let mut new = Peer::new(&broker);
    new.consumer(durable(), 1);
    assert_eq!(new.receive().text, "unsettled");
    assert_error(next!(old, Detach).error, condition::STOLEN, "another connection");
}

#[test]
fn the_anonymous_relay_reaches_a_dynamic_node_until_its_link_is_closed() {
    let broker = Broker::start();
    let mut owner = Peer::new(&broker);
    let dynamic = receiver_with("in", "", |source| (source.address, source.dynamic) = (None, true));
    let address = owner.attach(dynamic).source.unwrap().address.unwrap();
    owner.grant(0, 1, false);

    let mut peer = Peer::new(&broker);
    peer.producer(Attach {
        target: Some(AnyTarget::Node(Target::default())),
        ..Attach::sender("out", "")
    });
    assert_rejected(
        peer.round_trip(SENDER, None, &addressed(None)),
        condition::INVALID_FIELD,
        "`to`",
    );
    assert_eq!(peer.round_trip(SENDER, None, &addressed(Some(&address))), Outcome::Accepted.into());
    assert_eq!(owner.receive().text, "m");
    owner.detach(RECEIVER, true);
    assert_rejected(
        peer.round_trip(SENDER, None, &addressed(Some(&address))),
        condition::NOT_FOUND,
        "temp",
    );
}

#[test]
fn a_shutdown_closes_connections_with_connection_forced() {
    let mut broker = Broker::start();
    let mut peer = Peer::new(&broker);
    assert!(broker.stop_with(rustix::process::Signal::TERM).success());
    assert_error(next!(peer, Close).error, condition::CONNECTION_FORCED, "shutting down");
}

#[test]
fn the_security_and_management_nodes_are_refused() {
    let broker = Broker::start();
    let mut peer = Peer::new(&broker);
    peer.producer(Attach { target: None, ..Attach::sender("anonymous", "") });
    for address in ["$cbs", "$management", "orders/$management", "amqps://host/orders/$management"]
    {
        let receiver = receiver_with("in", address, |_| ());
        assert_error(refusal(&mut peer, receiver), condition::NOT_IMPLEMENTED, address);
        let answer = peer.attach(Attach { handle: RECEIVER, ..Attach::sender("out", address) });
        assert_eq!(answer.target, None);
        assert_error(next!(peer, Detach).error, condition::NOT_IMPLEMENTED, address);
        peer.write_performative(&Detach { handle: RECEIVER, closed: true, error: None });
        let answer = peer.round_trip(SENDER, None, &addressed(Some(address)));
        assert_rejected(answer, condition::NOT_IMPLEMENTED, address);
    }
    // A queue that already has such a name can still be drained.
    peer.consumer(Attach::receiver("in", "/queue/$cbs"), 0);
    peer.expect_empty(0);
}

#[test]
fn a_time_out_or_a_shutdown_during_sasl_is_a_transient_failure() {
    let outcome = |peer: &mut Peer| peer.frame().decode::<sasl::Outcome>().unwrap().0.code;
    let offered = |broker: &Broker| {
        let mut peer = Peer::after_header(broker, frame::SASL_HEADER);
        peer.frame().decode::<sasl::Mechanisms>().unwrap();
        peer
    };
    let short_timeout = Broker::with_settings("[limits]\nlogin_time = '1s'");
    assert_eq!(outcome(&mut offered(&short_timeout)), 4);

    let mut broker = Broker::start();
    let mut peer = offered(&broker);
    std::thread::scope(|scope| {
        scope.spawn(|| broker.stop_and_restart());
        assert_eq!(outcome(&mut peer), 4);
    });
}

#[test]
fn an_attach_with_a_null_source_resumes_the_durable_subscription_unchanged() {
    let broker = Broker::start();
    let mut publisher =
        Peer::with(&broker, Open { container_id: "other".into(), ..<_>::default() });
    publisher.producer(Attach::sender("out", "/topic/t"));
    let mut no_local = filtered("/topic/t", "apache.org:no-local-filter:list", "");
    no_local.name = "s".into();
    no_local.source.as_mut().unwrap().durable = 2;
    let mut shared = durable();
    shared.source.as_mut().unwrap().capabilities = ["shared"].into_iter().collect();
    for attach in [durable(), no_local, shared] {
        let mut peer = Peer::new(&broker);
        peer.consumer(attach, 0);
        peer.detach(RECEIVER, false);
        publisher.send("while away");
        peer.consumer(Attach { source: None, ..durable() }, 10);
        assert_eq!(peer.receive().text, "while away");
        assert_eq!(peer.detach(RECEIVER, true), None);
        let deleted = refusal(&mut peer, Attach { source: None, ..durable() });
        assert_error(deleted, condition::NOT_FOUND, "\"s\"");
    }
}
