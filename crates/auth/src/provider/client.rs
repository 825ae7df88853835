//! Connects to a provider, and makes HTTP requests that it answers with JSON.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use ferrymq_net::{ClientTlsSettings, Dialer, set_socket_options};
use http::request::Builder;
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use url::{Position, Url};

const MAX_DOCUMENT_SIZE: usize = 1 << 20;

type AnyError = Box<dyn Error + Send + Sync>;

/// The caller of each method sets the time limit.
#[derive(Clone)]
pub(super) struct Client {
    /// This is used only to look up host names, which it does on one thread at a time.
    dialer: Dialer,
    tls: Arc<ClientConfig>,
}

impl Client {
    /// Reads the authorities in the file `ca`, which is relative to `base`, or else the system's.
    pub(super) fn new(ca: Option<&Path>, base: &Path) -> Result<Self, String> {
        let settings = ClientTlsSettings { ca: ca.map(|ca| base.join(ca)), ..Default::default() };
        let tls = settings.client_config().map_err(|error| error.to_string())?;
        Ok(Self { dialer: Dialer::default(), tls: tls.into() })
    }

    /// Opens a TCP connection to the host of `url`.
    async fn connect(&self, url: &Url, default_port: u16) -> io::Result<TcpStream> {
        let port = url.port_or_known_default().unwrap_or(default_port);
        let addresses = self.dialer.resolve_host(host(url), port).await?;
        TcpStream::connect(addresses.as_slice()).await.inspect(set_socket_options)
    }

    /// Opens a TLS connection to the host of `url`.
    pub(super) async fn connect_tls(
        &self,
        url: &Url,
        default_port: u16,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host(url).to_owned()).map_err(io::Error::other)?;
        let socket = self.connect(url, default_port).await?;
        TlsConnector::from(Arc::clone(&self.tls)).connect(name, socket).await
    }

    /// Fetches and parses a document.
    pub(super) async fn get_json<T: DeserializeOwned>(&self, url: &Url) -> Result<T, String> {
        self.call(url, Request::builder(), String::new(), &[StatusCode::OK]).await
    }

    /// Posts a form to an OAuth 2.0 endpoint, and parses the answer. The answer may be an error
    /// response (RFC 6749, section 5.2).
    pub(super) async fn post_form<T: DeserializeOwned>(
        &self,
        url: &Url,
        form: String,
        authorization: Option<String>,
    ) -> Result<T, String> {
        let mut head = Request::builder()
            .method(Method::POST)
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        if let Some(authorization) = authorization {
            head = head.header(header::AUTHORIZATION, authorization);
        }
        let expected = [StatusCode::OK, StatusCode::BAD_REQUEST, StatusCode::UNAUTHORIZED];
        self.call(url, head, form, &expected).await
    }

    /// Makes one request, whose response must have an `expected` status. A redirect is not followed.
    async fn call<T: DeserializeOwned>(
        &self,
        url: &Url,
        head: Builder,
        body: String,
        expected: &[StatusCode],
    ) -> Result<T, String> {
        let call = async {
            let request = head
                .uri(&url[Position::BeforePath..Position::AfterQuery])
                .header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])
                .header(header::ACCEPT, "application/json, application/jwk-set+json")
                .header(header::USER_AGENT, concat!("ferrymq/", env!("CARGO_PKG_VERSION")))
                .body(body)?;
            let body = if url.scheme() == "http" {
                send(self.connect(url, 80).await?, request, expected).await?
            } else {
                send(self.connect_tls(url, 443).await?, request, expected).await?
            };
            Ok::<_, AnyError>(serde_json::from_slice(&body)?)
        };
        call.await.map_err(|error| format!("{url}: {error}"))
    }
}

/// Returns the host of `url`, without the brackets of an IPv6 address.
pub(super) fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

/// Refuses an address at which someone on the network could read or change the traffic.
pub(super) fn check_transport(url: &Url, allows_loopback: bool) -> Result<(), String> {
    let is_loopback =
        host(url) == "localhost" || host(url).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    match url.scheme() {
        "https" => Ok(()),
        "http" if allows_loopback && is_loopback => Ok(()),
        _ => Err(format!("the keys must be fetched over https://, and not from {url}")),
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
    expected: &[StatusCode],
) -> Result<Bytes, AnyError> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        if !expected.contains(&response.status()) {
            return Err(format!("the answer is {}", response.status()).into());
        }
        Ok(Limited::new(response.into_body(), MAX_DOCUMENT_SIZE).collect().await?.to_bytes())
    };
    // The connection ends once the exchange has dropped its sender.
    tokio::join!(exchange, connection).0
}
