//! The API routes for the group of replicas.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::types::{JsonResult, Routes};
use crate::context::Context;
use crate::error::Error;
use crate::extract::{Administrator, JsonBody, NameParam, PathParams};
use crate::replicas::{GroupChange, GroupView};

#[derive(Deserialize, ToSchema)]
struct NewReplica {
    /// The new replica's `--replica`, as HOST:PORT.
    address: String,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(replicas, add_replica))
        .routes(routes!(remove_replica))
        .routes(routes!(move_leader))
}

/// Lists the replicas of the group. A replica answers this even if it reaches no leader.
#[utoipa::path(get, path = "/api/replicas", tag = "replicas",
    responses((status = OK, description = "The group", body = GroupView)))]
async fn replicas(_: Administrator, State(context): State<Context>) -> JsonResult<GroupView> {
    Ok(Json(context.group()?.view()))
}

/// Adds a replica, which must be running with an empty data directory.
#[utoipa::path(post, path = "/api/replicas", tag = "replicas", request_body = NewReplica,
    responses((status = ACCEPTED, description = "The replica is a learner until it has caught up")))]
async fn add_replica(
    _: Administrator,
    State(context): State<Context>,
    JsonBody(new): JsonBody<NewReplica>,
) -> Result<StatusCode, Error> {
    context.group()?.change(GroupChange::Add, &new.address).await.map(|()| StatusCode::ACCEPTED)
}

/// Removes a replica.
#[utoipa::path(delete, path = "/api/replicas/{name}", tag = "replicas", params(NameParam),
    responses((status = NO_CONTENT, description = "The replica is no longer a member")))]
async fn remove_replica(
    _: Administrator,
    State(context): State<Context>,
    PathParams(path): PathParams<NameParam>,
) -> Result<StatusCode, Error> {
    context.group()?.change(GroupChange::Remove, &path.name).await.map(|()| StatusCode::NO_CONTENT)
}

/// Makes a replica the leader. Every client is disconnected, and non-persistent messages are lost.
#[utoipa::path(post, path = "/api/replicas/{name}/lead", tag = "replicas", params(NameParam),
    responses((status = ACCEPTED, description = "The leader is about to hand over")))]
async fn move_leader(
    _: Administrator,
    State(context): State<Context>,
    PathParams(path): PathParams<NameParam>,
) -> Result<StatusCode, Error> {
    context
        .group()?
        .change(GroupChange::MoveLeader, &path.name)
        .await
        .map(|()| StatusCode::ACCEPTED)
}
