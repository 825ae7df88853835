//! The whole broker: its totals, its connections and its health.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use utoipa_axum::routes;

use super::{Answer, Routes};
use crate::extract::{Name, Params, Segments};
use crate::{Context, Error};
use ferrymq_router::manage::{
    ConnectionView, ConsumerView, Listing, Manager, Overview, Page, Point, QueueView,
};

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

/// Show the totals, memory and storage
#[utoipa::path(get, path = "/api/overview", tag = "broker",
    responses((status = OK, description = "The broker's totals", body = Overview)))]
async fn overview(manager: Manager) -> Answer<Overview> {
    Ok(Json(manager.overview().await?))
}

/// The depth and rates for each second, kept while somebody is looking
#[utoipa::path(get, path = "/api/history", tag = "broker",
    responses((status = OK, description = "One point for each second", body = Vec<Point>)))]
async fn history(manager: Manager) -> Answer<Vec<Point>> {
    Ok(Json(manager.history(None).await?))
}

/// List the dead-letter queues
#[utoipa::path(get, path = "/api/dead-letters", tag = "queues", params(Listing),
    responses((status = OK, description = "A page of dead-letter queues", body = Page<QueueView>)))]
async fn dead_letters(manager: Manager, Params(listing): Params<Listing>) -> Json<Page<QueueView>> {
    Json(manager.dead_letter_queues(&listing).await)
}

/// List consumers
#[utoipa::path(get, path = "/api/consumers", tag = "broker", params(Listing),
    responses((status = OK, description = "A page of consumers", body = Page<ConsumerView>)))]
async fn consumers(
    manager: Manager,
    Params(listing): Params<Listing>,
) -> Answer<Page<ConsumerView>> {
    Ok(Json(manager.consumers(None, &listing).await?))
}

/// List connections
#[utoipa::path(get, path = "/api/connections", tag = "broker", params(Listing),
    responses((status = OK, description = "A page of connections", body = Page<ConnectionView>)))]
async fn connections(
    manager: Manager,
    Params(listing): Params<Listing>,
) -> Answer<Page<ConnectionView>> {
    Ok(Json(manager.connections(&listing)?))
}

/// Show a connection
#[utoipa::path(get, path = "/api/connections/{name}", tag = "broker", params(Name),
    responses((status = OK, description = "The connection", body = ConnectionView)))]
async fn connection(manager: Manager, Segments(path): Segments<Name>) -> Answer<ConnectionView> {
    Ok(Json(manager.connection(path.as_id()?)?))
}

/// Close a connection
#[utoipa::path(delete, path = "/api/connections/{name}", tag = "broker", params(Name),
    responses((status = NO_CONTENT, description = "The connection is closing")))]
async fn close_connection(
    manager: Manager,
    Segments(path): Segments<Name>,
) -> Result<StatusCode, Error> {
    manager.close_connection(path.as_id()?)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Whether the process is alive, with anything that is amiss in words
#[utoipa::path(get, path = "/healthz", tag = "broker", security(()),
    responses((status = OK, description = "The process is alive",
        body = String, content_type = "text/plain")))]
async fn health(context: State<Context>) -> String {
    match readiness(context).await {
        (StatusCode::OK, words) => words,
        (_, words) => format!("ok, but {words}"),
    }
}

/// Whether it takes clients
///
/// A broker that is short of room does, since it is its consumers that must catch up.
#[utoipa::path(get, path = "/readyz", tag = "broker", security(()), responses(
    (status = OK, description = "The broker takes clients",
        body = String, content_type = "text/plain"),
    (status = SERVICE_UNAVAILABLE, description = "Why the broker takes no clients",
        body = String, content_type = "text/plain")))]
async fn readiness(State(context): State<Context>) -> (StatusCode, String) {
    match context.active().map(|(router, _)| router.resource_alarm()) {
        Ok(None) => (StatusCode::OK, "ok\n".into()),
        Ok(Some(cause)) => (StatusCode::OK, format!("ok, but producers may be waiting: {cause}\n")),
        Err(Error { status, reason }) => (status, reason + "\n"),
    }
}
