//! Queues, subscriptions and topics.

use axum::Json;
use axum::http::StatusCode;
use ferrymq_jms::Kind;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Answer, Routes};
use crate::choice::parse_narrowing_selector;
use crate::extract::{Document, Name, Params, Segments};
use crate::{Error, names};
use ferrymq_router::manage::{
    Action, ConsumerView, Handled, Listing, Manager, Page, Point, QueueRef, QueueView, Selection,
    SubscriptionView, TopicView,
};

/// A topic, and a shared durable subscription on it.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct TopicAndName {
    /// The topic.
    pub(super) name: String,
    /// What clients write after `topic::`.
    pub(super) subscription: String,
}

/// Narrows a purge. It may be given in the query or in the body.
#[derive(Deserialize, IntoParams, ToSchema)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Purge {
    /// A JMS selector. Only the messages that match it are deleted.
    selector: Option<String>,
}

/// A page of a list that can be neither searched nor sorted.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Paging {
    /// How many to skip: the `next` of the page before.
    offset: Option<usize>,
    /// 100 unless given, and 1,000 at most.
    limit: Option<usize>,
}

/// What queues and subscriptions have in common.
pub(super) fn of_either() -> Routes {
    Routes::new()
        .routes(routes!(delete))
        .routes(routes!(purge))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(history))
        .routes(routes!(consumers_of))
}

pub(super) fn of_queues() -> Routes {
    Routes::new().routes(routes!(queues)).routes(routes!(queue, create_queue))
}

pub(super) fn of_subscriptions() -> Routes {
    Routes::new().routes(routes!(subscriptions)).routes(routes!(subscription))
}

pub(super) fn of_topics() -> Routes {
    Routes::new()
        .routes(routes!(topics))
        .routes(routes!(topic))
        .routes(routes!(subscriptions_on))
        .routes(routes!(create_subscription))
}

/// List queues
#[utoipa::path(get, path = "/", params(Listing),
    responses((status = OK, description = "A page of queues", body = Page<QueueView>)))]
async fn queues(manager: Manager, Params(listing): Params<Listing>) -> Json<Page<QueueView>> {
    Json(manager.queues(&listing).await)
}

/// Show a queue
#[utoipa::path(get, path = "/{name}", params(Name),
    responses((status = OK, description = "The queue", body = QueueView)))]
async fn queue(manager: Manager, Segments(Name { name }): Segments<Name>) -> Answer<QueueView> {
    Ok(Json(manager.queue(&name).await?))
}

/// Make a queue that stays while idle and across restarts
#[utoipa::path(put, path = "/{name}", params(Name),
    responses((status = OK, description = "The queue, which may have existed already",
        body = QueueView)))]
async fn create_queue(manager: Manager, Segments(path): Segments<Name>) -> Answer<QueueView> {
    names::bare(&manager, Kind::Queue, &path.name).await?;
    manager.create_queue(&path.name).await?;
    Ok(Json(manager.queue(&path.name).await?))
}

/// List subscriptions
#[utoipa::path(get, path = "/", params(Listing),
    responses((status = OK, description = "A page of subscriptions",
        body = Page<SubscriptionView>)))]
async fn subscriptions(
    manager: Manager,
    Params(listing): Params<Listing>,
) -> Json<Page<SubscriptionView>> {
    Json(manager.subscriptions(&listing).await)
}

/// Show a subscription
#[utoipa::path(get, path = "/{name}", params(Name),
    responses((status = OK, description = "The subscription", body = SubscriptionView)))]
async fn subscription(
    manager: Manager,
    Segments(path): Segments<Name>,
) -> Answer<SubscriptionView> {
    Ok(Json(manager.subscription(path.as_id()?).await?))
}

/// List the topics and patterns that have subscriptions
#[utoipa::path(get, path = "/", params(Listing),
    responses((status = OK, description = "A page of topics", body = Page<TopicView>)))]
async fn topics(manager: Manager, Params(listing): Params<Listing>) -> Json<Page<TopicView>> {
    Json(manager.topics(&listing).await)
}

/// Show a topic, with all subscriptions that a message to it reaches added up
#[utoipa::path(get, path = "/{name}", params(Name),
    responses((status = OK, description = "The topic", body = TopicView)))]
