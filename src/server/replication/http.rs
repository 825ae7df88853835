//! Forwards the requests of one HTTP connection to the leader.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use ferrymq_admin::Error;
use ferrymq_system::{descriptors, tasks};
use futures_util::future::BoxFuture;
use http::Request;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::gateway::{ForwardedClient, Gateway, Route};
use crate::server::acceptor::{AcceptedConnection, Transport};
use crate::server::http::{Forwarder, TrackedBody};

/// A tunnel is used again only this soon, so that the leader is not just closing it as idle.
const REUSE_WITHIN: Duration = Duration::from_millis(500);

/// How long a request waits for a new leader to recover the journal.
const ROUTE_TIME: Duration = Duration::from_secs(5);

/// Limits each of the two buffers that hyper has for a tunnel.
const MAX_BUFFER: usize = 64 << 10;

type Sender = SendRequest<TrackedBody>;

pub(super) struct HttpForwarder {
    gateway: Arc<Gateway>,
    client: ForwardedClient,
    /// The tunnel of the last request, and when that was answered.
    last: Mutex<Option<(Sender, Instant)>>,
}

impl HttpForwarder {
    pub(super) fn new(
        gateway: Arc<Gateway>,
        accepted: &AcceptedConnection,
        transport: &Transport,
    ) -> Self {
        Self {
            gateway,
            client: ForwardedClient::new(accepted, transport, None),
            last: Mutex::default(),
        }
    }

    /// Returns a tunnel that is ready for a request, unless this replica leads or none does.
    async fn sender(&self) -> Option<Sender> {
        let recent = self.last.lock().take().filter(|(_, used)| used.elapsed() < REUSE_WITHIN);
        if let Some((mut sender, _)) = recent
            && sender.ready().await.is_ok()
        {
            return Some(sender);
        }
        let Route::Tunnel(tunnel, term) = self.gateway.route(&self.client).await? else {
            return None;
        };
        let (descriptor, gateway) =
            (descriptors::for_connection().ok()?, Arc::clone(&self.gateway));
        let handshake =
            http1::Builder::new().max_buf_size(MAX_BUFFER).handshake(TokioIo::new(tunnel));
        let (sender, connection) = handshake.await.ok()?;
        tasks::spawn(async move {
            let _descriptor = descriptor;
            tokio::select! { _ = connection => {}, () = gateway.ended(term) => {} }
        });
        Some(sender)
    }
}

impl Forwarder for HttpForwarder {
    fn forward(
        &self,
        request: Request<TrackedBody>,
    ) -> BoxFuture<'_, Result<Response, Request<TrackedBody>>> {
        Box::pin(async move {
            let Ok(Some(mut sender)) = timeout(ROUTE_TIME, self.sender()).await else {
                return Err(request);
            };
            let response = sender.send_request(request).await;
            *self.last.lock() = Some((sender, Instant::now()));
            let lost = "the leader did not answer, and may or may not have carried out the request";
            Ok(response.map_or_else(
                |_| Error::not_ready(lost).into_response(),
                |response| response.map(Body::new),
            ))
        })
    }
}
