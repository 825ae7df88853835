//! Tests the spellings of addresses, and their options.

use super::*;
use crate::{
    Access, Conversion, Flow, Limits, NamedSubscription, Overflow, Scope, Selector, StartPosition,
    Subscribe, SubscriptionName,
};

fn parse(text: &str) -> Result<Address, Refusal> {
    Address::parse(text, |_| Kind::Queue)
}

#[test]
fn every_spelling_has_one_canonical_form_that_parses_back() {
    for (canonical, spellings) in [
        ("/queue/a", &["queue://a", "/queues/a", "/amq/queue/a", "a", "/exchange//a"][..]),
        ("/topic/a", &["topic://a", "/exchange/amq.topic/a", "/exchanges/amq.topic/a"]),
        ("/queue/a/b c", &["/queues/a%2Fb%20c", "/queue/a%2Fb c"]),
        ("/queues/a%2Cb", &["/queues/a%2cb"]),
        ("/topic/a.>", &["/topic/a.#"]),
        ("/topic/t::q", &["t::q", "/queue/t::q"]),
        ("/topic/VirtualTopic.x::q", &["/queue/Consumer.q.VirtualTopic.x"]),
        ("/topic/a,/topic/b,/queue/c", &["topic://a, b, queue://c, a"]),
        ("/exchange/logs/a.*", &["/exchanges/logs/a.*"]),
        ("/exchange/amq.fanout", &["/exchange/amq.fanout/ignored"]),
        ("/remote-temp-queue/x", &["temp-queue://x", "/reply-queue/x"]),
    ] {
        for spelling in spellings {
            assert_eq!(parse(spelling).unwrap().to_string(), canonical);
            assert_eq!(parse(spelling), parse(canonical));
        }
    }
}

#[test]
fn a_name_that_looks_like_syntax_is_written_so_that_it_means_no_other() {
    for text in [
        "/exchanges/logs/a%2Cb",
        "/exchanges/logs/a%3A%3Ab",
        "/exchanges/logs/a%252Fb",
        "/exchange/logs:/::q",
        "/exchanges/amq.topic/a%3A::q",
        "/queues/a%20,b",
        "topic:///exchange/logs/a",
        "topic:///exchange/logs/.",
        "topic:///exchange/amq.topic/.a",
        "topic:///exchange//.a",
        "topic:///exchange/amq.fanout/.a",
    ] {
        assert_eq!(parse(&parse(text).unwrap().to_string()), parse(text), "{text}");
    }
}

#[test]
fn a_name_that_only_another_broker_serves_is_refused() {
    for text in [
        "/queue",
        "/management",
        "activemq.management",
        "/queue/activemq.management",
        "activemq.notifications",
        "topic://ActiveMQ.Scheduler.Management",
        "/queue/ActiveMQ.Statistics.Broker",
        "/topic/a,/topic/ActiveMQ.Advisory.>",
    ] {
        assert_eq!(parse(text).unwrap_err().condition, Condition::Unsupported, "{text}");
    }
    for text in ["queue", "/queue/management", "/queues/%2Fqueue", "ActiveMQ.DLQ", "/topic/>"] {
        assert_eq!(parse(&parse(text).unwrap().to_string()), parse(text));
    }
}

#[test]
fn a_bad_address_is_refused_with_the_cause() {
    for (text, cause) in [
        ("/queue/", "empty name"),
        ("a,,b", "empty name"),
        ("t::", "empty name"),
        ("a\nb", "control character"),
        ("/queues/%ff", "not UTF-8"),
        ("a?consumer.selector=n", "only a producer or consumer"),
        ("/temp-queue/x", "private"),
        ("/queues/Consumer.a%2Cb.VirtualTopic.x", "a comma"),
        ("Consumer.a .VirtualTopic.x", "a space"),
        ("temp-queue://a?,/queues/%3D", "a ?"),
    ] {
        assert!(parse(text).unwrap_err().reason.contains(cause), "{text}");
    }
}

#[test]
fn a_subject_is_a_routing_key_and_never_address_syntax() {
    for (target, subject, canonical) in [
        ("/queue", "a", "/queue/a"),
        ("/queue", "a,b?c=d::e", "/queues/a%2Cb%3Fc=d%3A%3Ae"),
        ("/exchange/", "a", "/queue/a"),
        ("/exchange/amq.topic", "a.b", "/topic/a.b"),
        ("/exchange/e/", "a.b", "/exchange/e/a.b"),
        ("/exchange/e", "", "/exchange/e"),
    ] {
        let address = Address::by_subject(target, subject).unwrap();
        assert_eq!(parse(&address).unwrap().to_string(), canonical);
    }
    for target in ["/queue/a", "/exchange/e/k", "/exchanges/e", "/exchange/amq.fanout", "a"] {
        assert_eq!(Address::by_subject(target, "k"), None, "{target}");
    }
}

