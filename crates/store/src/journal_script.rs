//! Builds journals with arbitrary content and valid checksums, from scripts that a fuzzer can
//! mutate.
//!
//! A script is a sequence of steps. Each step is an opcode byte followed by its operands:
//!
//! | Opcode | Operands | Effect |
//! |---|---|---|
//! | 0 to 2 | a two-byte length and a payload | Adds a frame of that kind. |
//! | 3 | none | Ends the batch. |
//! | 4 | how many segments back replay starts | Begins a segment. |
//! | 5 to 7 | a block and a byte in it | Afterwards flips a bit, truncates, or drops the segment. |

use bytes::{Buf, Bytes};

use super::SimulatedDisk;
use super::batch::Batch;
use super::segment::{BLOCK, FrameKind, Salt, SegmentHeader};

const FRAME_KINDS: [FrameKind; 3] =
    [FrameKind::QueueOp, FrameKind::Message, FrameKind::CheckpointRecord];
const END_BATCH: u8 = 3;
const BEGIN_SEGMENT: u8 = 4;
const FLIP: u8 = 5;
const CUT: u8 = 6;

/// Limits the size of a journal. Batches are padded, so a script could otherwise produce thousands
/// of times its own size.
const MAX_BLOCKS: usize = 24;

/// Returns the script that reproduces a journal. The journal must be undamaged.
pub fn from_disk(disk: &SimulatedDisk) -> Vec<u8> {
    let mut script = Vec::new();
    let segments = disk.lock().segments.clone();
    let mut next = 1;
    for (id, bytes) in segments {
        let header = SegmentHeader::read(disk, id).expect("a sample journal has intact headers");
        // Checkpoints refer to messages by segment id, so removed segments need placeholders.
        for _ in std::mem::replace(&mut next, id + 1)..id {
            script.extend([BEGIN_SEGMENT, 0, END_BATCH]);
        }
        script.extend([BEGIN_SEGMENT, (id - header.replay_from) as u8]);
        let mut at = BLOCK;
        while let Some((frames, next)) = header.salt.batch(&bytes, at) {
            for frame in frames {
                script.push(frame.kind as u8);
                script.extend((frame.payload.len() as u16).to_le_bytes());
                script.extend(frame.payload);
            }
            script.push(END_BATCH);
            at = next;
        }
    }
    script
}

/// Runs a script, and returns the disk that holds the resulting journal.
pub fn to_disk(mut script: &[u8]) -> SimulatedDisk {
    let (mut segments, mut damage) = (Vec::<Vec<u8>>::new(), Vec::new());
    let (mut header, mut batch) = (SegmentHeader::none(), None);
    while let Ok(step) = script.try_get_u8()
        && segments.iter().map(Vec::len).sum::<usize>() < MAX_BLOCKS * BLOCK
    {
        let end = segments.last().map_or(0, Vec::len) as u64;
        let begin = || {
            let mut batch = Batch::new(true, usize::MAX);
            batch.begin(&header, end);
            batch
        };
        match (step % 8, segments.last_mut()) {
            (BEGIN_SEGMENT, _) | (_, None) => {
                let (id, back) = (header.id + 1, script.try_get_u8().unwrap_or(0));
                let (salt, replay_from) = (Salt(id.into()), id.saturating_sub(back.into()));
                header = SegmentHeader {
                    id,
                    epoch: 1 << 41,
                    salt,
                    previous_end: end,
                    replay_from,
                    ..SegmentHeader::none()
                };
                segments.push(header.encode());
                batch = None;
            }
            (END_BATCH, Some(segment)) => {
                segment.extend(batch.take().unwrap_or_else(begin).seal().pieces().concat());
            }
            (kind @ ..END_BATCH, _) => {
                let length = script.try_get_u16_le().map_or(0, usize::from).min(script.len());
                let payload = Bytes::copy_from_slice(&script[..length]);
                batch.get_or_insert_with(begin).add(
                    FRAME_KINDS[kind as usize],
                    |_| (),
                    (&payload, None),
                );
                script.advance(length);
            }
            (how, _) => {
                let [block, byte] =
                    script.try_get_u16().unwrap_or(0).to_be_bytes().map(usize::from);
                damage.push((how, header.id, block % 8 * BLOCK + block / 8 % 4 * 256 + byte));
            }
        }
    }
    let disk = SimulatedDisk::new(0);
    let files = &mut disk.lock().segments;
    files.extend((1..).zip(segments));
    for (how, id, at) in damage {
        match (how, files.get_mut(&id)) {
            (FLIP, Some(bytes)) => bytes.get_mut(at).into_iter().for_each(|byte| *byte ^= 1),
            (CUT, Some(bytes)) => bytes.truncate(at),
            _ => drop(files.remove(&id)),
        }
    }
    disk.clone()
}

