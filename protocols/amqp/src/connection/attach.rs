//! The life of a link: what an attach sets up, and what a detach takes down.

use std::sync::Arc;

use ferrymq_jms::{Address, Broker, Condition, Context, Destination, DetachReason, Kind, Refusal};

use tracing::warn;

use super::address::resolve;
use super::consumer::Consumer;
use super::producer::Producer;
use super::recovery::Lookup;
use super::reply::Reply;
use super::{Connection, Stage, check_name};
use crate::codec::{AnyTarget, Attach, Error, Fields, Role, Symbols, condition};
use crate::transport::LinkId;

/// Clients make link names out of their container id, addresses and more.
const NAMES_PER_LINK_NAME: usize = 4;

/// What identifies a link on its connection: its name, and the peer's role.
pub(super) type LinkName = (Arc<str>, Role);

/// Our end of a link. It stays until our last frame for the link is written.
#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) purpose: Purpose,
    /// How many of the connection's replies are for this link.
    pub(super) owed: u32,
    /// How many of its sends were rejected.
    pub(super) rejections: u64,
    /// False if its source lists the outcomes that it understands, and `rejected` is not one.
    pub(super) takes_rejections: bool,
    name: Option<LinkName>,
    /// The dynamic node that lives as long as the link.
    temporary: Option<Destination>,
    /// Whether our detach, or our session's end, awaits its turn.
    leaving: bool,
    /// What went wrong in that time, for that frame to tell.
    late_error: Option<Error>,
}

/// What a link is for.
#[derive(Debug)]
pub(super) enum Purpose {
    Producer(Producer),
    Consumer(Consumer),
    Coordinator,
    /// It attached with no source, and has had no credit yet.
    Lookup(Lookup),
    /// It was refused, or is on its way out.
    Nothing,
}

/// What came of granting an attach.
pub(super) struct Granted {
    pub(super) purpose: Purpose,
    pub(super) temporary: Option<Destination>,
    /// Whether it made something that must be on disk before we answer.
    pub(super) durable: bool,
}

impl From<Purpose> for Granted {
    fn from(purpose: Purpose) -> Self {
        Self { purpose, temporary: None, durable: false }
    }
}

/// Our attach, and the error that follows it if it refuses.
#[derive(Debug)]
pub(super) struct Answer(Attach, Option<Error>);

impl Connection {
    pub(super) fn on_attach(&mut self, context: &mut Context<'_>, link: LinkId, attach: Attach) {
        let name_size = self.limits.name_size.saturating_mul(NAMES_PER_LINK_NAME);
        let named = check_name("link name", &attach.name, name_size);
        let name: Option<LinkName> = named.is_ok().then(|| ((*attach.name).into(), attach.role));
        let previous = name.clone().and_then(|name| self.names.insert(name, link));
        // Clients find links by name, so the old link's detach must come before this answer.
        let mut wait = previous.is_some_and(|previous| self.steal(context, previous));

        let mut answer = echo(&attach);
        let granted = named.map_err(Error::from).and_then(|()| {
            self.check_echo(&answer)?;
            Ok(match attach.role {
                Role::Sender => self.attach_sender(context, &mut answer)?,
                Role::Receiver => self.attach_receiver(context, link, &attach, &mut answer)?,
            })
        });
        let (Granted { purpose, temporary, durable }, error) = match granted {
            Ok(granted) => (granted, None),
            Err(error) => (Purpose::Nothing.into(), Some(error)),
        };
        if let Some(error) = &error {
            warn!(client = ?self.client_id, "refused a link: {error}");
            let is_too_large = self.check_echo(&answer).is_err();
            answer.source.take_if(|_| is_too_large || attach.role == Role::Receiver);
            answer.target.take_if(|_| is_too_large || attach.role == Role::Sender);
        }
        wait |= durable;
        let leaving = error.is_some();
        let outcomes = attach.source.map(|source| source.outcomes).unwrap_or_default();
        let endpoint = Endpoint {
            purpose,
            owed: 0,
            rejections: 0,
            takes_rejections: outcomes.0.is_empty() || outcomes.contains("amqp:rejected:list"),
            name,
            temporary,
            leaving,
            late_error: None,
        };
        self.endpoints.insert(link, endpoint);
        self.reply(context, wait, Reply::Attach(link, Box::new(Answer(answer, error))));
    }

