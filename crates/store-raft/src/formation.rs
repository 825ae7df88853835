//! Forms a new group, and keeps a replica out of a group that its data is not from.
//!
//! A replica with an empty disk cannot tell a new group from one whose other replicas are down. So
//! a group is founded only when every listed replica answers that it is in none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use openraft::impls::leader_id_adv::LeaderId;
use tracing::{info, warn};

use crate::Error;
use crate::copy::FileKind;
use crate::local::Local;
use crate::manifest::Manifest;
use crate::node::Node;
use crate::peers::PeerStatus;
use crate::types::{LogId, Membership};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Returns once a group exists, which this replica may have founded.
pub(crate) async fn await_group(node: &Node) -> Result<(), Error> {
    let (local, mut has_warned) = (&node.local, false);
    while local.copy.snapshot().group.is_none() {
        let (own, mut all) = (node.peer_status(), node.peers.statuses());
        let has_data = |other: &&PeerStatus| other.group.is_some() || other.has_own_journal;
        if let Some(other) = all.iter().find(has_data).filter(|_| own.has_own_journal) {
            return Err(Error::OwnJournal(other.address.clone()));
        } else if own.group.is_some() || all.iter().any(|other| other.group.is_some()) {
            break;
        }
        all.push(own);
        if let Some(obstacle) = all.iter().find_map(|status| obstacle(local, status)) {
            if !std::mem::replace(&mut has_warned, true) {
                warn!("no new group can form, because {obstacle}");
            }
        } else if all.len() == local.listed.len() && founder(&all).id == local.id {
            found(local, all).await?;
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    Ok(())
}

/// Fails if this replica is in one group, and a majority of the listed replicas is in another.
pub(crate) fn check_group(node: &Node) -> Result<(), Error> {
    let (Some(own), mut others) = (node.local.group(), node.peers.statuses()) else {
        return Ok(());
    };
    others.retain(|other| node.local.listed.contains(&other.address));
    others.retain(|other| other.group.is_some_and(|group| group != own));
    let is_in_majority = |one: &&PeerStatus| {
        2 * others.iter().filter(|other| other.group == one.group).count() > node.local.listed.len()
    };
    others
        .iter()
        .find(is_in_majority)
        .map_or(Ok(()), |other| Err(Error::OtherGroup(other.address.clone())))
}

/// Returns why a replica that is in no group cannot be part of a new one.
fn obstacle(
    local: &Local,
    PeerStatus { address, listed, has_leftovers, .. }: &PeerStatus,
) -> Option<String> {
    if *has_leftovers {
        return Some(format!("{address} has segments of a group whose Raft log was damaged"));
    }
    (*listed != local.listed).then(|| format!("{address} has another list in --replicas"))
}

/// Returns the replica that has a journal, or else the first.
fn founder(all: &[PeerStatus]) -> &PeerStatus {
    let first = all.iter().min_by_key(|status| (!status.has_own_journal, &status.address));
    first.expect("a group has replicas")
}

/// Makes the group's first snapshot, from the journal that this replica has, if any. Raft then
/// sends it to the others as it would any snapshot.
async fn found(local: &Local, members: Vec<PeerStatus>) -> Result<(), Error> {
    let (files, has_own_journal) =
        (Arc::clone(&local.copy.files), local.log.metadata().has_own_journal);
    let describe = move || {
        let ids = files.list(FileKind::Segment)?.into_iter().filter(|_| has_own_journal);
        ids.map(|id| Ok((id, files.digest(id, u64::MAX)?))).collect()
    };
    let segments: BTreeMap<_, _> = local.host.blocking(describe).await?;
    info!(segments = segments.len(), "founding a group of {} replicas", members.len());
    let voters: BTreeSet<_> = members.iter().map(|member| member.id).collect();
    let nodes: BTreeMap<_, _> =
        members.into_iter().map(|member| (member.id, member.address)).collect();
    let members =
        openraft::Membership::new(vec![voters], nodes).expect("every voter has an address");
    let applied = Some(LogId::new(LeaderId { term: 0, node_id: 0 }, 0));
    let manifest = Manifest {
        group: Some(local.host.random()),
        applied,
        membership: Membership::new(applied, members),
        expected: Default::default(),
        segments,
    };
    Ok(local.copy.install(manifest, Vec::new()).await?)
}
