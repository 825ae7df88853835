//! Validates a new version of the settings file, and applies all of it that can change while the
//! broker runs, or none.

use std::sync::Arc;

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
    /// The users whose quota on stored bytes needs a restart.
    uncounted: Vec<String>,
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

        // A new port is protected by the security that the broker has, not by what the file asks for.
        let (initial, has_users) = (&context.config, context.acceptor.authenticator.has_users());
        let endpoints = config.listeners.iter().map(|listener| &listener.address);
        let added = endpoints
            .filter(|added| previous.listeners.iter().all(|known| known.address != **added));
        initial.check_exposure_of(added, has_users)?;

        let (quotas, uncounted) = Quota::applicable(&initial.quotas, &config.quotas);
        let Settings { disk_free, journal_size, node, .. } = initial.for_router();
        let router = Settings { quotas, disk_free, journal_size, node, ..config.for_router() };
        let bridges = context.links.plan_bridges(&config.bridges, &router)?;
        Ok(Self { config, router, bridges, uncounted })
    }

    /// Applies the settings, unless a new port cannot be bound.
    pub(super) async fn apply(
        self,
        context: &ServerContext,
        listeners: &Listeners,
    ) -> Result<(Config, Unapplied), Error> {
        let (Self { config, router, bridges, uncounted }, initial) = (self, &context.config);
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
        needs_restart.extend(uncounted.iter().map(|user| format!("quotas.{user}.stored")));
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
