//! Tests what survives `kill -9` and a clean stop, and how the journal manages its files.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::common::{Broker, Stomp, eventually};
use crate::helpers::{BLOCK, fail, read_segments, serve, store, succeed};

fn files(broker: &Broker) -> Vec<(PathBuf, u64)> {
    let entries = fs::read_dir(broker.data_dir()).unwrap().map(Result::unwrap);
    let entries = entries.filter(|entry| entry.path().extension().is_some());
    let mut files: Vec<_> =
        entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
    files.sort();
    files
}

#[test]
fn kill_under_load_loses_no_confirmed_send_and_revives_no_confirmed_acknowledgement() {
    let mut broker = Broker::start();
    let mut next_unacknowledged = 0;
    let mut stored = 0;
    for round in 1..=5 {
        let mut producer = Stomp::connect(&broker);
        let mut socket = producer.stream.get_ref().try_clone().unwrap();
        let sender = std::thread::spawn(move || {
            (stored..stored + 1_000_000).map(|n: usize| n.to_string()).find(|n| {
                let send = Stomp::encode("SEND", &[("destination", "q"), ("receipt", n)], n);
                socket.write_all(&send).is_err()
            })
        });
        let mut consumer = Stomp::consumer(&broker, "q", &[("prefetch-count", "1")]);
        for _ in 0..10 * round {
            let message = consumer.receive();
            assert_eq!(message.text(), next_unacknowledged.to_string());
            consumer.ack(&message);
            next_unacknowledged += 1;
        }
        (0..100).for_each(|_| _ = producer.expect("RECEIPT"));
        broker.crash_and_restart();
        let confirmed = stored + 100 + std::iter::from_fn(|| producer.read()).count();
        sender.join().unwrap();

        let mut browser = Stomp::consumer(&broker, "q", &[("browser", "true"), ("ack", "auto")]);
        stored = next_unacknowledged;
        while let message = browser.receive()
            && message.header("browser").is_none()
        {
            assert_eq!(message.text(), stored.to_string());
            stored += 1;
        }
        assert!(stored >= confirmed, "{confirmed} were confirmed, and {stored} kept");
    }
}

#[test]
fn only_persistent_messages_survive_and_ids_never_repeat() {
    let mut broker = Broker::start();
    let mut client = Stomp::consumer(&broker, "q", &[]);
    client.send("q", &[("persistent", "false")], "fleeting");
    client.send("q", &[("colour", "red")], "kept");
    let before = [client.receive(), client.receive()];
    broker.crash_and_restart();

    let mut client = Stomp::consumer(&broker, "q", &[]);
    client.send("q", &[], "new");
    let (kept, new) = (client.receive(), client.receive());
    for name in ["message-id", "timestamp", "colour"] {
        assert_eq!(kept.header(name), before[1].header(name));
    }
    assert!(before.iter().all(|old| old.header("message-id") != new.header("message-id")));
    assert_eq!(
        [kept.header("redelivered"), new.header("redelivered")],
        [Some("true"), Some("false")]
    );
}

#[test]
fn an_undelivered_message_is_not_marked_redelivered_after_a_restart() {
    let mut broker = Broker::start();
    let mut client = Stomp::consumer(&broker, "consumed", &[("prefetch-count", "1")]);
    ["seen", "unseen"].iter().for_each(|body| client.send("consumed", &[], body));
    client.receive();
    broker.stop_and_restart();
    Stomp::connect(&broker).send("untouched", &[], "unseen");
    broker.crash_and_restart();

    for (queue, marks) in [("consumed", &["true", "false"][..]), ("untouched", &["false"])] {
        let mut consumer = Stomp::consumer(&broker, queue, &[]);
        marks
            .iter()
            .for_each(|mark| assert_eq!(consumer.receive().header("redelivered"), Some(*mark)));
    }
}

#[test]
fn a_duplicate_is_confirmed_and_not_stored_while_its_id_is_in_the_window() {
    let mut broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nduplicate_window = 2");
    let send = |broker: &Broker, id| Stomp::connect(broker).send("q", &[("_AMQ_DUPL_ID", id)], id);
    ["a", "a", "b"].iter().for_each(|id| send(&broker, *id));
    broker.crash_and_restart();
    ["a", "b", "c", "a"].iter().for_each(|id| send(&broker, *id));
    assert_eq!(broker.statistic("duplicates"), 2);
    assert_eq!(Stomp::consumer(&broker, "q", &[]).texts(4), ["a", "b", "c", "a"]);
}

