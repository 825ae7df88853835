//! Tests the encoding of performatives against fe2o3.

use fe2o3_amqp_types::performatives::Performative as Theirs;
use ferrymq_amqp::codec::*;
use ferrymq_jms::Value;
use proptest::collection::vec;
use proptest::option::of as maybe;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{encoded, seeded};

fn decode(bytes: &[u8]) -> Result<Performative<'_>, DecodeError> {
    Performative::decode(Item::parse(bytes)?.1)
}

fn number() -> impl Strategy<Value = u32> {
    prop_oneof![0..3u32, 250..260u32, any::<u32>()]
}

fn name() -> impl Strategy<Value = String> {
    prop_oneof![1..9usize, 250..260usize].prop_map(|length| "n".repeat(length))
}

fn symbols() -> impl Strategy<Value = Symbols> {
    vec(name(), 0..3).prop_map(|names| names.iter().map(String::as_str).collect())
}

fn fields() -> impl Strategy<Value = Fields> {
    maybe((name(), number())).prop_map(|entry| {
        Fields(entry.iter().map(|(key, n)| (key.as_str().into(), Encoded::new(n))).collect())
    })
}

fn error() -> impl Strategy<Value = Option<Error>> {
    maybe((maybe(name()), fields()).prop_map(|(description, info)| Error {
        condition: condition::NOT_FOUND.into(),
        description,
        info,
    }))
}

fn outcome() -> impl Strategy<Value = Outcome> {
    prop_oneof![
        select(vec![Outcome::Accepted, Outcome::Released]),
        error().prop_map(|error| Outcome::Rejected(error.map(Box::new))),
        any::<(bool, bool)>().prop_map(|(delivery_failed, undeliverable_here)| {
            Outcome::Modified { delivery_failed, undeliverable_here }
        }),
    ]
}

fn state() -> impl Strategy<Value = Option<DeliveryState>> {
    let id = || vec(any::<u8>(), 0..=36).prop_map(|octets| TxnId::new(&octets).unwrap());
    maybe(prop_oneof![
        outcome().prop_map(DeliveryState::Outcome),
        id().prop_map(|id| Outcome::Declared(id).into()),
        (number(), any::<u64>()).prop_map(|(section, at)| DeliveryState::Received(section, at)),
        (id(), maybe(outcome().boxed()))
            .prop_map(|(id, ending)| DeliveryState::Transactional(id, ending)),
    ])
}

prop_compose! {
    fn source()(
        address in maybe(name()), durable in 0..3u32, dynamic: bool, never: bool, copy: bool,
        default_outcome in maybe(outcome().boxed()), capabilities in symbols(),
        selector in maybe(Just("a = 1")),
    ) -> Source {
        let filter = selector.map(|text| {
            let described = (Value::Ulong(descriptor::SELECTOR_FILTER), Value::String(text.into()));
            ("selector".into(), Encoded::new(&Value::Described(Box::new(described))))
        });
        Source {
            address, durable, dynamic, default_outcome, capabilities,
            expiry_policy: never.then(|| "never".into()),
            distribution_mode: copy.then(|| "copy".into()),
            filter: Fields(filter.into_iter().collect()),
            ..Source::default()
        }
    }
}

prop_compose! {
    fn attach()(
        (name, handle, receives) in (name(), number(), any::<bool>()),
        modes in (0..3usize, 0..2usize), source in maybe(source().boxed()),
        (address, capabilities, kind) in (maybe(name()), symbols(), 0..3),
        initial_delivery_count in maybe(number()), max_message_size: Option<u64>,
        desired_capabilities in symbols(), properties in fields(),
    ) -> Performative<'static> {
        use {ReceiverSettleMode::*, SenderSettleMode::*};
        let target = match kind {
            0 => None,
            1 => Some(AnyTarget::Node(Target { address, capabilities, ..Target::default() })),
            _ => {
                let capabilities = ["amqp:local-transactions"].into_iter().collect();
                Some(AnyTarget::Coordinator(Coordinator { capabilities }))
            }
        };
        Performative::Attach(Box::new(Attach {
            name, handle, source, target, initial_delivery_count, max_message_size,
            desired_capabilities, properties,
            role: role(receives),
            snd_settle_mode: [Unsettled, Settled, Mixed][modes.0],
            rcv_settle_mode: [First, Second][modes.1],
            ..Attach::default()
        }))
    }
}

