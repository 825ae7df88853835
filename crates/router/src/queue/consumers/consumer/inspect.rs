//! What an operator is shown of one consumer: its messages and its statistics.

use ferrymq_jms::{Access, Tag};
use ferrymq_store::Seq;

use super::Consumer;
use crate::queue::consumers::unacked::TransactionAcks;
use crate::queue::entry::Entry;
use crate::queue::scan::{Location, ScannedMessage};
use crate::queue::{BlockingConsumer, ConsumerFigures};

impl Consumer {
    /// Returns up to `most` of the consumer's messages from the tag `from` on. Assigned messages
    /// appear under the tags that they are about to get.
    pub(in crate::queue::consumers) fn scan(&self, from: Tag, most: usize) -> Vec<ScannedMessage> {
        let unacked = self.unacked.iter_from(from).take(most);
        let in_transactions = self.transactions.values().flat_map(TransactionAcks::iter);
        let assigned = (self.next_tag..).zip(&self.assigned).filter(|(tag, _)| *tag >= from);
        let mut all: Vec<_> = (unacked.chain(in_transactions.filter(|(tag, _)| *tag >= from)))
            .map(|(tag, unacked)| (tag, unacked.seq, &unacked.entry))
            .chain(assigned.take(most).map(|(tag, (seq, entry))| (tag, *seq, entry)))
            .collect();
        all.sort_by_key(|(tag, ..)| *tag);
        let scanned = |(tag, seq, entry): (Tag, Seq, &Entry)| {
            ScannedMessage::new(Location::Unacked(self.id, tag), seq, entry.clone())
        };
        all.into_iter().take(most).map(scanned).collect()
    }

    pub(in crate::queue::consumers) fn stats(&self) -> ConsumerFigures {
        let unacked = self.unacked.len() + self.assigned.len() + self.transacted;
        let access = match self.access {
            Access::Competing => "compete",
            Access::Exclusive => "exclusive",
            Access::Private => "private",
            Access::Browse => "browse",
        };
        ConsumerFigures {
            id: self.id.0,
            connection: self.mailbox.connection,
            access: access.into(),
            selector: self.selector.as_ref().map(|selector| selector.text().into()),
            priority: self.priority,
            unresponsive: self.is_unresponsive(),
            auto_acknowledge: self.settle_on_write,
            room: self.room().min(u32::MAX as usize),
            unacknowledged: if self.is_browser() { 0 } else { unacked },
            delivered: self.next_tag,
        }
    }

    pub(in crate::queue::consumers) fn as_blocking(&self) -> BlockingConsumer {
        BlockingConsumer { consumer: self.id.0, connection: self.mailbox.connection }
    }
}
