//! Connects to a provider, and fetches its JSON documents.

use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;

use ferrymq_net::{ClientTlsSettings, Dialer, set_socket_options};
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Position, Url};

const MAX_DOCUMENT_SIZE: usize = 1 << 20;

type AnyError = Box<dyn Error + Send + Sync>;

/// The caller of each method sets the time limit.
#[derive(Clone)]
pub(super) struct Client {
    /// This is used only to look up host names, which it does on one thread at a time.
    dialer: Dialer,
    pub(super) tls: Arc<ClientConfig>,
}

impl Client {
    /// Reads the authorities in the file `ca`, which is relative to `base`, or else the system's.
    pub(super) fn new(ca: Option<&Path>, base: &Path) -> Result<Self, String> {
        let settings = ClientTlsSettings { ca: ca.map(|ca| base.join(ca)), ..Default::default() };
        let tls = settings.client_config().map_err(|error| error.to_string())?;
        Ok(Self { dialer: Dialer::default(), tls: tls.into() })
    }

    /// Opens a TCP connection to the host of `url`.
    pub(super) async fn connect(&self, url: &Url, default_port: u16) -> io::Result<TcpStream> {
        let port = url.port_or_known_default().unwrap_or(default_port);
        let addresses = self.dialer.resolve_host(host(url), port).await?;
        TcpStream::connect(addresses.as_slice()).await.inspect(set_socket_options)
    }

    /// Fetches and parses a document. A redirect is not followed.
    pub(super) async fn get_json<T: DeserializeOwned>(&self, url: &Url) -> Result<T, String> {
        let fetch = async {
            let socket = self.connect(url, 443).await?;
            let body = if url.scheme() == "http" {
                get(socket, url).await?
            } else {
                let name = ServerName::try_from(host(url).to_owned())?;
                let connector = TlsConnector::from(Arc::clone(&self.tls));
                get(connector.connect(name, socket).await?, url).await?
            };
            Ok::<_, AnyError>(serde_json::from_slice(&body)?)
        };
        fetch.await.map_err(|error| format!("{url}: {error}"))
    }
}

/// Returns the host of `url`, without the brackets of an IPv6 address.
pub(super) fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

async fn get(stream: impl AsyncRead + AsyncWrite + Unpin, url: &Url) -> Result<Bytes, AnyError> {
    let request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(header::ACCEPT, "application/json, application/jwk-set+json")
        .header(header::USER_AGENT, concat!("ferrymq/", env!("CARGO_PKG_VERSION")))
        .body(String::new())?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        if response.status() != StatusCode::OK {
            return Err(format!("the answer is {}", response.status()).into());
        }
        Ok(Limited::new(response.into_body(), MAX_DOCUMENT_SIZE).collect().await?.to_bytes())
    };
    // The connection ends once the exchange has dropped its sender.
    tokio::join!(exchange, connection).0
}
