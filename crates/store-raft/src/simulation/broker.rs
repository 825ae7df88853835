//! Stands in for the broker: while its replica leads, it recovers the real journal, checks that
//! against the model, and sends and acknowledges messages through it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferrymq_jms::{
    BodyType, Destination, Formats, Headers, IncomingMessage, Kind, Message, MessageId, Metadata,
    Timestamp,
};
use ferrymq_store::{
    self as store, Definition, Journal, JournalContext, OnDurable, Options, Quarantine, QueueId,
    QueueOp, Record, SegmentId, SegmentReader, Seq, Storage, Writer,
};
use ferrymq_system::{Budget, DiskSpace};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::machine::{BrokenRule, World};
use crate::Error;
use crate::copy::FileKind;
use crate::node::{Node, TICK};
use crate::session::{Event, Session, hand_over};
use crate::status::{Leadership, VOTER_LEASE, is_voter};

const QUEUE: QueueId = 0;
const SEGMENT_SIZE: u64 = 32 << 10;

/// The journal's storage. The journal cannot wait for the group on the simulation's only thread,
/// so its writes are collected here and proposed afterwards.
#[derive(Clone, Default)]
struct Buffered(Arc<Mutex<(Segments, Vec<Write>)>>);

type Segments = BTreeMap<SegmentId, Vec<u8>>;

enum Write {
    Create(SegmentId, Vec<u8>),
    Append(Vec<u8>),
    Remove(SegmentId),
}

pub(super) async fn run(world: Arc<World>, node: Arc<Node>) {
    let address = &node.local.address;
    loop {
        let _ =
            node.leadership.subscribe().wait_for(|leadership| *leadership == Leadership::Own).await;
        if let Err(Error::Store(error)) = serve(&world, &node).await {
            world.model().fail(format!("{address} cannot use the journal: {error}"));
        }
        // A leader that has been deposed may be frozen and not know it, so its lease runs on.
        if node.as_leader().is_ok() {
            world.model().revoke_lease(address);
            let successor = world.model().resign_to.take().flatten();
            hand_over(&node, successor).await;
        }
        sleep(TICK).await;
    }
}

async fn serve(world: &Arc<World>, node: &Arc<Node>) -> Result<(), Error> {
    let (promised, address) = (world.model().promised(), node.local.address.clone());
    let for_events = Arc::clone(world);
    let lease =
        VOTER_LEASE * if world.broken_rule == Some(BrokenRule::KeepTheLeaseShort) { 2 } else { 1 };
    let on_event = move |event| {
        if let Event::Confirmed(sent) = event {
            for_events.model().renew_lease(&address, sent + lease);
        }
    };
    let mut session = Session::begin(node, on_event).await?;
    let ended = Arc::clone(&session.progress().ended);
    let served = async {
        let (storage, writer, mut live) = recover(world, node).await?;
        storage.propose(&mut session, None).await?;
        session.progress().wait_for(session.proposed()).await?;
        world.model().check(&promised, &live);

        let journal = journal();
        let mut thread = journal.start(writer)?;
        let mut records =
            vec![Record::QueueOp(QueueOp::Define(QUEUE, Definition::Queue("q".into()).into()))];
        let is_member = || node.metrics().is_some_and(|metrics| is_voter(&metrics, node.local.id));
        while world.model().resign_to.is_none() && is_member() {
            let pause = sleep(Duration::from_millis([0, 5, 100][world.pick(0..3)]));
            session.progress().unless_ended(pause).await?;
            if !world.model().is_idle {
                let on_durable = send_and_acknowledge(world, &mut live, &mut records);
                journal.stage(std::mem::take(&mut records), 1);
                let step = thread.prepare(&journal)?;
                thread.write(&journal, step)?;
                storage.propose(&mut session, Some(on_durable)).await?;
            }
        }
        Ok(())
    };
    let served = served.await;
    let _ = ended.set("the broker has resigned".into());
    served
}

/// Recovers the journal from the replica's copy, and returns its messages.
async fn recover(world: &World, node: &Node) -> Result<(Buffered, Writer, BTreeSet<Seq>), Error> {
    let (storage, copy) = (Buffered::default(), &node.local.copy);
    let segments = copy.contents().manifest.segments.clone();
    for (id, digest) in segments {
        node.transfers.verify(id).await?;
        let bytes = copy.files.read((id, FileKind::Segment), 0..digest.size)?;
        storage.0.lock().0.insert(id, bytes.into());
    }
    let options =
        Options { segment_size: SEGMENT_SIZE, ..Options::new(Formats(&ferrymq_stomp::FORMATS)) };
    let writer = store::recover(Box::new(storage.clone()), options, Timestamp::MIN)?;
    let live: Vec<_> =
        writer.queues().flat_map(|queue| queue.messages_from(0)).map(|(seq, ..)| seq).collect();
    let read = writer.read(QUEUE, &live)?.messages;
    if read.len() < live.len()
        || read.iter().any(|(seq, found)| found.encoded() != message(*seq).encoded())
    {
        world.model().fail("a message has been damaged".into());
    }
    Ok((storage, writer, live.into_iter().collect()))
}

