//! Who may connect, and what they may do.
//!
//! The [`Authenticator`] checks each login against the [`UserList`] and yields a [`User`], whose [`Permissions`]
//! the router consults. `docs/security.md` has the threat model.

mod gate;
mod hashing;
mod list;
mod password;
mod penalties;
mod rights;
mod sasl;
mod user;

pub use gate::{Authenticator, PeerInfo};
pub use list::{Entry, Error, UserList, UserName};
pub use password::PasswordHash;
pub use penalties::throttle_key;
pub use rights::{Grant, Permission, Permissions, check_wildcards};
pub use sasl::SaslExchange;
pub use user::User;
