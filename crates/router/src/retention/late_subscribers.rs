//! Gives the paged-out messages of a transaction to the subscriptions that began while it was open.
//!
//! This is done for topics that retain messages. Only their messages are certain to be in a log that
//! suits every subscription, and only their subscribers are promised that there is no gap.

use std::sync::Arc;

use ferrymq_jms::Refusal;

use crate::change::Change;
use crate::publish::RoutedMessage;
use crate::resources::ENTRY_SIZE;
use crate::routing::Route;
use crate::subscriptions::Publisher;

/// Extends the outdated routes of those `messages` that are paged out and will be retained. Fails if
/// the metadata budget has no room for the further entries.
pub(crate) fn add_late_subscribers(
    change: &mut Change<'_>,
    messages: &mut [RoutedMessage],
    from: &[Publisher],
) -> Result<(), Refusal> {
    let (mut current, mut entries) = (None::<Route>, 0);
    for run in messages.chunk_by_mut(|a, b| Arc::ptr_eq(&a.route, &b.route)) {
        let route = Arc::clone(&run[0].route);
        let is_outdated = route.policy.retention.is_on() && !route.is_current(change.router);
        if !is_outdated || !route.queues.iter().any(|queue| queue.is_retention()) {
            continue;
        }
        let known = current.take().filter(|current| current.target == route.target);
        let found = known.map_or_else(|| Route::find(change, &route.target), Ok)?;
        let extended = Arc::new(route.with_late_subscribers(current.insert(found), from));
        for message in run.iter_mut().filter(|message| message.entry.message().is_none()) {
            entries += message.entry.amount().0 * (extended.queues.len() - route.queues.len());
            message.route = Arc::clone(&extended);
        }
        if entries > 0 {
            change.router.resources.check_metadata(0, entries * ENTRY_SIZE / 2)?;
        }
    }
    Ok(())
}
