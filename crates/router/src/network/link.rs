//! One connection to another node. Both ends say the same things, whichever dialled.

use crate::change::Change;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use ferrymq_jms::{Condition, ConsumerId, Event, Refusal};
use foldhash::HashSet;
use tracing::info;

use super::demand::Demand;
use super::inbox::{Intake, Item};
use super::nodes::{Attachment, Node};
use super::supply::{Forwarder, WINDOW_BYTES};
use super::wire::{self, Hello, PeerFrame, Speaker, VERSION};
use super::{LinkNotifier, Mesh, NodeAddress, NodeName};
use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::memory::MemoryPermit;
use ferrymq_store::{Interest, Position};
use ferrymq_system::clock::MonotonicTime;

/// Whom a link that this node dialled has reached, once it is known. That may be this node itself.
pub type DialledNodeName = Arc<OnceLock<NodeName>>;

pub(crate) struct Link {
    router: Arc<Router>,
    bell: Arc<LinkNotifier>,
    /// The host at the other end of the socket.
    seen_at: String,
    /// Set if this node dialled.
    meeting: Option<DialledNodeName>,
    speaker: Speaker,
    /// There from the other node's hello on.
    dialogue: Option<Dialogue>,
}

struct Dialogue {
    node: Arc<Node>,
    supply: Forwarder,
    intake: Intake,
    demand: Demand,
    /// What it has subscribed to on this link, until it has restated all.
    restated: Option<HashSet<Interest>>,
}

impl Link {
    pub(crate) fn new(
        router: &Arc<Router>,
        mailbox: &Arc<Mailbox>,
        seen_at: String,
        meeting: Option<DialledNodeName>,
    ) -> Result<Self, Refusal> {
        let Mesh { membership, instance, .. } = network_of(router)?;
        let mut speaker = Speaker::default();
        speaker.say(&PeerFrame::Version(VERSION));
        speaker.say(&PeerFrame::Hello(Box::new(Hello {
            node: membership.name.to_string(),
            instance: *instance,
            host: membership.host.clone(),
            port: membership.port,
            message_size: router.settings.limits.message_size as u64,
        })));
        let bell =
            Arc::new(LinkNotifier { mailbox: Arc::clone(mailbox), news: Default::default() });
        Ok(Self { router: Arc::clone(router), bell, seen_at, meeting, speaker, dialogue: None })
    }

    /// Acts on a bundle's words. Its messages wait for [`Self::flush`].
    pub(crate) fn hear(
        &mut self,
        bundle: &Bytes,
        prepaid: Option<Arc<MemoryPermit>>,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let mut rest = &bundle[..];
        while !rest.is_empty() {
            match (wire::read_word(&mut rest)?, &mut self.dialogue) {
                (PeerFrame::Message(seq, attempts), Some(Dialogue { intake, .. })) => {
                    let stored = bundle.slice_ref(wire::read_stored(&mut rest)?);
                    intake.push(Item::Message(seq, attempts, stored));
                }
                (PeerFrame::Version(VERSION), None) => {}
                (PeerFrame::Version(other), None) => {
                    return Err(Condition::Unsupported.because(format!(
                        "one node speaks version {other} of the network, and the other {VERSION}"
                    )));
                }
                (PeerFrame::Hello(hello), None) => self.meet(*hello, effects)?,
                (word, Some(dialogue)) => dialogue.hear(&self.router, &self.bell, word, effects)?,
                (_, None) => return Err(wire::garbled()),
            }
        }
        if let Some(dialogue) = self.dialogue.as_mut().filter(|_| prepaid.is_some()) {
            dialogue.intake.prepaid = prepaid;
        }
        Ok(())
    }

    /// Takes in the messages that have come, as far as there is room.
    pub(crate) fn flush(&mut self, effects: &mut Effects) {
        let Some(Dialogue { intake, demand, .. }) = &mut self.dialogue else { return };
        let mut fed = Vec::new();
        intake.flush(&self.router, effects, |want, count| {
            fed.extend(demand.note_arrived(want, count));
        });
        for queue in fed {
            self.bell.ring(effects, |news| _ = news.queues.insert(queue.id, queue));
        }
    }

