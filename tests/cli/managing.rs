//! Tests of the `queues`, `browse`, `purge`, `replay` and `status` commands.

use serde_json::json;

use crate::common::{Broker, Stomp, eventually};

/// Splits each line of a table into words.
fn cells(table: &str) -> Vec<Vec<&str>> {
    table.lines().map(|line| line.split_whitespace().collect()).collect()
}

#[test]
fn listings_follow_pagination() {
    let broker = Broker::start();
    let mut stomp = Stomp::connect(&broker);
    for number in 0..1100 {
        for queue in [&*format!("q{number:04}"), "deep"] {
            stomp.write(
                "SEND",
                &[("destination", queue), ("persistent", "false")],
                number.to_string(),
            );
        }
    }
    stomp.sync();
    eventually("all queues are listed", || broker.run(&["queues", "--json"]).json().len() == 1101);
    let table = broker.run(&["queues", "--sort", "depth", "-n1"]).text();
    let starts: Vec<_> = cells(&table).iter().map(|row| row[..2].join(" ")).collect();
    assert_eq!(starts, ["QUEUE READY", "deep 1100"]);
    assert_eq!(broker.run(&["queues", "Q109", "--json"]).json().len(), 10);

    let all = broker.run(&["browse", "/queue/deep", "--all", "--json"]).json();
    let bodies = all
        .iter()
        .map(|message| message["body"]["content"].as_str().unwrap().parse::<u32>().unwrap());
    assert!(bodies.eq(0..1100));
    let some = broker.run(&["browse", "deep"]);
    assert!(some.stderr().contains("stopped at 20"));
    assert_eq!(some.text().lines().count(), 21);

    let status = &broker.run(&["status", "--json"]).json()[0];
    assert_eq!((&status["ready"], &status["messages"]), (&json!(true), &json!(2200)));
    assert!(broker.run(&["status"]).text().contains("2200 ready"));
}

#[test]
fn status_shows_each_bridge_and_node() {
    let mut far = Broker::with_settings("network.node = 'far'");
    let url = format!("amqp://{}", far.address);
    let bridge = format!("name = 'b'\ndirection = 'out'\nlocal = 'q'\nurl = '{url}'");
    let network = format!("network = {{ node = 'near', peers = ['{url}'] }}");
    let near = Broker::with_settings(&format!("{network}\n[[bridge]]\n{bridge}"));
    let await_rows = |rows: &[&str]| {
        eventually(&format!("the status shows {rows:?}"), || {
            let shown = cells(&near.run(&["status"]).text()).concat().join(" ");
            rows.iter().all(|row| shown.contains(row))
        });
    };
    await_rows(&["bridge b up, 0 moved", "node far up, 0 waiting"]);
    far.kill();
    near.run(&["send", "other@far", "stranded"]).bytes();
    await_rows(&["bridge b down: ", "node far down, 1 waiting", &format!("no link to {url}: ")]);
}

#[test]
fn dead_letters_are_found_replayed_and_purged() {
    let broker = Broker::start();
    let mut stomp = Stomp::consumer(&broker, "a/b c", &[]);
    for n in ["1", "2", "3", "4"] {
        broker.run(&["send", "a/b c", n, "-p", &format!("n:int={n}")]).bytes();
        let frame = stomp.receive();
        stomp.request("NACK", &[("id", frame.header("ack").unwrap()), ("requeue", "false")], "");
    }
    let queues = broker.run(&["queues", "--dead-letters", "--json"]).json();
    assert_eq!(queues.iter().map(|queue| &queue["name"]).collect::<Vec<_>>(), ["DLQ.a/b c"]);
    let dead = "DLQ.a/b c";
    let table = broker.run(&["browse", dead, "--selector", "n = 2"]).text();
    let rows = cells(&table);
    assert_eq!((rows.len(), rows[0][7], rows[1][6]), (2, "REASON", "2"));
    let id = rows[1][0];
    let shown = broker.run(&["browse", dead, "--id", id]).text();
    assert!(
        cells(&shown).contains(&vec!["n", "int", "2"]) && shown.contains("/queue/a/b c"),
        "{shown}"
    );

    assert_eq!(broker.run(&["replay", dead, "--id", id]).text(), "replayed 1 message\n");
    broker.run(&["replay", dead, "--id", id]).fails(1, "skipped 1 message");
    broker.run(&["browse", dead, "--id", id]).fails(5, "");
    broker.run(&["purge", dead, "--selector", ""]).fails(2, "--selector");
    broker.run(&["purge", dead, "--selector", " "]).fails(2, "is blank");
    assert_eq!(broker.run(&["purge", dead, "-s", "n = 1"]).text(), "deleted 1 message\n");
    assert_eq!(broker.run(&["replay", dead, "-n1", "--json"]).json()[0]["done"], 1);
    assert_eq!(stomp.texts(2), ["2", "3"]);
    let taken = &broker.run(&["receive", dead, "--json"]).json()[0];
    assert_eq!(taken["annotations"]["x-opt-original-destination"], "/queue/a/b c");
    broker.run(&["send", &format!("/queue/{dead}"), "x", "y"]).bytes();
    assert_eq!(broker.run(&["purge", dead]).text(), "deleted 2 messages\n");
    assert_eq!(broker.run(&["browse", dead, "--json"]).text(), "");
    broker.run(&["purge", "unknown"]).fails(5, "unknown");
    broker.run(&["browse", "/topic/t"]).fails(2, "not one queue");
}

#[test]
fn terminal_control_characters_in_messages_are_escaped() {
    let (broker, text) = (Broker::start(), "a\x1b[2J\u{9b}\u{202e}\r\x07b");
    let property = format!("{text}={text}");
    broker.run(&["send", "q", text, "--subject", text, "-p", &property]).bytes();
    broker.run(&["send", "r\u{202e}", "x"]).bytes();
    let found = &broker.run(&["browse", "q", "--json"]).json()[0];
    assert_eq!(found["body"]["content"], text);
    let id = found["id"].as_str().unwrap();
    for arguments in [
        &["queues"][..],
        &["browse", "q"],
        &["browse", "q", "--json"],
        &["browse", "q", "--id", id],
        &["receive", "q", "--json"],
    ] {
        let shown = broker.run(arguments).text();
        assert!(shown.contains("202e") && shown.is_ascii(), "{shown:?}");
        assert!(!shown.replace('\n', "").contains(char::is_control), "{shown:?}");
    }
}
