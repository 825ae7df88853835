//! The interface to the spool, which stores large messages while they are still arriving.

use std::fmt::Debug;
use std::task::Poll;

use bytes::Bytes;

use crate::Refusal;

/// Stores partly received messages, so that a protocol need not know whether they are in memory or
/// on disk.
pub trait Spool {
    /// Starts a new message. `claimed` is the size that the sender announced, or an estimate.
    fn begin(&mut self, claimed: Option<usize>) -> Box<dyn PartialMessage>;
}

/// A partly received message. Dropping it discards the bytes received so far.
pub trait PartialMessage: Debug + Send {
    /// Appends the next bytes. The caller has already checked them against the message size limit.
    /// If they cannot be stored, [`Self::finish`] reports the error.
    fn append(&mut self, piece: &[u8]);

    /// Returns the complete message, or the reason why it is refused.
    ///
    /// While the result is pending, the protocol consumes no more input, and calls this again
    /// whenever it is given input. The server stops reading from the socket, and passes the same
    /// input again once the message is ready.
    fn finish(&mut self) -> Poll<Result<Bytes, Refusal>>;
}

/// A spool that keeps messages on the heap, has no memory limit and never waits. It is meant for
/// clients.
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
