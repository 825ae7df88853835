//! Tells a peer about the demand of this node's queues, and about its topic subscriptions.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Destination, Kind};
use ferrymq_store::{Interest, QueueId};
use ferrymq_system::clock::MonotonicTime;
use foldhash::{HashMap, HashSet};

use super::wire::{FrameWriter, PeerFrame};
use crate::Router;
use crate::queue::{Demand, Queue, Role, SelectorKey, selector_key};
use crate::subscriptions::Subscription;

/// Beyond the room that consumers have, a peer may send what they settle in this time. That keeps a
/// fast consumer busy while messages cross the link, and gives a slow one nothing to hoard.
const LOOKAHEAD: Duration = Duration::from_millis(25);
/// The shortest time over which the consumers' rate is measured.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);
/// The most messages that a peer may send ahead for one demand.
const MAX_ALLOWANCE: u64 = 16 << 10;

/// What one link has told its peer, so that it sends only changes.
#[derive(Default)]
pub(super) struct DemandAdvertiser {
    advertised: HashMap<QueueId, HashMap<SelectorKey, Advertised>>,
    /// For each demand id, the queue and the number of messages that have arrived for it.
    arrived: HashMap<u64, (Arc<Queue>, u64)>,
    next_id: u64,
    /// The queue wildcards that have been advertised, each with its demand id.
    patterns: HashMap<Destination, u64>,
    /// The topic patterns whose retention has been advertised.
    retained: Vec<Destination>,
    /// The subscriptions that have been advertised.
    subscriptions: HashSet<QueueId>,
    /// How many of those subscriptions have each interest.
    interests: HashMap<Interest, usize>,
}

/// The advertised demand of one queue's consumers that have the same selector.
struct Advertised {
    id: u64,
    /// The limit in the last [`PeerFrame::DemandLimit`].
    limit: u64,
    /// How many messages the consumers settle within [`LOOKAHEAD`].
    rate: u64,
    /// When the rate was last measured, and how many messages had been settled by then.
    sample: (MonotonicTime, u64),
}

impl DemandAdvertiser {
    /// Tells the peer what has changed in a queue's demand, or that a subscription was created or
    /// deleted.
    pub(super) fn advertise(
        &mut self,
        router: &Router,
        queue: &Arc<Queue>,
        now: MonotonicTime,
        writer: &mut FrameWriter,
    ) {
        match &queue.role {
            Role::Queue(name)
                if name.kind() == Kind::Queue
                    && router.network.mesh().is_none_or(|mesh| mesh.other_node(name).is_none()) =>
            {
                self.advertise_queue(queue, name.name(), now, writer);
            }
            Role::Subscription(subscription) if !subscription.is_retention() => {
                let is_open = !queue.lock().is_closed();
                let ids = &mut self.subscriptions;
                if if is_open { ids.insert(queue.id) } else { ids.remove(&queue.id) } {
                    interests_of(subscription)
                        .for_each(|interest| self.count_interest(interest, is_open, writer));
                }
            }
            _ => {}
        }
    }

    /// Tells the peer which queue wildcards have gained their first consumer or lost their last.
    pub(super) fn advertise_patterns(&mut self, router: &Router, writer: &mut FrameWriter) {
        let patterns = router.queues.watches.local_patterns();
        for (_, id) in self.patterns.extract_if(|pattern, _| !patterns.contains(pattern)) {
            writer.write_frame(&PeerFrame::RemoveDemand(id));
        }
        for pattern in patterns {
            self.patterns.entry(pattern).or_insert_with_key(|pattern| {
                self.next_id += 1;
                writer.write_frame(&PeerFrame::AddDemand(
                    self.next_id,
                    pattern.name().into(),
                    None,
                ));
                self.next_id
            });
        }
    }

    /// Subscribes to the topics that this node retains, so that it has their messages from every
    /// node before any client asks for them.
    pub(super) fn advertise_retention(&mut self, router: &Router, writer: &mut FrameWriter) {
        let patterns: Vec<_> = router.settings.policies().retaining_patterns().cloned().collect();
        let former = std::mem::replace(&mut self.retained, patterns.clone());
        // Adding before removing means that the peer is told nothing about a pattern that stays.
        for (patterns, is_added) in [(patterns, true), (former, false)] {
            for pattern in patterns {
                let topic = pattern.name().into();
                let interest = Interest { topic, selector: None, durable: true };
                self.count_interest(interest, is_added, writer);
            }
        }
    }

