//! Answers the requests of other replicas.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use openraft::raft::StreamAppendResult;
use tokio::io::BufReader;

use crate::host::Socket;
use crate::node::Node;
use crate::types::{Raft, Types};
use crate::wire::{self, ANSWER_TIME, DISK_TIME, Hello, Link, Purpose, send, within};

/// Serves one connection until it ends.
pub(crate) async fn serve(node: Arc<Node>, socket: Box<dyn Socket>) -> io::Result<()> {
    let mut link = BufReader::new(socket);
    let (hello, _) = within(DISK_TIME, wire::receive::<Hello>(&mut link)).await?;
    let admitted = admit(&node, &hello);
    send(&mut link, &admitted, &[]).await?;
    admitted.map_err(io::Error::other)?;
    let raft = || node.raft().ok_or_else(crate::host::stopped);
    match hello.purpose {
        Purpose::Status => loop {
            within(10 * ANSWER_TIME, wire::receive::<()>(&mut link)).await?;
            send(&mut link, &node.peer_status(), &[]).await?;
        },
        Purpose::Append => append(&node, raft()?, link).await,
        Purpose::Vote(request) => {
            send(&mut link, &raft()?.vote(request).await.map_err(io::Error::other)?, &[]).await
        }
        Purpose::PreVote(request) => {
            send(&mut link, &raft()?.pre_vote(request).await.map_err(io::Error::other)?, &[]).await
        }
        Purpose::TransferLeader(request) => {
            let response = raft()?.handle_transfer_leader(request).await;
            send(&mut link, &response.map_err(io::Error::other)?, &[]).await
        }
        Purpose::Snapshot(vote, manifest) => {
            let install = node.transfers.install(raft()?, &hello.from, vote, manifest);
            let mut install = pin!(install);
            loop {
                match tokio::time::timeout(ANSWER_TIME, &mut install).await {
                    Ok(response) => return send(&mut link, &Some(response?), &[]).await,
                    Err(_) => send(&mut link, &None::<()>, &[]).await?,
                }
            }
        }
        Purpose::Fetch(segment, digest) => node.transfers.upload(&mut link, segment, digest).await,
    }
}

/// Checks that a request is meant for this replica, as it is with its present disk.
fn admit(node: &Node, hello: &Hello) -> Result<(), String> {
    let refusal = match hello.purpose {
        Purpose::Status => return Ok(()),
        // A replica that is fetching its first snapshot is in no group yet.
        Purpose::Fetch(..) if hello.group.is_none() => return Ok(()),
        _ if node.local.group().is_some_and(|group| hello.group != Some(group)) => {
            "it belongs to another group"
        }
        // A segment is checked against its digest, so any replica may supply it.
        Purpose::Fetch(..) => return Ok(()),
        _ if hello.to != Some(node.local.id) => "it has a new disk",
        _ if node.raft().is_none() => "it is starting",
        _ => return Ok(()),
    };
    Err(refusal.into())
}

async fn append(node: &Node, raft: &Raft, link: Link) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(link);
    let requests =
        stream::unfold((reader, Arc::clone(&node.local)), async |(mut reader, local)| {
            let request = wire::receive_entries(&mut reader).await.ok()?;
            if !request.entries.is_empty() {
                local.wait_for_room().await;
            }
            Some((request, (reader, local)))
        });
    let mut answers = pin!(raft.stream_append(requests));
    while let Some(answer) = answers.next().await {
        let answer: StreamAppendResult<Types> =
            answer.map_err(io::Error::other)?.map_err(Into::into);
        send(&mut writer, &answer, &[]).await?;
    }
    Ok(())
}
