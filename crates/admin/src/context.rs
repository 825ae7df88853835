//! The state that every HTTP route shares.

use std::sync::Arc;

use ferrymq_auth::Authenticator;
use ferrymq_jms::Refusal;
use ferrymq_router::Router;
use ferrymq_router::manage::Manager;
use ferrymq_router::spool::SpoolManager;
use tokio::sync::watch;

use crate::error::Error;
use crate::leases::ReceiveLeases;
use crate::links::{BridgeView, LinkStatus, NetworkView, NodeView};

/// Whether the broker is serving clients.
#[derive(Clone)]
pub enum BrokerState {
    /// The broker is serving clients with this router and these spools.
    Active(Arc<Router>, Arc<SpoolManager>),
    /// The broker is not serving clients, for the given reason.
    NotReady(String),
}

/// The state that every route can use.
///
/// The server also adds a [`PeerInfo`](ferrymq_auth::PeerInfo) to each request as an extension. It
/// has already checked the request's `Origin` and, except for a health probe, its `Host`.
#[derive(Clone)]
pub struct Context {
    state: watch::Receiver<BrokerState>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) leases: Arc<ReceiveLeases>,
    links: Arc<dyn LinkStatus>,
}

impl Context {
    /// Creates the state for the routes of one HTTP port.
    pub fn new(
        state: watch::Receiver<BrokerState>,
        authenticator: Arc<Authenticator>,
        links: Arc<dyn LinkStatus>,
    ) -> Self {
        Self { state, authenticator, leases: Arc::default(), links }
    }

    /// Returns the router and the spools, or a 503 error if the broker is not serving clients.
    pub(crate) fn active(&self) -> Result<(Arc<Router>, Arc<SpoolManager>), Error> {
        match self.state.borrow().clone() {
            BrokerState::Active(router, _)
                if router.lease().is_some_and(|lease| !lease.is_valid()) =>
            {
                Err(Error::not_ready(
                    "the database has not confirmed that this is still the active broker",
                ))
            }
            BrokerState::Active(router, spool_manager) => Ok((router, spool_manager)),
            BrokerState::NotReady(reason) => Err(Error::not_ready(&reason)),
        }
    }

    /// Returns every bridge. The user must be an administrator.
    pub(crate) fn bridges(&self, manager: &Manager) -> Result<Vec<BridgeView>, Refusal> {
        manager.require_admin()?;
        Ok(self.links.bridges())
    }

    /// Returns the nodes of the network. The user must be an administrator.
    pub(crate) fn network(&self, manager: &Manager) -> Result<NetworkView, Refusal> {
        manager.require_admin()?;
        Ok(NetworkView {
            node: manager.router().node_name().map(ToString::to_string),
            nodes: manager.router().nodes().into_iter().map(NodeView::from).collect(),
            failures: self.links.dial_failures(),
        })
    }
}
