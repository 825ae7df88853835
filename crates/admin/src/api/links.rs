//! The API routes for bridges and for the other nodes of a network.

use axum::Json;
use axum::extract::State;
use ferrymq_router::manage::Manager;
use utoipa_axum::routes;

use super::types::{JsonResult, Routes};
use crate::context::Context;
use crate::extract::{NameParam, PathParams};
use crate::links::{BridgeList, Forgotten, NetworkView};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(bridges)).routes(routes!(network)).routes(routes!(forget_node))
}

/// Lists the bridges.
#[utoipa::path(get, path = "/api/bridges", tag = "links",
    responses((status = OK, description = "Every bridge", body = BridgeList)))]
async fn bridges(manager: Manager, State(context): State<Context>) -> JsonResult<BridgeList> {
    Ok(Json(BridgeList { items: context.bridges(&manager)? }))
}

/// Returns this node's name, the other nodes and the state of the links to them.
#[utoipa::path(get, path = "/api/network", tag = "links",
    responses((status = OK, description = "The nodes and their links", body = NetworkView)))]
async fn network(manager: Manager, State(context): State<Context>) -> JsonResult<NetworkView> {
    Ok(Json(context.network(&manager)?))
}

/// Forgets a node that will not return, and dead-letters the messages that wait for it.
#[utoipa::path(delete, path = "/api/network/nodes/{name}", tag = "links", params(NameParam),
    responses((status = OK, description = "How many messages were dead-lettered",
        body = Forgotten)))]
async fn forget_node(
    manager: Manager,
    PathParams(path): PathParams<NameParam>,
) -> JsonResult<Forgotten> {
    Ok(Json(Forgotten { dead_lettered: manager.forget_node(&path.name).await? }))
}
