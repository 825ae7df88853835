//! A link: one connection to another node. The protocol is the same in both directions, whichever
//! node dialled.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use ferrymq_jms::{Condition, ConsumerId, Event, Refusal, Timestamp};
use ferrymq_store::{Interest, Position};
use ferrymq_system::Permit;
use ferrymq_system::clock::MonotonicTime;
use foldhash::HashSet;
use tracing::info;

use super::demand::DemandAdvertiser;
use super::forwarder::{Forwarder, IN_FLIGHT_BYTES};
use super::nodes::{ActiveLink, Node};
use super::receiver::{Item, Receiver};
use super::wildcards::create_matching_queue;
use super::wire::{self, FrameWriter, Hello, PeerFrame, VERSION};
use super::{LinkNotifier, Mesh, NodeAddress, NodeName};
use crate::Router;
use crate::change::Change;
use crate::disk::Log;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::resources::{Admission, MemoryPermit};

/// The name of the node that a dialled link has reached, once it is known. It may be this node's
/// own name.
pub type DialledNodeName = Arc<OnceLock<NodeName>>;

/// This node's end of a link.
pub(crate) struct PeerLink {
    router: Arc<Router>,
    notifier: Arc<LinkNotifier>,
    /// The host at the other end of the socket.
    remote_host: String,
    /// Set if this node dialled the link.
    dialled: Option<DialledNodeName>,
    writer: FrameWriter,
    /// Set once the peer's [`Hello`] has been accepted.
    established: Option<Established>,
}

/// The state of a link after the handshake.
struct Established {
    node: Arc<Node>,
    forwarder: Forwarder,
    receiver: Receiver,
    demand: DemandAdvertiser,
    /// The interests that the peer has listed on this link, until it says that the list is
    /// complete.
    listed_interests: Option<HashSet<Interest>>,
}

impl PeerLink {
    /// Starts the handshake. The call fails if this broker is not a node.
    pub(crate) fn new(
        router: &Arc<Router>,
        mailbox: &Arc<Mailbox>,
        remote_host: String,
        dialled: Option<DialledNodeName>,
    ) -> Result<Self, Refusal> {
        let Mesh { settings, instance, .. } = mesh_of(router)?;
        let mut writer = FrameWriter::default();
        writer.write_frame(&PeerFrame::Version(VERSION));
        writer.write_frame(&PeerFrame::Hello(Box::new(Hello {
            node: settings.name.to_string(),
            instance: *instance,
            host: settings.host.clone(),
            port: settings.port,
            message_size: router.settings.limits().message_size as u64,
        })));
        let notifier =
            Arc::new(LinkNotifier { mailbox: Arc::clone(mailbox), pending: Default::default() });
        Ok(Self {
            router: Arc::clone(router),
            notifier,
            remote_host,
            dialled,
            writer,
            established: None,
        })
    }

    /// Handles the frames of a batch from the peer. The messages among them wait for
    /// [`Self::flush`].
    pub(crate) fn receive(
        &mut self,
        batch: &Bytes,
        (memory, reserved): (Arc<MemoryPermit>, Option<Box<Permit>>),
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let (mut rest, mut messages) = (&batch[..], 0);
        while !rest.is_empty() {
            match (wire::read_frame(&mut rest)?, &mut self.established) {
                (PeerFrame::Message(seq, counts), Some(Established { receiver, .. })) => {
                    messages += 1;
                    let stored = batch.slice_ref(wire::read_stored(&mut rest)?);
                    receiver.push(Item::Message(seq, counts, stored, Arc::clone(&memory)));
                }
                (PeerFrame::Version(VERSION), None) => {}
                (PeerFrame::Version(other), None) => {
                    return Err(Condition::Unsupported.because(format!(
                        "one node speaks version {other} of the network, and the other {VERSION}"
                    )));
                }
                (PeerFrame::Hello(hello), None) => self.handle_hello(*hello, effects)?,
                (frame, Some(established)) => {
                    established.handle_frame(&self.router, &self.notifier, frame, effects)?
                }
                (_, None) => return Err(wire::malformed()),
            }
        }
        memory.add(messages * ferrymq_jms::Message::OVERHEAD);
        if let Some(established) = self.established.as_mut().filter(|_| reserved.is_some()) {
            established.receiver.reserved = reserved;
        }
        Ok(())
    }

