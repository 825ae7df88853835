//! Tests `ferrymq store check` and `repair` on one journal that is damaged in many ways.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;
use std::process::Stdio;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::common::{Broker, Stomp, eventually};
use crate::helpers::*;

const QUEUES: [&str; 5] = ["a", "b", "late", "t::one", "t::two"];

/// The number and body of each message in each queue, keyed by the queue's title in a report.
type Contents = BTreeMap<String, Vec<(u64, String)>>;

/// The journal left by three runs of a broker. The third segment has the current checkpoint, and
/// the other two are needed only for their messages.
static JOURNAL: LazyLock<Segments> = LazyLock::new(|| {
    let mut broker = Broker::start();
    ["t::one", "t::two"].iter().for_each(|name| Stomp::consumer(&broker, name, &[]).disconnect());
    for broker_run in 0..3 {
        let mut client = Stomp::connect(&broker);
        let body = |queue: &str, n| format!("<{queue} {broker_run}.{n}>");
        (0..3).for_each(|n| client.send("a", &[], body("a", n)));
        client.send("/topic/t", &[], body("t", 0));
        client.request("BEGIN", &[("transaction", "x")], "");
        for queue in &QUEUES[..if broker_run == 2 { 3 } else { 2 }] {
            (3..5).for_each(|n| client.send(queue, &[("transaction", "x")], body(queue, n)));
        }
        client.request("COMMIT", &[("transaction", "x")], "");
        client.subscribe("a", &[("prefetch-count", "1")]);
        let first = client.receive();
        client.ack(&first);
        assert!(broker.stop_with(Signal::TERM).success());
        if broker_run < 2 {
            broker.restart();
        }
    }
    let mut segments = read_segments(&broker.data_dir());
    for bytes in segments.values_mut() {
        bytes.truncate(batches(bytes).last().unwrap().0 + BLOCK);
    }
    assert_eq!(segments.len(), 3);
    segments
});

static UNDAMAGED: LazyLock<Contents> = LazyLock::new(|| contents(directory_of(&JOURNAL).path()));

fn segment(number: usize) -> String {
    format!("{number:010}.journal")
}

fn body_in(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes.strip_suffix(b"\0").unwrap_or(bytes));
    Some(text.rsplit_once("\n\n")?.1.into())
}

fn contents(directory: &Path) -> Contents {
    let export = export(directory);
    let (queues, mut contents) = (lines(&export, "queue"), Contents::new());
    for message in lines(&export, "message") {
        for place in message["places"].as_array().unwrap() {
            let is = &queues.iter().find(|queue| queue["id"] == place["queue"]).unwrap()["is"];
            let title = match is.get("Subscription") {
                Some(subscription) => format!(
                    "subscription {} of topic {}",
                    subscription["name"], subscription["of_topic"]
                ),
                None => format!("queue {}", is["Queue"]),
            };
            let entry = (place["number"].as_u64().unwrap(), body_in(&bytes(&message)).unwrap());
            contents.entry(title).or_default().push(entry);
        }
    }
    contents
}

/// Returns the byte range and the body of each message in a segment.
fn messages(name: &str) -> Vec<(Range<usize>, String)> {
    let bytes = &JOURNAL[name];
    let frames = batches(bytes).into_iter().flat_map(|(_, frames)| frames);
    let frames = frames.filter(|frame| bytes[frame.start + 8] == 1);
    frames.map(|frame| (frame.clone(), body_in(&bytes[frame]).unwrap())).collect()
}

