//! The API routes for queues, subscriptions and topics.

use axum::Json;
use axum::http::StatusCode;
use ferrymq_jms::Kind;
use ferrymq_router::manage::{Action, ListQuery, Manager, QueueRef, Selection, SettingsEdit};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::types::{JsonResult, Routes};
use crate::error::Error;
use crate::extract::{JsonBody, NameParam, PathParams, QueryParams};
use crate::names;
use crate::selection::parse_narrowing_selector;
use crate::views::destinations::{ConsumerView, QueueView, SubscriptionView, TopicView};
use crate::views::figures::{HistoryParams, Point};
use crate::views::in_force::SettingList;
use crate::views::lists::{ListParams, Page};
use crate::views::messages::Handled;
use crate::views::settings::SettingsView;

/// The path parameters that name a topic and a shared durable subscription on it.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct TopicAndName {
    /// The name of the topic.
    pub(super) name: String,
    /// The name of the subscription, which clients write after `topic::`.
    pub(super) subscription: String,
}

/// The filter of a purge. It may be given in the query or in the body.
#[derive(Deserialize, IntoParams, ToSchema)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Purge {
    /// A JMS selector. Only the messages that match it are deleted.
    selector: Option<String>,
}

/// The query parameters of a list that can be neither searched nor sorted.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Paging {
    /// The number of items to skip. Pass the `next` of the previous page.
    offset: Option<usize>,
    /// The largest number of items to return. The default is 100, and the maximum is 1,000.
    limit: Option<usize>,
}

/// Returns the routes that exist for both queues and subscriptions.
pub(super) fn shared_routes() -> Routes {
    Routes::new()
        .routes(routes!(delete))
        .routes(routes!(purge))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(history))
        .routes(routes!(settings_in_force))
        .routes(routes!(consumers_of))
}

pub(super) fn queue_routes() -> Routes {
    Routes::new().routes(routes!(queues)).routes(routes!(queue, create_queue))
}

pub(super) fn subscription_routes() -> Routes {
    Routes::new()
        .routes(routes!(subscriptions))
        .routes(routes!(subscription, configure_subscription))
}

pub(super) fn topic_routes() -> Routes {
    Routes::new()
        .routes(routes!(topics))
        .routes(routes!(topic))
        .routes(routes!(subscriptions_on))
        .routes(routes!(create_subscription))
}

/// Lists the queues.
#[utoipa::path(get, path = "/", params(ListParams),
    responses((status = OK, description = "A page of queues", body = Page<QueueView>)))]
async fn queues(
    manager: Manager,
    QueryParams(params): QueryParams<ListParams>,
) -> Json<Page<QueueView>> {
    Json(manager.queues(&params.into()).await.into())
}

/// Returns one queue.
#[utoipa::path(get, path = "/{name}", params(NameParam),
    responses((status = OK, description = "The queue", body = QueueView)))]
async fn queue(
    manager: Manager,
    PathParams(NameParam { name }): PathParams<NameParam>,
) -> JsonResult<QueueView> {
    Ok(Json(manager.queue(&name).await?.into()))
}

/// Creates a queue that is kept while it is idle and across restarts, and changes its settings.
#[utoipa::path(put, path = "/{name}", params(NameParam), request_body = Option<SettingsView>,
    responses((status = OK, description = "The queue, which may have existed already",
        body = QueueView)))]
async fn create_queue(
    manager: Manager,
    PathParams(path): PathParams<NameParam>,
    JsonBody(settings): JsonBody<SettingsView>,
) -> JsonResult<QueueView> {
    names::from_bare_name(&manager, Kind::Queue, &path.name).await?;
    check_dead_letter_name(&manager, &settings).await?;
    manager.create_queue(&path.name, &|current| settings.edit(current)).await?;
    Ok(Json(manager.queue(&path.name).await?.into()))
}

