//! Whom this node dials. The router has all that nodes say to each other.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::config::NetworkSettings;
use ferrymq_net::{Credentials, Dialer, Protocol, Url};

pub(crate) struct Peers {
    /// Each with its login.
    pub(crate) urls: Vec<Url>,
    pub(crate) dialer: Dialer,
    /// Why each address that is failing last failed.
    pub(crate) errors: Mutex<BTreeMap<String, String>>,
}

impl Peers {
    /// Reads the password and the certificates.
    pub(super) fn new(settings: &NetworkSettings) -> Result<Self, String> {
        let NetworkSettings { node, peers, nodes, login, tls } = settings;
        if node.is_none() && !(peers.is_empty() && nodes.is_empty()) {
            return Err("this node needs a name (--node)".into());
        } else if let Some(url) = peers.iter().find(|url| url.protocol != Protocol::Amqp) {
            return Err(format!("nodes speak AMQP, and the peer {url} does not"));
        }
        let urls = peers.iter().map(|url| Credentials::complete(login.as_ref(), url));
        let urls: Vec<_> = urls.collect::<Result<_, _>>()?;
        let dialer = Dialer::for_urls(tls, &urls)?;
        Ok(Self { urls, dialer, errors: Mutex::default() })
    }
}
