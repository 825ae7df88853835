//! The protocol between replicas.
//!
//! A connection starts with a [`Hello`] and its answer, and then serves one [`Purpose`]. A frame is
//! two little-endian `u32` lengths, a value in postcard's format, and raw bytes.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use ferrymq_net::HostPort;
use ferrymq_store::{SegmentId, serialize};
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::host::Socket;
use crate::manifest::{Digest, Manifest};
use crate::types::{Chunk, ChunkData, GroupId, NodeId, Types, Vote};

/// How long a replica waits for an answer that needs no sync.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(1);

/// How long it waits for one that needs the other replica's disk.
pub(crate) const DISK_TIME: Duration = Duration::from_secs(3);

/// The largest frame. The manifest of a journal of 20 TB fits in it.
const MAX_FRAME_SIZE: usize = 16 << 20;

/// Bytes below this size are copied into the frame's buffer, to be written with one system call.
const COPIED_BELOW: usize = 64 << 10;

/// A connection after its [`Hello`].
pub(crate) type Link = BufReader<Box<dyn Socket>>;

/// The first frame. The answer is a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) from: HostPort,
    /// The sender's group and the receiver's id, which a request for the status or for a segment
    /// may lack.
    pub(crate) group: Option<GroupId>,
    pub(crate) to: Option<NodeId>,
    pub(crate) purpose: Purpose,
}

/// What a connection is for. A purpose that has a request is answered without a further frame.
#[derive(Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Each empty frame is answered with a [`PeerStatus`](crate::peers::PeerStatus).
    Status,
    /// Each `AppendEntriesRequest`, with its chunks as raw bytes, is answered in order.
    Append,
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    TransferLeader(TransferLeaderRequest<Types>),
    /// The receiver fetches the segments that it lacks, and answers `None` while it does so.
    Snapshot(Vote, Arc<Manifest>),
    /// The answer is the segment's first `size` bytes, as the raw bytes of several frames.
    Fetch(SegmentId, Digest),
}

/// Sends a frame.
pub(crate) async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
    data: &[Bytes],
) -> io::Result<()> {
    let mut buffer = vec![0; 8];
    serialize(value, &mut buffer);
    let lengths = [buffer.len() - 8, data.iter().map(Bytes::len).sum()];
    let mut header = &mut buffer[..8];
    lengths.into_iter().for_each(|length| header.put_u32_le(length as u32));
    for bytes in data {
        if bytes.len() < COPIED_BELOW {
            buffer.extend_from_slice(bytes);
        } else {
            writer.write_all_buf(&mut Buf::chain(&buffer[..], &bytes[..])).await?;
            buffer.clear();
        }
    }
    writer.write_all(&buffer).await?;
    writer.flush().await
}

/// Receives a frame, and reads nothing beyond it.
pub(crate) async fn receive<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<(T, Bytes)> {
    let value_size = reader.read_u32_le().await? as usize;
    let size = value_size + reader.read_u32_le().await? as usize;
    if size > MAX_FRAME_SIZE {
        return Err(malformed("it is too large"));
    }
    let mut frame = BytesMut::with_capacity(size).limit(size);
    while frame.has_remaining_mut() {
        if reader.read_buf(&mut frame).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    let frame = frame.into_inner().freeze();
    let value = postcard::from_bytes(&frame[..value_size]).map_err(malformed)?;
    Ok((value, frame.slice(value_size..)))
}

pub(crate) async fn send_entries(
    writer: &mut (impl AsyncWrite + Unpin),
    request: &AppendEntriesRequest<Types>,
) -> io::Result<()> {
    send(writer, request, &request.entries.iter().map(Chunk::bytes_of).collect::<Vec<_>>()).await
}

pub(crate) async fn receive_entries(
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<AppendEntriesRequest<Types>> {
    let (mut request, mut data) = receive::<AppendEntriesRequest<Types>>(reader).await?;
    for chunk in request.entries.iter_mut().filter_map(Chunk::of_mut) {
        if data.len() < chunk.length as usize {
            return Err(malformed("a chunk is missing"));
        }
        chunk.data = ChunkData::InMemory(data.split_to(chunk.length as usize));
    }
    Ok(request)
}

/// Sends the first frame of a connection, and fails if the other replica refuses it.
pub(crate) async fn greet(socket: &mut impl Socket, hello: &impl Serialize) -> io::Result<()> {
    send(socket, hello, &[]).await?;
    receive::<Result<(), String>>(socket).await?.0.map_err(io::Error::other)
}

/// Fails with a time-out unless `work` is done within `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let silent = || io::Error::new(ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(silent()))
}

fn malformed(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("a frame cannot be read: {cause}"))
}
