//! Tests the journal on a simulated disk that loses power, against a simple model of its content.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{
    BodyType, Destination, Headers, IncomingMessage, Kind, Message, MessageId, Metadata, Timestamp,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::segment::BLOCK;
use super::simulated::{CrashOutcome, SimulatedDisk};
use super::writer::Writer;
use super::{Definition, DeliveryCounts, Error, Options, QueueId, QueueOp, Record, Seq, recover};

const SEGMENT_SIZE: u64 = 8 * BLOCK as u64;
const QUEUES: Range<QueueId> = 0..3;

/// Stands in the model for the bytes of a message that is reported as damaged.
const DAMAGED: Bytes = Bytes::from_static(b"damaged");

/// The expected content of the queues: each message's bytes and its count of failed deliveries.
type Model = BTreeMap<(QueueId, Seq), (Bytes, u16)>;

#[derive(Clone, Debug)]
enum Step {
    /// Sends a message with a body of this size to every queue up to and including this one.
    Send(QueueId, usize),
    Acknowledge(prop::sample::Index, u64),
    Fail(prop::sample::Index),
}

fn message(serial: u64, size: usize) -> Message {
    let body = serial.to_string().repeat(size);
    let encoded = Bytes::from(format!("SEND\ndestination:q\n\n{}\0", &body[..size]));
    let format = ferrymq_stomp::FORMATS[0];
    let (layout, headers) = (format.layout(&encoded).unwrap(), Headers::new(BodyType::Text, true));
    let (id, destination) = (MessageId { epoch: 1, serial }, Destination::new(Kind::Queue, "q"));
    let incoming = IncomingMessage { format, encoded, layout, headers, broker_annotations: None };
    Message::new(incoming, Metadata { id, arrived: Timestamp::MIN, destination }, Arc::new(()))
}

fn open(disk: &SimulatedDisk) -> Result<(Model, Writer), Error> {
    let formats = ferrymq_jms::Formats(&ferrymq_stomp::FORMATS);
    let options = Options { segment_size: SEGMENT_SIZE, ..Options::new(formats) };
    let writer = recover(Box::new(disk.clone()), options, Timestamp::MIN)?;
    let mut model = Model::new();
    for queue in writer.queues() {
        for (seq, size, summary) in queue.messages() {
            let found = writer.read(queue.id, &[seq])?.messages.pop();
            if let Some((_, message)) = &found {
                assert_eq!(size as usize, message.encoded().len(), "the recovered size");
            }
            let bytes = found.map_or(DAMAGED, |(_, message)| message.encoded().clone());
            model.insert((queue.id, seq), (bytes, summary.attempts.failures));
        }
    }
    Ok((model, writer))
}

/// A journal in which the queues are defined, and its model.
struct Fixture {
    disk: SimulatedDisk,
    writer: Writer,
    model: Model,
    next: Seq,
}

impl Fixture {
    fn new() -> Self {
        let disk = SimulatedDisk::new(1);
        let (model, mut writer) = open(&disk).unwrap();
        let define =
            |id| Record::QueueOp(QueueOp::Define(id, Definition::Queue(format!("{id}")).into()));
        writer.append(&QUEUES.map(define).collect::<Vec<_>>()).unwrap();
        Self { disk, writer, model, next: 0 }
    }

    /// Applies `steps` to the model, and writes them to the journal as one batch.
    fn write(&mut self, steps: &[Step]) -> Result<(), Error> {
        let mut records = Vec::new();
        for step in steps {
            let pick = |index: &prop::sample::Index| {
                self.model.keys().nth(index.index(self.model.len().max(1))).copied()
            };
            match step {
                Step::Send(last, size) => self.send(0..last + 1, *size, &mut records),
                Step::Acknowledge(index, count) => {
                    let Some((queue, seq)) = pick(index) else { continue };
                    self.acknowledge(queue, seq..seq + count, &mut records);
                }
                Step::Fail(index) => {
                    let Some((queue, seq)) = pick(index) else { continue };
                    let (_, failures) = self.model.get_mut(&(queue, seq)).unwrap();
                    *failures += 1;
                    let attempts = DeliveryCounts { redeliveries: 1, failures: *failures };
                    records.push(Record::QueueOp(QueueOp::SetDeliveryCounts(queue, seq, attempts)));
                }
            }
        }
        self.writer.append(&records)
    }

