//! The migration from format 1, which gives distinct ids to stored messages that share one.
//!
//! All copies of a published message have one id. In format 1 a copy kept that id when it left its
//! subscription, so two copies could meet in one queue, where an id no longer named one message.
//! The router now renews the id of such a copy, and this module does the same for stored copies.

use std::sync::Arc;

use ferrymq_jms::{Message, MessageId};
use foldhash::HashMap;
use tracing::info;

use super::record::{Definition, MessageSummary, QueueId, QueueOp, Record, Seq};
use super::{Error, Writer};

/// The most that is read from the journal at once, unless one message is larger.
const WINDOW_BYTES: u64 = 4 << 20;

/// Reads every stored message, and renews the ids that could name two messages of one queue.
///
/// Afterwards an id is shared only by copies of a published message in different subscriptions.
/// Each batch is complete by itself, so a run that is interrupted can simply be repeated.
pub(super) fn separate_shared_ids(writer: &mut Writer) -> Result<(), Error> {
    let is_queue = |definition: &Definition| matches!(definition, Definition::Queue(_));
    let mut queues: Vec<_> =
        writer.queues().map(|queue| (is_queue(queue.definition()), queue.id)).collect();
    // Subscriptions come first, so that the copies which have not moved keep their id.
    queues.sort_unstable();
    let (mut everywhere, mut renewed) = (IdSet::default(), 0);
    for (is_queue, queue) in queues {
        let (mut in_this_queue, mut next) = (IdSet::default(), 0);
        while let window @ [.., (last, _)] = &window_from(writer, queue, next)[..] {
            next = last + 1;
            let mut records = Vec::new();
            let seqs: Vec<_> = window.iter().map(|(seq, _)| *seq).collect();
            // A damaged message stays as it is, and is set aside when its queue reads it.
            for (seq, message) in writer.read(queue, &seqs)?.messages {
                let (mut incoming, mut metadata) =
                    (message.incoming().clone(), message.metadata().clone());
                let is_first_anywhere = everywhere.insert(metadata.id);
                if if is_queue { is_first_anywhere } else { in_this_queue.insert(metadata.id) } {
                    continue;
                }
                renewed += 1;
                incoming.annotate().original_id.get_or_insert(metadata.id);
                metadata.id = replacement_id(metadata.id, writer.epoch(), renewed);
                let (_, summary) = window[seqs.partition_point(|other| *other < seq)];
                let is_due = incoming.headers.deliver_at.is_some() && summary.deliver_at.is_none();
                records.push(Record::Message(Message::new(incoming, metadata, Arc::new(()))));
                records.extend(
                    QueueOp::enqueue_with_history(queue, seq, summary.attempts, is_due)
                        .map(Record::QueueOp),
                );
            }
            if !records.is_empty() {
                writer.append(&records)?;
                writer.maintain()?;
            }
        }
    }
    if renewed > 0 {
        info!(messages = renewed, "gave new ids to stored messages that shared one");
    }
    Ok(())
}

/// Returns a new id for a copy. Its serial counts down from the top of the node's range, while the
/// router's serials count up from the bottom.
fn replacement_id(original: MessageId, epoch: u64, count: u64) -> MessageId {
    let last_serial_of_node = original.serial | ((1 << MessageId::NODE_SHIFT) - 1);
    MessageId { epoch, serial: last_serial_of_node - count }
}

fn window_from(writer: &Writer, queue: QueueId, from: Seq) -> Vec<(Seq, MessageSummary)> {
    let mut bytes = 0;
    let messages = writer.queue(queue).messages_from(from).take_while(|(_, size, _)| {
        let fits = bytes < WINDOW_BYTES;
        bytes += u64::from(*size);
        fits
    });
    messages.map(|(seq, _, summary)| (seq, summary)).collect()
}

/// A bitmap of ids. Serials are mostly consecutive, so an id costs less than a byte.
#[derive(Default)]
struct IdSet(HashMap<(u64, u64), u128>);

impl IdSet {
    /// Returns whether the id is new.
    fn insert(&mut self, MessageId { epoch, serial }: MessageId) -> bool {
        let (bits, bit) = (self.0.entry((epoch, serial / 128)).or_default(), 1 << (serial % 128));
        std::mem::replace(bits, *bits | bit) & bit == 0
    }
}
