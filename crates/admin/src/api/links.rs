//! Bridges, and the other nodes of a network.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::{Answer, Routes};
use crate::Context;
use crate::extract::{Name, Segments};
use crate::links::{BridgeList, Forgotten, NetworkView};
use ferrymq_router::manage::Manager;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(bridges)).routes(routes!(network)).routes(routes!(forget_node))
}

/// List the bridges
#[utoipa::path(get, path = "/api/bridges", tag = "links",
    responses((status = OK, description = "Every bridge", body = BridgeList)))]
async fn bridges(manager: Manager, State(context): State<Context>) -> Answer<BridgeList> {
    Ok(Json(BridgeList { items: context.bridges(&manager)? }))
}

/// Show this node, the others and their links
#[utoipa::path(get, path = "/api/network", tag = "links",
    responses((status = OK, description = "The nodes and their links", body = NetworkView)))]
async fn network(manager: Manager, State(context): State<Context>) -> Answer<NetworkView> {
    Ok(Json(context.network(&manager)?))
}

/// Forget a node that will not come back, and dead-letter what waits for it
#[utoipa::path(delete, path = "/api/network/nodes/{name}", tag = "links", params(Name),
    responses((status = OK, description = "How many messages were dead-lettered",
        body = Forgotten)))]
async fn forget_node(manager: Manager, Segments(path): Segments<Name>) -> Answer<Forgotten> {
    Ok(Json(Forgotten { dead_lettered: manager.forget_node(&path.name).await? }))
}
