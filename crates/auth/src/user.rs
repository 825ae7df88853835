//! Someone who has logged in.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ferrymq_jms::{Address, Condition, Destination, Refusal, Target};
use parking_lot::RwLock;
use subtle::ConstantTimeEq;

use super::password::sign;
use super::{Entry, PasswordHash, Permission, Permissions};

/// One entry of the list, for as long as it only gains. A user who loses anything is revoked, and
/// has to log in again, so what has once been allowed need never be checked twice.
pub struct User {
    /// Missing while the broker has no users, and anyone may do anything.
    name: Option<Arc<str>>,
    pub(super) password: Option<PasswordHash>,
    rights: RwLock<Permissions>,
    is_revoked: AtomicBool,
    /// A quick hash of the password, once the slow one has agreed. It is never stored.
    known_password: OnceLock<[u8; 32]>,
}

impl User {
    pub(super) fn new(name: Option<Arc<str>>, Entry { password, rights }: Entry) -> Arc<Self> {
        let (is_revoked, known_password) = Default::default();
        Arc::new(Self { name, password, rights: rights.into(), is_revoked, known_password })
    }

    /// Whoever connects to a broker that has no users.
    pub fn anyone() -> Arc<Self> {
        let rights = Permissions { admin: true, trusted: true, ..Permissions::default() };
        Self::new(None, Entry { password: None, rights })
    }

    pub fn name(&self) -> Option<&Arc<str>> {
        self.name.as_ref()
    }

    pub fn is_admin(&self) -> bool {
        self.rights.read().admin && !self.is_revoked()
    }

    pub fn is_trusted(&self) -> bool {
        self.rights.read().trusted && !self.is_revoked()
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::SeqCst)
    }

    /// Whether the user has that permission on any name at all.
    pub fn has_somewhere(&self, permission: Permission) -> bool {
        self.is_admin() || !self.rights.read().grants(permission).is_empty()
    }

    pub fn check(&self, permission: Permission, on: &Destination) -> Result<(), Refusal> {
        self.check_target(permission, &Target { destination: on.clone(), subscription: None })
    }

    /// A temporary destination is guarded by its unguessable name and by its connection instead.
    pub fn may(&self, permission: Permission, on: &Target) -> bool {
        let Target { destination, subscription } = on;
        let is_allowed = (destination.kind().is_temporary() && permission != Permission::Manage)
            || self.rights.read().allow(permission, destination, subscription.as_deref());
        is_allowed && !self.is_revoked()
    }

    pub fn check_target(&self, permission: Permission, on: &Target) -> Result<(), Refusal> {
        if self.may(permission, on) {
            return Ok(());
        }
        let (name, on) = (self.name.as_deref().unwrap_or_default(), Address::from(on.clone()));
        Err(Condition::Forbidden
            .because(format!("the user {name:?} has no {permission} permission on {on}")))
    }

    /// Takes on a new entry, unless that takes something away.
    pub(super) fn grow_into(&self, entry: &Entry) -> bool {
        let mut rights = self.rights.write();
        let grows = self.password == entry.password && entry.rights.include(&rights);
        if grows {
            rights.clone_from(&entry.rights);
        }
        grows
    }

    pub(super) fn revoke(&self) {
        self.is_revoked.store(true, Ordering::SeqCst);
    }

    pub(super) fn remember(&self, secret: &[u8], password: &str) {
        self.known_password.get_or_init(|| sign(secret, password.as_bytes()));
    }

    pub(super) fn recognizes(&self, secret: &[u8], password: &str) -> bool {
        let tried = sign(secret, password.as_bytes());
        self.known_password.get().is_some_and(|known| known.ct_eq(&tried).into())
    }
}
