//! Queue wildcards across nodes.
//!
//! A wildcard matches the queues of its consumer's node. Each peer therefore reports its own queues
//! that match, and this node creates them. From then on they have demand like any other queue.

use std::sync::Arc;

use ferrymq_jms::{Destination, Kind, Target};
use foldhash::HashMap;
use tracing::warn;

use super::LinkNotifier;
use super::names::check_relayed;
use super::wire::{FrameWriter, PeerFrame};
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue_watch::QueueWatch;
use crate::{Router, quotas};

/// The wildcards that a peer's consumers use, by demand id.
#[derive(Default)]
pub(super) struct PeerWildcards(HashMap<u64, Arc<QueueWatch>>);

impl PeerWildcards {
    /// Begins to report the queues that match `pattern`, starting with those that exist.
    pub(super) fn add(
        &mut self,
        router: &Router,
        (demand_id, pattern): (u64, Destination),
        mailbox: &Arc<Mailbox>,
        effects: &mut Effects,
    ) {
        let listener = LinkNotifier::WAKE_UP_ID;
        let watch = QueueWatch::new(router.ids.next(), pattern, false, mailbox, listener);
        let watch = router.queues.watches.add(watch);
        for (name, _) in router.queues.matching(&watch.pattern) {
            watch.announce(&name, effects);
        }
        self.0.insert(demand_id, watch);
    }

    pub(super) fn remove(&mut self, router: &Router, demand_id: u64) {
        self.0.remove(&demand_id).inspect(|watch| router.queues.watches.remove(watch));
    }

    pub(super) fn clear(&mut self, router: &Router) {
        self.0.drain().for_each(|(_, watch)| router.queues.watches.remove(&watch));
    }

    /// Reports a queue again, because the peer may have removed its own queue of that name.
    pub(super) fn announce_again(&self, name: &Destination, effects: &mut Effects) {
        self.0.values().for_each(|watch| watch.announce(name, effects));
    }

    /// Tells the peer about the matching queues that have been announced.
    pub(super) fn report(&self, writer: &mut FrameWriter) {
        for name in self.0.values().flat_map(|watch| watch.take_announced(usize::MAX)) {
            writer.write_frame(&PeerFrame::MatchingQueue(name.name().into()));
        }
    }
}

/// Creates a queue that the peer has reported, so that the wildcard's consumer attaches to it.
pub(super) fn create_matching_queue(router: &Router, name: String, effects: &mut Effects) {
    let target = Target { destination: Destination::new(Kind::Queue, name), subscription: None };
    let checked = check_relayed(router, &target.destination)
        .and_then(|()| quotas::check_target(router, effects, &target));
    match checked {
        Ok(()) => _ = router.queues.get_or_create(&mut router.change(effects), &target.destination),
        Err(why) => warn!("a wildcard consumer cannot get the messages of another node: {why}"),
    }
}
