//! What only a router under the test's control can show: what waits for a confirmation.

use bytes::{Buf, Bytes, BytesMut};
use ferrymq_amqp::Connection;
use ferrymq_amqp::codec::{
    AnyTarget, Attach, Begin, Coordinator, Declare, DeliveryState, Disposition, Encoded, Error,
    Fields, Open, Outcome, Performative, ReceiverSettleMode, Role, condition, frame,
};
use ferrymq_amqp::message::{Properties, write_value};
use ferrymq_amqp::transport::{Config, Event, LinkId, Login, Sending, SessionId};
use ferrymq_jms::{
    self as jms, Condition, Connection as _, ConsumerId, Context, Delivery, HeapSpool, Limits,
    Output, Phase, RequestId, Scope, Value,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::broker::Recorder;
use crate::messages::{arrive, at, stamped};
use crate::performatives::performative;
use crate::transport::End;
use crate::values::mutated;
use crate::{encoded, seeded};

struct Server {
    connection: Connection,
    router: Recorder,
    input: BytesMut,
}

impl Server {
    fn new() -> Self {
        let connection = Connection::new(Limits::default(), "broker", &["ANONYMOUS"]);
        Self { connection, router: Recorder::default(), input: BytesMut::new() }
    }

    fn handle(&mut self, bytes: &[u8], mut events: Vec<jms::Event>) -> Bytes {
        let mut output = Output::default();
        let context = &mut Context {
            now: at(1000),
            broker: &mut self.router,
            output: &mut output,
            spool: &mut HeapSpool,
        };
        self.input.extend_from_slice(bytes);
        self.connection.handle_input(context, &mut self.input);
        while self.connection.poll_login().is_some() {
            self.connection.handle_login_result(context, jms::LoginResult::Admitted(Vec::new()));
            self.connection.handle_input(context, &mut self.input);
        }
        self.connection.handle_events(context, events.drain(..));
        output.copy_to_bytes(output.remaining())
    }

    fn confirmation(&self) -> Vec<jms::Event> {
        vec![jms::Event::Confirmed(RequestId(self.router.request_ids))]
    }
}

struct Rig {
    client: End,
    server: Server,
    session: SessionId,
}

impl Rig {
    fn new() -> Self {
        let (mut client, mut server) = (End::dial(Config::new("me"), Login::None), Server::new());
        let answer = server.handle(&client.take_output(), vec![]);
        client.read(&answer, usize::MAX);
        let session = client.transport.begin(&mut client.output).unwrap();
        Self { client, server, session }
    }

    /// What the client hears once the broker has had its frames, and then `events`.
    fn exchange(&mut self, events: Vec<jms::Event>) -> Vec<Event> {
        let answer = self.server.handle(&self.client.take_output(), events);
        self.client.read(&answer, usize::MAX)
    }

    fn confirm(&mut self) -> Vec<Event> {
        self.exchange(self.server.confirmation())
    }

    fn attach(&mut self, attach: Attach) -> (LinkId, Vec<Event>) {
        let link = self.client.transport.attach(self.session, attach, &mut self.client.output);
        (link.unwrap(), self.exchange(vec![]))
    }

    fn send(&mut self, link: LinkId, sending: Sending, to: &str) {
        let message = Bytes::from(encoded(&Properties { to: Some(to), ..Properties::default() }));
        self.client.transport.send(link, sending, (&message).into(), &mut self.client.output);
    }

    fn commands(&mut self) -> Vec<String> {
        std::mem::take(&mut self.server.router.commands)
    }
}

fn delivery(tag: u64) -> jms::Event {
    let message = stamped(arrive(&[]).unwrap());
    jms::Event::Delivery(Delivery { consumer: ConsumerId(0), tag, redeliveries: 0, message })
}

/// The error with which the broker refuses a link, if it does.
fn refusal_of(attach: Attach) -> Option<String> {
    Rig::new().attach(attach).1.into_iter().find_map(|event| match event {
        Event::Detached { error, .. } => error.map(|error| error.to_string()),
        _ => None,
    })
}

#[test]
fn a_consumers_priority_is_refused_unless_it_is_zero() {
    for key in ["priority", "rabbitmq:priority"] {
        let ranked = |rank| {
            let properties = Fields(vec![(key.into(), Encoded::new(&rank))]);
            refusal_of(Attach { properties, ..Attach::receiver("link", "q") })
        };
        for rank in [Value::Int(1), Value::Long(-1), Value::String("high".into())] {
            let error = ranked(rank).unwrap();
            assert!(error.starts_with("amqp:not-implemented") && error.contains(key), "{error}");
        }
        assert_eq!([Value::Int(0), Value::Ubyte(0), Value::Null].map(ranked), [None, None, None]);
    }
}

#[test]
fn a_target_that_rabbitmq_routes_by_subject_is_refused() {
    for target in ["/queue", "/exchange/e", "/exchange/e/", "/exchange/amq.topic"] {
        let error = refusal_of(Attach::sender("link", target)).unwrap();
        assert!(error.starts_with("amqp:not-implemented") && error.contains("subject"), "{error}");
    }
    for target in ["/exchange/e/k", "/exchanges/e", "/exchange/amq.fanout"] {
        assert_eq!(refusal_of(Attach::sender("link", target)), None);
    }
    assert_eq!(refusal_of(Attach::receiver("link", "/exchange/e")), None);
}

#[test]
fn outcomes_and_credit_wait_for_the_router() {
    let mut rig = Rig::new();
    let (link, _) = rig.attach(Attach::sender("link", "q"));
    let credit = rig.client.transport.credit(link).into();
    (0..credit).for_each(|tag| rig.send(link, Sending::unsettled(tag), "q"));
    assert!(rig.exchange(vec![]).is_empty());

    let accepted = rig.confirm().into_iter().flat_map(|event| match event {
        Event::Disposition {
            sent, state: Some(DeliveryState::Outcome(Outcome::Accepted)), ..
        } => sent.tags,
        _ => 0..0,
    });
    assert!(accepted.eq(0..credit));
    assert!(rig.client.transport.credit(link) > 8000);
}

#[test]
fn an_anonymous_producer_resolves_each_address_once() {
    let mut rig = Rig::new();
    let (link, _) = rig.attach(Attach { target: None, ..Attach::sender("link", "") });
    ["a", "/topic/b", "a"].into_iter().for_each(|to| rig.send(link, Sending::settled(0), to));
    rig.exchange(vec![]);
    let expected =
        ["resolve a", "send /queue/a", "resolve /topic/b", "send /topic/b", "send /queue/a"];
    assert_eq!(rig.commands(), expected);
}

#[test]
fn a_refused_settled_send_is_told_on_whichever_frame_comes_next() {
    for leaving in ["not", "link", "session", "connection"] {
        let mut rig = Rig::new();
        let (link, _) = rig.attach(Attach::sender("link", "q"));
        rig.send(link, Sending::settled(0), "q");
        let End { transport, output, .. } = &mut rig.client;
        match leaving {
            "link" => transport.detach(link, true, None, output),
            "session" => transport.end(rig.session, None, output),
            "connection" => transport.close(None, output),
            _ => {}
        }
        assert!(rig.exchange(vec![]).is_empty());
        let refused =
            jms::Event::Refused(RequestId(1), Condition::LimitExceeded.because("it is full"));
        let events = [vec![refused], rig.server.confirmation()].concat();
        let answer = rig.server.handle(&[], events);
        let frame = frame::Frame::parse(&answer, usize::MAX).unwrap().unwrap();
        let error = match (leaving, frame.decode().unwrap().0) {
            ("not" | "link", Performative::Detach(detach)) => detach.error,
            ("session", Performative::End(end)) => end.error,
            ("connection", Performative::Close(close)) => close.error,
            other => panic!("{other:?}"),
        };
        assert_eq!(error.unwrap().to_string(), "amqp:resource-limit-exceeded: it is full");
    }
}

#[test]
fn a_goodbye_is_answered_once_all_before_it_is_on_disk() {
    let mut rig = Rig::new();
    rig.attach(Attach::receiver("link", "q"));
    rig.client.transport.close(None, &mut rig.client.output);
    assert!(rig.exchange(vec![]).is_empty());
    assert_eq!(rig.server.connection.phase(), Phase::Closing);
    assert!(rig.commands().ends_with(&["unsubscribe Clean".into(), "barrier".into()]));
    assert!(matches!(rig.confirm()[..], [Event::Closed(None)]));
    assert!(matches!(
        rig.server.connection.phase(),
        Phase::Closed(jms::CloseReason::ClientClosed(None))
    ));
}

#[test]
fn a_durable_subscription_is_on_disk_before_its_attach_and_its_deletion_are_answered() {
    let mut rig = Rig::new();
    let mut attach = Attach::receiver("s|global2", "/topic/t");
    let source = attach.source.as_mut().unwrap();
    (source.durable, source.capabilities) = (2, ["shared", "global"].into_iter().collect());
    let (link, heard) = rig.attach(attach);
    assert!(heard.is_empty());
    let named = rig.server.router.requests[0].named.clone().unwrap();
    assert_eq!((&*named.name.name, named.name.scope), ("s", Scope::Global));
    assert!(named.durable && named.shared);
    assert!(matches!(rig.confirm()[..], [Event::Attached(..)]));

    rig.commands();
    rig.client.transport.detach(link, true, None, &mut rig.client.output);
    assert!(rig.server.handle(&rig.client.take_output(), vec![]).is_empty());
    assert_eq!(rig.commands(), ["unsubscribe Clean", "delete s", "barrier"]);
}

#[test]
fn a_consumer_that_settles_second_waits_for_the_disk() {
    let mut rig = Rig::new();
    let rcv_settle_mode = ReceiverSettleMode::Second;
    let (link, _) = rig.attach(Attach { rcv_settle_mode, ..Attach::receiver("link", "q") });
    rig.client.transport.grant(link, 1, false, &mut rig.client.output);
    let Some(Event::Message(incoming)) = rig.exchange(vec![delivery(0)]).pop() else { panic!() };
    rig.commands();
    rig.client.transport.settle(
        incoming.delivery,
        Outcome::Accepted.into(),
        &mut rig.client.output,
    );
    assert!(rig.server.handle(&rig.client.take_output(), vec![]).is_empty());
    assert_eq!(rig.commands(), ["settle 0..1 Accepted", "barrier"]);
    assert!(!rig.server.handle(&[], rig.server.confirmation()).is_empty());
}

/// Has a consumer with `count` unsettled deliveries, whose ids start at zero.
fn holding(count: u32) -> Rig {
    let mut rig = Rig::new();
    let (link, _) = rig.attach(Attach::receiver("link", "q"));
    rig.client.transport.grant(link, count + 5, false, &mut rig.client.output);
    rig.exchange((0..count.into()).map(delivery).collect());
    rig.commands();
    rig
}

fn unsettled(first: u32, last: u32, state: DeliveryState) -> Vec<u8> {
    let (role, last, state) = (Role::Receiver, Some(last), Some(state));
    let mut bytes = Vec::new();
    frame::write(
        frame::AMQP,
        0,
        &Disposition { role, first, last, settled: false, state },
        0,
        &mut bytes,
    );
    bytes
}

#[test]
fn a_repeated_outcome_is_recorded_once() {
    let mut rig = holding(5);
    for (first, last) in [(1, 2), (1, 2), (2, 2), (0, 4), (0, 4)] {
        rig.server.handle(&unsettled(first, last, Outcome::Accepted.into()), vec![]);
    }
    let expected =
        ["1..3", "0..1", "3..5"].map(|tags| [format!("settle {tags} Accepted"), "barrier".into()]);
    assert_eq!(rig.commands(), expected.concat());
}

#[test]
fn a_repeated_transactional_outcome_is_recorded_once() {
    let mut rig = holding(2);
    let target = Some(AnyTarget::Coordinator(Coordinator::default()));
    let (control, _) = rig.attach(Attach { target, ..Attach::sender("control", "") });
    let mut declare = Vec::new();
    write_value(&Declare::default(), &mut declare);
    let End { transport, output, .. } = &mut rig.client;
    transport.send(control, Sending::unsettled(0), (&Bytes::from(declare)).into(), output);
    let Some(Event::Disposition {
        state: Some(DeliveryState::Outcome(Outcome::Declared(id))), ..
    }) = rig.exchange(vec![]).pop()
    else {
        panic!("no transaction was declared")
    };
    let accepted = DeliveryState::Transactional(id, Some(Outcome::Accepted));
    rig.server.handle(&unsettled(0, 1, accepted).repeat(100), vec![]);
    assert_eq!(rig.commands(), ["settle 0..2 Accepted"]);
}

#[test]
fn deliveries_pause_while_many_outcomes_wait_for_the_disk() {
    let mut rig = holding(16_384);
    let outcomes = (0..16_384).flat_map(|id| unsettled(id, id, Outcome::Released.into()));
    rig.server.handle(&outcomes.collect::<Vec<_>>(), vec![]);
    assert_eq!(rig.commands().last().unwrap(), "grant 0");
    rig.confirm();
    assert_eq!(rig.commands(), ["grant 5"]);
}

#[test]
fn only_the_start_of_a_long_rejection_is_kept_and_repeated() {
    let mut rig = holding(1);
    let mut error = Error::new(&"c".repeat(100_000), "d".repeat(100_000));
    error.info.0.push(("key".into(), Encoded::new(&"i".repeat(100_000))));
    rig.server.handle(&unsettled(0, 0, Outcome::rejected(error).into()), vec![]);
    let settlement = rig.server.handle(&[], rig.server.confirmation());
    assert!((2048..2200).contains(&settlement.len()), "{} bytes", settlement.len());
}

#[test]
fn a_delivery_that_finds_its_credit_withdrawn_goes_back() {
    let mut rig = Rig::new();
    let (link, _) = rig.attach(Attach::receiver("link", "q"));
    rig.client.transport.grant(link, 1, false, &mut rig.client.output);
    assert!(matches!(rig.exchange(vec![delivery(0), delivery(1)])[..], [Event::Message(_)]));
    assert!(rig.commands().ends_with(&["settle 1..2 Requeued".into(), "grant 0".into()]));
}

#[test]
fn a_stolen_link_is_closed_before_the_thief_is_answered() {
    let mut rig = Rig::new();
    let (old, _) = rig.attach(Attach::sender("link", "q"));
    rig.send(old, Sending::unsettled(0), "q");
    assert!(rig.attach(Attach::sender("link", "q")).1.is_empty());
    let heard = rig.confirm();
    let [Event::Disposition { .. }, Event::Detached { link, error, .. }, Event::Attached(..), ..] =
        &heard[..]
    else {
        panic!("{heard:?}")
    };
    assert_eq!((*link, &*error.as_ref().unwrap().condition), (old, condition::STOLEN));
}

/// An open connection and session, then frames whose handles are few enough to meet.
fn conversation() -> impl Strategy<Value = Vec<u8>> {
    let likely = |performative: &Performative<'_>| {
        !matches!(
            performative,
            Performative::Open(_) | Performative::Begin(_) | Performative::Close(_)
        )
    };
    vec(performative().prop_filter("would end it", likely), 1..12).prop_map(|performatives| {
        let begin = Begin { incoming_window: 2, ..Begin::default() };
        let receiver = Attach { handle: 1, ..Attach::receiver("in", "q") };
        let attaches =
            [Attach::sender("out", "q"), receiver].map(|a| Performative::Attach(a.into()));
        let start = [Performative::Open(Open::default().into()), Performative::Begin(begin)];
        let mut bytes = frame::AMQP_HEADER.to_vec();
        for (index, mut next) in (0..).zip(start.into_iter().chain(attaches).chain(performatives)) {
            match &mut next {
                Performative::Attach(attach) if index > 3 => attach.handle = index,
                Performative::Flow(flow) => flow.handle = flow.handle.map(|handle| handle % 2),
                Performative::Transfer(transfer) => transfer.handle = 0,
                Performative::Detach(detach) => detach.handle %= 2,
                _ => {}
            }
            frame::write(frame::AMQP, 0, &next, 0, &mut bytes);
        }
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, ..seeded() })]

    #[test]
    fn any_input_has_the_same_effect_however_it_is_split(
        bytes in prop_oneof![conversation(), mutated(conversation()), vec(any::<u8>(), 0..64)],
        step in 1..100usize,
    ) {
        let [whole, split] = [usize::MAX, step].map(|step| {
            let mut server = Server::new();
            bytes.chunks(step).for_each(|piece| drop(server.handle(piece, vec![])));
            server.handle(&[], [vec![delivery(0), delivery(1)], server.confirmation()].concat());
            // Links leave in no particular order.
            server.router.commands.sort();
            (format!("{:?}", server.connection.phase()), server.router.commands)
        });
        prop_assert_eq!(whole, split);
    }
}
