//! Tests that convert headers and properties from STOMP to the JMS model and back.

use std::ops::ControlFlow;

use ferrymq_jms::{
    Body, Fields, Format, Id, IncomingMessage, Kind, Layout, Message, Property, ReplyTo, Timestamp,
    Value,
};
use ferrymq_stomp::Dialect;
use ferrymq_stomp::frame::Version;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::peer::{NOW, Peer};

fn properties(message: &Message) -> Vec<(String, Value<'_>)> {
    let mut all = Vec::new();
    message.properties(|property| {
        all.push((property.name.into(), property.value));
        ControlFlow::Continue(())
    });
    all
}

/// Stands in for another protocol's format. It returns these fields and properties for any message.
struct ForeignFormat(Fields<'static>, Vec<(String, Value<'static>)>);

impl Format for ForeignFormat {
    fn validate(
        &self,
        _: bytes::Bytes,
        _: &ferrymq_jms::Limits,
        _: Timestamp,
    ) -> Result<IncomingMessage, ferrymq_jms::Refusal> {
        unreachable!("these tests neither import nor relay a message")
    }

    fn tag(&self) -> u8 {
        200
    }

    fn protocol(&self) -> &'static str {
        "stomp"
    }
    fn layout(&self, _: &[u8]) -> Option<Layout> {
        None
    }
    fn fields<'a>(&self, _: &'a Message) -> Fields<'a> {
        self.0.clone()
    }
    fn properties<'a>(
        &self,
        _: &'a Message,
        visit: &mut dyn FnMut(Property<'a>) -> ControlFlow<()>,
    ) {
        for (name, value) in self.1.clone() {
            let _ = visit(Property { name: name.into(), value, typed: true });
        }
    }
    fn body<'a>(&self, _: &'a Message) -> Body<'a> {
        Body::Text(b"text".into())
    }
}

fn foreign(fields: Fields<'static>, properties: Vec<(String, Value<'static>)>) -> Message {
    let model = Peer::new().send(&[("persistent", "false")], b"").unwrap();
    let format = Box::leak(Box::new(ForeignFormat(fields, properties)));
    let incoming = IncomingMessage { format, ..model.incoming().clone() };
    Message::new(incoming, model.metadata().clone(), std::sync::Arc::new(()))
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (name, value) in [
        ("priority", "high"),
        ("expires", "never"),
        ("expiration", "-1"),
        ("expiration", "inf"),
        ("persistent", "maybe"),
        ("JMSXGroupSeq", "4294967296"),
        ("destination-type", "both"),
        ("property-types", "n"),
        ("AMQ_SCHEDULED_DELAY", "soon"),
        ("body-format", "typed-json"),
        ("transaction", "unknown"),
    ] {
        let cause = Peer::new().send(&[(name, value)], b"").unwrap_err();
        assert!(cause.contains(name), "{cause}");
    }
}

#[test]
fn a_value_is_read_as_scripting_languages_write_it() {
    let headers = |name, value| *Peer::new().send(&[(name, value)], b"").unwrap().headers();
    for (value, persistent) in
        [("1", true), ("True", true), ("yes", true), ("0", false), ("", true)]
    {
        assert_eq!(headers("persistent", value).persistent, persistent, "{value:?}");
    }
    assert_eq!(headers("expires", "1700000000123.9").expires, Timestamp::from_millis(NOW + 123));
    for (name, value) in [
        ("expires", "-1"),
        ("expires", ""),
        ("priority", " "),
        ("timestamp", "2026-01-02T03:04:05Z"),
    ] {
        assert_eq!(headers(name, value), headers("other", ""), "{name}");
    }
}

#[test]
fn a_consumers_header_on_a_send_is_a_property() {
    for name in ["x-priority", "x-stream-offset", "x-stream-filter-value", "activemq.priority"] {
        let message = Peer::new().send(&[(name, "1")], b"").unwrap();
        assert_eq!(properties(&message), [(name.into(), Value::String("1".into()))]);
    }
}

