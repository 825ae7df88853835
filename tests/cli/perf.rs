//! Tests `ferrymq perf` against the real broker, and against a deliberately faulty mock.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use bytes::BytesMut;
use ferrymq_jms::Limits;
use ferrymq_stomp::frame::{Command, Decoder, Frame, Version, Writer};
use serde_json::Value;

use crate::common::{Broker, ferrymq};

/// Runs `ferrymq perf` and returns its report, after checking that the exit status agrees with it.
fn perf(options: &str) -> Value {
    let output = ferrymq().args(["perf", "--json"]).args(options.split(' ')).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let report: Value = serde_json::from_slice(&output.stdout).expect(&stderr);
    assert_eq!(output.status.success(), report["error"].is_null(), "{report}");
    report
}

fn error_of(options: &str) -> String {
    perf(options)["error"].as_str().expect("the run should fail").to_owned()
}

fn urls(broker: &Broker, producer: &str, consumer: &str) -> String {
    let address = broker.address;
    format!("--producer-url {producer}://{address} --consumer-url {consumer}://{address}")
}

/// Runs `options` with every pair of producer and consumer protocol, and checks the totals.
fn check(options: &str, [sent, confirmed, received]: [u64; 3]) {
    const PROTOCOLS: [&str; 3] = ["stomp", "amqp", "openwire"];
    for producer in PROTOCOLS {
        for consumer in PROTOCOLS {
            let broker = Broker::start();
            let options = format!("{} --count {sent} {options}", urls(&broker, producer, consumer));
            let report = perf(&options);
            assert_eq!(report["error"], Value::Null, "{options}");
            let totals = ["sent", "confirmed", "received"].map(|name| report[name].as_u64());
            assert_eq!(totals, [sent, confirmed, received].map(Some), "{options}");
        }
    }
}

#[test]
fn plain_messages_arrive() {
    check("--window 500", [3000, 0, 3000]);
}

#[test]
fn persistent_messages_are_confirmed_and_shared_out() {
    let guarantees = "--persistent --confirm 100 --ack batch --prefetch 10";
    check(&format!("{guarantees} --producers 3 --consumers 2 --threads 2"), [1000, 1000, 1000]);
}

#[test]
fn text_maps_and_properties_survive_translation() {
    for body in ["bytes", "text", "map"] {
        check(&format!("--body {body} --properties 20 --ack each"), [200, 0, 200]);
    }
}

#[test]
fn subscribers_alternate_between_protocols_alongside_idle_connections() {
    let broker = Broker::start();
    let mixed =
        format!("{} --consumer-url stomp://{}", urls(&broker, "amqp", "amqp"), broker.address);
    let report =
        perf(&format!("{mixed} --to /topic/t --fan-out --consumers 4 --count 9 --idle 150"));
    assert_eq!((&report["error"], &report["received"]), (&Value::Null, &36.into()));
}

#[test]
fn either_protocol_goes_over_websocket() {
    for (producer, consumer) in [("stomp+ws", "amqp+ws"), ("amqp+ws", "stomp+ws")] {
        let broker = Broker::start();
        let guarantees = "--confirm 20 --transaction 10 --ack each --body text --size 70000";
        let report =
            perf(&format!("{} {guarantees} --count 50", urls(&broker, producer, consumer)));
        assert_eq!((&report["error"], &report["received"]), (&Value::Null, &50.into()));
    }
}

#[test]
fn reconnect_mode_counts_one_message_per_connection() {
    check("--reconnect --producers 3", [20, 0, 20]);
}

#[test]
fn the_warm_up_is_checked_but_not_measured() {
    let broker = Broker::start();
    let report = perf(&format!("{} --warm-up 600 --until-eof", urls(&broker, "stomp", "amqp")));
    assert_eq!((&report["error"], &report["measured"]), (&Value::Null, &0.into()));
    let lossy = start_faulty_broker(|bodies| bodies.swap(4, 5));
    assert!(error_of(&format!("--url {lossy} --warm-up 600 --window 10")).contains("reordered"));
}

#[test]
fn a_message_may_be_larger_than_a_frame() {
    check("--size 3000000 --ack each --prefetch 1", [3, 0, 3]);
}

#[test]
fn transactions_commit_and_the_last_may_be_short() {
    check("--persistent --confirm 30 --transaction 10", [205, 205, 205]);
}

#[test]
fn a_topic_fans_out() {
    check("--to /topic/t --fan-out --consumers 2 --subscriptions 3", [100, 0, 600]);
}

#[test]
fn wildcard_subscriptions_receive_only_their_own_keys() {
    check("--to /topic/{key}.a --from /topic/{key}.* --keys 20 --subscriptions 20", [200, 0, 200]);
}

