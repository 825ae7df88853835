//! The API routes that browse, delete, move, copy and replay the messages of a queue or
//! subscription.

use std::time::Duration;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use ferrymq_router::manage::{
    Action, BrowsedMessage, Cursor, JobState, Manager, QueueRef, Selection,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use super::jobs::Job;
use super::types::Routes;
use crate::download::file_name;
use crate::error::Error;
use crate::extract::{JsonBody, NameParam, PathParams, QueryParams};
use crate::message::{self, QueuedMessage};
use crate::renderings::Renderings;
use crate::response::{json_with_permit, with_permit};
use crate::selection::{SelectionRequest, parse_group, parse_id, parse_selector, parse_text};
use crate::views::messages::{Handled, StateView};

/// The default number of body bytes for each message of a page.
const PREVIEW_BYTES: usize = 1 << 10;
/// The default number of body bytes when a single message is requested.
const FULL_VIEW_BYTES: usize = 1 << 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct BrowseParams {
    /// A JMS selector. Only the messages that match it are returned.
    selector: Option<String>,
    /// Only the messages whose body contains this text are returned. Case is ignored.
    text: Option<String>,
    /// Only the dead letters of this `group`, from the queue's reasons, are returned.
    group: Option<String>,
    #[param(inline)]
    state: Option<StateView>,
    /// The cursor at which to start. Pass the `next` of the previous page.
    #[param(value_type = Option<String>)]
    from: Option<Cursor>,
    /// The largest number of messages to return. The default is 100, and the maximum is 1,000.
    limit: Option<usize>,
    /// The number of bytes of each body to return. The default is 1,024.
    body: Option<usize>,
}

/// A page of messages. With a selector, a text or a group, a page can be empty although more pages
/// follow.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(super) struct MessagePage {
    pub items: Vec<QueuedMessage>,
    /// The value of `from` for the next page, or null if this page is the last.
    pub next: Option<String>,
    /// The number of messages that the broker examined for this page.
    pub examined: usize,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct MessagePath {
    /// The id that the broker assigned to the message.
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct MessageParams {
    /// The message's `cursor`. With it, the broker need not search from the head of the queue.
    #[param(value_type = Option<String>)]
    from: Option<Cursor>,
    /// The number of body bytes to return. The default is 1 MiB, or the whole body for a download.
    body: Option<usize>,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(browse))
        .routes(routes!(show_message))
        .routes(routes!(body))
        .routes(routes!(renderings))
        .routes(routes!(count))
        .routes(routes!(delete_messages))
        .routes(routes!(move_messages))
        .routes(routes!(copy_messages))
        .routes(routes!(replay))
}

/// Browses messages without consuming them.
///
/// Unacknowledged messages come first, then delayed messages, then ready messages.
#[utoipa::path(get, path = "/{name}/messages", params(NameParam, BrowseParams),
    responses((status = OK, description = "A page of messages", body = MessagePage)))]
async fn browse(
    manager: Manager,
    queue_ref: QueueRef,
    QueryParams(params): QueryParams<BrowseParams>,
) -> Result<impl IntoResponse, Error> {
    let BrowseParams { selector, text, group, state, from, limit, body } = params;
    let selection = Selection {
        ids: None,
        selector: parse_selector(&manager, selector.as_deref())?,
        text: parse_text(text.as_deref())?,
        group: parse_group(group.as_deref())?,
        stage: state.map(Into::into),
        from,
    };
    let page = manager.browse(&queue_ref, &selection, limit.unwrap_or(100)).await?;
    let items =
        page.found.iter().map(|browsed| QueuedMessage::new(browsed, body.unwrap_or(PREVIEW_BYTES)));
    let (next, examined) = (page.next.map(|next| next.to_string()), page.examined);
    Ok(json_with_permit(&manager, &MessagePage { items: items.collect(), next, examined }))
}

/// Returns one message.
#[utoipa::path(get, path = "/{name}/messages/{id}", params(NameParam, MessagePath, MessageParams),
    responses((status = OK, description = "The message", body = QueuedMessage)))]
async fn show_message(
    manager: Manager,
    queue_ref: QueueRef,
    PathParams(path): PathParams<MessagePath>,
    QueryParams(params): QueryParams<MessageParams>,
) -> Result<impl IntoResponse, Error> {
    let found = params.find(&manager, &queue_ref, &path).await?;
    Ok(json_with_permit(
        &manager,
        &QueuedMessage::new(&found, params.body.unwrap_or(FULL_VIEW_BYTES)),
    ))
}

/// Downloads a message's body as it was sent. A structured AMQP body is returned as JSON.
#[utoipa::path(get, path = "/{name}/messages/{id}/body",
    params(NameParam, MessagePath, MessageParams),
    responses((status = OK, description = "The body", content(("application/octet-stream")))))]
async fn body(
    manager: Manager,
    queue_ref: QueueRef,
    PathParams(path): PathParams<MessagePath>,
    QueryParams(params): QueryParams<MessageParams>,
) -> Result<impl IntoResponse, Error> {
    let BrowsedMessage { message, .. } = params.find(&manager, &queue_ref, &path).await?;
    let mut body = message::download(&message);
    body.truncate(params.body.unwrap_or(usize::MAX));
    // The sender's content type is not used, because a browser would then run a script in the body
    // with the console's origin.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let disposition = format!("attachment; filename=\"{}\"", file_name(&message));
    Ok((headers, [(header::CONTENT_DISPOSITION, disposition)], with_permit(&manager, body)))
}

