//! An authenticated user, and the permission checks on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ferrymq_jms::{Address, Condition, Destination, Refusal, Target};
use parking_lot::RwLock;
use subtle::ConstantTimeEq;

use super::password::sign;
use super::{PasswordHash, Permission, Permissions};

/// An authenticated user, whose permissions can only grow.
///
/// A user who loses a permission or gets a new password, or whose token expires, is revoked and has
/// to log in again. An action that was allowed once therefore never needs to be checked again.
pub struct User {
    /// `None` for the unrestricted user of a broker that has no users.
    name: Option<Arc<str>>,
    pub(super) password: Option<PasswordHash>,
    permissions: RwLock<Permissions>,
    is_revoked: AtomicBool,
    /// Whether an OIDC issuer or an LDAP directory vouched for the user.
    is_from_provider: bool,
    /// Whether the user was revoked because its token expired.
    has_expired: AtomicBool,
    /// A fast keyed hash of the password, cached once the slow hash has matched. It is never
    /// written to disk.
    cached_password: OnceLock<[u8; 32]>,
}

impl User {
    fn new(name: Option<Arc<str>>, permissions: Permissions) -> Self {
        let (password, is_revoked, has_expired, cached_password) = Default::default();
        Self {
            name,
            password,
            permissions: permissions.into(),
            is_revoked,
            is_from_provider: false,
            has_expired,
            cached_password,
        }
    }

    /// Creates a user of the users file.
    pub(super) fn local(
        name: &str,
        password: Option<PasswordHash>,
        permissions: Permissions,
    ) -> Arc<Self> {
        Arc::new(Self { password, ..Self::new(Some(name.into()), permissions) })
    }

    /// Creates a user whom a provider has vouched for.
    pub(super) fn from_provider(name: Arc<str>, permissions: Permissions) -> Arc<Self> {
        Arc::new(Self { is_from_provider: true, ..Self::new(Some(name), permissions) })
    }

    /// Returns a nameless user who may do anything, as every client of a broker without users may.
    pub fn anyone() -> Arc<Self> {
        let permissions = Permissions { admin: true, trusted: true, ..Permissions::default() };
        Arc::new(Self::new(None, permissions))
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

    /// Returns whether the user may read all figures, as a monitor or an administrator may.
    pub fn is_monitor(&self) -> bool {
        self.is_admin() || (self.permissions.read().monitor && !self.is_revoked())
    }

    /// Refuses unless the user is a monitor or an administrator.
    pub fn require_monitor(&self) -> Result<(), Refusal> {
        let refusal =
            || Condition::Forbidden.because("only an administrator or a monitor may do that");
        self.is_monitor().then_some(()).ok_or_else(refusal)
    }

    /// Returns whether the user may forward messages with another user's `JMSXUserID`.
    pub fn is_trusted(&self) -> bool {
        self.permissions.read().trusted && !self.is_revoked()
    }

    /// Returns whether the user has been revoked and must log in again.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::SeqCst)
    }

    /// Returns what to tell the user's clients, if the user has been revoked.
    pub fn revocation(&self) -> Option<Refusal> {
        let reason = || match self.name() {
            Some(name) if self.has_expired.load(Ordering::SeqCst) => {
                format!("the token of the user {name:?} has expired")
            }
            Some(name) => {
                format!("the user {name:?} was removed, or has a new password or fewer permissions")
            }
            None => "a login is needed from now on".into(),
        };
        self.is_revoked().then(|| Condition::Forbidden.because(reason()))
    }

    /// Returns whether this user may finish what `earlier` began. That is so for the same login, and
    /// for a provider's user who has logged in again, as with a new token, and has lost nothing.
    pub fn continues(&self, earlier: &Self) -> bool {
        let has_lost_nothing = || {
            let earlier = earlier.permissions.read().clone();
            self.permissions.read().is_superset_of(&earlier)
        };
        let are_from_provider = self.is_from_provider && earlier.is_from_provider;
        std::ptr::eq(self, earlier)
            || (are_from_provider && self.name == earlier.name && has_lost_nothing())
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

    /// Adopts the permissions `next`, unless they lack a permission or `password` is a new one.
    /// Returns whether it did.
    pub(super) fn try_extend(&self, password: Option<&PasswordHash>, next: &Permissions) -> bool {
        let mut permissions = self.permissions.write();
        let grows = self.password.as_ref() == password && next.is_superset_of(&permissions);
        if grows {
            permissions.clone_from(next);
        }
        grows
    }

    pub(super) fn revoke(&self) {
        self.is_revoked.store(true, Ordering::SeqCst);
    }

    pub(super) fn expire(&self) {
        self.has_expired.store(true, Ordering::SeqCst);
        self.revoke();
    }

    pub(super) fn cache_password(&self, secret: &[u8], password: &str) {
        self.cached_password.get_or_init(|| sign(secret, password.as_bytes()));
    }

    pub(super) fn matches_cached_password(&self, secret: &[u8], password: &str) -> bool {
        let tried = sign(secret, password.as_bytes());
        self.cached_password.get().is_some_and(|known| known.ct_eq(&tried).into())
    }
}