/// Adds the records of one batch, and returns what confirms it.
fn send_and_acknowledge(
    world: &Arc<World>,
    live: &mut BTreeSet<Seq>,
    records: &mut Vec<Record>,
) -> OnDurable {
    let (mut sent, mut acknowledged) = (Vec::new(), Vec::new());
    for _ in 0..world.pick(1..4) {
        let (chosen, mut model) = (live.iter().nth(world.pick(0..20)).copied(), world.model());
        if let Some(seq) = chosen {
            live.remove(&seq);
            model.acknowledge(seq);
            records.push(Record::QueueOp(QueueOp::Remove(QUEUE, seq..seq + 1)));
            acknowledged.push(seq);
        } else {
            let seq = model.next_message;
            model.next_message += 1;
            live.insert(seq);
            records.extend([
                Record::Message(message(seq)),
                Record::QueueOp(QueueOp::Enqueue(QUEUE, seq)),
            ]);
            sent.push(seq);
        }
    }
    let world = Arc::clone(world);
    Box::new(move || world.model().confirm(sent, acknowledged))
}

fn message(serial: Seq) -> Message {
    let body = format!("{serial:08}").repeat(if serial.is_multiple_of(7) { 1500 } else { 20 });
    let (encoded, format) =
        (Bytes::from(format!("SEND\ndestination:q\n\n{body}\0")), ferrymq_stomp::FORMATS[0]);
    let (layout, headers) = (format.layout(&encoded).unwrap(), Headers::new(BodyType::Text, true));
    let (id, destination) = (MessageId { epoch: 1, serial }, Destination::new(Kind::Queue, "q"));
    let incoming = IncomingMessage { format, encoded, layout, headers, broker_annotations: None };
    Message::new(incoming, Metadata { id, arrived: Timestamp::MIN, destination }, Arc::new(()))
}

fn journal() -> Journal<()> {
    let (space, [write_buffer, metadata]) =
        (DiskSpace::new(|_| 1 << 40), [1 << 40; 2].map(Budget::new));
    let quarantine = Quarantine::open(Path::new("/nonexistent"), Arc::clone(&space));
    let completions = tokio::sync::mpsc::unbounded_channel().0;
    Journal::new(1 << 20, JournalContext { space, write_buffer, metadata, quarantine, completions })
}

impl Buffered {
    /// Proposes the writes so far. `on_durable` belongs to the first of them.
    async fn propose(
        &self,
        session: &mut Session,
        mut on_durable: Option<OnDurable>,
    ) -> Result<(), Error> {
        let writes = std::mem::take(&mut self.0.lock().1);
        for write in writes {
            match write {
                Write::Create(id, bytes) => session.create(id, &[&bytes]).await?,
                Write::Append(bytes) => session.append(&[&bytes], on_durable.take()).await?,
                Write::Remove(id) => session.remove(id).await?,
            }
        }
        Ok(())
    }
}

impl Storage for Buffered {
    fn segments(&self) -> Result<Vec<SegmentId>, store::Error> {
        Ok(self.0.lock().0.keys().copied().collect())
    }

    fn create(&mut self, segment: SegmentId, pieces: &[&[u8]]) -> Result<(), store::Error> {
        let (segments, writes) = &mut *self.0.lock();
        segments.insert(segment, pieces.concat());
        writes.push(Write::Create(segment, pieces.concat()));
        Ok(())
    }

    fn append(&mut self, pieces: &[&[u8]]) -> Result<(), store::Error> {
        let (segments, writes) = &mut *self.0.lock();
        segments.last_entry().unwrap().get_mut().extend_from_slice(&pieces.concat());
        writes.push(Write::Append(pieces.concat()));
        Ok(())
    }

    fn remove(&mut self, segment: SegmentId) -> Result<(), store::Error> {
        let (segments, writes) = &mut *self.0.lock();
        segments.remove(&segment);
        writes.push(Write::Remove(segment));
        Ok(())
    }

    fn read(&self, segment: SegmentId, range: Range<u64>) -> Result<Bytes, store::Error> {
        let size = self.size(segment)?;
        let range = range.start.min(size) as usize..range.end.min(size) as usize;
        Ok(Bytes::copy_from_slice(&self.0.lock().0[&segment][range]))
    }

    fn reader(&self) -> Result<SegmentReader, store::Error> {
        let storage = self.clone();
        Ok(Box::new(move |segment, range| storage.read(segment, range)))
    }

    fn size(&self, segment: SegmentId) -> Result<u64, store::Error> {
        let size = self.0.lock().0.get(&segment).map(|bytes| bytes.len() as u64);
        size.ok_or_else(|| self.damage(segment, 0, "the segment is missing"))
    }

    fn set_aside(&mut self, segment: SegmentId, _: u64, _: &[u8]) -> Result<String, store::Error> {
        Ok(self.describe(segment))
    }

    fn describe(&self, segment: SegmentId) -> String {
        format!("segment {segment}")
    }
}
