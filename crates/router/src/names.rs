//! Turns the text of an address into destinations and settings, and checks the length of names.

use std::sync::atomic::{AtomicU64, Ordering};

use ferrymq_jms::{
    Address, Broker, Condition, Destination, Kind, Limits, QueueSettings, Refusal, Target,
};
use tracing::warn;
use uuid::Uuid;

use crate::Router;

/// A composite address may be as long as this many names.
const NAMES_PER_ADDRESS: usize = 16;

/// Parses an address. `hint` is the kind of destination that the client said a bare name means.
pub(crate) fn resolve(router: &Router, text: &str, hint: Option<Kind>) -> Result<Address, Refusal> {
    resolve_with_options(router, text, hint)?.refuse_options()
}

/// Like [`resolve`], for the address of a producer or consumer, which may have options.
pub(crate) fn resolve_with_options(
    router: &Router,
    text: &str,
    hint: Option<Kind>,
) -> Result<Address, Refusal> {
    let limits = &router.settings.limits();
    check_length("an address", text, limits.name_size.saturating_mul(NAMES_PER_ADDRESS))?;
    let is_temporary_name =
        |name: &str| Uuid::try_parse(router.network.strip_node_suffix(name)).is_ok();
    let address = Address::parse_with_options(text, |name| match hint {
        // Qpid JMS gives a reply-to the kind of its consumer when the sender did not name a kind.
        Some(kind) if kind.is_temporary() && is_temporary_name(name) => kind,
        Some(Kind::Queue) => Kind::Queue,
        Some(Kind::Topic | Kind::TemporaryTopic) => Kind::Topic,
        _ if router.settings.declares_topic(name) => Kind::Topic,
        _ => Kind::Queue,
    })?;
    for Target { destination, subscription } in address.targets() {
        check_destination_name(limits, destination.name())?;
        check_name(limits, "a subscription's name", subscription.as_deref().unwrap_or(""))?;
    }
    Ok(router.network.localize_address(address))
}

/// Declares the settings that the options of a producer's address ask for.
#[inline]
pub(crate) fn declare_options(session: &mut impl Broker, to: &Address) -> Result<(), Refusal> {
    let Some(settings) = to.settings() else { return Ok(()) };
    session.declare(to, settings).or_else(|refusal| {
        // A program gives `?exclusive=true` to its producers and consumers alike. Each consumer is
        // then exclusive anyway, so a producer that may not change the queue can still send.
        let others = QueueSettings { single_active_consumer: None, ..settings.clone() };
        let is_conflict = matches!(refusal.condition, Condition::Forbidden | Condition::Locked);
        if !is_conflict || !others.is_empty() {
            return Err(refusal);
        }
        static IGNORED: AtomicU64 = AtomicU64::new(1);
        let count = IGNORED.fetch_add(1, Ordering::Relaxed);
        if count.is_power_of_two() {
            warn!(%to, count, "a producer's exclusive=true was not applied: {refusal}");
        }
        Ok(())
    })
}

/// Implements [`ferrymq_jms::Broker::prefer_existing_queues`].
pub(crate) fn prefer_existing_queues(router: &Router, address: &Address) -> Option<Address> {
    let is_topic =
        |target: &Target| target.destination.kind() == Kind::Topic && target.subscription.is_none();
    let topics = Some(address.targets()).filter(|targets| targets.iter().all(is_topic))?;
    let queue_for = |topic: &Destination| {
        let queue = Destination::new(Kind::Queue, topic.name());
        (router.queues.contains(&queue) && !router.settings.declares_topic(topic.name()))
            .then_some(queue)
    };
    topics.iter().find_map(|topic| queue_for(&topic.destination))?;
    let destinations = topics.iter().flat_map(|Target { destination: topic, .. }| {
        let queue = queue_for(topic);
        let has_subscribers = || {
            let mut subscriptions = router.subscriptions.matching(topic);
            router.network.add_remote_subscribers(topic, &mut subscriptions);
            !subscriptions.is_empty()
        };
        let topic = (queue.is_none() || has_subscribers()).then(|| topic.clone());
        queue.into_iter().chain(topic)
    });
    Some(Address::composite(destinations).ok()?.with_options_of(address))
}

/// Checks the length of a destination's name. The prefix of a dead-letter queue does not count.
pub(crate) fn check_destination_name(limits: &Limits, name: &str) -> Result<(), Refusal> {
    let name = name.strip_prefix(Destination::DLQ_PREFIX).unwrap_or(name);
    check_name(limits, "a destination's name", name)
}

/// Checks the length of any other name. `what` describes it in the error.
pub(crate) fn check_name(limits: &Limits, what: &str, name: &str) -> Result<(), Refusal> {
    check_length(what, name, limits.name_size)
}

fn check_length(what: &str, text: &str, limit: usize) -> Result<(), Refusal> {
    if text.len() > limit {
        let reason = format!("{what} is longer than the limit of {limit} bytes");
        return Err(Condition::LimitExceeded.because(reason));
    }
    Ok(())
}
