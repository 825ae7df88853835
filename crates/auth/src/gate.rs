//! Checks logins against the list as it is now.

use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrymq_jms::{Condition, Refusal};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tracing::{info, warn};

use super::hashing::Hashing;
use super::penalties::{LoginThrottle, Suspect};
use super::{Entry, Error, PasswordHash, User, UserList, UserName};
use ferrymq_system::Watched;

/// The user that a client with no login is, if those are allowed beside users.
const ANONYMOUS: &str = "anonymous";

pub struct Authenticator {
    allow_anonymous: bool,
    roster: Mutex<BrokerRegistry>,
    pub(super) penalties: LoginThrottle,
    hashing: Hashing,
    /// Keys the quick hashes.
    secret: [u8; 32],
    revocations: Notify,
    /// Set once there are users. The broker never goes back to having none.
    secured: SetOnce<()>,
}

/// What is known of a client before it says anything.
#[derive(Clone, Debug)]
pub struct PeerInfo {
    pub address: IpAddr,
    /// The common name in its verified certificate.
    pub certified_as: Option<String>,
    /// Set if it has no TLS, and comes from where a login needs TLS.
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

struct BrokerRegistry {
    file: Option<(PathBuf, Watched)>,
    /// Set until there is a list. An emptied or deleted one never opens the broker again.
    anyone: Option<Arc<User>>,
    seed: String,
    users: HashMap<String, Arc<User>>,
}

impl Authenticator {
    /// Anyone may do anything until there is a `file`.
    pub fn new(file: Option<PathBuf>, allow_anonymous: bool) -> Result<Self, Error> {
        let file = file.map(|path| (path.clone(), Watched::new([path])));
        let (seed, users) = Default::default();
        let mut roster = BrokerRegistry { file, anyone: Some(User::anyone()), seed, users };
        roster.load(allow_anonymous)?;
        Ok(Self {
            allow_anonymous,
            secured: SetOnce::new_with(roster.anyone.is_none().then_some(())),
            roster: roster.into(),
            penalties: LoginThrottle::default(),
            hashing: Hashing::new(),
            secret: rand::random(),
            revocations: Notify::new(),
        })
    }

    pub fn has_users(&self) -> bool {
        self.anyone().is_none()
    }

    /// Whether a client with no password or certificate is refused.
    pub fn needs_login(&self) -> bool {
        !self.allow_anonymous && self.has_users()
    }

    /// Admits a client that gives no name: by its certificate, or as anonymous.
    pub fn admit(&self, visitor: &PeerInfo) -> Result<Arc<User>, Refusal> {
        if let Some(anyone) = self.anyone() {
            return Ok(anyone);
        }
        visitor.check_tls()?;
        let anonymous = || self.find(ANONYMOUS).filter(|_| self.allow_anonymous);
        let user = self.certified(visitor).or_else(anonymous);
        user.ok_or_else(|| {
            Condition::Forbidden.because(match &visitor.certified_as {
                Some(name) => format!("a login is needed: the certificate's {name:?} is no user"),
                None => "a login is needed".into(),
            })
        })
    }

    /// Admits a client by name and password. The answer, and the time that it takes, are the same
    /// whether or not there is such a user.
    pub async fn log_in(
        &self,
        visitor: &PeerInfo,
        name: &str,
        password: &str,
    ) -> Result<Arc<User>, Refusal> {
        self.log_in_with_any(visitor, name, vec![password.into()]).await
    }

    /// The same, for a password that can be read in several ways. They count as one attempt.
    pub(super) async fn log_in_with_any(
        &self,
        visitor: &PeerInfo,
        name: &str,
        readings: Vec<String>,
    ) -> Result<Arc<User>, Refusal> {
        if let Some(anyone) = self.anyone() {
            return Ok(anyone);
        }
        visitor.check_tls()?;
        let (user, hash) = self.look_up(name);
        let is_known =
            |user: &Arc<User>| readings.iter().any(|it| user.recognizes(&self.secret, it));
        let recognized = || user.clone().filter(is_known);
        let suspect = match self.penalties.attempt(visitor.address, name, recognized).await {
            Ok(user) => return Ok(user),
            Err(suspect) => suspect,
        };
        let fitting = move || readings.into_iter().find(|reading| hash.fits(reading));
        let Some((user, password)) = user.zip(self.hashing.run(visitor.address, fitting).await)
        else {
            return Err(self.refuse(visitor, name, suspect).await);
        };
        user.remember(&self.secret, &password);
        suspect.forgive();
        Ok(user)
    }

    /// Returns once [`Self::has_users`] is true.
    pub async fn wait_for_users(&self) {
        self.secured.wait().await;
    }

    /// Returns when some user has been revoked.
    pub async fn revocation(&self) {
        self.revocations.notified().await;
    }

    /// Reads the list again if it has changed.
    pub fn refresh(&self) {
        let mut roster = self.roster.lock();
        if roster.file.as_mut().is_some_and(|(_, file)| file.has_changed()) {
            match roster.load(self.allow_anonymous) {
                Ok(()) => self.revocations.notify_one(),
                Err(error) => {
                    roster.file.iter_mut().for_each(|(_, file)| file.retry_soon());
                    // Somebody meant there to be users.
                    roster.anyone.take().inspect(|anyone| anyone.revoke());
                    self.revocations.notify_one();
                    warn!("keeping the previous users: {error}");
                }
            }
            if roster.anyone.is_none() {
                let _ = self.secured.set(());
            }
        }
    }

    /// Whom every client is, while there are no users. Each login starts here, so a change of the
    /// list holds from the moment that it is written.
    pub(super) fn anyone(&self) -> Option<Arc<User>> {
        self.refresh();
        self.roster.lock().anyone.clone()
    }

    pub(super) fn certified(&self, visitor: &PeerInfo) -> Option<Arc<User>> {
        self.find(visitor.certified_as.as_deref()?)
    }

    /// The user, and a hash even if there is none.
    pub(super) fn look_up(&self, name: &str) -> (Option<Arc<User>>, PasswordHash) {
        let (user, decoy) = (self.find(name), PasswordHash::decoy(&self.roster.lock().seed, name));
        let hash = user.as_ref().and_then(|user| user.password.clone());
        (user, hash.unwrap_or(decoy))
    }

    pub(super) async fn refuse(
        &self,
        from: &PeerInfo,
        name: &str,
        suspect: Suspect<'_>,
    ) -> Refusal {
        // A name that is no user's may be a password in the wrong field.
        let user = self.find(name).map_or("(unknown)", |_| name);
        warn!(peer = %from.address, user, "a login failed");
        suspect.convict().await;
        Condition::Forbidden.because("the user or the password is wrong")
    }

    fn find(&self, name: &str) -> Option<Arc<User>> {
        self.roster.lock().users.get(name).cloned()
    }
}

impl BrokerRegistry {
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
        let mut renew = |name: &str, entry: Entry| match earlier.get(name) {
            Some(user) if user.grow_into(&entry) => earlier.remove(name).expect("it is there"),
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