    /// Records for operators why the handshake failed. A node that dialled reports that itself.
    pub(crate) fn record_refusal(&self, why: &Refusal, now: Timestamp) {
        let is_handshake = self.established.is_none() && self.dialled.is_none();
        if is_handshake && why.condition != Condition::TakenOver {
            self.router.network.record_refused_link(&self.remote_host, &why.reason, now);
        }
    }

    /// Publishes the messages that have been received, as far as memory and disk space allow.
    pub(crate) fn flush(&mut self, effects: &mut Effects) {
        let Some(Established { receiver, demand, .. }) = &mut self.established else { return };
        let mut supplied = Vec::new();
        receiver.flush(&self.router, effects, |demand_id, count| {
            supplied.extend(demand.record_arrivals(demand_id, count));
        });
        for queue in supplied {
            self.notifier.notify(effects, |pending| _ = pending.queues.insert(queue.id, queue));
        }
    }

    /// Adds all pending frames to `events`. Messages are included only if the connection
    /// `has_room`.
    pub(crate) fn collect(
        &mut self,
        has_room: bool,
        events: &mut Vec<Event>,
        effects: &mut Effects,
    ) {
        let (router, writer) = (&*self.router, &mut self.writer);
        if let Some(Established { forwarder, receiver, demand, .. }) = &mut self.established {
            // This comes first because it empties the mailbox. Any later notification then wakes
            // the link again.
            forwarder.collect(router, has_room, writer, effects);
            let durable = router.disk.durable(Log::Journal);
            while let Some((_, reply)) = receiver.replies.pop_front_if(|(at, _)| *at <= durable) {
                writer.write_frame(&reply);
            }
            let mut pending = self.notifier.pending.lock();
            let (queues, is_replaced) = (std::mem::take(&mut pending.queues), pending.is_replaced);
            let has_new_link = std::mem::take(&mut pending.has_new_link);
            let have_patterns_changed = std::mem::take(&mut pending.have_patterns_changed);
            drop(pending);
            if have_patterns_changed {
                demand.advertise_patterns(router, writer);
                demand.advertise_retention(router, writer);
            }
            queues
                .values()
                .for_each(|queue| demand.advertise(router, queue, effects.now.monotonic, writer));
            if has_new_link {
                announce_linked_nodes(router, writer);
            }
            if is_replaced {
                events.push(Event::Cancelled(LinkNotifier::WAKE_UP_ID, already_linked()));
            }
        }
        writer.finish(events);
        router.change(effects).commit();
    }

    /// Returns the journal position at which the link has more to send.
    pub(crate) fn awaited(&self, has_room: bool) -> Option<Position> {
        let Established { forwarder, receiver, .. } = self.established.as_ref()?;
        let reply = receiver.replies.front().map(|(at, _)| *at);
        reply.into_iter().chain(forwarder.held_back.filter(|_| has_room)).min()
    }

    /// Returns since when received messages have been waiting for memory or disk space, if any are.
    pub(crate) fn waiting_since(&self) -> Option<MonotonicTime> {
        self.established.as_ref()?.receiver.waiting_since
    }

    pub(crate) fn admission(&self) -> Option<&Admission> {
        Some(&self.established.as_ref()?.receiver.admission)
    }

    /// Returns whether more received messages are waiting than the peer is allowed to have in
    /// flight.
    pub(crate) fn is_congested(&self) -> bool {
        self.established
            .as_ref()
            .is_some_and(|established| established.receiver.pending_bytes > 2 * IN_FLIGHT_BYTES)
    }

