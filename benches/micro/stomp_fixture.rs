//! A STOMP connection with one subscription, attached to a stub router that only collects the
//! messages sent to it.

use std::mem;
use std::ops::Range;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{
    Address, Broker, Connection as _, ConsumerId, Context, Delivery, Destination, DetachReason,
    Enlistment, Event, HeapSpool, IncomingMessage, Kind, Limits, LoginResult, Message, MessageId,
    Outcome, Output, Phase, Refusal, RequestId, Subscribe, SubscriptionName, Tag, TransactionId,
};
use ferrymq_stomp::{Connection, Dialect};

use crate::samples::now;

const CONSUMER: ConsumerId = ConsumerId(0);

pub(crate) struct StompFixture {
    connection: Connection,
    router: StubRouter,
    output: Output,
    next_tag: Tag,
}

impl StompFixture {
    pub(crate) fn new() -> Self {
        let connection = Connection::new(Limits::default(), Dialect::Default, 1);
        let (router, output) = Default::default();
        let mut fixture = Self { connection, router, output, next_tag: 0 };
        fixture.step(|connection, context| {
            connection.handle_input(context, &mut "CONNECT\naccept-version:1.2\n\n\0".into());
            connection.handle_login_result(context, LoginResult::Admitted(Vec::new()));
        });
        fixture.read(&mut "SUBSCRIBE\nid:0\ndestination:/queue/a\n\n\0".into());
        fixture
    }

    pub(crate) fn read(&mut self, input: &mut BytesMut) -> Vec<IncomingMessage> {
        self.step(|connection, context| connection.handle_input(context, input));
        self.handle_events(vec![Event::Confirmed(RequestId(self.router.request_ids))]);
        mem::take(&mut self.router.received)
    }

    /// Delivers `messages`, and returns the total size of their `MESSAGE` frames.
    pub(crate) fn deliver(&mut self, messages: &[Message]) -> usize {
        let deliveries = (self.next_tag..).zip(messages.iter().cloned()).map(|(tag, message)| {
            Event::Delivery(Delivery { consumer: CONSUMER, tag, redeliveries: 0, message })
        });
        self.next_tag += messages.len() as u64;
        self.handle_events(deliveries.collect())
    }

    fn handle_events(&mut self, mut events: Vec<Event>) -> usize {
        self.step(|connection, context| connection.handle_events(context, events.drain(..)))
    }

    fn step(&mut self, act: impl FnOnce(&mut Connection, &mut Context<'_>)) -> usize {
        let Self { connection, router: broker, output, .. } = self;
        act(connection, &mut Context { now: now(), broker, output, spool: &mut HeapSpool });
        assert_eq!(connection.phase(), Phase::Open);
        let written = output.remaining();
        output.advance(written);
        while output.pop_written().is_some() {}
        written
    }
}

#[derive(Default)]
struct StubRouter {
    request_ids: u64,
    received: Vec<IncomingMessage>,
}

#[rustfmt::skip]
impl Broker for StubRouter {
    fn greet(&mut self, _: Option<&str>) -> Result<(), Refusal> { Ok(()) }
    fn resolve(&mut self, address: &str, _: Option<Kind>) -> Result<Address, Refusal> {
        Address::parse(address, |_| Kind::Queue)
    }

    fn send(&mut self, _: &Address, incoming: IncomingMessage, _: Option<TransactionId>) -> RequestId {
        self.received.push(incoming);
        self.barrier()
    }

    fn barrier(&mut self) -> RequestId {
        self.request_ids += 1;
        RequestId(self.request_ids)
    }

    fn identify(&mut self, _: &str, _: bool) -> Result<(), Refusal> { Ok(()) }
    fn make_refusals_fatal(&mut self) {}
    fn check_target(&mut self, _: &Address) -> Result<(), Refusal> { Ok(()) }
    fn create_temporary(&mut self, kind: Kind) -> Result<Destination, Refusal> { Ok(Destination::new(kind, "t")) }
    fn delete_temporary(&mut self, _: &Destination) {}
    fn subscribe(&mut self, _: Subscribe) -> Result<ConsumerId, Refusal> { Ok(CONSUMER) }
    fn grant(&mut self, _: ConsumerId, _: u32, _: bool) {}
    fn find_delivery(&mut self, _: ConsumerId, _: MessageId) -> Option<Tag> { None }
    fn settle(
        &mut self, _: ConsumerId, _: Range<Tag>, _: Outcome, _: Option<Enlistment>,
    ) -> Result<(), Refusal> { Ok(()) }
    fn unsubscribe(&mut self, _: ConsumerId, _: DetachReason) {}
    fn find_durable(&mut self, _: &SubscriptionName) -> Result<Subscribe, Refusal> { Err(ferrymq_jms::Condition::NotFound.because("none")) }
    fn delete_durable(&mut self, _: &SubscriptionName) -> Result<(), Refusal> { Ok(()) }
    fn begin(&mut self) -> Result<TransactionId, Refusal> { Ok(TransactionId(0)) }
    fn commit(&mut self, _: TransactionId) -> RequestId { self.barrier() }
    fn rollback(&mut self, _: TransactionId) -> Result<(), Refusal> { Ok(()) }
}
