//! The group of replicas, as the API, the metrics and the console show and change it.

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::Error;

/// The group that this broker is a replica of.
pub trait ReplicaGroup: Send + Sync {
    /// Returns the group as this replica sees it.
    fn view(&self) -> GroupView;

    /// Returns whether this replica is ready to forward clients, or `None` if it is the leader.
    fn follower_readiness(&self) -> Option<Result<(), &'static str>>;

    /// Makes a change that concerns the replica at `address`.
    fn change<'a>(
        &'a self,
        change: GroupChange,
        address: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>>;
}

/// What an operator can do with one replica.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GroupChange {
    /// Makes it a member.
    Add,
    /// Ends its membership.
    Remove,
    /// Makes it the leader.
    MoveLeader,
}

/// A group of replicas. The leader reports it if one can be reached.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GroupView {
    /// The address of the replica that reports.
    pub replica: String,
    /// The address of the leader, or null if none can be reached.
    pub leader: Option<String>,
    /// The Raft term, which grows with every attempt at an election.
    pub term: u64,
    /// How many elections the reporting replica has seen completed since it started.
    pub elections: u64,
    /// How many damaged segments it has repaired from the others since then.
    pub repairs: u64,
    /// The members of the group, in order of address.
    pub items: Vec<ReplicaView>,
}

/// One member of a group of replicas.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ReplicaView {
    /// The address at which the other replicas reach it.
    pub address: String,
    /// What it does.
    pub role: ReplicaRole,
    /// Whether it answers the replica that reports.
    pub reachable: bool,
    /// How many committed entries of the Raft log it lacks, or null if there is no leader to tell.
    pub lag: Option<u64>,
}

/// The leader runs the broker. A follower has a copy and a vote, and a learner is catching up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReplicaRole {
    /// It runs the broker.
    Leader,
    /// It has a copy of the journal and a vote.
    Follower,
    /// It has no vote.
    Learner,
}

impl ReplicaRole {
    pub(crate) const ALL: [Self; 3] = [Self::Leader, Self::Follower, Self::Learner];

    /// Returns the role as the API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Leader => "leader",
            Self::Follower => "follower",
            Self::Learner => "learner",
        }
    }
}

impl GroupView {
    /// Returns the role of the replica that reports. One that is no member has no vote either.
    pub(crate) fn own_role(&self) -> ReplicaRole {
        let own = self.items.iter().find(|member| member.address == self.replica);
        own.map_or(ReplicaRole::Learner, |member| member.role)
    }
}
