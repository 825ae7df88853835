//! The first administrator, whom the environment names so that a new broker needs no users file.

use std::env::{self, VarError};
use std::path::PathBuf;

use ferrymq_net::read_password_file;
use tracing::info;

use super::users_file::LoadedUsers;
use super::{PasswordHash, Permissions, UserEntry, UserList, UserName};

const USER: &str = "FERRYMQ_ADMIN_USER";
const PASSWORD: &str = "FERRYMQ_ADMIN_PASSWORD";
const PASSWORD_FILE: &str = "FERRYMQ_ADMIN_PASSWORD_FILE";

/// An administrator who exists beside those of the users file, and is never written to it.
pub(super) struct FirstAdmin {
    name: UserName,
    password: Password,
}

enum Password {
    Text(String),
    File(PathBuf),
}

impl FirstAdmin {
    /// Returns `None` if none of the variables is set.
    pub(super) fn from_environment() -> Result<Option<Self>, String> {
        let read = |variable| match env::var(variable) {
            Err(VarError::NotUnicode(_)) => Err(format!("{variable} is not UTF-8")),
            other => Ok(other.ok()),
        };
        let is_given = |value: &String| !value.is_empty();
        let (name, file) = (read(USER)?.filter(is_given), read(PASSWORD_FILE)?.filter(is_given));
        // An empty password is an error, because ignoring it would leave the broker open.
        let password = match (read(PASSWORD)?, file) {
            (Some(text), Some(_)) if is_given(&text) => {
                return Err(format!("{PASSWORD} and {PASSWORD_FILE} are both set"));
            }
            (_, Some(file)) => Password::File(file.into()),
            // A secret that was made from a file usually ends with a line break.
            (Some(text), None) => Password::Text(text.trim_end_matches(['\r', '\n']).into()),
            (None, None) if name.is_none() => return Ok(None),
            (None, None) => return Err(format!("{USER} needs {PASSWORD} or {PASSWORD_FILE}")),
        };
        let name = name.as_deref().unwrap_or("admin").parse();
        Ok(Some(Self { name: name.map_err(|reason| format!("{USER}: {reason}"))?, password }))
    }

    pub(super) fn password_file(&self) -> Option<&PathBuf> {
        match &self.password {
            Password::File(path) => Some(path),
            Password::Text(_) => None,
        }
    }

    /// Adds the administrator to `list`, unless the list has a user of that name.
    pub(super) fn add_to(&self, list: &mut UserList, earlier: &LoadedUsers) -> Result<(), String> {
        let user = self.name.0.as_str();
        if list.users.contains_key(&self.name) {
            info!(user, "the users file has this user, so the environment's password is not used");
            return Ok(());
        }
        let (variable, password) = match &self.password {
            Password::Text(text) => (PASSWORD, text.clone()),
            Password::File(path) => (PASSWORD_FILE, read_password_file(path)?),
        };
        // A new hash has a new salt, and would disconnect the administrator at each reload.
        let known = earlier.users.get(user).and_then(|user| user.password.clone());
        let hash = match known.filter(|hash| hash.matches(&password)) {
            Some(hash) => hash,
            None => {
                let hash = PasswordHash::new(&password);
                let hash = hash.map_err(|reason| format!("{variable}: {reason}"))?;
                info!(user, "the administrator has the password from {variable}");
                hash
            }
        };
        let permissions = Permissions { admin: true, ..Permissions::default() };
        let entry = UserEntry { password: Some(hash), roles: Vec::new(), permissions };
        list.users.insert(self.name.clone(), entry);
        Ok(())
    }
}
