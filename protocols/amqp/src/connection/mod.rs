//! The broker's side of a connection. It translates; the router has every rule of messaging.

mod address;
mod attach;
mod consumer;
mod coordinator;
mod node;
mod pending;
mod producer;
mod recovery;
mod reply;
mod source;

use std::collections::VecDeque;
use std::vec::Drain;

use bytes::BytesMut;
use ferrymq_jms::{
    self as jms, AddressCache, CloseReason, Condition, ConsumerId, Context, DetachReason,
    Heartbeats, Limits, LoginRequest, LoginResult, Output, Phase, Refusal, RequestId,
    TransactionId, Value,
};
use foldhash::HashMap;

use self::attach::{Endpoint, LinkName};
use self::coordinator::Transaction;
use self::node::Node;
use self::pending::PendingOutcomes;
use self::reply::Reply;
use crate::codec::{Encoded, Error, Open, condition};
use crate::message::Renderer;
use crate::transport::{Config, Event, LinkId, SessionId, Transport};

const SOLE_CONNECTION: &str = "sole-connection-for-container";
const CAPABILITIES: [&str; 4] =
    ["ANONYMOUS-RELAY", "DELAYED_DELIVERY", "SHARED-SUBS", SOLE_CONNECTION];
/// Keeps every offset within a message, and what we add to it, inside 31 bits.
const MAX_MESSAGE_SIZE: usize = (1 << 31) - (1 << 24);

/// The broker's side of one AMQP connection, from the first byte of its protocol header.
#[derive(Debug)]
pub struct Connection {
    transport: Transport,
    limits: Limits,
    stage: Stage,
    /// The peer's container id, which is its JMS client id.
    client_id: Box<str>,
    is_qpid_jms: bool,
    /// The `failover-server-list`, until the client has logged in.
    standbys: Option<Encoded>,
    endpoints: HashMap<LinkId, Endpoint>,
    /// The link that has each name, until another steals it.
    names: HashMap<LinkName, LinkId>,
    consumers: HashMap<ConsumerId, LinkId>,
    /// Consumers that wait for room in a session's window, or among the pending outcomes.
    stalled: Vec<LinkId>,
    transactions: HashMap<TransactionId, Transaction>,
    pending_outcomes: PendingOutcomes,
    /// What the peer is owed once the router confirms each ticket, in order.
    replies: VecDeque<(RequestId, Reply)>,
    /// Those of anonymous producers.
    addresses: AddressCache,
    renderer: Renderer,
    /// Set if the peer is another node, and no client.
    node: Option<Box<Node>>,
}

#[derive(Debug)]
enum Stage {
    /// With a login that the server is yet to take.
    Greeting(Option<Box<LoginRequest>>),
    Open,
    /// With why it ends, and what our close frame will say.
    Closing(CloseReason, Option<Error>),
    Closed(CloseReason),
}

