//! Where a message waits for the rest of its bytes.

use std::fmt::Debug;
use std::task::Poll;

use bytes::Bytes;

use crate::Refusal;

/// Keeps half-received messages, so that a protocol need not know whether they are in memory.
pub trait Spool {
    /// Starts a message, with the size that its sender claims for it, or that is likely.
    fn begin(&mut self, claimed: Option<usize>) -> Box<dyn PartialMessage>;
}

/// A message of which some bytes have arrived. To drop it is to discard them.
pub trait PartialMessage: Debug + Send {
    /// Adds the next bytes, once they are known to be within the limit on a message's size.
    /// If they cannot be kept, [`Self::finish`] says why.
    fn append(&mut self, piece: &[u8]);

    /// All of the message, or why it is refused.
    ///
    /// While this is pending, the protocol consumes no more input, and asks again each time that
    /// it is given any. The server reads no more, and gives it the same input when it is time.
    fn finish(&mut self) -> Poll<Result<Bytes, Refusal>>;
}

/// A spool for clients, which has no budget and never waits.
#[derive(Debug)]
pub struct HeapSpool;

impl Spool for HeapSpool {
    fn begin(&mut self, _: Option<usize>) -> Box<dyn PartialMessage> {
        Box::new(Vec::new())
    }
}

impl PartialMessage for Vec<u8> {
    fn append(&mut self, piece: &[u8]) {
        self.extend_from_slice(piece);
    }

    fn finish(&mut self) -> Poll<Result<Bytes, Refusal>> {
        Poll::Ready(Ok(std::mem::take(self).into_boxed_slice().into()))
    }
}
