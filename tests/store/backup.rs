//! Tests of `ferrymq store export` and `ferrymq store import`.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::TempDir;

use crate::common::{Broker, Stomp, eventually, ferrymq};
use crate::format_1::EXPORT;
use crate::helpers::*;

fn import(temp_dir: &Path, text: &str) -> Command {
    fs::write(temp_dir.join("export"), text).unwrap();
    let mut command = store(&temp_dir.join("data"), &["import"]);
    command.arg(temp_dir.join("export"));
    command
}

/// Recomputes the checksum of each line of an export.
fn with_checksums(text: &str) -> String {
    let mut checksum = crc32fast::Hasher::new();
    let seal = |line: &str| {
        let (content, _) = line.rsplit_once(",\"crc\"").unwrap();
        checksum.update(content.as_bytes());
        format!("{content},\"crc\":\"{:08x}\"}}\n", checksum.clone().finalize())
    };
    text.lines().map(seal).collect()
}

#[test]
fn an_altered_or_truncated_export_is_refused_with_its_line_and_leaves_nothing() {
    let lines: Vec<_> = EXPORT.split_inclusive('\n').collect();
    let line_of = |text| lines.iter().position(|line| line.contains(text)).unwrap() + 1;
    let changed = |from, to| (EXPORT.replacen(from, to, 1), line_of(from));
    let forged = |from, to| (with_checksums(&EXPORT.replacen(from, to, 1)), line_of(from));
    assert_eq!(with_checksums(EXPORT), EXPORT);
    for ((text, line), why) in [
        ((String::new(), 1), "it is not the UTF-8 heading"),
        (changed("\"ferrymq_export\":1", "\"ferrymq_export\":3"), "it has format version 3"),
        (changed("\"priority\":9", "\"priority\":8"), "it fails its checksum"),
        (([&lines[..2], &lines[3..]].concat().concat(), 3), "it fails its checksum"),
        ((EXPORT[..EXPORT.len() - 9].into(), lines.len()), "it fails its checksum"),
        ((lines[..lines.len() - 1].concat(), lines.len()), "it is missing"),
        ((EXPORT.repeat(2), lines.len() + 1), "it comes after the end"),
        (forged("\"priority\":9", "\"priority\":10"), "its priority"),
        (forged("\"format\":3", "\"format\":99"), "its format"),
        (forged("\"places\":[{\"queue\":", "\"places\":[{\"queue\":99"), "no earlier line"),
        (forged("\"number\":1", "\"number\":0"), "its number"),
        (forged("\"messages\":", "\"messages\":1"), "its totals"),
    ] {
        let temp_dir = TempDir::new().unwrap();
        fail(&mut import(temp_dir.path(), &text), &format!("line {line} of the export: {why}"));
        assert!(!temp_dir.path().join("data").exists());
    }
}

#[test]
fn an_export_with_a_bom_and_crlf_is_imported_unchanged() {
    let temp_dir = TempDir::new().unwrap();
    succeed(&mut import(temp_dir.path(), &format!("\u{feff}{}\r\n", EXPORT.replace('\n', "\r\n"))));
    assert_eq!(lines(&export(&temp_dir.path().join("data")), "message"), lines(EXPORT, "message"));
    fail(&mut import(temp_dir.path(), EXPORT), "is not empty");
    succeed(&mut store(&temp_dir.path().join("data"), &["check"]));
}

#[test]
fn an_import_keeps_the_users_file_and_is_readable_only_by_its_owner() {
    let temp_dir = TempDir::new().unwrap();
    let data = temp_dir.path().join("data");
    succeed(ferrymq().args(["user", "add", "ann", "--no-password", "--data-dir"]).arg(&data));
    let users = fs::read(data.join("users.toml")).unwrap();
    fail(&mut import(temp_dir.path(), &EXPORT[..EXPORT.len() - 9]), "it fails its checksum");
    succeed(&mut import(temp_dir.path(), EXPORT));
    assert_eq!(fs::read(data.join("users.toml")).unwrap(), users);
    assert_eq!(lines(&export(&data), "message"), lines(EXPORT, "message"));
    let segment = fs::metadata(data.join("0000000001.journal")).unwrap();
    assert_eq!(segment.permissions().mode() & 0o777, 0o600);
}