#[cfg(test)]
mod tests {
    use ferrymq_jms::Timestamp;

    use super::*;
    use crate::checkpoint_record::CheckpointRecord;
    use crate::ledger::{Location, MessageRef};
    use crate::{Definition, MessageSummary, Options, QueueOp, recover, serialize};

    fn frame(kind: FrameKind, what: &impl serde::Serialize) -> Vec<u8> {
        let mut payload = Vec::new();
        serialize(what, &mut payload);
        [&[kind as u8, payload.len() as u8, 0], &*payload].concat()
    }

    fn define(id: u64) -> Vec<u8> {
        frame(FrameKind::QueueOp, &QueueOp::Define(id, Definition::Transient.into()))
    }

    fn row(seq: u64, offset: u64, priority: u8) -> Vec<u8> {
        let location = Location { segment: 1, offset, size: 9 };
        let message_ref = MessageRef {
            location,
            body: None,
            overhead: 0,
            summary: MessageSummary { priority, ..MessageSummary::default() },
        };
        frame(FrameKind::CheckpointRecord, &CheckpointRecord::messages(1, &[(seq, message_ref)]))
    }

    #[test]
    fn a_number_out_of_range_is_damage_though_its_checksum_holds() {
        let start = |frame: Vec<u8>| {
            let script = [vec![BEGIN_SEGMENT, 0], define(1), frame, vec![END_BATCH]].concat();
            recover(
                Box::new(to_disk(&script)),
                Options::new(ferrymq_jms::Formats(&ferrymq_stomp::FORMATS)),
                Timestamp::MIN,
            )
            .map(drop)
        };
        start(row(0, 0, 9)).unwrap();
        for frame in [
            define(u64::MAX),
            frame(FrameKind::QueueOp, &QueueOp::Enqueue(1, u64::MAX)),
            frame(FrameKind::CheckpointRecord, &CheckpointRecord::NextQueue(u64::MAX)),
            row(u64::MAX, 0, 9),
            row(0, u64::MAX, 9),
            row(0, 0, 10),
        ] {
            assert!(start(frame).unwrap_err().to_string().ends_with("a record cannot be read"));
        }
    }

    #[test]
    fn operations_on_a_message_that_was_never_recorded_cause_no_panic() {
        let enqueue = |seq| frame(FrameKind::QueueOp, &QueueOp::Enqueue(1, seq));
        let start = |removed| {
            let remove = frame(FrameKind::QueueOp, &QueueOp::Remove(1, 0..removed));
            let frames = [define(1), enqueue(0), enqueue(1), remove].concat();
            let disk = to_disk(&[&[BEGIN_SEGMENT, 0], &*frames, &[END_BATCH]].concat());
            recover(
                Box::new(disk),
                Options::new(ferrymq_jms::Formats(&ferrymq_stomp::FORMATS)),
                Timestamp::MIN,
            )
            .map(drop)
        };
        start(2).unwrap();
        assert!(start(1).is_err(), "recovery must fail while a live message has no data");
    }
}
