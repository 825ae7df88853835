//! Tests the broker's side of a connection against a mock broker, which lets each test decide when
//! requests are confirmed.

mod attach;
mod memory;

use bytes::{Buf, Bytes, BytesMut};
use ferrymq_amqp::Connection;
use ferrymq_amqp::codec::{
    AnyTarget, Attach, Begin, Coordinator, Declare, DeliveryState, Disposition, Encoded, Error,
    Open, Outcome, Performative, ReceiverSettleMode, Role, condition, frame,
};
use ferrymq_amqp::message::{Properties, write_value};
use ferrymq_amqp::transport::{Config, Event, LinkId, Login, SendOptions, SessionId};
use ferrymq_jms::{
    self as jms, Condition, Connection as _, ConsumerId, Context, Delivery, HeapSpool, Limits,
    Output, Phase, RequestId, Scope,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::broker::RecordingBroker;
use crate::messages::{at, validated, with_metadata};
use crate::performatives::performative;
use crate::transport::End;
use crate::values::mutated;
use crate::{encoded, seeded};

struct Server {
    connection: Connection,
    router: RecordingBroker,
    input: BytesMut,
}

impl Server {
    fn new() -> Self {
        let connection = Connection::new(Limits::default(), "broker", &["ANONYMOUS"]);
        Self { connection, router: RecordingBroker::default(), input: BytesMut::new() }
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

struct Fixture {
    client: End,
    server: Server,
    session: SessionId,
}

impl Fixture {
    fn new() -> Self {
        let (mut client, mut server) = (End::dial(Config::new("me"), Login::None), Server::new());
        let answer = server.handle(&client.take_output(), vec![]);
        client.read(&answer, usize::MAX);
        let session = client.transport.begin(&mut client.output).unwrap();
        Self { client, server, session }
    }

    /// Gives the broker the client's frames and then `events`, and returns the client's resulting
    /// events.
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

    fn send(&mut self, link: LinkId, sending: SendOptions, to: &str) {
        let message = Bytes::from(encoded(&Properties { to: Some(to), ..Properties::default() }));
        self.client.transport.send(link, sending, (&message).into(), &mut self.client.output);
    }

    fn commands(&mut self) -> Vec<String> {
        std::mem::take(&mut self.server.router.commands)
    }
}

fn delivery(tag: u64) -> jms::Event {
    let message = with_metadata(validated(&[]).unwrap());
    jms::Event::Delivery(Delivery { consumer: ConsumerId(0), tag, redeliveries: 0, message })
}

#[test]
fn the_heartbeat_grace_sets_how_long_a_client_may_be_silent() {
    for (heartbeat_grace_percent, seconds) in [(200, 60), (350, 105)] {
        let limits = Limits { heartbeat_grace_percent, ..Limits::default() };
        let connection = Connection::new(limits, "broker", &["ANONYMOUS"]);
        let mut server = Server { connection, ..Server::new() };
        server.handle(&End::dial(Config::new("me"), Login::None).take_output(), vec![]);
        let allowed = server.connection.heartbeats().expect_within;
        assert_eq!(allowed.map(|time| time.as_secs()), Some(seconds));
    }
}

#[test]
fn outcomes_and_credit_wait_for_the_router() {
    let mut fixture = Fixture::new();
    let (link, _) = fixture.attach(Attach::sender("link", "q"));
    let credit = fixture.client.transport.credit(link).into();
    (0..credit).for_each(|tag| fixture.send(link, SendOptions::unsettled(tag), "q"));
    assert!(fixture.exchange(vec![]).is_empty());

    let accepted = fixture.confirm().into_iter().flat_map(|event| match event {
        Event::Disposition {
            sent, state: Some(DeliveryState::Outcome(Outcome::Accepted)), ..
        } => sent.tags,
        _ => 0..0,
    });
    assert!(accepted.eq(0..credit));
    assert!(fixture.client.transport.credit(link) > 8000);
}

#[test]
fn an_anonymous_producer_resolves_each_address_once() {
    let mut fixture = Fixture::new();
    let (link, _) = fixture.attach(Attach { target: None, ..Attach::sender("link", "") });
    ["a", "/topic/b", "a"]
        .into_iter()
        .for_each(|to| fixture.send(link, SendOptions::settled(0), to));
    fixture.exchange(vec![]);
    let expected =
        ["resolve a", "send /queue/a", "resolve /topic/b", "send /topic/b", "send /queue/a"];
    assert_eq!(fixture.commands(), expected);
}

#[test]
fn a_refused_presettled_send_is_reported_in_the_next_detach_end_or_close() {
    for leaving in ["not", "link", "session", "connection"] {
        let mut fixture = Fixture::new();
        let (link, _) = fixture.attach(Attach::sender("link", "q"));
        fixture.send(link, SendOptions::settled(0), "q");
        let End { transport, output, .. } = &mut fixture.client;
        match leaving {
            "link" => transport.detach(link, true, None, output),
            "session" => transport.end(fixture.session, None, output),
            "connection" => transport.close(None, output),
            _ => {}
        }
        assert!(fixture.exchange(vec![]).is_empty());
        let refused =
            jms::Event::Refused(RequestId(1), Condition::LimitExceeded.because("it is full"));
        let events = [vec![refused], fixture.server.confirmation()].concat();
        let answer = fixture.server.handle(&[], events);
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
fn a_close_is_answered_once_all_earlier_work_is_on_disk() {
    let mut fixture = Fixture::new();
    fixture.attach(Attach::receiver("link", "q"));
    fixture.client.transport.close(None, &mut fixture.client.output);
    assert!(fixture.exchange(vec![]).is_empty());
    assert_eq!(fixture.server.connection.phase(), Phase::Closing);
    assert!(fixture.commands().ends_with(&["unsubscribe Clean".into(), "barrier".into()]));
    assert!(matches!(fixture.confirm()[..], [Event::Closed(None)]));
    assert!(matches!(
        fixture.server.connection.phase(),
        Phase::Closed(jms::CloseReason::ClientClosed(None))
    ));
}

#[test]
fn a_durable_subscription_is_on_disk_before_its_attach_and_its_deletion_are_answered() {
    let mut fixture = Fixture::new();
    let mut attach = Attach::receiver("s|global2", "/topic/t");
    let source = attach.source.as_mut().unwrap();
    (source.durable, source.capabilities) = (2, ["shared", "global"].into_iter().collect());
    let (link, events) = fixture.attach(attach);
    assert!(events.is_empty());
    let named = fixture.server.router.requests[0].named.clone().unwrap();
    assert_eq!((&*named.name.name, named.name.scope), ("s", Scope::Global));
    assert!(named.durable && named.shared);
    assert!(matches!(fixture.confirm()[..], [Event::Attached(..)]));

    fixture.commands();
    fixture.client.transport.detach(link, true, None, &mut fixture.client.output);
    assert!(fixture.server.handle(&fixture.client.take_output(), vec![]).is_empty());
    assert_eq!(fixture.commands(), ["unsubscribe Clean", "delete s", "barrier"]);
}

#[test]
fn a_consumer_that_settles_second_waits_for_the_disk() {
    let mut fixture = Fixture::new();
    let rcv_settle_mode = ReceiverSettleMode::Second;
    let (link, _) = fixture.attach(Attach { rcv_settle_mode, ..Attach::receiver("link", "q") });
    fixture.client.transport.grant(link, 1, false, &mut fixture.client.output);
    let Some(Event::Message(incoming)) = fixture.exchange(vec![delivery(0)]).pop() else {
        panic!("expected a message")
    };
    fixture.commands();
    fixture.client.transport.settle(
        incoming.delivery,
        Outcome::Accepted.into(),
        &mut fixture.client.output,
    );
    assert!(fixture.server.handle(&fixture.client.take_output(), vec![]).is_empty());
    assert_eq!(fixture.commands(), ["settle 0..1 Accepted", "barrier"]);
    assert!(!fixture.server.handle(&[], fixture.server.confirmation()).is_empty());
}

/// Returns a fixture whose consumer has `count` unsettled deliveries, with ids from zero.
fn with_unsettled_deliveries(count: u32) -> Fixture {
    let mut fixture = Fixture::new();
    let (link, _) = fixture.attach(Attach::receiver("link", "q"));
    fixture.client.transport.grant(link, count + 5, false, &mut fixture.client.output);
    fixture.exchange((0..count.into()).map(delivery).collect());
    fixture.commands();
    fixture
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
    let mut fixture = with_unsettled_deliveries(5);
    for (first, last) in [(1, 2), (1, 2), (2, 2), (0, 4), (0, 4)] {
        fixture.server.handle(&unsettled(first, last, Outcome::Accepted.into()), vec![]);
    }
    let expected =
        ["1..3", "0..1", "3..5"].map(|tags| [format!("settle {tags} Accepted"), "barrier".into()]);
    assert_eq!(fixture.commands(), expected.concat());
}

#[test]
fn a_repeated_transactional_outcome_is_recorded_once() {
    let mut fixture = with_unsettled_deliveries(2);
    let target = Some(AnyTarget::Coordinator(Coordinator::default()));
    let (control, _) = fixture.attach(Attach { target, ..Attach::sender("control", "") });
    let mut declare = Vec::new();
    write_value(&Declare::default(), &mut declare);
    let End { transport, output, .. } = &mut fixture.client;
    transport.send(control, SendOptions::unsettled(0), (&Bytes::from(declare)).into(), output);
    let Some(Event::Disposition {
        state: Some(DeliveryState::Outcome(Outcome::Declared(id))), ..
    }) = fixture.exchange(vec![]).pop()
    else {
        panic!("no transaction was declared")
    };
    let accepted = DeliveryState::Transactional(id, Some(Outcome::Accepted));
    fixture.server.handle(&unsettled(0, 1, accepted).repeat(100), vec![]);
    assert_eq!(fixture.commands(), ["settle 0..2 Accepted"]);
}

#[test]
fn deliveries_pause_while_many_outcomes_wait_for_the_disk() {
    let mut fixture = with_unsettled_deliveries(16_384);
    let outcomes = (0..16_384).flat_map(|id| unsettled(id, id, Outcome::Released.into()));
    fixture.server.handle(&outcomes.collect::<Vec<_>>(), vec![]);
    assert_eq!(fixture.commands().last().unwrap(), "grant 0");
    fixture.confirm();
    assert_eq!(fixture.commands(), ["grant 5"]);
}

#[test]
fn only_the_start_of_a_long_rejection_is_kept_and_repeated() {
    let mut fixture = with_unsettled_deliveries(1);
    let mut error = Error::new(&"c".repeat(100_000), "d".repeat(100_000));
    error.info.0.push(("key".into(), Encoded::new(&"i".repeat(100_000))));
    fixture.server.handle(&unsettled(0, 0, Outcome::rejected(error).into()), vec![]);
    let settlement = fixture.server.handle(&[], fixture.server.confirmation());
    assert!((2048..2200).contains(&settlement.len()), "{} bytes", settlement.len());
}

#[test]
fn a_delivery_without_credit_is_requeued() {
    let mut fixture = Fixture::new();
    let (link, _) = fixture.attach(Attach::receiver("link", "q"));
    fixture.client.transport.grant(link, 1, false, &mut fixture.client.output);
    assert!(matches!(fixture.exchange(vec![delivery(0), delivery(1)])[..], [Event::Message(_)]));
    assert!(fixture.commands().ends_with(&["settle 1..2 Requeued".into(), "grant 0".into()]));
}

#[test]
fn a_stolen_link_is_closed_before_the_new_attach_is_answered() {
    let mut fixture = Fixture::new();
    let (old, _) = fixture.attach(Attach::sender("link", "q"));
    fixture.send(old, SendOptions::unsettled(0), "q");
    assert!(fixture.attach(Attach::sender("link", "q")).1.is_empty());
    let events = fixture.confirm();
    let [Event::Disposition { .. }, Event::Detached { link, error, .. }, Event::Attached(..), ..] =
        &events[..]
    else {
        panic!("{events:?}")
    };
    assert_eq!((*link, &*error.as_ref().unwrap().condition), (old, condition::STOLEN));
}

/// Generates an open connection and session, then random frames whose handles often refer to real
/// links.
fn conversation() -> impl Strategy<Value = Vec<u8>> {
    let likely = |performative: &Performative<'_>| {
        !matches!(
            performative,
            Performative::Open(_) | Performative::Begin(_) | Performative::Close(_)
        )
    };
    vec(performative().prop_filter("the frame must not end the connection", likely), 1..12)
        .prop_map(|performatives| {
            let begin = Begin { incoming_window: 2, ..Begin::default() };
            let receiver = Attach { handle: 1, ..Attach::receiver("in", "q") };
            let attaches =
                [Attach::sender("out", "q"), receiver].map(|a| Performative::Attach(a.into()));
            let start = [Performative::Open(Open::default().into()), Performative::Begin(begin)];
            let mut bytes = frame::AMQP_HEADER.to_vec();
            for (index, mut next) in
                (0..).zip(start.into_iter().chain(attaches).chain(performatives))
            {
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
            // Consumers are unsubscribed in no particular order.
            server.router.commands.sort();
            (format!("{:?}", server.connection.phase()), server.router.commands)
        });
        prop_assert_eq!(whole, split);
    }
}
