//! Serves connections on the HTTP port, and checks limits, TLS, `Host` and `Origin` before any
//! route.

mod budgeted_stream;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use ferrymq_admin::{self as admin, BrokerState, ReplicaGroup};
use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, StatusCode, header};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::sync::watch;
use tokio::time::timeout_at;
use tracing::{debug, warn};

use self::budgeted_stream::BudgetedStream;
use super::ServerContext;
use super::acceptor::{self, AcceptedConnection, Acceptor, Transport};

/// What all connections to the HTTP port share.
#[derive(Clone)]
pub(super) struct Port {
    pub(super) acceptor: Arc<Acceptor>,
    routes: axum::Router,
    state: watch::Receiver<BrokerState>,
    /// On a replica, this creates the forwarder of each connection.
    pub(super) new_forwarder: Option<Arc<NewForwarder>>,
}

type NewForwarder = dyn Fn(&AcceptedConnection, &Transport) -> Box<dyn Forwarder> + Send + Sync;

/// Passes one connection's requests to the leader.
pub(super) trait Forwarder: Send + Sync {
    /// Returns the leader's response, or the request if this broker should answer it.
    fn forward(
        &self,
        request: Request<TrackedBody>,
    ) -> BoxFuture<'_, Result<Response, Request<TrackedBody>>>;
}

impl Port {
    pub(super) fn new(context: &ServerContext, group: Option<Arc<dyn ReplicaGroup>>) -> Self {
        let (acceptor, state) = (Arc::clone(&context.acceptor), context.state.subscribe());
        let authenticator = Arc::clone(&acceptor.authenticator);
        let (links, reloads) = (context.links.clone(), context.reloads.clone());
        let for_routes = admin::Context::new(state.clone(), authenticator, links, group, reloads);
        let routes = admin::routes(for_routes.with_tls(acceptor.tls.clone()));
        Self { acceptor, routes, state, new_forwarder: None }
    }
}

/// A request body that records whether it was read to the end.
pub(super) struct TrackedBody {
    body: Incoming,
    is_read: Arc<AtomicBool>,
}

/// Serves one connection. Each request gets the client's [`PeerInfo`](ferrymq_auth::PeerInfo) as an
/// extension.
pub(super) async fn serve(
    incoming: acceptor::Incoming,
    accepted: AcceptedConnection,
    Port { acceptor, routes, state, new_forwarder }: Port,
) {
    let peer = accepted.peer;
    let transport = match timeout_at(accepted.login_deadline, acceptor.open(incoming, peer)).await {
        Ok(Ok(Some(transport))) => transport,
        Ok(Err(close_reason)) => return warn!(%peer, "closed: {close_reason}"),
        Ok(Ok(None)) | Err(_) => return,
    };
    let forwarder = new_forwarder.map(|new_forwarder| new_forwarder(&accepted, &transport));
    let Transport { stream, peer_info, needs_tls, is_tls, .. } = transport;
    let limit_refusal = accepted.limit_refusal().inspect(|why| warn!(%peer, "closed: {why}"));
    let routes = TowerToHyperService::new(routes);
    let answer = async |mut request: Request<Incoming>| -> Result<_, Infallible> {
        let (headers, needs_login) = (request.headers(), acceptor.authenticator.needs_login());
        let foreign_host = acceptor.origins().check_host(headers, needs_login).err();
        // An orchestrator or load balancer probes the broker under an address that nobody listed.
        let is_probe = matches!(request.uri().path(), "/healthz" | "/readyz");
        let foreign = (foreign_host.filter(|_| !is_probe))
            .or_else(|| acceptor.origins().check_origin(headers, needs_login).err());
        let (status, why) = match (&limit_refusal, &needs_tls, foreign) {
            (Some(why), ..) => (StatusCode::SERVICE_UNAVAILABLE, why.reason.as_str()),
            (_, Some(why), _) => (StatusCode::FORBIDDEN, why.reason.as_str()),
            (.., Some(why)) => (StatusCode::FORBIDDEN, why),
            (None, None, None) => {
                request.extensions_mut().insert(peer_info.clone());
                if is_tls {
                    request.extensions_mut().insert(admin::OverTls);
                }
                if acceptor.origins().lists_origin(request.headers()) {
                    request.extensions_mut().insert(admin::ListedOrigin);
                }
                let is_read = Arc::new(AtomicBool::new(request.body().is_end_stream()));
                let request =
                    request.map(|body| TrackedBody { body, is_read: Arc::clone(&is_read) });
                // Each replica reports its own health and metrics, and has its own settings file.
                let is_local =
                    is_probe || matches!(request.uri().path(), "/metrics" | "/api/reload");
                let forwarded = match forwarder.as_ref().filter(|_| !is_local) {
                    Some(forwarder) => forwarder.forward(request).await,
                    None => Err(request),
                };
                let mut response = match forwarded {
                    Ok(response) => response,
                    Err(request) => routes.call(request).await?,
                };
                if foreign_host.is_some() {
                    response = status_only(response.status());
                }
                if !is_read.load(Ordering::Relaxed) {
                    // hyper may close the connection after an unread body. Without this header, the
                    // client would send its next request on it.
                    let close = HeaderValue::from_static("close");
                    response.headers_mut().insert(header::CONNECTION, close);
                }
                return Ok(response);
            }
        };
        Ok((status, [(header::CONNECTION, "close")], format!("{why}\n")).into_response())
    };
    let mut server = http1::Builder::new();
    // This time-out also closes a connection that is idle between requests.
    server
        .timer(TokioTimer::new())
        .header_read_timeout(accepted.login_deadline - tokio::time::Instant::now());
    let stream = TokioIo::new(BudgetedStream::new(stream, state));
    if let Err(error) = server.serve_connection(stream, service_fn(answer)).await {
        debug!(%peer, %error, "closed an HTTP connection");
    }
}

/// Returns the answer to a health probe with an unlisted `Host`. The probe may come from a web page
/// whose name was rebound to the broker, so the answer leaves out the reasons that describe the
/// broker.
fn status_only(status: StatusCode) -> Response {
    let words = status.canonical_reason().unwrap_or_default().to_lowercase();
    (status, words + "\n").into_response()
}

impl Body for TrackedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(task));
        self.is_read.store(frame.is_none() || self.body.is_end_stream(), Ordering::Relaxed);
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
