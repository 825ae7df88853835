//! Tests of the six JMS body types, and of the encodings of structured bodies.

use ferrymq_jms::{Body, BodyType, Message, Value};
use ferrymq_stomp::Dialect;
use ferrymq_stomp::frame::Version;

use crate::peer::Peer;

fn map(header: (&str, &str), body: &str) -> Result<Message, String> {
    Peer::new().send(&[("body-type", "map"), header], body.as_bytes())
}

const TYPED: (&str, &str) = ("body-format", "typed-json");
const JSON: (&str, &str) = ("transformation", "jms-map-json");
const XML: (&str, &str) = ("transformation", "jms-map-xml");

#[test]
fn the_dialect_decides_what_a_length_means() {
    let headers = [("content-type", "text/plain"), ("content-length", "1")];
    let text = Peer::new().send(&headers, b"a").unwrap();
    assert_eq!(text.headers().body_type, BodyType::Text);

    let mut classic = Peer::with_dialect(Version::V1_2, Dialect::ActiveMq);
    assert_eq!(classic.send(&headers, b"a").unwrap().headers().body_type, BodyType::Bytes);
    assert_eq!(classic.receive("", &text).get("content-length"), None);
}

#[test]
fn text_with_a_nul_has_its_length_even_in_the_first_version() {
    let message =
        Peer::new().send(&[("body-type", "text"), ("content-length", "2")], b"a\0").unwrap();
    assert_eq!(
        Peer::with_dialect(Version::V1_0, Dialect::Default).receive("", &message).body,
        b"a\0"
    );
}

#[test]
fn only_a_body_of_which_nothing_was_said_is_untyped() {
    for (header, untyped) in [
        (("content-length", "0"), true),
        (("content-type", "a/b"), false),
        (("amq-msg-type", "text"), false),
    ] {
        assert_eq!(Peer::new().send(&[header], b"").unwrap().headers().untyped, untyped);
    }
}

#[test]
fn each_shape_of_classics_maps_is_read() {
    let expected = Body::Map(vec![(Value::String("a<".into()), Value::Long(7))]);
    for (header, body) in [
        (JSON, r#"{"map":{"entry":[{"string":"a<","long":7}]}}"#),
        (JSON, r#"{"map":[{"entry":{"long":"7","string":"a<"}}]}"#),
        (
            XML,
            "<?xml version=\"1.0\"?>\n<map>\n <entry><string>a&lt;</string> <long> 7 </long></entry></map>\n",
        ),
        (XML, "<map><entry><string>&#97;<![CDATA[<]]></string><long>7</long></entry></map>"),
    ] {
        assert_eq!(map(header, body).unwrap().body(), expected, "{body}");
    }
}

#[test]
fn a_map_that_cannot_be_read_whole_is_refused() {
    let twice = "<entry><string>k</string><null/></entry>".repeat(2);
    for (header, body, cause) in [
        (JSON, r#"{"map":{"entry":{"string":"k"}}}"#, "a string and one value"),
        (JSON, r#"{"map":{"entry":{"string":"k","byte":300}}}"#, "a bad byte"),
        (JSON, "[]", "its type is list"),
        (XML, &format!("<map>{twice}</map>"), "repeated"),
        (XML, "<map><entry><string>k</string><list/></entry></map>", "not a JMS type"),
        (XML, "<!DOCTYPE map [<!ENTITY a 'b'>]><map/>", "expected an element"),
        (XML, "<map><entry><string>k", "expected text"),
        (XML, "<map/><map/>", "one <map>"),
    ] {
        let refusal = map(header, body).unwrap_err();
        assert!(refusal.contains(cause), "{body}: {refusal}");
    }
}

#[test]
fn a_body_that_its_transformation_cannot_convert_is_passed_on_as_text() {
    for header in [JSON, XML, ("transformation", "jms-object-json"), ("transformation", "custom")] {
        let message = Peer::new().send(&[header], b"[1]").unwrap();
        assert_eq!(message.body(), Body::Text(b"[1]".into()));
        let reply = Peer::new().receive("transformation:jms-object-xml\n", &message);
        assert_eq!(reply.get("transformation"), Some(header.1));
        assert_eq!(Peer::new().send(&reply.headers, &reply.body).unwrap().body(), message.body());
    }
}

#[test]
fn a_subscriber_gets_a_map_as_it_asks_and_a_relay_keeps_it() {
    let typed = r#"{"map":[["s"," <\r"],["n",{"short":7}],["b",{"binary":"AP8="}],["z",null]]}"#;
    let message = map(TYPED, typed).unwrap();
    for (headers, body) in [
        ("", typed),
        (
            "transformation:jms-json\n",
            r#"{"map":{"entry":[{"string":["s"," <\r"]},{"string":"n","short":7},{"string":"b","byte-array":"AP8="},{"string":"z","null":null}]}}"#,
        ),
        (
            "transformation:jms-xml\n",
            "<map><entry><string>s</string><string> &lt;&#13;</string></entry>\
             <entry><string>n</string><short>7</short></entry>\
             <entry><string>b</string><byte-array>AP8=</byte-array></entry>\
             <entry><string>z</string><null></null></entry></map>",
        ),
    ] {
        let reply = Peer::new().receive(headers, &message);
        assert_eq!(str::from_utf8(&reply.body), Ok(body));
        assert_eq!(Peer::new().send(&reply.headers, &reply.body).unwrap().body(), message.body());
    }
}

#[test]
fn a_map_that_the_wanted_form_cannot_hold_comes_in_one_that_can() {
    let clashing = r#"{"map":[[{"int":1},"a"],["1","b"]]}"#;
    for (typed, arrives, format) in [
        (r#"{"map":[["k",[true]]]}"#, r#"{"k":[true]}"#, None),
        (r#"{"map":[["k","\u0001"]]}"#, r#"{"k":"\u0001"}"#, None),
        (clashing, clashing, Some("typed-json")),
    ] {
        let reply =
            Peer::new().receive("transformation:jms-map-xml\n", &map(TYPED, typed).unwrap());
        assert_eq!(str::from_utf8(&reply.body), Ok(arrives));
        assert_eq!((reply.get("transformation"), reply.get("body-format")), (None, format));
    }
}
