//! The broker's side of a connection. It translates frames into the router's commands, and the
//! router's events into frames. All messaging rules are in the router.
//!
//! [`Connection`] handles the login and the open frames, and then passes each event to [`Links`],
//! or to [`PeerLinks`] if the peer is another node. The other modules are the parts of those two.

mod address;
mod attach;
mod client;
mod consumer;
mod consumer_options;
mod disposition;
mod endpoint;
mod links;
mod node;
mod outcome;
mod pending;
mod producer;
mod recovery;
mod reply;
mod source;
mod stage;
mod terminus;
mod transactions;

use std::vec::Drain;

use bytes::BytesMut;
use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    self as jms, CloseReason, Condition, Context, DetachReason, Heartbeats, Limits, LoginRequest,
    LoginResult, Output, Phase, Refusal, Value,
};

use self::client::check_name;
use self::links::Links;
use self::node::PeerLinks;
use self::stage::Stage;
use crate::codec::{Encoded, Error, Open, condition};
use crate::transport::{Config, Event, Login, Transport};

const SOLE_CONNECTION: &str = "sole-connection-for-container";
const CAPABILITIES: [&str; 4] =
    ["ANONYMOUS-RELAY", "DELAYED_DELIVERY", "SHARED-SUBS", SOLE_CONNECTION];
/// Keeps every offset within a message below 2^31, with room for what the broker adds to it.
const MAX_MESSAGE_SIZE: usize = (1 << 31) - (1 << 24);

/// The broker's side of one AMQP connection, from the first byte of its protocol header.
#[derive(Debug)]
pub struct Connection {
    links: Links,
    /// The `failover-server-list` property, which is withheld until the client has logged in.
    standbys: Option<Encoded>,
    /// Present if the peer is another node rather than a client.
    peer: Option<Box<PeerLinks>>,
}

impl Connection {
    /// Creates the broker's side of an accepted connection. `container_id` names the broker, which
    /// offers these SASL `mechanisms`.
    pub fn new(limits: Limits, container_id: &str, mechanisms: &[&'static str]) -> Self {
        let mut config = Config::with_limits(container_id, &limits);
        config.message_size = limits.message_size.min(MAX_MESSAGE_SIZE);
        config.open.offered_capabilities = CAPABILITIES.into_iter().collect();
        config.open.properties.0 = [("product", "FerryMQ"), ("version", env!("CARGO_PKG_VERSION"))]
            .map(|(key, value)| (key.into(), Encoded::new(&value)))
            .into();
        let links = Links::new(Transport::accept(config, mechanisms), limits);
        Self { links, standbys: None, peer: None }
    }

    /// Creates the dialling side of a connection to another node, and writes its first bytes.
    pub fn dial_node(
        limits: Limits,
        container_id: &str,
        login: Login,
        output: &mut Output,
    ) -> Self {
        let mut config = Config::with_limits(container_id, &limits);
        node::configure(&mut config, &limits);
        config.open.desired_capabilities = [node::CAPABILITY].into_iter().collect();
        let links = Links::new(Transport::dial(config, login, output), limits);
        Self { links, standbys: None, peer: Some(Box::default()) }
    }

    /// Announces the hosts and ports of the standby brokers to the client. It will reconnect to
    /// them with the URL scheme that it used for this connection.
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

    fn accepts_input(&self) -> bool {
        matches!(self.links.stage, Stage::Handshake(_) | Stage::Open)
    }

    #[inline]
    fn on_event(&mut self, context: &mut Context<'_>, event: Event) {
        match event {
            Event::Message(incoming) => self.links.on_message(context, incoming, None),
            Event::Discarded(incoming, refusal) => {
                self.links.on_message(context, incoming, Some(refusal))
            }
            Event::Disposition { sent, state, settled } => {
                self.links.on_disposition(context, sent, state, settled);
            }
            Event::WorkDropped(transaction) => self.links.on_work_dropped(*transaction),
            Event::Flow(link) => self.links.on_flow(context, link),
            Event::Writable(_) => self.links.resume_stalled_consumers(context),
            Event::Login(request) => self.links.stage = Stage::Handshake(Some(request)),
            Event::Opened(open) => self.on_open(context, &open),
            Event::Attaching(link, attach) => self.links.on_attach(context, link, *attach),
            // The broker never initiates a link to a client.
            Event::Attached(..) => {}
            Event::LinkError(link, error) => self.links.fail_link(context, link, error),
            Event::Detached { link, closed, error } => {
                self.links.on_detach(context, link, closed, detach_reason(error.as_ref()));
            }
            Event::Ended { session, links, error } => {
                self.links.on_end(context, session, &links, detach_reason(error.as_ref()));
            }
            Event::Closed(error) => {
                let reason = CloseReason::ClientClosed(error.as_ref().map(Error::to_string));
                self.links.start_closing(context, reason, None, detach_reason(error.as_ref()));
            }
        }
    }

    fn on_peer_event(&mut self, context: &mut Context<'_>, event: Event) {
        let (links, Some(peer)) = (&mut self.links, &mut self.peer) else { return };
        match event {
            Event::Detached { error, .. } | Event::Ended { error, .. } | Event::Closed(error) => {
                links.start_closing(context, node::close_reason(error), None, DetachReason::Clean);
            }
            _ => {
                if let Err(refusal) =
                    peer.on_event(context, &mut links.transport, &mut links.stage, event)
                {
                    jms::Connection::close(self, context, refusal);
                }
            }
        }
    }

    fn on_open(&mut self, context: &mut Context<'_>, open: &Open) {
        let sole = open.desired_capabilities.contains(SOLE_CONNECTION);
        let [product, version] =
            ["product", "version"].map(|key| open.properties.get(key)?.text().ok());
        let library = product
            .map(|name| [Some(name), version].into_iter().flatten().collect::<Vec<_>>().join(" "));
        let name_size = self.links.limits().name_size;
        let identified = (context.broker.greet(library.as_deref()))
            .and_then(|()| check_name("container-id", &open.container_id, name_size))
            .and_then(|()| context.broker.identify(&open.container_id, sole))
            .and_then(|()| match open.desired_capabilities.contains(node::CAPABILITY) {
                true => self.accept_node(context),
                false => Ok(()),
            });
        if let Err(refusal) = identified {
            return jms::Connection::close(self, context, refusal);
        }
        self.links.set_client(&open.container_id, product == Some("QpidJMS"));
        if let Some(standbys) = self.standbys.take() {
            self.links.transport.offer_property("failover-server-list", standbys);
        }
        self.links.transport.open(context.output);
        self.links.stage = Stage::Open;
    }

    /// Turns this into a connection between nodes, if the router accepts the peer as a node.
    fn accept_node(&mut self, context: &mut Context<'_>) -> Result<(), Refusal> {
        context.broker.peer_channel()?.open()?;
        let limits = self.links.limits();
        let config = self.links.transport.config_mut();
        node::configure(config, &limits);
        config.open.offered_capabilities = [node::CAPABILITY].into_iter().collect();
        self.peer = Some(Box::default());
        Ok(())
    }

    fn on_protocol_error(&mut self, context: &mut Context<'_>, error: Error) {
        let condition = match &*error.condition {
            condition::RESOURCE_LIMIT_EXCEEDED => Condition::LimitExceeded,
            condition::UNAUTHORIZED_ACCESS => Condition::Forbidden,
            condition::CONNECTION_FORCED => Condition::Gone,
            _ => Condition::Malformed,
        };
        let reason = CloseReason::Refused(condition.because(error.to_string()));
        self.links.start_closing(context, reason, Some(error), DetachReason::Unsure);
    }
}

impl jms::Connection for Connection {
    fn handle_input(&mut self, context: &mut Context<'_>, input: &mut BytesMut) {
        while self.accepts_input() {
            match self.links.transport.poll_event_with(input, context.output, context.spool) {
                Ok(Some(event)) if self.peer.is_some() => self.on_peer_event(context, event),
                Ok(Some(event)) => self.on_event(context, event),
                Ok(None) => break,
                Err(error) => self.on_protocol_error(context, error),
            }
        }
        self.links.transport.flush(context.output);
    }