    /// Records a [`PeerFrame::Forwarded`], and returns the queue whose demand must be advertised
    /// again.
    pub(super) fn record_arrivals(&mut self, demand_id: u64, count: u64) -> Option<Arc<Queue>> {
        let (queue, arrived) = self.arrived.get_mut(&demand_id)?;
        *arrived = count;
        Some(Arc::clone(queue))
    }

    fn advertise_queue(
        &mut self,
        queue: &Arc<Queue>,
        name: &str,
        now: MonotonicTime,
        writer: &mut FrameWriter,
    ) {
        let demands = queue.lock().demand();
        let mut advertised = self.advertised.remove(&queue.id).unwrap_or_default();
        for (_, gone) in advertised.extract_if(|selector, _| !demands.contains_key(selector)) {
            self.arrived.remove(&gone.id);
            writer.write_frame(&PeerFrame::RemoveDemand(gone.id));
        }
        for (selector, demand) in demands {
            let entry = advertised.entry(selector).or_insert_with_key(|selector| {
                self.next_id += 1;
                self.arrived.insert(self.next_id, (Arc::clone(queue), 0));
                writer.write_frame(&PeerFrame::AddDemand(
                    self.next_id,
                    name.into(),
                    selector.clone(),
                ));
                Advertised { id: self.next_id, limit: 0, rate: 0, sample: (now, demand.settled) }
            });
            if entry.adjust(&demand, self.arrived[&entry.id].1, now) {
                writer.write_frame(&PeerFrame::DemandLimit(entry.id, entry.limit));
            }
        }
        if !advertised.is_empty() {
            self.advertised.insert(queue.id, advertised);
        }
    }

    fn count_interest(&mut self, interest: Interest, is_added: bool, writer: &mut FrameWriter) {
        match (self.interests.entry(interest), is_added) {
            (Entry::Vacant(first), true) => {
                writer.write_frame(&PeerFrame::Subscribe(first.insert_entry(1).key().clone()));
            }
            (Entry::Occupied(mut known), true) => *known.get_mut() += 1,
            (Entry::Occupied(last), false) if *last.get() == 1 => {
                writer.write_frame(&PeerFrame::Unsubscribe(last.remove_entry().0));
            }
            (Entry::Occupied(mut known), false) => *known.get_mut() -= 1,
            (Entry::Vacant(_), false) => {}
        }
    }
}

impl Advertised {
    /// Moves the limit if what it still allows is less than half, or more than twice, what is
    /// wanted. Returns whether it moved.
    fn adjust(&mut self, demand: &Demand, arrived: u64, now: MonotonicTime) -> bool {
        let elapsed = now.since(self.sample.0);
        if elapsed >= SAMPLE_INTERVAL {
            let settled = demand.settled.saturating_sub(self.sample.1);
            self.rate = (u128::from(settled) * LOOKAHEAD.as_millis() / elapsed.as_millis()) as u64;
            self.sample = (now, demand.settled);
        }
        let wanted = self.rate.saturating_add(demand.room as u64).min(MAX_ALLOWANCE);
        let wanted = wanted.saturating_sub(demand.waiting as u64);
        let allowed = self.limit.saturating_sub(arrived);
        let is_off = allowed / 2 >= wanted || wanted / 2 >= allowed;
        let moves = is_off && allowed != wanted;
        if moves {
            self.limit = arrived.saturating_add(wanted);
        }
        moves
    }
}

fn interests_of(subscription: &Subscription) -> impl Iterator<Item = Interest> {
    let topics = subscription.topics.targets().iter().map(|target| &target.destination);
    topics.filter(|topic| topic.kind() == Kind::Topic).map(|topic| Interest {
        topic: topic.name().into(),
        selector: selector_key(subscription.filter.selector.as_ref()),
        durable: subscription.is_durable(),
    })
}
