//! Tests properties and annotations that have unusual types, or that the broker adds.

use super::*;

fn described(name: &'static str, value: Value<'static>) -> Value<'static> {
    Value::Described(Box::new((Value::Symbol(name.into()), value)))
}

fn matches(text: &str, message: &Message) -> bool {
    let selector = Selector::parse(text, Conversion::Untyped, &Limits::default());
    selector.unwrap().unwrap().matches(&SelectorInput::new(message, 0))
}

#[test]
fn a_property_of_any_type_is_passed_on_and_reads_as_a_simple_value() {
    let bytes = map(
        descriptor::APPLICATION_PROPERTIES,
        &[
            ("span", described("com.microsoft:timespan", Value::Long(600))),
            ("tags", Value::List(vec!["a".into(), Value::Int(1)])),
            ("_AMQ_SCHED_DELIVERY", described("time", described("long", Value::Long(9000)))),
        ],
    );
    let message = with_metadata(validated(&bytes).unwrap());
    assert_eq!(render(&message, 0), bytes);
    let values: Vec<_> = properties_of(&message).into_iter().map(|(_, value)| value).collect();
    assert_eq!(values, [Value::Long(600), r#"["a",1]"#.into(), Value::Long(9000)]);
    assert_eq!(message.headers().deliver_at, Some(at(9000)));
}

#[test]
fn a_described_user_id_is_still_a_claim() {
    let claim = [("JMSXUserID", described("name", "admin".into()))];
    let incoming = validated(&map(descriptor::APPLICATION_PROPERTIES, &claim)).unwrap();
    assert!(incoming.headers.keyed && with_metadata(incoming).claimed_users().eq(["admin"]));
}

#[test]
fn a_selector_reads_message_annotations() {
    let annotations = [("x-opt-n", Value::Uint(2)), ("x-opt-list", Value::List(vec![]))];
    let message =
        with_metadata(validated(&map(descriptor::MESSAGE_ANNOTATIONS, &annotations)).unwrap());
    assert!(matches(r#""m.x-opt-n" = 2 AND "m.x-opt-list" IS NOT NULL"#, &message));
    assert!(matches(r#""x-opt-n" IS NULL AND "m.x-opt-other" IS NULL"#, &message));
}

#[test]
fn a_delay_may_be_a_floating_point_number() {
    let delayed = |millis| {
        let delay = [("x-opt-delivery-delay", Value::Double(millis))];
        validated(&map(descriptor::MESSAGE_ANNOTATIONS, &delay))
    };
    assert_eq!(delayed(49.5).unwrap().headers.deliver_at, Some(at(1050)));
    assert!(delayed(f64::NAN).is_err());
}

#[test]
fn only_a_jms_consumer_gets_a_dead_letters_reason_and_origin_as_properties() {
    let own = [("deadLetterReason", Value::from("stale")), ("n", Value::Int(1))];
    let bytes = [
        encoded(&Properties { subject: Some("s"), ..<_>::default() }),
        map(descriptor::APPLICATION_PROPERTIES, &own),
        section(descriptor::AMQP_VALUE, "body".into()),
    ];
    for format in [&FORMAT as &dyn Format, &Foreign] {
        let mut incoming = IncomingMessage { format, ..validated(&bytes.concat()).unwrap() };
        let origin = Destination::new(Kind::Queue, "a");
        incoming.annotate().dead_letter =
            Some(DeadLetter { origin, subscription: None, reason: "bad".into(), expired: None });
        let dead = with_metadata(incoming);
        let received = |mut renderer: Renderer| {
            let delivered = renderer.render(&dead, 0, at(1500), |p| [p.head, p.tail].concat());
            with_metadata(validated(&delivered).unwrap())
        };
        assert_eq!(properties_of(&received(Renderer::default())), properties_of(&dead));

        let for_jms = received(Renderer::for_qpid_jms());
        assert_eq!((for_jms.fields().subject, for_jms.body()), (Some("s".into()), dead.body()));
        let expected = [
            ("n", Value::Int(1)),
            ("deadLetterReason", "bad".into()),
            ("dlqDeliveryFailureCause", "bad".into()),
            ("originalDestination", "/queue/a".into()),
            ("_AMQ_ORIG_ADDRESS", "a".into()),
        ];
        assert_eq!(properties_of(&for_jms), expected.map(|(name, value)| (name.into(), value)));
        for (name, value) in &properties_of(&for_jms)[1..] {
            assert!(matches(&format!("{name} = '{value}'"), &dead), "{name} cannot be selected");
        }
    }
}