#[test]
fn a_selector_picks_from_a_backlog_and_from_later_arrivals() {
    check("--backlog 600 --confirm 100 --keys 100 --selector shard='{key}'", [1000, 1000, 10]);
}

#[test]
fn groups_stay_in_order() {
    check("--groups --keys 50 --consumers 3 --ack batch", [1000, 0, 1000]);
}

#[test]
fn delayed_messages_wait() {
    check("--delay 0.2", [100, 0, 100]);
}

#[test]
fn one_consumer_receives_from_a_queue_wildcard() {
    check("--to /queue/a.{key} --from /queue/a.* --keys 20 --order-by-key", [500, 0, 500]);
}

#[test]
fn the_last_subscription_has_the_highest_priority() {
    for protocol in ["stomp", "amqp"] {
        let broker = Broker::start();
        // The selector matches everything, but makes the run expect message 1 on subscription 1.
        // The error then names the subscription that received it.
        let load = "--priorities --subscriptions 5 --keys 5 --selector {key}={key} --count 1";
        let error = error_of(&format!("{} {load}", urls(&broker, protocol, protocol)));
        assert!(error.ends_with("misrouted to subscription 4"), "{protocol}: {error}");
    }
}

#[test]
fn retained_messages_are_replayed() {
    for protocol in ["stomp", "amqp"] {
        let broker = Broker::with_settings("[[policy]]\ntopics = 't'\nretain_messages = 50");
        let load = "--to /topic/t --replay --backlog 50 --count 50 --confirm 10";
        let report = perf(&format!("{} {load}", urls(&broker, protocol, protocol)));
        assert_eq!((&report["error"], &report["received"]), (&Value::Null, &50.into()));
    }
}

#[test]
fn a_full_queue_must_drop_exactly_the_oldest_messages() {
    let error_with = |dropped: u32| {
        let broker = Broker::start();
        let both = format!("--url stomp://{} --seed 1 --count 30", broker.address);
        let fill = perf(&format!("{both} --send-only --confirm 9 --send-header x-max-length:10"));
        assert_eq!(fill["error"], Value::Null);
        perf(&format!("{both} --receive-only --dropped {dropped} --stall 2"))["error"].clone()
    };
    assert_eq!(error_with(20), Value::Null);
    assert_eq!(error_with(19), "1 of 11 deliveries were lost");
    assert!(error_with(21).as_str().unwrap().contains("should have been dropped"));
}

#[test]
fn requests_get_replies() {
    check("--reply-to /queue/replies --window 10", [200, 0, 200]);
}

#[test]
fn a_fixed_rate_is_never_exceeded() {
    let broker = Broker::start();
    let report = perf(&format!("{} --rate 100 --duration 0.3", urls(&broker, "stomp", "amqp")));
    assert_eq!(report["error"], Value::Null);
    assert!(report["sent"].as_u64().unwrap() <= 30, "{report}");
}

#[test]
fn sending_ends_with_the_count_the_duration_or_the_input() {
    let broker = Broker::start();
    // Standard input is empty in these runs, so `--until-eof` ends at once.
    for (stop_option, most) in
        [("--count 3 --duration 999", 3), ("--count 999 --duration 0.1", 10), ("--until-eof", 499)]
    {
        let report = perf(&format!("{} --rate 100 {stop_option}", urls(&broker, "stomp", "amqp")));
        assert_eq!(report["error"], Value::Null);
        assert!(report["sent"].as_u64().unwrap() <= most, "{stop_option}: {report}");
    }
}

#[test]
fn a_receive_only_run_drains_the_backlog_of_a_send_only_run() {
    for (producer, consumer) in [("stomp", "amqp"), ("amqp", "stomp")] {
        let broker = Broker::start();
        let both = format!("{} --count 500 --producers 3", urls(&broker, producer, consumer));
        let fill = perf(&format!("{both} --seed 1 --send-only --confirm 50"));
        assert_eq!([&fill["confirmed"], &fill["received"]], [500, 0], "{fill}");
        let drain = perf(&format!("{both} --seed 1 --receive-only --ack batch"));
        assert_eq!([&drain["sent"], &drain["received"]], [0, 500], "{drain}");
        assert!(drain["error"].is_null() && drain["latency_micros"].is_null(), "{drain}");
        assert!(fill["first_arrival"].is_null() && drain["first_arrival"].is_f64());
    }
}

#[test]
fn a_receiving_run_fails_on_anything_but_its_own_backlog() {
    let drain_after = |fills: &[&str]| {
        let broker = Broker::start();
        let url = format!("--url stomp://{}", broker.address);
        for fill in fills {
            assert!(perf(&format!("{url} --send-only --confirm 9 {fill}"))["error"].is_null());
        }
        error_of(&format!("{url} --receive-only --seed 1 --count 10 --stall 2"))
    };
    assert_eq!(drain_after(&["--seed 1 --count 9"]), "1 of 10 deliveries were lost");
    assert!(drain_after(&["--seed 1 --count 5"; 2]).contains("1 of producer 0 was repeated"));
    assert!(drain_after(&["--seed 2 --count 10"]).contains("altered"));
}

