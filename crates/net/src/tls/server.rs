//! TLS for accepted connections, with certificates that are reloaded when their files change.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use ferrymq_system::FileWatcher;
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

use super::{
    Error, authorities, certificates, explain, file_error, mismatch, private_key, provider,
};
use crate::Stream;

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");

/// A server's TLS settings: its certificate, and how it verifies client certificates.
#[derive(Clone, Debug)]
pub struct ServerTlsSettings {
    /// A PEM file with the server's certificate, followed by any intermediate certificates.
    pub certificate: PathBuf,
    /// A PEM file with the private key.
    pub key: PathBuf,
    /// A PEM file with the authorities whose client certificates are accepted.
    pub client_ca: Option<PathBuf>,
    /// Whether a client without a certificate is refused.
    pub require_client_certificate: bool,
}

/// Performs TLS handshakes with the current contents of the certificate and key files.
pub struct TlsListener {
    files: FileWatcher<Certificates>,
}

/// The last certificates and key that could be used together.
struct Certificates {
    settings: ServerTlsSettings,
    /// The lock is held only to clone or replace the configurations.
    current: Mutex<Configs>,
}

#[derive(Clone)]
struct Configs {
    standard: Arc<ServerConfig>,
    /// A configuration that asks for no optional client certificate, because Chromium abandons a
    /// WebSocket that asks for one.
    for_browser_websockets: Arc<ServerConfig>,
    expiry: Option<SystemTime>,
}

impl TlsListener {
    /// Reads the certificates and the key.
    pub fn new(settings: ServerTlsSettings) -> Result<Self, Error> {
        let ServerTlsSettings { certificate, key, client_ca, .. } = settings.clone();
        let paths = [certificate, key].into_iter().chain(client_ca).collect();
        let load =
            || settings.configs().map(|configs| Certificates { settings, current: configs.into() });
        Ok(Self { files: FileWatcher::new(paths, load, Certificates::reload)? })
    }

    /// Returns when the first certificate expires, of the chain that clients are shown now.
    pub async fn expiry(&self) -> Option<SystemTime> {
        self.files.refresh().await;
        self.files.contents().current.lock().expiry
    }

    /// Performs the handshake. Returns the stream, and the common name in the client's certificate
    /// if it presented one.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<(Stream, Option<String>)> {
        let start = LazyConfigAcceptor::new(Default::default(), socket).await?;
        self.files.refresh().await;
        let Configs { standard, for_browser_websockets, .. } =
            self.files.contents().current.lock().clone();
        let is_browser = is_browser_websocket(&start.client_hello());
        let tls = start.into_stream(if is_browser { for_browser_websockets } else { standard });
        let tls = tls.await.map_err(|error| io::Error::new(error.kind(), explain(&error)))?;
        let presented = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let name = presented.and_then(common_name);
        Ok((Stream::tls(tls.into()), name))
    }
}

impl Certificates {
    /// Reads the files again, and returns whether they could be used. They cannot in the middle of
    /// a renewal, when the key does not match the certificate yet.
    fn reload(&self) -> bool {
        match self.settings.configs() {
            Ok(renewed) => {
                *self.current.lock() = renewed;
                info!("reloaded the certificate");
                true
            }
            Err(error) => {
                warn!("keeping the previous certificate: {error}");
                false
            }
        }
    }
}

impl ServerTlsSettings {
    fn configs(&self) -> Result<Configs, Error> {
        let verifier = match &self.client_ca {
            Some(path) => {
                let all = WebPkiClientVerifier::builder_with_provider(
                    authorities(path)?.into(),
                    provider(),
                );
                let wanted = self.require_client_certificate;
                let all = if wanted { all } else { all.allow_unauthenticated() };
                all.build().map_err(file_error(path))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let standard = self.server_config(verifier)?;
        let for_browser_websockets = if self.require_client_certificate {
            Arc::clone(&standard)
        } else {
            self.server_config(WebPkiClientVerifier::no_client_auth())?
        };
        let chain = certificates(&self.certificate)?;
        let parsed = chain.iter().filter_map(|der| x509_cert::Certificate::from_der(der).ok());
        let expiry = parsed
            .map(|one| {
                SystemTime::UNIX_EPOCH + one.tbs_certificate.validity.not_after.to_unix_duration()
            })
            .min();
        Ok(Configs { standard, for_browser_websockets, expiry })
    }

    fn server_config(
        &self,
        verifier: Arc<dyn ClientCertVerifier>,
    ) -> Result<Arc<ServerConfig>, Error> {
        ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring supports the default TLS versions")
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(&self.certificate)?, private_key(&self.key)?)
            .map(Arc::new)
            .map_err(|error| mismatch(&self.certificate, &self.key, error))
    }
}

/// Returns whether a browser is opening a WebSocket. Browsers offer GREASE cipher suites (RFC
/// 8701), and they offer HTTP/2 on every connection except a WebSocket.
fn is_browser_websocket(hello: &ClientHello<'_>) -> bool {
    hello.cipher_suites().iter().any(|suite| u16::from(*suite) & 0x0f0f == 0x0a0a)
        && hello.alpn().into_iter().flatten().all(|protocol| protocol == b"http/1.1")
}

/// Returns the subject's common name. A subject with several has none, because it is unclear which
/// one the authority verified.
fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let subject = x509_cert::Certificate::from_der(certificate).ok()?.tbs_certificate.subject;
    let mut names = subject
        .0
        .iter()
        .flat_map(|part| part.0.iter())
        .filter(|attribute| attribute.oid == COMMON_NAME);
    let name = &names.next().filter(|_| names.next().is_none())?.value;
    let is_text = matches!(name.tag(), Tag::Utf8String | Tag::PrintableString | Tag::Ia5String);
    str::from_utf8(name.value()).ok().filter(|_| is_text).map(String::from)
}
