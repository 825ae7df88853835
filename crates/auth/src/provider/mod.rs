//! Logins that an identity provider vouches for: tokens of an OIDC issuer, and passwords in an LDAP
//! directory. The provider says who the user is, and the users file maps its groups to roles.

mod client;
mod key_set;
mod ldap;
mod ldap_connection;
mod ldap_settings;
mod log_in;
mod logins;
mod oidc;
mod signatures;
mod single_sign_on;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ldap::Directory;
pub(super) use ldap_settings::LdapSettings;
pub(super) use logins::ProviderLogins;
use oidc::Issuer;
pub(super) use oidc::{OidcSettings, is_token};
pub use single_sign_on::{SignOnRequest, SignOnResponse};

use crate::UserList;

/// The providers that one version of the users file names.
#[derive(Default)]
pub(super) struct Providers {
    issuer: Option<Arc<Issuer>>,
    directory: Option<Arc<Directory>>,
}

/// The names of the roles that each of a provider's groups gives.
type RoleMap = BTreeMap<String, Vec<String>>;

/// What a provider has said about a user.
#[derive(Clone, PartialEq)]
pub(super) struct Identity {
    source: Source,
    name: Arc<str>,
    /// Those of the user's groups that the provider's [`RoleMap`] names.
    groups: Vec<String>,
    /// When the token expires, in seconds since 1970.
    expires: Option<u64>,
}

/// Who has vouched for an [`Identity`].
#[derive(Clone, PartialEq)]
enum Source {
    Token {
        issuer: String,
        audience: String,
    },
    /// The settings that decide who may log in, and with which groups.
    Directory(Arc<[Option<String>]>),
}

/// Why a provider has not vouched for a user.
enum Failure {
    /// The credentials are not valid, for this reason.
    Invalid(String),
    /// The provider could not be asked, for this reason, which is only for the log.
    Unavailable(String),
}

impl Providers {
    /// Checks the providers in the list that was read from `path`, and reads the files that they
    /// name. This opens no connection, so a broker starts while its provider is down.
    pub(super) fn new(list: &UserList, path: &Path, earlier: &Self) -> Result<Self, String> {
        let base = path.parent().unwrap_or(path);
        let issuer =
            list.oidc.clone().map(|oidc| Issuer::new(oidc, base, earlier.issuer.as_deref()));
        let issuer = issuer.transpose().map_err(|reason| format!("[oidc]: {reason}"))?;
        let directory = list.ldap.clone().map(|ldap| Directory::new(ldap, base));
        let directory = directory.transpose().map_err(|reason| format!("[ldap]: {reason}"))?;
        Ok(Self { issuer: issuer.map(Arc::new), directory: directory.map(Arc::new) })
    }

    /// Returns the roles of the groups of `source`, or `None` if it is no longer trusted.
    fn role_map(&self, source: &Source) -> Option<&RoleMap> {
        match source {
            Source::Token { .. } => {
                let issuer = self.issuer.as_ref().filter(|issuer| issuer.source == *source)?;
                Some(&issuer.settings.roles)
            }
            Source::Directory(_) => {
                let directory =
                    self.directory.as_ref().filter(|directory| directory.source == *source)?;
                Some(&directory.settings.roles)
            }
        }
    }
}

/// The default time that a provider has to answer, which is half of a client's time to log in.
fn default_timeout() -> Duration {
    Duration::from_secs(5)
}

fn check_timeout(timeout: Duration) -> Result<(), &'static str> {
    let is_valid = !timeout.is_zero() && timeout <= Duration::from_secs(60);
    is_valid.then_some(()).ok_or("timeout must be more than 0s and at most 60s")
}
