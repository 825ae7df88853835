//! The credentials with which this broker logs in to another broker.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use serde::Deserialize;

use super::{Login, Url};

/// A `login` table in the settings: a user name, and one source of the password.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    user: String,
    password: Option<String>,
    /// A file whose first line is the password.
    pub password_file: Option<PathBuf>,
    /// The name of an environment variable that holds the password.
    password_env: Option<String>,
}

impl Credentials {
    /// Returns `url` with the login from `credentials`, if there are any.
    pub fn complete(credentials: Option<&Self>, url: &Url) -> Result<Url, String> {
        let login = match (credentials, &url.login) {
            (Some(_), Some(_)) => {
                return Err("there is a login both in the URL and beside it".into());
            }
            (Some(given), None) => Some(given.login()?),
            (None, login) => login.clone().map(checked).transpose()?,
        };
        Ok(Url { login, ..url.clone() })
    }

    /// Reads the password, and returns it with the user name.
    pub fn login(&self) -> Result<Login, String> {
        checked(Login { user: self.user.clone(), password: self.password()? })
    }

    fn password(&self) -> Result<String, String> {
        match (&self.password, &self.password_file, &self.password_env) {
            (Some(password), None, None) => Ok(password.clone()),
            (None, Some(file), None) => read_password_file(file),
            (None, None, Some(name)) => {
                env::var(name).map_err(|_| format!("the environment has no text in {name}"))
            }
            _ => Err("a login needs one of password, password_file and password_env".into()),
        }
    }
}

fn checked(login: Login) -> Result<Login, String> {
    if [&login.user, &login.password].iter().any(|text| text.contains(['\0', '\n', '\r'])) {
        return Err("a user or password cannot have a line break or a NUL".into());
    }
    Ok(login)
}

/// Reads a password from the first line of `file`.
pub fn read_password_file(file: &Path) -> Result<String, String> {
    let text = fs::read_to_string(file)
        .map_err(|error| format!("cannot read the password in {}: {error}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').lines().next().unwrap_or_default().into())
}

/// Leaves out the password.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}
