//! Tests that a data directory and an export in format 1 can still be read. Every later release
//! must pass these tests, so the fixtures must never be regenerated.

use std::path::Path;

use fe2o3_amqp::{Connection, Receiver, Session};
use tempfile::TempDir;

use crate::common::{Broker, Frame, Stomp};
use crate::helpers::*;

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
pub(crate) const EXPORT: &str = include_str!("../fixtures/format-1.jsonl");

#[track_caller]
fn expect(client: &mut Stomp, body: &str, headers: &[(&str, &str)]) -> Frame {
    let message = client.receive();
    assert_eq!(message.text(), body);
    for (name, value) in headers {
        assert_eq!(message.header(name), Some(*value), "{message:?}");
    }
    message
}

fn expect_the_fixture(broker: &Broker) {
    let mut orders = Stomp::consumer(broker, "orders", &[]);
    expect(&mut orders, "urgent", &[("priority", "9"), ("redelivered", "false")]);
    expect(
        &mut orders,
        "from stomp",
        &[("colour", "red"), ("message-id", "ID\\cferrymq-1798784061755-0")],
    );
    expect(&mut orders, "from amqp", &[("count", "7"), ("correlation-id", "c-1")]);
    expect(&mut orders, "once", &[]);
    expect(&mut orders, "after the checkpoint", &[("expires", "4102444800000")]);
    orders.send("orders", &[("_AMQ_DUPL_ID", "order-1")], "twice");
    // The remaining message is scheduled for the year 2100.
    orders.expect_silence();

    let mut retried = Stomp::consumer(broker, "retried", &[]);
    expect(&mut retried, "failed twice", &[("redelivered", "true"), ("JMSXDeliveryCount", "3")]);
    retried.expect_silence();
    let mut dead = Stomp::consumer(broker, "DLQ.poison", &[]);
    expect(&mut dead, "poison", &[("original-destination", "/queue/poison")]);
    dead.expect_silence();
    Stomp::consumer(broker, "poison", &[]).expect_silence();

    orders.send("/topic/prices", &[("currency", "USD")], "not selected");
    orders.send("/topic/prices", &[("currency", "EUR")], "selected");
    let mut auditor = Stomp::connect_with(broker, &[("client-id", "auditor")]);
    let durable = [("durable-subscription-name", "euros"), ("selector", "currency = 'EUR'")];
    auditor.subscribe("/topic/prices", &durable);
    assert_eq!(auditor.texts(2), ["in euros", "selected"]);
    auditor.expect_silence();
    let all = ["in euros", "in dollars", "not selected", "selected"];
    assert_eq!(Stomp::consumer(broker, "prices::all", &[]).texts(4), all);
}

#[test]
fn a_format_1_directory_delivers_its_messages() {
    expect_the_fixture(&serve(Path::new(DIRECTORY)));
}

#[test]
fn a_format_1_export_delivers_its_messages() {
    let (file, restored) = (format!("{DIRECTORY}.jsonl"), TempDir::new().unwrap());
    succeed(&mut store(restored.path(), &["import", &file]));
    expect_the_fixture(&serve(restored.path()));
}

#[test]
fn export_and_repair_keep_every_detail() {
    let repaired = TempDir::new().unwrap();
    succeed(store(Path::new(DIRECTORY), &["repair", "--into"]).arg(repaired.path()));
    for directory in [Path::new(DIRECTORY), repaired.path()] {
        let export = export(directory);
        ["queue", "message"]
            .iter()
            .for_each(|kind| assert_eq!(lines(&export, kind), lines(EXPORT, kind)));
    }
}

#[tokio::test]
async fn an_amqp_client_gets_the_same_bodies() {
    let broker = serve(Path::new(DIRECTORY));
    let url = format!("amqp://{}", broker.address);
    let mut connection = Connection::open("fe2o3", url.as_str()).await.unwrap();
    let mut session = Session::begin(&mut connection).await.unwrap();
    let mut orders = Receiver::attach(&mut session, "in", "orders").await.unwrap();
    for body in ["urgent", "from stomp", "from amqp", "once", "after the checkpoint"] {
        let delivery = tokio::time::timeout(crate::common::TIMEOUT, orders.recv::<String>());
        assert_eq!(delivery.await.unwrap().unwrap().body(), body);
    }
}

#[test]
fn a_later_format_is_refused_by_name_and_left_alone() {
    let mut segments = read_segments(Path::new(DIRECTORY));
    let header = segments.values_mut().last().unwrap();
    header[8] = 3;
    let checksum = crc32fast::hash(&header[..44]);
    header[44..48].copy_from_slice(&checksum.to_le_bytes());

    let (mut broker, new) = (Broker::start(), TempDir::new().unwrap());
    broker.kill();
    let (directory, new) = (broker.data_dir(), new.path().to_str().unwrap());
    write_segments(&directory, &segments);
    let tools = [&["check"][..], &["export", "-"], &["repair", "--into", new]];
    for mut command in
        tools.map(|arguments| store(&directory, arguments)).into_iter().chain([broker.command()])
    {
        fail(&mut command, "has format version 3, which only a later FerryMQ can read");
    }
    assert!(read_segments(&directory) == segments);
}
