//! Reads and rewrites the users file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Not;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrymq_system::files;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::provider::{LdapSettings, OidcSettings};
use super::users_file::MAX_CHECK_AGE;
use super::{Grant, PasswordHash, Permissions};

pub(super) const MAX_NAME_SIZE: usize = 255;
const FILE_HEADER: &str =
    "# FerryMQ's users. `ferrymq user` rewrites this file, and keeps no comments.\n";

/// The contents of the users file.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserList {
    /// The secret from which decoy SCRAM salts are derived for unknown user names.
    seed: Option<String>,
    pub(super) oidc: Option<OidcSettings>,
    pub(super) ldap: Option<LdapSettings>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) roles: Roles,
    /// The users, by name.
    #[serde(default)]
    pub users: BTreeMap<UserName, UserEntry>,
}

/// The permissions of each role, by its name.
pub(super) type Roles = BTreeMap<String, Permissions>;

/// One user's password hash, roles and permissions.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Table", into = "Table")]
pub struct UserEntry {
    /// The password hash. A user without one logs in with a client certificate.
    pub password: Option<PasswordHash>,
    /// The names of the roles whose permissions the user has.
    pub roles: Vec<String>,
    /// What the user may do besides.
    pub permissions: Permissions,
}

/// An [`UserEntry`] as it is written in the file. The fields are repeated here because serde's
/// `flatten` would accept a misspelt key.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Table {
    password: Option<PasswordHash>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    roles: Vec<String>,
    #[serde(skip_serializing_if = "Not::not")]
    admin: bool,
    #[serde(skip_serializing_if = "Not::not")]
    monitor: bool,
    #[serde(skip_serializing_if = "Not::not")]
    trusted: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    send: Vec<Grant>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    consume: Vec<Grant>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    manage: Vec<Grant>,
}

/// A user name that every login mechanism can carry unchanged.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct UserName(pub String);

/// Why the users file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be read or written.
    #[error("cannot use the users in {0}: {1}")]
    Io(PathBuf, io::Error),
    /// A key or value is wrong. The line is not quoted, since it may hold a secret.
    #[error("{0}, line {1}: {2}")]
    Invalid(PathBuf, usize, String),
    /// A role is not defined, or a provider's settings cannot be used.
    #[error("{0}: {1}")]
    Settings(PathBuf, String),
    /// The environment variables that name the first administrator are wrong.
    #[error("cannot set up the first administrator: {0}")]
    FirstAdmin(String),
}

