//! Sends Raft's requests to another replica.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrymq_net::HostPort;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use openraft::RaftNetworkFactory;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use tokio::io::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;

use crate::local::Local;
use crate::state_machine::{Snapshot, SnapshotData};
use crate::types::{NodeId, Types, Vote};
use crate::wire::{self, ANSWER_TIME, DISK_TIME, Link, Purpose, within};

/// How long Raft waits before it tries an unreachable replica again.
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct ClientFactory(pub(crate) Arc<Local>);

pub(crate) struct Client {
    local: Arc<Local>,
    id: NodeId,
    address: HostPort,
    carries_entries: bool,
    /// The connection of the last stream of appends, if that ended with every request answered.
    idle: Option<Link>,
}

/// A stream of appends, whose requests are sent without waiting for the answers.
struct Appends<'a> {
    client: &'a mut Client,
    reader: ReadHalf<Link>,
    sender: MaybeDone<BoxFuture<'static, io::Result<WriteHalf<Link>>>>,
    /// Has an item for each request that is yet to be answered.
    unanswered: mpsc::UnboundedReceiver<()>,
}

impl RaftNetworkFactory<Types> for ClientFactory {
    type Network = Client;

    async fn new_client(&mut self, id: NodeId, address: &HostPort) -> Client {
        let (local, address) = (Arc::clone(&self.0), address.clone());
        Client { local, id, address, carries_entries: true, idle: None }
    }

    async fn new_heartbeat_client(&mut self, id: NodeId, address: &HostPort) -> Client {
        Client { carries_entries: false, ..self.new_client(id, address).await }
    }
}

impl Client {
    async fn connect(&self, purpose: Purpose) -> io::Result<Link> {
        self.local.connect(&self.address, Some(self.id), purpose).await
    }

    async fn call<T: DeserializeOwned>(&self, purpose: Purpose) -> Result<T, RPCError<Types>> {
        let call = async { wire::receive(&mut self.connect(purpose).await?).await };
        Ok(within(DISK_TIME, call).await.map_err(unreachable)?.0)
    }
}

impl NetBackoff<Types> for Client {
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY_AFTER)))
    }
}

impl NetVote<Types> for Client {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.call(Purpose::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.call(Purpose::PreVote(request)).await
    }
}

impl NetTransferLeader<Types> for Client {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        self.call(Purpose::TransferLeader(request)).await
    }
}

impl NetSnapshot<Types> for Client {
    type SnapshotData = SnapshotData;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        // `snapshot` keeps its segments from being removed until the other replica has them.
        let offer = async {
            let manifest = Arc::clone(&snapshot.snapshot.manifest);
            let mut link = self.connect(Purpose::Snapshot(vote, manifest)).await?;
            loop {
                if let (Some(response), _) = within(DISK_TIME, wire::receive(&mut link)).await? {
                    return Ok(response);
                }
            }
        };
        tokio::select! {
            biased;
            closed = cancelled => Err(closed.into()),
            response = offer => Ok(response.map_err(unreachable)?),
        }
    }
}

impl NetStreamAppend<Types> for Client {
    fn stream_append<'s, S>(
        &'s mut self,
        mut requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Answer>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(async move {
            let link = match self.idle.take() {
                Some(link) => link,
                None => self.connect(Purpose::Append).await.map_err(unreachable)?,
            };
            let (reader, mut writer) = tokio::io::split(link);
            let (sent, unanswered) = mpsc::unbounded_channel();
            let send_all = async move {
                let mut is_first = true;
                while let Some(request) = requests.next().await {
                    // A later request without entries only tells of a commit. No follower is in a
                    // hurry to hear that, and the next request or heartbeat tells it too.
                    if !std::mem::take(&mut is_first) && request.entries.is_empty() {
                        continue;
                    }
                    let _ = sent.send(());
                    wire::send_entries(&mut writer, &request).await?;
                }
                Ok(writer)
            };
            let sender = maybe_done(send_all.boxed());
            let appends = Appends { client: self, reader, sender, unanswered };
            Ok(stream::unfold(Some(appends), async |appends| appends?.next_answer().await).boxed())
        })
    }
}

type Answer = Result<AppendResult<Types>, RPCError<Types>>;

impl Appends<'_> {
    /// Returns the next answer, and the stream unless that answer ends it.
    async fn next_answer(mut self) -> Option<(Answer, Option<Self>)> {
        let limit = if self.client.carries_entries { DISK_TIME } else { ANSWER_TIME };
        let receive = async {
            self.unanswered.recv().await?;
            Some(within(limit, wire::receive::<StreamAppendResult<Types>>(&mut self.reader)).await)
        };
        // If sending fails, so does receiving the answer to the request that was being sent.
        let send = (&mut self.sender).then(|()| std::future::pending());
        let received =
            tokio::select! { biased; never = send => never, received = receive => received };
        let Some(received) = received else {
            let writer = std::pin::Pin::new(&mut self.sender).take_output()?.ok()?;
            self.client.idle = Some(self.reader.unsplit(writer));
            return None;
        };
        Some(match received {
            Ok((Ok(matched), _)) if self.holds_back_purge(matched.map(|log_id| log_id.index)) => {
                let cause = io::Error::other("it is too far behind, and needs a snapshot");
                (Err(unreachable(cause).into()), None)
            }
            Ok((Ok(matched), _)) => (Ok(Ok(matched)), Some(self)),
            Ok((Err(refusal), _)) => (Ok(Err(refusal.into())), None),
            Err(error) => (Err(unreachable(error).into()), None),
        })
    }

    /// Raft purges no entry that an open stream has yet to send, so a slow replica would make the
    /// log grow for as long as its stream lasted.
    fn holds_back_purge(&self, matched: Option<u64>) -> bool {
        let purge_to = self.client.local.purge_to.load(Ordering::Relaxed);
        self.client.carries_entries && matched.is_some_and(|matched| matched < purge_to)
    }
}

fn unreachable(error: io::Error) -> Unreachable<Types> {
    Unreachable::new(&error)
}
