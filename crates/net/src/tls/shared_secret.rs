//! TLS between machines that share a secret, with no certificates.
//!
//! Both sides derive one Ed25519 key from the secret, and present it as a raw public key (RFC 7250).
//! Each accepts only that key, so the TLS 1.3 handshake proves that the other side has the secret.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use ring::hmac;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, PeerIncompatible, ServerConfig,
    SignatureScheme, crypto,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Error, file_error, provider};
use crate::Stream;

/// Anyone who connects learns the public key, and can test guesses against it.
const MIN_SECRET_LENGTH: usize = 32;

/// The DER that precedes the seed in an Ed25519 private key (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Performs handshakes that succeed only with a peer that has the same secret.
#[derive(Clone)]
pub struct SharedSecretTls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

/// Accepts one public key, from a server or a client.
#[derive(Debug)]
struct KeyVerifier(CertificateDer<'static>);

impl SharedSecretTls {
    /// Reads the secret, which is all the text of `file` except for white space.
    pub fn read(file: &Path) -> Result<Self, Error> {
        let text = std::fs::read_to_string(file).map_err(file_error(file))?;
        let secret: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        if secret.len() < MIN_SECRET_LENGTH {
            return Err(file_error(file)(format!(
                "a secret needs at least {MIN_SECRET_LENGTH} characters; `openssl rand -hex 32` makes one"
            )));
        }
        Self::new(&secret).map_err(file_error(file))
    }

    fn new(secret: &str) -> Result<Self, rustls::Error> {
        let label = hmac::Key::new(hmac::HMAC_SHA256, b"FerryMQ shared secret");
        let der = [PKCS8_PREFIX, hmac::sign(&label, secret.as_bytes()).as_ref()].concat();
        let key = provider().key_provider.load_private_key(PrivatePkcs8KeyDer::from(der).into())?;
        let public = key.public_key().expect("an Ed25519 key has a public key").to_vec();
        let verifier = Arc::new(KeyVerifier(public.clone().into()));
        let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
        let server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.clone())));
        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }

    /// Performs the server's side of the handshake.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<Stream> {
        Ok(Stream::tls(self.acceptor.accept(socket).await?.into()))
    }

    /// Performs the client's side of the handshake.
    pub async fn connect(&self, socket: TcpStream) -> io::Result<Stream> {
        // The key identifies the server, and rustls sends no name that is an IP address.
        let name = ServerName::from(Ipv4Addr::UNSPECIFIED);
        Ok(Stream::tls(self.connector.connect(name, socket).await?.into()))
    }
}

impl KeyVerifier {
    fn check_key(&self, presented: &CertificateDer<'_>) -> Result<(), rustls::Error> {
        let mismatch = || rustls::Error::General("the other side has another secret".into());
        (*presented == self.0).then_some(()).ok_or_else(mismatch)
    }

    fn check_signature(
        &self,
        message: &[u8],
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = provider().signature_verification_algorithms;
        crypto::verify_tls13_signature_with_raw_key(message, &(*self.0).into(), signed, &algorithms)
    }
}

/// Implements the methods that rustls's two verifier traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            self.check_signature(message, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for KeyVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check_key(presented).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for KeyVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check_key(presented).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// Returns whether the server accepts the client.
    async fn accepts(server: &SharedSecretTls, client: TlsConnector) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let connect = client.connect(Ipv4Addr::UNSPECIFIED.into(), socket);
        let (accepted, _) =
            tokio::join!(server.accept(listener.accept().await.unwrap().0), connect);
        accepted.is_ok()
    }

    #[tokio::test]
    async fn a_client_needs_the_secret_even_if_it_trusts_the_server() {
        let [ours, theirs] = ["one", "another"].map(|secret| SharedSecretTls::new(secret).unwrap());
        assert!(accepts(&ours, ours.connector.clone()).await);
        assert!(!accepts(&ours, theirs.connector.clone()).await);

        let key_of = |tls: &SharedSecretTls| {
            tls.connector.config().client_auth_cert_resolver.resolve(&[], &[]).unwrap()
        };
        for claimed in [&ours, &theirs] {
            let key = CertifiedKey::new(key_of(claimed).cert.clone(), key_of(&theirs).key.clone());
            let mut config = ClientConfig::clone(ours.connector.config());
            config.client_auth_cert_resolver =
                Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.into()));
            assert!(!accepts(&ours, Arc::new(config).into()).await);
        }
    }
}
