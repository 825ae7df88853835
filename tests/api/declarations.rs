//! Tests of the settings that clients declare, and of the permissions that those need.

use serde_json::json;

use crate::client::Api;
use crate::common::{Broker, Headers, PASSWORD, Stomp, Users, eventually, login};

const TTL: (&str, &str) = ("x-message-ttl", "600000");
const OTHER_TTL: (&str, &str) = ("x-message-ttl", "700000");

fn dead_letters_to(queue: &str) -> [(&str, &str); 2] {
    [("x-dead-letter-exchange", ""), ("x-dead-letter-routing-key", queue)]
}

/// A broker whose user `app` may send and consume, `sender` may only send, and `root` may manage.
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
fn anyone_may_repeat_or_omit_the_first_settings_and_only_a_manager_may_change_them() {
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

    fixture.try_as("root", "SUBSCRIBE", "app.q", &[("x-expires", "900000")]).unwrap();
    let expected = json!({"message_ttl_ms": 600_000, "expires_after_ms": 900_000});
    assert_eq!(fixture.settings("app.q"), expected);
    fixture.broker.wait_for_log("a client changed the settings of a queue");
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
