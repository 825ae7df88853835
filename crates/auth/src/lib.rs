//! Authentication and authorization: who may connect, and what each user may do.
//!
//! The [`Authenticator`] checks each login against the [`UserList`], or with the OIDC issuer or the
//! LDAP directory that the list names, and returns a [`User`]. The router then checks that user's
//! [`Permissions`]. `docs/security.md` describes the threat model.

mod authenticator;
mod first_admin;
mod login_scheduler;
mod password;
mod permissions;
mod provider;
mod sasl;
mod sessions;
mod throttle;
mod user;
mod user_list;
mod users_file;

pub use authenticator::{Authenticator, PeerInfo};
pub use password::PasswordHash;
pub use permissions::{Grant, Permission, Permissions, check_wildcards};
pub use provider::{SignOnRequest, SignOnResponse};
pub use sasl::SaslExchange;
pub use sessions::{Activity, SessionLimits};
pub use throttle::throttle_key;
pub use user::User;
pub use user_list::{Error, UserEntry, UserList, UserName};
