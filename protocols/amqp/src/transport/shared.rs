//! The connection-wide state that the handshake, the sessions and the links all use.

use std::collections::VecDeque;

use ferrymq_jms::heap::{self, Buffer, HeapSize};

use super::config::Config;
use super::event::Event;
use super::incoming::PartialDelivery;
use super::writer::Writer;
use crate::codec::TxnId;

/// The settings, the outputs and the resource counts of one connection.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) config: Config,
    pub(super) writer: Writer,
    /// Events that the caller has not polled yet.
    pub(super) events: VecDeque<Event>,
    /// A delivery whose last frame has arrived. No input is read until the spool returns it.
    pub(super) completed: Option<Box<PartialDelivery>>,
    /// The `channel-max` of the peer's open frame.
    pub(super) peer_channel_max: u16,
    /// The number of links on all sessions.
    pub(super) link_count: usize,
    /// The total size of the partly received messages on all links.
    pub(super) partial_bytes: usize,
    /// The number of links that have a partly received message.
    pub(super) partial_count: usize,
    last_serial: u64,
}

impl HeapSize for Shared {
    #[inline]
    fn heap_size(&self) -> usize {
        let partials = self.partial_count + usize::from(self.completed.is_some());
        self.events.buffer_size()
            + partials * (heap::boxed::<PartialDelivery>() + heap::boxed::<TxnId>())
    }
}

impl Shared {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            writer: Writer::new(),
            events: VecDeque::new(),
            completed: None,
            peer_channel_max: 0,
            link_count: 0,
            partial_bytes: 0,
            partial_count: 0,
            last_serial: 0,
        }
    }

    /// Counts a link's partly received message. A `size` of zero means that the link has none.
    pub(super) fn add_partial(&mut self, size: usize) {
        self.partial_bytes += size;
        self.partial_count += usize::from(size > 0);
    }

    /// Reverses [`Self::add_partial`].
    pub(super) fn remove_partial(&mut self, size: usize) {
        self.partial_bytes -= size;
        self.partial_count -= usize::from(size > 0);
    }

    /// Returns a new number, which distinguishes sessions or links that reuse a channel or handle.
    pub(super) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }
}
