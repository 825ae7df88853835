//! What a link sends: the node's outbox, which it fills from the queues that the node wants.

use super::names::check_relayed;
use crate::change::Change;
use std::collections::VecDeque;
use std::sync::Arc;

use ferrymq_jms::{ConsumerId, Destination, DetachReason, Flow, Kind, Outcome, Refusal, Subscribe};
use foldhash::HashMap;
use tracing::warn;

use super::nodes::Node;
use super::wire::{PeerFrame, Speaker};
use super::{NodeIdPrefix, selector_of};
use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue::{Consumer, Queue, SelectorKey};
use ferrymq_store::{Position, Seq};

/// What may be on its way at once. The other node reads all of it even while it has no room, so
/// the words behind it still get through.
pub(super) const WINDOW_BYTES: usize = 8 << 20;
const WINDOW: Flow = Flow::Window { messages: 32 << 10, bytes: WINDOW_BYTES };

/// Messages leave their queues only while the outbox has less than this, so few are committed to a
/// node that is slow, or about to be cut off.
const OUTBOX_BYTES: usize = 2 * WINDOW_BYTES;

pub(super) struct Forwarder {
    node: Arc<Node>,
    mailbox: Arc<Mailbox>,
    /// Of the outbox.
    consumer: ConsumerId,
    /// The largest message that the node takes.
    message_size: u64,
    proxies: HashMap<ConsumerId, Proxy>,
    by_want: HashMap<u64, ConsumerId>,
    /// Consumers with news, of which only the proxies count.
    ready: VecDeque<ConsumerId>,
    /// Each is said once the messages below its number have left.
    tallies: VecDeque<(Seq, PeerFrame)>,
    /// Above the last number that has left.
    sent_to: Seq,
    pub(super) held_back: Option<Position>,
}

/// A consumer that stands for one of the node's wants.
struct Proxy {
    want: u64,
    request: Subscribe,
    queue: Arc<Queue>,
    limit: u64,
    sent: u64,
}

impl Forwarder {
    /// Becomes the consumer of the node's outbox, in place of any other.
    pub(super) fn start(
        node: &Arc<Node>,
        mailbox: &Arc<Mailbox>,
        (consumer, predecessor): (ConsumerId, Option<ConsumerId>),
        message_size: u64,
        change: &mut Change<'_>,
    ) -> Result<Self, Refusal> {
        let request = Subscribe::new(Destination::new(Kind::Queue, "").into(), WINDOW);
        let attached = change.update(&node.outbox, |state, effects| {
            predecessor
                .into_iter()
                .for_each(|id| state.detach(id, DetachReason::Clean, false, effects));
            state.attach(Consumer::new(consumer, Arc::clone(mailbox), request))
        });
        let (proxies, by_want, ready, tallies) = Default::default();
        attached.map(|()| Self {
            node: Arc::clone(node),
            mailbox: Arc::clone(mailbox),
            consumer,
            message_size,
            proxies,
            by_want,
            ready,
            tallies,
            sent_to: 0,
            held_back: None,
        })
    }

    pub(super) fn want(
        &mut self,
        router: &Router,
        want: u64,
        (queue, selector_key): (String, SelectorKey),
        effects: &mut Effects,
    ) {
        self.unwant(router, want, effects);
        let name = Destination::new(Kind::Queue, queue);
        let selector = check_relayed(router, &name);
        let selector =
            selector.and_then(|()| selector_of(selector_key.as_ref(), &router.settings.limits));
        match selector {
            Ok(selector) => {
                let request = Subscribe { selector, ..Subscribe::new(name.into(), Flow::Credit) };
                self.attach(router, want, request, (0, 0), effects);
            }
            Err(why) => warn!(node = %self.node.name, "its consumers cannot be served: {why}"),
        }
    }

    pub(super) fn allow(&mut self, router: &Router, want: u64, limit: u64, effects: &mut Effects) {
        let Some(&id) = self.by_want.get(&want) else { return };
        let Some(proxy) = self.proxies.get_mut(&id) else { return };
        proxy.limit = limit;
        let credit = u32::try_from(limit.saturating_sub(proxy.sent)).unwrap_or(u32::MAX);
        router.update(&proxy.queue, effects, |state, effects| {
            state.grant(id, credit, false, effects)
        });
    }

    pub(super) fn unwant(&mut self, router: &Router, want: u64, effects: &mut Effects) {
        if let Some((id, proxy)) =
            self.by_want.remove(&want).and_then(|id| self.proxies.remove_entry(&id))
        {
            router.update(&proxy.queue, effects, |it, effects| {
                it.detach(id, DetachReason::Clean, false, effects)
            });
        }
    }

