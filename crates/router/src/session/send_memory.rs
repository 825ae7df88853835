//! Finds the permit that counts the bytes of a message which a session is given.

use std::ops::Range;
use std::sync::Arc;

use ferrymq_system::Permit;

use crate::resources::{Memory, MemoryPermit};
use crate::spool::Reserved;

/// Messages that are in no read buffer share a permit until it covers this much.
const MAX_SHARED_SIZE: usize = 64 << 10;

#[derive(Default)]
pub(super) struct SendMemory {
    /// The addresses of the input that is being handled, and the permit of its buffer.
    input: Option<(Range<usize>, Arc<MemoryPermit>)>,
    /// The permit of the latest messages that were in no read buffer.
    shared: Option<Arc<MemoryPermit>>,
    /// What the spool has reserved for the next large message.
    reserved: Option<Reserved>,
}

impl SendMemory {
    #[inline]
    pub(super) fn set_input(&mut self, input: &[u8], permit: Option<&Arc<MemoryPermit>>) {
        let start = input.as_ptr().addr();
        let for_input = |buffer: &Arc<MemoryPermit>| match buffer.bytes() > 2 * input.len() {
            true => buffer.for_read(),
            false => Arc::clone(buffer),
        };
        self.input = permit.map(|permit| (start..start + input.len(), for_input(permit)));
    }

    pub(super) fn set_reserved(&mut self, reserved: Option<Reserved>) {
        self.reserved = reserved;
    }

    /// Returns how much of the input follows a message.
    #[inline]
    pub(super) fn input_after(&self, message: &[u8]) -> usize {
        let end = message.as_ptr_range().end.addr();
        self.input
            .as_ref()
            .filter(|(input, _)| input.contains(&end))
            .map_or(0, |(input, _)| input.end - end)
    }

    /// Returns the permit that counts a message's bytes, and the room that is reserved for it. A
    /// reservation may have been for an earlier message that the protocol refused.
    #[inline]
    pub(super) fn permit_for(
        &mut self,
        message: &[u8],
        memory: &Memory,
    ) -> (Arc<MemoryPermit>, Option<Box<Permit>>) {
        if let Some((input, permit)) = &self.input
            && input.contains(&message.as_ptr().addr())
        {
            return (Arc::clone(permit), None);
        } else if let Some(Reserved { memory, room }) =
            self.reserved.take_if(|reserved| reserved.memory.bytes() / 2 <= message.len())
        {
            return (memory, Some(room.into()));
        }
        self.shared.take_if(|shared| shared.bytes() + message.len() > MAX_SHARED_SIZE);
        let shared = self.shared.get_or_insert_with(|| memory.permit(0));
        shared.add(message.len());
        (Arc::clone(shared), None)
    }

    /// Lets go of the permits, so that they end with their messages.
    #[inline]
    pub(super) fn finish_read(&mut self) {
        self.shared = None;
    }
}