/// Runs `check` and `repair` on a journal whose segment `name` is damaged in `span`, and returns
/// the report and the repaired contents. Asserts that every message outside the span is kept, and
/// that none is altered or invented.
#[track_caller]
fn check_and_repair(segments: &Segments, name: &str, span: Range<usize>) -> (String, Contents) {
    let (damaged, new) = (directory_of(segments), TempDir::new().unwrap());
    let (status, report) = run(&mut store(damaged.path(), &["check"]));
    let listing = succeed(store(damaged.path(), &["repair", "--into"]).arg(new.path()));
    assert!(read_segments(damaged.path()) == *segments);
    assert_eq!(std::fs::read_dir(damaged.path()).unwrap().count(), segments.len());
    assert_eq!(status == 1, report.contains(&format!("{name} is damaged at offset")), "{report}");
    assert!(report.lines().rev().skip(1).all(|line| listing.contains(line)), "{listing}");

    let kept = contents(new.path());
    let is_hit = |body: &String| {
        let hits = |frame: &Range<usize>| frame.start < span.end && span.start < frame.end;
        messages(name).iter().any(|(frame, found)| found == body && hits(frame))
    };
    let may_lack_queue_ops = report.contains("acknowledged messages may come back");
    let is_found = |body| {
        let found = kept.iter().filter(|(title, _)| title.contains("lost-and-found"));
        may_lack_queue_ops && found.flat_map(|(_, all)| all).any(|(_, found)| found == body)
    };
    for (title, undamaged) in &*UNDAMAGED {
        for entry @ (number, body) in undamaged {
            let is_kept = kept.get(title).is_some_and(|kept| kept.contains(entry));
            assert!(is_kept || is_hit(body) || is_found(body), "{title} lacks {body}: {report}");
            let is_listed = report.contains(&format!("lost from {title}: {number}\n"));
            assert!(
                is_kept || is_listed || may_lack_queue_ops || span.len() > 1,
                "{body}: {report}"
            );
        }
    }
    for (title, entry @ (_, body)) in
        kept.iter().flat_map(|(t, all)| all.iter().map(move |e| (t, e)))
    {
        let was_there = UNDAMAGED.get(title).is_some_and(|undamaged| undamaged.contains(entry));
        let was_sent =
            JOURNAL.keys().flat_map(|name| messages(name)).any(|(_, sent)| sent == *body);
        assert!(was_there || may_lack_queue_ops && was_sent, "{title} has {body}: {report}");
    }
    (report, kept)
}

/// Returns a copy of the journal in which `damage` has changed the segment `name`.
fn damaged_journal(name: &str, damage: impl FnOnce(&mut Vec<u8>)) -> Segments {
    let mut segments = JOURNAL.clone();
    damage(segments.get_mut(name).unwrap());
    segments
}

/// Starts a broker on `segments`. Returns what it delivers from each queue, and whether it stopped
/// early because of damage.
fn deliveries(broker: &mut Broker, segments: &Segments) -> (Vec<Vec<String>>, bool) {
    write_segments(&broker.data_dir(), segments);
    let mut process =
        broker.command().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut delivered = Vec::new();
    if let Some(line) = lines.next() {
        broker.address = line.strip_prefix("listening on ").unwrap().parse().unwrap();
        let mut client = Stomp::connect(broker);
        let queues = QUEUES.iter().map_while(|queue| browse(&mut client, queue));
        delivered
            .extend(queues.map(|all| all.iter().map(|message| message.text().into()).collect()));
    }
    let has_stopped = delivered.len() < QUEUES.len();
    if !has_stopped {
        process.kill().unwrap();
    }
    let output = process.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let has_said_why = log.contains("is damaged at offset") || log.contains("format version");
    assert!(!has_stopped || output.status.code() == Some(1) && has_said_why, "{log}");
    (delivered, has_stopped)
}

#[test]
fn a_flipped_bit_is_harmless_or_detected_and_loses_no_other_message() {
    // Most flips target the bytes in use. The rest is nearly all padding, which gets about a tenth
    // of the flips.
    let mut targets = Vec::new();
    for (name, bytes) in &*JOURNAL {
        let used = batches(bytes)
            .into_iter()
            .map(|(at, all)| at..all.last().map_or(at + 28, |frame| frame.end));
        let weight = if *name == segment(3) { 3 } else { 1 };
        let used =
            used.chain(std::iter::once(0..48)).flatten().chain((0..bytes.len()).step_by(301));
        targets.extend(used.flat_map(|at| vec![(name, at); weight]));
    }
    let mut broker = Broker::start();
    broker.kill();
    let bodies = |all: &Vec<(u64, String)>| all.iter().map(|(_, body)| body.clone()).collect();
    let undamaged: Vec<Vec<String>> = UNDAMAGED.values().map(bodies).collect();
    assert_eq!(deliveries(&mut broker, &JOURNAL), (undamaged.clone(), false));

    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() };
    let flips = prop::collection::vec((prop::sample::select(targets), 0..8u8), 70);
    let flips = flips.new_tree(&mut TestRunner::new(config)).unwrap().current();
    let (mut found, mut survived) = (0, 0);
    for ((name, at), bit) in flips {
        println!("bit {bit} at {at} in {name}");
        let segments = damaged_journal(name, |bytes| bytes[at] ^= 1 << bit);
        let (report, kept) = check_and_repair(&segments, name, at..at + 1);
        let (delivered, has_stopped) = deliveries(&mut broker, &segments);
        let is_found = report.contains("is damaged");
        assert!(is_found || (!has_stopped && kept == *UNDAMAGED), "{report}");
        // A broker that goes on delivers all but the one message that was hit.
        let hit = messages(name).into_iter().find(|(frame, _)| frame.contains(&at));
        let is_intact = |body: &&String| hit.as_ref().is_none_or(|(_, hit)| hit != *body);
        let intact = undamaged.iter().map(|all| all.iter().filter(is_intact).cloned().collect());
        let intact: Vec<Vec<String>> = intact.collect();
        assert!(intact.starts_with(&delivered), "{delivered:?}");
        found += usize::from(is_found);
        survived += usize::from(is_found && !has_stopped);
    }
    assert!((35..70).contains(&found) && survived > 10, "{found} were found, {survived} survived");
}