/// Returns a message as a STOMP, an AMQP and a JMS consumer would receive it.
#[utoipa::path(get, path = "/{name}/messages/{id}/renderings",
    params(NameParam, MessagePath, MessageParams),
    responses((status = OK, description = "The message in each protocol", body = Renderings)))]
async fn renderings(
    manager: Manager,
    queue_ref: QueueRef,
    PathParams(path): PathParams<MessagePath>,
    QueryParams(params): QueryParams<MessageParams>,
) -> Result<impl IntoResponse, Error> {
    let found = params.find(&manager, &queue_ref, &path).await?;
    let limit = params.body.unwrap_or(FULL_VIEW_BYTES).min(FULL_VIEW_BYTES);
    Ok(json_with_permit(&manager, &Renderings::new(&manager, &found, limit)?))
}

/// Counts the selected messages. `done` is their number.
#[utoipa::path(post, path = "/{name}/count", params(NameParam), request_body = SelectionRequest,
    responses((status = OK, description = "How many messages match", body = Handled),
        (status = ACCEPTED, description = "The job that runs in the background", body = Job)))]
async fn count(
    manager: Manager,
    queue_ref: QueueRef,
    JsonBody(request): JsonBody<SelectionRequest>,
) -> Result<Response, Error> {
    let id = request.start_count(&manager, &queue_ref).await?;
    if request.background {
        return accepted(&manager, id).await;
    }
    let progress = manager.job(id, Duration::MAX).await?.progress;
    match progress.state {
        JobState::Finished => Ok(Json(Handled::from(progress.report)).into_response()),
        JobState::Failed(refusal) => Err(refusal.into()),
        _ => Err(Error::new(StatusCode::CONFLICT, "the count was stopped before the end")),
    }
}

/// Deletes the selected messages.
#[utoipa::path(post, path = "/{name}/delete", params(NameParam), request_body = SelectionRequest,
    responses((status = OK, description = "How many messages were deleted and skipped",
        body = Handled),
        (status = ACCEPTED, description = "The job that runs in the background", body = Job)))]
async fn delete_messages(
    manager: Manager,
    queue_ref: QueueRef,
    JsonBody(request): JsonBody<SelectionRequest>,
) -> Result<Response, Error> {
    act(&manager, &queue_ref, &request, Action::Delete).await
}

/// Moves the selected messages to another queue or subscription.
#[utoipa::path(post, path = "/{name}/move", params(NameParam), request_body = SelectionRequest,
    responses((status = OK, description = "How many messages were moved and skipped",
        body = Handled),
        (status = ACCEPTED, description = "The job that runs in the background", body = Job)))]
async fn move_messages(
    manager: Manager,
    queue_ref: QueueRef,
    JsonBody(mut request): JsonBody<SelectionRequest>,
) -> Result<Response, Error> {
    let action = Action::Move(request.take_target()?);
    act(&manager, &queue_ref, &request, action).await
}

/// Copies the selected messages to another queue or subscription.
#[utoipa::path(post, path = "/{name}/copy", params(NameParam), request_body = SelectionRequest,
    responses((status = OK, description = "How many messages were copied and skipped",
        body = Handled),
        (status = ACCEPTED, description = "The job that runs in the background", body = Job)))]
async fn copy_messages(
    manager: Manager,
    queue_ref: QueueRef,
    JsonBody(mut request): JsonBody<SelectionRequest>,
) -> Result<Response, Error> {
    let action = Action::Copy(request.take_target()?);
    act(&manager, &queue_ref, &request, action).await
}

/// Moves the selected dead letters back to the queue or subscription that each came from.
#[utoipa::path(post, path = "/{name}/replay", params(NameParam), request_body = SelectionRequest,
    responses((status = OK, description = "How many dead letters were replayed and skipped",
        body = Handled),
        (status = ACCEPTED, description = "The job that runs in the background", body = Job)))]
async fn replay(
    manager: Manager,
    queue_ref: QueueRef,
    JsonBody(request): JsonBody<SelectionRequest>,
) -> Result<Response, Error> {
    act(&manager, &queue_ref, &request, Action::Replay).await
}

/// Applies an action, or starts a job for it if the request says so.
async fn act(
    manager: &Manager,
    queue_ref: &QueueRef,
    request: &SelectionRequest,
    action: Action,
) -> Result<Response, Error> {
    if request.background {
        return accepted(manager, request.start(manager, queue_ref, action).await?).await;
    }
    Ok(Json(Handled::from(request.apply(manager, queue_ref, action).await?)).into_response())
}

async fn accepted(manager: &Manager, job: Uuid) -> Result<Response, Error> {
    let job = Job::from(manager.job(job, Duration::ZERO).await?);
    Ok((StatusCode::ACCEPTED, Json(job)).into_response())
}

impl MessageParams {
    async fn find(
        &self,
        manager: &Manager,
        queue_ref: &QueueRef,
        path: &MessagePath,
    ) -> Result<BrowsedMessage, Error> {
        Ok(manager.message(queue_ref, parse_id(&path.id)?, self.from).await?)
    }
}
