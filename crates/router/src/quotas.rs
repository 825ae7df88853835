//! Limits on the number of things that clients may create.
//!
//! They are checked before a client's command, and never hold up a message that was already accepted.

use ferrymq_jms::{Condition, Destination, Kind, Refusal, Target};

use crate::Router;
use crate::subscriptions::Subscription;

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

/// Checks that one more queue, subscription or temporary destination may be created.
pub(crate) fn check_new_destination(router: &Router) -> Result<(), Refusal> {
    let count = router.subscriptions.len() + router.queues.len();
    let what = "queues, subscriptions and temporary destinations";
    check_quota(count, router.settings.limits.destinations, what, "destinations")
}

/// Checks that the queue or subscription of `target` exists or may be created.
pub(crate) fn check_target(router: &Router, target: &Target) -> Result<(), Refusal> {
    let Target { destination, subscription } = target;
    let is_new = match subscription {
        Some(name) => !router.subscriptions.contains(&Subscription::addressed(destination, name)),
        None => destination.kind() == Kind::Queue && !router.queues.contains(destination),
    };
    if is_new { check_new_destination(router) } else { Ok(()) }
}

/// Checks that a destination has a window of duplicate ids or may be given one.
pub(crate) fn check_duplicate_window(
    router: &Router,
    destination: &Destination,
) -> Result<(), Refusal> {
    if router.duplicates.has_window(destination) {
        return Ok(());
    }
    let (limit, what) = (router.settings.limits.destinations, "destinations with duplicate ids");
    check_quota(router.duplicates.len(), limit, what, "destinations")
}
