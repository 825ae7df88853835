//! The subscriptions that hold retained messages, and replays from them to new subscriptions.

use std::ops::Bound;
use std::sync::Arc;

use ferrymq_jms::{
    Condition, Destination, Kind, Message, Refusal, SelectorInput, StartPosition, Timestamp,
};
use ferrymq_store::SubscriptionRecord;
use tracing::warn;

use super::{Index, SubscriptionRegistry, subscription_of};
use crate::change::Change;
use crate::pattern::Pattern;
use crate::policy::Policies;
use crate::queue::Queue;
use crate::retention::{Replay, Reservation, Sources};
use crate::subscriptions::Subscription;

impl SubscriptionRegistry {
    /// Returns whether a send to `destination` would create the subscription that retains its messages.
    pub(crate) fn lacks_retention(&self, policies: &Policies, destination: &Destination) -> bool {
        destination.kind() == Kind::Topic
            && policies.retaining_patterns().next().is_some()
            && policies.for_destination(destination).retention.is_on()
            && !self.0.read().retaining.contains_key(destination.name())
    }

    /// Creates the subscription that retains a topic's messages, unless it exists.
    pub(crate) fn create_retention(&self, change: &mut Change<'_>, topic: &Destination) {
        let wanted = Subscription::retention(topic);
        if self.contains(&wanted) {
            return;
        }
        let mut index = self.0.write();
        if wanted.key().is_some_and(|key| !index.by_name.contains_key(&key))
            && let Ok((queue, _)) = index.create(change, wanted, StartPosition::Next)
        {
            // The update lists the subscription, and sets the timer that removes it if it stays empty.
            change.update(&queue, |_, _| ());
        }
    }

    /// Deletes a subscription for retained messages if it has been empty for long enough.
    pub(crate) fn remove_idle_retention(&self, change: &mut Change<'_>, queue: &Arc<Queue>) {
        let _gate = change.router.retention_gate.close();
        // An error means that a message has arrived since the timer fired.
        let _ = self.0.write().delete_if(change, queue, |state, effects| {
            let reason = Condition::Gone.because(format!("{queue} was empty"));
            if state.is_idle(effects.now.monotonic) { Ok(reason) } else { Err(reason) }
        });
    }

    /// Logs the retained messages whose policy is gone. They are kept, because the settings may be
    /// wrong by mistake.
    pub(crate) fn warn_of_unused_retention(&self, policies: &Policies) {
        let index = self.0.read();
        let mut unused = index.retaining.values().filter(|queue| {
            let topic = subscription_of(queue).topics.destination();
            !policies.for_destination(topic).retention.is_on()
        });
        if let Some(first) = unused.next() {
            warn!(
                topics = unused.count() + 1,
                "no policy retains messages any more for {first}; its messages are kept, and are \
                 not replayed, until the policy is back or an operator deletes it"
            );
        }
    }
}

impl Index {
    /// Begins the replay that a new subscription asks for, or returns `None` if there is nothing to
    /// replay. A replay that might not fit is refused here, so that none fails halfway.
    pub(super) fn begin_replay(
        &self,
        change: &mut Change<'_>,
        queue: &Arc<Queue>,
        start: StartPosition,
    ) -> Result<Option<Replay>, Refusal> {
        let (router, wanted) = (change.router, subscription_of(queue));
        let sources = match start {
            StartPosition::Next => return Ok(None),
            StartPosition::First => self.retained_since(wanted, Timestamp::MIN),
            StartPosition::Since(time) => self.retained_since(wanted, time),
        };
        if sources.is_empty() {
            return Ok(None);
        } else if wanted.filter.local.is_some() {
            let reason = "a no-local subscription cannot begin with retained messages, because \
                          the broker does not know which connection sent them";
            return Err(Condition::Unsupported.because(reason));
        }
        let reservation =
            Reservation::acquire(&router.resources, &sources).map_err(cannot_replay)?;
        let (count, bytes) = reservation.amount();
        (queue.tenant.iter().try_for_each(|tenant| tenant.check_stored(bytes)))
            .and_then(|()| queue.lock().check_room(queue, count, bytes))
            .map_err(cannot_replay)?;
        let record = queue.durable.then(|| Replay::record(router.ids.next(), queue, &sources));
        let mut replay = Replay::new(queue, sources, reservation);
        change.update(queue, |state, effects| replay.begin(state, record, effects));
        Ok(Some(replay))
    }

    /// Finds the messages that a subscription's topics have retained `since` a time.
    fn retained_since(&self, wanted: &Subscription, since: Timestamp) -> Sources {
        let mut sources = Vec::new();
        for topic in wanted.topics.targets().iter().map(|target| &target.destination) {
            if topic.is_pattern() {
                sources.extend(self.retaining_matches(&Pattern::new(topic.clone())).cloned());
            } else if topic.kind() == Kind::Topic {
                sources.extend(self.retaining.get(topic.name()).cloned());
            }
        }
        sources.sort_by_key(|source| source.id);
        sources.dedup_by_key(|source| source.id);
        let with_seqs = |source: Arc<Queue>| {
            let seqs = source.lock().retained_since(since)?;
            Some((source, seqs))
        };
        sources.into_iter().filter_map(with_seqs).collect()
    }

    fn retaining_matches(&self, pattern: &Pattern) -> impl Iterator<Item = &Arc<Queue>> {
        (self.retaining.range::<str, _>((Bound::Included(pattern.prefix()), Bound::Unbounded)))
            .take_while(|(topic, _)| topic.starts_with(pattern.prefix()))
            .map(|(_, queue)| queue)
            .filter(|queue| pattern.matches(subscription_of(queue).topics.destination()))
    }
}

impl Queue {
    /// Returns whether this is the subscription that holds a topic's retained messages.
    pub(crate) fn is_retention(&self) -> bool {
        self.subscription().is_some_and(Subscription::is_retention)
    }

    /// Returns whether a retained message passes the subscription's selector.
    pub(crate) fn selects(&self, message: &Message) -> bool {
        self.takes(&SelectorInput::new(message, 0), &[])
    }
}

/// Refuses a client's subscription that has the name which is reserved for retained messages.
pub(super) fn check_name(wanted: &Subscription) -> Result<(), Refusal> {
    if !wanted.has_reserved_name() {
        return Ok(());
    }
    Err(Condition::Invalid.because(format!(
        "the subscription name {:?} is reserved for a topic's retained messages",
        SubscriptionRecord::RETENTION_NAME
    )))
}

fn cannot_replay(cause: Refusal) -> Refusal {
    cause.condition.because(format!("cannot replay the retained messages: {cause}"))
}
