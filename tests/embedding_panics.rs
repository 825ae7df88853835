//! Tests an embedded broker after a panic in one of its tasks. The panics come from a log
//! subscriber, which runs inside the task that logs. The subscriber is global, so these tests need
//! their own process.

mod common;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Once;

use ferrymq::{Broker, Builder, Error, Message};
use tempfile::TempDir;

use common::TIMEOUT;

const TRIGGER: &str = "panic-here";

/// A log writer that panics on any line that contains [`TRIGGER`].
struct PanickingLog;

impl Write for PanickingLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        assert!(!String::from_utf8_lossy(line).contains(TRIGGER), "a planted fault");
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn builder(temp_dir: &TempDir) -> Builder {
    static LOG: Once = Once::new();
    LOG.call_once(|| tracing_subscriber::fmt().with_writer(|| PanickingLog).init());
    Broker::builder().data_dir(temp_dir.path()).listen("127.0.0.1:0").http("127.0.0.1:0")
}

/// Calls `provoke` to cause a panic in a running broker, and asserts that the broker stops, closes
/// its clients and keeps its data.
async fn assert_stops_after(temp_dir: &TempDir, provoke: impl FnOnce(&Broker)) {
    let broker = builder(temp_dir).start().unwrap();
    let mut client = broker.client();
    client.send("kept", &Message::text("confirmed")).await.unwrap();
    let mut consumer = client.subscribe("empty").await.unwrap();
    let mut bystander = TcpStream::connect(broker.addresses()[0]).unwrap();
    bystander.set_read_timeout(Some(TIMEOUT)).unwrap();
    bystander.write_all(b"CONNECT\n\n\0").unwrap();
    bystander.read_exact(&mut [0; 9]).unwrap();

    provoke(&broker);
    let failure = tokio::time::timeout(TIMEOUT, broker.failed()).await.unwrap();
    assert_eq!(failure.to_string(), "the broker panicked: a planted fault");
    bystander.read_to_end(&mut Vec::new()).unwrap();
    assert!(matches!(client.send("kept", &Message::text("late")).await, Err(Error::Closed)));
    assert!(matches!(consumer.receive().await, Err(Error::Closed)));
    assert!(matches!(broker.client().subscribe("kept").await, Err(Error::Closed)));

    // A new broker can lock the directory and recover the journal.
    let _ = std::fs::remove_file(temp_dir.path().join("users.toml"));
    let successor = builder(temp_dir).start().unwrap();
    let mut kept = successor.client().subscribe("kept").await.unwrap();
    assert_eq!(kept.receive().await.unwrap().text().unwrap(), "confirmed");
    assert_eq!(broker.stop().unwrap_err().to_string(), failure.to_string());
}

#[tokio::test]
async fn a_panic_in_a_connection_stops_the_broker_and_tells_its_owner() {
    assert_stops_after(&TempDir::new().unwrap(), |broker| {
        // The broker logs the address that it refuses.
        let mut stream = TcpStream::connect(broker.addresses()[0]).unwrap();
        write!(stream, "CONNECT\n\n\0SEND\ndestination:{TRIGGER}\x01\n\n\0").unwrap();
        let _ = stream.read_to_end(&mut Vec::new());
    })
    .await;
}

#[tokio::test]
async fn a_panic_in_a_background_task_stops_the_broker_and_tells_its_owner() {
    // The task that watches the users file logs the file's path.
    let temp_dir = TempDir::with_prefix(TRIGGER).unwrap();
    assert_stops_after(&temp_dir, |_| {
        std::fs::write(temp_dir.path().join("users.toml"), "").unwrap()
    })
    .await;
}

#[test]
fn a_panic_in_the_owners_own_task_leaves_the_broker_running() {
    let broker = Broker::in_memory().unwrap();
    broker.block_on(async {
        tokio::spawn(async { panic!("the owner's own") }).await.unwrap_err();
        broker.client().send("orders", &Message::text("taken")).await.unwrap();
    });
    broker.stop().unwrap();
}
