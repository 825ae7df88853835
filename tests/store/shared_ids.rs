//! Format 1 let copies of a published message keep one id. Opening such data gives each its own.
//!
//! In the fixture, one event went to the subscriptions `ev::a` to `ev::e`. The copies of `a` and `b`
//! were rejected into `DLQ.ev`, that of `c` was moved to the queue `kept`, and that of `d` was moved
//! into `ev::e`. The fixture is never written again.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::helpers::*;

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1-shared-ids");

/// Returns the five messages of the fixture, after checking that they have five ids.
fn separated_messages(directory: &Path) -> Vec<Value> {
    let published = &lines(&export(Path::new(DIRECTORY)), "message")[0];
    let messages = lines(&export(directory), "message");
    let ids: BTreeSet<_> = messages.iter().map(|message| message["id"].to_string()).collect();
    assert_eq!((messages.len(), ids.len()), (5, 5), "{messages:#?}");
    for message in &messages {
        assert_eq!(*message.get("original_id").unwrap_or(&message["id"]), published["id"]);
        assert_eq!(bytes(message), bytes(published));
    }
    assert_eq!(messages.iter().filter(|message| message["dead_letter"].is_object()).count(), 2);
    messages
}

#[test]
fn the_first_start_gives_each_copy_its_own_permanent_id() {
    let mut broker = serve(Path::new(DIRECTORY));
    let messages = separated_messages(&broker.data_dir());
    assert_eq!([broker.depth("DLQ.ev"), broker.depth("kept")], [2, 1]);
    broker.crash_and_restart();
    assert_eq!(separated_messages(&broker.data_dir()), messages);
}

#[test]
fn import_and_repair_give_each_copy_its_own_id() {
    let (imported, repaired) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    succeed(&mut store(imported.path(), &["import", &format!("{DIRECTORY}.jsonl")]));
    separated_messages(imported.path());
    succeed(store(Path::new(DIRECTORY), &["repair", "--into"]).arg(repaired.path()));
    separated_messages(repaired.path());
}
