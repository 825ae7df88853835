//! Keeps a connection from sending faster than the logs are written.

use ferrymq_store::Position;

use crate::disk::{Disk, Log};
use crate::effects::Effects;

/// A connection may have two chunks of this size on their way to each log. That keeps the log's thread
/// busy, and keeps its batches so short that one flood does not delay everyone's confirmations.
const CHUNK_SIZE: usize = 2 << 20;

#[derive(Default)]
pub(super) struct JournalBackpressure([LogProgress; 2]);

#[derive(Default)]
struct LogProgress {
    /// How many bytes the session had recorded when its last chunk ended.
    bytes: usize,
    /// The position at which the last chunk ended.
    chunk_end: Position,
    /// The connection reads nothing more until the log has reached this position.
    awaited: Option<Position>,
}

impl JournalBackpressure {
    pub(super) fn update(&mut self, disk: &Disk, effects: &Effects) {
        for (log, progress) in Log::BOTH.into_iter().zip(&mut self.0) {
            let (bytes, position) = (effects.bytes(log), effects.position(log));
            let added = bytes - progress.bytes;
            if added >= CHUNK_SIZE {
                let awaited = if added >= 2 * CHUNK_SIZE { position } else { progress.chunk_end };
                *progress = LogProgress { bytes, chunk_end: position, awaited: Some(awaited) };
            }
            progress.awaited.take_if(|awaited| *awaited <= disk.durable(log));
        }
    }

    pub(super) fn is_active(&self) -> bool {
        self.0.iter().any(|progress| progress.awaited.is_some())
    }

    pub(super) fn awaited(&self, log: Log) -> Option<Position> {
        self.0[log as usize].awaited
    }
}
