//! Checks logins against the current contents of the users file.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::FileWatcher;
use tracing::warn;

use super::first_admin::FirstAdmin;
use super::login_scheduler::LoginScheduler;
use super::provider::is_token;
use super::throttle::{LoginThrottle, PendingFailure};
use super::users_file::{ANONYMOUS, MAX_CHECK_AGE, UsersFile};
use super::{Error, PasswordHash, User};

/// Checks logins, and reloads the users file whenever it changes.
///
/// The methods that are not `async` answer from the users as they were last read. Call
/// [`Self::refresh`] or [`Self::refresh_if_stale`] before them to see a recent change.
pub struct Authenticator {
    pub(super) file: FileWatcher<UsersFile>,
    pub(super) throttle: LoginThrottle,
    /// Allows one hash at a time, which leaves the other cores free for messages.
    hash_scheduler: LoginScheduler,
    pub(super) failed_logins: AtomicU64,
    /// The key for the fast password hashes that each [`User`] caches.
    secret: [u8; 32],
    /// The key from which the secrets of each single sign-on are derived.
    pub(super) sign_on_secret: [u8; 32],
}

/// What the transport knows about a client before the client logs in.
#[derive(Clone, Debug)]
pub struct PeerInfo {
    /// The client's IP address.
    pub address: IpAddr,
    /// The common name in the client's verified TLS certificate.
    pub certificate_name: Option<String>,
    /// Whether the client uses plain text from an address where a login requires TLS.
    pub lacks_tls: bool,
}

impl PeerInfo {
    /// Refuses a login on a connection that lacks TLS. A broker with no users and no certificate
    /// accepts such connections, and they may still be open when the first user is added.
    pub fn check_tls(&self) -> Result<(), Refusal> {
        let why = "TLS is needed now that the broker has users; its operator must give it a \
                   certificate (--tls-cert) or allow plain text (--plaintext always)";
        if self.lacks_tls { Err(Condition::Forbidden.because(why)) } else { Ok(()) }
    }
}

impl Authenticator {
    /// Creates an authenticator and reads `file`. Until that file exists, any client may do
    /// anything, unless the environment names a first administrator.
    pub fn new(file: Option<PathBuf>, allow_anonymous: bool) -> Result<Self, Error> {
        let first_admin = FirstAdmin::from_environment().map_err(Error::FirstAdmin)?;
        let password_file = first_admin.as_ref().and_then(FirstAdmin::password_file);
        let paths = file.iter().chain(password_file).cloned().collect();
        let open = || UsersFile::open(file, first_admin, allow_anonymous);
        Ok(Self {
            file: FileWatcher::new(paths, open, UsersFile::reload)?,
            throttle: LoginThrottle::default(),
            hash_scheduler: LoginScheduler::new(1),
            failed_logins: AtomicU64::new(0),
            secret: rand::random(),
            sign_on_secret: rand::random(),
        })
    }

    /// Returns how many logins have been refused since the broker started. That includes those that
    /// a provider could not check, and excludes clients that gave no credentials.
    pub fn failed_logins(&self) -> u64 {
        self.failed_logins.load(Ordering::Relaxed)
    }

    /// Returns whether there is a first administrator, or a users file has existed since the broker
    /// started.
    pub fn has_users(&self) -> bool {
        self.anyone().is_none()
    }

    /// Returns whether a client that has neither a password nor a certificate is refused.
    pub fn needs_login(&self) -> bool {
        !self.file.contents().allow_anonymous && self.has_users()
    }

    /// Logs in a client that gives no user name, either by its certificate or as the anonymous
    /// user.
    pub fn admit(&self, peer: &PeerInfo) -> Result<Arc<User>, Refusal> {
        if let Some(anyone) = self.anyone() {
            return Ok(anyone);
        }
        peer.check_tls()?;
        let anonymous = || self.find(ANONYMOUS).filter(|_| self.file.contents().allow_anonymous);
        let user = self.certificate_user(peer).or_else(anonymous);
        user.ok_or_else(|| {
            Condition::Forbidden.because(match &peer.certificate_name {
                Some(name) => format!("a login is needed: the certificate's {name:?} is no user"),
                None => "a login is needed".into(),
            })
        })
    }

    /// Logs in a client by name and password, where the password may be a token. A failure gives
    /// the same answer whether or not the user exists.
    pub async fn log_in(
        &self,
        peer: &PeerInfo,
        name: &str,
        password: &str,
    ) -> Result<Arc<User>, Refusal> {
        self.log_in_with_candidates(peer, name, vec![password.into()]).await
    }

