//! The API routes that find dead letters and count them by reason.

use axum::Json;
use ferrymq_router::manage::{DeadLetterQueues, Manager, QueueRef, ReasonGroup};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::jobs::WaitParams;
use super::types::{JsonResult, Routes, SearchParams};
use crate::dead_letter_origins::OriginSubscriptions;
use crate::extract::{NameParam, QueryParams};
use crate::views::destinations::QueueView;

/// The dead-letter and expiry queues that have messages.
#[derive(Serialize, ToSchema)]
struct WaitingDeadLetters {
    /// The queues that the user may see, deepest first.
    items: Vec<QueueView>,
    /// The offset of the next page, or null if this page is the last.
    next: Option<usize>,
    /// The number of queues that the user may see.
    total: Option<usize>,
    /// The queues on which the user has no permission, although they take the dead letters of a
    /// destination that the user may see.
    forbidden: Vec<String>,
}

/// The dead letters of one queue, counted by origin and reason.
#[derive(Serialize, ToSchema)]
struct Reasons {
    /// The groups, largest first. There are at most 500.
    items: Vec<Reason>,
    /// The number of letters in further groups.
    others: usize,
    /// Whether these are the counts of what the queue had when the request arrived.
    current: bool,
    /// The time at which the counts were taken, or null while they cover only a part of the queue.
    counted: Option<i64>,
    /// The progress of the count that is running, if one is.
    counting: Option<Counting>,
    /// Why the last attempt to count failed, if it did.
    error: Option<String>,
}

/// The progress of a count of reasons.
#[derive(Serialize, ToSchema)]
struct Counting {
    /// The number of letters that have been examined.
    examined: usize,
    /// The number of letters that have to be examined in all.
    total: usize,
}

/// Dead letters that have one origin, and whose reasons differ only by numbers and ids. Messages
/// that are not dead letters form a group without an origin or a reason.
#[derive(Serialize, ToSchema)]
struct Reason {
    /// The value of `group` that selects these letters.
    group: String,
    /// The number of letters.
    letters: usize,
    /// The reason of the first letter, cut to 300 bytes.
    reason: Option<String>,
    /// That reason with `#` in place of each number and id.
    pattern: Option<String>,
    /// The address of the queue or topic that the letters came from.
    origin: Option<String>,
    /// The id of the subscription in which they failed, if the origin is a topic.
    subscription: Option<u64>,
    /// The name of that subscription, if it has one, still exists, and the user may see it.
    subscription_name: Option<String>,
    /// The time at which the oldest of the letters first reached the broker.
    oldest_arrived: i64,
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(waiting_dead_letters))
}

pub(super) fn queue_routes() -> Routes {
    Routes::new().routes(routes!(reasons))
}

/// Lists the dead-letter and expiry queues that have messages, whatever their names.
#[utoipa::path(get, path = "/api/dead-letters/waiting", tag = "queues", params(SearchParams),
    responses((status = OK, description = "A page of queues", body = WaitingDeadLetters)))]
async fn waiting_dead_letters(
    manager: Manager,
    QueryParams(params): QueryParams<SearchParams>,
) -> Json<WaitingDeadLetters> {
    let DeadLetterQueues { page, forbidden } =
        manager.queues_with_dead_letters(&params.into()).await;
    let items = page.items.into_iter().map(QueueView::from).collect();
    Json(WaitingDeadLetters { items, next: page.next, total: page.total, forbidden })
}

/// Counts a queue's dead letters by origin and reason.
///
/// The count runs in the background. Ask again, or pass `wait`, until `current` is true.
#[utoipa::path(get, path = "/{name}/reasons", params(NameParam, WaitParams),
    responses((status = OK, description = "The counts so far", body = Reasons)))]
async fn reasons(
    manager: Manager,
    queue_ref: QueueRef,
    QueryParams(params): QueryParams<WaitParams>,
) -> JsonResult<Reasons> {
    let counts = manager.reasons(&queue_ref, params.wait()?).await?;
    let subscriptions = OriginSubscriptions::of_groups(&manager, &counts.groups).await;
    Ok(Json(Reasons {
        items: counts.groups.iter().map(|group| Reason::new(group, &subscriptions)).collect(),
        others: counts.others,
        current: counts.is_current,
        counted: counts.counted,
        counting: counts.progress.map(|(examined, total)| Counting { examined, total }),
        error: counts.failure,
    }))
}

impl Reason {
    fn new(group: &ReasonGroup, subscriptions: &OriginSubscriptions) -> Self {
        let cause = group.cause.as_deref();
        let subscription = cause.and_then(|cause| cause.subscription);
        Self {
            group: group.id.to_string(),
            letters: group.letters,
            reason: cause.map(|cause| cause.reason.clone()),
            pattern: cause.map(|cause| cause.pattern.clone()),
            origin: cause.map(|cause| cause.origin.to_string()),
            subscription,
            subscription_name: subscription.and_then(|id| subscriptions.get(id)?.name.clone()),
            oldest_arrived: group.oldest_arrived,
        }
    }
}
