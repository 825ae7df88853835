//! The settings that are current, and the service that follows them.
//!
//! They outlive any one router. A standby only keeps them, and the router that it recovers when it
//! takes over gets them, even if a reload happens during the recovery.

use std::sync::{Arc, Weak};

use ferrymq_router::Settings;
use ferrymq_system::clock;
use parking_lot::Mutex;

use crate::links::{Bridge, Links};
use crate::server::outbound::RunningBridges;
use crate::server::{Shared, blocking};

pub(in crate::server) struct CurrentSettings {
    settings: Mutex<Arc<Settings>>,
    links: Arc<Links>,
    /// This lock is held while settings are applied, so that a service misses none.
    attached: tokio::sync::Mutex<Option<Attached>>,
}

/// The service that opened last, and what it has been given.
struct Attached {
    shared: Weak<Shared>,
    settings: Arc<Settings>,
    bridges: RunningBridges,
}

impl CurrentSettings {
    pub(in crate::server) fn new(settings: Settings, links: Arc<Links>) -> Self {
        Self { settings: Mutex::new(settings.into()), links, attached: None.into() }
    }

    pub(in crate::server) fn get(&self) -> Arc<Settings> {
        Arc::clone(&self.settings.lock())
    }

    /// Makes a new service, whose router was created with `settings`, follow the current settings.
    /// This creates the declared destinations and starts the bridges.
    pub(in crate::server) async fn attach(&self, shared: &Arc<Shared>, settings: Arc<Settings>) {
        let mut attached = self.attached.lock().await;
        if Arc::ptr_eq(&settings, &self.get()) {
            shared.router.create_declared(&settings, clock::Now::read());
        }
        let (shared, bridges) = (Arc::downgrade(shared), RunningBridges::default());
        self.apply(attached.insert(Attached { shared, settings, bridges })).await;
    }

    /// Replaces the settings and the bridges, and returns once a running service has them.
    pub(super) async fn replace(&self, settings: Settings, bridges: Vec<Arc<Bridge>>) {
        let mut attached = self.attached.lock().await;
        *self.settings.lock() = settings.into();
        *self.links.bridges.lock() = bridges;
        if let Some(attached) = &mut *attached {
            self.apply(attached).await;
        }
    }

    async fn apply(&self, attached: &mut Attached) {
        let Some(shared) = attached.shared.upgrade() else { return };
        // A service that stops waits for the token before it closes its journal.
        let token = shared.tasks.token();
        if shared.stopping.is_cancelled() {
            return;
        }
        let settings = self.get();
        if !Arc::ptr_eq(&attached.settings, &settings) {
            attached.settings = Arc::clone(&settings);
            let (shared, token) = (Arc::clone(&shared), token.clone());
            let reconfigure = move || {
                let _token = token;
                shared.reconfigure(&settings);
            };
            blocking(reconfigure).await;
        }
        let bridges = self.links.bridges.lock().clone();
        attached.bridges.follow(&bridges, &shared).await;
    }
}