#[test]
fn a_refusal_by_the_broker_is_reported() {
    let broker = Broker::start();
    for consumer in ["stomp", "amqp"] {
        let error = error_of(&format!("{} --selector (", urls(&broker, "stomp", consumer)));
        assert!(error.contains("refused") && error.contains("selector"), "{error}");
    }
}

#[test]
fn contradictory_options_are_refused_before_connecting() {
    let options = ["perf", "--count", "1", "--confirm", "1", "--backlog", "2"];
    let output =
        ferrymq().args(options).args(["--url", &start_faulty_broker(|_| ())]).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("--backlog cannot be more"));
}

/// Alters the bodies of the ten messages of a run before they are delivered.
type Fault = fn(&mut Vec<Vec<u8>>);

/// Starts a mock STOMP broker that serves one subscriber and never confirms a send, and returns its
/// URL.
fn start_faulty_broker(fault: Fault) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("stomp://{}", listener.local_addr().unwrap());
    let subscriber = Arc::new(Mutex::new(None));
    thread::spawn(move || {
        for socket in listener.incoming().take(2) {
            let connection = MockConnection {
                socket: socket.unwrap(),
                bodies: vec![],
                subscriber: subscriber.clone(),
            };
            thread::spawn(move || connection.serve(fault));
        }
    });
    url
}

struct MockConnection {
    socket: TcpStream,
    bodies: Vec<Vec<u8>>,
    subscriber: Arc<Mutex<Option<TcpStream>>>,
}

impl MockConnection {
    fn serve(mut self, fault: Fault) -> std::io::Result<()> {
        let mut decoder = Decoder::new(Version::V1_2, &Limits::default());
        let (mut input, mut chunk) = (BytesMut::new(), [0; 4096]);
        while let length @ 1.. = self.socket.read(&mut chunk)? {
            input.extend_from_slice(&chunk[..length]);
            while let Some(frame) = decoder.decode(&mut input).unwrap() {
                self.answer(&frame, fault)?;
            }
        }
        Ok(())
    }

    fn answer(&mut self, frame: &Frame<'_>, fault: Fault) -> std::io::Result<()> {
        match frame.command() {
            Command::Connect => {
                return self.socket.write_all(b"CONNECTED\nversion:1.2\n\n\0");
            }
            Command::Send => return self.hold(frame.body(), fault),
            Command::Subscribe => {
                *self.subscriber.lock().unwrap() = Some(self.socket.try_clone()?);
            }
            _ => {}
        }
        write!(self.socket, "RECEIPT\nreceipt-id:{}\n\n\0", frame.header("receipt").unwrap())
    }

    fn hold(&mut self, body: &[u8], fault: Fault) -> std::io::Result<()> {
        self.bodies.push(body.to_vec());
        if self.bodies.len() < 10 {
            return Ok(());
        }
        fault(&mut self.bodies);
        let mut wire = Vec::new();
        for body in &self.bodies {
            Writer::new(&mut wire, Version::V1_2, Command::Message).sized_body(body);
        }
        self.subscriber.lock().unwrap().as_ref().unwrap().write_all(&wire)
    }
}

#[test]
fn each_fault_of_a_broker_fails_the_run() {
    let run = |fault| format!("--url {} --count 10 --stall 2", start_faulty_broker(fault));
    assert_eq!(perf(&run(|_| ()))["error"], Value::Null);
    let faults: [(Fault, &str); 4] = [
        (|bodies| drop(bodies.remove(4)), "1 of 10 deliveries were lost"),
        (|bodies| bodies.push(bodies[9].clone()), "message 10 of producer 0 was repeated"),
        (|bodies| bodies.swap(4, 5), "message 5 of producer 0 was reordered"),
        (|bodies| bodies[4][1023] ^= 1, "a message was altered"),
    ];
    for (fault, expected) in faults {
        let error = error_of(&run(fault));
        assert!(error.starts_with(expected), "{error}");
    }
    assert!(error_of(&format!("{} --properties 1", run(|_| ()))).contains("altered"));
}

#[test]
fn confirmations_that_never_come_are_a_stall() {
    let error = error_of(&format!("--url {} --confirm 5 --stall 2", start_faulty_broker(|_| ())));
    assert_eq!(error, "stalled for 2s while sending");
}

#[test]
fn the_time_limit_is_told_apart_from_a_fault() {
    let report =
        perf(&format!("--url {} --confirm 5 --time-limit 0.2", start_faulty_broker(|_| ())));
    assert_eq!(report["timed_out"], true);
}
