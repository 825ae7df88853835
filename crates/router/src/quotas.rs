//! How many things clients may have the router keep.

use ferrymq_jms::{Condition, Destination, Kind, Refusal, Target};

use super::Router;
use super::subscriptions::Subscription;

/// Refuses one more of `what` if there are already as many as the setting allows.
pub(super) fn check_quota(
    count: usize,
    limit: usize,
    what: &str,
    setting: &str,
) -> Result<(), Refusal> {
    let reason = || format!("the limit of {limit} {what} is reached ({setting})");
    if count < limit { Ok(()) } else { Err(Condition::LimitExceeded.because(reason())) }
}

// These come before a client's command, and never in the way of a message that was taken in.
impl Router {
    pub(super) fn check_room_for_destination(&self) -> Result<(), Refusal> {
        let others = self.subscriptions.read().len();
        let what = "queues, subscriptions and temporary destinations";
        let limit = self.settings.limits.destinations;
        check_quota(self.queues.len() + others, limit, what, "destinations")
    }

    /// Passes if using `target` would make nothing new.
    pub(super) fn check_room_for(&self, target: &Target) -> Result<(), Refusal> {
        let Target { destination, subscription } = target;
        let is_new = match subscription {
            Some(name) => {
                !self.subscriptions.read().has(&Subscription::addressed(destination, name))
            }
            None => destination.kind() == Kind::Queue && !self.queues.contains_key(destination),
        };
        if is_new { self.check_room_for_destination() } else { Ok(()) }
    }

    pub(super) fn check_room_for_duplicate_ids(&self, of: &Destination) -> Result<(), Refusal> {
        if self.duplicates.contains_key(of) {
            return Ok(());
        }
        let (limit, what) = (self.settings.limits.destinations, "destinations with duplicate ids");
        check_quota(self.duplicates.len(), limit, what, "destinations")
    }
}
