//! Declares the queues of `SEND` frames that have RabbitMQ's queue arguments.

use std::ops::Range;

use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{Address, Context, Kind, Refusal, Target, Timestamp};

use crate::frame::Frame;
use crate::queue_arguments;

/// The most declarations that a connection remembers, and the most bytes of headers in each.
const MAX_REMEMBERED: usize = 16;
const MAX_REMEMBERED_SIZE: usize = 1 << 10;

/// The declarations that a connection has made in the current millisecond.
///
/// Some clients put the same arguments on every `SEND`, so a burst parses and declares them once.
/// They are not remembered for longer, because the queue may be deleted and must then be created
/// with its settings again.
#[derive(Default)]
pub(super) struct Declarations {
    time: Option<Timestamp>,
    /// Each address, with the header lines that held its arguments.
    made: Vec<(Address, Box<[u8]>)>,
}

impl HeapSize for Declarations {
    fn heap_size(&self) -> usize {
        let each = self.made.iter().map(|(address, lines)| address.heap_size() + lines.len());
        self.made.buffer_size() + each.sum::<usize>()
    }
}

impl Declarations {
    /// Gives the queues and subscriptions of `address` the settings that `frame` asks for. All its
    /// queue arguments are within `lines`.
    pub(super) fn declare(
        &mut self,
        context: &mut Context<'_>,
        address: &Address,
        frame: &Frame<'_>,
        lines: Range<usize>,
    ) -> Result<(), Refusal> {
        // As in RabbitMQ, a send to a topic or to a reply queue declares nothing.
        let is_declared = |target: &Target| {
            target.destination.kind() == Kind::Queue || target.subscription.is_some()
        };
        if self.time.replace(context.now) != Some(context.now) {
            self.made.clear();
        }
        let lines = &frame.bytes()[lines];
        if !address.targets().iter().any(is_declared)
            || self.made.iter().any(|(other, known)| **known == *lines && other == address)
        {
            return Ok(());
        }
        let settings = queue_arguments::read(frame)?;
        if !settings.is_empty() {
            context.broker.declare(address, &settings)?;
        }
        if self.made.len() < MAX_REMEMBERED && lines.len() <= MAX_REMEMBERED_SIZE {
            self.made.push((address.clone(), lines.into()));
        }
        Ok(())
    }
}
