//! Tests of the `send` and `receive` commands.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::common::{Broker, Stomp, eventually};
use crate::helpers::{CommandOutput, run};

#[test]
fn binary_bodies_pass_unchanged_through_stdin_and_stdout() {
    let (broker, mut random) = (Broker::start(), fastrand::Rng::with_seed(6));
    for size in [0, 1, 255, 256, 70_000, 3 << 20] {
        let body: Vec<u8> = (0..size).map(|_| random.u8(..)).collect();
        broker.pipe(&["send", "q"], &body).bytes();
        assert!(broker.run(&["receive", "q"]).bytes() == body, "{size} bytes");
    }
    broker.pipe(&["send", "q", "--lines", "--body-type", "bytes"], b"\xff\r\n\0").bytes();
    assert_eq!(broker.run(&["receive", "q", "-n2", "--raw"]).bytes(), b"\xff\r\0");
}

#[test]
fn line_mode_keeps_order_and_strips_only_line_endings() {
    let broker = Broker::start();
    let numbers: String = (0..3000).map(|number| format!("{number}\n")).collect();
    let input = format!("\u{feff}a\r\n\n{numbers}last");
    assert_eq!(
        broker.pipe(&["send", "q", "--lines", "--json"], input).json(),
        [json!({"sent": 3003})]
    );
    assert_eq!(broker.run(&["receive", "q", "-n", "3002"]).text(), format!("a\n\n{numbers}"));
    assert_eq!(broker.run(&["receive", "q", "--all", "--timeout", "2s"]).text(), "last\n");
    assert_eq!(broker.queue_statistic("q", "/messages"), 0);
}

