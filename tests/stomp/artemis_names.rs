//! Tests that in the Artemis dialect a bare name means a topic, unless a queue has that name.

use crate::common::{Broker, Stomp};

fn artemis() -> Broker {
    Broker::with_settings("[[listener]]\naddress = '127.0.0.1:0'\ndialect = 'artemis'")
}

#[test]
fn a_send_reaches_a_queue_from_the_moment_that_it_exists() {
    let broker = artemis();
    let mut producer = Stomp::connect(&broker);
    producer.send("orders", &[], "published to nobody");
    let mut consumer = Stomp::consumer(&broker, "orders", &[("subscription-type", "ANYCAST")]);
    producer.send("orders", &[], "queued");
    producer.send("orders,other", &[], "listed");
    producer.send("orders", &[("destination-type", "MULTICAST")], "published");
    producer.send("/topic/orders", &[], "published");
    assert_eq!(consumer.texts(2), ["queued", "listed"]);
    consumer.expect_silence();
}

#[test]
fn a_send_also_reaches_the_subscribers_of_a_topic_with_the_same_name() {
    let broker = artemis();
    let mut subscriber = Stomp::consumer(&broker, "both", &[]);
    let mut consumer = Stomp::consumer(&broker, "/queue/both", &[]);
    Stomp::connect(&broker).send("both", &[], "one");
    assert_eq!([subscriber.texts(1), consumer.texts(1)], [["one"], ["one"]]);
}

#[test]
fn an_address_keeps_its_options_when_it_means_the_existing_queue() {
    let broker = artemis();
    let mut client = Stomp::connect(&broker);
    client.send("/queue/q", &[("n", "1")], "one");
    client.send("q?routing-type=MULTICAST", &[("n", "2")], "published to nobody");
    client.send("q", &[("n", "2")], "two");
    client.subscribe("q?consumer.selector=n%3D2", &[]);
    assert_eq!(client.texts(1), ["two"]);
}

#[test]
fn a_subscription_and_a_reply_address_mean_the_existing_queue() {
    let broker = artemis();
    let mut client = Stomp::connect_with(&broker, &[("client-id", "c")]);
    client.send("/queue/replies", &[("reply-to", "nowhere")], "first");
    client.send("/queue/replies", &[("reply-to", "replies")], "second");
    client.subscribe("replies", &[("durable-subscription-name", "on the topic")]);
    client.expect_silence();
    let mut consumer = Stomp::consumer(&broker, "replies", &[]);
    assert_eq!(consumer.receive().header("reply-to"), Some("/topic/nowhere"));
    assert_eq!(consumer.receive().header("reply-to"), Some("/queue/replies"));
}
