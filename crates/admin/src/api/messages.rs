//! The messages in a queue or subscription.

use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Answer, Routes};
use crate::choice::{Choice, parse_id, parse_selector};
use crate::extract::{Document, Name, Params, Segments};
use crate::message::{self, QueuedMessage};
use crate::{Error, Renderings, charged, charged_json};
use ferrymq_router::manage::{
    Action, BrowsedMessage, Cursor, Handled, Manager, QueueRef, Selection, Stage,
};

/// How much of a body is shown unless the request says otherwise: in a page, and on its own.
const PREVIEW: usize = 1 << 10;
const FULL_VIEW: usize = 1 << 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Browse {
    /// A JMS selector.
    selector: Option<String>,
    #[param(inline)]
    state: Option<Stage>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    from: Option<Cursor>,
    /// 100 unless given, and 1,000 at most.
    limit: Option<usize>,
    /// How many bytes of each body to show. 1,024 unless given.
    body: Option<usize>,
}

/// Under a selector a page may be empty, and still not be the last.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(super) struct MessagePage {
    pub items: Vec<QueuedMessage>,
    /// The `from` of the next page, if there is one.
    pub next: Option<String>,
    /// How many messages were looked at for this page.
    pub(crate) examined: usize,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct MessagePath {
    /// The broker's id for the message.
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Look {
    /// The message's `cursor`, which spares a search from the head of the queue.
    #[param(value_type = Option<String>)]
    from: Option<Cursor>,
    /// How many bytes of the body to show. Unless given, 1 MiB, or all of it in a download.
    body: Option<usize>,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(browse))
        .routes(routes!(show_message))
        .routes(routes!(body))
        .routes(routes!(renderings))
        .routes(routes!(delete_messages))
        .routes(routes!(move_messages))
        .routes(routes!(copy_messages))
        .routes(routes!(replay))
}

/// Browse messages without consuming them: unacknowledged, then delayed, then ready
#[utoipa::path(get, path = "/{name}/messages", params(Name, Browse),
    responses((status = OK, description = "A page of messages", body = MessagePage)))]
async fn browse(
    manager: Manager,
    which: QueueRef,
    Params(Browse { selector, state, from, limit, body }): Params<Browse>,
) -> Result<impl IntoResponse, Error> {
    let selector = parse_selector(&manager, selector.as_deref())?;
    let selection = Selection { ids: None, selector, stage: state, from };
    let page = manager.browse(&which, &selection, limit.unwrap_or(100)).await?;
    let items = page.found.iter().map(|it| QueuedMessage::new(it, body.unwrap_or(PREVIEW)));
    let (next, examined) = (page.next.map(|next| next.to_string()), page.examined);
    Ok(charged_json(&manager, &MessagePage { items: items.collect(), next, examined }))
}

/// Show a message
#[utoipa::path(get, path = "/{name}/messages/{id}", params(Name, MessagePath, Look),
    responses((status = OK, description = "The message", body = QueuedMessage)))]
async fn show_message(
    manager: Manager,
    which: QueueRef,
    Segments(path): Segments<MessagePath>,
    Params(look): Params<Look>,
) -> Result<impl IntoResponse, Error> {
    let found = look.find(&manager, &which, &path).await?;
    Ok(charged_json(&manager, &QueuedMessage::new(&found, look.body.unwrap_or(FULL_VIEW))))
}

/// Download a message's body as it was sent; a structured AMQP body is JSON
#[utoipa::path(get, path = "/{name}/messages/{id}/body", params(Name, MessagePath, Look),
    responses((status = OK, description = "The body", content(("application/octet-stream")))))]
async fn body(
    manager: Manager,
    which: QueueRef,
    Segments(path): Segments<MessagePath>,
    Params(look): Params<Look>,
) -> Result<impl IntoResponse, Error> {
    let BrowsedMessage { message, .. } = look.find(&manager, &which, &path).await?;
    let mut body = message::download(&message);
    body.truncate(look.body.unwrap_or(usize::MAX));
    // With the sender's content type, a browser would run the sender's script as the console.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, charged(&manager, body)))
}

/// Show a message as a STOMP, an AMQP and a JMS consumer would get it
#[utoipa::path(get, path = "/{name}/messages/{id}/renderings", params(Name, MessagePath, Look),
    responses((status = OK, description = "The message in each protocol", body = Renderings)))]
async fn renderings(
    manager: Manager,
    which: QueueRef,
    Segments(path): Segments<MessagePath>,
    Params(look): Params<Look>,
) -> Result<impl IntoResponse, Error> {
    let found = look.find(&manager, &which, &path).await?;
    let limit = look.body.unwrap_or(FULL_VIEW).min(FULL_VIEW);
    Ok(charged_json(&manager, &Renderings::new(&manager, &found, limit)?))
}

/// Delete chosen messages
#[utoipa::path(post, path = "/{name}/delete", params(Name), request_body = Choice,
    responses((status = OK, description = "How many messages were deleted and skipped",
        body = Handled)))]
async fn delete_messages(
    manager: Manager,
    which: QueueRef,
    Document(choice): Document<Choice>,
) -> Answer<Handled> {
    choice.apply(&manager, &which, Action::Delete).await.map(Json)
}

/// Move chosen messages
#[utoipa::path(post, path = "/{name}/move", params(Name), request_body = Choice,
    responses((status = OK, description = "How many messages were moved and skipped",
        body = Handled)))]
async fn move_messages(
    manager: Manager,
    which: QueueRef,
    Document(mut choice): Document<Choice>,
) -> Answer<Handled> {
    let action = Action::Move(choice.take_goal()?);
    choice.apply(&manager, &which, action).await.map(Json)
}

/// Copy chosen messages
#[utoipa::path(post, path = "/{name}/copy", params(Name), request_body = Choice,
    responses((status = OK, description = "How many messages were copied and skipped",
        body = Handled)))]
async fn copy_messages(
    manager: Manager,
    which: QueueRef,
    Document(mut choice): Document<Choice>,
) -> Answer<Handled> {
    let action = Action::Copy(choice.take_goal()?);
    choice.apply(&manager, &which, action).await.map(Json)
}

/// Move chosen dead letters back to the queue or subscription that each came from
#[utoipa::path(post, path = "/{name}/replay", params(Name), request_body = Choice,
    responses((status = OK, description = "How many dead letters were replayed and skipped",
        body = Handled)))]
async fn replay(
    manager: Manager,
    which: QueueRef,
    Document(choice): Document<Choice>,
) -> Answer<Handled> {
    choice.apply(&manager, &which, Action::Replay).await.map(Json)
}

impl Look {
    async fn find(
        &self,
        manager: &Manager,
        which: &QueueRef,
        path: &MessagePath,
    ) -> Result<BrowsedMessage, Error> {
        Ok(manager.message(which, parse_id(&path.id)?, self.from).await?)
    }
}
