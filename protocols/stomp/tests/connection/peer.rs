//! The test client and the fake router.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{
    Address, Broker, Connection as _, ConsumerId, Context, Delivery, Destination, DetachReason,
    Enlistment, Event, HeapSpool, IncomingMessage, Kind, Limits, Message, MessageId, Metadata,
    Outcome, Output, QueueSettings, Refusal, RequestId, Subscribe, SubscriptionName, Tag,
    Timestamp, TransactionId,
};
use ferrymq_stomp::frame::{Command, Decoder, Version, Writer};
use ferrymq_stomp::{Connection, Dialect};

pub(crate) const NOW: i64 = 1_700_000_000_000;

fn now() -> Timestamp {
    Timestamp::from_millis(NOW).unwrap()
}

/// A fake router that accepts and records every command. It confirms nothing unless a test injects
/// the event.
#[derive(Default)]
pub(crate) struct FakeRouter {
    request_ids: u64,
    pub(crate) sent: Vec<Message>,
    pub(crate) requests: Vec<Subscribe>,
    pub(crate) settled: Vec<(Range<Tag>, Outcome)>,
    pub(crate) deleted: Vec<SubscriptionName>,
    pub(crate) declared: Vec<(String, QueueSettings)>,
    pub(crate) unsubscribed: Vec<ConsumerId>,
}

impl Broker for FakeRouter {
    fn greet(&mut self, _: Option<&str>) -> Result<(), Refusal> {
        Ok(())
    }

    fn identify(&mut self, _: &str, _: bool) -> Result<(), Refusal> {
        Ok(())
    }
    fn make_refusals_fatal(&mut self) {}

    fn resolve(&mut self, address: &str, hint: Option<Kind>) -> Result<Address, Refusal> {
        Address::parse(address, |_| hint.unwrap_or(Kind::Queue))
    }
    fn check_target(&mut self, _: &Address) -> Result<(), Refusal> {
        Ok(())
    }
    fn declare(&mut self, to: &Address, settings: &QueueSettings) -> Result<(), Refusal> {
        self.declared.push((to.to_string(), settings.clone()));
        Ok(())
    }
    fn create_temporary(&mut self, kind: Kind) -> Result<Destination, Refusal> {
        Ok(Destination::new(kind, "secret"))
    }
    fn delete_temporary(&mut self, _: &Destination) {}
    fn send(
        &mut self,
        to: &Address,
        incoming: IncomingMessage,
        _: Option<TransactionId>,
    ) -> RequestId {
        let id = MessageId { epoch: 1, serial: self.request_ids };
        let metadata = Metadata { id, arrived: now(), destination: to.destination().clone() };
        self.sent.push(Message::new(incoming, metadata, Arc::new(())));
        self.barrier()
    }
    fn barrier(&mut self) -> RequestId {
        self.request_ids += 1;
        RequestId(self.request_ids)
    }
    fn subscribe(&mut self, request: Subscribe) -> Result<ConsumerId, Refusal> {
        self.requests.push(request);
        Ok(ConsumerId(self.requests.len() as u64))
    }
    fn grant(&mut self, _: ConsumerId, _: u32, _: bool) {}
    fn find_delivery(&mut self, _: ConsumerId, _: MessageId) -> Option<Tag> {
        None
    }
    fn settle(
        &mut self,
        _: ConsumerId,
        tags: Range<Tag>,
        outcome: Outcome,
        _: Option<Enlistment>,
    ) -> Result<(), Refusal> {
        self.settled.push((tags, outcome));
        Ok(())
    }
    fn unsubscribe(&mut self, consumer: ConsumerId, _: DetachReason) {
        self.unsubscribed.push(consumer);
    }
    fn find_durable(&mut self, _: &SubscriptionName) -> Result<Subscribe, Refusal> {
        Err(ferrymq_jms::Condition::NotFound.because("there is none"))
    }
    fn delete_durable(&mut self, name: &SubscriptionName) -> Result<(), Refusal> {
        self.deleted.push(name.clone());
        Ok(())
    }
    fn begin(&mut self) -> Result<TransactionId, Refusal> {
        Ok(TransactionId(0))
    }
    fn commit(&mut self, _: TransactionId) -> RequestId {
        self.barrier()
    }
    fn rollback(&mut self, _: TransactionId) -> Result<(), Refusal> {
        Ok(())
    }
}