#[test]
fn no_broker_starts_on_a_killed_import() {
    let directory = TempDir::new().unwrap();
    let mut import =
        store(directory.path(), &["import", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    import.stdin.as_mut().unwrap().write_all(&EXPORT.as_bytes()[..EXPORT.len() / 2]).unwrap();
    eventually("the import has created a segment", || {
        directory.path().join("0000000001.journal").exists()
    });
    import.kill().unwrap();
    import.wait().unwrap();
    let mut serve = ferrymq();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--data-dir"]);
    fail(serve.arg(directory.path()), "did not finish");
}

/// Sends messages of 1 MiB to `queue`, where they are consumed if `client` subscribes to it.
fn send_mebibytes(client: &mut Stomp, queue: &str, count: usize) {
    let body = vec![b'x'; 1 << 20];
    (0..count).for_each(|_| client.send(queue, &[("content-length", "1048576")], &body));
}

#[test]
fn a_slow_backup_keeps_its_snapshot_while_the_broker_drops_and_reuses_segments() {
    let broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    send_mebibytes(&mut client, "q", 3);
    let mut backup = store(&broker.data_dir(), &["export", "-"]);
    let mut backup = backup.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (mut output, mut text) = (backup.stdout.take().unwrap(), vec![0]);
    output.read_exact(&mut text).unwrap();

    client.subscribe("q", &[("ack", "auto")]);
    for _ in 0..110 {
        send_mebibytes(&mut client, "q", 1);
        client.receive();
    }
    eventually("the first segment is deleted", || {
        !broker.data_dir().join("0000000001.journal").exists()
    });
    output.read_to_end(&mut text).unwrap();
    assert!(backup.wait().unwrap().success());
    assert!(String::from_utf8(text).unwrap().contains(r#"{"end":{"queues":1,"messages":3}"#));
}

#[test]
fn a_backup_under_load_has_whole_transactions_and_all_that_was_confirmed() {
    let (broker, confirmed, temp_dir) =
        (Broker::start(), AtomicUsize::new(0), TempDir::new().unwrap());
    let backups = || {
        for round in 0..8 {
            eventually("more commits are confirmed", || confirmed.load(Ordering::SeqCst) > round);
            let before = confirmed.load(Ordering::SeqCst);
            let (file, restored) =
                (temp_dir.path().join("backup"), temp_dir.path().join(round.to_string()));
            succeed(store(&broker.data_dir(), &["export"]).arg(&file));
            succeed(&mut store(&broker.data_dir(), &["check"]));
            succeed(store(&restored, &["import"]).arg(&file));
            let restored = serve(&restored);
            let mut client = Stomp::connect(&restored);
            let [left, right] = ["left", "right"].map(|queue| {
                let messages = browse(&mut client, queue).unwrap();
                messages
                    .iter()
                    .map(|message| message.text().parse().unwrap())
                    .collect::<Vec<usize>>()
            });
            assert!(
                left == right && left.len() >= before && left.iter().copied().eq(0..left.len())
            );
        }
    };
    std::thread::scope(|scope| {
        let backups = scope.spawn(backups);
        let mut client = Stomp::connect(&broker);
        for n in (0..3000).take_while(|_| !backups.is_finished()) {
            client.write("BEGIN", &[("transaction", "t")], "");
            for queue in ["left", "right"] {
                client.write(
                    "SEND",
                    &[("destination", queue), ("transaction", "t")],
                    n.to_string(),
                );
            }
            client.request("COMMIT", &[("transaction", "t")], "");
            confirmed.store(n + 1, Ordering::SeqCst);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
}
