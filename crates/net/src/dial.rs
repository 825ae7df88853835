//! Opens outgoing connections to other brokers.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Once, Weak};

use ferrymq_system::tasks;
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SetOnce};
use tokio_rustls::TlsConnector;

use super::{ClientTlsSettings, Stream, TlsError, Url, set_socket_options, upgrade};

/// Connects to any [`Url`], over the transport that its scheme names.
///
/// Host names and root certificates are read on the blocking pool. A read that hangs holds one
/// thread, however often the caller gives up and dials again.
#[derive(Clone)]
pub struct Dialer(Arc<Shared>);

struct Shared {
    /// The TLS configuration. The default one is built on first use, because the system's root
    /// certificates are slow to read.
    tls: SetOnce<Arc<ClientConfig>>,
    load_default_tls: Once,
    /// One permit for each host name that is being looked up.
    lookups: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Default for Dialer {
    fn default() -> Self {
        Self::with_tls(None)
    }
}

impl Dialer {
    /// Creates a dialer, and reads the files that `tls_settings` names.
    pub fn new(tls_settings: &ClientTlsSettings) -> Result<Self, TlsError> {
        if *tls_settings == ClientTlsSettings::default() {
            return Ok(Self::default());
        }
        Ok(Self::with_tls(Some(tls_settings.client_config()?.into())))
    }

    fn with_tls(config: Option<Arc<ClientConfig>>) -> Self {
        let (tls, lookups) = (SetOnce::new_with(config), Mutex::default());
        Self(Arc::new(Shared { tls, load_default_tls: Once::new(), lookups }))
    }

    /// Like [`Self::new`], but fails if there are TLS settings and one of `urls` does not use TLS.
    pub fn for_urls<'a>(
        tls_settings: &ClientTlsSettings,
        urls: impl IntoIterator<Item = &'a Url>,
    ) -> Result<Self, String> {
        match urls.into_iter().find(|url| !url.tls && *tls_settings != ClientTlsSettings::default())
        {
            Some(url) => Err(format!("tls is set, and {url} has none; use amqps:// or stomps://")),
            None => Self::new(tls_settings).map_err(|error| error.to_string()),
        }
    }

    /// Connects, and completes any TLS and WebSocket handshakes. The caller sets the time limit.
    pub async fn dial(&self, url: &Url) -> io::Result<Stream> {
        let addresses = self.resolve(url).await?;
        self.dial_over(TcpStream::connect(addresses.as_slice()).await?, url).await
    }

    /// Returns the addresses of the URL's host.
    pub async fn resolve(&self, url: &Url) -> io::Result<Vec<SocketAddr>> {
        self.resolve_host(&url.host, url.port).await
    }

    /// Returns the addresses of a host.
    pub async fn resolve_host(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = host.parse::<IpAddr>() {
            return Ok(vec![(address, port).into()]);
        }
        let turn = self.lookup_turns(host).acquire_owned().await;
        let host_and_port = (host.to_owned(), port);
        // The blocking thread keeps the turn, because it goes on if the caller gives up.
        let look_up = move || {
            let _turn = turn;
            host_and_port.to_socket_addrs().map(Vec::from_iter)
        };
        tasks::spawn_blocking(look_up).await?
    }

    /// Like [`Self::dial`], on a socket that is already connected to one of the host's addresses.
    pub async fn dial_over(&self, socket: TcpStream, url: &Url) -> io::Result<Stream> {
        set_socket_options(&socket);
        let mut stream = if url.tls {
            let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
            let connector = TlsConnector::from(self.tls().await);
            Stream::tls(connector.connect(name, socket).await?.into())
        } else {
            Stream::plain(socket)
        };
        if let Some(path) = &url.websocket {
            upgrade::request(&mut stream, url, path).await?;
        }
        Ok(stream)
    }

    fn lookup_turns(&self, host: &str) -> Arc<Semaphore> {
        let mut lookups = self.0.lookups.lock();
        lookups.retain(|_, turns| turns.strong_count() > 0);
        lookups.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(1));
            lookups.insert(host.into(), Arc::downgrade(&turns));
            turns
        })
    }

    async fn tls(&self) -> Arc<ClientConfig> {
        if !self.0.tls.initialized() {
            self.0.load_default_tls.call_once(|| {
                let shared = Arc::clone(&self.0);
                tasks::spawn_blocking(move || {
                    let config = ClientTlsSettings::default().client_config();
                    let config = config.expect("the default settings name no file that could fail");
                    let _ = shared.tls.set(config.into());
                });
            });
        }
        Arc::clone(self.0.tls.wait().await)
    }
}
