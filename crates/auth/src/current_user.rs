//! Finds the permissions for work that the broker does later, on behalf of a user.

use std::sync::Arc;

use super::{Authenticator, User};

impl Authenticator {
    /// Returns the user who has this name now, or the unrestricted user if the broker has no users.
    /// This is no login, so the name must come from an earlier one.
    pub fn current_user(&self, name: &str) -> Option<Arc<User>> {
        self.anyone().or_else(|| self.look_up(name).0)
    }
}
