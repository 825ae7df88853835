//! The `[network]` table. `docs/network.md` describes each key.

use std::net::SocketAddr;
use std::path::PathBuf;

use ferrymq_net::{ClientTlsSettings, Credentials, Url};
use ferrymq_router::{NodeName, NodeSettings};
use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NetworkSettings {
    pub(crate) node: Option<NodeName>,
    pub(crate) peers: Vec<Url>,
    pub(crate) nodes: Vec<NodeName>,
    pub(crate) login: Option<Credentials>,
    pub(crate) tls: ClientTlsSettings,
}

impl NetworkSettings {
    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.login.iter_mut().flat_map(|login| &mut login.password_file).chain(self.tls.paths())
    }

    /// Returns this node's settings for the router, or `None` if the broker is not a node. Without
    /// an advertised address, other nodes are given a listening address, preferably not loopback.
    pub(super) fn node_settings(
        &self,
        advertised: Option<(&str, u16)>,
        listening: &[SocketAddr],
    ) -> Option<NodeSettings> {
        let reachable =
            listening.iter().find(|address| !address.ip().is_loopback()).or(listening.first());
        let (host, port) = match (advertised, reachable) {
            (Some((host, port)), _) => (Some(host.into()), port),
            (None, Some(address)) => {
                ((!address.ip().is_unspecified()).then(|| address.ip().to_string()), address.port())
            }
            (None, None) => (None, 0),
        };
        Some(NodeSettings { name: self.node.clone()?, expected: self.nodes.clone(), host, port })
    }
}
