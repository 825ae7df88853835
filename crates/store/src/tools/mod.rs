//! The offline tools, which check, repair, export and import a journal.
//!
//! All tools except import read a snapshot, so they change nothing and can run beside a broker. A
//! `JournalScan` replays the snapshot as recovery would, but continues past damage. A new journal is
//! written by a `JournalBuilder`, which uses the broker's own writer.

mod builder;
mod damaged_header;
mod directory;
mod export_format;
mod lines;
mod rebuild;
mod report;
mod scan;
mod snapshot;
mod validate;

use std::io::{self, BufRead, Write};

use ferrymq_jms::Formats;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};

use super::{AdminFlags, Definition, JournalLocation, KeyHash, QueueId, Seq, SettingsRecord};
use builder::JournalBuilder;
pub use directory::Directory;
pub use report::{Report, Totals};
use scan::JournalScan;

/// Why a tool failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The journal cannot be read or written.
    #[error(transparent)]
    Store(#[from] super::Error),
    /// There is no journal at this location.
    #[error("{0} holds no journal; name the broker's with --data-dir or --store")]
    NoJournal(String),
    /// The target of a repair is inside the directory that is being repaired.
    #[error("{0} is inside the directory to repair, which must stay as it is")]
    Inside(String),
    /// The journal is damaged, so it cannot be exported.
    #[error("{0}`ferrymq store repair --into NEW` salvages the rest")]
    Damaged(Box<Report>),
    /// A line of the export is invalid.
    #[error("line {line} of the export: {what}")]
    Line {
        /// The number of the line, counting from 1.
        line: u64,
        /// What is wrong with the line.
        what: String,
    },
    /// Reading the export failed.
    #[error("cannot read the export: {0}")]
    Read(io::Error),
    /// Writing the export failed.
    #[error("cannot write the export: {0}")]
    Write(io::Error),
}

/// Everything that is stored for one [`QueueId`], except its messages.
struct Queue {
    id: QueueId,
    definition: Definition,
    mark: Seq,
    admin_flags: AdminFlags,
    creator: Option<Box<str>>,
    settings: Option<SettingsRecord>,
    enqueue_times: Vec<(Seq, i64)>,
    duplicates: Vec<KeyHash>,
}

impl Queue {
    fn is_users_marker(&self) -> bool {
        matches!(self.definition, Definition::HasUsers)
    }
}

/// A message's position and delivery state in one queue. The field names are part of the export
/// format.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct QueueEntry {
    queue: QueueId,
    number: Seq,
    redeliveries: u16,
    failures: u16,
    /// Whether the message's delivery time has come in this queue, whatever the clock says now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    due: bool,
}

/// Reads all confirmed data, and reports any damage.
pub fn check(formats: Formats, location: &dyn JournalLocation) -> Result<Report, Error> {
    let mut scan = JournalScan::open(location, formats)?;
    scan.for_each_message("checking", |_, _| Ok(()))?;
    Ok(scan.into_report())
}

/// Returns whether there is a journal that a broker with users has served. This replays the
/// journal as start-up does.
pub fn has_had_users(formats: Formats, location: &dyn JournalLocation) -> Result<bool, Error> {
    match JournalScan::open(location, formats) {
        Ok(scan) => Ok(scan.queues().any(|queue| queue.is_users_marker())),
        Err(Error::NoJournal(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Returns the queues to copy. If the broker `has_users`, they include the users marker, which a
/// journal lacks if it was last served by version 0.1.0 or before its first user was added.
fn queues_to_copy(scan: &JournalScan, has_users: bool) -> impl Iterator<Item = Queue> {
    let has_users = has_users || scan.may_have_lost_users_marker();
    let lacks_marker = has_users && !scan.queues().any(|queue| queue.is_users_marker());
    let marker = lacks_marker.then(|| Queue {
        id: scan.queues().map(|queue| queue.id).max().unwrap_or(0) + 1,
        definition: Definition::HasUsers,
        mark: 0,
        admin_flags: AdminFlags::default(),
        creator: None,
        settings: None,
        enqueue_times: Vec::new(),
        duplicates: Vec::new(),
    });
    scan.queues().chain(marker)
}

/// Copies all intact data into a new journal, and reports what was lost. If `has_users` is true,
/// the new journal is marked as protected by users.
pub fn repair(
    formats: Formats,
    location: &dyn JournalLocation,
    into: &dyn JournalLocation,
    has_users: bool,
) -> Result<Report, Error> {
    let mut scan = JournalScan::open(location, formats)?;
    if directory::is_inside(into, location) {
        return Err(Error::Inside(into.to_string()));
    }
    let mut builder = JournalBuilder::create(into, scan.epoch(), formats)?;
    queues_to_copy(&scan, has_users).try_for_each(|queue| builder.define(queue))?;
    scan.for_each_message("salvaging", |message, places| Ok(builder.add(message, &places)?))?;
    builder.finish()?;
    Ok(scan.into_report())
}

/// Writes all confirmed data to `output`. If any of it is damaged, this fails without writing the
/// last line, so that the export cannot be imported. If `has_users` is true, the export is marked
/// as protected by users.
pub fn export(
    formats: Formats,
    location: &dyn JournalLocation,
    output: impl Write,
    has_users: bool,
) -> Result<Totals, Error> {
    let mut scan = JournalScan::open(location, formats)?;
    let mut exporter = export_format::Exporter::begin(output, scan.epoch())?;
    let mut queues = 0;
    for queue in queues_to_copy(&scan, has_users) {
        exporter.queue(queue)?;
        queues += 1;
    }
    scan.for_each_message("exporting", |message, places| exporter.message(&message, places))?;
    let report = scan.into_report();
    if report.has_loss() {
        return Err(Error::Damaged(report.into()));
    }
    let totals = Totals { queues, ..report.totals };
    exporter.end(totals)?;
    Ok(totals)
}

/// Creates a journal from an export. `size` is the export's length, if known, for the progress bar.
pub fn import(
    formats: Formats,
    input: impl BufRead,
    size: Option<u64>,
    into: &dyn JournalLocation,
) -> Result<Totals, Error> {
    export_format::import(progress("importing", size).wrap_read(input), into, formats)
}

/// Returns a progress bar that counts bytes. It is drawn only if standard error is a terminal.
fn progress(label: &'static str, size: Option<u64>) -> ProgressBar {
    let (bar, template) = match size {
        Some(size) => {
            (ProgressBar::new(size), "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")
        }
        None => (ProgressBar::no_length(), "{msg} {spinner} {bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the progress bar template is valid");
    bar.with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}
