//! What an operator is shown of one consumer: its messages and its statistics.

use ferrymq_jms::{Access, Tag};
use ferrymq_store::Seq;

use super::Consumer;
use crate::queue::arrivals::Arrivals;
use crate::queue::consumers::unacked::{TransactionAcks, Unacked};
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
        all.into_iter().take(most).map(|(tag, seq, entry)| self.scanned(tag, seq, entry)).collect()
    }

    /// Returns some of the consumer's messages, which include its first in each of these `runs`.
    pub(in crate::queue::consumers) fn first_unacked(
        &self,
        runs: &Arrivals,
    ) -> Vec<ScannedMessage> {
        let seq_of = |(_, unacked): &(Tag, &Unacked)| unacked.seq;
        let in_transactions =
            self.transactions.values().flat_map(|acks| runs.first_of_each_run(acks.iter(), seq_of));
        let unacked = runs.first_of_each_run(self.unacked.iter_from(0), seq_of);
        let assigned = (self.next_tag..).zip(&self.assigned);
        let assigned = runs.first_of_each_run(assigned, |(_, (seq, _))| *seq);
        (unacked.chain(in_transactions).map(|(tag, unacked)| (tag, unacked.seq, &unacked.entry)))
            .chain(assigned.map(|(tag, (seq, entry))| (tag, *seq, entry)))
            .map(|(tag, seq, entry)| self.scanned(tag, seq, entry))
            .collect()
    }

    fn scanned(&self, tag: Tag, seq: Seq, entry: &Entry) -> ScannedMessage {
        ScannedMessage::new(Location::Unacked(self.id, tag), seq, entry.clone())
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
