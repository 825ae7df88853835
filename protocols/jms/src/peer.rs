//! The interface between a connection to another broker node and the router.

use bytes::Bytes;

use crate::Refusal;

/// Carries the frames that the routers of two nodes exchange. A connection borrows it from
/// [`Broker::peer_channel`](crate::Broker::peer_channel).
///
/// The frames are opaque to the protocol, which only has to deliver each batch whole and in order.
/// Outgoing batches arrive as [`Event::PeerBatch`](crate::Event::PeerBatch).
pub trait PeerChannel {
    /// Declares that the other end of an accepted connection is a node. From then on, the
    /// connection carries only batches, and ends at any [`Event::Cancelled`](crate::Event::Cancelled).
    /// On a connection that this node dialled, the channel is open from the start.
    fn open(&mut self) -> Result<(), Refusal>;

    /// Passes the peer's next batch of frames to the router. A refusal ends the connection.
    fn receive(&mut self, batch: &Bytes) -> Result<(), Refusal>;
}

/// A batch of frames for a peer node. The peer receives `head` and `tail` as one buffer.
#[derive(Clone, Debug)]
pub struct PeerBatch {
    /// The first bytes of the batch, which are copied to the output.
    pub head: Vec<u8>,
    /// The remaining bytes, such as a large message, which are written without being copied.
    pub tail: Bytes,
}

impl PeerBatch {
    /// The most bytes by which a batch can exceed the message size limit.
    pub const OVERHEAD: usize = 4 << 20;
}