prop_compose! {
    fn open()(
        container_id in name(), hostname in maybe(name()), max_frame_size in number(),
        channel_max: u16, idle_time_out in maybe(number()), offered_capabilities in symbols(),
        properties in fields(),
    ) -> Performative<'static> {
        Performative::Open(Box::new(Open {
            container_id, hostname, max_frame_size, channel_max, idle_time_out,
            offered_capabilities, properties,
            ..Open::default()
        }))
    }
}

prop_compose! {
    fn counters()(n in vec(number(), 4), m in vec(maybe(number()), 5), flags: [bool; 3])
    -> Performative<'static> {
        let (next_outgoing_id, incoming_window, outgoing_window) = (n[0], n[1], n[2]);
        if flags[2] {
            let (remote_channel, handle_max) = (m[0].map(|n| n as u16), n[3]);
            return Performative::Begin(Begin {
                remote_channel, next_outgoing_id, incoming_window, outgoing_window, handle_max,
            });
        }
        Performative::Flow(Flow {
            next_incoming_id: m[0], incoming_window, next_outgoing_id, outgoing_window,
            handle: m[1], delivery_count: m[2], link_credit: m[3], available: m[4],
            drain: flags[0], echo: flags[1], properties: Fields::default(),
        })
    }
}

prop_compose! {
    fn transfer()(
        handle in number(), delivery_id in maybe(number()), tag in maybe(0..=32usize),
        message_format in maybe(number()), settled: Option<bool>, state in state(),
        flags: [bool; 3],
    ) -> Performative<'static> {
        let [more, resume, aborted] = flags;
        Performative::Transfer(Transfer {
            handle, delivery_id, message_format, settled, more, state, resume, aborted,
            delivery_tag: tag.map(|length| &[7; 32][..length]),
            rcv_settle_mode: more.then_some(ReceiverSettleMode::Second),
        })
    }
}

fn role(receives: bool) -> Role {
    if receives { Role::Receiver } else { Role::Sender }
}

pub(crate) fn performative() -> impl Strategy<Value = Performative<'static>> {
    let disposition = (any::<(bool, bool)>(), number(), maybe(number()), state());
    prop_oneof![
        open().boxed(),
        counters().boxed(),
        attach().boxed(),
        transfer().boxed(),
        disposition.prop_map(|((receives, settled), first, last, state)| {
            let role = role(receives);
            Performative::Disposition(Disposition { role, first, last, settled, state })
        }),
        (number(), any::<bool>(), error()).prop_map(|(handle, closed, error)| {
            Performative::Detach(Detach { handle, closed, error })
        }),
        error().prop_map(|error| Performative::End(End { error })),
        error().prop_map(|error| Performative::Close(Close { error })),
    ]
    .boxed()
}