    fn send(&mut self, queues: Range<QueueId>, size: usize, records: &mut Vec<Record>) {
        let message = message(self.next, size);
        records.push(Record::Message(message.clone()));
        for queue in queues {
            // The last queue gets a message of its own, which shares the bytes if they are many.
            if queue == QUEUES.end - 1 {
                let copy = message.derive(message.incoming().clone(), message.metadata().clone());
                records.push(Record::Message(copy));
            }
            self.model.insert((queue, self.next), (message.encoded().clone(), 0));
            records.push(Record::QueueOp(QueueOp::Enqueue(queue, self.next)));
        }
        self.next += 1;
    }

    fn acknowledge(&mut self, queue: QueueId, seqs: Range<Seq>, records: &mut Vec<Record>) {
        self.model.retain(|(of, seq), _| *of != queue || !seqs.contains(seq));
        records.push(Record::QueueOp(QueueOp::Remove(queue, seqs)));
    }

    fn size(&self) -> u64 {
        let disk = self.disk.lock();
        disk.segments.keys().map(|segment| disk.ends[segment] as u64).sum()
    }
}

fn batches() -> impl Strategy<Value = Vec<Vec<Step>>> {
    let step = prop_oneof![
        2 => (QUEUES, 0..3000usize).prop_map(|(last, size)| Step::Send(last, size)),
        3 => (any::<prop::sample::Index>(), 1..6u64).prop_map(|(at, n)| Step::Acknowledge(at, n)),
        1 => any::<prop::sample::Index>().prop_map(Step::Fail),
    ];
    prop::collection::vec(prop::collection::vec(step, 1..5), 1..40)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

    #[test]
    fn a_power_cut_loses_no_confirmed_batch_and_leaves_no_half_of_another(
        runs in prop::collection::vec((batches(), 0..50usize, prop::sample::select(&CrashOutcome::ALL), 0..4usize), 1..4),
    ) {
        let mut fixture = Fixture::new();
        for (batches, writes, outcome, writes_in_recovery) in runs {
            fixture.disk.lock().writes_left = Some(writes);
            let mut confirmed = fixture.model.clone();
            let _ = batches.iter().try_for_each(|batch| {
                fixture.write(batch)?;
                confirmed = fixture.model.clone();
                fixture.writer.maintain()
            });
            fixture.disk.crash(outcome);
            fixture.disk.lock().writes_left = Some(writes_in_recovery);
            let interrupted = open(&fixture.disk);
            let is_damaged = matches!(interrupted, Err(Error::Damaged { .. }));
            prop_assert!(!is_damaged);

            fixture.disk.crash(outcome);
            let (found, writer) = open(&fixture.disk).unwrap();
            prop_assert!(found == confirmed || found == fixture.model);
            (fixture.model, fixture.writer) = (found, writer);
        }
    }

    #[test]
    fn after_a_clean_stop_a_flipped_bit_is_harmless_or_reported(
        batches in batches(),
        flips in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index)>(), 8),
    ) {
        let mut fixture = Fixture::new();
        for batch in &batches {
            fixture.write(batch).unwrap();
            fixture.writer.maintain().unwrap();
        }
        fixture.writer.close().unwrap();
        for (segment, bit) in flips {
            let copy = fixture.disk.copy();
            let mut state = copy.lock();
            let index = segment.index(state.segments.len());
            let bytes = state.segments.values_mut().nth(index).unwrap();
            // Most of a block is padding, so half of the flips are placed near its start.
            let bit = bit.index(8 * bytes.len());
            let byte = if bit % 2 == 0 { bit / 8 } else { bit / 8 / BLOCK * BLOCK + bit / 8 % 64 };
            bytes[byte] ^= 1 << (bit % 8);
            drop(state);
            match open(&copy) {
                Ok((found, _)) => {
                    prop_assert!(found.keys().eq(fixture.model.keys()));
                    let is_changed = |key: &&_| found[*key] != fixture.model[*key];
                    let changed: Vec<_> = found.keys().filter(is_changed).collect();
                    prop_assert!(changed.iter().all(|key| found[*key].0 == DAMAGED));
                    prop_assert!(changed.iter().all(|(_, seq)| *seq == changed[0].1));
                }
                Err(Error::Damaged { .. } | Error::NewerFormat { .. }) => {}
                Err(other) => panic!("{other}"),
            }
        }
    }
}

#[test]
fn a_torn_tail_is_set_aside_once() {
    let mut fixture = Fixture::new();
    fixture.write(&[Step::Send(0, 10)]).unwrap();
    let confirmed = fixture.model.clone();
    fixture.disk.lock().writes_left = Some(0);
    fixture.write(&[Step::Send(0, 20_000)]).unwrap_err();
    fixture.disk.crash(CrashOutcome::FirstSectors);
    for _ in 0..2 {
        assert_eq!(open(&fixture.disk).unwrap().0, confirmed);
        assert_eq!(fixture.disk.lock().set_aside, 1);
    }
}

