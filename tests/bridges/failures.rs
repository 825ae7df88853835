//! Tests of bridges with crashes, slow targets and refused messages.

use crate::common::*;
use crate::fixture::*;

const QUEUES: [&str; 2] = ["/queue/from", "/queue/to"];

#[test]
fn nothing_confirmed_is_lost_when_either_side_is_killed_under_load() {
    for_each_protocol_and_direction(|protocol, direction| {
        let mut fixture = BridgeFixture::new(protocol, direction, QUEUES, "", "");
        let to_near = Proxy::to(fixture.near.address);
        let ends = [to_near.address, fixture.proxy.address];
        let [source, target] = if direction == "out" { ends } else { [ends[1], ends[0]] };
        let mut traffic = Traffic::default();
        traffic.consume(target, QUEUES[1], "all");
        traffic.produce(source, QUEUES[0]);
        for _ in 0..2 {
            for (broker, proxy) in
                [(&mut fixture.near, &to_near), (&mut fixture.far, &fixture.proxy)]
            {
                traffic.await_deliveries(200);
                proxy.stop_target(|| broker.kill());
                broker.restart();
                proxy.set_target(broker.address);
            }
        }
        traffic.await_deliveries(200);
        traffic.finish(|| fixture.source().depth("from") + fixture.target().depth("to") == 0);
        assert_eq!(fixture.near.depth("DLQ.from") + fixture.near.depth("DLQ.to"), 0);
    });
}

#[test]
fn a_clean_stop_duplicates_no_message() {
    for_each_protocol_and_direction(|protocol, direction| {
        let mut fixture = BridgeFixture::new(protocol, direction, QUEUES, "window = 20", "");
        fixture.proxy.clear_target();
        let mut producer = Stomp::connect(fixture.source());
        let frames = (0..400).map(|n| numbered(QUEUES[0], &[("persistent", "true")], n, 8));
        flood(&producer, frames).join().unwrap();
        producer.sync();
        fixture.proxy.set_target(fixture.far.address);
        eventually("some messages are forwarded", || state(&fixture.near)["moved"] != 0);
        fixture.near.stop_and_restart();
        eventually("all messages are forwarded", || fixture.source().depth("from") == 0);
        assert_eq!(fixture.target().depth("to"), 400);
    });
}

#[test]
fn the_source_keeps_all_that_the_target_has_not_confirmed() {
    for protocol in PROTOCOLS {
        let fixture = BridgeFixture::new(protocol, "out", QUEUES, "window = 10", "");
        let mut producer = Stomp::connect(&fixture.near);
        producer.send(QUEUES[0], &[], "first");
        await_state(&fixture.near, "moved", 1);
        fixture.proxy.discard(false, true);
        (0..50).for_each(|n| producer.send(QUEUES[0], &[], n.to_string()));
        eventually("a full window of messages has arrived", || fixture.far.depth("to") == 11);
        // Messages beyond the bridge's window are still available to other consumers.
        let mut other_consumer = Stomp::consumer(&fixture.near, QUEUES[0], &[]);
        assert_eq!(other_consumer.texts(40)[0], "10");
        assert_eq!((fixture.near.depth("from"), fixture.far.depth("to")), (50, 11));
    }
}

#[test]
fn a_message_that_the_target_refuses_is_dead_lettered_and_the_rest_cross() {
    for (limit, cause) in
        [("message_size = 2000", "2000 bytes"), ("header_count = 16", "header_count")]
    {
        for_each_protocol_and_direction(|protocol, direction| {
            let fixture =
                BridgeFixture::new(protocol, direction, QUEUES, "", &format!("[limits]\n{limit}"));
            fixture.proxy.clear_target();
            let names: Vec<_> = (0..20).map(|n| format!("h{n}")).collect();
            let many: Vec<_> = names.iter().map(|name| (name.as_str(), "v")).collect();
            let mut producer = Stomp::connect(fixture.source());
            producer.send(QUEUES[0], &[], "before");
            producer.send(QUEUES[0], &many, "poison".repeat(500));
            producer.send(QUEUES[0], &[], "after");
            fixture.proxy.set_target(fixture.far.address);

            assert_eq!(
                Stomp::consumer(fixture.target(), QUEUES[1], &[]).texts(2),
                ["before", "after"]
            );
            let local = if direction == "out" { "/queue/DLQ.from" } else { "/queue/DLQ.to" };
            let dead = Stomp::consumer(&fixture.near, local, &[]).receive();
            assert!(String::from_utf8_lossy(&dead.body).contains(&"poison".repeat(500)));
            assert!(
                dead.header("dead-letter-reason").unwrap().contains(cause),
                "{:?}",
                dead.headers
            );
            await_state(&fixture.near, "dead_lettered", 1);
            eventually("the source is empty", || fixture.source().depth("from") == 0);
        });
    }
}

#[test]
fn a_server_that_speaks_another_protocol_counts_as_an_outage() {
    let far = Broker::start();
    for protocol in PROTOCOLS {
        let url = format!("{protocol}://{}", far.http);
        let near = Broker::with_settings(&bridge(&url, "out", "local = 'q'"));
        Stomp::connect(&near).send("/queue/q", &[], "safe");
        eventually("the bridge reports an error", || state(&near)["last_error"].is_string());
        assert_eq!(Stomp::consumer(&near, "/queue/q", &[]).texts(1), ["safe"]);
    }
}
