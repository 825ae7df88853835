//! The fuzz target for the frames between replicas. It is here because their types are private.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferrymq_net::HostPort;
use futures_util::FutureExt;
use openraft::EntryPayload;
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, TransferLeaderRequest, VoteRequest,
    VoteResponse,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::manifest::{Digest, Manifest};
use crate::peers::PeerStatus;
use crate::types::{Change, Chunk, Command, Entry, LogId, Membership, Sequence, Types, Vote};
use crate::wire::{self, Hello, Purpose};

/// Reads one frame and returns it as this replica would write it, unless it is refused.
type Rewrite = fn(&[u8]) -> Option<Vec<u8>>;

const KINDS: [Rewrite; 7] = [
    rewrite::<Hello>,
    rewrite_entries,
    rewrite::<PeerStatus>,
    rewrite::<VoteResponse<Types>>,
    rewrite::<StreamAppendResult<Types>>,
    rewrite::<Option<SnapshotResponse<Types>>>,
    rewrite::<Result<(), String>>,
];

/// Reads the frame that follows a byte for its kind.
///
/// # Panics
/// A frame that was accepted must survive a round trip.
pub fn check(input: &[u8]) {
    let Some((kind, frame)) = input.split_first() else { return };
    let rewrite = KINDS[usize::from(*kind) % KINDS.len()];
    if let Some(written) = rewrite(frame) {
        assert_eq!(rewrite(&written), Some(written));
    }
}

/// Returns valid inputs of each kind.
pub fn seeds() -> Vec<Vec<u8>> {
    let address: HostPort = "mq1:7000".parse().expect("the address is valid");
    let vote = Vote::new_committed(3, 7);
    let log_id = LogId::new(*vote.leader_id(), 9);
    let members = openraft::Membership::new(
        vec![BTreeSet::from([7])],
        BTreeMap::from([(7, address.clone())]),
    );
    let members = members.expect("the voter is a member");
    let membership = Membership::new(Some(log_id), members.clone());
    let segments = BTreeMap::from([(1, Digest::default())]);
    let manifest = Arc::new(Manifest { membership, segments, ..Manifest::default() });
    let purposes = [
        Purpose::Append,
        Purpose::Vote(VoteRequest::new(vote, Some(log_id))),
        Purpose::TransferLeader(TransferLeaderRequest::new(vote, 8, Some(log_id))),
        Purpose::Snapshot(vote, manifest),
        Purpose::Fetch(1, Digest::default()),
    ];
    let hello = |purpose| Hello { from: address.clone(), group: Some(1), to: Some(8), purpose };
    let hellos = purposes.map(|purpose| (0, written(&hello(purpose))));

    let append =
        Command::Change(Sequence::default(), Change::Append(Chunk::new(b"batch\0".into())));
    let payloads =
        [EntryPayload::Blank, EntryPayload::Membership(members), EntryPayload::Normal(append)];
    let entries = payloads.map(|payload| Entry { log_id, payload }).into();
    let request = AppendEntriesRequest { vote, prev_log_id: None, leader_commit: None, entries };
    let status = PeerStatus {
        id: 7,
        listed: BTreeSet::from([address.clone()]),
        address,
        group: Some(1),
        has_own_journal: false,
        has_leftovers: false,
        headroom: None,
        has_users: true,
        members: Some(BTreeSet::from([7])),
        isolated: Some(vote),
    };
    let others = [
        (1, written_entries(&request)),
        (2, written(&status)),
        (3, written(&VoteResponse::<Types>::new(vote, Some(log_id), true))),
        (4, written(&StreamAppendResult::<Types>::Ok(Some(log_id)))),
        (5, written(&Some(SnapshotResponse::<Types>::new(vote)))),
        (6, written(&Err::<(), _>("it is starting"))),
    ];
    hellos.into_iter().chain(others).map(|(kind, frame)| [vec![kind], frame].concat()).collect()
}

fn rewrite<T: Serialize + DeserializeOwned>(mut frame: &[u8]) -> Option<Vec<u8>> {
    Some(written(&at_once(wire::receive::<T>(&mut frame)).ok()?.0))
}

fn rewrite_entries(mut frame: &[u8]) -> Option<Vec<u8>> {
    Some(written_entries(&at_once(wire::receive_entries(&mut frame)).ok()?))
}

fn written(value: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    at_once(wire::send(&mut frame, value, &[])).expect("writing to a Vec succeeds");
    frame
}

fn written_entries(request: &AppendEntriesRequest<Types>) -> Vec<u8> {
    let mut frame = Vec::new();
    at_once(wire::send_entries(&mut frame, request)).expect("writing to a Vec succeeds");
    frame
}

fn at_once<T>(work: impl Future<Output = T>) -> T {
    work.now_or_never().expect("reading and writing memory never waits")
}
