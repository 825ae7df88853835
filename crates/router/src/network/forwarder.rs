//! The sending half of a link. It transfers messages from the queues for which the peer has demand
//! into the peer's store-and-forward queue, and sends from there.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrymq_jms::{ConsumerId, Destination, DetachReason, Flow, Kind, Outcome, Refusal, Subscribe};
use ferrymq_store::{Position, Seq};
use foldhash::HashMap;
use tracing::warn;

use super::names::check_relayed;
use super::nodes::Node;
use super::wildcards::PeerWildcards;
use super::wire::{FrameWriter, PeerFrame};
use super::{NodeIdPrefix, parse_selector};
use crate::Router;
use crate::change::Change;
use crate::disk::Log;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::names::check_destination_name;
use crate::queue::{Consumer, Queue, SelectorKey};

/// How much may be sent and not yet acknowledged. The peer reads all of it even while it has no
/// room to publish it, so the control frames behind it still get through.
pub(super) const IN_FLIGHT_BYTES: usize = 8 << 20;
const IN_FLIGHT: Flow = Flow::Prefetch { messages: 32 << 10, bytes: IN_FLIGHT_BYTES };

/// Messages are transferred only while the store-and-forward queue holds less than this, so that
/// few are committed to a node that is slow or about to be disconnected.
const FORWARD_QUEUE_BYTES: usize = 2 * IN_FLIGHT_BYTES;

/// The consumer of a peer's store-and-forward queue, and the owner of the peer's proxies.
pub(super) struct Forwarder {
    node: Arc<Node>,
    mailbox: Arc<Mailbox>,
    /// This link's consumer of the store-and-forward queue.
    consumer: ConsumerId,
    /// The size of the largest message that the peer accepts.
    message_size: u64,
    proxies: HashMap<ConsumerId, Proxy>,
    by_demand_id: HashMap<u64, ConsumerId>,
    wildcards: PeerWildcards,
    /// The proxies that have been assigned messages.
    ready: VecDeque<ConsumerId>,
    /// [`PeerFrame::Forwarded`] frames. Each is sent after the messages below the sequence number
    /// beside it.
    forwarded_counts: VecDeque<(Seq, PeerFrame)>,
    /// All messages below this sequence number have been sent.
    sent_to: Seq,
    /// The journal position that the next message waits for, if any.
    pub(super) held_back: Option<Position>,
}

/// A fallback consumer that stands for the peer's consumers of one queue with one selector.
struct Proxy {
    demand_id: u64,
    request: Subscribe,
    queue: Arc<Queue>,
    /// How many messages the peer allows in all, and how many have been transferred.
    limit: u64,
    sent: u64,
}

impl Forwarder {
    /// Attaches as the consumer of the peer's store-and-forward queue, replacing `predecessor`.
    pub(super) fn start(
        node: &Arc<Node>,
        mailbox: &Arc<Mailbox>,
        (consumer, predecessor): (ConsumerId, Option<ConsumerId>),
        message_size: u64,
        change: &mut Change<'_>,
    ) -> Result<Self, Refusal> {
        let request = Subscribe::new(Destination::new(Kind::Queue, "").into(), IN_FLIGHT);
        let attached = change.update(&node.forward_queue, |state, effects| {
            predecessor
                .into_iter()
                .for_each(|id| state.detach(id, DetachReason::Clean, false, effects));
            state.attach(Consumer::new(consumer, Arc::clone(mailbox), request))
        });
        let (proxies, by_demand_id, ready, forwarded_counts) = Default::default();
        attached.map(|()| Self {
            node: Arc::clone(node),
            mailbox: Arc::clone(mailbox),
            consumer,
            message_size,
            proxies,
            by_demand_id,
            wildcards: PeerWildcards::default(),
            ready,
            forwarded_counts,
            sent_to: 0,
            held_back: None,
        })
    }

    /// Attaches a proxy to the queue that the peer has demand for.
    pub(super) fn add_demand(
        &mut self,
        router: &Router,
        demand_id: u64,
        (queue, selector_key): (String, SelectorKey),
        effects: &mut Effects,
    ) {
        self.remove_demand(router, demand_id, effects);
        let name = Destination::new(Kind::Queue, queue);
        if name.is_pattern()
            && check_destination_name(&router.settings.limits(), name.name()).is_ok()
        {
            return self.wildcards.add(router, (demand_id, name), &self.mailbox, effects);
        }
        let selector = check_relayed(router, &name);
        let selector = selector
            .and_then(|()| parse_selector(selector_key.as_ref(), &router.settings.limits()));
        match selector {
            Ok(selector) => {
                let request = Subscribe { selector, ..Subscribe::new(name.into(), Flow::Credit) };
                self.attach(router, demand_id, request, (0, 0), effects);
            }
            Err(why) => {
                warn!(node = %self.node.name, "cannot forward messages to the consumers of a node: {why}")
            }
        }
    }

    /// Gives a proxy credit up to a total of `limit` messages.
    pub(super) fn set_limit(
        &mut self,
        router: &Router,
        demand_id: u64,
        limit: u64,
        effects: &mut Effects,
    ) {
        let Some(&id) = self.by_demand_id.get(&demand_id) else { return };
        let Some(proxy) = self.proxies.get_mut(&id) else { return };
        proxy.limit = limit;
        let credit = u32::try_from(limit.saturating_sub(proxy.sent)).unwrap_or(u32::MAX);
        router.update(&proxy.queue, effects, |state, effects| {
            state.grant(id, credit, false, effects)
        });
    }

