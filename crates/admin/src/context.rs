//! The state that every HTTP route shares.

use std::sync::Arc;

use axum::http::StatusCode;
use ferrymq_auth::Authenticator;
use ferrymq_jms::Refusal;
use ferrymq_net::TlsListener;
use ferrymq_router::Router;
use ferrymq_router::manage::Manager;
use ferrymq_router::spool::SpoolManager;
use tokio::sync::watch;

use crate::error::Error;
use crate::leases::ReceiveLeases;
use crate::links::{BridgeView, LinkStatus, NetworkView, NodeView};
use crate::reload::{ReloadState, SettingsReload};
use crate::replicas::ReplicaGroup;

/// Whether the broker is serving clients.
#[derive(Clone)]
pub enum BrokerState {
    /// The broker is serving clients with this router and these spools.
    Active(Arc<Router>, Arc<SpoolManager>),
    /// The broker is not serving clients, for the given reason.
    NotReady(String),
}

/// A request extension which says that the client uses TLS.
#[derive(Clone, Copy)]
pub struct OverTls;

/// A request extension which says that the request's `Origin` is in `allowed_origins`.
#[derive(Clone, Copy)]
pub struct ListedOrigin;

/// The state that every route can use.
///
/// The server also adds a [`PeerInfo`](ferrymq_auth::PeerInfo) to each request as an extension, and
/// [`OverTls`] and [`ListedOrigin`] where they apply. It has already checked the request's `Origin`
/// and, except for a health probe, its `Host`.
#[derive(Clone)]
pub struct Context {
    state: watch::Receiver<BrokerState>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) leases: Arc<ReceiveLeases>,
    links: Arc<dyn LinkStatus>,
    pub(crate) group: Option<Arc<dyn ReplicaGroup>>,
    pub(crate) reloads: Arc<dyn SettingsReload>,
    pub(crate) tls: Option<Arc<TlsListener>>,
}

impl Context {
    /// Creates the state for the routes of one HTTP port.
    pub fn new(
        state: watch::Receiver<BrokerState>,
        authenticator: Arc<Authenticator>,
        links: Arc<dyn LinkStatus>,
        group: Option<Arc<dyn ReplicaGroup>>,
        reloads: Arc<dyn SettingsReload>,
    ) -> Self {
        Self { state, authenticator, leases: Arc::default(), links, group, reloads, tls: None }
    }

    /// Makes the metrics report on the broker's certificate.
    pub fn with_tls(self, tls: Option<Arc<TlsListener>>) -> Self {
        Self { tls, ..self }
    }

    /// Returns how the last reload of the settings went. A broker that is not serving has this too.
    pub(crate) fn reload_state(&self) -> ReloadState {
        self.reloads.state()
    }

    /// Returns the router and the spools, or a 503 error if the broker is not serving clients.
    pub(crate) fn active(&self) -> Result<(Arc<Router>, Arc<SpoolManager>), Error> {
        match self.state.borrow().clone() {
            BrokerState::Active(router, _)
                if router.lease().is_some_and(|lease| !lease.is_valid()) =>
            {
                let judge = if self.group.is_some() { "its group" } else { "the database" };
                Err(Error::not_ready(&format!(
                    "{judge} has not confirmed that this is still the active broker"
                )))
            }
            BrokerState::Active(router, spool_manager) => Ok((router, spool_manager)),
            BrokerState::NotReady(reason) => {
                let of_follower = self.follower_readiness().and_then(Result::err);
                Err(Error::not_ready(of_follower.unwrap_or(&reason)))
            }
        }
    }

    /// See [`ReplicaGroup::follower_readiness`].
    pub(crate) fn follower_readiness(&self) -> Option<Result<(), &'static str>> {
        self.group.as_ref()?.follower_readiness()
    }

    /// Returns the group of replicas, or a 404 error if the broker is in none.
    pub(crate) fn group(&self) -> Result<&dyn ReplicaGroup, Error> {
        let reason = "this broker is not a replica: it was started without --replicas";
        self.group.as_deref().ok_or_else(|| Error::new(StatusCode::NOT_FOUND, reason))
    }

    /// Returns every bridge. The user must be a monitor.
    pub(crate) fn bridges(&self, manager: &Manager) -> Result<Vec<BridgeView>, Refusal> {
        manager.user().require_monitor()?;
        Ok(self.links.bridges(manager.router()))
    }

    /// Returns the nodes of the network. The user must be a monitor.
    pub(crate) fn network(&self, manager: &Manager) -> Result<NetworkView, Refusal> {
        manager.user().require_monitor()?;
        Ok(NetworkView {
            node: manager.router().node_name().map(ToString::to_string),
            nodes: manager.router().nodes().into_iter().map(NodeView::from).collect(),
            failures: self.links.dial_failures(),
            last_refused: manager.router().last_refused_link().map(Into::into),
        })
    }
}