    /// Closes the link. The peer will send again whatever this node has not acknowledged.
    pub(crate) fn close(self, effects: &mut Effects) {
        let (Some(Established { node, forwarder, .. }), Some(mesh)) =
            (self.established, self.router.network.mesh())
        else {
            return;
        };
        mesh.notifiers.lock().retain(|notifier| !Arc::ptr_eq(notifier, &self.notifier));
        forwarder.stop(&self.router, effects);
        let mut link_state = node.link_state.lock();
        if link_state.link.take_if(|link| Arc::ptr_eq(&link.notifier, &self.notifier)).is_some() {
            link_state.since = effects.now;
            info!(node = %node.name, "the link to a node is down");
        }
        mesh.changes.send_replace(());
    }

    fn handle_hello(&mut self, hello: Hello, effects: &mut Effects) -> Result<(), Refusal> {
        let router = Arc::clone(&self.router);
        let mesh = mesh_of(&router)?;
        let name: NodeName = hello.node.parse().map_err(|why| Condition::Invalid.because(why))?;
        let has_our_name = name == mesh.settings.name;
        if has_our_name && hello.instance != mesh.instance {
            return Err(duplicate_node_name(&name));
        }
        self.dialled.iter().for_each(|reached| _ = reached.set(name.clone()));
        if has_our_name {
            return Err(Condition::TakenOver.because("this node has dialled itself"));
        }
        let mut change = router.change(effects);
        let node = mesh.node(&mut change, &name);
        let forwarder = self.attach(mesh, &node, hello, &mut change)?;
        change.commit();
        info!(node = %name, "linked to a node");
        self.writer.write_frame(&PeerFrame::Stream(node.stream));
        mesh.notifiers.lock().push(Arc::clone(&self.notifier));
        mesh.notify_all(effects, |pending| pending.has_new_link = true);
        mesh.changes.send_replace(());

        let mut demand = DemandAdvertiser::default();
        let mut queues = router.subscriptions.all();
        queues.extend(router.queues.all());
        for queue in queues {
            demand.advertise(&router, &queue, effects.now.monotonic, &mut self.writer);
        }
        demand.advertise_patterns(&router, &mut self.writer);
        demand.advertise_retention(&router, &mut self.writer);
        self.writer.write_frame(&PeerFrame::SubscriptionsComplete);
        let (receiver, listed_interests) = (Receiver::new(&node), Some(HashSet::default()));
        self.established =
            Some(Established { node, forwarder, receiver, demand, listed_interests });
        Ok(())
    }

    /// Makes this the peer's only link. If the two nodes have dialled each other, both keep the
    /// link that was dialled by the node whose name sorts first.
    fn attach(
        &self,
        mesh: &Mesh,
        node: &Arc<Node>,
        Hello { instance, host, port, message_size, .. }: Hello,
        change: &mut Change<'_>,
    ) -> Result<Forwarder, Refusal> {
        let (is_dialled, mut link_state) = (self.dialled.is_some(), node.link_state.lock());
        link_state.check_known()?;
        let is_preferred = is_dialled == (mesh.settings.name < node.name);
        match &link_state.link {
            Some(other) if other.instance != instance => {
                return Err(duplicate_node_name(&node.name));
            }
            Some(other) if !is_preferred || other.is_dialled == is_dialled => {
                return Err(already_linked());
            }
            Some(other) => {
                other.notifier.notify(change.effects, |pending| pending.is_replaced = true)
            }
            None => {}
        }
        let (router, notifier) = (&self.router, Arc::clone(&self.notifier));
        let consumer = ConsumerId(router.ids.next());
        let consumers = (consumer, link_state.link.take().map(|other| other.consumer));
        let forwarder = Forwarder::start(node, &notifier.mailbox, consumers, message_size, change)?;
        link_state.connection = Some(notifier.mailbox.connection);
        link_state.link = Some(ActiveLink { notifier, consumer, instance, is_dialled });
        link_state.contact =
            Some(NodeAddress { host: host.unwrap_or_else(|| self.remote_host.clone()), port });
        link_state.since = change.effects.now;
        Ok(forwarder)
    }
}

