//! The API routes that list and cancel repeating and cron schedules.

use axum::Json;
use axum::http::StatusCode;
use ferrymq_router::manage::Manager;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::types::{JsonResult, Routes, SearchParams};
use crate::error::Error;
use crate::extract::{JsonBody, PathParams, QueryParams};
use crate::selection::parse_id;
use crate::views::lists::Page;
use crate::views::schedules::ScheduleView;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct SchedulePath {
    /// The id of the schedule.
    id: String,
}

/// The schedules to cancel. At least one field is needed, and a schedule must match all of them.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ScheduleSelection {
    /// The address that the messages go to. A bare name is read as a client's would be.
    #[serde(default, deserialize_with = "not_null")]
    #[schema(nullable = false)]
    destination: Option<String>,
    /// The user who sent the messages.
    #[serde(default, deserialize_with = "not_null")]
    #[schema(nullable = false)]
    user: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Cancelled {
    /// The number of schedules that were cancelled.
    cancelled: usize,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(schedules))
        .routes(routes!(show_schedule, cancel_schedule))
        .routes(routes!(cancel_schedules))
}

/// Lists the repeating and cron schedules, oldest first. A search looks at their addresses.
#[utoipa::path(get, path = "/api/schedules", tag = "schedules", params(SearchParams),
    responses((status = OK, description = "A page of schedules", body = Page<ScheduleView>)))]
async fn schedules(
    manager: Manager,
    QueryParams(params): QueryParams<SearchParams>,
) -> JsonResult<Page<ScheduleView>> {
    Ok(Json(manager.schedules(&params.into()).await.into()))
}

/// Returns one schedule.
#[utoipa::path(get, path = "/api/schedules/{id}", tag = "schedules", params(SchedulePath),
    responses((status = OK, description = "The schedule", body = ScheduleView)))]
async fn show_schedule(
    manager: Manager,
    PathParams(path): PathParams<SchedulePath>,
) -> JsonResult<ScheduleView> {
    Ok(Json(manager.schedule(parse_id(&path.id)?)?.into()))
}

/// Cancels a schedule. The messages that it has sent remain.
#[utoipa::path(delete, path = "/api/schedules/{id}", tag = "schedules", params(SchedulePath),
    responses((status = NO_CONTENT, description = "The schedule is cancelled")))]
async fn cancel_schedule(
    manager: Manager,
    PathParams(path): PathParams<SchedulePath>,
) -> Result<StatusCode, Error> {
    manager.cancel_schedule(parse_id(&path.id)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Cancels the schedules of a destination or of a user.
#[utoipa::path(post, path = "/api/schedules/cancel", tag = "schedules",
    request_body = ScheduleSelection,
    responses((status = OK, description = "How many schedules were cancelled", body = Cancelled)))]
async fn cancel_schedules(
    manager: Manager,
    JsonBody(ScheduleSelection { destination, user }): JsonBody<ScheduleSelection>,
) -> JsonResult<Cancelled> {
    let cancelled = manager.cancel_schedules(destination.as_deref(), user.as_deref()).await?;
    Ok(Json(Cancelled { cancelled }))
}

/// Refuses a null, which is more likely an unset variable than a wish to cancel more schedules.
fn not_null<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<String>, D::Error> {
    String::deserialize(field).map(Some)
}
