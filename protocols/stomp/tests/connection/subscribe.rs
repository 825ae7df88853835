//! Tests of the router request that each broker's `SUBSCRIBE` headers produce.

use ferrymq_jms::{Access, Flow, Scope, Subscribe, SubscriptionName};
use ferrymq_stomp::Dialect;
use ferrymq_stomp::frame::Version;

use crate::peer::Peer;

fn frame(command: &str, lines: &str) -> String {
    format!("{command}\n{lines}\nid:s\ndestination:/topic/t\nack:client\n\n\0")
}

fn request(lines: &str) -> Subscribe {
    let mut peer = Peer::new();
    assert_eq!(peer.write(frame("SUBSCRIBE", lines)), []);
    peer.router.requests.remove(0)
}

#[test]
fn each_prefetch_header_sets_the_window() {
    let all = usize::MAX;
    for (line, messages, bytes) in [
        ("other:1", 1000, all),
        ("activemq.prefetchSize:5", 5, all),
        ("activemq.prefetchSize:0", 1, all),
        ("prefetch-count:5", 5, all),
        ("prefetch-count:0", all, all),
        ("consumer-window-size:0", all, 1),
        ("consumer-window-size:-1", all, all),
    ] {
        assert_eq!(request(line).flow, Flow::Prefetch { messages, bytes }, "{line}");
    }
}

#[test]
fn each_kind_of_access_has_its_header() {
    assert_eq!(request("activemq.exclusive:true").access, Access::Exclusive);
    assert_eq!(request("exclusive:true").access, Access::Private);
    assert_eq!(request("exclusive:false").access, Access::Competing);
    let browser = request("browser:true\nack:auto");
    assert_eq!((browser.access, browser.settle_on_write), (Access::Browse, false));
}

#[test]
fn a_durable_subscription_is_deleted_only_by_name_whether_active_or_not() {
    let (mine, topics) = (Scope::Client("me".into()), Scope::Topic("t".into()));
    for (lines, scope, name) in [
        ("activemq.subscriptionName:n", &mine, "n"),
        ("durable-subscription-name:n", &mine, "n"),
        ("durable:true\nauto-delete:false", &topics, "s"),
        ("persistent:true\nauto-delete:false\nx-queue-name:n", &topics, "n"),
    ] {
        let (subscribe, delete) = (frame("SUBSCRIBE", lines), frame("UNSUBSCRIBE", lines));
        let keep = "UNSUBSCRIBE\nid:s\n\n\0";
        let mut peer = Peer::new();
        assert_eq!(peer.write([&subscribe, &delete, &subscribe, keep, &delete].concat()), []);
        let name = SubscriptionName { scope: scope.clone(), name: name.into() };
        assert_eq!(peer.router.deleted, [name.clone(), name], "{lines}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for line in [
        "ack:sometimes",
        "prefetch-count:-1",
        "activemq.prefetchSize:many",
        "no-local:1",
        "durable:yes",
        "durable:true",
        "subscription-type:both",
        "transformation:jms-object-json",
        "activemq.retroactive:true",
        "x-dead-letter-exchange:x",
        "x-queue-type:stream",
    ] {
        let [error] = Peer::new().write(frame("SUBSCRIBE", line)).try_into().unwrap();
        let (name, _) = line.split_once(':').unwrap();
        assert!(error.get("message").unwrap().contains(name), "{error:?}");
    }
}

#[test]
fn a_queue_has_no_durable_subscription() {
    let subscribe = "SUBSCRIBE\nid:s\ndestination:prices\ndurable-subscription-name:n\n\n\0";
    let [error] = Peer::new().write(subscribe).try_into().unwrap();
    assert!(error.get("message").unwrap().contains("/queue/prices is a queue"), "{error:?}");
}

#[test]
fn a_refused_queue_argument_names_what_to_use_instead() {
    for (name, remedy) in [
        ("x-message-ttl", "default_ttl"),
        ("x-max-length", "max_messages"),
        ("x-max-length-bytes", "max_bytes"),
        ("x-overflow", "max_messages"),
        ("x-expires", "idle_timeout"),
        ("x-max-age", "default_ttl"),
        ("activemq.maximumPendingMessageLimit", "default_ttl"),
        ("activemq.priority", "activemq.exclusive"),
        ("x-priority", "activemq.exclusive"),
    ] {
        let mut peer = Peer::new();
        let [error] = peer.write(frame("SUBSCRIBE", &format!("{name}:1"))).try_into().unwrap();
        let message = error.get("message").unwrap();
        assert!(message.starts_with(&format!("{name} ")) && message.contains(remedy), "{message}");
        assert!(peer.router.requests.is_empty());
    }
}

#[test]
fn only_rabbitmqs_dialect_subscribes_a_client_to_its_reply_to() {
    for (dialect, subscriptions) in [(Dialect::Default, 0), (Dialect::RabbitMq, 1)] {
        let mut peer = Peer::with_dialect(Version::V1_2, dialect);
        for _ in 0..2 {
            peer.send(&[("reply-to", "/temp-queue/x")], b"").unwrap();
        }
        assert_eq!(peer.router.requests.len(), subscriptions);
    }
}
