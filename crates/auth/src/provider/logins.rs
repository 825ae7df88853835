//! The users whom a provider has logged in, so that they can be revoked like those of the users file.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use jsonwebtoken::get_current_timestamp;
use parking_lot::Mutex;
use tracing::info;

use super::{Identity, Source};
use crate::user_list::with_roles;
use crate::users_file::{ANONYMOUS, LoadedUsers, UsersFile};
use crate::{Permissions, User};

/// How old the last sweep may be when a login is added.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Each login is held by a connection or a request, or was a moment ago, so the limits on those
/// bound this table.
#[derive(Default)]
pub(crate) struct ProviderLogins(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// Each user's logins, the oldest first. Logins differ in their groups or their expiry.
    by_name: HashMap<Arc<str>, Vec<(Identity, Arc<User>)>>,
    swept_at: Option<Instant>,
}

impl ProviderLogins {
    /// Returns the user for `identity`, or the reason why the users file does not allow it.
    pub(crate) fn admit(&self, identity: Identity, file: &UsersFile) -> Result<Arc<User>, String> {
        // The users are read under the lock, so that no reload can miss this login.
        let mut table = self.0.lock();
        let permissions = permissions(&identity, &file.loaded())?;
        // A standby has no timer that would sweep the table.
        if table.swept_at.is_none_or(|at| at.elapsed() >= SWEEP_INTERVAL) && table.sweep() {
            file.revocations.notify_one();
        }
        let logins = table.by_name.entry(Arc::clone(&identity.name)).or_default();
        if let Some((_, user)) = logins.iter().rfind(|(known, _)| *known == identity) {
            return Ok(Arc::clone(user));
        }
        let user = User::from_provider(Arc::clone(&identity.name), permissions);
        logins.push((identity, Arc::clone(&user)));
        Ok(user)
    }

    /// Returns the newest login of this name.
    pub(crate) fn latest(&self, name: &str) -> Option<Arc<User>> {
        self.0.lock().by_name.get(name)?.last().map(|(_, user)| Arc::clone(user))
    }

    /// Returns what the provider said about `user`, unless the user has been revoked.
    pub(crate) fn identity_of(&self, user: &Arc<User>) -> Option<Identity> {
        let table = self.0.lock();
        let mut logins = table.by_name.get(user.name()?)?.iter();
        logins.find(|(_, known)| Arc::ptr_eq(known, user)).map(|(identity, _)| identity.clone())
    }

    /// Gives each login its permissions under `next`, and revokes it if it loses any.
    pub(crate) fn review(&self, next: &LoadedUsers) {
        self.0.lock().retain(|identity, user| {
            let is_kept =
                permissions(identity, next).is_ok_and(|next| user.try_extend(None, &next));
            if !is_kept {
                user.revoke();
            }
            is_kept
        });
    }

    /// Revokes the users whose token has expired, and returns whether there were any.
    pub(super) fn sweep(&self) -> bool {
        self.0.lock().sweep()
    }
}

impl Table {
    /// Forgets the logins that nobody holds, and revokes those that have expired. Returns whether it
    /// revoked any.
    fn sweep(&mut self) -> bool {
        let (now, mut has_revoked) = (get_current_timestamp(), false);
        self.swept_at = Some(Instant::now());
        self.retain(|identity, user| {
            let is_held = Arc::strong_count(user) > 1;
            let has_expired = identity.expires.is_some_and(|at| at <= now);
            if is_held && has_expired {
                info!(user = &*identity.name, "a token has expired, so its connections are closed");
                user.expire();
                has_revoked = true;
            }
            is_held && !has_expired
        });
        has_revoked
    }

    fn retain(&mut self, mut keep: impl FnMut(&Identity, &Arc<User>) -> bool) {
        self.by_name.retain(|_, logins| {
            logins.retain(|(identity, user)| keep(identity, user));
            !logins.is_empty()
        });
    }
}

impl Identity {
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Returns whether a console session that began `age` ago may still rely on this identity.
    pub(crate) fn is_valid(&self, loaded: &LoadedUsers, age: Duration) -> bool {
        let is_current = match (&self.source, &loaded.providers.directory) {
            (Source::Directory(_), Some(directory)) => age < directory.settings.session_lifetime,
            _ => self.expires.is_some_and(|at| at > get_current_timestamp()),
        };
        is_current && permissions(self, loaded).is_ok()
    }
}

/// Returns the permissions of the roles that the groups of `identity` give.
fn permissions(identity: &Identity, loaded: &LoadedUsers) -> Result<Permissions, String> {
    let Identity { source, name, groups, .. } = identity;
    // Subscriptions, quotas and `JMSXUserID` go by name, so a provider may not use a local one.
    if loaded.users.contains_key(&**name) || **name == *ANONYMOUS {
        return Err(format!("the name {name:?} belongs to a user of the users file"));
    }
    let role_map = loaded.providers.role_map(source).ok_or("the provider has been removed")?;
    let mut roles = groups.iter().filter_map(|group| role_map.get(group)).flatten().peekable();
    roles.peek().ok_or_else(|| format!("the user {name:?} has no role on this broker"))?;
    Ok(with_roles(Permissions::default(), roles, &loaded.roles))
}
