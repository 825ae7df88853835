//! The peers that this node dials. The protocol between nodes is in the router.

use std::collections::BTreeMap;

use ferrymq_net::{Credentials, Dialer, Login, Protocol, Url};
use parking_lot::Mutex;

use crate::config::NetworkSettings;

pub(crate) struct Peers {
    /// The peers' URLs, each with its login.
    pub(crate) urls: Vec<Url>,
    /// The login for nodes that announce themselves.
    pub(crate) login: Option<Login>,
    pub(crate) dialer: Dialer,
    /// The last error of each address that cannot be reached at present.
    pub(crate) errors: Mutex<BTreeMap<String, String>>,
}

impl Peers {
    /// Validates the settings as [`Self::new`] does, and keeps nothing.
    pub(crate) fn check(settings: &NetworkSettings) -> Result<(), super::Error> {
        Self::new(settings).map(drop).map_err(super::Error::Network)
    }

    /// Validates the settings, and reads the password and the certificates.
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
        let login = match urls.first() {
            Some(first) => first.login.clone(),
            None => login.as_ref().map(Credentials::login).transpose()?,
        };
        Ok(Self { urls, login, dialer, errors: Mutex::default() })
    }
}
