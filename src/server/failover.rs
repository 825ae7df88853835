//! Failover between brokers that share or replicate a store. A broker stands by until it is elected, serves
//! until it loses the leader lease, and then stands by again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_admin::BrokerState;
use ferrymq_store::{BrokerAddress, Candidate, Files, Term};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::listeners::Listeners;
use super::service::{RecoveredRouter, Service, Shared};
use super::{Error, ServerContext, blocking};
use crate::config::Config;

const RETRY_AFTER: Duration = Duration::from_millis(250);

/// A broker that is asked to resign serves for this much longer, to answer the operator who asked.
const RESIGN_AFTER: Duration = Duration::from_millis(100);

const STANDING_BY: &str = "standing by: another broker is active";
const STOPPING: &str = "the broker is stopping";

pub(super) struct Failover {
    context: ServerContext,
    candidate: Arc<dyn Candidate>,
    /// The data directory, of which only the scratch log is used.
    files: Files,
    listeners: Listeners,
    /// Has the service while it accepts connections.
    pub(super) serving: watch::Sender<Option<Arc<Shared>>>,
    /// `--forget-users` holds for the first term only, since another broker may add users later.
    may_forget_users: bool,
}

impl Failover {
    pub(super) fn new(
        context: ServerContext,
        candidate: Arc<dyn Candidate>,
        files: Files,
        listeners: Listeners,
    ) -> Self {
        let may_forget_users = context.config.forget_users;
        Self {
            context,
            candidate,
            files,
            listeners,
            serving: watch::Sender::default(),
            may_forget_users,
        }
    }

    /// Alternates between standby and active until `stop`, or until a failure that retrying cannot
    /// fix.
    pub(super) async fn run(mut self, stop: CancellationToken) -> Result<(), Error> {
        loop {
            let outcome = match self.stand_by(&stop).await {
                Ok((term, recovered)) => self.serve(term, recovered, &stop).await,
                // A standby holds no data, so an error while it stops does not matter.
                Err(_) if stop.is_cancelled() => Ok(()),
                Err(error) => Err(error),
            };
            match outcome {
                outcome if stop.is_cancelled() => return outcome,
                Err(Error::Store(error)) if self.candidate.should_retry(&error) => {
                    set_not_ready(&self.context, error);
                }
                Err(Error::LeadershipLost(cause)) => set_not_ready(&self.context, cause),
                outcome => outcome?,
            }
            stop.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
        }
    }

    /// Waits to be elected, and recovers the journal.
    async fn stand_by(
        &self,
        stop: &CancellationToken,
    ) -> Result<(Box<dyn Term>, RecoveredRouter), Error> {
        let (context, candidate, token) =
            (self.context.clone(), self.candidate.clone(), stop.clone());
        let stand_by = move || {
            info!("{STANDING_BY}");
            context.state.send_replace(BrokerState::NotReady(STANDING_BY.into()));
        };
        let term = blocking(move || candidate.campaign(&token, &stand_by)).await?;
        self.context.state.send_replace(BrokerState::NotReady("taking over".into()));

        let (config, scratch) = (Arc::clone(&self.context.config), self.files.scratch()?);
        let settings = self.context.current.get();
        let (lease, candidate) = (term.lease(), Arc::clone(&self.candidate));
        let recovery = blocking(move || {
            let elected = Some((candidate, term.lease()));
            let journal = term.storage()?;
            let recovered = RecoveredRouter::recover(&config, settings, scratch, journal, elected)?;
            Ok((term, recovered))
        });
        stop.run_until_cancelled(recovery).await.unwrap_or_else(|| {
            lease.revoke(STOPPING);
            Err(Error::LeadershipLost(STOPPING.into()))
        })
    }

    /// Serves until `stop`, or the end of the term.
    async fn serve(
        &mut self,
        term: Box<dyn Term>,
        recovered: RecoveredRouter,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let lease = term.lease();
        match stop.run_until_cancelled(lease.wait_until_valid()).await {
            Some(true) => {}
            Some(false) => return Err(Error::LeadershipLost(lease.revoked().await.into())),
            None => return Ok(()),
        }
        let listeners = self.listeners.open()?;
        let mut service = Service::start(&self.context, recovered, term.registry());
        let resignation = term.resignation();
        let resign = async {
            resignation.cancelled().await;
            tokio::time::sleep(RESIGN_AFTER).await;
            set_not_ready(&self.context, "handing over to another broker");
        };
        let serve = async {
            service.open(&self.context, listeners, self.may_forget_users).await?;
            self.may_forget_users = false;
            info!("active");
            self.serving.send_replace(Some(service.shared()));
            service.run_until(async { _ = stop.run_until_cancelled(resign).await }).await
        };
        let served = tokio::select! {
            // The revocation is checked first, because a write that fails after it does not know
            // the cause.
            biased;
            cause = lease.revoked() => Err(Error::LeadershipLost(cause.into())),
            served = serve => served,
        };
        self.serving.send_replace(None);
        if let Err(error) = &served {
            lease.revoke(error);
            set_not_ready(&self.context, error);
        }
        tokio::join!(service.shut_down(), blocking(|| drop(term)));
        served
    }
}

/// Sets the broker's state to not ready, and logs `reason` unless it is unchanged.
fn set_not_ready(context: &ServerContext, reason: impl ToString) {
    let reason = reason.to_string();
    let before = context.state.send_replace(BrokerState::NotReady(reason.clone()));
    if !matches!(before, BrokerState::NotReady(same) if same == reason) {
        warn!("{reason}");
    }
}

/// Returns the address that the active broker announces for this one. Clients replace their
/// configured addresses with it, so it is `None` unless it is known to work.
pub(super) fn announced_address(
    config: &Config,
    addresses: &[SocketAddr],
) -> Option<BrokerAddress> {
    let listener = addresses.first().filter(|address| !address.ip().is_unspecified());
    let listener = listener.filter(|_| config.tls.certificate.is_none());
    let advertised = config.advertise.clone().map(|advertised| (advertised.host, advertised.port));
    advertised.or(listener.map(|address| (address.ip().to_string(), address.port())))
}