#[test]
fn names_that_decode_alike_are_one_property() {
    let mut peer = Peer::new();
    let wire = b"SEND\ndestination:q\n\xe9:1\n\xc3\xa9:2\na\\b:3\na\\\\b:4\n\n\0";
    assert_eq!(peer.write(wire), []);
    let expected = [("é", "1"), ("a\\b", "3")];
    let expected = expected.map(|(name, text)| (name.into(), Value::String(text.into())));
    assert_eq!(properties(&peer.router.sent[0]), expected);
}

#[test]
fn only_a_consumer_of_a_virtual_topics_queue_is_told_the_topic() {
    let mut peer = Peer::new();
    let message = peer.send(&[("destination", "/topic/VirtualTopic.x.y")], b"").unwrap();
    for (subscribed, origin) in [
        ("/queue/Consumer.app.VirtualTopic.x.>", Some("/topic/VirtualTopic.x.y")),
        ("Consumer.app.VirtualTopic.x.y", Some("/topic/VirtualTopic.x.y")),
        ("/topic/VirtualTopic.x.>", None),
    ] {
        let reply = peer.receive(&format!("destination:{subscribed}\n"), &message);
        assert_eq!(reply.get("original-destination"), origin);
    }
}

#[test]
fn an_expiration_of_zero_has_passed_and_an_expires_of_zero_is_never() {
    let expiry = |name| Peer::new().send(&[(name, "0")], b"").unwrap().headers().expires;
    assert_eq!((expiry("expiration"), expiry("expires")), (Timestamp::from_millis(NOW), None));
}

#[test]
fn the_earlier_expiry_wins_and_priority_is_clamped() {
    let later = (NOW + 900).to_string();
    let headers =
        [("expires", &*later), ("expiration", "500"), ("priority", "99"), ("x-delay", "7")];
    let headers = *Peer::new().send(&headers, b"").unwrap().headers();
    assert_eq!(headers.expires, Timestamp::from_millis(NOW + 500));
    assert_eq!((headers.priority, headers.deliver_at), (9, Timestamp::from_millis(NOW + 7)));
}

#[test]
fn either_spelling_gives_the_group() {
    for name in ["JMSXGroupID", "_AMQ_GROUP_ID"] {
        let message = Peer::new().send(&[(name, "g")], b"").unwrap();
        assert_eq!(message.fields().group_id.as_deref(), Some("g"));
    }
}

#[test]
fn the_first_of_a_repeated_header_is_the_property() {
    let headers: Vec<_> = (0..40).map(|n| (format!("h{}", n % 20), n.to_string())).collect();
    let first = headers[..20].iter().map(|(name, text)| (name.clone(), Value::String(text.into())));
    assert_eq!(properties(&Peer::new().send(&headers, b"").unwrap()), first.collect::<Vec<_>>());
}

#[test]
fn a_temporary_reply_to_is_given_its_public_name() {
    let message = Peer::new().send(&[("reply-to", "/temp-queue/x")], b"").unwrap();
    let reply = Peer::new().receive("", &message);
    let addresses: Vec<_> = reply.headers.iter().filter(|(name, _)| name == "reply-to").collect();
    assert_eq!(addresses, [&("reply-to".into(), "/remote-temp-queue/secret".into())]);
}

#[test]
fn a_bare_reply_to_keeps_its_kind() {
    let reply_to = Some(ReplyTo { address: "t".into(), kind: Some(Kind::Topic) });
    let mut artemis = Peer::with_dialect(Version::V1_2, Dialect::Artemis);
    let from_artemis = artemis.send(&[("reply-to", "t")], b"").unwrap();
    for message in [foreign(Fields { reply_to, ..Fields::default() }, vec![]), from_artemis] {
        assert_eq!(Peer::new().receive("", &message).get("reply-to"), Some("/topic/t"));
    }
}

#[test]
fn a_property_with_a_nul_arrives_as_binary() {
    let message = foreign(Fields::default(), vec![("s".into(), Value::String("a\0".into()))]);
    let reply = Peer::new().receive("", &message);
    assert_eq!((reply.get("s"), reply.get("property-types")), (Some("YQA="), Some("s=binary")));
}

