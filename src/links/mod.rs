//! Bridges and peers: all that leads to other brokers, which outlasts any one router.
//!
//! Here they are checked and their state is kept. `server::dialling` keeps them connected.

mod bridge;
mod peers;
mod status;

use std::sync::Arc;

pub(crate) use bridge::{Bridge, Outages};
pub(crate) use peers::Peers;

use crate::config::Config;
use ferrymq_router::Router;
use ferrymq_system::clock;

pub(crate) struct Links {
    pub(crate) bridges: Vec<Arc<Bridge>>,
    pub(crate) peers: Arc<Peers>,
}

/// Why the settings of a bridge or of the network cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// Those of the bridge with this name.
    #[error("in the bridge {0:?}: {1}")]
    Bridge(String, String),
    /// Those of the network.
    #[error("in the settings of the network: {0}")]
    Network(String),
}

impl Links {
    /// Reads passwords and certificates, and tries each bridge's end on a router that has nothing.
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let peers = Peers::new(&config.network).map_err(Error::Network)?.into();
        let router = Router::in_memory(config.for_router(), clock::Now::read()).into();
        let bridges = bridge::plan(&config.bridges, &router, config.limits.for_protocols())?;
        Ok(Self { bridges, peers })
    }
}
