//! Tests how the filters, properties and target of an attach reach the router.

use std::time::Duration;

use bytes::Bytes;
use ferrymq_amqp::codec::{Attach, Encoded, Fields, Source};
use ferrymq_amqp::message::Properties;
use ferrymq_amqp::transport::{Event, SendOptions};
use ferrymq_jms::{StartPosition, Subscribe, Value};

use super::Fixture;
use crate::encoded;
use crate::messages::at;

const OFFSET: &str = "rabbitmq:stream-offset-spec";
const SELECTOR: &str = "apache.org:selector-filter:string";

/// Returns the router's request and the source in the broker's answer, or the link's error.
fn subscribe(attach: Attach) -> Result<(Subscribe, Source), String> {
    let mut fixture = Fixture::new();
    match fixture.attach(attach).1.pop() {
        Some(Event::Attached(_, answer)) => {
            Ok((fixture.server.router.requests.remove(0), answer.source.unwrap()))
        }
        Some(Event::Detached { error: Some(error), .. }) => Err(error.to_string()),
        other => panic!("{other:?}"),
    }
}

fn fields(entries: &[(&str, Value<'_>)]) -> Fields {
    Fields(entries.iter().map(|(key, value)| ((*key).into(), Encoded::new(value))).collect())
}

fn filtered(address: &str, filters: &[(&str, Value<'_>)]) -> Result<(Subscribe, Source), String> {
    let mut attach = Attach::receiver("link", address);
    attach.source.as_mut().unwrap().filter = fields(filters);
    subscribe(attach)
}

fn described<'a>(name: &'a str, value: impl Into<Value<'a>>) -> Value<'a> {
    Value::Described(Box::new((Value::Symbol(name.into()), value.into())))
}

fn with_property(key: &str, value: Value<'_>) -> Result<Subscribe, String> {
    let properties = fields(&[(key, value)]);
    Ok(subscribe(Attach { properties, ..Attach::receiver("link", "q") })?.0)
}

#[test]
fn link_properties_give_the_priority_and_the_acknowledgement_timeout() {
    for key in ["priority", "rabbitmq:priority"] {
        let priority = |value| with_property(key, value).map(|request| request.priority);
        let values = [Value::Uint(5), Value::Long(-1), "7".into(), Value::Null];
        assert_eq!(values.map(priority), [5, -1, 7, 0].map(Ok));
        for invalid in ["high".into(), Value::Long(1 << 40)] {
            let error = priority(invalid).unwrap_err();
            assert!(error.starts_with("amqp:invalid-field") && error.contains(key), "{error}");
        }
    }
    let timeout = |value| with_property("rabbitmq:consumer-timeout", value).map(|r| r.ack_timeout);
    assert_eq!(timeout(Value::Uint(1500)), Ok(Some(Duration::from_millis(1500))));
    assert!(timeout(Value::Int(-1)).is_err());
}

#[test]
fn a_stream_offset_gives_the_start_position() {
    for (offset, start) in [
        ("first".into(), StartPosition::First),
        (Value::Symbol("next".into()), StartPosition::Next),
        (Value::Ulong(0), StartPosition::First),
        (Value::Timestamp(700), StartPosition::Since(at(700))),
        (Value::Timestamp(0), StartPosition::First),
        // The fixture's clock is at 1,000 ms.
        ("0s".into(), StartPosition::Since(at(1000))),
        ("4000000000Y".into(), StartPosition::First),
    ] {
        for filter in [("any key", described(OFFSET, offset.clone())), (OFFSET, offset.clone())] {
            let (request, source) = filtered("/topic/t", std::slice::from_ref(&filter)).unwrap();
            assert_eq!((request.start, source.filter), (start, fields(&[filter])));
        }
    }
    for (address, offset) in
        [("/topic/t", "last".into()), ("/topic/t", Value::Ulong(5)), ("q", "next".into())]
    {
        let error = filtered(address, &[(OFFSET, offset)]).unwrap_err();
        assert!(error.starts_with("amqp:not-implemented") && error.contains(OFFSET), "{error}");
    }
}

#[test]
fn every_selector_applies_with_or_without_its_descriptor() {
    let filters = [("x", described(SELECTOR, "a = 1")), ("jms-selector", "b = 2".into())];
    let (request, source) = filtered("q", &filters).unwrap();
    assert_eq!(request.selector.unwrap().text(), "(a = 1) AND (b = 2)");
    assert_eq!(source.filter, fields(&filters));
    assert!(filtered("q", &[("colour", "red".into())]).unwrap_err().contains("colour"));
}

#[test]
fn the_answer_says_that_a_source_which_is_not_durable_ends_with_its_link() {
    let mut attach = Attach::receiver("link", "/topic/t");
    let source = attach.source.as_mut().unwrap();
    (source.expiry_policy, source.timeout) = (Some("never".into()), 60);
    let (request, source) = subscribe(attach).unwrap();
    assert_eq!(request.named, None);
    assert_eq!((source.expiry_policy.as_deref(), source.timeout), (Some("link-detach"), 0));
}

#[test]
fn a_target_without_a_routing_key_takes_it_from_each_subject() {
    for (target, subject, sent) in [
        ("/queue", Some("a"), "send /queue/a"),
        ("/exchange/amq.topic", Some("a.b"), "send /topic/a.b"),
        ("/exchange/e", None, "send /exchange/e"),
        ("/exchange/e/k", Some("other"), "send /exchange/e/k"),
        ("/exchanges/e", Some("other"), "send /exchange/e"),
    ] {
        let mut fixture = Fixture::new();
        let (link, _) = fixture.attach(Attach::sender("link", target));
        let message = Bytes::from(encoded(&Properties { subject, ..Properties::default() }));
        let client = &mut fixture.client;
        client.transport.send(link, SendOptions::settled(0), (&message).into(), &mut client.output);
        fixture.exchange(vec![]);
        assert_eq!(fixture.commands().last().unwrap(), sent);
    }
}
