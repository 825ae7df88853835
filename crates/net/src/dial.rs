//! Opens outgoing connections to other brokers.

use std::io;
use std::sync::{Arc, OnceLock};

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{ClientTlsSettings, Stream, TlsError, Url, set_socket_options, upgrade};

/// Connects to any [`Url`], over the transport that its scheme names.
#[derive(Clone, Default)]
pub struct Dialer {
    /// The TLS configuration. The default one is built on first use, because the system's root
    /// certificates are slow to read.
    tls: Arc<OnceLock<Arc<ClientConfig>>>,
}

impl Dialer {
    /// Creates a dialer, and reads the files that `tls_settings` names.
    pub fn new(tls_settings: &ClientTlsSettings) -> Result<Self, TlsError> {
        if *tls_settings == ClientTlsSettings::default() {
            return Ok(Self::default());
        }
        Ok(Self { tls: Arc::new(Arc::new(tls_settings.client_config()?).into()) })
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
        self.dial_over(TcpStream::connect((url.host.as_str(), url.port)).await?, url).await
    }

    /// Like [`Self::dial`], on a socket that is already connected to one of the host's addresses.
    pub async fn dial_over(&self, socket: TcpStream, url: &Url) -> io::Result<Stream> {
        set_socket_options(&socket);
        let mut stream = if url.tls {
            let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
            let connector = TlsConnector::from(self.tls().map_err(io::Error::other)?);
            Stream::tls(connector.connect(name, socket).await?.into())
        } else {
            Stream::plain(socket)
        };
        if let Some(path) = &url.websocket {
            upgrade::request(&mut stream, url, path).await?;
        }
        Ok(stream)
    }

    fn tls(&self) -> Result<Arc<ClientConfig>, TlsError> {
        if let Some(config) = self.tls.get() {
            return Ok(Arc::clone(config));
        }
        let config = ClientTlsSettings::default().client_config()?;
        Ok(Arc::clone(self.tls.get_or_init(|| config.into())))
    }
}
