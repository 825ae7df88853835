//! Tests of the settings that clients declare, and of the permissions that those need.

use serde_json::json;

use crate::client::Api;
use crate::common::{Broker, Headers, PASSWORD, Stomp, Users, eventually, login};

const TTL: (&str, &str) = ("x-message-ttl", "600000");
const OTHER_TTL: (&str, &str) = ("x-message-ttl", "700000");

fn dead_letters_to(queue: &str) -> [(&str, &str); 2] {
    [("x-dead-letter-exchange", ""), ("x-dead-letter-routing-key", queue)]
}

/// A broker whose user `app` may send and consume, `sender` may only send, `reader` may consume
/// dead letters, and `root` may manage.
struct Fixture {
    broker: Broker,
    _users: Users,
}

impl Fixture {
    fn start(policies: &str) -> Self {
        let users = Users::of(&[
            &["root", "--admin"],
            &["app", "--send", "app.>", "--consume", "app.>"],
            &["sender", "--send", "app.>"],
            &["reader", "--consume", "DLQ.>"],
        ]);
        Self { broker: Broker::with_settings(&(users.setting() + policies)), _users: users }
    }

    fn api(&self) -> Api {
        Api::of(&self.broker).as_user("root", PASSWORD)
    }

    fn settings(&self, queue: &str) -> serde_json::Value {
        self.api().get(&format!("queues/{queue}"))["settings"].take()
    }

    /// Sends a frame as `user` on a connection of its own, and returns the error if there is one.
    fn try_as(&self, user: &str, command: &str, to: &str, headers: Headers) -> Result<(), String> {
        let mut client = Stomp::connect_with(&self.broker, &login(user));
        let usual: Headers = match command {
            "SEND" => &[("destination", to)],
            _ => &[("destination", to), ("id", "0"), ("ack", "client")],
        };
        let answer = client.round_trip(command, &[headers, usual].concat(), "");
        if answer.command == "ERROR" {
            return Err(answer.header("message").unwrap().into());
        }
        client.disconnect();
        Ok(())
    }

