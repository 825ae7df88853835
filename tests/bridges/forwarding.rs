//! Tests which messages a bridge forwards, and that it preserves their content.

use crate::common::*;
use crate::fixture::*;

const QUEUES: [&str; 2] = ["/queue/from", "/queue/to"];

#[test]
fn a_message_is_forwarded_with_its_headers_and_body() {
    for_each_protocol_and_direction(|protocol, direction| {
        let fixture = BridgeFixture::new(protocol, direction, QUEUES, "", "");
        let headers = [
            ("priority", "7"),
            ("expires", "4000000000000"),
            ("timestamp", "1234"),
            ("correlation-id", "a\\cb"),
            ("reply-to", "/queue/answers"),
            ("JMSXGroupID", "g"),
            ("count", "3"),
            ("property-types", "count=long"),
            ("body-type", "map"),
        ];
        let large = vec![0xff; 3 << 20];
        let mut producer = Stomp::connect(fixture.source());
        producer.send(QUEUES[0], &headers, r#"{"n":1}"#);
        producer.send(QUEUES[0], &[("content-length", "3"), ("persistent", "false")], "a\0b");
        producer.send(QUEUES[0], &[("content-length", &large.len().to_string())], &large);
        await_state(&fixture.near, "moved", 3);

        let mut consumer = Stomp::consumer(fixture.target(), QUEUES[1], &[]);
        let (map, bytes) = (consumer.receive(), consumer.receive());
        for (name, value) in headers.into_iter().chain([("persistent", "true")]) {
            assert_eq!(map.header(name), Some(value), "{name}");
        }
        assert_eq!(map.text(), r#"{"n":1}"#);
        assert_eq!((bytes.text(), bytes.header("persistent")), ("a\0b", Some("false")));
        assert!(consumer.receive().body == large);
        eventually("the source is empty", || fixture.source().depth("from") == 0);
    });
}

#[test]
fn messages_that_match_the_selector_are_forwarded_in_order_and_the_rest_stay() {
    for_each_protocol_and_direction(|protocol, direction| {
        let fixture = BridgeFixture::new(
            protocol,
            direction,
            QUEUES,
            "window = 16\nselector = 'n >= 10'",
            "",
        );
        let producer = Stomp::connect(fixture.source());
        flood(&producer, (0..500).map(|n| numbered(QUEUES[0], &[], n, 64)));
        expect_in_order(&mut Stomp::consumer(fixture.target(), QUEUES[1], &[]), 10..500);
        expect_in_order(&mut Stomp::consumer(fixture.source(), QUEUES[0], &[]), 0..10);
    });
}

#[test]
fn a_bridge_from_a_topic_misses_nothing_while_it_is_down() {
    for_each_protocol_and_direction(|protocol, direction| {
        let mut fixture =
            BridgeFixture::new(protocol, direction, ["/topic/t.>", QUEUES[1]], "", "");
        fixture.proxy.clear_target();
        fixture.await_connected(false);
        Stomp::connect(fixture.source()).send("/topic/t.a", &[], "before");
        fixture.near.crash_and_restart();
        fixture.far.crash_and_restart();
        Stomp::connect(fixture.source()).send("/topic/t.b", &[], "after");
        fixture.proxy.set_target(fixture.far.address);
        assert_eq!(Stomp::consumer(fixture.target(), QUEUES[1], &[]).texts(2), ["before", "after"]);
    });
}

#[test]
fn a_bridge_from_a_topic_collects_before_it_has_ever_connected() {
    let proxy = Proxy::new();
    let url = format!("amqp://{}", proxy.address);
    let near = Broker::with_settings(&bridge(&url, "out", "local = '/topic/t'\nremote = 'q'"));
    Stomp::connect(&near).send("/topic/t", &[], "early");
    let far = Broker::start();
    proxy.set_target(far.address);
    assert_eq!(Stomp::consumer(&far, "/queue/q", &[]).texts(1), ["early"]);
}

#[test]
fn a_bridges_backlog_is_dead_lettered_when_its_selector_changes() {
    let proxy = Proxy::new();
    let keys = "local = '/topic/t'\nremote = 'q'\nselector = '1 = 1'";
    let mut near =
        Broker::with_settings(&bridge(&format!("amqp://{}", proxy.address), "out", keys));
    let mut publisher = Stomp::connect(&near);
    ["a", "b"].iter().for_each(|body| publisher.send("/topic/t", &[], body));
    publisher.send("/topic/t", &[("AMQ_SCHEDULED_DELAY", "3600000")], "delayed");
    let file = near.data_dir().with_file_name("settings.toml");
    let edited = std::fs::read_to_string(&file).unwrap().replace("1 = 1", "2 = 2");
    std::fs::write(file, edited).unwrap();
    near.stop_and_restart();
    assert_eq!(Stomp::consumer(&near, "DLQ.t", &[]).texts(3), ["a", "b", "delayed"]);
}

/// Starts two brokers with a bridge in each direction on `address`.
fn opposite(protocols: [&str; 2], address: &str) -> (Broker, Broker) {
    let far = Broker::start();
    let keys = format!("local = '{address}'");
    let one =
        |protocol, direction| bridge(&format!("{protocol}://{}", far.address), direction, &keys);
    let near = Broker::with_settings(&(one(protocols[0], "out") + &one(protocols[1], "in")));
    eventually("both bridges are connected", || {
        let bridges = near.json("/api/bridges");
        (0..2).all(|index| bridges["items"][index]["connected"] == true)
    });
    (near, far)
}

#[test]
fn opposite_bridges_give_each_subscriber_each_message_once() {
    for protocols in [["amqp", "stomp"], ["stomp", "amqp"]] {
        let (near, far) = opposite(protocols, "/topic/t");
        let mut subscribers = [&near, &far].map(|broker| Stomp::consumer(broker, "/topic/t", &[]));
        for (broker, text) in [(&near, "here"), (&far, "there")] {
            Stomp::connect(broker).send("/topic/t", &[], text);
            subscribers.iter_mut().for_each(|subscriber| assert_eq!(subscriber.texts(1), [text]));
        }
        eventually("each bridge has detected one loop", || {
            let bridges = near.json("/api/bridges");
            (0..2).all(|index| bridges["items"][index]["looped"] == 1)
        });
        subscribers.iter_mut().for_each(Stomp::expect_silence);
    }
}

#[test]
fn a_queued_message_does_not_loop_between_opposite_bridges() {
    let (near, _far) = opposite(["stomp", "amqp"], "/queue/q");
    Stomp::connect(&near).send("/queue/q", &[], "restless");
    await_state(&near, "looped", 1);
    assert_eq!(Stomp::consumer(&near, "/queue/q", &[]).texts(1), ["restless"]);
    assert_eq!(state(&near)["moved"], 1);
}

#[test]
fn a_message_that_two_brokers_pull_from_each_other_is_dead_lettered() {
    let proxies = [Proxy::new(), Proxy::new()];
    let puller = |proxy: &Proxy| bridge(&format!("amqp://{}", proxy.address), "in", "local = 'q'");
    let brokers = proxies.each_ref().map(|proxy| Broker::with_settings(&puller(proxy)));
    proxies[0].set_target(brokers[1].address);
    proxies[1].set_target(brokers[0].address);
    Stomp::connect(&brokers[0]).send("/queue/q", &[], "dizzy");
    let dead = Stomp::consumer(&brokers[1], "/queue/DLQ.q", &[]).receive();
    assert!(dead.header("dead-letter-reason").unwrap().contains("loop"), "{dead:?}");
}

#[test]
fn without_the_loop_guard_no_via_header_is_added() {
    for_each_protocol_and_direction(|protocol, direction| {
        let fixture = BridgeFixture::new(protocol, direction, QUEUES, "loop_guard = false", "");
        Stomp::connect(fixture.source()).send(QUEUES[0], &[], "plain");
        let message = Stomp::consumer(fixture.target(), QUEUES[1], &[]).receive();
        assert_eq!((message.text(), message.header("ferrymq_via")), ("plain", None));
    });
}

#[test]
fn a_message_from_another_broker_starts_no_schedule() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("stomp://{}", listener.local_addr().unwrap());
    let near = Broker::with_settings(&bridge(&url, "in", "local = 'q'"));
    let mut far = Stomp::over(listener.accept().unwrap().0);
    far.expect("CONNECT");
    far.write("CONNECTED", &[("version", "1.2")], "");
    let subscribe = far.expect("SUBSCRIBE");
    if let Some(receipt) = subscribe.header("receipt") {
        far.write("RECEIPT", &[("receipt-id", receipt)], "");
    }
    let headers = [
        ("subscription", subscribe.header("id").unwrap()),
        ("destination", "/queue/q"),
        ("message-id", "1"),
        ("ack", "1"),
        ("AMQ_SCHEDULED_PERIOD", "3600000"),
    ];
    far.write("MESSAGE", &headers, "once");
    assert_eq!(Stomp::consumer(&near, "q", &[]).texts(1), ["once"]);
    assert_eq!(near.json("/api/schedules")["total"], 0);
}
