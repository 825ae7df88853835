//! Tests that a schedule is subject to the limits and permissions of a send.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::api::{Api, fill};
use crate::common::{Broker, KIB, PASSWORD, Stomp, Users, eventually, ferrymq, login};
use crate::schedules::{HOURLY, PERIOD, REPEAT, schedules, wait_until_all_end};

fn wait_until_blocked(api: &Api, why: &str) {
    eventually(&format!("the schedule is blocked by {why:?}"), || {
        schedules(api)[0]["blocked"].as_str().is_some_and(|reason| reason.contains(why))
    });
}

/// Schedules messages of 100 KiB until one is refused, and returns their number and the reason.
fn schedule_until_refused(mut client: Stomp) -> (usize, String) {
    let headers = [HOURLY, &[("destination", "/topic/t")]].concat();
    let answers = (0..100).map(|_| client.round_trip("SEND", &headers, "x".repeat(100 * KIB)));
    let (count, error) = answers.enumerate().find(|(_, answer)| answer.command == "ERROR").unwrap();
    (count, error.header("message").unwrap().into())
}

#[test]
fn a_firing_waits_for_room_in_a_full_queue() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nmax_messages = 2");
    let api = Api::of(&broker);
    Stomp::connect(&broker).send("q", &[(PERIOD, "10"), (REPEAT, "3")], "tick");
    wait_until_blocked(&api, "full");
    assert_eq!(broker.depth("q"), 2);
    let mut consumer = Stomp::consumer(&broker, "q", &[("ack", "auto")]);
    assert_eq!(consumer.texts(4), ["tick"; 4]);
    wait_until_all_end(&api);
    consumer.expect_silence();
}

#[test]
fn schedules_take_at_most_half_of_the_metadata() {
    let mut broker = Broker::with_settings("[limits]\nmetadata = '4 MiB'");
    let (count, reason) = schedule_until_refused(Stomp::connect(&broker));
    assert!(count == 20 && reason.contains("(metadata)"), "{count}: {reason}");
    broker.crash_and_restart();
    assert!(broker.statistic("metadata_used") > 2000 * KIB);
    assert_eq!(schedule_until_refused(Stomp::connect(&broker)).0, 0);
    Stomp::connect(&broker).send("q", &[], "other sends go on");
    let cancelled =
        Api::of(&broker).post_json("schedules/cancel", json!({"destination": "/topic/t"}));
    assert_eq!(cancelled["cancelled"], 20);
    assert_eq!(schedule_until_refused(Stomp::connect(&broker)).0, 20);
}

#[test]
fn a_schedule_and_its_firings_count_against_the_senders_quota() {
    let users = Users::of(&[&["ann", "--admin"]]);
    let mut broker = Broker::with_settings(&(users.setting() + "[quotas.ann]\nstored = '1 MiB'"));
    let connect = |broker: &Broker| Stomp::connect_with(broker, &login("ann"));
    let (count, reason) = schedule_until_refused(connect(&broker));
    assert!(count == 10 && reason.contains("quota"), "{count}: {reason}");
    broker.crash_and_restart();
    assert_eq!(schedule_until_refused(connect(&broker)).0, 0);

    let api = Api::of(&broker).as_user("ann", PASSWORD);
    assert_eq!(api.post_json("schedules/cancel", json!({"user": "ann"}))["cancelled"], 10);
    connect(&broker).send("q", &[(PERIOD, "1"), (REPEAT, "-1")], "x".repeat(100 * KIB));
    wait_until_blocked(&api, "quota");
    assert_eq!(api.depth("q"), 9);
}

#[test]
fn permissions_apply_to_each_firing_and_to_operators() {
    let broker = Broker::start();
    let user = |arguments: &str| {
        let mut command = ferrymq();
        command.arg("user").args(arguments.split(' ')).arg("--data-dir").arg(broker.data_dir());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        // Only `add` reads a password.
        let _ = writeln!(process.stdin.take().unwrap(), "{PASSWORD}");
        assert!(process.wait().unwrap().success());
    };
    for rights in ["root --admin", "ann --send q", "bob --consume q", "eve --send other"] {
        user(&format!("add {rights}"));
    }
    let [root, ann, bob, eve] =
        ["root", "ann", "bob", "eve"].map(|name| Api::of(&broker).as_user(name, PASSWORD));
    let connect = |name| Stomp::connect_with(&broker, &login(name));
    let refused =
        connect("eve").round_trip("SEND", &[HOURLY, &[("destination", "q")]].concat(), "");
    assert_eq!(refused.command, "ERROR");
    connect("ann").send("q", &[(PERIOD, "20"), (REPEAT, "-1")], "tick");

    let path = format!("schedules/{}", schedules(&bob)[0]["id"].as_str().unwrap());
    assert_eq!(schedules(&eve).len(), 0);
    eve.call("GET", &path, "").fails(404, "no schedule");
    eve.call("DELETE", &path, "").fails(404, "no schedule");
    assert_eq!(eve.post_json("schedules/cancel", json!({"user": "ann"}))["cancelled"], 0);
    bob.call("DELETE", &path, "").fails(403, "manage");
    bob.call("POST", "schedules/cancel", r#"{"user": "ann"}"#).fails(403, "manage");
    root.call("POST", "schedules/cancel", "{}").fails(400, "name a destination");
    root.call("POST", "schedules/cancel", r#"{"user": "ann", "destination": null}"#)
        .fails(400, "null");

    user("remove ann");
    wait_until_blocked(&root, "no longer exists");
    let depth = root.depth("q");
    user("add ann --send other");
    wait_until_blocked(&root, "no send permission");
    assert_eq!(root.depth("q"), depth);
    ann.call("DELETE", &path, "").ok();
    assert_eq!(schedules(&root).len(), 0);
}

#[test]
fn many_schedules_that_are_always_due_leave_room_for_other_work() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    fill(&broker, "/topic/flood", 2000, &[(PERIOD, "1"), (REPEAT, "9000000000000000000")]);
    let mut client = Stomp::consumer(&broker, "q", &[]);
    client.send("q", &[(PERIOD, "10"), (REPEAT, "1")], "tick");
    assert_eq!(client.texts(2), ["tick"; 2]);
    let page = api.get("schedules?offset=1500&limit=1000&search=flood");
    assert_eq!((page["items"].as_array().unwrap().len(), &page["total"]), (500, &json!(2000)));
    assert_eq!(api.get("schedules?limit=600")["next"], 600);
    let cancelled = api.post_json("schedules/cancel", json!({"destination": "/topic/flood"}));
    assert_eq!(cancelled["cancelled"], 2000);
    wait_until_all_end(&api);
}
