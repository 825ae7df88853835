//! Links to other brokers: bridges, and the peers of a network. Their state outlives the router,
//! which is replaced at each failover.
//!
//! This module validates their settings and holds their state. `server::outbound` keeps them
//! connected.

mod bridge;
mod peers;
mod status;

use std::sync::Arc;

use ferrymq_router::Router;
use ferrymq_system::clock;

use crate::config::Config;
pub(crate) use bridge::{Bridge, Outages};
pub(crate) use peers::Peers;

/// All configured bridges and peers.
pub(crate) struct Links {
    pub(crate) bridges: Vec<Arc<Bridge>>,
    pub(crate) peers: Arc<Peers>,
}

/// Why the settings of a bridge or of the network cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The settings of the named bridge are invalid.
    #[error("in the bridge {0:?}: {1}")]
    Bridge(String, String),
    /// The settings of the network are invalid.
    #[error("in the settings of the network: {0}")]
    Network(String),
}

impl Links {
    /// Reads passwords and certificates, and validates each bridge's local end against an empty
    /// router.
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let peers = Peers::new(&config.network).map_err(Error::Network)?.into();
        let router = Router::in_memory(config.for_router(), clock::Now::read()).into();
        let bridges = bridge::plan(&config.bridges, &router, config.limits.for_protocols())?;
        Ok(Self { bridges, peers })
    }
}
