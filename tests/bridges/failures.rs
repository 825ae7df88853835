//! Crashes, slow targets and refusals.

use crate::common::*;
use crate::rig::*;

const QUEUES: [&str; 2] = ["/queue/from", "/queue/to"];

#[test]
fn nothing_confirmed_is_lost_when_either_side_is_killed_under_load() {
    every_way(|protocol, direction| {
        let mut rig = Rig::new(protocol, direction, QUEUES, "", "");
        let to_near = Cable::to(rig.near.address);
        let ends = [to_near.address, rig.cable.address];
        let [source, target] = if direction == "out" { ends } else { [ends[1], ends[0]] };
        let mut traffic = Traffic::default();
        traffic.consume(target, QUEUES[1], "all");
        traffic.produce(source, QUEUES[0]);
        for _ in 0..2 {
            for (broker, cable) in [(&mut rig.near, &to_near), (&mut rig.far, &rig.cable)] {
                traffic.await_deliveries(200);
                cable.unplug_after(|| broker.kill());
                broker.restart();
                cable.plug(broker.address);
            }
        }
        traffic.await_deliveries(200);
        traffic.finish(|| rig.source().depth("from") + rig.target().depth("to") == 0);
        assert_eq!(rig.near.depth("DLQ.from") + rig.near.depth("DLQ.to"), 0);
    });
}

#[test]
fn a_clean_stop_repeats_nothing() {
    every_way(|protocol, direction| {
        let mut rig = Rig::new(protocol, direction, QUEUES, "window = 20", "");
        rig.cable.unplug();
        let mut producer = Stomp::connect(rig.source());
        let frames = (0..400).map(|n| numbered(QUEUES[0], &[("persistent", "true")], n, 8));
        flood(&producer, frames).join().unwrap();
        producer.sync();
        rig.cable.plug(rig.far.address);
        eventually("some have crossed", || state(&rig.near)["moved"] != 0);
        rig.near.stop_and_restart();
        eventually("all have crossed", || rig.source().depth("from") == 0);
        assert_eq!(rig.target().depth("to"), 400);
    });
}

#[test]
fn the_source_keeps_all_that_the_target_has_not_confirmed() {
    for protocol in PROTOCOLS {
        let rig = Rig::new(protocol, "out", QUEUES, "window = 10", "");
        let mut producer = Stomp::connect(&rig.near);
        producer.send(QUEUES[0], &[], "first");
        await_state(&rig.near, "moved", 1);
        rig.cable.swallow(false, true);
        (0..50).for_each(|n| producer.send(QUEUES[0], &[], n.to_string()));
        eventually("a window has arrived", || rig.far.depth("to") == 11);
        // Others may have what is beyond the window.
        let mut rival = Stomp::consumer(&rig.near, QUEUES[0], &[]);
        assert_eq!(rival.texts(40)[0], "10");
        assert_eq!((rig.near.depth("from"), rig.far.depth("to")), (50, 11));
    }
}

#[test]
fn a_message_that_the_target_refuses_is_dead_lettered_and_the_rest_cross() {
    for (limit, cause) in
        [("message_size = 2000", "2000 bytes"), ("header_count = 16", "header_count")]
    {
        every_way(|protocol, direction| {
            let rig = Rig::new(protocol, direction, QUEUES, "", &format!("[limits]\n{limit}"));
            rig.cable.unplug();
            let names: Vec<_> = (0..20).map(|n| format!("h{n}")).collect();
            let many: Vec<_> = names.iter().map(|name| (name.as_str(), "v")).collect();
            let mut producer = Stomp::connect(rig.source());
            producer.send(QUEUES[0], &[], "before");
            producer.send(QUEUES[0], &many, "poison".repeat(500));
            producer.send(QUEUES[0], &[], "after");
            rig.cable.plug(rig.far.address);

            assert_eq!(Stomp::consumer(rig.target(), QUEUES[1], &[]).texts(2), ["before", "after"]);
            let local = if direction == "out" { "/queue/DLQ.from" } else { "/queue/DLQ.to" };
            let dead = Stomp::consumer(&rig.near, local, &[]).receive();
            assert!(String::from_utf8_lossy(&dead.body).contains(&"poison".repeat(500)));
            assert!(
                dead.header("dead-letter-reason").unwrap().contains(cause),
                "{:?}",
                dead.headers
            );
            await_state(&rig.near, "dead_lettered", 1);
            eventually("the source is empty", || rig.source().depth("from") == 0);
        });
    }
}

#[test]
fn a_server_that_speaks_nonsense_is_an_outage() {
    let far = Broker::start();
    for protocol in PROTOCOLS {
        let url = format!("{protocol}://{}", far.http);
        let near = Broker::with_settings(&bridge(&url, "out", "local = 'q'"));
        Stomp::connect(&near).send("/queue/q", &[], "safe");
        eventually("there is an error", || state(&near)["last_error"].is_string());
        assert_eq!(Stomp::consumer(&near, "/queue/q", &[]).texts(1), ["safe"]);
    }
}
