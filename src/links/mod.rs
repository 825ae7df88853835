//! Links to other brokers: bridges, and the peers of a network. Their state outlives the router,
//! which is replaced at each failover.
//!
//! This module validates their settings and holds their state. `server::outbound` keeps them
//! connected.

mod bridge;
mod peers;
mod status;

use std::sync::Arc;

use ferrymq_jms::Refusal;
use ferrymq_router::{Router, Settings};
use ferrymq_system::clock;
use parking_lot::Mutex;

use crate::config::{BridgeSettings, Config};
pub(crate) use bridge::{Bridge, Outages};
pub(crate) use peers::Peers;

/// All configured bridges and peers.
pub(crate) struct Links {
    pub(crate) bridges: Mutex<Vec<Arc<Bridge>>>,
    pub(crate) peers: Arc<Peers>,
    /// Makes this broker's loop-detection marks differ from those of another broker with the same
    /// settings.
    secret: u64,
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
    /// A queue or subscription that the settings declare is invalid.
    #[error(transparent)]
    Declared(Refusal),
}

impl Links {
    /// Reads passwords and certificates, and validates the settings as [`Self::plan_bridges`] does.
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let peers = Peers::new(&config.network).map_err(Error::Network)?.into();
        let links = Self { bridges: Mutex::default(), peers, secret: rand::random() };
        let bridges = links.plan_bridges(&config.bridges, &config.for_router())?;
        Ok(Self { bridges: bridges.into(), ..links })
    }

    /// Returns the bridges that `all` describes. One that is the same as a current bridge is that
    /// bridge. Their local ends, and the declared destinations, are validated against an empty
    /// router that has these `settings`.
    pub(crate) fn plan_bridges(
        &self,
        all: &[BridgeSettings],
        settings: &Settings,
    ) -> Result<Vec<Arc<Bridge>>, Error> {
        let router = Arc::new(Router::in_memory(settings.clone(), clock::Now::read()));
        router.check_declared(settings).map_err(Error::Declared)?;
        let planned = bridge::plan(all, &router, settings.limits, self.secret)?;
        let current = self.bridges.lock();
        let reuse = |new: Arc<Bridge>| {
            current.iter().find(|bridge| bridge.is_same_as(&new)).cloned().unwrap_or(new)
        };
        Ok(planned.into_iter().map(reuse).collect())
    }
}
