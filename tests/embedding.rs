//! Tests of the embedded broker and its in-process clients.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fe2o3_amqp::types::messaging::{Body as AmqpBody, Properties};
use fe2o3_amqp::types::primitives::{SimpleValue, Value as AmqpValue};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use ferrymq::{
    Broker, Builder, Condition, Consumer, Delivery, Error, Message, Subscription, Value,
};
use tempfile::TempDir;

use common::{Stomp, TIMEOUT};

async fn next(consumer: &mut Consumer) -> Delivery {
    consumer
        .receive_within(TIMEOUT)
        .await
        .unwrap()
        .expect("a message should arrive before the timeout")
}

async fn take(consumer: &mut Consumer) -> String {
    let delivery = next(consumer).await;
    let text = delivery.text().unwrap().into();
    delivery.ack().unwrap();
    text
}

fn with_settings(temp_dir: &TempDir, toml: &str) -> Builder {
    let file = temp_dir.path().join("settings.toml");
    std::fs::write(&file, toml).unwrap();
    Broker::builder().config(file)
}

fn condition<T: std::fmt::Debug>(result: Result<T, Error>) -> Condition {
    match result {
        Err(Error::Refused(why)) => why.condition,
        other => panic!("not refused: {other:?}"),
    }
}

/// Writes a STOMP frame on a new connection, and returns the first frame whose command is
/// `awaited`.
fn stomp(address: SocketAddr, frame: Vec<u8>, awaited: &str) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
        .write_all(&[Stomp::encode("CONNECT", &[("accept-version", "1.2")], ""), frame].concat())
        .unwrap();
    let frames =
        BufReader::new(socket).split(0).map(|bytes| String::from_utf8(bytes.unwrap()).unwrap());
    frames.into_iter().find(|frame| frame.trim_start().starts_with(awaited)).unwrap()
}

#[test]
fn the_default_broker_opens_no_port_and_needs_no_async_runtime() {
    let broker = Broker::in_memory().unwrap();
    assert!(broker.addresses().is_empty() && broker.http_addresses().is_empty());
    let mut client = broker.client();
    let mut work = pin!(async {
        let mut consumer = client.subscribe("q").await.unwrap();
        assert!(consumer.receive_within(Duration::from_millis(1)).await.unwrap().is_none());
        client.send("q", &Message::text("hello")).await.unwrap();
        take(&mut consumer).await
    });
    let mut task = Context::from_waker(Waker::noop());
    let hello = Poll::Ready("hello".to_owned());
    common::eventually("the message arrives", || work.as_mut().poll(&mut task) == hello);
}

#[tokio::test]
async fn bodies_headers_and_properties_arrive_as_sent() {
    let broker = Broker::in_memory().unwrap();
    let mut client = broker.client();
    let text = Message::text("é").property("n", 1).property("n", 2_i64).property("rush", true);
    let text = text.id("a").correlation_id("b").reply_to("/topic/c").subject("d").group("e");
    client.send("q", &text.priority(7).persistent(false)).await.unwrap();
    client.send("q", &Message::bytes(b"{}").content_type("application/json")).await.unwrap();
    client.send("q", &Message::map([("x", 1.5.into()), ("y", "z".into())])).await.unwrap();

    let mut consumer = client.subscribe("/queue/q").await.unwrap();
    let delivery = next(&mut consumer).await;
    assert_eq!(
        (delivery.text().unwrap(), delivery.priority(), delivery.is_persistent()),
        ("é".into(), 7, false)
    );
    assert_eq!(delivery.properties(), [("n".into(), Value::Long(2)), ("rush".into(), true.into())]);
    assert_eq!((delivery.property("n"), delivery.property("m")), (Some(Value::Long(2)), None));
    assert_eq!(
        [delivery.id(), delivery.correlation_id().unwrap(), delivery.reply_to().unwrap()],
        ["a", "b", "/topic/c"]
    );
    assert_eq!([delivery.subject().unwrap(), delivery.group().unwrap()], ["d", "e"]);
    let delivery = next(&mut consumer).await;
    assert_eq!(
        (delivery.text(), &*delivery.bytes().unwrap(), delivery.is_persistent()),
        (None, &b"{}"[..], true)
    );
    assert_eq!(delivery.content_type().unwrap(), "application/json");
    let delivery = next(&mut consumer).await;
    assert_eq!(delivery.map().unwrap(), [("x".into(), 1.5.into()), ("y".into(), "z".into())]);
}