    /// Adds all that there is to say to `events`, with messages only if there is room for them.
    pub(crate) fn collect(
        &mut self,
        has_room: bool,
        events: &mut Vec<Event>,
        effects: &mut Effects,
    ) {
        let (router, speaker) = (&*self.router, &mut self.speaker);
        if let Some(Dialogue { supply, intake, demand, .. }) = &mut self.dialogue {
            // First, since it empties the mailbox, and later news rings again.
            supply.collect(router, has_room, speaker, effects);
            let durable = router.disk.durable(Log::Journal);
            while let Some((_, answer)) = intake.answers.pop_front_if(|(at, _)| *at <= durable) {
                speaker.say(&answer);
            }
            let mut news = self.bell.news.lock();
            let (queues, is_replaced) = (std::mem::take(&mut news.queues), news.is_replaced);
            let has_company = std::mem::take(&mut news.has_company);
            drop(news);
            queues
                .values()
                .for_each(|queue| demand.review(router, queue, effects.now.monotonic, speaker));
            if has_company {
                introduce_all(router, speaker);
            }
            if is_replaced {
                events.push(Event::Cancelled(LinkNotifier::NOBODY, already_linked()));
            }
        }
        speaker.finish(events);
        router.change(effects).commit();
    }

    /// The position at which it has more to say.
    pub(crate) fn awaited(&self, has_room: bool) -> Option<Position> {
        let Dialogue { supply, intake, .. } = self.dialogue.as_ref()?;
        let answer = intake.answers.front().map(|(at, _)| *at);
        answer.into_iter().chain(supply.held_back.filter(|_| has_room)).min()
    }

    /// Since when messages wait for memory or disk space, if they do.
    pub(crate) fn waiting_since(&self) -> Option<MonotonicTime> {
        self.dialogue.as_ref()?.intake.waiting_since
    }

    /// Whether more of them wait than the other node may send ahead.
    pub(crate) fn is_congested(&self) -> bool {
        self.dialogue.as_ref().is_some_and(|it| it.intake.pending_bytes > 2 * WINDOW_BYTES)
    }

    /// What it has not confirmed, the other node will send again.
    pub(crate) fn close(self, effects: &mut Effects) {
        let (Some(Dialogue { node, supply, .. }), Some(network)) =
            (self.dialogue, self.router.network.mesh())
        else {
            return;
        };
        network.bells.lock().retain(|bell| !Arc::ptr_eq(bell, &self.bell));
        supply.stop(&self.router, effects);
        let mut presence = node.presence.lock();
        if presence.link.take_if(|link| Arc::ptr_eq(&link.bell, &self.bell)).is_some() {
            presence.since = effects.now;
            info!(node = %node.name, "the link to a node is down");
        }
        network.changes.send_replace(());
    }

    fn meet(&mut self, hello: Hello, effects: &mut Effects) -> Result<(), Refusal> {
        let router = Arc::clone(&self.router);
        let network = network_of(&router)?;
        let name: NodeName = hello.node.parse().map_err(|why| Condition::Invalid.because(why))?;
        let is_namesake = name == network.membership.name;
        if is_namesake && hello.instance != network.instance {
            return Err(namesakes(&name));
        }
        self.meeting.iter().for_each(|meeting| _ = meeting.set(name.clone()));
        if is_namesake {
            return Err(Condition::TakenOver.because("this node has dialled itself"));
        }
        let mut change = router.change(effects);
        let node = network.node(&mut change, &name);
        let supply = self.attach(network, &node, hello, &mut change)?;
        change.commit();
        info!(node = %name, "linked to a node");
        self.speaker.say(&PeerFrame::Stream(node.stream));
        network.bells.lock().push(Arc::clone(&self.bell));
        network.ring_all(effects, |news| news.has_company = true);
        network.changes.send_replace(());

        let mut demand = Demand::default();
        let mut queues = router.subscriptions.all();
        queues.extend(router.queues.all());
        for queue in queues {
            demand.review(&router, &queue, effects.now.monotonic, &mut self.speaker);
        }
        self.speaker.say(&PeerFrame::Restated);
        let (intake, restated) = (Intake::new(&node), Some(HashSet::default()));
        self.dialogue = Some(Dialogue { node, supply, intake, demand, restated });
        Ok(())
    }