#[test]
fn consumed_segments_are_reclaimed_around_a_message_that_stays() {
    let mut broker = Broker::start();
    let mut client = Stomp::consumer(&broker, "busy", &[("ack", "auto")]);
    let body = vec![b'x'; 1 << 20];
    let length = body.len().to_string();
    for n in 0..400 {
        if n % 25 == 0 {
            client.send("slow", &[], (n / 25).to_string());
        }
        client.send("busy", &[("content-length", &length)], &body);
        client.receive();
    }
    let size = || files(&broker).iter().map(|(_, size)| size).sum::<u64>();
    eventually("the journal has shrunk", || size() < 200 << 20);
    broker.crash_and_restart();
    let expected: Vec<_> = (0..16).map(|n| n.to_string()).collect();
    assert_eq!(Stomp::consumer(&broker, "slow", &[]).texts(16), expected);
}

#[test]
fn damage_outside_a_message_stops_the_start_with_file_and_offset_and_changes_nothing() {
    let mut broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    ["precious", "later"].iter().for_each(|body| client.send("q", &[], body));
    broker.kill();
    let before = files(&broker);
    let (segment, _) = &before[0];
    let mut bytes = fs::read(segment).unwrap();
    let at = bytes.windows(8).position(|window| window == b"precious").unwrap();
    bytes[at / BLOCK * BLOCK + 5] ^= 1;
    fs::write(segment, &bytes).unwrap();

    let output = broker.command().output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    let place = format!("{} is damaged at offset {}", segment.display(), at / 4096 * 4096);
    assert!(!output.status.success() && error.contains(&place), "{error}");
    assert_eq!(files(&broker), before);
    assert!(fs::read(segment).unwrap() == bytes);
}

#[test]
fn damage_to_the_last_confirmed_write_is_not_mistaken_for_a_torn_tail() {
    type Damage = fn(&Path, usize);
    let damages: [(Damage, &str); 3] = [
        (
            |file, at| writable(file).write_all_at(&[0; 200], at as u64 - 99).unwrap(),
            "is not whole",
        ),
        (|file, at| writable(file).set_len((at / BLOCK * BLOCK) as u64).unwrap(), "cut short"),
        (|file, _| fs::remove_file(file).unwrap(), "the segment is missing"),
    ];
    for (damage, finding) in damages {
        let mut broker = Broker::start();
        Stomp::connect(&broker).send("q", &[], "older");
        broker.crash_and_restart();
        Stomp::connect(&broker).send("q", &[], "precious");
        broker.kill();
        let (name, bytes) = read_segments(&broker.data_dir()).pop_last().unwrap();
        let at = bytes.windows(8).position(|window| window == b"precious").unwrap();
        damage(&broker.data_dir().join(&name), at);

        fail(&mut store(&broker.data_dir(), &["check"]), finding);
        fail(&mut broker.command(), &format!("{name} is damaged"));
        let repaired = TempDir::new().unwrap();
        succeed(store(&broker.data_dir(), &["repair", "--into"]).arg(repaired.path()));
        assert_eq!(serve(repaired.path()).depth("q"), 1);
    }
}

fn writable(file: &Path) -> fs::File {
    fs::File::options().write(true).open(file).unwrap()
}

#[test]
fn a_stale_or_corrupt_synced_file_loses_no_message() {
    let mut broker = Broker::start();
    let record = broker.data_dir().join("synced");
    let behind = fs::read(&record).unwrap();
    let garbled = [&[0xEE; 12], &behind[12..]].concat();
    for (sent, content) in (1..).zip([behind.clone(), behind, garbled, Vec::new()]) {
        Stomp::connect(&broker).send("q", &[], "kept");
        broker.kill();
        fs::write(&record, content).unwrap();
        broker.restart();
        assert_eq!(broker.depth("q"), sent);
    }
}

#[test]
fn an_empty_transaction_and_non_persistent_messages_touch_no_disk() {
    let broker = Broker::start();
    let content =
        || files(&broker).iter().map(|(path, _)| fs::read(path).unwrap()).collect::<Vec<_>>();
    let before = content();
    let mut client = Stomp::consumer(&broker, "q", &[]);
    client.request("BEGIN", &[("transaction", "t")], "");
    client.request("COMMIT", &[("transaction", "t")], "");
    client.send("q", &[("persistent", "false")], "fleeting");
    let message = client.receive();
    client.ack(&message);
    client.disconnect();
    assert!(content() == before);
}