impl Connection {
    /// A connection on which nothing has been read. `container_id` names the broker, which offers
    /// these SASL `mechanisms`.
    pub fn new(limits: Limits, container_id: &str, mechanisms: &[&'static str]) -> Self {
        let mut config = Config::with_limits(container_id, &limits);
        config.message_size = limits.message_size.min(MAX_MESSAGE_SIZE);
        config.open.offered_capabilities = CAPABILITIES.into_iter().collect();
        config.open.properties.0 = [("product", "FerryMQ"), ("version", env!("CARGO_PKG_VERSION"))]
            .map(|(key, value)| (key.into(), Encoded::new(&value)))
            .into();
        Self::over(Transport::accept(config, mechanisms), limits)
    }

    fn over(transport: Transport, limits: Limits) -> Self {
        Self {
            transport,
            limits,
            stage: Stage::Greeting(None),
            client_id: Box::default(),
            is_qpid_jms: false,
            standbys: None,
            endpoints: HashMap::default(),
            names: HashMap::default(),
            consumers: HashMap::default(),
            stalled: Vec::new(),
            transactions: HashMap::default(),
            pending_outcomes: PendingOutcomes::default(),
            replies: VecDeque::new(),
            addresses: AddressCache::default(),
            renderer: Renderer::default(),
            node: None,
        }
    }

    /// Tells the client the hosts and ports of the brokers that could take over. It keeps the
    /// scheme that it came by.
    pub fn with_standbys(self, standbys: &[(String, u16)]) -> Self {
        let entries = standbys.iter().map(|(host, port)| {
            Value::Map(vec![
                (Value::Symbol("network-host".into()), Value::String(host.into())),
                (Value::Symbol("port".into()), Value::Int((*port).into())),
            ])
        });
        let list = (!standbys.is_empty()).then(|| Encoded::new(&Value::List(entries.collect())));
        Self { standbys: list, ..self }
    }

    fn takes_input(&self) -> bool {
        matches!(self.stage, Stage::Greeting(_) | Stage::Open)
    }

    #[inline]
    fn on_event(&mut self, context: &mut Context<'_>, event: Event) {
        match event {
            Event::Message(incoming) => self.on_message(context, incoming, None),
            Event::Discarded(incoming, why) => self.on_message(context, incoming, Some(why)),
            Event::Disposition { sent, state, settled } => {
                self.on_disposition(context, sent, state, settled);
            }
            Event::WorkDropped(transaction) => self.on_work_dropped(*transaction),
            Event::Flow(link) => self.on_flow(context, link),
            Event::Writable(_) => self.on_writable(context),
            Event::Login(attempt) => self.stage = Stage::Greeting(Some(attempt)),
            Event::Opened(open) => self.on_open(context, &open),
            Event::Attaching(link, attach) => self.on_attach(context, link, *attach),
            // We never ask for a link.
            Event::Attached(..) => {}
            Event::Violated(link, error) => self.fail_link(context, link, error),
            Event::Detached { link, closed, error } => {
                self.on_detach(context, link, closed, detach_reason(error.as_ref()));
            }
            Event::Ended { session, links, error } => {
                self.on_end(context, session, &links, detach_reason(error.as_ref()));
            }
            Event::Closed(error) => {
                let farewell = CloseReason::ClientClosed(error.as_ref().map(Error::to_string));
                self.start_closing(context, farewell, None, detach_reason(error.as_ref()));
            }
        }
    }

    fn on_open(&mut self, context: &mut Context<'_>, open: &Open) {
        let sole = open.desired_capabilities.contains(SOLE_CONNECTION);
        let [product, version] =
            ["product", "version"].map(|key| open.properties.get(key)?.text().ok());
        let library = product
            .map(|name| [Some(name), version].into_iter().flatten().collect::<Vec<_>>().join(" "));
        let identified = (context.broker.greet(library.as_deref()))
            .and_then(|()| check_name("container-id", &open.container_id, self.limits.name_size))
            .and_then(|()| context.broker.identify(&open.container_id, sole))
            .and_then(|()| match open.desired_capabilities.contains(node::CAPABILITY) {
                true => self.accept_node(context),
                false => Ok(()),
            });
        if let Err(refusal) = identified {
            return jms::Connection::close(self, context, refusal);
        }
        self.client_id = open.container_id.as_str().into();
        self.is_qpid_jms = product == Some("QpidJMS");
        if self.is_qpid_jms {
            self.renderer = Renderer::joining_bodies();
        }
        if let Some(standbys) = self.standbys.take() {
            self.transport.offer_property("failover-server-list", standbys);
        }
        self.transport.open(context.output);
        self.stage = Stage::Open;
    }

    fn on_end(
        &mut self,
        context: &mut Context<'_>,
        session: SessionId,
        links: &[LinkId],
        detach_reason: DetachReason,
    ) {
        let mut owed = false;
        for link in links {
            self.retire(context, *link, detach_reason);
            owed |= self.is_owed(*link);
        }
        self.reply(context, owed, Reply::End(session, links.into()));
    }

    fn on_violation(&mut self, context: &mut Context<'_>, error: Error) {
        let condition = match &*error.condition {
            condition::RESOURCE_LIMIT_EXCEEDED => Condition::LimitExceeded,
            condition::UNAUTHORIZED_ACCESS => Condition::Forbidden,
            condition::CONNECTION_FORCED => Condition::Gone,
            _ => Condition::Malformed,
        };
        let ending = CloseReason::Refused(condition.because(error.to_string()));
        self.start_closing(context, ending, Some(error), DetachReason::Unsure);
    }

    fn start_closing(
        &mut self,
        context: &mut Context<'_>,
        ending: CloseReason,
        error: Option<Error>,
        detach_reason: DetachReason,
    ) {
        // The answer to a goodbye vouches for all that came before it, acknowledgements included.
        let owed = !self.replies.is_empty() || matches!(ending, CloseReason::ClientClosed(_));
        self.stage = Stage::Closing(ending, error);
        for link in self.consumers.values().copied().collect::<Vec<_>>() {
            self.retire(context, link, detach_reason);
        }
        self.reply(context, owed, Reply::Close);
    }
}

impl jms::Connection for Connection {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        while self.takes_input() {
            match self.transport.poll_event_with(input, context.output, context.spool) {
                Ok(Some(event)) if self.node.is_some() => self.on_node_event(context, event),
                Ok(Some(event)) => self.on_event(context, event),
                Ok(None) => break,
                Err(error) => self.on_violation(context, error),
            }
        }
        self.transport.flush(context.output);
    }