const PREFETCH: Flow = Flow::Prefetch { messages: 1000, bytes: 1 << 20 };

fn with_options(text: &str) -> Result<Address, Refusal> {
    Address::parse_with_options(text, |_| Kind::Queue)
}

fn request(text: &str) -> Subscribe {
    Subscribe::new(with_options(text).unwrap(), PREFETCH)
}

fn applied(request: Subscribe) -> Subscribe {
    request.with_address_options(&Limits::default()).unwrap()
}

fn newest(size: u64) -> QueueSettings {
    let overflow = Some(Overflow::DropOldest);
    QueueSettings { max_messages: Some(size), overflow, ..QueueSettings::default() }
}

#[test]
fn a_consumers_options_become_fields_of_its_request() {
    let text = "topic://t?consumer.priority=-3&consumer.exclusive=TRUE&consumer.retroactive=true\
        &consumer.noLocal=true&consumer.prefetchSize=7&consumer.maximumPendingMessageLimit=9\
        &consumer.selector=n+%3D+1&consumer.dispatchAsync=false";
    let request = applied(request(text));
    assert_eq!(request.address, parse("topic://t").unwrap());
    assert_eq!((request.priority, request.access), (-3, Access::Exclusive));
    assert_eq!((request.start, request.no_local), (StartPosition::First, true));
    assert_eq!(request.flow, Flow::Prefetch { messages: 7, bytes: 1 << 20 });
    assert_eq!(request.selector.unwrap().text(), "n = 1");
    assert_eq!(request.settings, newest(9));
}

#[test]
fn options_for_topics_drop_nothing_from_a_queue_or_a_durable_subscription() {
    let options = "consumer.retroactive=true&consumer.maximumPendingMessageLimit=9";
    for (name, start) in [("q", StartPosition::Next), ("t::q", StartPosition::First)] {
        let request = applied(request(&format!("{name}?{options}")));
        assert_eq!((request.start, request.settings.is_empty()), (start, true));
    }
    let name = SubscriptionName { scope: Scope::Global, name: "s".into() };
    let named = Some(NamedSubscription { name, durable: true, shared: false });
    let durable = applied(Subscribe { named, ..request(&format!("topic://t?{options}")) });
    assert_eq!((durable.start, durable.settings.is_empty()), (StartPosition::First, true));
}

#[test]
fn the_request_takes_precedence_over_its_address_and_both_selectors_apply() {
    let request = applied(Subscribe {
        priority: 2,
        access: Access::Browse,
        settings: newest(3),
        selector: Selector::parse("a OR b", Conversion::Untyped, &Limits::default()).unwrap(),
        ..request("q?consumer-priority=1&exclusive=true&ring-size=5&consumer.selector=c")
    });
    assert_eq!((request.priority, request.access), (2, Access::Browse));
    assert_eq!(request.settings, newest(3));
    assert_eq!(request.selector.unwrap().text(), "(a OR b) AND (c)");
}

#[test]
fn a_producer_declares_only_the_settings_of_a_queue_or_subscription() {
    let settings = |text| with_options(text).unwrap().settings().cloned();
    assert_eq!(settings("q?ring-size=5&consumer.priority=1"), Some(newest(5)));
    assert_eq!(settings("t::q?ring-size=5"), Some(newest(5)));
    assert_eq!(settings("q?exclusive=true").unwrap().single_active_consumer, Some(true));
    for text in [
        "q",
        "q?ring-size=-1&exclusive=false&last-value=True&auto-delete=true&max-consumers=-1",
        "q?consumer.exclusive=true",
        "topic://t?ring-size=5",
        "t?routing-type=multicast&ring-size=5",
    ] {
        assert_eq!(settings(text), None, "{text}");
    }
}

#[test]
fn an_option_that_cannot_be_honoured_is_refused_by_name() {
    for (text, cause) in [
        ("q?consumer.priorty=1", "\"consumer.priorty\", which is not supported"),
        ("q?consumer.priority=high", "whole number"),
        ("q?consumer.prefetchSize=-1", "whole number"),
        ("q?exclusive=yes", "true or false"),
        ("q?ring-size=0", "positive"),
        ("q?ring-size=5&non-destructive=true", "only with the value false"),
        ("q?last-value-key=region", "only with the value _AMQ_LVQ_NAME"),
        ("q?consumer.selector=a&consumer.selector=b", "repeated"),
        ("q?consumer.selector=%ff", "not UTF-8"),
        ("t::q?auto-delete=true", "durable subscription"),
    ] {
        let reason = with_options(text).unwrap_err().reason;
        assert!(reason.contains(cause), "{reason}");
    }
}