#[test]
fn a_damaged_message_is_named_by_file_offset_queue_and_number() {
    for (name, body, number) in [(segment(1), "<t 0.0>", 0), (segment(3), "<t 2.0>", 2)] {
        let (frame, _) = messages(&name).into_iter().find(|(_, found)| found == body).unwrap();
        let segments = damaged_journal(&name, |bytes| bytes[frame.end - 3] ^= 1);
        let (report, _) = check_and_repair(&segments, &name, frame.clone());
        assert!(report.contains(&format!("{name} is damaged at offset {}:", frame.start)));
        for subscription in ["one", "two"] {
            let line =
                format!("lost from subscription {subscription:?} of topic \"t\": {number}\n");
            assert!(report.contains(&line) && !report.contains("notes"), "{report}");
        }
        let (damaged, file) = (directory_of(&segments), TempDir::new().unwrap());
        fail(store(damaged.path(), &["export"]).arg(file.path().join("backup")), "is damaged");
        assert_eq!(std::fs::read_dir(file.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_damaged_segment_or_batch_header_loses_no_message() {
    let of_segments = (1..=3).flat_map(|number| [0..48, 8..9].map(|span| (segment(number), span)));
    let of_batches = [BLOCK, 3 * BLOCK].map(|start| (segment(3), start..start + 28));
    for (name, span) in of_segments.chain(of_batches) {
        let segments = damaged_journal(&name, |bytes| bytes[span.clone()].fill(0xEE));
        let (report, kept) = check_and_repair(&segments, &name, span.clone());
        assert!(report.contains(&format!("offset {}:", span.start / BLOCK * BLOCK)), "{report}");
        assert_eq!(kept, *UNDAMAGED, "{report}");
    }
}

#[test]
fn each_part_of_a_damaged_checkpoint_is_rebuilt_from_older_segments() {
    let (_, frames) = batches(&JOURNAL[&segment(3)]).remove(0);
    for span in frames.into_iter().chain(std::iter::once(0..2 * BLOCK)) {
        let segments = damaged_journal(&segment(3), |bytes| bytes[span.clone()].fill(0));
        let (report, kept) = check_and_repair(&segments, &segment(3), span);
        assert!(report.contains("a transaction may be partial"), "{report}");
        assert_eq!(kept, *UNDAMAGED, "{report}");
    }
}

#[test]
fn a_queue_whose_definition_is_lost_keeps_its_messages_in_lost_and_found() {
    let bytes = &JOURNAL[&segment(3)];
    let mut frames = batches(bytes).into_iter().flat_map(|(_, frames)| frames);
    let definition = frames.find(|frame| bytes[frame.clone()].ends_with(b"\x04late")).unwrap();
    let segments = damaged_journal(&segment(3), |bytes| bytes[definition.end - 1] ^= 1);
    let (report, _) = check_and_repair(&segments, &segment(3), definition);

    let (damaged, new) = (directory_of(&segments), TempDir::new().unwrap());
    succeed(store(damaged.path(), &["repair", "--into"]).arg(new.path()));
    let name = report.split('"').find(|part| part.starts_with("lost-and-found.")).unwrap();
    let broker = serve(new.path());
    assert_eq!(Stomp::consumer(&broker, name, &[]).texts(2), ["<late 2.3>", "<late 2.4>"]);
}

#[test]
fn a_missing_or_truncated_segment_loses_only_its_own_messages() {
    let mut segments = JOURNAL.clone();
    segments.remove(&segment(2));
    let (report, _) = check_and_repair(&segments, &segment(2), 0..usize::MAX);
    assert!(report.contains("the segment is missing\n  lost from queue \"a\": 5-9\n"), "{report}");

    let (frame, _) = messages(&segment(2)).into_iter().find(|(_, body)| body == "<b 1.3>").unwrap();
    let segments = damaged_journal(&segment(2), |bytes| bytes.truncate(frame.start + 20));
    let (report, _) = check_and_repair(&segments, &segment(2), frame.start..usize::MAX);
    assert!(
        report.contains("the segment is cut short\n  lost from queue \"b\": 2-3\n"),
        "{report}"
    );
}

#[test]
fn a_sliced_checkpoint_is_rebuilt_when_its_segment_is_missing_or_truncated() {
    let mut broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    (0..17_000).for_each(|n| client.write("SEND", &[("destination", QUEUES[n % 2])], ""));
    client.send("a", &[], "");
    broker.stop_and_restart();
    eventually("the checkpoint is complete", || broker.data_dir().join(segment(3)).exists());
    assert!(broker.stop_with(Signal::TERM).success());

    let file = broker.data_dir().join(segment(2));
    let assert_check_reports = |what| {
        let (_, report) = run(&mut store(&broker.data_dir(), &["check"]));
        assert_eq!(report.matches("is damaged at").count(), 1, "{report}");
        assert!(report.contains(what) && report.contains("keep 17001 messages"), "{report}");
    };
    std::fs::File::options().write(true).open(&file).unwrap().set_len(80_000).unwrap();
    assert_check_reports("the segment is cut short");
    std::fs::remove_file(&file).unwrap();
    assert_check_reports("the segment is missing");
}

#[test]
fn a_subscription_whose_deletion_is_lost_does_not_hide_its_successor() {
    let mut broker = Broker::start();
    let subscribe = |broker: &Broker, selector| {
        let mut client = Stomp::connect_with(broker, &[("client-id", "c")]);
        client.subscribe("/topic/t", &[("durable-subscription-name", "s"), ("selector", selector)]);
        client
    };
    for (selector, body) in [("1 = 1", "old"), ("2 = 2", "new")] {
        subscribe(&broker, selector).disconnect();
        Stomp::connect(&broker).send("/topic/t", &[], body);
    }
    assert!(broker.stop_with(Signal::TERM).success());
    let mut segments = read_segments(&broker.data_dir());
    let bytes = segments.get_mut(&segment(1)).unwrap();
    let mut frames = batches(bytes).into_iter().flat_map(|(_, frames)| frames);
    let deletion = frames.find(|frame| bytes[frame.start + 8..].starts_with(&[0, 1])).unwrap();
    bytes[deletion.end - 1] ^= 1;

    let (damaged, new) = (directory_of(&segments), TempDir::new().unwrap());
    let report = succeed(store(damaged.path(), &["repair", "--into"]).arg(new.path()));
    let name = report.split('"').find(|part| part.starts_with("lost-and-found.")).unwrap();
    let broker = serve(new.path());
    assert_eq!(subscribe(&broker, "2 = 2").texts(1), ["new"]);
    assert_eq!(Stomp::consumer(&broker, name, &[]).texts(1), ["old"]);
}

#[test]
fn a_torn_tail_is_reported_but_not_treated_as_damage() {
    let (frame, _) = messages(&segment(3)).pop().unwrap();
    let torn = directory_of(&damaged_journal(&segment(3), |bytes| bytes.truncate(frame.end - 1)));
    let report = succeed(&mut store(torn.path(), &["check"]));
    assert!(report.contains(&format!("torn tail at offset {}", frame.start / BLOCK * BLOCK)));
    assert_eq!(std::fs::read_dir(torn.path()).unwrap().count(), 3);
}

#[test]
fn the_tools_refuse_the_wrong_directory() {
    let (journal, other) = (directory_of(&JOURNAL), TempDir::new().unwrap());
    fail(&mut store(other.path(), &["check"]), "holds no journal");
    fail(&mut store(&other.path().join("absent"), &["check"]), "absent");
    let repair = |into: &Path| {
        let mut command = store(journal.path(), &["repair", "--into"]);
        command.arg(into);
        command
    };
    fail(&mut repair(&journal.path().join("new")), "must stay as it is");
    std::fs::write(other.path().join("precious"), "").unwrap();
    fail(&mut repair(other.path()), "is not empty");
    assert_eq!(std::fs::read_dir(other.path()).unwrap().count(), 1);
}
