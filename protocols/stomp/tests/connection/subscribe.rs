//! Tests of the router request that each broker's `SUBSCRIBE` headers produce.

use std::time::Duration;

use ferrymq_jms::{
    Access, ConsumerId, Flow, Overflow, Scope, StartPosition, Subscribe, SubscriptionName,
    Timestamp,
};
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
        ("activemq.prefetchSize:-1", all, all),
        ("activemq.prefetchSize:", 1000, all),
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
        "no-local:maybe",
        "durable:2",
        "subscription-type:both",
        "activemq.priority:high",
        "x-consumer-timeout:-1",
        "x-stream-offset:last",
        "x-stream-offset:offset=7",
        "x-stream-filter:a",
    ] {
        let [error] = Peer::new().write(frame("SUBSCRIBE", line)).try_into().unwrap();
        let (name, _) = line.split_once(':').unwrap();
        assert!(error.get("message").unwrap().contains(name), "{error:?}");
    }
}

#[test]
fn a_durable_name_is_refused_only_where_the_client_may_mean_a_topic() {
    let subscribe = |lines| format!("SUBSCRIBE\nid:s\n{lines}\ndurable-subscription-name:n\n\n\0");
    let [error] = Peer::new().write(subscribe("destination:prices")).try_into().unwrap();
    assert!(error.get("message").unwrap().contains("/queue/prices is a queue"), "{error:?}");
    for (dialect, lines) in [
        (Dialect::Default, "destination:/queue/q"),
        (Dialect::Default, "destination:q\nsubscription-type:ANYCAST"),
        (Dialect::Default, "destination:Consumer.a.VirtualTopic.t"),
        (Dialect::RabbitMq, "destination:q"),
    ] {
        let mut peer = Peer::with_dialect(Version::V1_2, dialect);
        let unsubscribe = "UNSUBSCRIBE\nid:s\ndurable-subscription-name:n\n\n\0";
        assert_eq!(peer.write(subscribe(lines) + unsubscribe), []);
        assert_eq!((&peer.router.requests[0].named, &*peer.router.deleted), (&None, &[][..]));
    }
}

#[test]
fn durable_without_auto_delete_is_a_plain_subscription_as_in_rabbitmq() {
    let request = request("durable:true");
    assert_eq!((request.named, request.address.to_string()), (None, "/topic/t".into()));
}

#[test]
fn the_queue_of_a_virtual_topic_is_one_subscription_however_it_is_named() {
    let bind = "destination:/topic/VirtualTopic.t\nauto-delete:false\nx-queue-name:Consumer.a";
    for (topic, name) in [("t", "a"), ("other", "Consumer.a.VirtualTopic.other")] {
        let address = request(&format!("{bind}.VirtualTopic.{topic}")).address;
        assert_eq!(address.targets()[0].subscription.as_deref(), Some(name));
    }
}

#[test]
fn each_brokers_consumer_options_reach_the_request() {
    assert_eq!(
        [request("activemq.priority:7").priority, request("x-priority:-1").priority],
        [7, -1]
    );
    assert_eq!(request("x-consumer-timeout:1500").ack_timeout, Some(Duration::from_millis(1500)));
    assert_eq!(request("activemq.selector:a = 1").selector.unwrap().text(), "a = 1");
    assert_eq!(request("activemq.browser:true").access, Access::Browse);
    assert_eq!(request("destination: /topic/padded").address.to_string(), "/topic/padded");
}

#[test]
fn a_subscription_to_a_topic_may_start_in_the_past() {
    let since = StartPosition::Since(Timestamp::from_millis(1_619_432_061_000).unwrap());
    for (lines, start) in [
        ("activemq.retroactive:true", StartPosition::First),
        ("activemq.retroactive:false", StartPosition::Next),
        ("activemq.retroactive:true\ndestination:/queue/q", StartPosition::Next),
        ("x-stream-offset:first", StartPosition::First),
        ("x-stream-offset:offset=0", StartPosition::First),
        ("x-stream-offset:next", StartPosition::Next),
        ("x-stream-offset:timestamp=1619432061", since),
    ] {
        assert_eq!(request(lines).start, start, "{lines}");
    }
    let on_queue = frame("SUBSCRIBE", "x-stream-offset:next\ndestination:/amq/queue/q");
    let [error] = Peer::new().write(on_queue).try_into().unwrap();
    assert!(error.get("message").unwrap().contains("use a topic"), "{error:?}");
}

#[test]
fn the_pending_message_limit_applies_only_to_a_non_durable_subscription() {
    let settings = |rest| request(&format!("activemq.maximumPendingMessageLimit:{rest}")).settings;
    let limited = settings("5");
    assert_eq!((limited.max_messages, limited.overflow), (Some(5), Some(Overflow::DropOldest)));
    for rest in [
        "0",
        "-1",
        "5\ndestination:/queue/q",
        "5\nauto-delete:false",
        "5\nactivemq.subscriptionName:n",
    ] {
        assert!(settings(rest).is_empty(), "{rest}");
    }
}

#[test]
fn subscriptions_without_an_id_are_removed_by_their_destination() {
    for version in Version::ALL {
        let mut peer = Peer::with_dialect(version, Dialect::Default);
        let subscribe = |queue| format!("SUBSCRIBE\ndestination:{queue}\n\n\0");
        assert_eq!(peer.write(["a", "b", "a"].map(subscribe).concat()), []);
        let message = peer.send(&[("k", "v")], b"").unwrap();
        assert_eq!(peer.deliver(0, &message).get("subscription"), None);
        assert_eq!(peer.write("UNSUBSCRIBE\ndestination:a\n\n\0"), []);
        assert_eq!(peer.router.unsubscribed, [ConsumerId(1), ConsumerId(3)]);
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
