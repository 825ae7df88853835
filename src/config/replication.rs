//! The settings that make a broker one replica of a group.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ferrymq_net::{HostPort, SharedSecretTls};

use super::{Config, Error};

const GROUP_SIZES: [usize; 2] = [3, 5];

/// The settings of replication, once they have been checked.
#[cfg_attr(not(feature = "replication"), expect(dead_code, reason = "such a build refuses them"))]
pub(crate) struct Replication {
    pub(crate) address: HostPort,
    pub(crate) listed: BTreeSet<HostPort>,
    /// The replica port is the first of these that can be bound.
    pub(crate) listen: Vec<SocketAddr>,
    pub(crate) tls: Option<SharedSecretTls>,
}

impl Config {
    /// Checks the settings of replication and reads the secret. Returns `None` for a broker that is
    /// no replica.
    pub(crate) fn replication(&self) -> Result<Option<Replication>, Error> {
        let has_details = self.replica_listen.is_some() || self.replica_secret_file.is_some();
        if self.replicas.is_empty() && self.replica.is_none() && !has_details {
            return Ok(None);
        }
        let listed: BTreeSet<_> = self.replicas.iter().cloned().collect();
        let address = self.check_group(&listed).map_err(Error::Replication)?;
        let listen = match (&self.replica_listen, address.host.parse::<IpAddr>()) {
            (Some(endpoint), _) => endpoint.0.clone(),
            (None, Ok(ip)) => vec![(ip, address.port).into()],
            (None, Err(_)) if is_loopback(&address) => {
                vec![(Ipv4Addr::LOCALHOST, address.port).into()]
            }
            // On its own machine, a name often resolves to a loopback address, or not yet at all.
            (None, Err(_)) => vec![
                (Ipv6Addr::UNSPECIFIED, address.port).into(),
                (Ipv4Addr::UNSPECIFIED, address.port).into(),
            ],
        };
        let tls = self.replica_secret_file.as_deref().map(SharedSecretTls::read).transpose();
        let tls =
            tls.map_err(|error| Error::Replication(format!("--replica-secret-file: {error}")))?;
        let remote = listed.iter().find(|listed| !is_loopback(listed)).map(ToString::to_string);
        let exposed = listen.iter().find(|listen| !listen.ip().to_canonical().is_loopback());
        if let (None, Some(remote)) = (&tls, remote.or(exposed.map(ToString::to_string))) {
            return Err(Error::Replication(format!(
                "{remote} is not a loopback address, so the replicas must authenticate each other \
                 and use TLS; make a secret with `openssl rand -hex 32 > FILE`, and give the same \
                 one to every replica with --replica-secret-file FILE"
            )));
        }
        Ok(Some(Replication { address, listed, listen, tls }))
    }

    /// Returns this replica's address, if the group is one that it can be in.
    fn check_group(&self, listed: &BTreeSet<HostPort>) -> Result<HostPort, String> {
        let is_wildcard =
            |one: &&HostPort| one.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        if !cfg!(feature = "replication") {
            Err("this build of FerryMQ cannot replicate; build it with the Cargo feature `replication`".into())
        } else if self.in_memory {
            Err("--replicas contradicts --in-memory".into())
        } else if self.store.is_some() {
            Err("--replicas contradicts --store".into())
        } else if listed.len() < self.replicas.len() {
            Err("--replicas lists an address twice".into())
        } else if !GROUP_SIZES.contains(&listed.len()) {
            Err(format!("--replicas must list 3 or 5 addresses, and it has {}", listed.len()))
        } else if let Some(wildcard) = listed.iter().find(is_wildcard) {
            Err(format!(
                "--replicas needs addresses that the others can connect to, and {wildcard} is none"
            ))
        } else {
            let own = self.replica.clone().filter(|own| listed.contains(own));
            own.ok_or("--replica must say which address in --replicas is this broker's".into())
        }
    }
}

fn is_loopback(HostPort { host, .. }: &HostPort) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}
