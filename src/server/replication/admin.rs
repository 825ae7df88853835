//! Presents the group of replicas to the API, the metrics and the console.

use std::sync::Arc;

use ferrymq_admin::{Error, GroupChange, GroupView, ReplicaGroup, ReplicaRole, ReplicaView};
use ferrymq_net::HostPort;
use ferrymq_store_raft::{self as raft, GroupStatus, Leadership, MemberStatus, Replica, Role};
use futures_util::future::BoxFuture;
use http::StatusCode;

pub(super) struct Group(pub(super) Arc<Replica>);

impl ReplicaGroup for Group {
    fn view(&self) -> GroupView {
        let GroupStatus { replica, leader, term, elections, repairs, members } = self.0.status();
        let (replica, leader) = (replica.to_string(), leader.map(String::from));
        GroupView {
            replica,
            leader,
            term,
            elections,
            repairs,
            items: members.into_iter().map(view).collect(),
        }
    }

    fn follower_readiness(&self) -> Option<Result<(), &'static str>> {
        match *self.0.leadership().borrow() {
            Leadership::Own => None,
            Leadership::Other { has_caught_up: true, .. } => Some(Ok(())),
            Leadership::Other { .. } => {
                Some(Err("this replica is catching up, or has been removed"))
            }
            Leadership::Unknown(why) => Some(Err(why)),
        }
    }

    fn change<'a>(
        &'a self,
        change: GroupChange,
        address: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let invalid = |why| Error {
                status: StatusCode::BAD_REQUEST,
                reason: format!("{why}, found {address:?}"),
            };
            let address: HostPort = address.trim().parse().map_err(invalid)?;
            let changed = match change {
                GroupChange::Add => self.0.add(address).await,
                GroupChange::Remove => self.0.remove(address).await,
                GroupChange::MoveLeader => self.0.move_leader(address),
            };
            changed.map_err(|error| {
                let status = match error {
                    raft::Error::NoSuchReplica(_) => StatusCode::NOT_FOUND,
                    raft::Error::Refused(_) => StatusCode::CONFLICT,
                    _ => StatusCode::SERVICE_UNAVAILABLE,
                };
                Error { status, reason: error.to_string() }
            })
        })
    }
}

fn view(MemberStatus { address, role, is_reachable, lag }: MemberStatus) -> ReplicaView {
    let role = match role {
        Role::Leader => ReplicaRole::Leader,
        Role::Follower => ReplicaRole::Follower,
        Role::Learner => ReplicaRole::Learner,
    };
    ReplicaView { address: address.to_string(), role, reachable: is_reachable, lag }
}
