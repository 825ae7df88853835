//! Helpers that run the store commands and parse their files. The parsers follow `docs/formats.md`,
//! and share no code with the broker.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::common::{Broker, Frame, Stomp, ferrymq};

pub(crate) const BLOCK: usize = 4096;

/// The segments of a data directory, by name.
pub(crate) type Segments = BTreeMap<String, Vec<u8>>;

pub(crate) fn store(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = ferrymq();
    command.args(["store", "--data-dir"]).arg(directory).args(arguments);
    command
}

/// Runs a command, and returns its exit status and everything that it printed.
pub(crate) fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[track_caller]
pub(crate) fn succeed(command: &mut Command) -> String {
    let (status, text) = run(command);
    assert_eq!(status, 0, "{text}");
    text
}

#[track_caller]
pub(crate) fn fail(command: &mut Command, expected: &str) {
    let (status, text) = run(command);
    assert!(
        status == 1 && text.contains(expected),
        "status {status}, without {expected:?}: {text}"
    );
}

#[track_caller]
pub(crate) fn export(directory: &Path) -> String {
    let output = store(directory, &["export", "-"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the lines of one kind in an export.
pub(crate) fn lines(export: &str, kind: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    export.lines().filter_map(|line| parse(line).get(kind).cloned()).collect()
}

/// Returns the original encoded bytes of an exported message.
pub(crate) fn bytes(message: &Value) -> Vec<u8> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    BASE64_STANDARD.decode(message["base64"].as_str().unwrap()).unwrap()
}

pub(crate) fn read_segments(directory: &Path) -> Segments {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    let names = entries.map(|entry| entry.file_name().into_string().unwrap());
    let names = names.filter(|name| name.ends_with(".journal"));
    names.map(|name| (name.clone(), fs::read(directory.join(name)).unwrap())).collect()
}

/// Replaces the contents of `directory` with `segments`.
pub(crate) fn write_segments(directory: &Path, segments: &Segments) {
    fs::remove_dir_all(directory).unwrap();
    fs::create_dir(directory).unwrap();
    segments.iter().for_each(|(name, bytes)| fs::write(directory.join(name), bytes).unwrap());
}

pub(crate) fn directory_of(segments: &Segments) -> TempDir {
    let directory = TempDir::new().unwrap();
    write_segments(directory.path(), segments);
    directory
}

/// Starts a broker on a copy of `directory`.
pub(crate) fn serve(directory: &Path) -> Broker {
    let mut broker = Broker::start();
    broker.kill();
    write_segments(&broker.data_dir(), &read_segments(directory));
    broker.restart();
    broker
}

/// Returns the waiting messages of a queue, or `None` if the broker stops first.
pub(crate) fn browse(client: &mut Stomp, queue: &str) -> Option<Vec<Frame>> {
    client.write("SUBSCRIBE", &[("destination", queue), ("id", queue), ("browser", "true")], "");
    let mut messages = Vec::new();
    loop {
        match client.read().filter(|frame| frame.command == "MESSAGE")? {
            end if end.header("browser").is_some() => return Some(messages),
            message => messages.push(message),
        }
    }
}

/// Returns the batches of a segment, each as its offset and the byte ranges of its frames.
pub(crate) fn batches(segment: &[u8]) -> Vec<(usize, Vec<Range<usize>>)> {
    let length = |at: usize| u32::from_le_bytes(segment[at..at + 4].try_into().unwrap()) as usize;
    let (mut start, mut batches) = (BLOCK, Vec::new());
    while segment.get(start..start + 8) == Some(&segment[28..36]) {
        let (mut at, mut frames) = (start + 28, Vec::new());
        while at < start + 28 + length(start + 16) {
            at = frames.push_mut(at..at + 8 + length(at)).end;
        }
        batches.push((start, frames));
        start = at.next_multiple_of(BLOCK);
    }
    batches
}