    /// Like [`Self::log_in`], for a password that can be decoded in several ways. All candidates
    /// together count as one attempt.
    pub(super) async fn log_in_with_candidates(
        &self,
        peer: &PeerInfo,
        name: &str,
        candidates: Vec<String>,
    ) -> Result<Arc<User>, Refusal> {
        if let Some(anyone) = self.anyone() {
            return Ok(anyone);
        }
        peer.check_tls()?;
        // These futures are large, and every connection's task would have room for them.
        if self.accepts_tokens()
            && let Some(token) = candidates.iter().find(|candidate| is_token(candidate))
        {
            return Box::pin(self.log_in_with_token(peer, token)).await;
        }
        if let Some(directory) = self.directory_for(name) {
            return Box::pin(self.log_in_by_directory(&directory, peer, name, &candidates)).await;
        }
        let is_known = |user: &Arc<User>| {
            candidates.iter().any(|candidate| user.matches_cached_password(&self.secret, candidate))
        };
        let check_cache = || self.find(name).filter(is_known);
        let failure = match self.throttle.attempt(peer.address, name, check_cache).await {
            Ok(user) => return Ok(user),
            Err(failure) => failure,
        };
        // The user or the password may be newer than the last check, and a check costs far less than
        // the hash.
        self.refresh().await;
        let (user, hash) = self.look_up(name);
        let find_match = move || candidates.into_iter().find(|candidate| hash.matches(candidate));
        let Some((user, password)) =
            user.zip(self.hash_scheduler.run(peer.address, find_match).await)
        else {
            return Err(self.refuse(peer, name, failure).await);
        };
        user.cache_password(&self.secret, &password);
        failure.mark_succeeded();
        Ok(user)
    }

    /// Returns once [`Self::has_users`] is true.
    pub async fn wait_for_users(&self) {
        self.file.contents().users_added.wait().await;
    }

    /// Waits until a reload may have revoked a user.
    pub async fn revocation(&self) {
        self.file.contents().revocations.notified().await;
    }

    /// Reloads the users file if it has changed. If the file system does not answer within a
    /// second, the previous users remain.
    pub async fn refresh(&self) {
        self.file.refresh().await;
    }

    /// Like [`Self::refresh`], but may miss a change of the last 50 ms. This is for HTTP requests,
    /// which are too frequent to wait for a check each.
    pub async fn refresh_if_stale(&self) {
        self.file.refresh_if_older_than(MAX_CHECK_AGE).await;
    }

    /// Returns the unrestricted user if the broker has no users.
    pub(super) fn anyone(&self) -> Option<Arc<User>> {
        self.file.contents().loaded().anyone.clone()
    }

    /// Returns the user who has this name now, or the unrestricted user if the broker has no users.
    /// This is no login, so the name must come from an earlier one. A provider's user is known only
    /// while logged in.
    pub fn current_user(&self, name: &str) -> Option<Arc<User>> {
        let of_provider = || self.file.contents().provider_logins.latest(name);
        self.anyone().or_else(|| self.find(name)).or_else(of_provider)
    }

    /// Returns the user that the client's certificate names.
    pub(super) fn certificate_user(&self, peer: &PeerInfo) -> Option<Arc<User>> {
        self.find(peer.certificate_name.as_deref()?)
    }

    /// Returns whether the users file has a user of this name.
    pub fn has_user(&self, name: &str) -> bool {
        self.file.contents().loaded().users.contains_key(name)
    }

    /// Returns the user and its password hash. An unknown name or a user without a password gets a
    /// decoy hash.
    pub(super) fn look_up(&self, name: &str) -> (Option<Arc<User>>, PasswordHash) {
        let loaded = self.file.contents().loaded();
        let (user, decoy) =
            (loaded.users.get(name).cloned(), PasswordHash::decoy(&loaded.seed, name));
        let hash = user.as_ref().and_then(|user| user.password.clone());
        (user, hash.unwrap_or(decoy))
    }

    /// Logs a failed login, waits for the throttling delay, and returns the refusal.
    pub(super) async fn refuse(
        &self,
        from: &PeerInfo,
        name: &str,
        failure: PendingFailure<'_>,
    ) -> Refusal {
        // An unknown name is not logged, because it may be a password typed into the wrong field.
        let user = self.find(name).map_or("(unknown)", |_| name);
        warn!(peer = %from.address, user, "a login failed");
        self.failed_logins.fetch_add(1, Ordering::Relaxed);
        failure.mark_failed().await;
        Condition::Forbidden.because("the user or the password is wrong")
    }

    fn find(&self, name: &str) -> Option<Arc<User>> {
        self.file.contents().loaded().users.get(name).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{UserEntry, UserList};

    #[tokio::test]
    async fn only_refused_credentials_count_as_failed_logins() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("users.toml");
        let oidc = "[oidc]\nissuer = 'https://localhost'\naudience = 'a'\nroles = {}";
        std::fs::write(&path, oidc).unwrap();
        let ann = UserEntry { password: PasswordHash::new("right").ok(), ..Default::default() };
        UserList::edit(&path, |list| {
            list.users.insert("ann".parse().unwrap(), ann);
            Ok::<_, Error>(())
        })
        .unwrap();
        let authenticator = Authenticator::new(Some(path), false).unwrap();
        let address = [127, 0, 0, 1].into();
        let peer = PeerInfo { address, certificate_name: None, lacks_tls: false };

        assert!(authenticator.admit(&peer).is_err());
        assert!(authenticator.log_in(&peer, "ann", "right").await.is_ok());
        assert_eq!(authenticator.failed_logins(), 0);
        assert!(authenticator.log_in(&peer, "ann", "wrong").await.is_err());
        assert!(authenticator.log_in_with_token(&peer, "no token").await.is_err());
        assert_eq!(authenticator.failed_logins(), 2);
    }
}
