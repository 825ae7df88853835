//! What the HTTP port serves: the API, the metrics and the console.
//!
//! Every rule is the router's. A handler takes a [`Manager`], which logs the request in and acts as
//! its user. What the API and the console both need beside that is re-exported here.

mod api;
mod choice;
#[cfg(feature = "console")]
mod console;
mod error;
mod extract;
mod headers;
mod inputs;
mod leases;
mod links;
mod message;
mod metrics;
mod names;
mod renderings;
mod send;
mod session;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
pub use error::Error;
use leases::Leases;
pub use links::{BridgeView, DialFailure, LinkStatus};
pub use message::{BodyView, Encoding, MessageView, QueuedMessage, octets};
pub use renderings::Renderings;
pub use send::send;
use serde::Serialize;
use tokio::sync::watch;

use ferrymq_auth::Authenticator;
use ferrymq_router::manage::Manager;
use ferrymq_router::spool::Spools;
use ferrymq_router::{MemoryPermit, Router};

/// Whether the broker serves clients.
#[derive(Clone)]
pub enum BrokerState {
    Active(Arc<Router>, Arc<Spools>),
    /// With the reason.
    NotReady(String),
}

/// What every route can reach. Each request also has an [`auth::PeerInfo`](ferrymq_auth::Visitor) as
/// an extension, and has passed the check of `Origin` and, unless it is a health probe, of `Host`.
#[derive(Clone)]
pub struct Context {
    standing: watch::Receiver<BrokerState>,
    gate: Arc<Authenticator>,
    leases: Arc<Leases>,
    links: Arc<dyn LinkStatus>,
}

impl Context {
    pub fn new(
        standing: watch::Receiver<BrokerState>,
        gate: Arc<Authenticator>,
        links: Arc<dyn LinkStatus>,
    ) -> Self {
        Self { standing, gate, leases: Arc::default(), links }
    }

    fn active(&self) -> Result<(Arc<Router>, Arc<Spools>), Error> {
        match self.standing.borrow().clone() {
            BrokerState::Active(router, _) if router.lease().is_some_and(|it| !it.holds()) => Err(
                not_ready("the database has not confirmed that this is still the active broker"),
            ),
            BrokerState::Active(router, spools) => Ok((router, spools)),
            BrokerState::NotReady(reason) => Err(not_ready(&reason)),
        }
    }
}

pub fn routes(context: Context) -> axum::Router {
    #[cfg(feature = "console")]
    let pages = console::routes(&context);
    #[cfg(not(feature = "console"))]
    let pages = axum::Router::new().route("/", axum::routing::get(no_console));
    api::routes(&context)
        .merge(pages)
        .layer(from_fn_with_state(context.clone(), while_active))
        .with_state(context)
}

/// Answers `/` in a build without the `console` feature.
#[cfg(not(feature = "console"))]
async fn no_console() -> Error {
    let reason = "the console is not built in: build FerryMQ with the `console` feature, or use \
        the API that /api/openapi.json describes";
    Error::new(StatusCode::NOT_FOUND, reason)
}

/// A broker that another may have replaced says nothing, and one that is deposed would never answer.
async fn while_active(State(context): State<Context>, request: Request, next: Next) -> Response {
    let router = context.active().ok().map(|(router, _)| router);
    let Some(lease) = router.as_ref().and_then(|router| router.lease()) else {
        return next.run(request).await;
    };
    let answer = async {
        let response = next.run(request).await;
        lease.held().await.then_some(response)
    };
    tokio::select! {
        Some(response) = answer => response,
        cause = lease.revoked() => not_ready(cause).into_response(),
    }
}

fn not_ready(reason: &str) -> Error {
    Error::new(StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}"))
}

/// A response's bytes, which count against the budget until a slow client has read them.
struct Charged {
    bytes: Bytes,
    _charge: Arc<MemoryPermit>,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn charged(manager: &Manager, bytes: Bytes) -> Bytes {
    let permit = manager.router().memory().permit();
    permit.add(bytes.len());
    Bytes::from_owner(Charged { bytes, _charge: permit })
}

/// For a response that has messages in it.
fn charged_json(manager: &Manager, value: &impl Serialize) -> Response {
    let json = serde_json::to_vec(value).expect("every key is text");
    ([(header::CONTENT_TYPE, "application/json")], charged(manager, json.into())).into_response()
}
