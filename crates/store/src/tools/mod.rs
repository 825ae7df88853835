//! What an operator does with a journal: check it, repair it, export it and import it.
//!
//! All but import read a `Snapshot`, which changes nothing and needs no broker to stop. A `Survey`
//! replays it as start-up would, but goes on past damage. Whatever is written goes through a
//! `Builder`, and so through the broker's own writer.

mod archive;
mod builder;
mod directory;
mod lines;
mod report;
mod rubble;
mod salvage;
mod snapshot;
mod survey;
mod usable;

use ferrymq_jms::Formats;
use std::collections::VecDeque;
use std::io::{self, BufRead, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};

use super::{AdminFlags, Definition, JournalLocation, KeyHash, QueueId, Seq};
use builder::Builder;
pub use directory::Directory;
pub use report::{Report, Totals};
use survey::Survey;

/// Why a tool could not do its job.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] super::Error),
    #[error("{0} holds no journal; name the broker's with --data-dir or --store")]
    NoJournal(String),
    #[error("{0} is inside the directory to repair, which must stay as it is")]
    Inside(String),
    #[error("{0}`ferrymq store repair --into NEW` salvages the rest")]
    Damaged(Box<Report>),
    #[error("line {line} of the export: {what}")]
    Line { line: u64, what: String },
    #[error("cannot read the export: {0}")]
    Read(io::Error),
    #[error("cannot write the export: {0}")]
    Write(io::Error),
}

/// A queue, a subscription or a window of duplicate ids, without its messages.
struct Queue {
    id: QueueId,
    definition: Definition,
    mark: Seq,
    orders: AdminFlags,
    duplicates: VecDeque<KeyHash>,
}

impl Queue {
    fn is_users_marker(&self) -> bool {
        matches!(self.definition, Definition::HasUsers)
    }
}

/// A message's place in one queue. Its fields are part of the export format.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Place {
    queue: QueueId,
    number: Seq,
    redeliveries: u16,
    failures: u16,
    /// Whether the message's delivery time has come in this queue, whatever the clock says now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    due: bool,
}

/// Reads all that is confirmed.
pub fn check(formats: Formats, home: &dyn JournalLocation) -> Result<Report, Error> {
    let mut survey = Survey::take(home, formats)?;
    survey.walk("checking", |_, _| Ok(()))?;
    Ok(survey.into_report())
}

/// Returns whether there is a journal that a broker with users has served. This replays the
/// journal as start-up does.
pub fn has_had_users(formats: Formats, home: &dyn JournalLocation) -> Result<bool, Error> {
    match Survey::take(home, formats) {
        Ok(survey) => Ok(survey.queues().any(|queue| queue.is_users_marker())),
        Err(Error::NoJournal(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The queues to copy. If the broker `has_users`, they include the marker that says so, which a
/// journal lacks if it was last served by version 0.1.0 or before its first user was added.
fn queues_to_copy(survey: &Survey, has_users: bool) -> impl Iterator<Item = Queue> {
    let has_users = has_users || survey.may_have_lost_users_marker();
    let lacks_marker = has_users && !survey.queues().any(|queue| queue.is_users_marker());
    let marker = lacks_marker.then(|| Queue {
        id: survey.queues().map(|queue| queue.id).max().unwrap_or(0) + 1,
        definition: Definition::HasUsers,
        mark: 0,
        orders: AdminFlags::default(),
        duplicates: VecDeque::new(),
    });
    survey.queues().chain(marker)
}

/// Copies all that is whole into a new journal.
pub fn repair(
    formats: Formats,
    home: &dyn JournalLocation,
    into: &dyn JournalLocation,
    has_users: bool,
) -> Result<Report, Error> {
    let mut survey = Survey::take(home, formats)?;
    if directory::is_inside(into, home) {
        return Err(Error::Inside(into.to_string()));
    }
    let mut builder = Builder::create(into, survey.epoch(), formats)?;
    queues_to_copy(&survey, has_users).try_for_each(|queue| builder.define(queue))?;
    survey.walk("salvaging", |message, places| Ok(builder.add(message, &places)?))?;
    builder.finish()?;
    Ok(survey.into_report())
}

/// Writes all that is confirmed to `output`. That of a damaged journal never gets its last line.
pub fn export(
    formats: Formats,
    home: &dyn JournalLocation,
    output: impl Write,
    has_users: bool,
) -> Result<Totals, Error> {
    let mut survey = Survey::take(home, formats)?;
    let mut exporter = archive::Exporter::begin(output, survey.epoch())?;
    let mut queues = 0;
    for queue in queues_to_copy(&survey, has_users) {
        exporter.queue(queue)?;
        queues += 1;
    }
    survey.walk("exporting", |message, places| exporter.message(&message, places))?;
    let report = survey.into_report();
    if report.has_damage() {
        return Err(Error::Damaged(report.into()));
    }
    let totals = Totals { queues, ..report.totals };
    exporter.end(totals)?;
    Ok(totals)
}

/// Makes a journal from an export of `size` bytes, if that is known.
pub fn import(
    formats: Formats,
    input: impl BufRead,
    size: Option<u64>,
    into: &dyn JournalLocation,
) -> Result<Totals, Error> {
    archive::import(progress("importing", size).wrap_read(input), into, formats)
}

/// A bar of bytes on standard error, if that is a terminal.
fn progress(doing: &'static str, size: Option<u64>) -> ProgressBar {
    let (bar, template) = match size {
        Some(size) => {
            (ProgressBar::new(size), "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")
        }
        None => (ProgressBar::no_length(), "{msg} {spinner} {bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}