/// Lists the subscriptions.
#[utoipa::path(get, path = "/", params(ListParams),
    responses((status = OK, description = "A page of subscriptions",
        body = Page<SubscriptionView>)))]
async fn subscriptions(
    manager: Manager,
    QueryParams(params): QueryParams<ListParams>,
) -> Json<Page<SubscriptionView>> {
    Json(manager.subscriptions(&params.into()).await.into())
}

/// Returns one subscription.
#[utoipa::path(get, path = "/{name}", params(NameParam),
    responses((status = OK, description = "The subscription", body = SubscriptionView)))]
async fn subscription(
    manager: Manager,
    PathParams(path): PathParams<NameParam>,
) -> JsonResult<SubscriptionView> {
    Ok(Json(manager.subscription(path.as_id()?).await?.into()))
}

/// Changes the settings of a subscription.
#[utoipa::path(put, path = "/{name}", params(NameParam), request_body = Option<SettingsView>,
    responses((status = OK, description = "The subscription", body = SubscriptionView)))]
async fn configure_subscription(
    manager: Manager,
    PathParams(path): PathParams<NameParam>,
    JsonBody(settings): JsonBody<SettingsView>,
) -> JsonResult<SubscriptionView> {
    let id = path.as_id()?;
    check_dead_letter_name(&manager, &settings).await?;
    manager.configure(&QueueRef::Subscription(id), &|current| settings.edit(current)).await?;
    Ok(Json(manager.subscription(id).await?.into()))
}

/// Refuses a name for a dead-letter queue that is almost surely a mistake.
async fn check_dead_letter_name(manager: &Manager, settings: &SettingsView) -> Result<(), Error> {
    let Some(Some(name)) = &settings.dead_letter_queue else { return Ok(()) };
    names::from_bare_name(manager, Kind::Queue, name).await.map(drop)
}

/// Lists the topics and wildcard patterns that have subscriptions.
#[utoipa::path(get, path = "/", params(ListParams),
    responses((status = OK, description = "A page of topics", body = Page<TopicView>)))]
async fn topics(
    manager: Manager,
    QueryParams(params): QueryParams<ListParams>,
) -> Json<Page<TopicView>> {
    Json(manager.topics(&params.into()).await.into())
}

/// Returns one topic, with the totals of all subscriptions that receive its messages.
#[utoipa::path(get, path = "/{name}", params(NameParam),
    responses((status = OK, description = "The topic", body = TopicView)))]
async fn topic(
    manager: Manager,
    PathParams(NameParam { name }): PathParams<NameParam>,
) -> JsonResult<TopicView> {
    Ok(Json(manager.topic(&name).await?.into()))
}

/// Lists the subscriptions that receive a topic's messages.
#[utoipa::path(get, path = "/{name}/subscriptions", params(NameParam, ListParams),
    responses((status = OK, description = "A page of subscriptions",
        body = Page<SubscriptionView>)))]
async fn subscriptions_on(
    manager: Manager,
    PathParams(NameParam { name }): PathParams<NameParam>,
    QueryParams(params): QueryParams<ListParams>,
) -> JsonResult<Page<SubscriptionView>> {
    Ok(Json(manager.subscriptions_on(&name, &params.into()).await?.into()))
}

/// Creates a shared durable subscription, and changes its settings.
#[utoipa::path(put, path = "/{name}/subscriptions/{subscription}", params(TopicAndName),
    request_body = Option<SettingsView>,
    responses((status = OK, description = "The subscription, which may have existed already",
        body = SubscriptionView)))]
async fn create_subscription(
    manager: Manager,
    PathParams(path): PathParams<TopicAndName>,
    JsonBody(settings): JsonBody<SettingsView>,
) -> JsonResult<SubscriptionView> {
    names::subscription(&manager, &path.name, &path.subscription).await?;
    check_dead_letter_name(&manager, &settings).await?;
    let edit: SettingsEdit<'_> = &|current| settings.edit(current);
    let id = manager.create_subscription(&path.name, &path.subscription, edit).await?;
    Ok(Json(manager.subscription(id).await?.into()))
}