impl Established {
    fn handle_frame(
        &mut self,
        router: &Router,
        notifier: &LinkNotifier,
        frame: PeerFrame,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        match frame {
            PeerFrame::Stream(stream) => self.receiver.set_stream(router, stream, effects),
            PeerFrame::Forwarded(demand_id, count) => {
                self.receiver.push(Item::Forwarded(demand_id, count))
            }
            PeerFrame::Ack(seq) => self.forwarder.confirm(router, seq, effects),
            PeerFrame::Refuse(seq, why) => self.forwarder.reject(router, seq, &why, effects),
            PeerFrame::AddDemand(id, queue, selector) => {
                self.forwarder.add_demand(router, id, (queue, selector), effects);
            }
            PeerFrame::DemandLimit(demand_id, limit) => {
                self.forwarder.set_limit(router, demand_id, limit, effects)
            }
            PeerFrame::RemoveDemand(demand_id) => {
                self.forwarder.remove_demand(router, demand_id, effects)
            }
            PeerFrame::MatchingQueue(name) => create_matching_queue(router, name, effects),
            PeerFrame::KnownNode(name, contact) => {
                add_announced_node(router, &name, contact, effects)?
            }
            PeerFrame::Subscribe(_)
            | PeerFrame::Unsubscribe(_)
            | PeerFrame::SubscriptionsComplete => {
                self.handle_interest(router, notifier, frame, effects)?;
            }
            PeerFrame::Version(_) | PeerFrame::Hello(_) | PeerFrame::Message(..) => {
                return Err(wire::malformed());
            }
        }
        Ok(())
    }

    fn handle_interest(
        &mut self,
        router: &Router,
        notifier: &LinkNotifier,
        frame: PeerFrame,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let mut interests = mesh_of(router)?.interests.write();
        match frame {
            // The link that replaced this one may already have brought newer interests.
            _ if notifier.pending.lock().is_replaced => {}
            // No local topic can have a name that exceeds the limit.
            PeerFrame::Subscribe(interest)
                if crate::names::check_destination_name(
                    &router.settings.limits(),
                    &interest.topic,
                )
                .is_err() => {}
            PeerFrame::Subscribe(interest) => {
                self.listed_interests.iter_mut().for_each(|all| _ = all.insert(interest.clone()));
                interests.add(router, &self.node, interest, effects);
            }
            PeerFrame::Unsubscribe(interest) => {
                interests.remove(router, &self.node, &interest, effects)
            }
            _ => {
                if let Some(listed_interests) = self.listed_interests.take() {
                    interests.retain(router, &self.node, effects, |interest| {
                        listed_interests.contains(interest)
                    });
                }
            }
        }
        // The records are staged under the lock, so that the journal has them in their true order.
        router.disk.stage(effects);
        Ok(())
    }
}

/// Tells the peer the address of each node that this node is linked to.
fn announce_linked_nodes(router: &Router, writer: &mut FrameWriter) {
    for node in router.network.mesh().into_iter().flat_map(Mesh::all) {
        let link_state = node.link_state.lock();
        if let Some(contact) = link_state.contact.clone().filter(|_| link_state.link.is_some()) {
            writer.write_frame(&PeerFrame::KnownNode(node.name.to_string(), contact));
        }
    }
}

/// Adds a node that the peer has announced, so that this node dials it too.
fn add_announced_node(
    router: &Router,
    name: &str,
    at: NodeAddress,
    effects: &mut Effects,
) -> Result<(), Refusal> {
    let (mesh, name) = (mesh_of(router)?, name.parse().map_err(|_| wire::malformed())?);
    if name != mesh.settings.name {
        let node = mesh.node(&mut router.change(effects), &name);
        let mut link_state = node.link_state.lock();
        if link_state.link.is_none() {
            link_state.contact = Some(at);
            mesh.changes.send_replace(());
        }
    }
    Ok(())
}

fn mesh_of(router: &Router) -> Result<&Mesh, Refusal> {
    let alone = || Condition::Unsupported.because("this broker is not a node; give it --node");
    router.network.mesh().ok_or_else(alone)
}

fn already_linked() -> Refusal {
    Condition::TakenOver.because("the two nodes have another link")
}

fn duplicate_node_name(name: &NodeName) -> Refusal {
    Condition::ClientIdInUse
        .because(format!("two brokers are running as the node {:?}", name.as_str()))
}
