//! The users of a running broker, and how a new version of their file replaces them.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tracing::{info, warn};

use super::first_admin::FirstAdmin;
use super::provider::{ProviderLogins, Providers};
use super::sessions::Sessions;
use super::user_list::{Roles, with_roles};
use super::{Error, User, UserList, UserName};

/// The user name given to a client without a login, when a broker with users allows such clients.
pub(super) const ANONYMOUS: &str = "anonymous";

/// How old the last check of the file may be when an HTTP request relies on it.
pub(super) const MAX_CHECK_AGE: Duration = Duration::from_millis(50);

/// The users file, as it was last read.
pub(super) struct UsersFile {
    path: Option<PathBuf>,
    first_admin: Option<FirstAdmin>,
    pub(super) allow_anonymous: bool,
    /// The lock is held only to clone or replace the pointer.
    loaded: Mutex<Arc<LoadedUsers>>,
    pub(super) provider_logins: ProviderLogins,
    pub(super) sessions: Sessions,
    pub(super) revocations: Notify,
    /// Set once there are users. The broker never goes back to having none.
    pub(super) users_added: SetOnce<()>,
}

/// One version of the users.
#[derive(Default)]
pub(super) struct LoadedUsers {
    /// The unrestricted user that every client gets until a users file exists. Emptying or deleting
    /// the file later does not bring this user back.
    pub(super) anyone: Option<Arc<User>>,
    /// Whether these users came from a file, and not only from the environment.
    has_file: bool,
    pub(super) seed: String,
    pub(super) users: HashMap<String, Arc<User>>,
    pub(super) roles: Roles,
    pub(super) providers: Providers,
}

impl UsersFile {
    /// Reads the file, if it exists.
    pub(super) fn open(
        path: Option<PathBuf>,
        first_admin: Option<FirstAdmin>,
        allow_anonymous: bool,
    ) -> Result<Self, Error> {
        let loaded = Arc::new(LoadedUsers { anyone: Some(User::anyone()), ..Default::default() });
        let (provider_logins, sessions, revocations, users_added) = Default::default();
        let file = Self {
            path,
            first_admin,
            allow_anonymous,
            loaded: loaded.into(),
            provider_logins,
            sessions,
            revocations,
            users_added,
        };
        file.load().map(|()| file)
    }

    pub(super) fn loaded(&self) -> Arc<LoadedUsers> {
        Arc::clone(&self.loaded.lock())
    }

    /// Reads the file again, and returns whether it could be used.
    pub(super) fn reload(&self) -> bool {
        let Err(error) = self.load() else { return true };
        if self.loaded().anyone.is_some() {
            // Even an unreadable file shows that the operator wants logins.
            self.replace(LoadedUsers::default());
        }
        warn!("keeping the previous users: {error}");
        false
    }

    fn load(&self) -> Result<(), Error> {
        let Some(path) = &self.path else { return Ok(()) };
        let (earlier, list) = (self.loaded(), UserList::read(path)?);
        let has_file = list.is_some();
        let mut list = match list {
            Some(list) => list,
            None if self.first_admin.is_some() && !earlier.has_file => UserList::default(),
            None if earlier.anyone.is_some() => return Ok(()),
            None => return Err(Error::Io(path.clone(), ErrorKind::NotFound.into())),
        };
        list.check_roles(path)?;
        if let Some(first_admin) = &self.first_admin {
            first_admin.add_to(&mut list, &earlier).map_err(Error::FirstAdmin)?;
        }
        let providers = Providers::new(&list, path, &earlier.providers)
            .map_err(|reason| Error::Settings(path.clone(), reason))?;
        let (seed, roles, mut entries) = (list.seed(), list.roles, list.users);
        if has_file {
            info!(users = entries.len(), file = ?path, "read the users");
            warn_if_shared(path);
        }
        if self.allow_anonymous {
            entries.entry(UserName(ANONYMOUS.into())).or_default();
        }
        let users = entries.into_iter().map(|(UserName(name), entry)| {
            let permissions = with_roles(entry.permissions, &entry.roles, &roles);
            let user = match earlier.users.get(&name) {
                Some(user) if user.try_extend(entry.password.as_ref(), &permissions) => {
                    Arc::clone(user)
                }
                _ => User::local(&name, entry.password, permissions),
            };
            (name, user)
        });
        let users = users.collect();
        self.replace(LoadedUsers { anyone: None, has_file, seed, users, roles, providers });
        Ok(())
    }

    /// Makes `next` the current users, and revokes each user who was removed, lost a permission or
    /// has a new password.
    fn replace(&self, next: LoadedUsers) {
        let next = Arc::new(next);
        let earlier = std::mem::replace(&mut *self.loaded.lock(), Arc::clone(&next));
        for (name, user) in &earlier.users {
            if !next.users.get(name).is_some_and(|kept| Arc::ptr_eq(kept, user)) {
                user.revoke();
            }
        }
        self.provider_logins.review(&next);
        self.sessions.review(&next);
        earlier.anyone.iter().for_each(|anyone| anyone.revoke());
        self.revocations.notify_one();
        let _ = self.users_added.set(());
    }
}

fn warn_if_shared(path: &Path) {
    if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o077 != 0) {
        warn!(file = ?path, "others than its owner have access to the users; chmod 600 it");
    }
}
