//! Validates a new version of the settings file, and applies all of it that can change while the
//! broker runs, or none.

use std::sync::Arc;

use ferrymq_admin::BrokerState;
use ferrymq_router::{Quota, Settings};
use tracing::info;

use crate::config::{Config, SettingsFile};
use crate::links::{Bridge, Peers};
use crate::server::listeners::Listeners;
use crate::server::{Error, ServerContext};

/// Settings that have passed every check but the binding of their ports.
pub(super) struct Prepared {
    config: Config,
    router: Settings,
    bridges: Vec<Arc<Bridge>>,
    /// The keys that are usually live, and whose new values need a restart.
    deferred: Vec<String>,
}

/// The keys that differ from those with which the broker started, and have no effect.
pub(super) struct Unapplied {
    pub(super) needs_restart: Vec<String>,
    pub(super) overridden: Vec<String>,
}

impl Prepared {
    /// Checks `config`, which is to follow `previous`. This reads files, and changes nothing.
    pub(super) fn new(
        context: &ServerContext,
        previous: &Config,
        config: Config,
    ) -> Result<Self, Error> {
        // A mistake in a key that needs a restart is better found now than by that restart.
        config.database()?;
        config.replication()?;
        config.tls.server_settings()?;
        Peers::check(&config.network)?;

        // A new port must be safe both with the security that the broker has, and with that which
        // the file asks for.
        let (initial, has_users) = (&context.config, context.acceptor.authenticator.has_users());
        let endpoints = config.listeners.iter().map(|listener| &listener.address);
        let added = endpoints
            .filter(|added| previous.listeners.iter().all(|known| known.address != **added));
        initial.check_exposure_of(added, has_users)?;
        config.check_exposure(has_users)?;

        let (quotas, uncounted) = Quota::applicable(&initial.quotas, &config.quotas);
        let mut deferred: Vec<_> =
            uncounted.iter().map(|user| format!("quotas.{user}.stored")).collect();
        let Settings { disk_free, journal_size, node, limits, .. } = initial.for_router();
        let mut router = Settings { quotas, disk_free, journal_size, node, ..config.for_router() };
        // Linked nodes have told each other their limits, and dead-letter what exceeds them.
        if router.node.is_some() && router.limits.message_size > limits.message_size {
            router.limits.message_size = limits.message_size;
            deferred.push("limits.message_size".into());
        }
        let state = context.state.borrow().clone();
        if let BrokerState::Active(active, _) = state {
            active.check_new_topics(&router).map_err(Error::Reconfigure)?;
        }
        let bridges = context.links.plan_bridges(&config.bridges, &router)?;
        Ok(Self { config, router, bridges, deferred })
    }

    /// Applies the settings, unless a new port cannot be bound.
    pub(super) async fn apply(
        self,
        context: &ServerContext,
        listeners: &Listeners,
    ) -> Result<(Config, Unapplied), Error> {
        let (Self { config, router, bridges, deferred }, initial) = (self, &context.config);
        let before = listeners.addresses();
        listeners.update(&config.listeners, initial.tls.certificate.is_some())?;
        let after = listeners.addresses();
        for address in before.iter().filter(|address| !after.contains(address)) {
            info!("no longer listening on {address}");
        }
        for address in after.iter().filter(|address| !before.contains(address)) {
            info!("listening on {address}");
        }
        config.limits.warn_if_lowered();
        context.acceptor.follow(&config);
        context.current.replace(router, bridges).await;

        let (overridden, mut needs_restart): (Vec<_>, _) =
            changes(initial, &config).into_iter().partition(|key| config.overridden.contains(key));
        needs_restart.retain(|key| !SettingsFile::is_live(key));
        needs_restart.extend(deferred);
        // Other brokers and clients are still told of an address that was chosen at the start.
        let is_announced = initial.advertise.is_none()
            && (initial.store.is_some()
                || initial.discovery.is_some()
                || initial.network.node.is_some());
        if is_announced && initial.listening.iter().any(|address| !after.contains(address)) {
            needs_restart.push("listener".into());
        }
        Ok((config, Unapplied { needs_restart, overridden }))
    }
}

/// Returns the keys whose values differ between the files of the two settings.
pub(super) fn changes(earlier: &Config, later: &Config) -> Vec<String> {
    let files = later.file.as_ref().zip(earlier.file.as_ref());
    files.map(|(later, earlier)| later.changes_since(earlier)).unwrap_or_default()
}
