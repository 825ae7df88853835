//! Checks a consumer's request, attaches the consumer to one queue or subscription, and detaches it.

use std::sync::{Arc, OnceLock};

use ferrymq_auth::Permission;
use ferrymq_jms::{
    Access, Condition, ConsumerId, DetachReason, Kind, Refusal, Scope, StartPosition, Subscribe,
    Target,
};

use super::context::SessionContext;
use super::identity::Identity;
use super::multi_queue::{is_multi_queue, is_plain_topic, is_queue_wildcard};
use crate::declaration::Declaration;
use crate::effects::Effects;
use crate::mailbox::Mailbox;
use crate::queue::{Consumer, Queue, State};
use crate::subscriptions::{BRIDGE_OWNER, Filter, Publisher, Subscription};
use crate::{Router, names, quotas};

/// Attaches a new consumer to its queue or subscription, which is created if necessary.
pub(super) fn attach(
    SessionContext { router, effects, identity, .. }: &mut SessionContext,
    mailbox: &Arc<Mailbox>,
    mut request: Subscribe,
) -> Result<(ConsumerId, Arc<Queue>), Refusal> {
    let address = request.address.clone();
    let target @ Target { destination, subscription } = &address.targets()[0];
    let subscription = match subscription {
        Some(name) => Some(Subscription::addressed(destination, name)),
        None => destination.kind().is_topic().then(|| take_subscription(identity, &mut request)),
    };
    match &subscription {
        Some(wanted) => quotas::check_subscription(router, effects, wanted)?,
        None => quotas::check_target(router, effects, target)?,
    }
    let (id, user) = (ConsumerId(router.ids.next()), identity.user()?);
    if request.access == Access::Browse {
        // A browser changes nothing, and so declares nothing.
        request.settings = Default::default();
    }
    let (start, settings) = (request.start, std::mem::take(&mut request.settings));
    let declaration =
        Declaration::new(router, user, address.targets(), subscription.as_ref(), &settings)?;
    let consumer = Consumer::new(id, Arc::clone(mailbox), request);
    if let Some(wanted) = &subscription {
        router.subscriptions.take_over(&mut router.change(effects), wanted, &consumer, user);
    }
    let attach = |state: &mut State, effects: &mut Effects| {
        declaration.attach(consumer, state, effects).map_err(|refusal| {
            refusal.condition.because(format!("cannot consume from {address}: {refusal}"))
        })
    };
    let mut change = router.change(effects);
    let queue = match (subscription, destination.kind()) {
        (Some(wanted), _) => router.subscriptions.update_or_create_from(
            &mut change,
            (wanted, start),
            user,
            attach,
        )?,
        (None, Kind::TemporaryQueue) => {
            let queue = router.queues.temporary_queue(destination)?;
            change.update(&queue, attach).map(|()| queue)?
        }
        (None, _) => {
            let (queue, attached) =
                router.queues.update_or_create(&mut change, destination, attach);
            attached.map(|()| queue)?
        }
    };
    change.commit();
    Ok((id, queue))
}

/// Detaches a consumer from its queue, and returns whether it still has deliveries there. A consumer
/// that settles on write keeps them while its connection `is_writing`.
pub(super) fn detach(
    SessionContext { router, effects, identity, .. }: &mut SessionContext,
    (id, queue): (ConsumerId, &Arc<Queue>),
    reason: DetachReason,
    is_writing: bool,
    is_wildcard: bool,
) -> bool {
    let ends_subscription =
        queue.is_transient() && !queue.subscription().is_some_and(Subscription::is_shared);
    let reason = match reason {
        // The messages of a subscription that ends here are dropped, and not dead-lettered.
        _ if ends_subscription => DetachReason::Clean,
        // A bridge finds out for itself whether a message broke its connection.
        DetachReason::Lost if identity.is_bridge() => DetachReason::Unsure,
        other => other,
    };
    let mut change = router.change(effects);
    let (remains, has_consumers) = change.update(queue, |state, effects| {
        let detach = if is_wildcard { State::detach_wildcard } else { State::detach };
        detach(state, id, reason, is_writing, effects);
        (state.has_unacked(id), state.has_consumers())
    });
    if let Some(name) = queue.name().filter(|_| !has_consumers && !is_wildcard) {
        // This may have been a private consumer, which has kept wildcard consumers out.
        router.queues.watches.announce(name, change.effects);
    }
    change.commit();
    router.subscriptions.delete_if_abandoned(&mut router.change(effects), queue);
    remains && !queue.lock().is_closed()
}

/// Refuses a consumer that lacks a permission, or that asks for something its address cannot do.
pub(super) fn check_request(
    router: &Router,
    identity: &Identity,
    request: &Subscribe,
) -> Result<(), Refusal> {
    let (address, named) = (&request.address, request.named.as_ref());
    let refuse = |condition: Condition, reason| {
        Err(condition.because(format!("cannot consume from {address}: {reason}")))
    };
    if identity.is_bridge() && is_multi_queue(address) {
        let reason = "a bridge takes one queue, and has wildcards and lists only for topics";
        return refuse(Condition::Unsupported, reason);
    }
    for target @ Target { destination, .. } in address.targets() {
        identity.user()?.map_or(Ok(()), |user| user.check_target(Permission::Consume, target))?;
        router.network.check_is_local(router, destination)?;
        let kind = destination.kind();
        let (is_topic, is_wildcard) = (is_plain_topic(target), is_queue_wildcard(target));
        if kind.is_temporary() && router.temporaries.owner(destination)? != identity.connection() {
            return refuse(Condition::Forbidden, "only the connection that made it may");
        } else if kind == Kind::TemporaryTopic && named.is_some_and(|named| named.durable) {
            return refuse(Condition::Invalid, "it is temporary, so no subscription is durable");
        } else if is_wildcard && request.access == Access::Private {
            return refuse(
                Condition::Unsupported,
                "a wildcard cannot keep others from later queues",
            );
        } else if is_wildcard && !request.settings.is_empty() {
            return refuse(Condition::Unsupported, "settings need a queue's name, not a wildcard");
        } else if !kind.is_topic() && matches!(request.start, StartPosition::Since(_)) {
            return refuse(Condition::Unsupported, "only a topic can be replayed from a time");
        } else if !is_topic && request.no_local {
            return refuse(Condition::Unsupported, "no-local works on topics, not on queues");
        } else if is_topic && request.access == Access::Browse {
            return refuse(Condition::Unsupported, "a topic has no messages to browse");
        }
    }
    let Some(named) = named else { return Ok(()) };
    if is_multi_queue(address) {
        return refuse(Condition::Invalid, "a named subscription can have only topics");
    } else if request.no_local && (named.shared || !matches!(named.name.scope, Scope::Client(_))) {
        return refuse(Condition::Invalid, "a shared subscription cannot be no-local");
    }
    names::check_name(&router.settings.limits(), "a subscription's name", &named.name.name)
}

/// Builds the subscription for a consumer of a topic. The selector moves from the request to the
/// subscription, where it keeps other messages from being queued at all.
fn take_subscription(identity: &Identity, request: &mut Subscribe) -> Subscription {
    let named = request.named.take();
    let local = request.no_local.then(|| match named.as_ref().map(|named| &named.name.scope) {
        Some(Scope::Client(id)) => Publisher::Client(Arc::clone(id)),
        _ => Publisher::Connection(identity.connection()),
    });
    let filter = Filter { selector: request.selector.take(), local };
    let owner =
        if identity.is_bridge() { Arc::<str>::from(BRIDGE_OWNER).into() } else { OnceLock::new() };
    Subscription { topics: request.address.clone(), filter, named, owner }
}
