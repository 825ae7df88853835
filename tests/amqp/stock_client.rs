//! Tests the real binary with fe2o3-amqp, a stock AMQP client.

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{AmqpValue, Header, Message};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use tokio::time::timeout;

use crate::common::{Broker, TIMEOUT};

struct Client {
    connection: ConnectionHandle<()>,
    session: SessionHandle<()>,
}

impl Client {
    async fn new(broker: &Broker, login: &str) -> Self {
        let url = format!("amqp://{login}{}", broker.address);
        let mut connection = Connection::open("fe2o3", url.as_str()).await.unwrap();
        Self { session: Session::begin(&mut connection).await.unwrap(), connection }
    }

    async fn sender(&mut self, address: &str) -> Sender {
        Sender::attach(&mut self.session, "out", address).await.unwrap()
    }

    async fn receiver(&mut self, address: &str) -> Receiver {
        Receiver::attach(&mut self.session, "in", address).await.unwrap()
    }
}

fn durable(text: &str) -> Message<AmqpValue<String>> {
    let header = Header { durable: true, ..Header::default() };
    Message::builder().header(header).value(text.to_owned()).build()
}

async fn take(receiver: &mut Receiver) -> String {
    let delivery = timeout(TIMEOUT, receiver.recv::<String>()).await.unwrap().unwrap();
    receiver.accept(&delivery).await.unwrap();
    delivery.into_body()
}

#[tokio::test]
async fn messages_of_any_size_are_delivered_with_or_without_a_login() {
    let broker = Broker::start();
    for login in ["", "user:secret@"] {
        let mut client = Client::new(&broker, login).await;
        let (mut sender, mut receiver) = (client.sender("q").await, client.receiver("q").await);
        for size in [0, 255, 256, 100_000, 5 << 20] {
            let text = "x".repeat(size);
            assert!(sender.send(durable(&text)).await.unwrap().is_accepted());
            assert!(take(&mut receiver).await == text, "{size} bytes");
        }
        sender.close().await.unwrap();
        receiver.close().await.unwrap();
        client.session.end().await.unwrap();
        client.connection.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_long_stream_keeps_its_credit_and_its_order_across_a_crash() {
    const COUNT: usize = 3000;
    let mut broker = Broker::start();
    let mut client = Client::new(&broker, "").await;
    let (mut sender, mut outcomes) = (client.sender("q").await, Vec::new());
    for number in 0..COUNT {
        outcomes.push(sender.send_batchable(durable(&number.to_string())).await.unwrap());
    }
    for outcome in outcomes {
        assert!(outcome.await.unwrap().is_accepted());
    }
    broker.crash_and_restart();
    let mut client = Client::new(&broker, "").await;
    let mut receiver = client.receiver("q").await;
    for number in 0..COUNT {
        assert_eq!(take(&mut receiver).await, number.to_string());
    }
}

#[tokio::test]
async fn subscribers_on_many_sessions_each_get_a_copy() {
    let broker = Broker::start();
    let mut client = Client::new(&broker, "").await;
    let mut subscribers = Vec::new();
    for number in 0..100 {
        let mut session = Session::begin(&mut client.connection).await.unwrap();
        let receiver = Receiver::attach(&mut session, number.to_string(), "/topic/t").await;
        subscribers.push((receiver.unwrap(), session));
    }
    client.sender("/topic/t").await.send("news").await.unwrap();
    for (receiver, _) in &mut subscribers {
        assert_eq!(take(receiver).await, "news");
    }
}