    #[track_caller]
    fn assert_refused(&self, user: &str, command: &str, to: &str, headers: Headers, cause: &str) {
        let reason = self.try_as(user, command, to, headers).unwrap_err();
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn anyone_may_repeat_or_omit_the_first_settings_and_no_client_may_change_them() {
    let mut fixture = Fixture::start("");
    fixture.try_as("sender", "SEND", "app.q", &[TTL]).unwrap();
    fixture.broker.crash_and_restart();
    for command in ["SEND", "SUBSCRIBE"] {
        fixture.try_as("app", command, "app.q", &[TTL]).unwrap();
        fixture.try_as("app", command, "app.q", &[]).unwrap();
        fixture.assert_refused("app", command, "app.q", &[OTHER_TTL], "another message_ttl");
        fixture.assert_refused(
            "app",
            command,
            "app.q",
            &[("x-expires", "5")],
            "no manage permission",
        );
    }
    assert_eq!(fixture.settings("app.q"), json!({"message_ttl_ms": 600_000}));
    assert_eq!(fixture.api().depth("app.q"), 3);

    fixture.assert_refused("root", "SUBSCRIBE", "app.q", &[("x-expires", "9")], "only a PUT");
}

#[test]
fn not_even_a_manager_endangers_the_messages_of_a_queue_by_declaring() {
    let fixture = Fixture::start("");
    (0..3).for_each(|_| fixture.try_as("root", "SEND", "app.q", &[]).unwrap());
    for (header, name) in [
        (("x-max-length", "1"), "max_messages"),
        (("x-max-length-bytes", "10"), "max_bytes"),
        (("x-message-ttl", "0"), "message_ttl"),
        (("x-expires", "1"), "expires_after"),
        (("x-delivery-limit", "0"), "max_failures"),
        (("x-dead-letter-routing-key", "app.other"), "dead_letter_queue"),
    ] {
        for command in ["SEND", "SUBSCRIBE"] {
            fixture.assert_refused("root", command, "app.q", &[header], name);
        }
    }
    fixture.assert_refused("root", "SEND", "app.q?ring-size=1", &[], "max_messages");
    assert_eq!((fixture.api().depth("app.q"), fixture.settings("app.q")), (3, json!({})));

    fixture.try_as("root", "SEND", "app.q", &dead_letters_to("DLQ.app.q")).unwrap();
    fixture.try_as("root", "SEND", "app.q?exclusive=true", &[]).unwrap();
    let expected = json!({"dead_letter_queue": "DLQ.app.q", "single_active_consumer": true});
    assert_eq!(fixture.settings("app.q"), expected);
    fixture.broker.wait_for_log("a client changed the settings of a queue");
}

#[test]
fn repeating_an_operators_cap_keeps_its_overflow() {
    let fixture = Fixture::start("[[policy]]\nqueues = 'app.policy'\nmax_messages = 1");
    fixture.api().put_json("queues/app.put", json!({"max_messages": 1}));
    for queue in ["app.policy", "app.put"] {
        fixture.try_as("root", "SEND", queue, &[("x-max-length", "1")]).unwrap();
        fixture.assert_refused("root", "SEND", queue, &[("x-max-length", "1")], "is full");
    }
}

#[test]
fn a_refused_send_to_a_list_leaves_no_settings() {
    let fixture = Fixture::start("");
    fixture.try_as("app", "SEND", "app.used", &[]).unwrap();
    for other in ["/queue/secret", "/topic/secret", "/queue/app.used"] {
        let list = format!("/queue/app.new,{other}");
        fixture.assert_refused("app", "SEND", &list, &[TTL], "permission");
    }
    assert_eq!(fixture.api().column("queues", "name"), json!(["app.used"]));
}

#[test]
fn an_http_send_declares_and_no_consumer_gets_the_arguments() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    for text in ["a", "b"] {
        api.send("q", "x-max-length=2&x-trace=1", text);
    }
    // The user id makes the broker copy this frame's headers one by one.
    let headers = [("x-max-length", "2"), ("x-trace", "1"), ("JMSXUserID", "u")];
    Stomp::connect(&broker).send("q", &headers, "c");
    assert!(!api.get("queues/q/messages").to_string().contains("x-max-length"));
    api.call("POST", "queues/q/messages?x-max-length=1", "d").fails(409, "max_messages");
    api.call("POST", "topics/t/messages?x-max-length=1", "d").fails(400, "max_messages");
    let mut consumer = Stomp::consumer(&broker, "q", &[]);
    for text in ["b", "c"] {
        let message = consumer.receive();
        let headers = ["x-max-length", "x-trace"].map(|name| message.header(name));
        assert_eq!((message.text(), headers), (text, [None, Some("1")]));
    }
}

#[test]
fn a_user_who_may_not_manage_can_only_tighten_a_policy() {
    let fixture = Fixture::start(
        "[[policy]]\nqueues = 'app.>'\nmax_messages = 3\nmessage_ttl = '10m'\n\
         max_failures = 2\nexpiry_queue = 'app.expired'",
    );
    for (header, name) in [
        (OTHER_TTL, "message_ttl"),
        (("x-overflow", "drop-head"), "overflow"),
        (("x-delivery-limit", "-1"), "max_failures"),
        (("x-expires", "1"), "expires_after"),
        (("x-dead-letter-routing-key", "app.other"), "dead_letter_queue"),
    ] {
        fixture.assert_refused("app", "SEND", "app.q", &[header], name);
    }
    fixture.assert_refused("app", "SUBSCRIBE", "app.expired", &[("x-message-ttl", "0")], "keeps");
    let tighter = [("x-max-length", "1"), ("x-max-length-bytes", "9999"), ("x-delay", "600000")];
    fixture.try_as("app", "SEND", "app.q", &tighter).unwrap();
    fixture.assert_refused("app", "SEND", "app.q", &tighter, "is full");
}

#[test]
fn neither_a_browser_nor_a_reader_of_dead_letters_declares_anything() {
    let fixture = Fixture::start("");
    let zero = ("x-message-ttl", "0");
    fixture.try_as("root", "SUBSCRIBE", "app.q", &[zero, ("browser", "true")]).unwrap();
    fixture.assert_refused("reader", "SUBSCRIBE", "DLQ.q", &[zero], "keeps dead letters");
    fixture.try_as("reader", "SUBSCRIBE", "DLQ.q", &dead_letters_to("DLQ.DLQ.q")).unwrap();
    assert_eq!([fixture.settings("app.q"), fixture.settings("DLQ.q")], [json!({}), json!({})]);
}

#[test]
fn a_full_dead_letter_queue_keeps_its_cap_and_the_default_one_takes_the_rest() {
    let fixture = Fixture::start("[[policy]]\nqueues = 'app.shared'\nmax_messages = 2");
    let headers = [("x-message-ttl", "0"), ("x-dead-letter-routing-key", "/queue/app.shared")];
    (0..5).for_each(|_| fixture.try_as("app", "SEND", "app.q", &headers).unwrap());
    let api = fixture.api();
    eventually("all have moved", || api.get("overview")["dead_letters"] == 3);
    assert_eq!([api.depth("app.shared"), api.depth("DLQ.app.q")], [2, 3]);
    fixture.assert_refused("root", "SEND", "app.r", &dead_letters_to("t::q"), "not a name");
}

#[test]
fn a_queue_does_not_expire_while_a_transaction_sends_to_it() {
    let broker = Broker::start();
    let (api, mut producer) = (Api::of(&broker), Stomp::connect(&broker));
    producer.request("BEGIN", &[("transaction", "t")], "");
    producer.send("q", &[("x-expires", "500"), ("transaction", "t")], "x");
    producer.send("later", &[("x-expires", "600")], "x");
    eventually("the later queue has expired", || api.column("queues", "name") == json!(["q"]));
    let mut consumer = Stomp::consumer(&broker, "q", &[]);
    producer.request("COMMIT", &[("transaction", "t")], "");
    assert_eq!(consumer.texts(1), ["x"]);
    assert_eq!(api.get("queues/q")["settings"], json!({"expires_after_ms": 500}));
}

#[test]
fn a_blank_persistent_header_means_persistent() {
    let mut broker = Broker::start();
    Stomp::connect(&broker).send("q", &[("persistent", "")], "x");
    broker.crash_and_restart();
    assert_eq!(broker.depth("q"), 1);
}

#[test]
fn a_client_that_repeats_its_settings_neither_fails_nor_undoes_an_operators_change() {
    let mut fixture = Fixture::start("");
    fixture.try_as("app", "SEND", "app.q", &[TTL]).unwrap();
    fixture.api().put_json("queues/app.q", json!({"message_ttl_ms": 900_000}));
    fixture.broker.stop_and_restart();
    ["app", "root"].iter().for_each(|user| fixture.try_as(user, "SEND", "app.q", &[TTL]).unwrap());
    assert_eq!(fixture.settings("app.q"), json!({"message_ttl_ms": 900_000}));
}

#[test]
fn a_queue_without_settings_takes_some_only_while_it_is_like_a_new_one() {
    let fixture = Fixture::start("");
    fixture.try_as("app", "SUBSCRIBE", "app.empty", &[]).unwrap();
    fixture.try_as("app", "SEND", "app.empty", &[TTL]).unwrap();
    fixture.try_as("app", "SEND", "app.used", &[]).unwrap();
    fixture.assert_refused("app", "SEND", "app.used", &[TTL], "no manage permission");
    fixture.try_as("app", "SUBSCRIBE", "app.t::s", &[]).unwrap();
    fixture.assert_refused("sender", "SEND", "app.t::s", &[TTL], "no manage permission");
    // The default dead-letter queue is no change.
    fixture.try_as("sender", "SEND", "app.used", &dead_letters_to("DLQ.app.used")).unwrap();
    assert_eq!(fixture.settings("app.used"), json!({}));
}

#[test]
fn a_dead_letter_queue_gives_no_access_that_the_user_lacks() {
    let fixture = Fixture::start("");
    let (foreign, own) = (dead_letters_to("payments"), dead_letters_to("app.failed"));
    for to in ["app.q", "app.t::s", "/topic/app.t"] {
        fixture.assert_refused("app", "SUBSCRIBE", to, &foreign, "no send permission");
    }
    fixture.assert_refused("sender", "SEND", "app.q", &own, "no consume permission");
    fixture.assert_refused("root", "SEND", "app.q", &dead_letters_to("a.>"), "not a name");
    let overview = fixture.api().get("overview");
    assert_eq!([&overview["queues"], &overview["subscriptions"]], [0, 0]);

    fixture.try_as("sender", "SEND", "app.plain", &dead_letters_to("DLQ.app.plain")).unwrap();
    fixture.try_as("app", "SUBSCRIBE", "app.q", &own).unwrap();
    fixture.try_as("sender", "SEND", "app.q", &own).unwrap();
    assert_eq!(fixture.settings("app.q"), json!({"dead_letter_queue": "app.failed"}));
}

#[test]
fn a_subscription_that_begins_with_retained_messages_is_new_and_keeps_its_limits() {
    let fixture = Fixture::start("[[policy]]\ntopics = 'app.t'\nretain_messages = 9");
    (0..3).for_each(|_| fixture.try_as("sender", "SEND", "/topic/app.t", &[]).unwrap());
    let retained = format!("subscriptions/{}", fixture.api().column("subscriptions", "id")[0]);
    fixture.api().call("PUT", &retained, r#"{"max_messages": 1}"#).fails(400, "only a policy");

    let mut consumer = Stomp::connect_with(&fixture.broker, &login("app"));
    let limits = [("x-max-length", "1"), ("x-message-ttl", "300"), ("prefetch-count", "1")];
    consumer.subscribe("/topic/app.t", &[&limits[..], &[("x-stream-offset", "first")]].concat());
    let counts = || fixture.api().get("overview")["counts"].take();
    eventually("the waiting message has expired", || counts()["expired"] == 1);
    assert_eq!(counts()["overflow_dropped"], 1);
}

#[test]
fn only_a_manager_may_exceed_the_cap_of_a_policy() {
    let fixture = Fixture::start("[[policy]]\nqueues = '>'\nmax_messages = 10");
    let (above, below) = ([("x-max-length", "11")], [("x-max-length", "9")]);
    fixture.assert_refused("app", "SEND", "app.a", &above, "limits max_messages to 10");
    fixture.try_as("app", "SEND", "app.a", &below).unwrap();
    fixture.try_as("root", "SEND", "app.b", &above).unwrap();
}

#[test]
fn an_idle_queue_keeps_its_settings_and_an_expired_one_gets_them_again() {
    let broker = Broker::with_settings("[[policy]]\nqueues = '>'\nidle_timeout = '1ms'");
    let api = Api::of(&broker);
    Stomp::consumer(&broker, "kept", &[TTL]).disconnect();
    Stomp::consumer(&broker, "plain", &[]).disconnect();
    let mut producer = Stomp::connect(&broker);
    for _ in 0..2 {
        producer.send("brief", &[("x-expires", "50")], "x");
        eventually("only one queue is left", || api.column("queues", "name") == json!(["kept"]));
    }
}
