//! TLS for servers and clients, configured from PEM files.

mod client;
mod server;
mod shared_secret;
mod verifier;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub use client::{ClientTlsSettings, TrustedRoots, client_config};
pub use server::{ServerTlsSettings, TlsListener};
pub use shared_secret::SharedSecretTls;

/// A certificate or key that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {0} for TLS: {1}")]
pub struct Error(PathBuf, String);

/// Returns the cryptography provider. It is named explicitly, because a program that embeds the
/// broker may have another default.
#[expect(deprecated, reason = "the post-quantum provider, aws-lc, takes minutes to build")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn file_error<E: Display>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error(path.into(), cause.to_string())
}

fn mismatch(certificate: &Path, key: &Path, error: rustls::Error) -> Error {
    match error {
        rustls::Error::InconsistentKeys(_) => {
            let certificate = certificate.display();
            file_error(key)(format!("it is not the key of the first certificate in {certificate}"))
        }
        rustls::Error::InvalidCertificate(_) => file_error(certificate)(explain(&error)),
        _ => file_error(key)(error),
    }
}

/// Adds advice to the errors that certificates made with `openssl` most often cause.
fn explain(error: &impl Display) -> String {
    match error.to_string() {
        text if text.contains("UnsupportedCertVersion") => {
            text + ": make it a version 3 certificate, which any extension does"
        }
        text if text.contains("CaUsedAsEndEntity") => {
            text + ": make it with -addext basicConstraints=CA:FALSE"
        }
        text => text,
    }
}

fn read_pem(path: &Path) -> Result<String, Error> {
    let text = fs::read_to_string(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => {
            file_error(path)("it is not PEM text; openssl can convert it")
        }
        _ => file_error(path)(error),
    })?;
    // Files that were joined with `cat` have a byte-order mark in the middle.
    Ok(text.replace('\u{feff}', ""))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let text = read_pem(path)?;
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    chain.ok_or_else(|| file_error(path)("expected whole blocks from `BEGIN CERTIFICATE` to `END`"))
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    let text = read_pem(path)?;
    // The parser's errors are not passed on, because they quote the key file.
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|_| {
        file_error(path)(match text.contains("ENCRYPTED") {
            true => "the key has a passphrase; `openssl pkey` writes it without one",
            false => "expected a whole block from `BEGIN PRIVATE KEY` to `END`",
        })
    })
}

fn authorities(path: &Path) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    certificates(path)?
        .into_iter()
        .try_for_each(|certificate| roots.add(certificate))
        .map_err(file_error(path))?;
    Ok(roots)
}
