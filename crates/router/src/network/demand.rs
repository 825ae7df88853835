//! What a link tells the other node of the consumers and subscribers here.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::Kind;
use foldhash::{HashMap, HashSet};

use super::selector_key;
use super::wire::{PeerFrame, Speaker};
use crate::Router;
use crate::queue::{Queue, RemoteDemand, Role, SelectorKey};
use crate::subscriptions::Subscription;
use ferrymq_store::{Interest, QueueId};
use ferrymq_system::clock::MonotonicTime;

/// Beyond what its consumers have room for, a want is allowed what they work off in this time.
/// That keeps a fast consumer busy while messages cross, and gives a slow one nothing to hoard.
const HORIZON: Duration = Duration::from_millis(25);
/// The shortest time over which that pace is measured.
const SAMPLE: Duration = Duration::from_millis(10);
const MAX_ALLOWANCE: u64 = 16 << 10;

#[derive(Default)]
pub(super) struct Demand {
    wants: HashMap<QueueId, HashMap<SelectorKey, Want>>,
    /// By a want's id: its queue, and how many messages have come for it.
    arrived: HashMap<u64, (Arc<Queue>, u64)>,
    next_id: u64,
    subscriptions: HashSet<QueueId>,
    /// How many of them have each interest.
    interests: HashMap<Interest, usize>,
}

struct Want {
    id: u64,
    /// The last [`PeerFrame::Allow`].
    limit: u64,
    /// How many its consumers settle within the [`HORIZON`].
    pace: u64,
    /// When that was last measured, and how many they had settled by then.
    sample: (MonotonicTime, u64),
}

impl Demand {
    /// Says what has changed in a queue or subscription.
    pub(super) fn review(
        &mut self,
        router: &Router,
        queue: &Arc<Queue>,
        now: MonotonicTime,
        speaker: &mut Speaker,
    ) {
        match &queue.role {
            Role::Queue(name)
                if name.kind() == Kind::Queue
                    && router.network.mesh().is_none_or(|mesh| mesh.other_node(name).is_none()) =>
            {
                self.review_wants(queue, name.name(), now, speaker);
            }
            Role::Subscription(subscription) => {
                let is_open = !queue.lock().is_closed();
                let ids = &mut self.subscriptions;
                if if is_open { ids.insert(queue.id) } else { ids.remove(&queue.id) } {
                    interests_of(subscription).for_each(|it| self.count(it, is_open, speaker));
                }
            }
            Role::Queue(_) | Role::Outbox(..) => {}
        }
    }

    /// Notes a [`PeerFrame::Sent`], and returns the queue that is now to be reviewed.
    pub(super) fn note_arrived(&mut self, want: u64, count: u64) -> Option<Arc<Queue>> {
        let (queue, arrived) = self.arrived.get_mut(&want)?;
        *arrived = count;
        Some(Arc::clone(queue))
    }

    fn review_wants(
        &mut self,
        queue: &Arc<Queue>,
        name: &str,
        now: MonotonicTime,
        speaker: &mut Speaker,
    ) {
        let appetites = queue.lock().appetites();
        let mut wants = self.wants.remove(&queue.id).unwrap_or_default();
        for (_, gone) in wants.extract_if(|selector, _| !appetites.contains_key(selector)) {
            self.arrived.remove(&gone.id);
            speaker.say(&PeerFrame::Unwant(gone.id));
        }
        for (selector, appetite) in appetites {
            let want = wants.entry(selector).or_insert_with_key(|selector| {
                self.next_id += 1;
                self.arrived.insert(self.next_id, (Arc::clone(queue), 0));
                speaker.say(&PeerFrame::Want(self.next_id, name.into(), selector.clone()));
                Want { id: self.next_id, limit: 0, pace: 0, sample: (now, appetite.settled) }
            });
            if want.adjust(&appetite, self.arrived[&want.id].1, now) {
                speaker.say(&PeerFrame::Allow(want.id, want.limit));
            }
        }
        if !wants.is_empty() {
            self.wants.insert(queue.id, wants);
        }
    }

    fn count(&mut self, interest: Interest, is_added: bool, speaker: &mut Speaker) {
        match (self.interests.entry(interest), is_added) {
            (Entry::Vacant(first), true) => {
                speaker.say(&PeerFrame::Subscribe(first.insert_entry(1).key().clone()));
            }
            (Entry::Occupied(mut known), true) => *known.get_mut() += 1,
            (Entry::Occupied(last), false) if *last.get() == 1 => {
                speaker.say(&PeerFrame::Unsubscribe(last.remove_entry().0));
            }
            (Entry::Occupied(mut known), false) => *known.get_mut() -= 1,
            (Entry::Vacant(_), false) => {}
        }
    }
}

impl Want {
    /// Moves the limit, if what it still allows is less than half or more than twice what it should.
    fn adjust(&mut self, appetite: &RemoteDemand, arrived: u64, now: MonotonicTime) -> bool {
        let elapsed = now.since(self.sample.0);
        if elapsed >= SAMPLE {
            let settled = appetite.settled.saturating_sub(self.sample.1);
            self.pace = (u128::from(settled) * HORIZON.as_millis() / elapsed.as_millis()) as u64;
            self.sample = (now, appetite.settled);
        }
        let wanted = self.pace.saturating_add(appetite.room as u64).min(MAX_ALLOWANCE);
        let wanted = wanted.saturating_sub(appetite.waiting as u64);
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
        selector: subscription.filter.selector.as_ref().map(selector_key),
        durable: subscription.is_durable(),
    })
}