    pub(super) fn answer_attach(&mut self, context: &mut Context<'_>, link: LinkId, ours: Answer) {
        let Answer(attach, error) = ours;
        self.transport.answer_attach(link, attach, context.output);
        if error.is_some() {
            self.forget(link);
            self.transport.detach(link, true, error, context.output);
        } else {
            self.on_flow(context, link);
        }
    }

    /// Acts on a change in a link's credit.
    pub(super) fn on_flow(&mut self, context: &mut Context<'_>, link: LinkId) {
        match self.endpoints.get(&link).map(|endpoint| &endpoint.purpose) {
            Some(Purpose::Consumer(_)) => self.pump(context, link),
            Some(Purpose::Producer(_) | Purpose::Coordinator) => self.replenish(context, link),
            Some(Purpose::Lookup(_)) if self.transport.credit(link) > 0 => {
                self.recover(context, link)
            }
            _ => self.transport.finish_drain(link, context.output),
        }
    }

    pub(super) fn on_detach(
        &mut self,
        context: &mut Context<'_>,
        link: LinkId,
        closed: bool,
        detach_reason: DetachReason,
    ) {
        if self.endpoints.get(&link).is_none_or(|endpoint| endpoint.leaving) {
            return;
        }
        // Closing a link deletes its durable subscription. Of a shared one, the last to go does.
        // One that is closed over an error, such as an unreadable message, keeps it.
        let unsubscribes = closed && detach_reason == DetachReason::Clean;
        let (deleted, error) = match self.retire(context, link, detach_reason) {
            Purpose::Lookup(Lookup { name, .. }) if unsubscribes => {
                (true, context.broker.delete_durable(&name).err())
            }
            Purpose::Consumer(Consumer { durable: Some(name), .. }) if unsubscribes => {
                (context.broker.delete_durable(&name).is_ok(), None)
            }
            _ => (false, None),
        };
        let wait = deleted || self.is_owed(link);
        let error = error.map(|refusal| Box::new(refusal.into()));
        self.reply(context, wait, Reply::Detach { link, closed, error });
    }

    /// Closes a link for a reason of ours. If the peer is leaving anyway, our answer tells it why.
    pub(super) fn fail_link(&mut self, context: &mut Context<'_>, link: LinkId, error: Error) {
        let Some(endpoint) = self.endpoints.get_mut(&link) else { return };
        if let Stage::Closing(_, last_word) = &mut self.stage {
            last_word.get_or_insert(error);
        } else if endpoint.leaving {
            endpoint.late_error.get_or_insert(error);
        } else {
            warn!(client = ?self.client_id, "closed a link: {error}");
            if let Purpose::Producer(_) = self.retire(context, link, DetachReason::Unsure) {
                self.doom_transactions_beside(link, &error);
            }
            let detach = Reply::Detach { link, closed: true, error: Some(Box::new(error)) };
            self.reply(context, self.is_owed(link), detach);
        }
    }

    /// Ends what a link does in the router, and returns what that was.
    pub(super) fn retire(
        &mut self,
        context: &mut Context<'_>,
        link: LinkId,
        detach_reason: DetachReason,
    ) -> Purpose {
        let Some(endpoint) = self.endpoints.get_mut(&link) else { return Purpose::Nothing };
        endpoint.leaving = true;
        let temporary = endpoint.temporary.take();
        let mut purpose = std::mem::replace(&mut endpoint.purpose, Purpose::Nothing);
        match &mut purpose {
            Purpose::Consumer(consumer) => {
                self.consumers.remove(&consumer.id);
                if consumer.stalled {
                    self.stalled.retain(|stalled| *stalled != link);
                }
                consumer.leave(context, detach_reason);
            }
            Purpose::Coordinator => self.roll_back_all_of(context, link),
            Purpose::Producer(_) | Purpose::Lookup(_) | Purpose::Nothing => {}
        }
        temporary.iter().for_each(|node| context.broker.delete_temporary(node));
        purpose
    }

