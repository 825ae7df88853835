//! A broker that shares a database with others: it stands by, serves, and stands by again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::listeners::Listeners;
use super::service::{Core, Service};
use super::{Error, ServerContext};
use crate::config::Config;
use ferrymq_admin::BrokerState;
use ferrymq_store::{BrokerAddress, Candidate, Files, SharedStore, Storage, Term};
use ferrymq_system::tasks::spawn_blocking;

const RETRY_AFTER: Duration = Duration::from_millis(250);

const STANDING_BY: &str = "standing by: another broker is active";
const STOPPING: &str = "the broker is stopping";

pub(super) struct Failover {
    site: ServerContext,
    candidate: Arc<dyn Candidate>,
    /// The data directory, of which only the scratch log is used.
    files: Files,
    listeners: Listeners,
    /// `--forget-users` holds for the first term only, since another broker may add users later.
    may_forget_users: bool,
}

impl Failover {
    pub(super) fn new(
        site: ServerContext,
        store: &dyn SharedStore,
        files: Files,
        listeners: Listeners,
    ) -> Self {
        if files.segments().is_ok_and(|segments| !segments.is_empty()) {
            let directory = site.config.data_dir().display();
            warn!("the journal in {directory} is not used; `ferrymq store export` can move it");
        }
        let candidate = store.candidate(contact(&site.config, &listeners.addresses()));
        let may_forget_users = site.config.forget_users;
        Self { site, candidate, files, listeners, may_forget_users }
    }

    /// Goes on until `stop`, or a failure that no waiting would mend.
    pub(super) async fn run(mut self, stop: CancellationToken) -> Result<(), Error> {
        loop {
            let outcome = match self.stand_by(&stop).await {
                Ok((term, core)) => self.serve(term, core, &stop).await,
                // There is nothing to lose yet.
                Err(_) if stop.is_cancelled() => Ok(()),
                Err(error) => Err(error),
            };
            match outcome {
                outcome if stop.is_cancelled() => return outcome,
                Err(Error::Store(error)) if self.candidate.should_retry(&error) => {
                    withdraw(&self.site, error);
                }
                Err(Error::Deposed(cause)) => withdraw(&self.site, cause),
                outcome => outcome?,
            }
            stop.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
        }
    }

    /// Waits to be elected, and recovers the journal.
    async fn stand_by(&self, stop: &CancellationToken) -> Result<(Box<dyn Term>, Core), Error> {
        let (site, candidate, token) = (self.site.clone(), self.candidate.clone(), stop.clone());
        let stand_by = move || {
            info!("{STANDING_BY}");
            site.standing.send_replace(BrokerState::NotReady(STANDING_BY.into()));
        };
        let term = blocking(move || candidate.campaign(&token, &stand_by)).await?;
        self.site.standing.send_replace(BrokerState::NotReady("taking over".into()));

        let (config, scratch) = (Arc::clone(&self.site.config), self.files.scratch()?);
        let lease = term.lease();
        let recovered = blocking(move || {
            let core = Core::recover(&config, scratch, term.storage()?, Some(term.lease()))?;
            Ok((term, core))
        });
        stop.run_until_cancelled(recovered).await.unwrap_or_else(|| {
            lease.revoke(STOPPING);
            Err(Error::Deposed(STOPPING.into()))
        })
    }

    /// Serves until `stop`, or the end of the term.
    async fn serve(
        &mut self,
        term: Box<dyn Term>,
        core: Core,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let lease = term.lease();
        match stop.run_until_cancelled(lease.held()).await {
            Some(true) => {}
            Some(false) => return Err(Error::Deposed(lease.revoked().await.into())),
            None => return Ok(()),
        }
        let listeners = self.listeners.open()?;
        let mut service = Service::start(&self.site, core, term.registry());
        let serve = async {
            service.open(&self.site, listeners, self.may_forget_users).await?;
            self.may_forget_users = false;
            info!("active");
            service.run_until(stop.cancelled()).await
        };
        let served = tokio::select! {
            // A write that fails after a revocation does not know the cause.
            biased;
            cause = lease.revoked() => Err(Error::Deposed(cause.into())),
            served = serve => served,
        };
        if let Err(error) = &served {
            lease.revoke(error);
            withdraw(&self.site, error);
        }
        tokio::join!(service.wind_up(), blocking(|| drop(term)));
        served
    }
}

/// Says why the broker is not serving, unless that is no news.
fn withdraw(site: &ServerContext, reason: impl ToString) {
    let reason = reason.to_string();
    let before = site.standing.send_replace(BrokerState::NotReady(reason.clone()));
    if !matches!(before, BrokerState::NotReady(same) if same == reason) {
        warn!("{reason}");
    }
}

/// Clients put this in place of the addresses that they were given, so none is better than a guess.
fn contact(config: &Config, addresses: &[SocketAddr]) -> Option<BrokerAddress> {
    let listener = addresses.first().filter(|it| !it.ip().is_unspecified());
    let listener = listener.filter(|_| config.tls.certificate.is_none());
    let advertised = config.advertise.clone().map(|it| (it.host, it.port));
    advertised.or(listener.map(|it| (it.ip().to_string(), it.port())))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.expect("it does not panic")
}
