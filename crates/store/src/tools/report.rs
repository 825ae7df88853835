//! The report of a check or a repair, and its text.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::storage::{SegmentId, Storage};
use crate::{Definition, QueueId, Seq};

const LOST_OPS_WARNING: &str = "Where notes may be lost, messages and queues may be gone without a trace, \
    acknowledged messages may come back, a transaction may be partial, and failure counts and \
    duplicate ids may be out of date. Every message that is kept is marked as redelivered.";

/// Two damaged ranges of the same kind are reported as one if they are fewer bytes apart than this.
const MERGE_DISTANCE: u64 = 64;

/// What a tool found in a journal.
#[derive(Debug, Default)]
pub struct Report {
    /// The counts of the intact queues and messages.
    pub totals: Totals,
    damage: BTreeMap<(SegmentId, u64), Damage>,
    pub(super) torn_tail: Option<(String, usize)>,
    /// The name and the message count of each lost-and-found queue.
    pub(super) found: Vec<(String, usize)>,
}

/// Counts of queues and messages. A message is counted once for each queue that holds it. The field
/// names are part of the export format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Totals {
    pub(super) queues: u64,
    pub(super) messages: u64,
}

/// One damaged range of a segment.
#[derive(Debug, Default)]
pub(super) struct Damage {
    file: String,
    end: u64,
    what: &'static str,
    /// Whether the range may have held queue operations or checkpoint records, and not only
    /// messages.
    pub(super) may_hold_ops: bool,
    lost: BTreeMap<String, Vec<Range<Seq>>>,
}

impl Report {
    /// Returns whether any confirmed data is damaged.
    pub fn has_damage(&self) -> bool {
        !self.damage.is_empty()
    }

    /// Returns whether the damage has cost anything that the broker still has a use for. Damage to a
    /// message that was consumed or set aside has not.
    pub(super) fn has_loss(&self) -> bool {
        self.damage.values().any(|damage| damage.may_hold_ops || !damage.lost.is_empty())
    }

    pub(super) fn damage(
        &mut self,
        segment: SegmentId,
        span: Range<u64>,
        what: &'static str,
    ) -> &mut Damage {
        let new = Damage { end: span.end, what, ..Damage::default() };
        self.damage.entry((segment, span.start)).or_insert(new)
    }

    /// Returns the known damage that `span` starts in or continues, or else records a new one.
    pub(super) fn damage_around(
        &mut self,
        segment: SegmentId,
        span: Range<u64>,
        what: &'static str,
    ) -> &mut Damage {
        let before = self.damage.range((segment, 0)..=(segment, span.start)).next_back();
        let known = before.filter(|(_, damage)| {
            span.start < damage.end
                || damage.what == what && span.start - damage.end < MERGE_DISTANCE
        });
        let start = known.map_or(span.start, |((_, start), _)| *start);
        let damage = self.damage(segment, start..span.end, what);
        damage.end = damage.end.max(span.end);
        damage
    }

    pub(super) fn name_files(&mut self, storage: &dyn Storage) {
        self.damage.iter_mut().for_each(|((id, _), damage)| damage.file = storage.describe(*id));
    }
}

impl Damage {
    pub(super) fn lose(&mut self, queue: String, number: Seq) {
        let runs = self.lost.entry(queue).or_default();
        match runs.last_mut() {
            Some(run) if run.end == number => run.end += 1,
            _ => runs.push(number..number + 1),
        }
    }
}

/// Returns a queue's name for reports. It is unique among the queues that a broker has at one time.
pub(super) fn display_name(id: QueueId, definition: &Definition) -> String {
    match definition {
        Definition::Queue(name) => format!("queue {name:?}"),
        Definition::Subscription(record) | Definition::OwnedSubscription(record, _) => {
            match (&record.of_client, &record.of_topic) {
                (Some(client), _) => format!("subscription {:?} of client {client:?}", record.name),
                (_, Some(topic)) => format!("subscription {:?} of topic {topic:?}", record.name),
                _ => format!("subscription {:?}", record.name),
            }
        }
        Definition::QueueDuplicates(name) => format!("the duplicate ids of queue {name:?}"),
        Definition::TopicDuplicates(name) => format!("the duplicate ids of topic {name:?}"),
        Definition::Outbox(node, _) => format!("the store-and-forward queue for node {node:?}"),
        Definition::Inbox(node, _) => format!("the last number from node {node:?}"),
        Definition::Interest(node, _) => format!("interest {id} of node {node:?}"),
        Definition::Node(_) => "the name of this node".into(),
        Definition::HasUsers => "the record that the broker has users".into(),
        Definition::Schedules => "the schedules".into(),
        Definition::Replay(to, _) => format!("the unfinished replay to subscription {to}"),
        Definition::Branch(record) => format!("the XA branch {:?}", record.xid),
        Definition::SendHistory(id) => format!("the latest sends of connection {id:?}"),
        Definition::Transient => format!("the dead letters of deleted subscription {id}"),
    }
}

/// Writes complete lines, and nothing for a journal without findings.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((_, offset), Damage { file, what, may_hold_ops, lost, .. }) in &self.damage {
            writeln!(f, "{file} is damaged at offset {offset}: {what}")?;
            for (queue, runs) in lost {
                let runs = runs.iter().map(|run| match run.end - 1 {
                    last if last == run.start => last.to_string(),
                    last => format!("{}-{last}", run.start),
                });
                writeln!(f, "  lost from {queue}: {}", runs.collect::<Vec<_>>().join(", "))?;
            }
            if *may_hold_ops {
                writeln!(f, "  notes may be lost")?;
            } else if lost.is_empty() {
                writeln!(f, "  no waiting message is lost")?;
            }
        }
        if self.damage.values().any(|damage| damage.may_hold_ops) {
            writeln!(f, "{LOST_OPS_WARNING}")?;
        }
        for (queue, count) in &self.found {
            writeln!(f, "repair keeps messages whose own queue is not known in {queue}: {count}")?;
        }
        self.torn_tail.iter().try_for_each(|(file, offset)| {
            writeln!(
                f,
                "{file} has a torn tail at offset {offset}, which is left out: \
                 a last write that a crash cut short, or that is still going on"
            )
        })
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} message{}", self.messages, if self.messages == 1 { "" } else { "s" })
    }
}