/// A frame from the broker.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reply {
    pub(crate) command: Command,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }
}

/// A client that has logged in to a [`Connection`].
pub(crate) struct Peer {
    pub(crate) connection: Connection,
    pub(crate) router: FakeRouter,
    pub(crate) now: Timestamp,
    version: Version,
    output: Output,
}

impl Peer {
    pub(crate) fn new() -> Self {
        Self::with_dialect(Version::V1_2, Dialect::Default)
    }

    pub(crate) fn with_dialect(version: Version, dialect: Dialect) -> Self {
        let connection = Connection::new(Limits::default(), dialect, 7);
        let (router, output) = Default::default();
        let mut peer = Self { connection, router, now: now(), version, output };
        let connect = format!("CONNECT\naccept-version:{}\nclient-id:me\n\n\0", version.name());
        assert_eq!(peer.write(connect), []);
        let admitted = ferrymq_jms::LoginResult::Admitted(Vec::new());
        let connected =
            peer.step(|connection, context| connection.handle_login_result(context, admitted));
        assert_eq!(connected[0].get("version"), Some(version.name()));
        peer
    }

    pub(crate) fn write(&mut self, wire: impl AsRef<[u8]>) -> Vec<Reply> {
        self.step(|connection, context| connection.handle_input(context, &mut wire.as_ref().into()))
    }

    pub(crate) fn handle_event(&mut self, event: Event) -> Vec<Reply> {
        self.step(|connection, context| connection.handle_events(context, vec![event].drain(..)))
    }

    /// Sends a `SEND` frame. Returns the resulting message, or the text of the `ERROR`.
    pub(crate) fn send(
        &mut self,
        headers: &[(impl AsRef<str>, impl AsRef<str>)],
        body: &[u8],
    ) -> Result<Message, String> {
        let mut wire = Vec::new();
        let mut frame = Writer::new(&mut wire, self.version, Command::Send);
        for (name, value) in headers {
            frame.header(name.as_ref(), value.as_ref());
        }
        frame.header("destination", "/queue/a").body(body);
        match self.write(wire).first() {
            Some(error) => Err(error.get("message").unwrap().into()),
            None => Ok(self.router.sent.pop().unwrap()),
        }
    }

    /// Subscribes with the extra header `lines`, delivers `message`, and returns the frame that the
    /// client receives.
    pub(crate) fn receive(&mut self, lines: &str, message: &Message) -> Reply {
        let id = self.router.requests.len();
        assert_eq!(
            self.write(format!("SUBSCRIBE\n{lines}id:{id}\ndestination:/queue/a\n\n\0")),
            []
        );
        self.deliver(0, message)
    }

    /// Delivers `message` to the most recent subscription, and returns the frame that the client
    /// receives.
    pub(crate) fn deliver(&mut self, tag: Tag, message: &Message) -> Reply {
        let consumer = ConsumerId(self.router.requests.len() as u64);
        let delivery = Delivery { consumer, tag, redeliveries: 0, message: message.clone() };
        let [reply] = self.handle_event(Event::Delivery(delivery)).try_into().unwrap();
        reply
    }

    fn step(&mut self, act: impl FnOnce(&mut Connection, &mut Context<'_>)) -> Vec<Reply> {
        let mut context = Context {
            now: self.now,
            broker: &mut self.router,
            output: &mut self.output,
            spool: &mut HeapSpool,
        };
        act(&mut self.connection, &mut context);
        let mut wire = BytesMut::from(self.output.copy_to_bytes(self.output.remaining()));
        let mut decoder = Decoder::new(self.version, &Limits::default());
        let mut replies = Vec::new();
        while let Some(frame) = decoder.decode(&mut wire).unwrap() {
            let headers = frame.headers().map(|h| (h.name().into(), h.value().into())).collect();
            replies.push(Reply { command: frame.command(), headers, body: frame.body().into() });
        }
        assert!(wire.is_empty(), "a frame is unfinished: {wire:?}");
        replies
    }
}