    fn poll_login(&mut self) -> Option<LoginRequest> {
        let Stage::Greeting(attempt) = &mut self.stage else { return None };
        attempt.take().map(|attempt| *attempt)
    }

    fn handle_login_result(&mut self, context: &mut Context<'_>, verdict: LoginResult) {
        match verdict {
            LoginResult::Challenge(challenge) => {
                self.transport.challenge(&challenge, context.output)
            }
            LoginResult::Admitted(proof) => self.transport.admit(&proof, context.output),
            LoginResult::Denied(why) => self.close(context, why),
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, jms::Event>) {
        while let Some(event) = events.next() {
            match event {
                jms::Event::Delivery(first) => self.on_deliveries(context, first, &mut events),
                jms::Event::Confirmed(request_id) => self.on_confirmed(context, request_id),
                jms::Event::Refused(request_id, refusal) => {
                    self.on_refused(context, request_id, refusal)
                }
                jms::Event::Drained(consumer) => self.on_drained(context, consumer),
                jms::Event::PeerBatch(bundle) => self.send_bundles(Some(bundle), context.output),
                jms::Event::Cancelled(_, why) if self.node.is_some() => self.close(context, why),
                jms::Event::Cancelled(consumer, why) => self.on_cancelled(context, consumer, why),
            }
        }
        self.transport.flush(context.output);
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        if self.takes_input() {
            let error = Some(reason.clone().into());
            self.start_closing(context, CloseReason::Refused(reason), error, DetachReason::Unsure);
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        self.transport.heart_beat(output);
    }

    fn heartbeats(&self) -> Heartbeats {
        self.transport.heartbeats()
    }

    fn phase(&self) -> Phase<'_> {
        match &self.stage {
            Stage::Greeting(_) => Phase::Greeting,
            Stage::Open => Phase::Open,
            Stage::Closing(..) => Phase::Closing,
            Stage::Closed(ending) => Phase::Closed(ending),
        }
    }
}

/// A peer that leaves with an error may not have reported all that it looked at.
fn detach_reason(error: Option<&Error>) -> DetachReason {
    if error.is_some() { DetachReason::Unsure } else { DetachReason::Clean }
}

/// `limit` comes from the setting `name_size`.
fn check_name(what: &str, text: &str, limit: usize) -> Result<(), Refusal> {
    if text.len() <= limit {
        return Ok(());
    }
    Err(Condition::LimitExceeded
        .because(format!("the {what} passes the limit of {limit} bytes (name_size)")))
}