#[tokio::test]
async fn embedded_clients_exchange_messages_with_stomp_and_amqp_clients() {
    let broker = Broker::builder().listen("127.0.0.1:0").start().unwrap();
    let (address, mut client) = (broker.addresses()[0], broker.client());
    let mut consumer = client.subscribe("in").await.unwrap();
    let order = Message::map([("count", 2.into())]).property("total", 7_i64);
    client.send("to-stomp,to-amqp", &order).await.unwrap();

    let subscribe = Stomp::encode("SUBSCRIBE", &[("destination", "to-stomp"), ("id", "0")], "");
    let frame = stomp(address, subscribe, "MESSAGE");
    assert!(frame.ends_with("\n{\"count\":2}") && frame.contains("total=long"), "{frame}");
    let headers = [("destination", "in"), ("body-type", "map"), ("receipt", "r")];
    stomp(address, Stomp::encode("SEND", &headers, r#"{"a":true}"#), "RECEIPT");
    assert_eq!(next(&mut consumer).await.map().unwrap(), [("a".into(), true.into())]);

    let mut connection = Connection::open("it", &*format!("amqp://{address}")).await.unwrap();
    let mut session = Session::begin(&mut connection).await.unwrap();
    let mut receiver = Receiver::attach(&mut session, "in", "to-amqp").await.unwrap();
    let got = receiver.recv::<AmqpBody<AmqpValue>>().await.unwrap().into_message();
    assert_eq!(got.application_properties.unwrap().get("total"), Some(&SimpleValue::Long(7)));
    assert!(matches!(got.body.try_into_value().unwrap(), AmqpValue::Map(map) if map.len() == 1));

    let properties = Properties::builder().message_id(42_u64).reply_to("to-amqp").build();
    let request = fe2o3_amqp::types::messaging::Message::builder().properties(properties);
    let mut sender = Sender::attach(&mut session, "out", "in").await.unwrap();
    sender.send(request.value("ping").build()).await.unwrap();
    let request = next(&mut consumer).await;
    let reply = Message::text("pong").correlation_id(request.id());
    client.send(&request.reply_to().unwrap(), &reply).await.unwrap();
    let reply = receiver.recv::<String>().await.unwrap().into_message();
    assert_eq!(reply.properties.unwrap().correlation_id, Some(42_u64.into()));
}

#[tokio::test]
async fn selectors_topics_delays_and_expiry_work() {
    let broker = Broker::in_memory().unwrap();
    let mut client = broker.client();
    let large = Subscription::new("/topic/a.>").selector("n > 1");
    let mut consumer = client.subscribe(large).await.unwrap();
    for n in 0..3 {
        client.feed("/topic/a.b", &Message::text(n.to_string()).property("n", n)).await.unwrap();
    }
    let delivery = next(&mut consumer).await;
    assert_eq!((&*delivery.text().unwrap(), &*delivery.destination()), ("2", "/topic/a.b"));

    let (soon, never) = (Duration::from_millis(20), Duration::from_secs(3600));
    client.send("q", &Message::text("never").delay(never)).await.unwrap();
    client.send("q", &Message::text("stale").time_to_live(soon / 2).delay(soon)).await.unwrap();
    client.send("q", &Message::text("late").time_to_live(never).delay(soon)).await.unwrap();
    assert_eq!(take(&mut client.subscribe("q").await.unwrap()).await, "late");
}

#[tokio::test]
async fn release_and_fail_requeue_a_message_and_reject_dead_letters_it() {
    let broker = Broker::in_memory().unwrap();
    let mut client = broker.client();
    client.send("q", &Message::text("a")).await.unwrap();
    let mut consumer = client.subscribe("q").await.unwrap();
    next(&mut consumer).await.release().unwrap();
    let delivery = next(&mut consumer).await;
    assert_eq!(delivery.redeliveries(), 0);
    delivery.fail().unwrap();
    let delivery = next(&mut consumer).await;
    assert_eq!(delivery.redeliveries(), 1);
    delivery.reject("no good").unwrap();
    let dead = next(&mut client.subscribe("DLQ.q").await.unwrap()).await;
    assert!(dead.dead_letter_reason().unwrap().contains("no good"));
}

#[tokio::test]
async fn closing_a_consumer_requeues_its_messages_and_marks_only_received_ones_redelivered() {
    let broker = Broker::in_memory().unwrap();
    let mut client = broker.client();
    for text in ["done", "seen", "unseen"] {
        client.send("q", &Message::text(text)).await.unwrap();
    }
    let mut consumer = client.subscribe("q").await.unwrap();
    take(&mut consumer).await;
    let seen = next(&mut consumer).await;
    consumer.close().await.unwrap();
    assert!(matches!(seen.ack(), Err(Error::Closed)));

    let mut first = client.subscribe(Subscription::new("q").prefetch(1)).await.unwrap();
    let mut second = client.subscribe("q").await.unwrap();
    for (consumer, text, count) in [(&mut first, "seen", 1), (&mut second, "unseen", 0)] {
        let delivery = next(consumer).await;
        assert_eq!((&*delivery.text().unwrap(), delivery.redeliveries()), (text, count));
    }
    drop(first);
    assert_eq!(take(&mut second).await, "seen");
}

#[tokio::test]
async fn refusals_name_their_cause_and_harm_no_other_message() {
    let temp_dir = TempDir::new().unwrap();
    let broker = with_settings(&temp_dir, "limits.message_size = '1 KiB'").start().unwrap();
    let (mut client, good) = (broker.client(), Message::text("good"));
    let (large, bad_delay) = (Message::bytes(&[0; 2000]), good.clone().property("x-delay", "soon"));
    assert_eq!(condition(client.send("q", &large).await), Condition::TooLarge);
    assert_eq!(condition(client.send("q", &bad_delay).await), Condition::Invalid);
    assert_eq!(condition(client.send("", &good).await), Condition::Invalid);
    assert_eq!(
        condition(client.subscribe(Subscription::new("q").selector("a =")).await),
        Condition::Invalid
    );

    for (to, message) in
        [("q", &good), ("/remote-temp-queue/x", &good), ("q", &large), ("q", &good)]
    {
        client.feed(to, message).await.unwrap();
    }
    let flushed = client.flush().await;
    assert!(matches!(flushed, Err(Error::SomeRefused { first: 1, count: 2, .. })), "{flushed:?}");
    client.send("q", &Message::text("last")).await.unwrap();
    let mut consumer = client.subscribe("q").await.unwrap();
    for text in ["good", "good", "last"] {
        assert_eq!(take(&mut consumer).await, text);
    }
}

#[test]
fn a_backlog_far_larger_than_memory_arrives_complete_and_in_order() {
    const COUNT: u32 = 20_000;
    for settings in ["", "data_dir = 'data'"] {
        let temp_dir = TempDir::new().unwrap();
        let builder = with_settings(&temp_dir, &format!("{settings}\nlimits.memory = '2 MiB'"));
        let broker = builder.start().unwrap();
        let send = async {
            let (mut client, mut random) = (broker.client(), fastrand::Rng::with_seed(6));
            for number in 0..COUNT {
                let body = number.to_be_bytes().repeat(random.usize(1..400));
                client.feed("q", &Message::bytes(body)).await.unwrap();
            }
            client.flush().await.unwrap();
        };
        let receive = async {
            let mut consumer = broker.client().subscribe("q").await.unwrap();
            for number in 0..COUNT {
                let delivery = next(&mut consumer).await;
                assert_eq!(delivery.bytes().unwrap()[..4], number.to_be_bytes());
                delivery.ack().unwrap();
            }
        };
        broker.block_on(async { tokio::join!(send, receive) });
    }
}

#[tokio::test]
async fn dropping_the_broker_keeps_its_data_and_frees_the_directory_and_the_ports() {
    let temp_dir = TempDir::new().unwrap();
    let on_disk = Broker::builder().data_dir(temp_dir.path());
    let broker = on_disk.clone().listen("127.0.0.1:0").http("127.0.0.1:0").start().unwrap();
    let (port, http) = (broker.addresses()[0], broker.http_addresses()[0]);
    let second = on_disk.clone().start().unwrap_err().to_string();
    assert!(second.contains(temp_dir.path().to_str().unwrap()), "{second}");

    let mut client = broker.client();
    let (mut consumer, mut idle) =
        (client.subscribe("q").await.unwrap(), client.subscribe("r").await.unwrap());
    let waiting = tokio::spawn(async move { idle.receive().await });
    client.send("q", &Message::text("done")).await.unwrap();
    take(&mut consumer).await;
    client.feed("q", &Message::text("transient").persistent(false)).await.unwrap();
    client.feed("q", &Message::text("kept")).await.unwrap();
    drop(broker);

    client.flush().await.unwrap();
    assert!(matches!(client.send("q", &Message::text("late")).await, Err(Error::Closed)));
    assert!(matches!(client.subscribe("q").await, Err(Error::Closed)));
    assert!(matches!(consumer.receive_within(TIMEOUT).await, Err(Error::Closed)));
    assert!(matches!(waiting.await.unwrap(), Err(Error::Closed)));

    let broker = on_disk.listen(port).http(http).start().unwrap();
    assert_eq!(take(&mut broker.client().subscribe("q").await.unwrap()).await, "kept");
    broker.stop().unwrap();
}

#[test]
fn a_failed_start_reports_its_cause() {
    let temp_dir = TempDir::new().unwrap();
    let running = Broker::builder().listen("127.0.0.1:0").start().unwrap();
    let why = |builder: Builder| builder.start().unwrap_err().to_string();
    assert!(why(Broker::builder().listen(running.addresses()[0])).contains("cannot listen on"));
    assert!(why(Broker::builder().listen("5672")).contains("expected a host and port"));
    assert!(why(with_settings(&temp_dir, "colour = 1")).contains("colour"));
    let database = format!("store = 'postgres://{}/x'", running.addresses()[0]);
    assert!(why(with_settings(&temp_dir, &database)).contains("embedded"));
}

#[test]
fn a_directory_that_had_users_opens_without_them_only_after_forget_users() {
    let temp_dir = TempDir::new().unwrap();
    let (on_disk, users) =
        (Broker::builder().data_dir(temp_dir.path()), temp_dir.path().join("users.toml"));
    std::fs::write(&users, "[users.ann]").unwrap();
    on_disk.clone().start().unwrap().stop().unwrap();
    std::fs::remove_file(&users).unwrap();
    let refusal = on_disk.clone().start().unwrap_err().to_string();
    assert!(refusal.contains("has been protected by users"), "{refusal}");
    on_disk.clone().forget_users().start().unwrap().stop().unwrap();
    on_disk.start().unwrap().stop().unwrap();
}

#[tokio::test]
async fn a_wildcard_consumer_reads_existing_and_later_queues() {
    let broker = Broker::in_memory().unwrap();
    let mut client = broker.client();
    client.send("orders.eu", &Message::text("early")).await.unwrap();
    let mut consumer = client.subscribe("orders.>").await.unwrap();
    assert_eq!(take(&mut consumer).await, "early");
    client.send("invoices.eu", &Message::text("other")).await.unwrap();
    for (queue, text) in [("orders.us.west", "late"), ("orders.eu", "again")] {
        client.send(queue, &Message::text(text)).await.unwrap();
        assert_eq!(take(&mut consumer).await, text);
    }
    assert_eq!(take(&mut client.subscribe("invoices.eu").await.unwrap()).await, "other");
}
