//! Fuzzes import. The input is an export in a form that a fuzzer can mutate: it has no checksums
//! and no last line, and its messages are raw bytes instead of base64.
//!
//! If the import succeeds, a broker must start on the journal and deliver every message over both
//! protocols, and exporting and importing again must not change the content.

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrymq_router::SimulatedBroker;
use ferrymq_store::{SimulatedDisk, tools};
use ferrymq_system::clock::Now;
use memchr::memmem;

use super::journal::sample_journals;
use crate::samples::{FORMATS, now, settings};
use crate::translation::{over_amqp, over_stomp};

pub(super) const DICTIONARY: &str = r#""Transient" {"Outbox":["n",1]} {"Inbox":["n",1]} "QueueDuplicates"
    {"Interest":["n",{"topic":"t","selector":["a",true],"durable":true}]} "TopicDuplicates" null
    ,"orders":{"kept":true,"paused":true} ,"revived":true ,"user":"u" ,"subscription":1 65535
    "temporary_queue" "text" "bytes" "map" "stream" "object" "message" 4611686018427387903
    9223372036854775807 {"kind":"queue","name":"r"} \u0000"#;

/// Two bytes that never occur in JSON. One ends a line, and the other precedes a message's bytes.
const LINE_END: u8 = 0xfd;
const MESSAGE: u8 = 0xfc;

const BASE64_FIELD: &str = r#","base64":""#;
const CHECKSUM_FIELD: &str = r#","crc":""#;

pub(super) fn seeds() -> Vec<Vec<u8>> {
    sample_journals().iter().step_by(2).map(|disk| strip_checksums(&export(disk))).collect()
}

fn export(disk: &SimulatedDisk) -> String {
    let mut export = Vec::new();
    tools::export(FORMATS, disk, &mut export, false).expect("an undamaged journal can be exported");
    String::from_utf8(export).expect("an export is UTF-8")
}

fn strip_checksums(export: &str) -> Vec<u8> {
    let lines = export.lines().filter(|line| !line.starts_with(r#"{"end""#)).map(|line| {
        let (content, _) =
            line.rsplit_once(CHECKSUM_FIELD).expect("every line of an export has a checksum");
        let Some((fields, rest)) = content.rsplit_once(BASE64_FIELD) else { return content.into() };
        let message = BASE64_STANDARD.decode(rest.trim_end_matches(['"', '}']));
        [fields.as_bytes(), &[MESSAGE], &message.expect("an export has valid base64")].concat()
    });
    lines.collect::<Vec<_>>().join(&LINE_END)
}

fn add_checksums(input: &[u8]) -> Vec<u8> {
    let count = |text: &str| memmem::find_iter(input, text).count();
    let (queues, messages) = (count(r#""is":"#), count(r#""number":"#));
    let end = format!(r#"{{"end":{{"queues":{queues},"messages":{messages}}}"#);
    let (mut export, mut checksum) = (Vec::new(), crc32fast::Hasher::new());
    for line in input.split(|byte| *byte == LINE_END).chain([end.as_bytes()]) {
        let (start, mut parts) = (export.len(), line.splitn(2, |byte| *byte == MESSAGE));
        export.extend(parts.next().unwrap_or_default());
        if let Some(message) = parts.next() {
            export.extend(format!("{BASE64_FIELD}{}\"}}", BASE64_STANDARD.encode(message)).bytes());
        }
        checksum.update(&export[start..]);
        export.extend(format!("{CHECKSUM_FIELD}{:08x}\"}}\n", checksum.clone().finalize()).bytes());
    }
    export
}

fn import(export: &[u8]) -> Result<SimulatedDisk, tools::Error> {
    let disk = SimulatedDisk::new(0);
    tools::import(FORMATS, export, None, &disk).map(|_| disk)
}

pub(super) fn check(input: &[u8]) {
    let Ok(disk) = import(&add_checksums(input)).or_else(|_| import(input)) else { return };
    let exported = export(&disk);
    let again = export(&import(exported.as_bytes()).expect("an export can be imported"));
    // The first line is skipped, because it has the epoch, which each import advances.
    let content = |export| strip_checksums(export).into_iter().skip_while(|byte| *byte != LINE_END);
    assert!(content(&exported).eq(content(&again)), "{exported} became {again}");

    let mut broker = SimulatedBroker::boot(&disk, settings(1 << 20), Now::simulated(now()))
        .expect("a broker can serve an imported journal");
    let deliver = |message: &_| drop((over_amqp(message, 1), over_stomp(message)));
    broker.consume_all(deliver).expect("a broker can serve an imported journal");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_checksums_makes_the_seeds_importable() {
        for seed in seeds() {
            assert!(export(&import(&add_checksums(&seed)).unwrap()).contains(BASE64_FIELD));
        }
    }

    #[test]
    fn what_no_client_could_have_sent_is_refused_with_its_line() {
        let seeds = seeds();
        let deep = format!("{}u{}", "(".repeat(100_000), ")".repeat(100_000));
        let long = format!("[\"{}t\"]", "t.".repeat(100_000));
        let changes: [(&[u8], &[u8], &str); 8] = [
            (b"u IS NULL", b"u IS", "invalid selector"),
            (b"u IS NULL", deep.as_bytes(), "nests too deeply"),
            (br#"["t"]"#, b"[]", "no topic"),
            (br#"["t"]"#, long.as_bytes(), "too long"),
            (br#""body_type":"text""#, br#""body_type":"map""#, "not of its body_type"),
            (b"\n\nhello", b"\n\nhell\xff", "not of its body_type"),
            (b"[1,2.5]", b"[1,2.5", "bad JSON"),
            (b"\xa1\x04text", b"\xa1\x04tex\xff", "not UTF-8"),
        ];
        for (valid, invalid, cause) in changes {
            let found = seeds.iter().find_map(|seed| Some((seed, memmem::find(seed, valid)?)));
            let (seed, at) = found.unwrap();
            let changed = [&seed[..at], invalid, &seed[at + valid.len()..]].concat();
            let error = import(&add_checksums(&changed)).err().unwrap().to_string();
            assert!(error.starts_with("line ") && error.contains(cause), "{cause}: {error}");
        }
    }
}
