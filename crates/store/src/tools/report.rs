//! What a survey found, in words.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::storage::{SegmentId, Storage};
use crate::{Definition, QueueId, Seq};

const LOST_NOTES: &str = "Where notes may be lost, messages and queues may be gone without a trace, \
    acknowledged messages may come back, a transaction may be partial, and failure counts and \
    duplicate ids may be out of date. Every message that is kept is marked as redelivered.";

/// Damage of one kind with fewer bytes than this between is one place.
const NEAR: u64 = 64;

#[derive(Debug, Default)]
pub struct Report {
    /// What is whole.
    pub totals: Totals,
    damage: BTreeMap<(SegmentId, u64), Damage>,
    pub(super) torn_tail: Option<(String, usize)>,
    /// The queues for messages whose own queue is not known, and how many each has.
    pub(super) found: Vec<(String, usize)>,
}

/// A message counts once for each queue that has it. The fields are part of the export format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Totals {
    pub(super) queues: u64,
    pub(super) messages: u64,
}

/// One damaged place.
#[derive(Debug, Default)]
pub(super) struct Damage {
    file: String,
    end: u64,
    what: &'static str,
    /// Whether it may have held more than messages.
    pub(super) has_notes: bool,
    lost: BTreeMap<String, Vec<Range<Seq>>>,
}

impl Report {
    pub fn has_damage(&self) -> bool {
        !self.damage.is_empty()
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

    /// The known damage that `span` starts in or continues, or else a new one.
    pub(super) fn damage_around(
        &mut self,
        segment: SegmentId,
        span: Range<u64>,
        what: &'static str,
    ) -> &mut Damage {
        let before = self.damage.range((segment, 0)..=(segment, span.start)).next_back();
        let known = before
            .filter(|(_, it)| span.start < it.end || it.what == what && span.start - it.end < NEAR);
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

/// What to call a queue. No two that a broker has at once are called the same.
pub(super) fn title(id: QueueId, definition: &Definition) -> String {
    match definition {
        Definition::Queue(name) => format!("queue {name:?}"),
        Definition::Subscription(it) | Definition::OwnedSubscription(it, _) => {
            match (&it.of_client, &it.of_topic) {
                (Some(client), _) => format!("subscription {:?} of client {client:?}", it.name),
                (_, Some(topic)) => format!("subscription {:?} of topic {topic:?}", it.name),
                _ => format!("subscription {:?}", it.name),
            }
        }
        Definition::QueueDuplicates(name) => format!("the duplicate ids of queue {name:?}"),
        Definition::TopicDuplicates(name) => format!("the duplicate ids of topic {name:?}"),
        Definition::Outbox(node, _) => format!("the outbox for node {node:?}"),
        Definition::Inbox(node, _) => format!("the last number from node {node:?}"),
        Definition::Interest(node, _) => format!("interest {id} of node {node:?}"),
        Definition::Node(_) => "the name of this node".into(),
        Definition::HasUsers => "the record that the broker has users".into(),
        Definition::Transient => format!("the dead letters of deleted subscription {id}"),
    }
}

/// Whole lines, and none for a journal that is in order.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((_, offset), Damage { file, what, has_notes, lost, .. }) in &self.damage {
            writeln!(f, "{file} is damaged at offset {offset}: {what}")?;
            for (queue, runs) in lost {
                let runs = runs.iter().map(|run| match run.end - 1 {
                    last if last == run.start => last.to_string(),
                    last => format!("{}-{last}", run.start),
                });
                writeln!(f, "  lost from {queue}: {}", runs.collect::<Vec<_>>().join(", "))?;
            }
            if *has_notes {
                writeln!(f, "  notes may be lost")?;
            } else if lost.is_empty() {
                writeln!(f, "  no waiting message is lost")?;
            }
        }
        if self.damage.values().any(|damage| damage.has_notes) {
            writeln!(f, "{LOST_NOTES}")?;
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
