//! Tests the identifiers for STOMP's header names, and for what the broker adds to a dead letter.

use super::*;
use crate::{DeadLetter, Id};

fn matches(text: &str, message: &Message) -> bool {
    compile(text).matches(&SelectorInput::new(message, 0))
}

#[test]
fn a_stomp_header_name_means_that_header_unless_a_property_has_the_name() {
    let fields = Fields {
        message_id: Some(Id::Ulong(7)),
        correlation_id: Some(Id::String("c".into())),
        content_type: Some("text/csv".into()),
        content_encoding: Some("gzip".into()),
        ..Fields::default()
    };
    let format = fixed_format(fields, &[string("content-encoding", "own")]);
    let text = r#""amqp-message-id" = 'ID:AMQP_ULONG:7' AND [correlation-id] = 'c'
        AND "content-type" = 'text/csv' AND "content-encoding" = 'own' AND "reply-to" IS NULL"#;
    assert!(matches(text, &message(format, persistent())));
}

#[test]
fn a_dead_letters_reason_and_origin_take_precedence_over_its_properties() {
    let format = fixed_format(Fields::default(), &[string("dead-letter-reason", "forged")]);
    let live = message(format, persistent());
    assert!(matches(r#""dead-letter-reason" = 'forged' AND _AMQ_ORIG_ADDRESS IS NULL"#, &live));

    let mut incoming = live.incoming().clone();
    incoming.annotate().original_id = Some(MessageId { epoch: 1, serial: 2 });
    incoming.annotate().dead_letter = Some(DeadLetter {
        origin: Destination::new(Kind::Topic, "t"),
        subscription: None,
        reason: "a timeout occurred".into(),
        expired: Timestamp::from_millis(5),
    });
    let dead = live.derive(incoming, live.metadata().clone());
    for text in [
        r#""dead-letter-reason" LIKE '%timeout%'"#,
        r#""m.x-opt-dead-letter-reason" LIKE '%timeout%'"#,
        r#"hyphenated_props:original-destination = '/topic/t'"#,
        r#""m.x-opt-ORIG-ADDRESS" = 't'"#,
        r#""original-expires" = 5"#,
        r#""original-message-id" = 'ID:ferrymq-1-2'"#,
    ] {
        assert!(matches(text, &dead) && !matches(text, &live), "{text}");
    }
}

#[test]
fn a_second_selector_cannot_widen_the_first() {
    let narrow =
        |text| Selector::narrow(Some(compile("a")), text, Conversion::Untyped, &Limits::default());
    assert_eq!(narrow("b OR c").unwrap().unwrap().text(), "(a) AND (b OR c)");
    assert_eq!([narrow(" "), narrow("a")], [Ok(Some(compile("a"))), Ok(Some(compile("a")))]);
    assert!(narrow("b) OR (TRUE").is_err());
}
