//! Changes the group's members. Only the leader does this.
//!
//! A replica joins as a learner, and becomes a voter when it has caught up. If a voter has its
//! address, that voter has lost its disk, and the learner replaces it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferrymq_net::HostPort;
use openraft::{ChangeMembers, ServerState};
use tracing::{debug, info};

use crate::node::Node;
use crate::status::{has_caught_up, has_quorum};
use crate::types::{Metrics, NodeId, Raft};
use crate::{Error, peers};

const MIN_REPLICAS: usize = 3;

/// A group of five may grow by one replica while that replaces another.
const MAX_REPLICAS: usize = 6;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// An operator's change fails if it has not been committed after this long.
const CHANGE_TIME: Duration = Duration::from_secs(10);

type Change = ChangeMembers<NodeId, HostPort>;

/// Keeps the members in step with the replicas that are at their addresses. This never returns.
pub(crate) async fn reconcile(node: &Node, raft: &Raft) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let _turn = node.membership_turn.lock().await;
        let metrics = node.metrics().filter(|metrics| metrics.state == ServerState::Leader);
        if let Some((change, what)) = metrics.and_then(|metrics| next_change(node, &metrics)) {
            match commit(raft, change).await {
                Ok(()) => info!("{what}"),
                Err(error) => debug!(%error, "cannot change the group's members"),
            }
        }
    }
}

/// Returns the next step towards one voter at each address, and its line for the log.
fn next_change(node: &Node, metrics: &Metrics) -> Option<(Change, String)> {
    let members = metrics.membership_config.membership();
    if !has_quorum(metrics) || metrics.membership_config != metrics.committed_membership_config {
        return None;
    } else if members.get_joint_config().len() > 1 {
        let what = "finished a change of members that an election had interrupted";
        return Some((Change::AddVoterIds(BTreeSet::new()), what.into()));
    }
    let voters: BTreeSet<_> = members.voter_ids().collect();
    members.nodes().find_map(|(&id, address)| {
        let status =
            node.peers.status(address).filter(|status| status.may_join(node.local.group()))?;
        if members.get_node(&status.id).is_none() {
            let what = format!(
                "the replica {address} has lost its disk or its Raft log, and is catching up"
            );
            Some((Change::AddNodes([(status.id, address.clone())].into()), what))
        } else if voters.contains(&id) {
            None
        } else if status.id != id {
            let what = format!("the replica {address} has lost its disk while catching up");
            Some((Change::RemoveNodes([id].into()), what))
        } else {
            let others =
                voters.iter().copied().filter(|voter| members.get_node(voter) != Some(address));
            let change = Change::ReplaceAllVoters(others.chain([id]).collect());
            let matched = *metrics.replication.as_ref()?.get(&id)?;
            let is_ready = has_caught_up(matched, metrics.local_committed);
            is_ready
                .then(|| (change, format!("the replica {address} has caught up, and has a vote")))
        }
    })
}

/// Adds the replica that runs at `address` as a learner.
pub(crate) async fn add(node: &Node, address: HostPort) -> Result<(), Error> {
    let _turn = node.membership_turn.lock().await;
    let (raft, metrics) = node.as_leader()?;
    let members = members_by_address(&metrics);
    if members.contains_key(&address) {
        return Err(Error::Refused(format!("{address} is a replica of this group already")));
    } else if members.len() >= MAX_REPLICAS {
        return Err(Error::Refused(format!("a group has at most {MAX_REPLICAS} replicas")));
    }
    let status = peers::ask(&node.local, &address, &mut None).await.map_err(|error| {
        Error::Refused(format!(
            "{address} must be running, with that address as its --replica: {error}"
        ))
    })?;
    if !status.may_join(node.local.group()) {
        return Err(Error::Refused(format!(
            "{address} has other data; start it with an empty directory"
        )));
    }
    commit(raft, Change::AddNodes([(status.id, address.clone())].into())).await?;
    info!(replica = %address, "an operator added a replica");
    Ok(())
}

/// Removes a replica. If that is the leader, it hands over afterwards.
pub(crate) async fn remove(node: &Node, address: HostPort) -> Result<(), Error> {
    let _turn = node.membership_turn.lock().await;
    let (raft, metrics) = node.as_leader()?;
    let members = metrics.membership_config.membership();
    let ids = members_by_address(&metrics).remove(&address);
    let ids = ids.ok_or_else(|| Error::NoSuchReplica(address.clone()))?;
    let (voters, remaining): (BTreeSet<_>, BTreeSet<_>) =
        members.voter_ids().partition(|id| ids.contains(id));
    let is_up = |id: &&NodeId| members.get_node(id).is_some_and(|at| node.is_reachable(**id, at));
    if remaining.len() < MIN_REPLICAS {
        let why = format!(
            "a group needs {MIN_REPLICAS} replicas that have caught up; add one, and wait until it is a follower"
        );
        return Err(Error::Refused(why));
    } else if 2 * remaining.iter().filter(is_up).count() <= remaining.len() {
        return Err(Error::Refused(format!(
            "without {address}, most of the replicas would be down"
        )));
    }
    let learners = &ids - &voters;
    commit(raft, Change::Batch(vec![Change::RemoveNodes(learners), Change::RemoveVoters(voters)]))
        .await?;
    info!(replica = %address, "an operator removed a replica");
    Ok(())
}

/// Returns the voter at `address`, if it can take over as the leader.
pub(crate) fn successor_at(node: &Node, address: HostPort) -> Result<NodeId, Error> {
    let (_, metrics) = node.as_leader()?;
    let ids = members_by_address(&metrics).remove(&address);
    let ids = ids.ok_or_else(|| Error::NoSuchReplica(address.clone()))?;
    let mut able = successors(node, &metrics).into_iter().chain([node.local.id]);
    let why = || {
        Error::Refused(format!(
            "{address} cannot lead, because it is down, is catching up, or lacks the users"
        ))
    };
    able.find(|id| ids.contains(id)).ok_or_else(why)
}

/// Returns the other voters that could take over as the leader, the most advanced first.
pub(crate) fn successors(node: &Node, metrics: &Metrics) -> Vec<NodeId> {
    let members = metrics.membership_config.membership();
    let matched = |id: &NodeId| *metrics.replication.as_ref()?.get(id)?;
    let is_able = |id: &NodeId| {
        let status = members.get_node(id).and_then(|address| node.peers.status(address));
        let is_up = status.is_some_and(|status| {
            status.id == *id && (status.has_users || !node.local.host.has_users())
        });
        *id != node.local.id && is_up && has_caught_up(matched(id), metrics.local_committed)
    };
    let mut able: Vec<_> = members.voter_ids().filter(is_able).collect();
    able.sort_by_key(|id| std::cmp::Reverse(matched(id)));
    able
}

pub(crate) fn members_by_address(metrics: &Metrics) -> BTreeMap<HostPort, BTreeSet<NodeId>> {
    let mut members = BTreeMap::<_, BTreeSet<_>>::new();
    for (id, address) in metrics.membership_config.nodes() {
        members.entry(address.clone()).or_default().insert(*id);
    }
    members
}

async fn commit(raft: &Raft, change: Change) -> Result<(), Error> {
    let failed =
        |cause: String| Error::NotLeader(format!("the change may not have been made: {cause}"));
    match tokio::time::timeout(CHANGE_TIME, raft.change_membership(change, false)).await {
        Ok(changed) => changed.map(drop).map_err(|error| failed(error.to_string())),
        Err(_) => Err(failed("no majority has confirmed it".into())),
    }
}
