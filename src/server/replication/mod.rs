//! Runs the broker as one replica of a group. `failover` serves while this replica leads, and the
//! `gateway` accepts clients at all times and sends each to the leader.

mod admin;
mod gateway;
mod http;
mod pipe;

use std::sync::Arc;

use ferrymq_store::{self as store, Files};
use ferrymq_store_raft::{self as raft, Replica};
use ferrymq_system::tasks;
use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use self::gateway::Gateway;
use super::failover::Failover;
use super::http::Port;
use super::listeners::{self, Listeners};
use super::{Error, ServerContext};
use crate::config::Replication;

/// A broker that is a member of a group, with its ports bound.
pub(super) struct Member {
    replica: Arc<Replica>,
    /// Completes if the replica fails.
    failure: BoxFuture<'static, raft::Error>,
    failover: Failover,
    gateway: Arc<Gateway>,
    listeners: Listeners,
    replica_port: TcpListener,
}

impl Member {
    /// Starts the replica. Also returns what the HTTP port should serve.
    pub(super) fn start(
        context: ServerContext,
        Replication { address, listed, listen, tls }: Replication,
        files: Files,
        listeners: Listeners,
    ) -> Result<(Self, Port), Error> {
        if tls.is_none() && context.acceptor.authenticator.has_users() {
            warn!(
                "any program on this machine can pose as a replica, and needs no login for that; --replica-secret-file prevents it"
            );
        }
        let replica_port = listeners::listen_on_first(&listen)?;
        let (directory, disk_free) =
            (context.config.data_dir().into(), context.config.limits.disk_free.0);
        let authenticator = Arc::clone(&context.acceptor.authenticator);
        let has_users = Box::new(move || authenticator.has_users());
        let (replica, failure) = Replica::start(raft::Settings {
            address,
            listed,
            directory,
            disk_free,
            tls,
            has_users,
        })?;
        let replica = Arc::new(replica);
        let is_open = watch::Sender::new(false);
        let group = admin::Group { replica: Arc::clone(&replica), is_open: is_open.subscribe() };
        let mut port = Port::new(&context, Some(Arc::new(group)));
        let failover =
            Failover::new(context.clone(), replica.candidate(), files, Listeners::default());
        let gateway = Gateway::new(
            context,
            Arc::clone(&replica),
            failover.serving.subscribe(),
            port.clone(),
            is_open,
        );
        let for_http = Arc::clone(&gateway);
        port.new_forwarder = Some(Arc::new(move |accepted, transport| {
            Box::new(http::HttpForwarder::new(Arc::clone(&for_http), accepted, transport))
        }));
        Ok((Self { replica, failure, failover, gateway, listeners, replica_port }, port))
    }

    /// Takes part in the group until `stop` or a failure, and then lets another replica take over.
    pub(super) async fn run(self, stop: CancellationToken) -> Result<(), Error> {
        let Self { replica, failure, failover, gateway, listeners, replica_port } = self;
        let for_tunnels = Arc::clone(&gateway);
        let accept_replicas = Arc::clone(replica.port())
            .accept(replica_port, move |client, tunnel| for_tunnels.accept_tunnel(client, tunnel));
        // A hand-over needs this port, so it is served until the end, whatever blocks this task.
        let _accepting = AbortOnDropHandle::new(tasks::spawn(accept_replicas));
        let watch_for_failure = async {
            let failed = tokio::select! {
                () = stop.cancelled() => return Ok(()),
                error = failure => error.into(),
                never = gateway.watch_users() => match never {},
                error = gateway.accept_clients(listeners) => error,
            };
            stop.cancel();
            Err(failed)
        };
        let serve = async {
            let served = match failover.run(stop.clone()).await {
                // When the others stop too, the last writes are not confirmed, and so are not lost.
                Err(Error::LeadershipLost(_) | Error::Store(store::Error::Replication(_)))
                    if stop.is_cancelled() =>
                {
                    Ok(())
                }
                served => served,
            };
            stop.cancel();
            replica.hand_over().await;
            served
        };
        let (failure, served) = tokio::join!(watch_for_failure, serve);
        failure.and(served)
    }
}
