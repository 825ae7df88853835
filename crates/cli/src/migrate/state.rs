//! The record of the messages in flight, which lets an interrupted migration resume.
//!
//! Each message gets a random duplicate id, which is recorded with the message's fingerprint before
//! it is sent. A later run gives a message with that fingerprint the same id, so FerryMQ drops it
//! if it has it. An id that was computed from the content would not do, because a queue may hold
//! equal messages. Losing the record can duplicate messages, and cannot lose any.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{fs, mem};

use ferrymq_system::files;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use uuid::Uuid;

use crate::failure::{Failure, FailureKind};

/// How many acknowledged messages stay in the record, in case the acknowledgements are lost.
const ACKNOWLEDGED_KEPT: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    fingerprint: String,
    duplicate_id: String,
    /// Whether the source may have removed the message. A message with this fingerprint may then
    /// be another one.
    is_acknowledged: bool,
}

/// The entries of each backlog, by the source and the backlog's name.
type Record = BTreeMap<String, Vec<Entry>>;

pub(super) struct State {
    path: PathBuf,
    source: String,
    /// The entries that earlier transfers left, apart from those of the current backlog.
    record: Record,
    key: String,
    /// The current backlog's entries from earlier runs that no message has matched yet.
    inherited: Vec<Entry>,
    /// The fingerprints that several inherited entries have.
    repeated: HashSet<String>,
    acknowledged: Vec<Entry>,
    batch: Vec<Entry>,
}

/// What an earlier run may have done with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum History {
    New,
    /// The message may have been sent, and has the same duplicate id again.
    Resent,
    /// Either this message or an equal one was sent, so it is sent as a new one.
    Ambiguous,
}

impl State {
    pub(super) fn load(path: PathBuf, source: String) -> Result<Self, Failure> {
        let unreadable = |why: &dyn std::fmt::Display| {
            FailureKind::Usage.because(format!("cannot read {} (--state): {why}", path.display()))
        };
        let record = match fs::read(&path) {
            Ok(json) => serde_json::from_slice(&json).map_err(|why| unreadable(&why))?,
            Err(error) if error.kind() == ErrorKind::NotFound => Record::new(),
            Err(error) => return Err(unreadable(&error)),
        };
        let (key, inherited, repeated, acknowledged, batch) = Default::default();
        let state = Self { path, source, record, key, inherited, repeated, acknowledged, batch };
        // A file that cannot be written must be noticed before any message is taken.
        state.write(&state.record)?;
        Ok(state)
    }

    /// Begins the transfer of a backlog.
    pub(super) fn begin(&mut self, backlog: &str) {
        self.key = self.key_of(backlog);
        self.inherited = self.record.remove(&self.key).unwrap_or_default();
        let mut seen = HashSet::new();
        let fingerprints = self.inherited.iter().map(|entry| &entry.fingerprint);
        self.repeated = fingerprints.filter(|one| !seen.insert(*one)).cloned().collect();
    }

    /// Adds a message to the batch, and returns its duplicate id.
    pub(super) fn add(&mut self, fingerprint: String, has_message_id: bool) -> (String, History) {
        // A message id names one message (AMQP 1.0, section 3.2.4), unless it was seen to repeat.
        let is_unique = has_message_id && !self.repeated.contains(&fingerprint);
        let candidates = self.inherited.iter().enumerate();
        let found = candidates
            .filter(|(_, entry)| entry.fingerprint == fingerprint)
            .min_by_key(|(_, entry)| entry.is_acknowledged);
        let earlier = found.map(|(index, _)| index).map(|index| self.inherited.remove(index));
        let (duplicate_id, history) = match earlier {
            Some(entry) if is_unique || !entry.is_acknowledged => {
                (entry.duplicate_id, History::Resent)
            }
            Some(_) => (Uuid::new_v4().to_string(), History::Ambiguous),
            None => (Uuid::new_v4().to_string(), History::New),
        };
        let entry =
            Entry { fingerprint, duplicate_id: duplicate_id.clone(), is_acknowledged: false };
        self.batch.push(entry);
        (duplicate_id, history)
    }

