//! Opening a connection to another broker.

use std::io;
use std::sync::{Arc, OnceLock};

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Stream, TlsError, Trust, Url, tune, upgrade};

/// Dials any [`Url`].
#[derive(Clone, Default)]
pub struct Dialer {
    /// The system's roots take long to read, so those wait until they are needed.
    tls: Arc<OnceLock<Arc<ClientConfig>>>,
}

impl Dialer {
    /// Reads the files that `trust` names.
    pub fn new(trust: &Trust) -> Result<Self, TlsError> {
        if *trust == Trust::default() {
            return Ok(Self::default());
        }
        Ok(Self { tls: Arc::new(Arc::new(trust.client_config()?).into()) })
    }

    /// The same, for settings that must not ask for TLS where these `urls` would do without.
    pub fn for_urls<'a>(
        trust: &Trust,
        urls: impl IntoIterator<Item = &'a Url>,
    ) -> Result<Self, String> {
        match urls.into_iter().find(|url| !url.tls && *trust != Trust::default()) {
            Some(url) => Err(format!("tls is set, and {url} has none; use amqps:// or stomps://")),
            None => Self::new(trust).map_err(|error| error.to_string()),
        }
    }

    /// Returns once the protocol's first bytes can be sent. The caller sets the time limit.
    pub async fn dial(&self, url: &Url) -> io::Result<Stream> {
        self.dial_over(TcpStream::connect((url.host.as_str(), url.port)).await?, url).await
    }

    /// The same, on a socket to one of the host's addresses.
    pub async fn dial_over(&self, socket: TcpStream, url: &Url) -> io::Result<Stream> {
        tune(&socket);
        let mut stream = if url.tls {
            let name = ServerName::try_from(url.host.clone()).map_err(io::Error::other)?;
            let connector = TlsConnector::from(self.tls().map_err(io::Error::other)?);
            Stream::secure(connector.connect(name, socket).await?.into())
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
        let config = Trust::default().client_config()?;
        Ok(Arc::clone(self.tls.get_or_init(|| config.into())))
    }
}