    pub(super) fn remove_demand(&mut self, router: &Router, demand_id: u64, effects: &mut Effects) {
        self.wildcards.remove(router, demand_id);
        if let Some((id, proxy)) =
            self.by_demand_id.remove(&demand_id).and_then(|id| self.proxies.remove_entry(&id))
        {
            self.wildcards.announce_again(proxy.request.address.destination(), effects);
            router.update(&proxy.queue, effects, |state, effects| {
                state.detach(id, DetachReason::Clean, false, effects)
            });
        }
    }

    /// Acknowledges every message up to `seq`, which the peer now has.
    pub(super) fn confirm(&self, router: &Router, seq: Seq, effects: &mut Effects) {
        let confirmed = router.update(&self.node.forward_queue, effects, |state, effects| {
            let before = state.depth();
            state.settle(
                self.consumer,
                0..seq.saturating_add(1),
                &Outcome::Accepted,
                None,
                effects,
            );
            before - state.depth()
        });
        self.node.sent.add(confirmed as u64);
    }

    /// Dead-letters a message that the peer can never accept.
    pub(super) fn reject(&self, router: &Router, seq: Seq, why: &str, effects: &mut Effects) {
        let reason =
            Some(format!("the node {:?} refused it: {why}", self.node.name.as_str()).into());
        router.update(&self.node.forward_queue, effects, |state, effects| {
            let tags = seq..seq.saturating_add(1);
            state.settle(self.consumer, tags, &Outcome::Rejected { reason }, None, effects);
        });
    }

    /// Transfers the proxies' messages to the store-and-forward queue, and sends from that queue if
    /// the connection `has_room`.
    pub(super) fn collect(
        &mut self,
        router: &Router,
        has_room: bool,
        writer: &mut FrameWriter,
        effects: &mut Effects,
    ) {
        for id in self.mailbox.collect(&mut self.ready) {
            // The proxy's queue was deleted, but the peer's consumers still want a queue of that
            // name.
            if let Some(Proxy { demand_id, request, limit, sent, .. }) = self.proxies.remove(&id) {
                self.attach(router, demand_id, request, (limit, sent), effects);
                self.set_limit(router, demand_id, limit, effects);
            }
        }
        self.wildcards.report(writer);
        self.ready.retain(|id| self.proxies.contains_key(id));
        while self.node.forward_queue.lock().bytes() < FORWARD_QUEUE_BYTES
            && let Some(id) = self.ready.pop_front()
        {
            self.transfer(router, id, effects);
        }
        if has_room {
            self.send(router, writer, effects);
        }
    }

    /// Detaches all consumers, which requeues the proxies' messages. Messages in the
    /// store-and-forward queue stay there for the peer.
    pub(super) fn stop(mut self, router: &Router, effects: &mut Effects) {
        self.wildcards.clear(router);
        for demand_id in self.by_demand_id.keys().copied().collect::<Vec<_>>() {
            self.remove_demand(router, demand_id, effects);
        }
        router.update(&self.node.forward_queue, effects, |state, effects| {
            state.detach(self.consumer, DetachReason::Clean, false, effects);
        });
    }

    fn attach(
        &mut self,
        router: &Router,
        demand_id: u64,
        request: Subscribe,
        (limit, sent): (u64, u64),
        effects: &mut Effects,
    ) {
        let id = ConsumerId(router.ids.next());
        let prefix = router.network.mesh().map_or(NodeIdPrefix(0), |mesh| mesh.id_prefix());
        // A message from another node stays here if a local consumer's selector matches it, so that
        // no message goes back and forth between nodes.
        let proxy = Consumer::new(id, Arc::clone(&self.mailbox), request.clone())
            .into_fallback(move |message| prefix.is_foreign(message.metadata().id));
        let (queue, attached) = router.queues.update_or_create(
            &mut router.change(effects),
            request.address.destination(),
            |state, _| state.attach(proxy),
        );
        if attached.is_ok() {
            self.by_demand_id.insert(demand_id, id);
            self.proxies.insert(id, Proxy { demand_id, request, queue, limit, sent });
        }
    }

    fn transfer(&mut self, router: &Router, id: ConsumerId, effects: &mut Effects) {
        let Some(proxy) = self.proxies.get_mut(&id) else { return };
        let (moved, end) = router.change(effects).update_pair(
            &proxy.queue,
            &self.node.forward_queue,
            |from, to, effects| {
                let moved = if to.is_closed() { 0 } else { from.transfer(id, to, effects) };
                (moved, to.next_seq())
            },
        );
        if moved > 0 {
            proxy.sent += moved;
            self.forwarded_counts
                .push_back((end, PeerFrame::Forwarded(proxy.demand_id, proxy.sent)));
        }
    }

    fn send(&mut self, router: &Router, writer: &mut FrameWriter, effects: &mut Effects) {
        let (durable, mut too_large) = (router.disk.durable(Log::Journal), Vec::new());
        self.held_back = router.update(&self.node.forward_queue, effects, |state, _| {
            state.take_in_order(self.consumer, durable, |seq, counts, message| {
                self.sent_to = seq + 1;
                match message.encoded().len() as u64 <= self.message_size {
                    true => writer.write_message(seq, counts, message),
                    false => too_large.push(seq),
                }
            })
        });
        for seq in too_large {
            let why = format!("it passes the limit of {} bytes (message_size)", self.message_size);
            self.reject(router, seq, &why, effects);
        }
        while let Some((_, frame)) =
            self.forwarded_counts.pop_front_if(|(end, _)| *end <= self.sent_to)
        {
            writer.write_frame(&frame);
        }
    }
}
