//! Presents a replica to the broker as a candidate, and a session as a term.
//!
//! The broker calls these from threads that may block, and they wait there for Raft's runtime.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_store::{
    self as store, BrokerRegistry, Candidate, ClockReading, LeaderLease, Storage, Term,
};
use ferrymq_system::tasks;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::Error;
use crate::node::{Node, TICK};
use crate::session::{self, Ended, Event, Session};
use crate::status::{Leadership, VOTER_LEASE};
use crate::storage::RaftStorage;
use crate::types::NodeId;

/// The leader's lease ends this much sooner than the voters', to allow for clock drift.
const CLOCK_DRIFT_MARGIN: Duration = Duration::from_millis(50);

/// A replica's part in the election.
pub(crate) struct RaftCandidate {
    pub(crate) node: Arc<Node>,
    pub(crate) runtime: Handle,
    /// The request to end the current term.
    pub(crate) resignation: Mutex<Arc<Resignation>>,
}

#[derive(Default)]
pub(crate) struct Resignation {
    token: CancellationToken,
    successor: Mutex<Option<NodeId>>,
}

struct RaftTerm {
    node: Arc<Node>,
    runtime: Handle,
    lease: Arc<LeaderLease>,
    resignation: Arc<Resignation>,
    ended: Ended,
    /// This is `None` once the storage has been opened.
    session: Mutex<Option<Session>>,
}

impl Resignation {
    /// Asks the broker to end its term, so that `successor` can take over.
    pub(crate) fn request(&self, successor: NodeId) {
        *self.successor.lock() = Some(successor);
        self.token.cancel();
    }
}

impl RaftCandidate {
    async fn begin_term(&self) -> Result<RaftTerm, Error> {
        let lease = Arc::new(LeaderLease::new(VOTER_LEASE - CLOCK_DRIFT_MARGIN));
        let resignation = Arc::new(Resignation::default());
        let (renewed, token) = (Arc::clone(&lease), resignation.token.clone());
        let on_event = move |event| match event {
            Event::Confirmed(sent) => {
                ClockReading::at(sent.into_std()).into_iter().for_each(|at| renewed.renew(at))
            }
            Event::Removed => token.cancel(),
        };
        let session = Session::begin(&self.node, on_event).await?;
        let ended = Arc::clone(&session.progress().ended);
        let (revoked, cause) = (Arc::clone(&lease), Arc::clone(&ended));
        tasks::spawn(async move {
            tokio::select! {
                cause = cause.wait() => revoked.revoke(cause),
                revocation = revoked.revoked() => drop(cause.set(revocation.into())),
            }
        });
        *self.resignation.lock() = Arc::clone(&resignation);
        let (node, runtime) = (Arc::clone(&self.node), self.runtime.clone());
        Ok(RaftTerm { node, runtime, lease, resignation, ended, session: Some(session).into() })
    }
}

impl Candidate for RaftCandidate {
    fn campaign(
        &self,
        stop: &CancellationToken,
        _: &dyn Fn(),
    ) -> Result<Box<dyn Term>, store::Error> {
        let campaign = async {
            let mut leadership = self.node.leadership.subscribe();
            loop {
                let _ = leadership.wait_for(|leadership| *leadership == Leadership::Own).await;
                match self.begin_term().await {
                    Ok(term) => return term,
                    Err(_) => session::hand_over(&self.node, None).await,
                }
                tokio::time::sleep(TICK).await;
            }
        };
        let term = self.runtime.block_on(stop.run_until_cancelled(campaign));
        Ok(Box::new(term.ok_or(Error::NotLeader("the broker is stopping".into()))?))
    }

    fn headroom(&self) -> Option<u64> {
        Some(self.node.least_headroom())
    }

    fn should_retry(&self, error: &store::Error) -> bool {
        matches!(error, store::Error::Replication(_))
    }
}

impl Term for RaftTerm {
    fn lease(&self) -> Arc<LeaderLease> {
        Arc::clone(&self.lease)
    }

    /// Every replica serves clients, so they need not learn of other addresses.
    fn registry(&self) -> BrokerRegistry {
        BrokerRegistry::default()
    }

    fn resignation(&self) -> CancellationToken {
        self.resignation.token.clone()
    }

    fn storage(&self) -> Result<Box<dyn Storage>, store::Error> {
        let session = self.session.lock().take().expect("a term's storage is opened once");
        Ok(Box::new(RaftStorage::new(Arc::clone(&self.node), self.runtime.clone(), session)))
    }
}

impl Drop for RaftTerm {
    fn drop(&mut self) {
        const RESIGNED: &str = "the broker has resigned";
        self.lease.revoke(RESIGNED);
        let _ = self.ended.set(RESIGNED.into());
        let (node, successor) = (Arc::clone(&self.node), *self.resignation.successor.lock());
        // A term may be dropped on a thread of the broker's runtime, where `block_on` would panic.
        let (done, wait) = std::sync::mpsc::channel::<()>();
        tasks::spawn_on(&self.runtime, async move {
            session::hand_over(&node, successor).await;
            drop(done);
        });
        let _ = wait.recv();
    }
}
