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
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{info, warn};

use crate::local::Local;
use crate::types::{GroupId, LogId, NodeId, Vote};
use crate::wire::{self, ANSWER_TIME, Link, Purpose, within};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// How many different errors are logged for one time during which a replica does not answer.
const MAX_LOGGED_ERRORS: usize = 8;

/// Producers stop a little before a disk has no headroom at all.
const FULL_BELOW: u64 = 4 << 20;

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
    /// This is `None` while it is fetching segments.
    pub(crate) headroom: Option<Headroom>,
    pub(crate) has_users: bool,
    /// The group's members, if it is a leader that a majority answers.
    pub(crate) members: Option<BTreeSet<NodeId>>,
    /// Its vote, if it is a leader that no majority answers.
    pub(crate) isolated: Option<Vote>,
}

/// A measurement of a replica's disk.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Headroom {
    /// The space beyond what must stay free.
    pub(crate) bytes: u64,
    /// The entries after this one had yet to take their space.
    pub(crate) applied: Option<LogId>,
}

#[derive(Default)]
pub(crate) struct Peers(Mutex<BTreeMap<HostPort, Poller>>);

/// The task that asks one replica, and ends when this is dropped.
struct Poller {
    contact: Arc<Mutex<Option<Contact>>>,
    _task: DropGuard,
}

/// A time during which a replica answers.
struct Contact {
    status: PeerStatus,
    lost: CancellationToken,
}

impl PeerStatus {
    fn is_disk_full(&self) -> bool {
        self.headroom.is_some_and(|headroom| headroom.bytes < FULL_BELOW)
    }

    /// Returns whether this replica could become a member of `group` without losing data.
    pub(crate) fn may_join(&self, group: Option<GroupId>) -> bool {
        !self.has_own_journal && (self.group.is_none() || self.group == group)
    }
}

impl Peers {
    /// Asks exactly these replicas from now on.
    pub(crate) fn watch(&self, local: &Arc<Local>, mut addresses: BTreeSet<HostPort>) {
        addresses.remove(&local.address);
        let mut pollers = self.0.lock();
        pollers.retain(|address, _| addresses.contains(address));
        for address in addresses {
            pollers.entry(address.clone()).or_insert_with(|| {
                let (token, contact) = (local.stopping.child_token(), Arc::default());
                let poll = poll(Arc::clone(local), address, Arc::clone(&contact), token.clone());
                tasks::spawn(token.clone().run_until_cancelled_owned(poll));
                Poller { contact, _task: token.drop_guard() }
            });
        }
    }

    /// Returns a replica's status, unless it did not answer when it was last asked.
    pub(crate) fn status(&self, address: &HostPort) -> Option<PeerStatus> {
        self.0.lock().get(address)?.status()
    }

    /// Returns the status of every replica that answers.
    pub(crate) fn statuses(&self) -> Vec<PeerStatus> {
        self.0.lock().values().filter_map(Poller::status).collect()
    }

    /// If a replica answers, returns a token that is cancelled when it stops or is no longer asked.
    pub(crate) fn lost(&self, address: &HostPort) -> Option<CancellationToken> {
        Some(self.0.lock().get(address)?.contact.lock().as_ref()?.lost.clone())
    }
}

impl Poller {
    fn status(&self) -> Option<PeerStatus> {
        Some(self.contact.lock().as_ref()?.status.clone())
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

async fn poll(
    local: Arc<Local>,
    replica: HostPort,
    contact: Arc<Mutex<Option<Contact>>>,
    task: CancellationToken,
) {
    let (mut link, mut logged_errors) = (None, BTreeSet::new());
    loop {
        let was_connected = link.is_some();
        match ask(&local, &replica, &mut link).await {
            Ok(status) => {
                let mut contact = contact.lock();
                let was_full =
                    contact.as_ref().is_some_and(|contact| contact.status.is_disk_full());
                if status.is_disk_full() && !was_full {
                    warn!(%replica, "the disk of a replica is at disk_free, which makes producers wait");
                }
                let lost = contact.take().map(|contact| contact.lost).unwrap_or_else(|| {
                    info!(%replica, "reached a replica");
                    task.child_token()
                });
                *contact = Some(Contact { status, lost });
                logged_errors.clear();
            }
            // The replica may have been restarted, and have new clients already.
            Err(error) if was_connected && error.kind() != io::ErrorKind::TimedOut => continue,
            Err(error) => {
                contact.lock().take().inspect(|contact| contact.lost.cancel());
                if logged_errors.len() < MAX_LOGGED_ERRORS
                    && logged_errors.insert(error.to_string())
                {
                    warn!(%replica, "cannot reach a replica: {error}");
                }
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}