async fn topic(manager: Manager, Segments(Name { name }): Segments<Name>) -> Answer<TopicView> {
    Ok(Json(manager.topic(&name).await?))
}

/// List the subscriptions that a message to a topic reaches
#[utoipa::path(get, path = "/{name}/subscriptions", params(Name, Listing),
    responses((status = OK, description = "A page of subscriptions",
        body = Page<SubscriptionView>)))]
async fn subscriptions_on(
    manager: Manager,
    Segments(Name { name }): Segments<Name>,
    Params(listing): Params<Listing>,
) -> Answer<Page<SubscriptionView>> {
    Ok(Json(manager.subscriptions_on(&name, &listing).await?))
}

/// Make a shared durable subscription
#[utoipa::path(put, path = "/{name}/subscriptions/{subscription}", params(TopicAndName),
    responses((status = OK, description = "The subscription, which may have existed already",
        body = SubscriptionView)))]
async fn create_subscription(
    manager: Manager,
    Segments(path): Segments<TopicAndName>,
) -> Answer<SubscriptionView> {
    names::subscription(&manager, &path.name, &path.subscription).await?;
    let id = manager.create_subscription(&path.name, &path.subscription).await?;
    Ok(Json(manager.subscription(id).await?))
}

/// Delete it with all its messages, and cancel its consumers
#[utoipa::path(delete, path = "/{name}", params(Name),
    responses((status = NO_CONTENT, description = "It is deleted")))]
async fn delete(manager: Manager, which: QueueRef) -> Result<StatusCode, Error> {
    manager.delete(&which).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete all messages, or all that match a selector, but those that consumers have
#[utoipa::path(post, path = "/{name}/purge", params(Name, Purge), request_body = Option<Purge>,
    responses((status = OK, description = "How many messages were deleted and skipped",
        body = Handled)))]
async fn purge(
    manager: Manager,
    which: QueueRef,
    Params(query): Params<Purge>,
    Document(body): Document<Purge>,
) -> Answer<Handled> {
    let text = match (query.selector, body.selector) {
        (None, None) => return Ok(Json(manager.purge(&which).await?)),
        (Some(text), None) | (None, Some(text)) => text,
        (Some(_), Some(_)) => {
            return Err(Error::bad_request("`selector` is given in both the query and the body"));
        }
    };
    let selector = parse_narrowing_selector(&manager, &text)?;
    let selection = Selection { selector: Some(selector), ..Selection::default() };
    Ok(Json(manager.apply(&which, &Action::Delete, &selection, None).await?))
}

/// Stop deliveries, across restarts too
#[utoipa::path(post, path = "/{name}/pause", params(Name),
    responses((status = NO_CONTENT, description = "It is paused")))]
async fn pause(manager: Manager, which: QueueRef) -> Result<StatusCode, Error> {
    manager.set_paused(&which, true).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Let deliveries go on
#[utoipa::path(post, path = "/{name}/resume", params(Name),
    responses((status = NO_CONTENT, description = "It delivers again")))]
async fn resume(manager: Manager, which: QueueRef) -> Result<StatusCode, Error> {
    manager.set_paused(&which, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Its depth and rates for each second, kept from the first call for as long as calls go on
#[utoipa::path(get, path = "/{name}/history", params(Name),
    responses((status = OK, description = "One point for each second", body = Vec<Point>)))]
async fn history(manager: Manager, which: QueueRef) -> Answer<Vec<Point>> {
    Ok(Json(manager.history(Some(&which)).await?))
}

/// List its consumers
#[utoipa::path(get, path = "/{name}/consumers", params(Name, Paging),
    responses((status = OK, description = "A page of consumers", body = Page<ConsumerView>)))]
async fn consumers_of(
    manager: Manager,
    which: QueueRef,
    Params(Paging { offset, limit }): Params<Paging>,
) -> Answer<Page<ConsumerView>> {
    let all = Listing::default();
    let listing =
        Listing { offset: offset.unwrap_or(all.offset), limit: limit.unwrap_or(all.limit), ..all };
    Ok(Json(manager.consumers(Some(&which), &listing).await?))
}
