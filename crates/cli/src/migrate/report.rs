//! The table of a dry run, the closing comparison of counts, and the list of what was not moved.

use std::collections::HashSet;

use super::inventory::{Backlog, Inventory};
use crate::failure::Failure;
use crate::output::{self, messages};

/// What the transfer of one backlog has done.
#[derive(Default)]
pub(super) struct Outcome {
    /// The messages that FerryMQ confirmed, and that were then acknowledged at the source.
    pub(super) moved: u64,
    /// How many of them FerryMQ may have had from an interrupted run, and then dropped.
    pub(super) resent: u64,
    /// How many of them FerryMQ may now have twice.
    pub(super) ambiguous: u64,
    /// How many of them are dead letters whose original destination was not found.
    pub(super) without_origin: u64,
    /// The growth of FerryMQ's own count, if it was read.
    pub(super) arrived: Option<u64>,
    /// One sentence for each message that could not be moved.
    pub(super) refusals: Vec<String>,
    /// Why the transfer stopped early.
    pub(super) failure: Option<Failure>,
}

impl Outcome {
    pub(super) fn refuse(&mut self, message_id: Option<String>, why: String) {
        self.refusals.push(match message_id {
            Some(id) => format!("the message {id} stays at the source: {why}"),
            None => format!("a message without an id stays at the source: {why}"),
        });
    }
}

/// Prints what a run would move, and fails if it would leave something behind.
pub(super) fn plan(inventory: &Inventory) -> Result<(), Failure> {
    let row = |backlog: &Backlog| {
        let Backlog { name, count, scheduled, consumers, .. } = backlog;
        let [count, scheduled, consumers] = [count, scheduled, consumers].map(u64::to_string);
        [name.clone(), count, scheduled, consumers, destination(backlog)]
    };
    let headings = ["SOURCE", ">MESSAGES", ">SCHEDULED", ">CONSUMERS", "TO"];
    output::table(Some(headings), inventory.backlogs.iter().map(row))?;
    let obstacles = inventory.backlogs.iter().filter_map(obstacle);
    let problems = obstacles.chain(inventory.problems.iter().cloned()).collect();
    conclude(inventory, Vec::new(), problems, "not everything can be moved")
}

/// Prints the counts from before and after, and fails unless they agree and the source is empty.
pub(super) fn comparison(
    before: &Inventory,
    outcomes: &[Outcome],
    after: Result<Inventory, Failure>,
) -> Result<(), Failure> {
    let (mut rows, mut warnings, mut problems) = (Vec::new(), Vec::new(), Vec::new());
    for (backlog, outcome) in before.backlogs.iter().zip(outcomes) {
        let left = after.as_ref().ok().map(|after| after.count(&backlog.name));
        let counts = [Some(backlog.count), Some(outcome.moved), outcome.arrived, left];
        let [found, moved, arrived, shown_left] =
            counts.map(|count| count.map_or("-".into(), |count| count.to_string()));
        rows.push([backlog.name.clone(), found, moved, arrived, shown_left, destination(backlog)]);
        let named = |text| format!("{}: {text}", backlog.name);
        warnings.extend(warnings_of(outcome).map(named));
        problems.extend(obstacle(backlog));
        problems.extend(problems_of(backlog, outcome, left).into_iter().map(named));
        let has_uncounted = after.as_ref().is_ok_and(|after| after.has_uncounted(&backlog.name));
        if has_uncounted && backlog.obstacle.is_none() {
            let why = "any messages that its consumers hold, which the source does not count";
            problems.push(named(format!("{why}; stop the consumers")));
        }
    }
    match after {
        Ok(after) => {
            let known: HashSet<_> = before.backlogs.iter().map(|backlog| &backlog.name).collect();
            let new = after.backlogs.iter().filter(|backlog| !known.contains(&backlog.name));
            problems.extend(new.map(|new| format!("{}: it was created during this run", new.name)));
            problems.extend(after.problems);
        }
        Err(why) => problems.push(format!("the source could not be counted again: {}", why.reason)),
    }
    output::table(Some(["SOURCE", ">FOUND", ">MOVED", ">ARRIVED", ">LEFT", "TO"]), rows)?;
    let moved: u64 = outcomes.iter().map(|outcome| outcome.moved).sum();
    output::line(&format!("moved {}", messages(moved)))?;
    conclude(before, warnings, problems, "not everything was moved; the command can be run again")
}

fn destination(backlog: &Backlog) -> String {
    if backlog.obstacle.is_some() { "-".into() } else { backlog.placement.to_string() }
}

fn obstacle(backlog: &Backlog) -> Option<String> {
    backlog.obstacle.as_ref().map(|why| format!("{}: {why}", backlog.name))
}

fn warnings_of(outcome: &Outcome) -> impl Iterator<Item = String> {
    let counted = [
        (outcome.resent, "had been in flight in an earlier run, and FerryMQ has each once"),
        (outcome.ambiguous, "without a unique id may have been moved by an earlier run too"),
        (outcome.without_origin, "had no original destination that the source would tell"),
    ];
    let occurred = counted.into_iter().filter(|(count, _)| *count > 0);
    occurred.map(|(count, what)| format!("{} {what}", messages(count)))
}

fn problems_of(backlog: &Backlog, outcome: &Outcome, left: Option<u64>) -> Vec<String> {
    let mut problems = outcome.refusals.clone();
    problems.extend(outcome.failure.iter().map(|failure| failure.reason.clone()));
    let is_explained = !problems.is_empty();
    let arrived = outcome.arrived.unwrap_or(outcome.moved);
    if let missing @ 1.. = (outcome.moved - outcome.resent).saturating_sub(arrived) {
        problems.push(format!(
            "FerryMQ confirmed {} that it does not hold; it drops those that have expired, that \
             have a newer last value, or that overflow their queue",
            messages(missing)
        ));
    }
    match left.filter(|_| backlog.obstacle.is_none()) {
        Some(left @ 1..) if is_explained => {
            problems.push(format!("the source still has {}", messages(left)));
        }
        Some(left @ 1..) => problems.push(format!(
            "the source still has {}, which came late, or which a consumer, a transaction or a \
             pause holds back",
            messages(left)
        )),
        Some(0) if outcome.moved < backlog.count && !is_explained => problems.push(format!(
            "{} left the source in another way, by expiring, falling due or being consumed",
            messages(backlog.count - outcome.moved)
        )),
        _ => {}
    }
    problems
}

fn conclude(
    inventory: &Inventory,
    warnings: Vec<String>,
    problems: Vec<String>,
    summary: &str,
) -> Result<(), Failure> {
    let is_shared = |backlog: &&Backlog| backlog.consumers > 0 && backlog.obstacle.is_none();
    let consumed = inventory.backlogs.iter().filter(is_shared);
    let consumed = consumed.map(|one| format!("{}: it has consumers at the source", one.name));
    for warning in inventory.warnings.iter().cloned().chain(consumed).chain(warnings) {
        output::note(&format!("warning: {warning}"));
    }
    problems.iter().for_each(|problem| output::note(&format!("not moved: {problem}")));
    if problems.is_empty() { Ok(()) } else { Err(Failure::other(summary)) }
}