#[test]
fn headers_typed_properties_and_maps_cross_to_and_from_stomp() {
    let broker = Broker::start();
    let flags = "send q --body-type map --lines -p a=b=c -p n:long=3 --priority 7 --ttl 1h \
        --transient --id m --correlation-id c --reply-to /topic/r --subject s --group g";
    broker.pipe(&flags.split(' ').collect::<Vec<_>>(), "\n{\"x\": [1.5]}\n\n").bytes();
    let mut stomp = Stomp::consumer(&broker, "q", &[]);
    let frame = stomp.receive();
    assert_eq!(frame.text(), r#"{"x":[1.5]}"#);
    for (name, value) in [
        ("body-type", "map"),
        ("a", "b=c"),
        ("property-types", "n=long"),
        ("priority", "7"),
        ("amqp-message-id", "m"),
        ("correlation-id", "c"),
        ("reply-to", "/topic/r"),
        ("type", "s"),
        ("JMSXGroupID", "g"),
    ] {
        assert_eq!(frame.header(name), Some(value), "{frame:?}");
    }
    assert!(frame.header("expires").is_some() && frame.header("persistent") != Some("true"));

    let headers = [("body-type", "map"), ("n", "3"), ("property-types", "n=int"), ("type", "s")];
    stomp.send("r", &headers, r#"{"y": null}"#);
    stomp.send("r", &[("body-type", "bytes")], b"\xff");
    let got = broker.run(&["receive", "r", "-n2", "--json"]).json();
    assert_eq!(got[0]["properties"], json!([{"name": "n", "type": "int", "value": 3}]));
    assert_eq!(
        (&got[0]["headers"]["type"], &got[0]["body"]["content"]),
        (&json!("s"), &json!(r#"{"y":null}"#))
    );
    assert_eq!(
        (&got[1]["body"]["encoding"], &got[1]["body"]["content"]),
        (&json!("base64"), &json!("/w=="))
    );
}

#[test]
fn receive_consumes_no_more_messages_than_requested() {
    let broker = Broker::start();
    broker.run(&["send", "q", "a", "b", "c", "d", "e", "f"]).bytes();
    broker.run(&["send", "q", "red", "-p", "colour=red"]).bytes();
    assert_eq!(broker.run(&["receive", "q", "--selector", "colour = 'red'"]).text(), "red\n");
    assert_eq!(broker.run(&["receive", "q", "-n3", "--prefetch", "2"]).text(), "a\nb\nc\n");
    eventually("exactly four messages were delivered", || {
        broker.queue_statistic("q", "/counts/delivered") == 4
    });
    let short = broker.run(&["receive", "q", "-n5", "-t2s"]).fails(6, "after 3 of 5");
    assert_eq!(short.0.stdout, b"d\ne\nf\n");
}

#[test]
fn a_message_that_cannot_be_written_to_stdout_stays_in_the_queue() {
    let broker = Broker::start();
    broker.run(&["send", "q", "a", "b"]).bytes();
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(broker.client(&["receive", "q", "-n2"]).stdout(full), "").fails(1, "No space left");
    for arguments in [&["receive", "q", "-n2"][..], &["queues"], &["browse", "q", "--json"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        // A process that another test is starting may briefly hold the read end of the pipe.
        eventually("the pipe is closed", || (&writer).write(b"x").is_err());
        assert_eq!(run(broker.client(arguments).stdout(writer), "").fails(141, "").stderr(), "");
    }
    let file = broker.data_dir().with_file_name("out");
    run(broker.client(&["receive", "q", "-n2"]).stdout(File::create(&file).unwrap()), "").bytes();
    assert_eq!(fs::read_to_string(file).unwrap(), "a\nb\n");
}

#[test]
fn receive_follow_streams_messages_until_it_is_stopped() {
    let mut broker = Broker::start();
    let follow = ["receive", "/topic/t::mine", "--follow"];
    broker.run(&["receive", follow[1], "-t1ms"]).fails(6, "no message");
    let sender = broker.client(&["send", "t", "--topic", "--lines"]).spawn().unwrap();
    let say = |text| writeln!(sender.stdin.as_ref().unwrap(), "{text}");
    let start = |text: &'static str| {
        let mut receiver = broker.client(&follow).spawn().unwrap();
        say(text).unwrap();
        let mut line = String::new();
        BufReader::new(receiver.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line.trim(), text);
        receiver
    };
    let first = start("one");
    kill_process(Pid::from_child(&first), Signal::TERM).unwrap();
    CommandOutput(first.wait_with_output().unwrap()).bytes();
    let second = start("two");
    broker.kill();
    CommandOutput(second.wait_with_output().unwrap()).fails(3, "lost");
    // The sender has already exited if the broker died before confirming the second message.
    let _ = say("three");
    CommandOutput(sender.wait_with_output().unwrap()).fails(3, "lost");
}

#[test]
fn a_send_ends_if_the_broker_dies_before_it_confirms() {
    let settings = "in_memory = true\n[limits]\nmemory = '1 MiB'";
    let mut broker = Broker::with_settings(settings);
    broker.pipe(&["send", "q"], "x".repeat(2 << 20)).bytes();
    let mut sender = broker.client(&["send", "q", "waits for room"]).spawn().unwrap();
    broker.wait_for_log("producers are waiting");
    broker.kill();
    eventually("the sender exits", || sender.try_wait().unwrap().is_some());
    CommandOutput(sender.wait_with_output().unwrap())
        .fails(3, "message 1: the connection to the broker is lost");
}

#[test]
fn a_refusal_says_which_message_and_why() {
    let settings = "limits.message_size = '1 KiB'\n[[policy]]\nqueues = 'small'\nmax_messages = 2";
    let broker = Broker::with_settings(settings);
    let full = broker.run(&["send", "small", "a", "b", "c"]).fails(1, "message 3: ");
    assert!(full.stderr().contains("confirmed 2 messages"), "{full:?}");
    broker.pipe(&["send", "q"], [0; 2000]).fails(1, "1024");
    broker.pipe(&["send", "q", "--lines"], b"a\n\xff\n").fails(2, "message 2: it is not UTF-8");
    broker.run(&["send", "q", "[1]", "--body-type", "map"]).fails(2, "JSON object");
    broker.run(&["send", "q", "x", "-p", "n:int=x"]).fails(2, "type int");
    broker.run(&["send", "q", "--file", "missing"]).fails(2, "cannot read missing");
    broker.run(&["send", "q?a=b", "x"]).fails(1, "has the option \"a\"");
    broker.run(&["receive", "q", "--selector", "a ="]).fails(1, "selector");
    assert_eq!(broker.queue_statistic("q", "/messages"), 1);
}
