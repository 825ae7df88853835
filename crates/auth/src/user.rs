//! An authenticated user, and the permission checks on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ferrymq_jms::{Address, Condition, Destination, Refusal, Target};
use parking_lot::RwLock;
use subtle::ConstantTimeEq;

use super::password::sign;
use super::{PasswordHash, Permission, Permissions, UserEntry};

/// An authenticated user, whose permissions can only grow.
///
/// A user who loses a permission or gets a new password is revoked, and has to log in again. An
/// action that was allowed once therefore never needs to be checked again.
pub struct User {
    /// `None` for the unrestricted user of a broker that has no users.
    name: Option<Arc<str>>,
    pub(super) password: Option<PasswordHash>,
    permissions: RwLock<Permissions>,
    is_revoked: AtomicBool,
    /// A fast keyed hash of the password, cached once the slow hash has matched. It is never
    /// written to disk.
    cached_password: OnceLock<[u8; 32]>,
}

impl User {
    pub(super) fn new(
        name: Option<Arc<str>>,
        UserEntry { password, permissions }: UserEntry,
    ) -> Arc<Self> {
        let (is_revoked, cached_password) = Default::default();
        Arc::new(Self {
            name,
            password,
            permissions: permissions.into(),
            is_revoked,
            cached_password,
        })
    }

    /// Returns a nameless user who may do anything, as every client of a broker without users may.
    pub fn anyone() -> Arc<Self> {
        let permissions = Permissions { admin: true, trusted: true, ..Permissions::default() };
        Self::new(None, UserEntry { password: None, permissions })
    }

    /// Returns the user's name, or `None` for [`Self::anyone`].
    pub fn name(&self) -> Option<&Arc<str>> {
        self.name.as_ref()
    }

    /// Returns whether the user is an administrator and has not been revoked.
    pub fn is_admin(&self) -> bool {
        self.permissions.read().admin && !self.is_revoked()
    }

    /// Refuses unless the user is an administrator.
    pub fn require_admin(&self) -> Result<(), Refusal> {
        let refusal = || Condition::Forbidden.because("only an administrator may do that");
        self.is_admin().then_some(()).ok_or_else(refusal)
    }

    /// Returns whether the user may forward messages with another user's `JMSXUserID`.
    pub fn is_trusted(&self) -> bool {
        self.permissions.read().trusted && !self.is_revoked()
    }

    /// Returns whether the user has been revoked and must log in again.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::SeqCst)
    }

    /// Returns whether the user has `permission` on at least one name.
    pub fn has_on_any_name(&self, permission: Permission) -> bool {
        self.is_admin() || !self.permissions.read().grants(permission).is_empty()
    }

    /// Returns a refusal unless the user has `permission` on the destination.
    pub fn check(&self, permission: Permission, on: &Destination) -> Result<(), Refusal> {
        self.check_target(permission, &Target { destination: on.clone(), subscription: None })
    }

    /// Returns whether the user has `permission` on the target. Sending to and consuming from a
    /// temporary destination need no grant, because its unguessable name and its owning connection
    /// protect it.
    pub fn may(&self, permission: Permission, on: &Target) -> bool {
        let Target { destination, subscription } = on;
        let is_allowed = (destination.kind().is_temporary() && permission != Permission::Manage)
            || self.permissions.read().allows(permission, destination, subscription.as_deref());
        is_allowed && !self.is_revoked()
    }

    /// Returns a refusal unless the user has `permission` on the target.
    pub fn check_target(&self, permission: Permission, on: &Target) -> Result<(), Refusal> {
        if self.may(permission, on) {
            return Ok(());
        }
        let (name, on) = (self.name.as_deref().unwrap_or_default(), Address::from(on.clone()));
        Err(Condition::Forbidden
            .because(format!("the user {name:?} has no {permission} permission on {on}")))
    }

    /// Adopts the permissions of `entry`, unless the entry removes a permission or changes the
    /// password. Returns whether it did.
    pub(super) fn try_extend(&self, entry: &UserEntry) -> bool {
        let mut permissions = self.permissions.write();
        let grows =
            self.password == entry.password && entry.permissions.is_superset_of(&permissions);
        if grows {
            permissions.clone_from(&entry.permissions);
        }
        grows
    }

    pub(super) fn revoke(&self) {
        self.is_revoked.store(true, Ordering::SeqCst);
    }

    pub(super) fn cache_password(&self, secret: &[u8], password: &str) {
        self.cached_password.get_or_init(|| sign(secret, password.as_bytes()));
    }

    pub(super) fn matches_cached_password(&self, secret: &[u8], password: &str) -> bool {
        let tried = sign(secret, password.as_bytes());
        self.cached_password.get().is_some_and(|known| known.ct_eq(&tried).into())
    }
}
