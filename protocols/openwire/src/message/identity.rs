//! The OpenWire id of a message that no OpenWire producer has sent.

use crate::codec::{MessageId, ProducerId, Text};

/// The Java client detects duplicates within a window of sequence numbers for each producer, and its
/// cost grows with their range. The broker's serials are therefore spread over many producers.
const SEQUENCE_BITS: u32 = 12;

/// Makes OpenWire ids from the broker's ids, and reuses its buffer.
#[derive(Default)]
pub(super) struct BrokerIdentity {
    /// The text of the id. It begins with the producer's connection id, which has the epoch.
    text: Vec<u8>,
}

impl BrokerIdentity {
    /// Returns an id that is the same for every dispatch of a message, also after a restart.
    #[inline]
    pub(super) fn of(&mut self, id: ferrymq_jms::MessageId) -> MessageId<'_> {
        self.text.clear();
        id.write(|piece| self.text.extend_from_slice(piece.as_bytes()));
        let serial_start = self.text.iter().rposition(|&byte| byte == b'-').unwrap_or(0);
        let (producer, sequence) = numbered(Text(&self.text[..serial_start]), 0, id.serial);
        MessageId { text: Some(Text(&self.text)), producer, sequence, broker_sequence: 0 }
    }
}

/// Returns the producer and the sequence number that stand for `serial` within a session.
#[inline]
pub(crate) fn numbered(connection: Text<'_>, session: i64, serial: u64) -> (ProducerId<'_>, i64) {
    let (value, sequence) = (serial >> SEQUENCE_BITS, serial % (1 << SEQUENCE_BITS) + 1);
    (ProducerId { connection, session, value: value as i64 }, sequence as i64)
}
