//! The login that this broker gives another.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use serde::Deserialize;

use super::{Login, Url};

/// A `login` table of the settings.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    user: String,
    password: Option<String>,
    pub password_file: Option<PathBuf>,
    /// The name of an environment variable.
    password_env: Option<String>,
}

impl Credentials {
    /// Gives `url` the login of `credentials`, if there are any.
    pub fn complete(credentials: Option<&Self>, url: &Url) -> Result<Url, String> {
        let login = match (credentials, &url.login) {
            (Some(_), Some(_)) => {
                return Err("there is a login both in the URL and beside it".into());
            }
            (Some(it), None) => Some(Login { user: it.user.clone(), password: it.password()? }),
            (None, login) => login.clone(),
        };
        if login
            .iter()
            .any(|it| [&it.user, &it.password].iter().any(|it| it.contains(['\0', '\n', '\r'])))
        {
            return Err("a user or password cannot have a line break or a NUL".into());
        }
        Ok(Url { login, ..url.clone() })
    }

    fn password(&self) -> Result<String, String> {
        match (&self.password, &self.password_file, &self.password_env) {
            (Some(password), None, None) => Ok(password.clone()),
            (None, Some(file), None) => password_in(file),
            (None, None, Some(name)) => {
                env::var(name).map_err(|_| format!("the environment has no text in {name}"))
            }
            _ => Err("a login needs one of password, password_file and password_env".into()),
        }
    }
}

/// The first line of a file.
pub fn password_in(file: &Path) -> Result<String, String> {
    let text = fs::read_to_string(file)
        .map_err(|error| format!("cannot read the password in {}: {error}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').lines().next().unwrap_or_default().into())
}

/// Shows no password.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}