    /// Drops our end of a link, and returns the error that it has yet to tell.
    pub(super) fn forget(&mut self, link: LinkId) -> Option<Error> {
        let endpoint = self.endpoints.remove(&link)?;
        if let Some(name) = endpoint.name.filter(|name| self.names.get(name) == Some(&link)) {
            self.names.remove(&name);
        }
        endpoint.late_error
    }

    pub(super) fn is_owed(&self, link: LinkId) -> bool {
        self.endpoints.get(&link).is_some_and(|endpoint| endpoint.owed > 0)
    }

    /// Closes a link whose name another has taken (section 2.6.1). True if its detach must wait.
    fn steal(&mut self, context: &mut Context<'_>, link: LinkId) -> bool {
        if self.endpoints.get(&link).is_some_and(|endpoint| !endpoint.leaving) {
            let error = Error::new(condition::STOLEN, "another link of the same name has attached");
            self.fail_link(context, link, error);
        }
        self.endpoints.contains_key(&link)
    }

    fn check_echo(&self, answer: &Attach) -> Result<(), Error> {
        self.transport.can_echo(answer).then_some(()).ok_or_else(|| {
            let fault = "the answer to this attach would not fit in the client's max-frame-size";
            Error::new(condition::FRAME_SIZE_TOO_SMALL, fault)
        })
    }

    fn attach_sender(
        &mut self,
        context: &mut Context<'_>,
        answer: &mut Attach,
    ) -> Result<Granted, Refusal> {
        let target = match answer.target.get_or_insert(AnyTarget::Node(Default::default())) {
            AnyTarget::Node(target) => target,
            AnyTarget::Coordinator(coordinator) => {
                coordinator.capabilities = super::coordinator::CAPABILITIES.into_iter().collect();
                return Ok(Purpose::Coordinator.into());
            }
        };
        let kind = kind_among(&target.capabilities);
        let temporary = target.dynamic.then(|| {
            let (address, properties) = (&mut target.address, &mut target.dynamic_node_properties);
            create_dynamic(context.broker, kind, address, properties)
        });
        let temporary = temporary.transpose()?;
        let to = target.address.as_ref().filter(|address| !address.is_empty());
        if to.is_some_and(|address| Address::routes_by_subject(address)) {
            return Err(Condition::Unsupported.because(
                "the target has no routing key, and a subject does not supply one; \
                 use /exchange/<name>/<key>, or /exchanges/<name> for an empty key",
            ));
        }
        let to = to.map(|address| {
            let to = resolve(context.broker, address, kind)?;
            context.broker.check_target(&to).map(|()| to)
        });
        let to = to.transpose().map_err(|why| self.bad_address(why))?;
        Ok(Granted { temporary, ..Purpose::Producer(Producer::new(to)).into() })
    }

    /// JMS demands an `InvalidDestinationException`, which Qpid JMS throws only for this condition.
    pub(super) fn bad_address(&self, why: Refusal) -> Refusal {
        match why.condition {
            Condition::Invalid if self.is_qpid_jms => Condition::NotFound.because(why.reason),
            _ => why,
        }
    }
}

/// The start of our answer. Clients insist on seeing their own termini and settle modes in it.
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

/// What a terminus's capabilities say that a bare name means.
pub(super) fn kind_among(capabilities: &Symbols) -> Option<Kind> {
    capabilities.0.iter().find_map(|capability| match &**capability {
        "queue" => Some(Kind::Queue),
        "topic" => Some(Kind::Topic),
        "temporary-queue" => Some(Kind::TemporaryQueue),
        "temporary-topic" => Some(Kind::TemporaryTopic),
        _ => None,
    })
}

/// Makes the node for a dynamic terminus, and puts its address there.
pub(super) fn create_dynamic(
    broker: &mut dyn Broker,
    kind: Option<Kind>,
    address: &mut Option<String>,
    properties: &mut Fields,
) -> Result<Destination, Refusal> {
    let is_topic = kind.is_some_and(Kind::is_topic);
    let node = broker.create_temporary(if is_topic {
        Kind::TemporaryTopic
    } else {
        Kind::TemporaryQueue
    })?;
    *address = Some(node.to_string());
    // With no lifetime policy stated, a node is deleted when its link closes. Ours all are.
    properties.0.clear();
    Ok(node)
}
