//! Keeps the journal and the connections in step with the file of users.
//!
//! The file is no part of the journal, so a restore, a repair or a failover can leave it behind. A
//! broker with users therefore marks its journal, and a broker without users refuses a marked one.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::Error;
use crate::config::Config;
use ferrymq_auth::Authenticator;
use ferrymq_router::Router;

/// How soon a removed user is disconnected, if nobody logs in meanwhile.
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// Refuses a marked journal if there are no users, unless `may_forget`. Otherwise it makes the
/// marker say whether there are users, and returns once that is durable.
pub(super) async fn reconcile(
    config: &Config,
    gate: &Authenticator,
    router: &Router,
    may_forget: bool,
) -> Result<(), Error> {
    match (gate.has_users(), router.has_had_users()) {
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

/// Marks the journal when the first user is added to a running broker.
pub(super) async fn mark_when_added(gate: Arc<Authenticator>, router: Arc<Router>) {
    gate.wait_for_users().await;
    mark_if_added(&gate, &router).await;
}

/// Marks the journal if there are users by now.
pub(super) async fn mark_if_added(gate: &Authenticator, router: &Router) {
    if !router.has_had_users() && gate.has_users() {
        router.record_users(true).await;
    }
}

/// Closes the connections of users who have lost anything.
pub(super) async fn disconnect_revoked(gate: Arc<Authenticator>, router: Arc<Router>) {
    loop {
        match tokio::time::timeout(CHECK_EVERY, gate.revocation()).await {
            Ok(()) => router.close_revoked_connections(),
            Err(_) => gate.refresh(),
        }
    }
}
