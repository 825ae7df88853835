//! TLS configuration for outgoing connections, to a broker or to a database.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;

use super::verifier::{TrustStore, Verifier};
use super::{Error, authorities, certificates, file_error, mismatch, private_key, provider};

/// A client's TLS settings: the certificate authorities that it trusts, and its own certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientTlsSettings {
    /// A PEM file with the authorities to trust in place of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with the client's certificate.
    pub certificate: Option<PathBuf>,
    /// A PEM file with the private key. By default the key is in the certificate's file.
    pub key: Option<PathBuf>,
}

/// The certificate authorities against which a server's certificate is verified.
#[derive(Clone, Copy)]
pub enum TrustedRoots<'a> {
    /// The operating system's root certificates.
    System,
    /// The certificates in this PEM file.
    File(&'a Path),
    /// Any certificate is accepted, as libpq does when it has no root certificate.
    AcceptAny,
}

impl ClientTlsSettings {
    /// Returns the paths that are set, so that the caller can resolve relative ones.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.ca, &mut self.certificate, &mut self.key].into_iter().flatten()
    }

    /// Reads the files and builds a rustls configuration that checks the server's name.
    pub fn client_config(&self) -> Result<ClientConfig, Error> {
        let presented = match (self.certificate.as_deref(), self.key.as_deref()) {
            (None, Some(key)) => return Err(file_error(key)("a key needs its certificate")),
            (certificate, key) => certificate.map(|path| (path, key.unwrap_or(path))),
        };
        client_config(
            self.ca.as_deref().map_or(TrustedRoots::System, TrustedRoots::File),
            true,
            presented,
        )
    }
}

/// Builds a rustls client configuration. `presented` gives the files of the client's own certificate
/// and key.
pub fn client_config(
    roots_from: TrustedRoots<'_>,
    checks_name: bool,
    presented: Option<(&Path, &Path)>,
) -> Result<ClientConfig, Error> {
    let trusted = match roots_from {
        TrustedRoots::System => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Some(TrustStore { roots, pinned: Vec::new() })
        }
        TrustedRoots::File(path) => {
            Some(TrustStore { roots: authorities(path)?, pinned: certificates(path)? })
        }
        TrustedRoots::AcceptAny => None,
    };
    let algorithms = provider().signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default TLS versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { trusted, checks_name, algorithms }));
    let Some((certificate, key)) = presented else { return Ok(builder.with_no_client_auth()) };
    builder
        .with_client_auth_cert(certificates(certificate)?, private_key(key)?)
        .map_err(|error| mismatch(certificate, key, error))
}
