//! Decides on a client's attach: sets up what the link needs in the router, and builds our answer.

use ferrymq_jms::{Access, Address, Broker, Context, Destination, Refusal};
use tracing::warn;

use super::address::resolve;
use super::client::{ClientInfo, check_name};
use super::consumer::Consumer;
use super::endpoint::{Endpoint, LinkKind, LinkName};
use super::producer::{Producer, Routing};
use super::recovery::Lookup;
use super::source::{names_subscription, subscribe_request};
use super::terminus::{NEVER, create_dynamic, destination_kind, max_message_size};
use super::transactions::CAPABILITIES;
use crate::codec::{AnyTarget, Attach, Error, Role, SenderSettleMode, Source, condition};
use crate::transport::Transport;

/// A link name may be this many times `name_size`, because clients build it from their container
/// id, addresses and more.
const LINK_NAME_SIZE_FACTOR: usize = 4;

/// The result of an attach, whether it was accepted or refused.
pub(super) struct AttachResult {
    pub(super) endpoint: Endpoint,
    pub(super) consumer: Option<Consumer>,
    /// Our attach frame and, if the link is refused, the error for the detach that follows it.
    pub(super) answer: (Attach, Option<Error>),
    /// Whether the attach may have created something that must be on disk before it is answered.
    pub(super) durable: bool,
}

/// What was set up for an accepted link.
#[derive(Default)]
struct Accepted {
    kind: LinkKind,
    consumer: Option<Consumer>,
    temporary: Option<Destination>,
    durable: bool,
}

impl From<LinkKind> for Accepted {
    fn from(kind: LinkKind) -> Self {
        Self { kind, ..Self::default() }
    }
}

/// Returns the name of the link that `attach` asks for, unless the name is too long.
pub(super) fn link_name(client: &ClientInfo, attach: &Attach) -> Result<LinkName, Refusal> {
    let limit = client.limits.name_size.saturating_mul(LINK_NAME_SIZE_FACTOR);
    check_name("link name", &attach.name, limit)?;
    Ok(((*attach.name).into(), attach.role))
}

/// Accepts or refuses an attach. `name` is the result of [`link_name`].
pub(super) fn decide(
    client: &ClientInfo,
    context: &mut Context<'_>,
    transport: &Transport,
    name: Result<LinkName, Refusal>,
    attach: Attach,
) -> AttachResult {
    let mut answer = echo(&attach);
    let accepted = name.clone().map_err(Error::from).and_then(|_| {
        if !transport.can_echo(&answer) {
            let description =
                "the answer to this attach would not fit in the client's max-frame-size";
            return Err(Error::new(condition::FRAME_SIZE_TOO_SMALL, description));
        }
        Ok(match attach.role {
            Role::Sender => accept_sender(client, context.broker, &mut answer)?,
            Role::Receiver => accept_receiver(client, context, &attach, &mut answer)?,
        })
    });
    let (Accepted { kind, consumer, temporary, durable }, error) = match accepted {
        Ok(accepted) => (accepted, None),
        Err(error) => (Accepted::default(), Some(error)),
    };
    if let Some(error) = &error {
        warn!(client = ?client.id, "refused a link: {error}");
        let is_too_large = !transport.can_echo(&answer);
        answer.source.take_if(|_| is_too_large || attach.role == Role::Receiver);
        answer.target.take_if(|_| is_too_large || attach.role == Role::Sender);
    }
    let outcomes = attach.source.map(|source| source.outcomes).unwrap_or_default();
    let endpoint = Endpoint {
        kind,
        supports_rejected: outcomes.0.is_empty() || outcomes.contains("amqp:rejected:list"),
        name: name.ok(),
        temporary,
        detaching: error.is_some(),
        ..Endpoint::default()
    };
    AttachResult { endpoint, consumer, answer: (answer, error), durable }
}

/// Sets up a link on which the client sends, either to a destination or to the coordinator.
fn accept_sender(
    client: &ClientInfo,
    broker: &mut dyn Broker,
    answer: &mut Attach,
) -> Result<Accepted, Refusal> {
    let target = match answer.target.get_or_insert(AnyTarget::Node(Default::default())) {
        AnyTarget::Node(target) => target,
        AnyTarget::Coordinator(coordinator) => {
            coordinator.capabilities = CAPABILITIES.into_iter().collect();
            return Ok(LinkKind::Coordinator.into());
        }
    };
    let kind = destination_kind(&target.capabilities);
    let temporary = target.dynamic.then(|| {
        let (address, properties) = (&mut target.address, &mut target.dynamic_node_properties);
        create_dynamic(broker, kind, address, properties)
    });
    let temporary = temporary.transpose()?;
    let routing = match target.address.as_deref() {
        None | Some("") => Routing::Anonymous,
        Some(address) if Address::by_subject(address, "").is_some() => {
            check_name("target", address, client.limits.name_size)?;
            Routing::BySubject(address.into())
        }
        Some(address) => {
            let to = resolve(broker, address, kind);
            let to = to.and_then(|to| broker.check_target(&to).map(|()| to));
            Routing::Fixed(to.map_err(|why| client.address_refusal(why))?)
        }
    };
    Ok(Accepted { temporary, ..LinkKind::Producer(Producer::new(routing)).into() })
}

/// Sets up a link on which the client receives, or looks up a durable subscription.
fn accept_receiver(
    client: &ClientInfo,
    context: &mut Context<'_>,
    attach: &Attach,
    answer: &mut Attach,
) -> Result<Accepted, Refusal> {
    let (broker, now) = (&mut *context.broker, context.now);
    let names_node = |source: &&mut Source| source.dynamic || source.address.is_some();
    let Some(source) = answer.source.as_mut().filter(names_node) else {
        return Ok(LinkKind::Lookup(Box::new(Lookup::find(client, broker, attach, answer)?)).into());
    };
    let temporary = source.dynamic.then(|| {
        let kind = destination_kind(&source.capabilities);
        let (address, properties) = (&mut source.address, &mut source.dynamic_node_properties);
        create_dynamic(broker, kind, address, properties)
    });
    let temporary = temporary.transpose()?;
    let subscribed = subscribe_request(client, broker, attach, source, now).and_then(|request| {
        let id = broker.subscribe(request.clone()).map_err(|why| client.address_refusal(why))?;
        Ok((Consumer::new(id, &request), request))
    });
    let (mut consumer, request) = subscribed.inspect_err(|_| {
        temporary.iter().for_each(|node| broker.delete_temporary(node));
    })?;
    consumer.default_outcome = source.default_outcome.clone().map(Box::new);
    consumer.max_size = max_message_size(attach);
    if consumer.durable.is_some() {
        // The answer describes the actual terminus, whatever was requested (section 2.6.3).
        (source.expiry_policy, source.timeout) = (Some(NEVER.into()), 0);
    }
    consumer.presettled |=
        request.access == Access::Browse && attach.snd_settle_mode != SenderSettleMode::Unsettled;
    let durable = consumer.durable.is_some() || names_subscription(&request.address);
    Ok(Accepted { kind: LinkKind::Consumer, consumer: Some(consumer), temporary, durable })
}

/// Starts our answer to an attach. Clients require their own termini and settle modes in it.
fn echo(attach: &Attach) -> Attach {
    Attach {
        name: attach.name.clone(),
        snd_settle_mode: attach.snd_settle_mode,
        rcv_settle_mode: attach.rcv_settle_mode,
        source: attach.source.clone(),
        target: attach.target.clone(),
        ..Attach::default()
    }
}
