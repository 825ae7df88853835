//! The `[ldap]` table of the users file, and the search filters that it describes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrymq_net::read_password_file;
use ldap3::ldap_escape;
use serde::{Deserialize, Serialize};
use url::Url;

use super::client::host;
use super::ldap_connection::parse_filter;
use super::{RoleMap, Source, check_timeout, default_timeout};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LdapSettings {
    pub(super) url: Url,
    pub(super) ca: Option<PathBuf>,
    bind_dn: Option<String>,
    bind_password: Option<String>,
    bind_password_file: Option<PathBuf>,
    pub(super) user_base: String,
    name_attribute: Option<String>,
    user_filter: Option<String>,
    pub(super) group_base: Option<String>,
    group_filter: Option<String>,
    #[serde(default = "default_cache_time", with = "humantime_serde")]
    pub(super) cache_time: Duration,
    #[serde(default = "default_session_lifetime", with = "humantime_serde")]
    pub(super) session_lifetime: Duration,
    #[serde(default = "default_timeout", with = "humantime_serde")]
    pub(super) timeout: Duration,
    pub(crate) roles: RoleMap,
}

/// The account with which the broker searches the directory.
pub(super) struct ServiceAccount {
    pub(super) dn: String,
    pub(super) password: String,
}

impl LdapSettings {
    /// Returns what vouches for the users that log in under these settings.
    pub(super) fn source(&self) -> Source {
        let required = [self.url.as_str(), &self.user_base].map(|text| Some(text.to_owned()));
        let optional =
            [&self.name_attribute, &self.user_filter, &self.group_base, &self.group_filter];
        Source::Directory(required.into_iter().chain(optional.map(Clone::clone)).collect())
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let url = &self.url;
        let has_extras = !url.username().is_empty() || !matches!(url.path(), "" | "/");
        if url.scheme() != "ldaps" || host(url).is_empty() || has_extras {
            return Err("url must be ldaps://HOST or ldaps://HOST:PORT".into());
        }
        if self.group_filter.is_some() && self.group_base.is_none() {
            return Err("group_filter needs group_base".into());
        }
        let user_filters = ["a", "b"].map(|user| self.user_filter(user));
        let group_filters = ["a", "b"].map(|user| self.group_filter(user, user));
        for (key, [filter, of_another], placeholders) in [
            ("user_filter", user_filters, "{user}"),
            ("group_filter", group_filters, "{dn} or {user}"),
        ] {
            if filter == of_another || parse_filter(&filter).is_none() {
                return Err(format!("{key} must be an LDAP filter that contains {placeholders}"));
            }
        }
        if self.session_lifetime < Duration::from_secs(1) {
            return Err("session_lifetime must be at least 1s".into());
        }
        Ok(check_timeout(self.timeout)?)
    }

    /// Reads the password of `bind_dn`, from a file that is relative to `base` if there is one.
    pub(super) fn service_account(&self, base: &Path) -> Result<Option<ServiceAccount>, String> {
        let (dn, password) = match (&self.bind_dn, &self.bind_password, &self.bind_password_file) {
            (None, None, None) => return Ok(None),
            (Some(dn), Some(password), None) => (dn, password.clone()),
            (Some(dn), None, Some(file)) => (dn, read_password_file(&base.join(file))?),
            _ => return Err("bind_dn goes with one of bind_password and bind_password_file".into()),
        };
        if password.is_empty() {
            return Err("the password of bind_dn is empty".into());
        }
        Ok(Some(ServiceAccount { dn: dn.clone(), password }))
    }

    pub(super) fn name_attribute(&self) -> &str {
        self.name_attribute.as_deref().unwrap_or("uid")
    }

    /// Returns the filter that finds the entry of a login name.
    pub(super) fn user_filter(&self, user: &str) -> String {
        let default = format!("({}={{user}})", self.name_attribute());
        fill(self.user_filter.as_ref().unwrap_or(&default), "{user}", user)
    }

    /// Returns the filter that finds a user's groups.
    pub(super) fn group_filter(&self, user: &str, dn: &str) -> String {
        // The template is split first, so that a placeholder in a value is not replaced.
        let parts = self.group_filter.as_deref().unwrap_or("(member={dn})").split("{dn}");
        parts.map(|part| fill(part, "{user}", user)).collect::<Vec<_>>().join(&ldap_escape(dn))
    }
}

/// Replaces a placeholder with a value that is escaped as RFC 4515, section 3 requires.
fn fill(template: &str, placeholder: &str, value: &str) -> String {
    template.replace(placeholder, &ldap_escape(value))
}

fn default_cache_time() -> Duration {
    Duration::from_secs(30)
}

fn default_session_lifetime() -> Duration {
    Duration::from_hours(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_change_the_meaning_of_a_filter() {
        let table = "url = 'ldaps://a'\nuser_base = 'b'\nroles = {}\n\
                     group_filter = '(|(member={dn})(memberUid={user}))'";
        let settings: LdapSettings = toml::from_str(table).unwrap();
        assert_eq!(settings.user_filter("*)(a=\\"), r"(uid=\2a\29\28a=\5c)");
        assert_eq!(
            settings.group_filter("{dn}*", "cn={user}(x)"),
            r"(|(member=cn={user}\28x\29)(memberUid={dn}\2a))"
        );
    }
}