    /// The node has every message up to `seq`.
    pub(super) fn confirm(&self, router: &Router, seq: Seq, effects: &mut Effects) {
        let confirmed = router.update(&self.node.outbox, effects, |state, effects| {
            let (before, _) = state.outbox_extent();
            state.settle(
                self.consumer,
                0..seq.saturating_add(1),
                &Outcome::Accepted,
                None,
                effects,
            );
            before - state.outbox_extent().0
        });
        self.node.sent.add(confirmed as u64);
    }

    /// Dead-letters a message that the node can never take.
    pub(super) fn reject(&self, router: &Router, seq: Seq, why: &str, effects: &mut Effects) {
        let reason =
            Some(format!("the node {:?} refused it: {why}", self.node.name.as_str()).into());
        router.update(&self.node.outbox, effects, |state, effects| {
            let tags = seq..seq.saturating_add(1);
            state.settle(self.consumer, tags, &Outcome::Rejected { reason }, None, effects);
        });
    }

    /// Fills the outbox from the proxies, and sends from it if there is room to.
    pub(super) fn collect(
        &mut self,
        router: &Router,
        has_room: bool,
        speaker: &mut Speaker,
        effects: &mut Effects,
    ) {
        for id in self.mailbox.collect(&mut self.ready) {
            // Its queue was deleted, and the consumers there still want one of that name.
            if let Some(Proxy { want, request, limit, sent, .. }) = self.proxies.remove(&id) {
                self.attach(router, want, request, (limit, sent), effects);
                self.allow(router, want, limit, effects);
            }
        }
        self.ready.retain(|id| self.proxies.contains_key(id));
        while self.node.outbox.lock().bytes() < OUTBOX_BYTES
            && let Some(id) = self.ready.pop_front()
        {
            self.hand_over(router, id, effects);
        }
        if has_room {
            self.send(router, speaker, effects);
        }
    }

    /// Gives back what was only set aside. What is in the outbox stays there for the node.
    pub(super) fn stop(mut self, router: &Router, effects: &mut Effects) {
        for want in self.by_want.keys().copied().collect::<Vec<_>>() {
            self.unwant(router, want, effects);
        }
        router.update(&self.node.outbox, effects, |state, effects| {
            state.detach(self.consumer, DetachReason::Clean, false, effects);
        });
    }

    fn attach(
        &mut self,
        router: &Router,
        want: u64,
        request: Subscribe,
        (limit, sent): (u64, u64),
        effects: &mut Effects,
    ) {
        let id = ConsumerId(router.ids.next());
        let home = router.network.mesh().map_or(NodeIdPrefix(0), |network| network.home());
        let proxy = Consumer::new(id, Arc::clone(&self.mailbox), request.clone()).into_proxy(home);
        let (queue, attached) = router.queues.update_or_create(
            &mut router.change(effects),
            request.address.destination(),
            |state, _| state.attach(proxy),
        );
        if attached.is_ok() {
            self.by_want.insert(want, id);
            self.proxies.insert(id, Proxy { want, request, queue, limit, sent });
        }
    }

    fn hand_over(&mut self, router: &Router, id: ConsumerId, effects: &mut Effects) {
        let Some(proxy) = self.proxies.get_mut(&id) else { return };
        let (moved, end) = router.change(effects).update_pair(
            &proxy.queue,
            &self.node.outbox,
            |from, to, effects| {
                let moved = if to.is_closed() { 0 } else { from.hand_over(id, to, effects) };
                (moved, to.outbox_extent().1)
            },
        );
        if moved > 0 {
            proxy.sent += moved;
            self.tallies.push_back((end, PeerFrame::Sent(proxy.want, proxy.sent)));
        }
    }

    fn send(&mut self, router: &Router, speaker: &mut Speaker, effects: &mut Effects) {
        let (durable, mut too_large) = (router.disk.durable(Log::Journal), Vec::new());
        self.held_back = router.update(&self.node.outbox, effects, |state, _| {
            state.take_outbound(self.consumer, durable, |seq, attempts, message| {
                self.sent_to = seq + 1;
                match message.encoded().len() as u64 <= self.message_size {
                    true => speaker.send(seq, attempts, message),
                    false => too_large.push(seq),
                }
            })
        });
        for seq in too_large {
            let why = format!("it passes the limit of {} bytes (message_size)", self.message_size);
            self.reject(router, seq, &why, effects);
        }
        while let Some((_, tally)) = self.tallies.pop_front_if(|(end, _)| *end <= self.sent_to) {
            speaker.say(&tally);
        }
    }
}