/// Deletes the queue or subscription with all its messages, and cancels its consumers.
#[utoipa::path(delete, path = "/{name}", params(NameParam),
    responses((status = NO_CONTENT, description = "The queue or subscription is deleted")))]
async fn delete(manager: Manager, queue_ref: QueueRef) -> Result<StatusCode, Error> {
    manager.delete(&queue_ref).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes all messages, or all that match a selector.
///
/// Messages that are delivered and not yet acknowledged are not deleted.
#[utoipa::path(post, path = "/{name}/purge", params(NameParam, Purge), request_body = Option<Purge>,
    responses((status = OK, description = "How many messages were deleted and skipped",
        body = Handled)))]
async fn purge(
    manager: Manager,
    queue_ref: QueueRef,
    QueryParams(query): QueryParams<Purge>,
    JsonBody(body): JsonBody<Purge>,
) -> JsonResult<Handled> {
    let text = match (query.selector, body.selector) {
        (None, None) => return Ok(Json(manager.purge(&queue_ref).await?.into())),
        (Some(text), None) | (None, Some(text)) => text,
        (Some(_), Some(_)) => {
            return Err(Error::bad_request("`selector` is given in both the query and the body"));
        }
    };
    let selector = parse_narrowing_selector(&manager, &text)?;
    let selection = Selection { selector: Some(selector), ..Selection::default() };
    Ok(Json(manager.apply(&queue_ref, &Action::Delete, &selection, None).await?.into()))
}

/// Pauses deliveries. The pause lasts across restarts.
#[utoipa::path(post, path = "/{name}/pause", params(NameParam),
    responses((status = NO_CONTENT, description = "Deliveries are paused")))]
async fn pause(manager: Manager, queue_ref: QueueRef) -> Result<StatusCode, Error> {
    manager.set_paused(&queue_ref, true).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resumes deliveries.
#[utoipa::path(post, path = "/{name}/resume", params(NameParam),
    responses((status = NO_CONTENT, description = "Deliveries are resumed")))]
async fn resume(manager: Manager, queue_ref: QueueRef) -> Result<StatusCode, Error> {
    manager.set_paused(&queue_ref, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns the history of the depth and rates of the queue or subscription.
#[utoipa::path(get, path = "/{name}/history", params(NameParam, HistoryParams),
    responses((status = OK, description = "The points, oldest first", body = Vec<Point>)))]
async fn history(
    manager: Manager,
    queue_ref: QueueRef,
    QueryParams(params): QueryParams<HistoryParams>,
) -> JsonResult<Vec<Point>> {
    let points = manager.history(Some(&queue_ref), params.into()).await?;
    Ok(Json(points.into_iter().map(Point::from).collect()))
}

/// Lists the settings in force on the queue or subscription, and where each came from.
#[utoipa::path(get, path = "/{name}/settings", params(NameParam),
    responses((status = OK, description = "Every setting that applies", body = SettingList)))]
async fn settings_in_force(manager: Manager, queue_ref: QueueRef) -> JsonResult<SettingList> {
    Ok(Json(manager.settings_in_force(&queue_ref).await?.into()))
}

/// Lists the consumers of the queue or subscription.
#[utoipa::path(get, path = "/{name}/consumers", params(NameParam, Paging),
    responses((status = OK, description = "A page of consumers", body = Page<ConsumerView>)))]
async fn consumers_of(
    manager: Manager,
    queue_ref: QueueRef,
    QueryParams(Paging { offset, limit }): QueryParams<Paging>,
) -> JsonResult<Page<ConsumerView>> {
    let all = ListQuery::default();
    let query = ListQuery {
        offset: offset.unwrap_or(all.offset),
        limit: limit.unwrap_or(all.limit),
        ..all
    };
    Ok(Json(manager.consumers(Some(&queue_ref), &query).await?.into()))
}