#[test]
fn a_few_live_messages_do_not_pin_their_segments() {
    let mut fixture = Fixture::new();
    for round in 0..2000 {
        let mut records = Vec::new();
        fixture.send(0..if round % 20 == 0 { 2 } else { 1 }, 100, &mut records);
        fixture.acknowledge(0, 0..fixture.next, &mut records);
        fixture.writer.append(&records).unwrap();
        fixture.writer.maintain().unwrap();
        assert!(fixture.size() < 8 * SEGMENT_SIZE, "{} bytes in round {round}", fixture.size());
    }
    assert_eq!(fixture.model.len(), 100);
    assert_eq!(open(&fixture.disk).unwrap().0, fixture.model);
}

#[test]
fn a_drained_backlog_gives_its_space_back_without_further_sends() {
    let mut fixture = Fixture::new();
    for _ in 0..200 {
        fixture.write(&[Step::Send(0, 3000)]).unwrap();
        fixture.writer.maintain().unwrap();
    }
    assert!(fixture.size() > 20 * SEGMENT_SIZE);
    fixture.writer.append(&[Record::QueueOp(QueueOp::Remove(0, 0..200))]).unwrap();
    fixture.writer.maintain().unwrap();
    while fixture.writer.is_checkpointing() {
        fixture.writer.maintain().unwrap();
    }
    assert!(fixture.size() < 3 * SEGMENT_SIZE);
    assert_eq!(open(&fixture.disk).unwrap().0, Model::new());
}

#[test]
fn a_shared_body_is_written_once_and_outlives_its_first_message() {
    let mut fixture = Fixture::new();
    let before = fixture.size();
    fixture.write(&[Step::Send(2, 3 * BLOCK)]).unwrap();
    assert_eq!(fixture.size() - before, 4 * BLOCK as u64);
    add_garbage(&mut fixture);
    churn(&mut fixture, 0..2);
    assert_eq!(fixture.model.len(), 1);
    assert_eq!(open(&fixture.disk).unwrap().0, fixture.model);
}

#[test]
fn a_damaged_message_stops_neither_a_start_nor_compaction_and_keeps_its_bytes() {
    let mut fixture = Fixture::new();
    fixture.write(&[Step::Send(1, 100), Step::Send(1, 100)]).unwrap();
    add_garbage(&mut fixture);
    let mut disk = fixture.disk.lock();
    let segment = disk.segments.get_mut(&1).unwrap();
    let body = segment.windows(100).position(|bytes| bytes == [b'0'; 100]).unwrap();
    segment[body + 1] = b'!';
    drop(disk);
    (fixture.model, fixture.writer) = open(&fixture.disk).unwrap();
    assert!(fixture.model[&(1, 0)].0 == DAMAGED && fixture.model[&(1, 1)].0 != DAMAGED);

    churn(&mut fixture, 0..1);
    let (found, writer) = open(&fixture.disk).unwrap();
    assert_eq!(found, fixture.model);
    let raw_bytes = writer.read(1, &[0]).unwrap().damaged.remove(0).raw_bytes;
    assert!(raw_bytes.windows(4).any(|bytes| bytes == b"0!00"));
}

/// Adds so many consumed bytes to the active segment that it is worth compacting.
fn add_garbage(fixture: &mut Fixture) {
    let mut records = Vec::new();
    fixture.send(0..1, 8 * SEGMENT_SIZE as usize, &mut records);
    fixture.acknowledge(0, fixture.next - 1..fixture.next, &mut records);
    fixture.writer.append(&records).unwrap();
}

/// Sends messages through `queues`, and empties those, until the first segment has been compacted.
fn churn(fixture: &mut Fixture, queues: Range<QueueId>) {
    for _ in 0..100 {
        let mut records = Vec::new();
        fixture.send(0..1, 2000, &mut records);
        queues.clone().for_each(|queue| fixture.acknowledge(queue, 0..fixture.next, &mut records));
        fixture.writer.append(&records).unwrap();
        fixture.writer.maintain().unwrap();
    }
    assert!(!fixture.disk.lock().segments.contains_key(&1));
}

#[test]
fn a_later_format_is_refused_by_name() {
    let fixture = Fixture::new();
    fixture.disk.lock().segments.get_mut(&1).unwrap()[8] = 3;
    let error = open(&fixture.disk).err().unwrap().to_string();
    assert_eq!(error, "segment 1 has format version 3, which only a later FerryMQ can read");
}
