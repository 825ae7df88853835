//! The API routes for the whole broker: its totals, its connections and its health probes.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use ferrymq_router::manage::Manager;
use utoipa_axum::routes;

use super::types::{JsonResult, Routes};
use crate::context::Context;
use crate::error::Error;
use crate::extract::{NameParam, PathParams, QueryParams};
use crate::views::broker::{ConnectionView, Overview};
use crate::views::destinations::{ConsumerView, QueueView};
use crate::views::figures::{HistoryParams, Point};
use crate::views::lists::{ListParams, Page};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(overview))
        .routes(routes!(history))
        .routes(routes!(dead_letters))
        .routes(routes!(consumers))
        .routes(routes!(connections))
        .routes(routes!(connection, close_connection))
        .routes(routes!(health))
        .routes(routes!(readiness))
}

/// Returns the broker's totals and its use of memory and storage.
#[utoipa::path(get, path = "/api/overview", tag = "broker",
    responses((status = OK, description = "The broker's totals", body = Overview)))]
async fn overview(manager: Manager) -> JsonResult<Overview> {
    Ok(Json(manager.overview().await?.into()))
}

/// Returns the history of the broker's depth and rates.
#[utoipa::path(get, path = "/api/history", tag = "broker", params(HistoryParams),
    responses((status = OK, description = "The points, oldest first", body = Vec<Point>)))]
async fn history(
    manager: Manager,
    QueryParams(params): QueryParams<HistoryParams>,
) -> JsonResult<Vec<Point>> {
    Ok(Json(manager.history(None, params.into()).await?.into_iter().map(Point::from).collect()))
}

/// Lists the dead-letter queues.
#[utoipa::path(get, path = "/api/dead-letters", tag = "queues", params(ListParams),
    responses((status = OK, description = "A page of dead-letter queues", body = Page<QueueView>)))]
async fn dead_letters(
    manager: Manager,
    QueryParams(params): QueryParams<ListParams>,
) -> Json<Page<QueueView>> {
    Json(manager.dead_letter_queues(&params.into()).await.into())
}

/// Lists the consumers.
#[utoipa::path(get, path = "/api/consumers", tag = "broker", params(ListParams),
    responses((status = OK, description = "A page of consumers", body = Page<ConsumerView>)))]
async fn consumers(
    manager: Manager,
    QueryParams(params): QueryParams<ListParams>,
) -> JsonResult<Page<ConsumerView>> {
    Ok(Json(manager.consumers(None, &params.into()).await?.into()))
}

/// Lists the connections.
#[utoipa::path(get, path = "/api/connections", tag = "broker", params(ListParams),
    responses((status = OK, description = "A page of connections", body = Page<ConnectionView>)))]
async fn connections(
    manager: Manager,
    QueryParams(params): QueryParams<ListParams>,
) -> JsonResult<Page<ConnectionView>> {
    Ok(Json(manager.connections(&params.into())?.into()))
}

/// Returns one connection.
#[utoipa::path(get, path = "/api/connections/{name}", tag = "broker", params(NameParam),
    responses((status = OK, description = "The connection", body = ConnectionView)))]
async fn connection(
    manager: Manager,
    PathParams(path): PathParams<NameParam>,
) -> JsonResult<ConnectionView> {
    Ok(Json(manager.connection(path.as_id()?)?.into()))
}

/// Closes a connection.
#[utoipa::path(delete, path = "/api/connections/{name}", tag = "broker", params(NameParam),
    responses((status = NO_CONTENT, description = "The connection is closing")))]
async fn close_connection(
    manager: Manager,
    PathParams(path): PathParams<NameParam>,
) -> Result<StatusCode, Error> {
    manager.close_connection(path.as_id()?)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Reports that the process is alive, and describes any problem.
#[utoipa::path(get, path = "/healthz", tag = "broker", security(()),
    responses((status = OK, description = "The process is alive",
        body = String, content_type = "text/plain")))]
async fn health(context: State<Context>) -> String {
    match readiness(context).await {
        (StatusCode::OK, text) => text,
        (_, text) => format!("ok, but {text}"),
    }
}

/// Reports whether the broker accepts clients.
///
/// A broker that is short of memory or disk is still ready, because consumers must be able to
/// connect and reduce the backlog. A follower is ready when it has caught up and reaches its leader.
#[utoipa::path(get, path = "/readyz", tag = "broker", security(()), responses(
    (status = OK, description = "The broker accepts clients",
        body = String, content_type = "text/plain"),
    (status = SERVICE_UNAVAILABLE, description = "Why the broker does not accept clients",
        body = String, content_type = "text/plain")))]
async fn readiness(State(context): State<Context>) -> (StatusCode, String) {
    let of_follower = context
        .follower_readiness()
        .map(|ready| ready.map(|()| Vec::new()).map_err(Error::not_ready));
    let problems = of_follower.unwrap_or_else(|| {
        context.active().map(|(router, _)| {
            let shortage =
                router.shortage().map(|cause| format!("producers may be waiting: {cause}"));
            shortage.into_iter().chain(router.damage()).collect::<Vec<_>>()
        })
    });
    match problems {
        Ok(problems) if problems.is_empty() => (StatusCode::OK, "ok\n".into()),
        Ok(problems) => (StatusCode::OK, format!("ok, but {}\n", problems.join("; and "))),
        Err(Error { status, reason }) => (status, reason + "\n"),
    }
}
