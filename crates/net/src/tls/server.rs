//! The end that accepts.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, WebPkiClientVerifier};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;
use tracing::{info, warn};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{Decode, Tag, Tagged};

use super::{Error, authorities, certificates, explain, mismatch, private_key, provider, unusable};
use crate::Stream;
use ferrymq_system::Watched;

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");

/// What a server shows its clients, and asks of them.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its own certificate, then any intermediate ones.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authorities whose client certificates count.
    pub client_ca: Option<PathBuf>,
    pub require_client_certificate: bool,
}

/// Shakes hands with what the files hold at that moment.
pub struct TlsListener {
    identity: Identity,
    current: Mutex<(Watched, Configs)>,
}

#[derive(Clone)]
struct Configs {
    usual: Arc<ServerConfig>,
    /// Chromium gives up on a WebSocket that asks for a client certificate, even an optional one.
    for_browser_websockets: Arc<ServerConfig>,
}

impl TlsListener {
    pub fn new(identity: Identity) -> Result<Self, Error> {
        let Identity { certificate, key, client_ca, .. } = identity.clone();
        let files = Watched::new([certificate, key].into_iter().chain(client_ca));
        Ok(Self { current: Mutex::new((files, identity.configs()?)), identity })
    }

    /// Returns the common name in the client's certificate too, if it has shown one.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<(Stream, Option<String>)> {
        let start = LazyConfigAcceptor::new(Default::default(), socket).await?;
        let Configs { usual, for_browser_websockets } = self.configs();
        let is_browser = is_browser_websocket(&start.client_hello());
        let tls = start.into_stream(if is_browser { for_browser_websockets } else { usual });
        let tls = tls.await.map_err(|error| io::Error::new(error.kind(), explain(&error)))?;
        let shown = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let name = shown.and_then(common_name);
        Ok((Stream::secure(tls.into()), name))
    }

    fn configs(&self) -> Configs {
        let (files, configs) = &mut *self.current.lock();
        if files.has_changed() {
            // In the middle of a renewal, the key is not yet that of the certificate.
            match self.identity.configs() {
                Ok(renewed) => {
                    info!("reloaded the certificate");
                    *configs = renewed;
                }
                Err(error) => {
                    files.retry_soon();
                    warn!("keeping the previous certificate: {error}");
                }
            }
        }
        configs.clone()
    }
}

impl Identity {
    fn configs(&self) -> Result<Configs, Error> {
        let verifier = match &self.client_ca {
            Some(path) => {
                let all = WebPkiClientVerifier::builder_with_provider(
                    authorities(path)?.into(),
                    provider(),
                );
                let wanted = self.require_client_certificate;
                let all = if wanted { all } else { all.allow_unauthenticated() };
                all.build().map_err(unusable(path))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let usual = self.server_config(verifier)?;
        let for_browser_websockets = if self.require_client_certificate {
            Arc::clone(&usual)
        } else {
            self.server_config(WebPkiClientVerifier::no_client_auth())?
        };
        Ok(Configs { usual, for_browser_websockets })
    }

    fn server_config(
        &self,
        verifier: Arc<dyn ClientCertVerifier>,
    ) -> Result<Arc<ServerConfig>, Error> {
        ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has them")
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(&self.certificate)?, private_key(&self.key)?)
            .map(Arc::new)
            .map_err(|error| mismatch(&self.certificate, &self.key, error))
    }
}

/// Browsers offer made-up cipher suites (RFC 8701), and HTTP/2 for all but a WebSocket.
fn is_browser_websocket(hello: &ClientHello<'_>) -> bool {
    hello.cipher_suites().iter().any(|suite| u16::from(*suite) & 0x0f0f == 0x0a0a)
        && hello.alpn().into_iter().flatten().all(|protocol| protocol == b"http/1.1")
}

/// None if there are several, since which of them the authority vouches for is unclear.
fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let subject = x509_cert::Certificate::from_der(certificate).ok()?.tbs_certificate.subject;
    let mut names = subject.0.iter().flat_map(|it| it.0.iter()).filter(|it| it.oid == COMMON_NAME);
    let name = &names.next().filter(|_| names.next().is_none())?.value;
    let is_text = matches!(name.tag(), Tag::Utf8String | Tag::PrintableString | Tag::Ia5String);
    str::from_utf8(name.value()).ok().filter(|_| is_text).map(String::from)
}