impl UserList {
    /// Reads the file at `path`. Returns `None` if it does not exist.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.map_err(|error| Error::Io(path.into(), error))?,
        };
        toml::from_str(&text).map(Some).map_err(|error| {
            let before = &text.as_bytes()[..error.span().unwrap_or_default().start];
            let line = before.split(|byte| *byte == b'\n').count();
            // serde's message quotes a value of the wrong type, which may be a secret.
            let reason = match error.message().rsplit_once(", expected ") {
                Some((found, wanted)) if found.starts_with("invalid ") => {
                    format!("expected {wanted}")
                }
                _ => error.message().into(),
            };
            Error::Invalid(path.into(), line, reason)
        })
    }

    /// Refuses a list in which a user or a provider names a role that is not defined.
    pub(super) fn check_roles(&self, path: &Path) -> Result<(), Error> {
        let of_users = self.users.values().map(|entry| &entry.roles);
        let of_tokens = self.oidc.iter().flat_map(|oidc| oidc.roles.values());
        let of_groups = self.ldap.iter().flat_map(|ldap| ldap.roles.values());
        let mut named = of_users.chain(of_tokens).chain(of_groups).flatten();
        named.find(|role| !self.roles.contains_key(*role)).map_or(Ok(()), |role| {
            let reason = format!("there is no role {role:?}; define it in a table [roles.{role}]");
            Err(Error::Settings(path.into(), reason))
        })
    }

    /// Returns the seed for decoy salts. A file written by hand has no seed, so its first password
    /// hash is used, which is equally secret and stable.
    pub(super) fn seed(&self) -> String {
        let hash =
            || self.users.values().find_map(|entry| entry.password.clone()).map(String::from);
        self.seed.clone().or_else(hash).unwrap_or_default()
    }

    /// Applies `change` and replaces the file atomically. The file is created if it is missing, and
    /// only its owner can read it. Once this returns, a running broker applies the change to every
    /// new login and HTTP request.
    pub fn edit<E: From<Error>>(
        path: &Path,
        change: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let failed = |error| Error::Io(path.into(), error);
        let path = &files::target_of(path).map_err(failed)?;
        let directory = path.parent().unwrap_or(path);
        let lock = lock(directory, path).map_err(failed)?;
        let new = || Self { seed: Some(new_seed()), ..Self::default() };
        let mut list = Self::read(path)?.unwrap_or_else(new);
        change(&mut list)?;
        list.check_roles(path)?;
        list.write(directory, path).map_err(failed)?;
        drop(lock);
        // For this long, an HTTP request may still rely on a check from before the change.
        std::thread::sleep(MAX_CHECK_AGE);
        Ok(())
    }

    fn write(&self, directory: &Path, path: &Path) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(directory)?;
        write!(file, "{FILE_HEADER}{}", toml::to_string(self).map_err(io::Error::other)?)?;
        if file.as_file().metadata()?.uid() == 0 {
            // When root edits the file, the account that runs the broker must still be able to read
            // it.
            let owner = fs::metadata(path).or_else(|_| fs::metadata(directory))?;
            fchown(file.as_file(), Some(owner.uid()), Some(owner.gid()))?;
        }
        files::replace(path, file)
    }
}

/// Locks the users file for editing. The lock is on a separate file, because the users file is
/// replaced by each edit and a running broker holds the lock on the directory.
fn lock(directory: &Path, list: &Path) -> io::Result<File> {
    // This may be the data directory, which only its owner may read.
    files::create_directory(directory)?;
    let file = files::open_lock_file(&list.with_added_extension("lock"))?;
    file.lock()?;
    Ok(file)
}

/// Returns `own` together with the permissions of the roles in `names`.
pub(super) fn with_roles<'a>(
    mut own: Permissions,
    names: impl IntoIterator<Item = &'a String>,
    roles: &Roles,
) -> Permissions {
    names.into_iter().filter_map(|name| roles.get(name)).for_each(|role| own.add(role));
    own
}

fn new_seed() -> String {
    BASE64_STANDARD.encode(rand::random::<[u8; 24]>())
}

impl From<Table> for UserEntry {
    fn from(table: Table) -> Self {
        let Table { password, roles, admin, monitor, trusted, send, consume, manage } = table;
        let permissions = Permissions { admin, monitor, trusted, send, consume, manage };
        Self { password, roles, permissions }
    }
}

impl From<UserEntry> for Table {
    fn from(UserEntry { password, roles, permissions }: UserEntry) -> Self {
        let Permissions { admin, monitor, trusted, send, consume, manage } = permissions;
        Self { password, roles, admin, monitor, trusted, send, consume, manage }
    }
}

impl TryFrom<String> for UserName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        // HTTP Basic authentication ends a name at a colon, and SCRAM escapes `,` and `=`.
        let is_plain = !name.contains([':', ',', '=', '\\']) && name.trim() == name;
        let is_prepared = stringprep::saslprep(&name).is_ok_and(|prepared| prepared == name);
        (is_plain && is_prepared && (1..=MAX_NAME_SIZE).contains(&name.len()))
            .then_some(Self(name))
            .ok_or("expected a name of 1 to 255 bytes, with no control character and none of :,=\\")
    }
}

impl FromStr for UserName {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        name.to_owned().try_into()
    }
}
