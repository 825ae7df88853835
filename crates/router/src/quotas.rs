//! Limits on the number of things that clients may create.
//!
//! They are checked before a client's command, and never hold up a message that was already accepted.

use ferrymq_jms::{Condition, Destination, Kind, Refusal, Target};

use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::resources::Shortage;
use crate::subscriptions::Subscription;

/// About how much metadata a new destination takes and reserves.
const DESTINATION_SIZE: usize = 4 << 10;

/// Refuses one more of `what` if there are already as many as the named setting allows.
pub(crate) fn check_quota(
    count: usize,
    limit: usize,
    what: &str,
    setting: &str,
) -> Result<(), Refusal> {
    let reason = || format!("the limit of {limit} {what} is reached ({setting})");
    if count < limit { Ok(()) } else { Err(Condition::LimitExceeded.because(reason())) }
}

/// Checks that the client with these `effects` may create one more queue, subscription or temporary
/// destination.
pub(crate) fn check_new_destination(router: &Router, effects: &Effects) -> Result<(), Refusal> {
    let count = router.subscriptions.len() + router.queues.len();
    let what = "queues, subscriptions and temporary destinations";
    check_quota(count, router.settings.limits().destinations, what, "destinations")?;
    effects.tenant.iter().try_for_each(|tenant| tenant.check_new_destination())?;
    router.resources.check_metadata(effects.created * DESTINATION_SIZE, DESTINATION_SIZE)
}

/// Checks that the journal has space for the definition of a new durable destination.
pub(crate) fn check_journal_space(router: &Router) -> Result<(), Refusal> {
    match router.resources.space(Log::Journal) {
        Some(space) if space.is_full() => {
            Err(router.resources.refusal(Shortage::Space(Log::Journal)))
        }
        _ => Ok(()),
    }
}

/// Checks that a subscription exists or may be created.
pub(crate) fn check_subscription(
    router: &Router,
    effects: &Effects,
    wanted: &Subscription,
) -> Result<(), Refusal> {
    if router.subscriptions.contains(wanted) {
        return Ok(());
    } else if wanted.is_durable() {
        check_journal_space(router)?;
    }
    check_new_destination(router, effects)
}

/// Checks that the queue or subscription of `target` exists or may be created.
pub(crate) fn check_target(
    router: &Router,
    effects: &Effects,
    target: &Target,
) -> Result<(), Refusal> {
    let Target { destination, subscription } = target;
    match subscription {
        Some(name) => {
            check_subscription(router, effects, &Subscription::addressed(destination, name))
        }
        None if destination.kind() == Kind::Queue && !router.queues.contains(destination) => {
            check_new_destination(router, effects)
        }
        None if router.subscriptions.lacks_retention(&router.settings.policies(), destination) => {
            check_new_destination(router, effects)
        }
        None => Ok(()),
    }
}

/// Checks that a destination has a window of duplicate ids or may be given one.
pub(crate) fn check_duplicate_window(
    router: &Router,
    effects: &mut Effects,
    destination: &Destination,
) -> Result<(), Refusal> {
    if router.duplicates.has_window(destination) {
        return Ok(());
    }
    let (limit, what) = (router.settings.limits().destinations, "destinations with duplicate ids");
    check_quota(router.duplicates.len(), limit, what, "destinations")?;
    // A queue is counted already, but a topic has nothing else that a user could be charged for.
    let tenant = effects.tenant.as_ref().filter(|_| destination.kind() == Kind::Topic);
    tenant.iter().try_for_each(|tenant| tenant.check_new_destination())?;
    router.resources.check_metadata(effects.created * DESTINATION_SIZE, DESTINATION_SIZE)?;
    let window = router.duplicates.window(router, destination);
    window.ids.lock().count_for(tenant.map(|tenant| tenant.add_destination()));
    effects.created += 1;
    Ok(())
}
