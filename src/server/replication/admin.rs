//! Presents the group of replicas to the API, the metrics and the console.

use std::sync::Arc;

use ferrymq_admin::{Error, GroupChange, GroupView, ReplicaGroup, ReplicaRole, ReplicaView};
use ferrymq_net::HostPort;
use ferrymq_store_raft::{self as raft, GroupStatus, Leadership, MemberStatus, Replica, Role};
use futures_util::future::BoxFuture;
use http::StatusCode;
use tokio::sync::watch;

pub(super) struct Group {
    pub(super) replica: Arc<Replica>,
    /// Whether the messaging ports are open.
    pub(super) is_open: watch::Receiver<bool>,
}

impl ReplicaGroup for Group {
    fn view(&self) -> GroupView {
        let GroupStatus { replica, leader, term, elections, repairs, members } =
            self.replica.status();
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
        match *self.replica.leadership().borrow() {
            Leadership::Unknown(why) | Leadership::Other { unfit: Some(why), .. } => Some(Err(why)),
            _ if !*self.is_open.borrow() => Some(Err("the messaging ports are about to open")),
            Leadership::Other { .. } => Some(Ok(())),
            Leadership::Own => None,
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
            let address: HostPort = address.parse().map_err(invalid)?;
            let changed = match change {
                GroupChange::Add => self.replica.add(address).await,
                GroupChange::Remove => self.replica.remove(address).await,
                GroupChange::MoveLeader => self.replica.move_leader(address),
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
