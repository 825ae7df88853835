//! What a replica knows about the group's leader and members.

use std::time::Duration;

use ferrymq_net::HostPort;
use openraft::{Instant, ServerState};

use crate::membership::members_by_address;
use crate::node::Node;
use crate::types::{LogId, Metrics, NodeId};

/// A replica that has heard from the leader grants no vote to another for this long. It is
/// openraft's `election_timeout_max`.
pub(crate) const VOTER_LEASE: Duration = Duration::from_millis(500);

/// A leader that no majority has answered for this long stops serving, and a follower that has not
/// heard from its leader for this long stops forwarding.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);

/// A replica has caught up when it is no more than this many entries behind.
const CAUGHT_UP_WITHIN: u64 = 256;

/// Which replica serves clients, as far as this one knows. It changes with every election.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Leadership {
    /// This replica is the leader.
    Own,
    /// Clients are forwarded to the replica at `leader`, which was elected in `term`.
    Other {
        /// The leader's address.
        leader: HostPort,
        /// The Raft term.
        term: u64,
        /// Why this replica could not take over from the leader, if it could not.
        unfit: Option<&'static str>,
    },
    /// No leader can be reached, for this reason.
    Unknown(&'static str),
}

/// The group, as one replica sees it.
#[derive(Clone, Debug)]
pub struct GroupStatus {
    /// The address of the replica that reports.
    pub replica: HostPort,
    /// The leader, if one can be reached.
    pub leader: Option<HostPort>,
    /// The Raft term.
    pub term: u64,
    /// How many elections this replica has seen completed since it started.
    pub elections: u64,
    /// How many damaged segments it has repaired since then.
    pub repairs: u64,
    /// The members, in order of address.
    pub members: Vec<MemberStatus>,
}

/// One member of the group.
#[derive(Clone, Debug)]
pub struct MemberStatus {
    /// The member's `--replica`.
    pub address: HostPort,
    /// What it does.
    pub role: Role,
    /// Whether it answers the replica that reports.
    pub is_reachable: bool,
    /// How many entries of the Raft log it lacks. Only the leader knows that.
    pub lag: Option<u64>,
}

/// What a member of the group does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It runs the broker.
    Leader,
    /// It has a copy of the journal and a vote.
    Follower,
    /// It has no vote, because it is catching up.
    Learner,
}

/// Returns whether this replica is a leader that a majority answers.
pub(crate) fn has_quorum(metrics: &Metrics) -> bool {
    let is_recent = metrics.last_quorum_acked.is_some_and(|sent| sent.elapsed() < SILENCE_LIMIT);
    metrics.state == ServerState::Leader && is_recent
}

pub(crate) fn has_caught_up(reached: Option<LogId>, committed: Option<LogId>) -> bool {
    reached
        .zip(committed)
        .is_some_and(|(reached, committed)| reached.index + CAUGHT_UP_WITHIN >= committed.index)
}

pub(crate) fn is_voter(metrics: &Metrics, id: NodeId) -> bool {
    metrics.membership_config.voter_ids().any(|voter| voter == id)
}

impl Leadership {
    pub(crate) const FORMING: Self =
        Self::Unknown("a new group forms only when all of --replicas answer");

    pub(crate) fn of(node: &Node, metrics: &Metrics) -> Self {
        if has_quorum(metrics) {
            return Self::Own;
        }
        let term = metrics.current_term;
        let listed = metrics.current_leader.and_then(|id| metrics.membership_config.get_node(&id));
        // A leader that has removed itself still leads until it has handed over.
        let leader = listed.cloned().or_else(|| match &*node.leadership.borrow() {
            Self::Other { leader, term: known, .. } if *known == term => Some(leader.clone()),
            _ => None,
        });
        let status = leader.as_ref().and_then(|leader| node.peers.status(leader));
        let is_heard = metrics.last_leader_contact.is_some_and(|at| at.elapsed() < SILENCE_LIMIT);
        let is_isolated =
            status.as_ref().is_some_and(|status| status.isolated == Some(metrics.vote));
        let Some(leader) = leader.filter(|_| is_heard && !is_isolated) else {
            return Self::Unknown(why_no_leader(node, metrics));
        };
        let unfit = if !has_vote(metrics, node.local.id)
            || !has_caught_up(metrics.last_applied, metrics.cluster_committed)
        {
            Some("this replica is catching up, or has been removed")
        } else if status.is_some_and(|leader| leader.has_users) && !node.local.host.has_users() {
            Some(
                "the leader has users and this replica has none, so it could not take over; give it the same users file",
            )
        } else {
            None
        };
        Self::Other { leader, term, unfit }
    }
}

fn why_no_leader(node: &Node, metrics: &Metrics) -> &'static str {
    let mut of_group =
        node.peers.statuses().into_iter().filter(|peer| peer.group == node.local.group());
    if metrics.snapshot.is_none() {
        "waiting for the group's leader to add this replica and send it the journal"
    } else if of_group
        .any(|peer| peer.members.is_some_and(|members| !members.contains(&node.local.id)))
    {
        "this replica has been removed from its group; `ferrymq replicas add` would add it again"
    } else {
        "no leader can be reached, which needs a majority of the replicas that have caught up"
    }
}

/// Returns whether a replica counts in every majority. While one replica replaces another, a
/// majority of the old members is needed too.
fn has_vote(metrics: &Metrics, id: NodeId) -> bool {
    let voter_sets = metrics.committed_membership_config.get_joint_config();
    is_voter(metrics, id) && voter_sets.iter().all(|voters| voters.contains(&id))
}

impl GroupStatus {
    pub(crate) fn of(node: &Node) -> Self {
        let (replica, metrics) = (node.local.address.clone(), node.metrics());
        let leader = match &*node.leadership.borrow() {
            Leadership::Own => Some(replica.clone()),
            Leadership::Other { leader, .. } => Some(leader.clone()),
            Leadership::Unknown(_) => None,
        };
        let members = metrics.iter().flat_map(|metrics| {
            members_by_address(metrics).into_iter().map(|(address, ids)| {
                // While a replica replaces its lost disk, the learner is the one that runs.
                let without_vote = || ids.iter().filter(|id| !has_vote(metrics, **id));
                let learner = without_vote().max_by_key(|id| node.is_reachable(**id, &address));
                let id = *learner.or(ids.first()).expect("a listed address has a member");
                let role = match learner {
                    _ if leader.as_ref() == Some(&address) => Role::Leader,
                    Some(_) => Role::Learner,
                    None => Role::Follower,
                };
                let matched = metrics.replication.as_ref().and_then(|all| all.get(&id));
                let lag = matched.map(|matched| {
                    let has = matched.map_or(0, |log_id| log_id.index);
                    metrics
                        .local_committed
                        .map_or(0, |committed| committed.index.saturating_sub(has))
                });
                MemberStatus { is_reachable: node.is_reachable(id, &address), address, role, lag }
            })
        });
        let members = members.collect();
        let term = metrics.map_or(0, |metrics| metrics.current_term);
        Self {
            replica,
            leader,
            term,
            elections: node.elections(),
            repairs: node.transfers.repairs(),
            members,
        }
    }
}
