//! The end that dials, whether to a broker or to a database.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;

use super::verifier::{Believed, Verifier};
use super::{Error, authorities, certificates, mismatch, private_key, provider, unusable};

/// Whom a client believes, and what it shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Trust {
    /// The authorities, in place of the system's.
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    /// Without one, the key is in the certificate's file.
    pub key: Option<PathBuf>,
}

/// Who must vouch for a server's certificate.
#[derive(Clone, Copy)]
pub enum Authorities<'a> {
    System,
    File(&'a Path),
    /// Any certificate will do, as libpq has it without a root certificate.
    Nobody,
}

impl Trust {
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.ca, &mut self.certificate, &mut self.key].into_iter().flatten()
    }

    pub fn client_config(&self) -> Result<ClientConfig, Error> {
        let shown = match (self.certificate.as_deref(), self.key.as_deref()) {
            (None, Some(key)) => return Err(unusable(key)("a key needs its certificate")),
            (certificate, key) => certificate.map(|it| (it, key.unwrap_or(it))),
        };
        client_config(
            self.ca.as_deref().map_or(Authorities::System, Authorities::File),
            true,
            shown,
        )
    }
}

/// `shown` has the files of the client's own certificate and key.
pub fn client_config(
    vouching: Authorities<'_>,
    checks_name: bool,
    shown: Option<(&Path, &Path)>,
) -> Result<ClientConfig, Error> {
    let believed = match vouching {
        Authorities::System => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Some(Believed { roots, pinned: Vec::new() })
        }
        Authorities::File(path) => {
            Some(Believed { roots: authorities(path)?, pinned: certificates(path)? })
        }
        Authorities::Nobody => None,
    };
    let algorithms = provider().signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has them")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { believed, checks_name, algorithms }));
    let Some((certificate, key)) = shown else { return Ok(builder.with_no_client_auth()) };
    builder
        .with_client_auth_cert(certificates(certificate)?, private_key(key)?)
        .map_err(|error| mismatch(certificate, key, error))
}
