//! Keeps a connection from sending faster than the disk takes it.

use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use ferrymq_store::Position;

/// A connection may have two of these on their way to each log. That keeps the writer busy, and
/// its batches short enough that one flood does not hold up everyone's confirmations.
const STRIDE: usize = 2 << 20;

#[derive(Default)]
pub(super) struct JournalBackpressure([Strides; 2]);

#[derive(Default)]
struct Strides {
    /// How much had been recorded when the last stride ended.
    bytes: usize,
    last: Position,
    /// No more is read until this is written.
    awaited: Option<Position>,
}

impl JournalBackpressure {
    pub(super) fn update(&mut self, router: &Router, effects: &Effects) {
        for (log, strides) in Log::BOTH.into_iter().zip(&mut self.0) {
            let (bytes, position) = (effects.bytes(log), effects.position(log));
            if bytes - strides.bytes >= STRIDE {
                let awaited =
                    if bytes - strides.bytes >= 2 * STRIDE { position } else { strides.last };
                *strides = Strides { bytes, last: position, awaited: Some(awaited) };
            }
            strides.awaited.take_if(|awaited| *awaited <= router.durable(log));
        }
    }

    pub(super) fn is_ahead(&self) -> bool {
        self.0.iter().any(|strides| strides.awaited.is_some())
    }

    pub(super) fn awaited(&self, log: Log) -> Option<Position> {
        self.0[log as usize].awaited
    }
}