    fn poll_login(&mut self) -> Option<LoginRequest> {
        let Stage::Handshake(request) = &mut self.links.stage else { return None };
        request.take().map(|request| *request)
    }

    fn handle_login_result(&mut self, context: &mut Context<'_>, result: LoginResult) {
        match result {
            LoginResult::Challenge(challenge) => {
                self.links.transport.challenge(&challenge, context.output)
            }
            LoginResult::Admitted(proof) => self.links.transport.admit(&proof, context.output),
            LoginResult::Denied(refusal) => self.close(context, refusal),
        }
    }

    fn handle_events(&mut self, context: &mut Context<'_>, mut events: Drain<'_, jms::Event>) {
        while let Some(event) = events.next() {
            match event {
                jms::Event::Delivery(first) => {
                    self.links.on_deliveries(context, first, &mut events)
                }
                jms::Event::Confirmed(request_id) => self.links.on_confirmed(context, request_id),
                jms::Event::Refused(request_id, refusal) => {
                    self.links.on_refused(context, request_id, refusal)
                }
                jms::Event::Drained(consumer) => self.links.on_drained(context, consumer),
                jms::Event::TemporaryChanged(..) => {}
                jms::Event::PeerBatch(batch) => {
                    if let Some(peer) = &mut self.peer {
                        peer.send(&mut self.links.transport, Some(batch), context.output);
                    }
                }
                jms::Event::Cancelled(_, refusal) if self.peer.is_some() => {
                    self.close(context, refusal)
                }
                jms::Event::Cancelled(consumer, refusal) => {
                    self.links.on_cancelled(context, consumer, refusal)
                }
            }
        }
        self.links.transport.flush(context.output);
    }

    fn close(&mut self, context: &mut Context<'_>, reason: Refusal) {
        if self.accepts_input() {
            let error = Some(reason.clone().into());
            self.links.start_closing(
                context,
                CloseReason::Refused(reason),
                error,
                DetachReason::Unsure,
            );
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        self.links.transport.heart_beat(output);
    }

    fn heartbeats(&self) -> Heartbeats {
        let transport = &self.links.transport;
        match self.peer {
            Some(_) => transport.heartbeats(),
            None => {
                transport.heartbeats_allowing(|period| self.links.limits().allowed_silence(period))
            }
        }
    }

    fn state_size(&self) -> usize {
        self.links.heap_size() + self.peer.heap_size()
    }

    fn drop_caches(&mut self) {
        self.links.addresses = Default::default();
    }

    fn withholds_messages(&self) -> bool {
        match &self.peer {
            Some(peer) => peer.withholds_messages(&self.links.transport),
            None => self.links.withholds_messages(),
        }
    }

    fn phase(&self) -> Phase<'_> {
        match &self.links.stage {
            Stage::Handshake(_) => Phase::Greeting,
            Stage::Open => Phase::Open,
            Stage::Closing(..) => Phase::Closing,
            Stage::Closed(reason) => Phase::Closed(reason),
        }
    }
}

/// A client that leaves with an error may have processed deliveries that it has not settled.
fn detach_reason(error: Option<&Error>) -> DetachReason {
    if error.is_some() { DetachReason::Unsure } else { DetachReason::Clean }
}