/// Returns whether both codecs have the same values in the fields of the same name. A round trip
/// alone would miss swapped fields.
fn named_fields_agree(ours: &Performative<'_>, theirs: &Theirs) -> bool {
    match (ours, theirs) {
        (Performative::Open(a), Theirs::Open(b)) => {
            (&a.container_id, &a.hostname, a.max_frame_size, a.idle_time_out)
                == (&b.container_id, &b.hostname, b.max_frame_size.0, b.idle_time_out)
        }
        (Performative::Begin(a), Theirs::Begin(b)) => {
            (a.next_outgoing_id, a.incoming_window, a.outgoing_window, a.handle_max)
                == (b.next_outgoing_id, b.incoming_window, b.outgoing_window, b.handle_max.0)
        }
        (Performative::Attach(a), Theirs::Attach(b)) => {
            (&a.name, a.handle, a.initial_delivery_count, a.max_message_size)
                == (&b.name, b.handle.0, b.initial_delivery_count, b.max_message_size)
                && format!("{:?}", (a.role, a.snd_settle_mode, a.rcv_settle_mode))
                    == format!("{:?}", (&b.role, &b.snd_settle_mode, &b.rcv_settle_mode))
        }
        (Performative::Flow(a), Theirs::Flow(b)) => {
            (a.next_incoming_id, a.incoming_window, a.delivery_count, a.link_credit, a.drain)
                == (b.next_incoming_id, b.incoming_window, b.delivery_count, b.link_credit, b.drain)
        }
        (Performative::Transfer(a), Theirs::Transfer(b)) => {
            (a.handle, a.delivery_id, a.settled, a.more, a.aborted)
                == (b.handle.0, b.delivery_id, b.settled, b.more, b.aborted)
        }
        (Performative::Disposition(a), Theirs::Disposition(b)) => {
            (a.first, a.last, a.settled) == (b.first, b.last, b.settled)
        }
        (Performative::Detach(a), Theirs::Detach(b)) => {
            (a.handle, a.closed) == (b.handle.0, b.closed)
        }
        (Performative::End(a), Theirs::End(b)) => a.error.is_some() == b.error.is_some(),
        (Performative::Close(a), Theirs::Close(b)) => a.error.is_some() == b.error.is_some(),
        _ => false,
    }
}

/// Returns whether the performative uses transactions. fe2o3 supports them only with a Cargo
/// feature that would apply to every build in the workspace.
fn is_transactional(performative: &Performative<'_>) -> bool {
    match performative {
        Performative::Attach(attach) => matches!(attach.target, Some(AnyTarget::Coordinator(_))),
        Performative::Transfer(Transfer { state, .. })
        | Performative::Disposition(Disposition { state, .. }) => matches!(
            state,
            Some(DeliveryState::Transactional(..) | DeliveryState::Outcome(Outcome::Declared(_)))
        ),
        _ => false,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]

    #[test]
    fn a_performative_reads_back_as_it_was_written(ours in performative()) {
        let bytes = encoded(&ours);
        prop_assert_eq!(decode(&bytes), Ok(ours));
    }

    #[test]
    fn a_performative_goes_through_fe2o3_and_back(
        ours in performative().prop_filter("unknown to fe2o3", |ours| !is_transactional(ours)),
    ) {
        let theirs: Theirs = serde_amqp::from_slice(&encoded(&ours)).unwrap();
        prop_assert!(named_fields_agree(&ours, &theirs), "{theirs:?}");
        let bytes = serde_amqp::to_vec(&theirs).unwrap();
        prop_assert_eq!(decode(&bytes), Ok(ours));
    }
}

#[test]
fn a_descriptor_may_be_a_symbol_and_a_capability_may_stand_alone() {
    let mut fields = vec![Value::Null; 8];
    (fields[0], fields[7]) = (Value::String("c".into()), Value::Symbol("x".into()));
    let described = (Value::Symbol("amqp:open:list".into()), Value::List(fields));
    let offered_capabilities = ["x"].into_iter().collect();
    let open = Open { container_id: "c".into(), offered_capabilities, ..Open::default() };
    let bytes = encoded(&Value::Described(Box::new(described)));
    assert_eq!(decode(&bytes), Ok(Performative::Open(Box::new(open))));
}

#[test]
fn a_missing_field_is_named() {
    let transfer_without_fields = [0x00, 0x53, 0x14, 0x45];
    assert_eq!(decode(&transfer_without_fields), Err(DecodeError::Field("transfer.handle")));
}