    /// Records the batch. This must be done before it is sent.
    pub(super) fn save(&self) -> Result<(), Failure> {
        let mut record = self.record.clone();
        record.insert(self.key.clone(), self.entries());
        self.write(&record)
    }

    /// Records which messages of the batch FerryMQ has. This must be done before they are
    /// acknowledged.
    pub(super) fn confirm(&mut self, accepted: impl Iterator<Item = bool>) -> Result<(), Failure> {
        let excess = self.acknowledged.len().saturating_sub(ACKNOWLEDGED_KEPT);
        self.acknowledged.drain(..excess);
        let batch = mem::take(&mut self.batch).into_iter().zip(accepted);
        let accepted = batch.filter(|(_, is_accepted)| *is_accepted);
        self.acknowledged
            .extend(accepted.map(|(entry, _)| Entry { is_acknowledged: true, ..entry }));
        self.save()
    }

    /// Ends the transfer of a backlog. `is_settled` says that the source has read every
    /// acknowledgement.
    pub(super) fn end(&mut self, is_settled: bool) -> Result<(), Failure> {
        if is_settled {
            self.acknowledged.clear();
        }
        let entries = self.entries();
        (self.inherited, self.acknowledged, self.batch) = Default::default();
        if !entries.is_empty() {
            self.record.insert(mem::take(&mut self.key), entries);
        }
        self.write(&self.record)
    }

    /// Forgets backlogs that are empty at the source, and deletes the file if no other is in it.
    pub(super) fn forget<'a>(
        &mut self,
        backlogs: impl Iterator<Item = &'a str>,
    ) -> Result<(), Failure> {
        for backlog in backlogs {
            self.record.remove(&self.key_of(backlog));
        }
        match self.record.is_empty() {
            true => fs::remove_file(&self.path).map_err(|error| self.unwritable(error)),
            false => self.write(&self.record),
        }
    }

    fn key_of(&self, backlog: &str) -> String {
        format!("{} {backlog}", self.source)
    }

    fn entries(&self) -> Vec<Entry> {
        [&*self.inherited, &self.acknowledged, &self.batch].concat()
    }

    fn write(&self, record: &Record) -> Result<(), Failure> {
        let replace = || {
            let target = files::target_of(&self.path)?;
            let mut file = NamedTempFile::new_in(target.parent().unwrap_or(Path::new("/")))?;
            file.write_all(&serde_json::to_vec(record)?)?;
            files::replace(&target, file)
        };
        replace().map_err(|error| self.unwritable(error))
    }

    fn unwritable(&self, error: io::Error) -> Failure {
        Failure::other(format!("cannot write {} (--state): {error}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Interrupts a run that has sent `sent`, and returns what the next run makes of `delivered`.
    fn resume(sent: &[&str], is_confirmed: bool, delivered: &[&str], has_id: bool) -> Vec<History> {
        let directory = tempfile::tempdir().unwrap();
        let start = || {
            let mut state = State::load(directory.path().join("state"), "old".into()).unwrap();
            state.begin("orders");
            state
        };
        let mut first = start();
        let ids: Vec<_> = sent.iter().map(|one| first.add(one.to_string(), has_id).0).collect();
        first.save().unwrap();
        if is_confirmed {
            first.confirm(sent.iter().map(|_| true)).unwrap();
        }
        let mut second = start();
        let add = |one: &&str| {
            let (id, history) = second.add(one.to_string(), has_id);
            assert_eq!(ids.contains(&id), history == History::Resent);
            history
        };
        delivered.iter().map(add).collect()
    }

    #[test]
    fn each_unacknowledged_message_gets_its_id_back_once() {
        let histories = resume(&["a", "a"], false, &["a", "b", "a", "a"], false);
        assert_eq!(histories, [History::Resent, History::New, History::Resent, History::New]);
    }

    #[test]
    fn an_acknowledged_message_is_recognised_only_by_a_message_id_that_does_not_repeat() {
        assert_eq!(resume(&["a"], true, &["a"], true), [History::Resent]);
        assert_eq!(resume(&["a"], true, &["a"], false), [History::Ambiguous]);
        assert_eq!(resume(&["a", "a"], true, &["a"], true), [History::Ambiguous]);
    }
}