#[test]
fn a_wildcard_subscriber_sees_the_concrete_name_in_its_own_spelling() {
    let mut peer = Peer::new();
    let message = peer.send(&[("destination", "/topic/a.b")], b"").unwrap();
    for (subscribed, seen) in
        [("topic\\c//a.*", "topic://a.b"), ("/topic/a.b,/topic/c", "/topic/a.b")]
    {
        let reply = peer.receive(&format!("destination:{subscribed}\n"), &message);
        assert_eq!(reply.get("destination"), Some(seen));
    }
}

#[test]
fn a_consumer_of_several_queues_is_told_which_one_held_the_message() {
    let mut peer = Peer::new();
    let message = peer.send(&[("destination", "/queue/a.b")], b"").unwrap();
    for (subscribed, seen) in
        [("/queue/a.#", "/queue/a.b"), ("a.*", "a.b"), ("/queue/c,/queue/a.b", "/queue/a.b")]
    {
        let reply = peer.receive(&format!("destination:{subscribed}\n"), &message);
        assert_eq!(reply.get("destination"), Some(seen));
    }
}

const AWKWARD: &str = "[nc é:,=%\\\\\n\r]";

fn property() -> impl Strategy<Value = (String, Value<'static>)> {
    let text = || prop::string::string_regex(&format!("{AWKWARD}{{0,4}}")).unwrap();
    let name = prop_oneof![text(), "(property\\.){0,2}(ack|type|property-types|x|)"];
    let value = prop_oneof![
        text().prop_map(|text| Value::String(text.into())),
        any::<i16>().prop_map(Value::Short),
        any::<f64>().prop_map(Value::Double),
        Just(Value::Null),
    ];
    (name, value)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_senders_own_headers_arrive_unchanged_in_any_version(
        (from, to, alphabet) in prop_oneof![
            (1..3usize, 1..3usize, Just(AWKWARD)),
            (0..3usize, 0..3usize, Just("[nc\\\\é]")),
            (0..3usize, 0..3usize, Just("[nc]")),
        ],
        seed in prop::collection::vec((any::<bool>(), any::<[Index; 4]>()), 0..12),
    ) {
        let letters: Vec<char> = alphabet.trim_matches(['[', ']']).chars().collect();
        let text = |picks: &[Index]| picks.iter().map(|p| p.get(&letters)).collect::<String>();
        let headers: Vec<_> = seed.iter().map(|(own, picks)| match own {
            true => (format!("x{}", text(&picks[..2])), text(&picks[2..])),
            false => ("ack".into(), "forged".into()),
        }).collect();
        let with_dialect = |index: usize| Peer::with_dialect(Version::ALL[index], Dialect::Default);
        let message = with_dialect(from).send(&headers, b"body").unwrap();
        let incoming = message.incoming();
        prop_assert_eq!(incoming.format.layout(&incoming.encoded), Some(incoming.layout));

        let reply = with_dialect(to).receive("", &message);
        let own = |all: &[(String, String)]| {
            all.iter().filter(|(name, _)| name.starts_with('x')).cloned().collect::<Vec<_>>()
        };
        prop_assert_eq!(own(&reply.headers), own(&headers));
        prop_assert_eq!(reply.get("ack"), None);
    }

    #[test]
    fn a_relay_keeps_properties_and_ids(
        mut sent in prop::collection::vec(property(), 0..6),
        n in any::<u64>(),
    ) {
        sent.sort_by(|one, other| one.0.cmp(&other.0));
        sent.dedup_by(|one, other| one.0 == other.0);
        let fields = Fields {
            message_id: Some(Id::Ulong(n)),
            correlation_id: Some(Id::Binary(n.to_be_bytes().to_vec().into())),
            content_type: Some("application/x-odd".into()),
            group_sequence: Some(n as i32),
            ..Fields::default()
        };
        let original = foreign(fields, sent.clone());
        let reply = Peer::new().receive("", &original);
        let relayed = Peer::new().send(&reply.headers, &reply.body).unwrap();
        prop_assert_eq!(properties(&relayed), sent);
        prop_assert_eq!((relayed.fields(), relayed.body()), (original.fields(), original.body()));
        prop_assert!(!relayed.headers().persistent);
    }
}
