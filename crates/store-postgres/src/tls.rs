//! `sslmode` and its files, with the meanings that libpq gives them.

use std::path::Path;

use ferrymq_net::{self as net, TrustedRoots};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

/// The value of `sslrootcert` that selects the operating system's certificate authorities.
const SYSTEM: &str = "system";

/// The default file of certificate authorities, relative to the home directory.
const DEFAULT_ROOTS: &str = ".postgresql/root.crt";

pub(super) struct Tls {
    pub(super) mode: SslMode,
    pub(super) connector: MakeRustlsConnect,
}

impl Tls {
    pub(super) fn new(
        mode: Option<String>,
        roots: Option<String>,
        certificate: Option<String>,
        key: Option<String>,
        home: Option<String>,
    ) -> Result<Self, String> {
        let default_roots = home.map(|home| format!("{home}/{DEFAULT_ROOTS}"));
        let roots = roots.or(default_roots.filter(|path| Path::new(path).exists()));
        let (mode, checks_name) = interpret_mode(mode.as_deref(), roots.as_deref())?;
        let authorities = match roots.as_deref().filter(|_| mode != SslMode::Disable) {
            Some(SYSTEM) => TrustedRoots::System,
            Some(path) => TrustedRoots::File(path.as_ref()),
            None => TrustedRoots::AcceptAny,
        };
        if certificate.is_some() != key.is_some() {
            return Err("sslcert and sslkey go together".into());
        }
        let identity = certificate.as_deref().map(Path::new).zip(key.as_deref().map(Path::new));
        let config = net::client_config(authorities, checks_name, identity)
            .map_err(|error| error.to_string())?;
        Ok(Self { mode, connector: MakeRustlsConnect::new(config) })
    }
}

/// Returns the driver's TLS mode, and whether to verify the server's host name.
fn interpret_mode(
    mode: Option<&str>,
    roots: Option<&str>,
) -> Result<(SslMode, bool), &'static str> {
    match (mode, roots) {
        (None, Some(SYSTEM)) | (Some("verify-full"), Some(_)) => Ok((SslMode::Require, true)),
        // Anyone can get a certificate from a public authority, so the host name must be verified.
        (_, Some(SYSTEM)) => Err("sslrootcert=system needs sslmode=verify-full"),
        (Some("verify-ca" | "verify-full"), None) => {
            Err("this sslmode needs sslrootcert: a file of authorities, or `system`")
        }
        (Some("verify-ca" | "require"), _) => Ok((SslMode::Require, false)),
        (Some("prefer") | None, _) => Ok((SslMode::Prefer, false)),
        (Some("disable"), _) => Ok((SslMode::Disable, false)),
        _ => Err("sslmode must be disable, prefer, require, verify-ca or verify-full"),
    }
}
