//! The routes of FerryMQ's HTTP port: the API, the metrics, the health probes and, with the
//! `console` feature, the web console.
//!
//! The router enforces all messaging rules and permissions. A handler takes a
//! [`Manager`](ferrymq_router::manage::Manager) as an extractor, which authenticates the request
//! and acts as its user. The JSON types that the command line reads are exported.

mod api;
#[cfg(feature = "console")]
mod browser;
#[cfg(feature = "console")]
mod console;
mod context;
mod dead_letter_origins;
mod download;
mod error;
mod extract;
mod form_upload;
mod headers;
mod inputs;
mod leases;
mod links;
mod message;
mod metrics;
mod names;
mod reload;
mod renderings;
mod replicas;
mod response;
mod selection;
mod send;
mod session;
mod views;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};

pub use crate::context::{BrokerState, Context, ListedOrigin, OverTls};
pub use crate::error::Error;
pub use crate::links::{BridgeView, DialFailure, LinkStatus};
pub use crate::message::{BodyView, Encoding, MessageView, QueuedMessage, body_bytes};
pub use crate::reload::{ReloadState, SettingsReload};
pub use crate::replicas::{GroupChange, GroupView, ReplicaGroup, ReplicaRole, ReplicaView};
pub use crate::views::broker::{Overview, StorageView};
pub use crate::views::destinations::QueueView;
pub use crate::views::figures::{CountersView, FiguresView, RatesView};
pub use crate::views::messages::{Handled, StateView};
pub use crate::views::schedules::ScheduleView;
pub use crate::views::settings::SettingsView;

/// Returns all routes of the HTTP port.
pub fn routes(context: Context) -> axum::Router {
    #[cfg(feature = "console")]
    let pages = console::routes(&context);
    #[cfg(not(feature = "console"))]
    let pages = axum::Router::new().route("/", axum::routing::get(no_console));
    api::routes(&context)
        .merge(pages)
        .layer(from_fn_with_state(context.clone(), require_leader_lease))
        .with_state(context)
}

/// Answers `/` in a build without the `console` feature.
#[cfg(not(feature = "console"))]
async fn no_console() -> Error {
    let reason = "the console is not built in: build FerryMQ with the `console` feature, or use \
        the API that /api/openapi.json describes";
    Error::new(axum::http::StatusCode::NOT_FOUND, reason)
}

/// Holds each response back until the leader lease is valid, and responds with 503 once the lease
/// is revoked. A broker that may have been replaced must not confirm anything, and a request to a
/// fenced broker would otherwise never complete.
async fn require_leader_lease(
    State(context): State<Context>,
    request: Request,
    next: Next,
) -> Response {
    let router = context.active().ok().map(|(router, _)| router);
    let Some(lease) = router.as_ref().and_then(|router| router.lease()) else {
        return next.run(request).await;
    };
    let confirmed_response = async {
        let response = next.run(request).await;
        lease.wait_until_valid().await.then_some(response)
    };
    tokio::select! {
        Some(response) = confirmed_response => response,
        cause = lease.revoked() => Error::not_ready(cause).into_response(),
    }
}
