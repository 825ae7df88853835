//! The API routes for this broker's settings file.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use utoipa_axum::routes;

use super::types::{JsonResult, Routes};
use crate::context::Context;
use crate::error::Error;
use crate::extract::Administrator;
use crate::reload::ReloadState;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(reload_state, reload))
}

/// Returns how the last reload of the settings file went.
///
/// A standby or a follower answers for itself.
#[utoipa::path(get, path = "/api/reload", tag = "broker",
    responses((status = OK, description = "The state of the settings", body = ReloadState)))]
async fn reload_state(_: Administrator, State(context): State<Context>) -> Json<ReloadState> {
    Json(context.reload_state())
}

/// Reloads the settings file, and responds once the settings are in force.
///
/// A standby or a follower reloads its own file. A file that cannot be used changes nothing, and
/// the status is then 422.
#[utoipa::path(post, path = "/api/reload", tag = "broker",
    responses((status = OK, description = "The state of the settings", body = ReloadState)))]
async fn reload(_: Administrator, State(context): State<Context>) -> JsonResult<ReloadState> {
    let state = context.reloads.reload().await?;
    let Some(why) = &state.error else { return Ok(Json(state)) };
    Err(Error::new(StatusCode::UNPROCESSABLE_ENTITY, format!("nothing was changed: {why}")))
}
