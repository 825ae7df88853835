//! Checks logins against the current contents of the users file.

use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrymq_jms::{Condition, Refusal};
use ferrymq_system::FileWatcher;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tracing::{info, warn};

use super::hash_scheduler::HashScheduler;
use super::throttle::{LoginThrottle, PendingFailure};
use super::{Error, PasswordHash, User, UserEntry, UserList, UserName};

/// The user name given to a client without a login, when a broker with users allows such clients.
const ANONYMOUS: &str = "anonymous";

/// Checks logins, and reloads the users file whenever it changes.
pub struct Authenticator {
    allow_anonymous: bool,
    loaded: Mutex<LoadedUsers>,
    pub(super) throttle: LoginThrottle,
    hash_scheduler: HashScheduler,
    /// The key for the fast password hashes that each [`User`] caches.
    secret: [u8; 32],
    revocations: Notify,
    /// Set once there are users. The broker never goes back to having none.
    users_added: SetOnce<()>,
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

/// The users as they were last read from the file.
struct LoadedUsers {
    file: Option<(PathBuf, FileWatcher)>,
    /// The unrestricted user that every client gets until a users file exists. Emptying or deleting
    /// the file later does not bring this user back.
    anyone: Option<Arc<User>>,
    seed: String,
    users: HashMap<String, Arc<User>>,
}

impl Authenticator {
    /// Creates an authenticator and reads `file`. Until that file exists, any client may do
    /// anything.
    pub fn new(file: Option<PathBuf>, allow_anonymous: bool) -> Result<Self, Error> {
        let file = file.map(|path| (path.clone(), FileWatcher::new([path])));
        let (seed, users) = Default::default();
        let mut loaded = LoadedUsers { file, anyone: Some(User::anyone()), seed, users };
        loaded.load(allow_anonymous)?;
        Ok(Self {
            allow_anonymous,
            users_added: SetOnce::new_with(loaded.anyone.is_none().then_some(())),
            loaded: loaded.into(),
            throttle: LoginThrottle::default(),
            hash_scheduler: HashScheduler::new(),
            secret: rand::random(),
            revocations: Notify::new(),
        })
    }

    /// Returns whether a users file exists, or has existed since the broker started.
    pub fn has_users(&self) -> bool {
        self.anyone().is_none()
    }

    /// Returns whether a client that has neither a password nor a certificate is refused.
    pub fn needs_login(&self) -> bool {
        !self.allow_anonymous && self.has_users()
    }

    /// Logs in a client that gives no user name, either by its certificate or as the anonymous
    /// user.
    pub fn admit(&self, peer: &PeerInfo) -> Result<Arc<User>, Refusal> {
        if let Some(anyone) = self.anyone() {
            return Ok(anyone);
        }
        peer.check_tls()?;
        let anonymous = || self.find(ANONYMOUS).filter(|_| self.allow_anonymous);
        let user = self.certificate_user(peer).or_else(anonymous);
        user.ok_or_else(|| {
            Condition::Forbidden.because(match &peer.certificate_name {
                Some(name) => format!("a login is needed: the certificate's {name:?} is no user"),
                None => "a login is needed".into(),
            })
        })
    }

    /// Logs in a client by name and password. A failure gives the same answer after the same time
    /// whether or not the user exists.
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
        let (user, hash) = self.look_up(name);
        let is_known = |user: &Arc<User>| {
            candidates.iter().any(|candidate| user.matches_cached_password(&self.secret, candidate))
        };
        let check_cache = || user.clone().filter(is_known);
        let failure = match self.throttle.attempt(peer.address, name, check_cache).await {
            Ok(user) => return Ok(user),
            Err(failure) => failure,
        };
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
        self.users_added.wait().await;
    }

    /// Waits until a reload may have revoked a user.
    pub async fn revocation(&self) {
        self.revocations.notified().await;
    }

    /// Reloads the users file if it has changed.
    pub fn refresh(&self) {
        let mut loaded = self.loaded.lock();
        if loaded.file.as_mut().is_some_and(|(_, file)| file.has_changed()) {
            match loaded.load(self.allow_anonymous) {
                Ok(()) => self.revocations.notify_one(),
                Err(error) => {
                    loaded.file.iter_mut().for_each(|(_, file)| file.retry_soon());
                    // Even an unreadable file shows that the operator wants logins.
                    loaded.anyone.take().inspect(|anyone| anyone.revoke());
                    self.revocations.notify_one();
                    warn!("keeping the previous users: {error}");
                }
            }
            if loaded.anyone.is_none() {
                let _ = self.users_added.set(());
            }
        }
    }

    /// Returns the unrestricted user if the broker has no users. Every login calls this first, and
    /// it reloads the file, so a change applies from the moment that it is written.
    pub(super) fn anyone(&self) -> Option<Arc<User>> {
        self.refresh();
        self.loaded.lock().anyone.clone()
    }

    /// Returns the user that the client's certificate names.
    pub(super) fn certificate_user(&self, peer: &PeerInfo) -> Option<Arc<User>> {
        self.find(peer.certificate_name.as_deref()?)
    }

    /// Returns the user and its password hash. An unknown name or a user without a password gets a
    /// decoy hash.
    pub(super) fn look_up(&self, name: &str) -> (Option<Arc<User>>, PasswordHash) {
        let (user, decoy) = (self.find(name), PasswordHash::decoy(&self.loaded.lock().seed, name));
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
        failure.mark_failed().await;
        Condition::Forbidden.because("the user or the password is wrong")
    }

    fn find(&self, name: &str) -> Option<Arc<User>> {
        self.loaded.lock().users.get(name).cloned()
    }
}

impl LoadedUsers {
    /// Reads the file, and revokes each user who was removed, lost a permission or has a new
    /// password.
    fn load(&mut self, allow_anonymous: bool) -> Result<(), Error> {
        let Some((path, _)) = &self.file else { return Ok(()) };
        let Some(list) = UserList::read(path)? else {
            let missing = Error::Io(path.clone(), std::io::ErrorKind::NotFound.into());
            return self.anyone.as_ref().map(drop).ok_or(missing);
        };
        let (seed, mut users) = (list.seed(), list.users);
        info!(users = users.len(), file = ?path, "read the users");
        warn_if_shared(path);
        if allow_anonymous {
            users.entry(UserName(ANONYMOUS.into())).or_default();
        }
        let mut earlier = std::mem::take(&mut self.users);
        let mut renew = |name: &str, entry: UserEntry| match earlier.get(name) {
            Some(user) if user.try_extend(&entry) => {
                earlier.remove(name).expect("the user was just found")
            }
            _ => User::new(Some(name.into()), entry),
        };
        for (UserName(name), entry) in users {
            let user = renew(&name, entry);
            self.users.insert(name, user);
        }
        earlier.into_values().chain(self.anyone.take()).for_each(|user| user.revoke());
        self.seed = seed;
        Ok(())
    }
}

fn warn_if_shared(path: &Path) {
    if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o077 != 0) {
        warn!(file = ?path, "others than its owner have access to the users; chmod 600 it");
    }
}
