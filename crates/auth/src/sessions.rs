//! The login sessions of the web console, which are kept in memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foldhash::HashMap;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};

use super::provider::Identity;
use super::users_file::LoadedUsers;
use super::{Authenticator, PasswordHash, PeerInfo, User};

/// With this many sessions, the table takes a few MiB.
const MAX_SESSIONS: usize = 10_000;
/// This limit keeps one user from displacing the sessions of the others.
const MAX_SESSIONS_PER_USER: usize = 32;

/// When a console session expires.
#[derive(Clone, Copy, Debug)]
pub struct SessionLimits {
    /// How long a session lasts after its user last did something.
    pub idle_time: Duration,
    /// How long a session lasts after the login.
    pub lifetime: Duration,
}

/// Whether a request extends its session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// The user made the request, so the idle time begins again.
    ByUser,
    /// A page made the request by itself.
    Background,
}

#[derive(Default)]
pub(super) struct Sessions(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The key is a hash of the session's id, so the time of a lookup says nothing about any id.
    sessions: HashMap<Key, Session>,
    limits: SessionLimits,
}

type Key = [u8; 32];

struct Session {
    subject: Subject,
    started_at: Instant,
    used_at: Instant,
}

/// Who has logged in. The [`User`] is looked up for each request, so that it has the permissions of
/// that moment.
#[derive(Clone)]
enum Subject {
    /// A user of the users file, with the password that the user had at the login.
    Local(Arc<str>, PasswordHash),
    Provider(Identity),
}

impl Default for SessionLimits {
    fn default() -> Self {
        Self { idle_time: Duration::from_hours(1), lifetime: Duration::from_hours(12) }
    }
}

impl Authenticator {
    /// Sets the limits of all console sessions, including those that have begun.
    pub fn set_session_limits(&self, limits: SessionLimits) {
        let mut table = self.file.contents().sessions.0.lock();
        // A longer limit must not bring back a session that has expired.
        table.forget_expired(Instant::now());
        table.limits = limits;
    }

    /// Begins a session for a user who has just logged in, and returns its secret id. Returns `None`
    /// if the user has been revoked since, or has no password.
    pub fn begin_session(&self, user: &Arc<User>) -> Option<String> {
        let file = self.file.contents();
        let subject = match &user.password {
            Some(password) => Subject::Local(Arc::clone(user.name()?), password.clone()),
            None => Subject::Provider(file.provider_logins.identity_of(user)?),
        };
        (!user.is_revoked()).then(|| file.sessions.0.lock().insert(subject, Instant::now()))
    }

    /// Returns the user of the session with this id, unless the session has ended.
    pub fn resume_session(&self, peer: &PeerInfo, id: &str, by: Activity) -> Option<Arc<User>> {
        peer.check_tls().ok()?;
        let (file, now) = (self.file.contents(), Instant::now());
        let (subject, age) = file.sessions.0.lock().touch(id, by, now)?;
        let loaded = file.loaded();
        let user = match subject {
            _ if !subject.is_valid(&loaded, age) => None,
            Subject::Local(name, _) => loaded.users.get(&*name).cloned(),
            Subject::Provider(identity) => file.provider_logins.admit(identity, file).ok(),
        };
        if user.is_none() {
            self.end_session(id);
        }
        user
    }

    /// Ends the session with this id, if there is one.
    pub fn end_session(&self, id: &str) {
        self.file.contents().sessions.0.lock().sessions.remove(&key(id));
    }
}

impl Sessions {
    /// Ends the sessions that `next` does not allow, so that an earlier version of the users file
    /// cannot bring them back.
    pub(super) fn review(&self, next: &LoadedUsers) {
        let sessions = &mut self.0.lock().sessions;
        sessions.retain(|_, session| session.subject.is_valid(next, session.started_at.elapsed()));
    }
}

impl Table {
    /// Adds a session and returns its id. At a limit, it displaces the session that was used least
    /// recently.
    fn insert(&mut self, subject: Subject, now: Instant) -> String {
        self.forget_expired(now);
        self.make_room(MAX_SESSIONS_PER_USER, |session| session.subject.name() == subject.name());
        self.make_room(MAX_SESSIONS, |_| true);
        // The thread's generator is a CSPRNG that the operating system seeds.
        let id = BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
        self.sessions.insert(key(&id), Session { subject, started_at: now, used_at: now });
        id
    }

