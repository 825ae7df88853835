//! Keeps asking the other replicas for their status, which tells what Raft does not: who is at an
//! address now, whether it has data, and how much disk space it has.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_net::HostPort;
use ferrymq_system::tasks;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_util::sync::DropGuard;
use tracing::{info, warn};

use crate::node::Local;
use crate::types::{GroupId, NodeId, Vote};
use crate::wire::{self, ANSWER_TIME, Link, Purpose, within};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// What a replica says about itself.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PeerStatus {
    pub(crate) id: NodeId,
    /// Its own `--replica`.
    pub(crate) address: HostPort,
    /// Its own `--replicas`.
    pub(crate) listed: BTreeSet<HostPort>,
    pub(crate) group: Option<GroupId>,
    pub(crate) has_own_journal: bool,
    pub(crate) has_leftovers: bool,
    pub(crate) headroom: u64,
    /// Its vote, if it is a leader that no majority answers.
    pub(crate) isolated: Option<Vote>,
}

/// The last status of each replica, or why there is none.
type Answers = Mutex<BTreeMap<HostPort, Result<PeerStatus, String>>>;

#[derive(Default)]
pub(crate) struct Peers {
    answers: Arc<Answers>,
    /// Dropping a guard ends the task that asks that replica.
    pollers: Mutex<BTreeMap<HostPort, DropGuard>>,
}

impl PeerStatus {
    /// Returns whether this replica could become a member of `group` without losing data.
    pub(crate) fn may_join(&self, group: Option<GroupId>) -> bool {
        !self.has_own_journal && (self.group.is_none() || self.group == group)
    }
}

impl Peers {
    /// Asks exactly these replicas from now on.
    pub(crate) fn watch(&self, local: &Arc<Local>, mut addresses: BTreeSet<HostPort>) {
        addresses.remove(&local.address);
        let mut pollers = self.pollers.lock();
        pollers.retain(|address, _| addresses.contains(address));
        self.answers.lock().retain(|address, _| addresses.contains(address));
        for address in addresses {
            pollers.entry(address.clone()).or_insert_with(|| {
                let token = local.stopping.child_token();
                let poll = poll(Arc::clone(local), address, Arc::clone(&self.answers));
                tasks::spawn(token.clone().run_until_cancelled_owned(poll));
                token.drop_guard()
            });
        }
    }

    /// Returns a replica's status, unless it did not answer when it was last asked.
    pub(crate) fn status(&self, address: &HostPort) -> Option<PeerStatus> {
        self.answers.lock().get(address)?.clone().ok()
    }

    /// Returns the status of every replica that answers.
    pub(crate) fn statuses(&self) -> Vec<PeerStatus> {
        self.answers.lock().values().flatten().cloned().collect()
    }
}

/// Asks a replica for its status. `link` keeps the connection for the next time.
pub(crate) async fn ask(
    local: &Local,
    address: &HostPort,
    link: &mut Option<Link>,
) -> io::Result<PeerStatus> {
    let mut open = match link.take() {
        Some(open) => open,
        None => local.connect(address, None, Purpose::Status).await?,
    };
    wire::send(&mut open, &(), &[]).await?;
    let (status, _) = within(ANSWER_TIME, wire::receive::<PeerStatus>(&mut open)).await?;
    if status.address != *address {
        return Err(io::Error::other(format!("its --replica is {}", status.address)));
    }
    *link = Some(open);
    Ok(status)
}

async fn poll(local: Arc<Local>, replica: HostPort, answers: Arc<Answers>) {
    let mut link = None;
    loop {
        let answer = ask(&local, &replica, &mut link).await.map_err(|error| error.to_string());
        let previous = answers.lock().insert(replica.clone(), answer.clone());
        match (answer, previous) {
            (Ok(_), Some(Ok(_))) => {}
            (Ok(_), _) => info!(%replica, "reached a replica"),
            (Err(error), Some(Err(previous))) if error == previous => {}
            (Err(error), _) => warn!(%replica, "cannot reach a replica: {error}"),
        }
        sleep(POLL_INTERVAL).await;
    }
}
