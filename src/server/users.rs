//! Keeps the journal and the open connections consistent with the users file.
//!
//! The file is not part of the journal, so a restore, a repair or a failover can lose it. A broker
//! with users therefore marks its journal, and a broker without users refuses a marked journal.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_auth::Authenticator;
use ferrymq_router::{Quota, Router};
use tracing::warn;

use super::Error;
use crate::config::Config;

/// How often the users file and the tokens' expiry are checked. Each login checks the file too.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Refuses a marked journal if there are no users, unless `may_forget` is set. Otherwise it updates
/// the marker to say whether there are users, and returns once that is durable.
pub(super) async fn reconcile(
    config: &Config,
    authenticator: &Authenticator,
    router: &Router,
    may_forget: bool,
) -> Result<(), Error> {
    authenticator.refresh().await;
    warn_of_unused_quotas(config, authenticator);
    match (authenticator.has_users(), router.has_had_users()) {
        (true, false) => router.record_users(true).await,
        (false, true) if may_forget => {
            router.record_users(false).await;
            warn!("the data no longer needs users: any client that can connect may do anything");
        }
        (false, true) => return Err(Error::UsersMissing(config.users_file())),
        (true, true) | (false, false) => {}
    }
    Ok(())
}

/// Warns of each quota that applies to nobody. That is no error, because users can be added later.
fn warn_of_unused_quotas(config: &Config, authenticator: &Authenticator) {
    for name in config.quotas.keys() {
        let applies = if name == Quota::EVERY_USER {
            authenticator.has_users()
        } else {
            authenticator.has_user(name) || authenticator.has_provider()
        };
        if !applies {
            warn!("the quota for {name:?} applies to nobody, because there is no such user");
        }
    }
}

/// Marks the journal when the first user is added to a running broker.
pub(super) async fn mark_when_added(authenticator: Arc<Authenticator>, router: Arc<Router>) {
    authenticator.wait_for_users().await;
    mark_if_added(&authenticator, &router).await;
}

/// Marks the journal if there are users by now.
pub(super) async fn mark_if_added(authenticator: &Authenticator, router: &Router) {
    authenticator.refresh().await;
    if !router.has_had_users() && authenticator.has_users() {
        router.record_users(true).await;
    }
}

/// Closes the connections of users who were removed, lost a permission or have a new password, and
/// of those whose token has expired.
pub(super) async fn disconnect_revoked(authenticator: Arc<Authenticator>, router: Arc<Router>) {
    loop {
        authenticator.expire_tokens();
        match tokio::time::timeout(CHECK_INTERVAL, authenticator.revocation()).await {
            Ok(()) => router.close_revoked_connections(),
            Err(_) => authenticator.refresh().await,
        }
    }
}