    /// Becomes the node's one link. If each has dialled the other, both keep the link of the one
    /// whose name comes first.
    fn attach(
        &self,
        network: &Mesh,
        node: &Arc<Node>,
        Hello { instance, host, port, message_size, .. }: Hello,
        change: &mut Change<'_>,
    ) -> Result<Forwarder, Refusal> {
        let (is_dialled, mut presence) = (self.meeting.is_some(), node.presence.lock());
        presence.check_known()?;
        let is_preferred = is_dialled == (network.membership.name < node.name);
        match &presence.link {
            Some(other) if other.instance != instance => return Err(namesakes(&node.name)),
            Some(other) if !is_preferred || other.is_dialled == is_dialled => {
                return Err(already_linked());
            }
            Some(other) => other.bell.ring(change.effects, |news| news.is_replaced = true),
            None => {}
        }
        let (router, bell) = (&self.router, Arc::clone(&self.bell));
        let consumer = ConsumerId(router.ids.next());
        let consumers = (consumer, presence.link.take().map(|other| other.consumer));
        let supply = Forwarder::start(node, &bell.mailbox, consumers, message_size, change)?;
        presence.link = Some(Attachment { bell, consumer, instance, is_dialled });
        presence.contact =
            Some(NodeAddress { host: host.unwrap_or_else(|| self.seen_at.clone()), port });
        presence.since = change.effects.now;
        Ok(supply)
    }
}

impl Dialogue {
    fn hear(
        &mut self,
        router: &Router,
        bell: &LinkNotifier,
        word: PeerFrame,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        match word {
            PeerFrame::Stream(stream) => self.intake.follow(router, stream, effects),
            PeerFrame::Sent(want, count) => self.intake.push(Item::Tally(want, count)),
            PeerFrame::Have(seq) => self.supply.confirm(router, seq, effects),
            PeerFrame::Refuse(seq, why) => self.supply.reject(router, seq, &why, effects),
            PeerFrame::Want(id, queue, selector) => {
                self.supply.want(router, id, (queue, selector), effects);
            }
            PeerFrame::Allow(want, limit) => self.supply.allow(router, want, limit, effects),
            PeerFrame::Unwant(want) => self.supply.unwant(router, want, effects),
            PeerFrame::Knows(name, contact) => learn_of(router, &name, contact, effects)?,
            PeerFrame::Subscribe(_) | PeerFrame::Unsubscribe(_) | PeerFrame::Restated => {
                self.hear_interest(router, bell, word, effects)?;
            }
            PeerFrame::Version(_) | PeerFrame::Hello(_) | PeerFrame::Message(..) => {
                return Err(wire::garbled());
            }
        }
        Ok(())
    }

    fn hear_interest(
        &mut self,
        router: &Router,
        bell: &LinkNotifier,
        word: PeerFrame,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let mut interests = network_of(router)?.interests.write();
        match word {
            // Its successor may already have said otherwise.
            _ if bell.news.lock().is_replaced => {}
            // No topic here has so long a name.
            PeerFrame::Subscribe(it)
                if crate::names::check_destination_name(&router.settings.limits, &it.topic)
                    .is_err() => {}
            PeerFrame::Subscribe(interest) => {
                self.restated.iter_mut().for_each(|all| _ = all.insert(interest.clone()));
                interests.add(router, &self.node, interest, effects);
            }
            PeerFrame::Unsubscribe(interest) => {
                interests.remove(router, &self.node, &interest, effects)
            }
            _ => {
                if let Some(restated) = self.restated.take() {
                    interests.retain(router, &self.node, effects, |it| restated.contains(it));
                }
            }
        }
        // Under the lock, so that the journal has them in their true order.
        router.disk.stage(effects);
        Ok(())
    }
}

fn introduce_all(router: &Router, speaker: &mut Speaker) {
    for node in router.network.mesh().into_iter().flat_map(Mesh::all) {
        let presence = node.presence.lock();
        if let Some(contact) = presence.contact.clone().filter(|_| presence.link.is_some()) {
            speaker.say(&PeerFrame::Knows(node.name.to_string(), contact));
        }
    }
}

fn learn_of(
    router: &Router,
    name: &str,
    at: NodeAddress,
    effects: &mut Effects,
) -> Result<(), Refusal> {
    let (network, name) = (network_of(router)?, name.parse().map_err(|_| wire::garbled())?);
    if name != network.membership.name {
        let node = network.node(&mut router.change(effects), &name);
        let mut presence = node.presence.lock();
        if presence.link.is_none() {
            presence.contact = Some(at);
            network.changes.send_replace(());
        }
    }
    Ok(())
}

fn network_of(router: &Router) -> Result<&Mesh, Refusal> {
    let alone = || Condition::Unsupported.because("this broker is not a node; give it --node");
    router.network.mesh().ok_or_else(alone)
}

fn already_linked() -> Refusal {
    Condition::TakenOver.because("the two nodes have another link")
}

fn namesakes(name: &NodeName) -> Refusal {
    Condition::ClientIdInUse
        .because(format!("two brokers are running as the node {:?}", name.as_str()))
}
