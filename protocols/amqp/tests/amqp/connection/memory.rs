//! Tests that `state_size` and `withholds_messages` follow what a client makes its connection hold.

use ferrymq_amqp::codec::{Encode, Flow};
use ferrymq_amqp::message::write_data;

use super::*;

const IDLE: usize = 6 << 10;

impl Fixture {
    fn size(&self) -> usize {
        self.server.connection.state_size()
    }

    /// Attaches a consumer with ample credit.
    fn consume(&mut self, name: &str) -> LinkId {
        let (link, _) = self.attach(Attach::receiver(name, "q"));
        self.client.transport.grant(link, 10_000, false, &mut self.client.output);
        self.exchange(vec![]);
        link
    }

    /// Gives the broker a frame that the client's transport would not write.
    fn inject(&mut self, performative: &impl Encode) -> Bytes {
        let mut bytes = Vec::new();
        frame::write(frame::AMQP, 0, performative, 0, &mut bytes);
        self.server.handle(&bytes, vec![])
    }
}

fn delivery_of(message: &jms::Message, consumer: u64, tag: u64) -> jms::Event {
    let (consumer, message) = (ConsumerId(consumer), message.clone());
    jms::Event::Delivery(Delivery { consumer, tag, redeliveries: 1, message })
}

#[test]
fn links_count_until_they_are_detached() {
    let mut fixture = Fixture::new();
    let links: Vec<_> = (0..1000).map(|n| fixture.consume(&format!("consumer-{n}"))).collect();
    let each = fixture.size() / 1000;
    assert!((300..700).contains(&each), "{each}");
    for link in links {
        fixture.client.transport.detach(link, true, None, &mut fixture.client.output);
    }
    fixture.exchange(vec![]);
    assert!(fixture.size() < IDLE, "{}", fixture.size());
}

#[test]
fn unsettled_deliveries_and_pending_outcomes_count_until_they_are_settled() {
    let (mut fixture, message) = (Fixture::new(), with_metadata(validated(&[]).unwrap()));
    fixture.consume("a");
    fixture.consume("b");
    fixture.exchange((0..2000).map(|n| delivery_of(&message, n % 2, n / 2)).collect());
    let unsettled = fixture.size();
    assert!(unsettled > 2000 * 48);

    let state =
        Some(Outcome::rejected(Error::new(condition::DECODE_ERROR, "x".repeat(500))).into());
    let role = Role::Receiver;
    fixture.inject(&Disposition { role, first: 0, last: Some(1999), settled: false, state });
    assert!(fixture.size() > unsettled + 2000 * 500);
    fixture.confirm();
    assert!(fixture.size() < IDLE, "{}", fixture.size());
}

#[test]
fn a_shut_window_withholds_a_message_without_copying_it() {
    let (mut fixture, mut encoded) = (Fixture::new(), Vec::new());
    fixture.consume("a");
    write_data(&vec![7; 3 << 20], &mut encoded);
    let message = with_metadata(validated(&encoded).unwrap());
    let window =
        |incoming_window| Flow { incoming_window, next_incoming_id: Some(0), ..Flow::default() };

    fixture.inject(&window(1));
    assert!(!fixture.server.connection.withholds_messages());
    assert!(fixture.exchange((0..2).map(|tag| delivery_of(&message, 0, tag)).collect()).is_empty());
    assert!(fixture.server.connection.withholds_messages());
    assert!(fixture.size() < IDLE, "{}", fixture.size());

    let rest = fixture.inject(&window(100));
    let events = fixture.client.read(&rest, usize::MAX);
    let is_whole =
        |event: &&Event| matches!(event, Event::Message(m) if m.payload.ends_with(&encoded));
    assert_eq!(events.iter().filter(is_whole).count(), 2);
    assert!(!fixture.server.connection.withholds_messages());
}
