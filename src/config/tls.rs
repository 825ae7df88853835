//! The `[tls]` table.

use std::net::IpAddr;
use std::path::PathBuf;

use ferrymq_net::ServerTlsSettings;
use serde::Deserialize;

use super::Error;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Tls {
    pub(crate) certificate: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
    pub(crate) client_ca: Option<PathBuf>,
    require_client_certificate: bool,
    pub(crate) plaintext: Plaintext,
}

/// From where a client may connect without TLS, once the broker has a certificate or users.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub(crate) enum Plaintext {
    Never,
    #[default]
    Loopback,
    Always,
}

impl Tls {
    /// Checks that the keys of the table fit together. Returns `None` if TLS is not configured.
    pub(crate) fn server_settings(&self) -> Result<Option<ServerTlsSettings>, Error> {
        let Self { certificate, key, client_ca, require_client_certificate, plaintext } =
            self.clone();
        let Some(certificate) = certificate else {
            let is_wanted = key.is_some() || client_ca.is_some() || plaintext == Plaintext::Never;
            let error = Error::Tls("there is no certificate (--tls-cert)");
            return if is_wanted || require_client_certificate { Err(error) } else { Ok(None) };
        };
        if require_client_certificate && client_ca.is_none() {
            return Err(Error::Tls("require_client_certificate needs client_ca"));
        }
        let key = key.unwrap_or_else(|| certificate.clone());
        Ok(Some(ServerTlsSettings { certificate, key, client_ca, require_client_certificate }))
    }

    /// Returns the effective setting. Requiring client certificates forbids plain text, which would
    /// bypass them.
    pub(crate) fn plaintext(&self) -> Plaintext {
        if self.require_client_certificate { Plaintext::Never } else { self.plaintext }
    }
}

impl Plaintext {
    pub(crate) fn is_allowed_from(self, address: IpAddr) -> bool {
        self == Self::Always || (self == Self::Loopback && address.is_loopback())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plaintext_from_other_machines_must_be_asked_for() {
        for (table, from_loopback, from_elsewhere) in [
            ("", true, false),
            ("plaintext = 'always'", true, true),
            ("certificate = 'a'", true, false),
            ("certificate = 'a'\nplaintext = 'always'", true, true),
            ("certificate = 'a'\nplaintext = 'never'", false, false),
        ] {
            let plaintext = toml::from_str::<Tls>(table).unwrap().plaintext();
            let allows = |address: &str| plaintext.is_allowed_from(address.parse().unwrap());
            assert_eq!(
                (allows("::1"), allows("192.0.2.1")),
                (from_loopback, from_elsewhere),
                "{table}"
            );
        }
    }
}