    fn make_room(&mut self, limit: usize, counts: impl Fn(&Session) -> bool) {
        let counted = || self.sessions.iter().filter(|(_, session)| counts(session));
        if counted().count() >= limit
            && let Some((&oldest, _)) = counted().min_by_key(|(_, session)| session.used_at)
        {
            self.sessions.remove(&oldest);
        }
    }

    /// Returns the subject and the age of a session that has not expired.
    fn touch(&mut self, id: &str, by: Activity, now: Instant) -> Option<(Subject, Duration)> {
        let session = self.sessions.get_mut(&key(id))?;
        if session.has_expired(self.limits, now) {
            return None;
        }
        if by == Activity::ByUser {
            session.used_at = now;
        }
        Some((session.subject.clone(), now - session.started_at))
    }

    fn forget_expired(&mut self, now: Instant) {
        self.sessions.retain(|_, session| !session.has_expired(self.limits, now));
    }
}

impl Session {
    fn has_expired(&self, limits: SessionLimits, now: Instant) -> bool {
        now - self.used_at >= limits.idle_time || now - self.started_at >= limits.lifetime
    }
}

impl Subject {
    fn name(&self) -> &str {
        match self {
            Self::Local(name, _) => name,
            Self::Provider(identity) => identity.name(),
        }
    }

    /// Returns whether a login that is `age` old still holds under these users.
    fn is_valid(&self, loaded: &LoadedUsers, age: Duration) -> bool {
        match self {
            Self::Local(name, password) => {
                loaded.users.get(&**name).and_then(|user| user.password.as_ref()) == Some(password)
            }
            Self::Provider(identity) => identity.is_valid(loaded, age),
        }
    }
}

fn key(id: &str) -> Key {
    digest(&SHA256, id.as_bytes()).as_ref().try_into().expect("a SHA-256 digest has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(name: &str) -> Subject {
        Subject::Local(name.into(), PasswordHash::decoy("seed", name))
    }

    #[test]
    fn only_the_user_extends_a_session_and_only_within_its_lifetime() {
        let (mut table, start) = (Table::default(), Instant::now());
        let [watched, used] = [(); 2].map(|()| table.insert(subject("ann"), start));
        for minutes in 0..=13 * 60 {
            let now = start + Duration::from_mins(minutes);
            assert_eq!(table.touch(&watched, Activity::Background, now).is_some(), minutes < 60);
            assert_eq!(table.touch(&used, Activity::ByUser, now).is_some(), minutes < 12 * 60);
        }
    }

    #[test]
    fn a_user_who_keeps_logging_in_displaces_only_their_own_idlest_sessions() {
        let (mut table, mut now) = (Table::default(), Instant::now());
        let [of_bob, idle, used] =
            ["bob", "ann", "ann"].map(|name| table.insert(subject(name), now));
        for _ in 0..100 {
            now += Duration::from_secs(1);
            table.touch(&used, Activity::ByUser, now);
            table.insert(subject("ann"), now);
        }
        assert_eq!(table.sessions.len(), 1 + MAX_SESSIONS_PER_USER);
        let is_open = [of_bob, idle, used].map(|id| table.sessions.contains_key(&key(&id)));
        assert_eq!(is_open, [true, false, true]);
    }

    #[test]
    fn a_full_table_does_not_grow() {
        let (mut table, start) = (Table::default(), Instant::now());
        let (oldest, now) = (table.insert(subject("ann"), start), start + Duration::from_secs(1));
        for number in 1..MAX_SESSIONS {
            let name = number.to_string();
            let session = Session { subject: subject(&name), started_at: now, used_at: now };
            table.sessions.insert(key(&name), session);
        }
        let newest = table.insert(subject("bob"), now);
        assert_eq!(table.sessions.len(), MAX_SESSIONS);
        assert_eq!(
            [oldest, newest].map(|id| table.sessions.contains_key(&key(&id))),
            [false, true]
        );
    }
}
