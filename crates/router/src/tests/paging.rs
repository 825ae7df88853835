//! Checks that a message which stays for long gives up its memory, so that reads do not wait for it.

use std::sync::Arc;

use ferrymq_jms::{
    Broker, DetachReason, Event, Flow, Formats, Limits, Outcome, Subscribe, Timestamp,
};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;

use crate::{ClientSession, Principal, Settings, SimulatedBroker};

const MEMORY: usize = 1 << 20;

/// Memory that holds one message of this size is too crowded for it.
const LARGE: usize = MEMORY / 5 * 2;

fn start(disk: &SimulatedDisk) -> SimulatedBroker {
    let settings =
        Settings { memory: MEMORY, ..Settings::for_tests(Formats(&ferrymq_stomp::FORMATS)) };
    SimulatedBroker::boot(disk, settings, Now::simulated(Timestamp::MIN)).unwrap()
}

fn connect(broker: &SimulatedBroker) -> ClientSession {
    ClientSession::new(Arc::clone(&broker.router), Principal::Broker, broker.now)
}

fn send(broker: &SimulatedBroker, headers: &str, size: usize) {
    let frame = format!("SEND\n{headers}\n{}\0", "x".repeat(size)).into();
    let incoming = ferrymq_stomp::read_send(frame, &Limits::default(), broker.now.wall).unwrap();
    let mut producer = connect(broker);
    let address = producer.resolve("q", None).unwrap();
    producer.send(&address, incoming, None);
    producer.admit_pending_sends();
    producer.flush();
}

fn subscribe(broker: &SimulatedBroker) -> ClientSession {
    let mut client = connect(broker);
    let address = client.resolve("q", None).unwrap();
    let flow = Flow::Prefetch { messages: 1, bytes: usize::MAX };
    client.subscribe(Subscribe::new(address, flow)).unwrap();
    client.flush();
    client
}

fn run_for(broker: &mut SimulatedBroker, millis: u64) {
    (0..millis / 50).for_each(|_| broker.try_round(50).unwrap());
}

#[test]
fn a_message_that_a_full_disk_kept_in_memory_is_paged_out_once_there_is_space() {
    let disk = SimulatedDisk::new(0);
    disk.lock().is_short = true;
    let mut broker = start(&disk);
    send(&broker, "persistent:false\n", LARGE);
    run_for(&mut broker, 1000);
    assert!(broker.router.memory().is_crowded_for(LARGE));
    disk.lock().is_short = false;
    run_for(&mut broker, 1000);
    assert!(!broker.router.memory().is_crowded_for(LARGE));
}

#[test]
fn a_message_that_a_stalled_consumer_gets_long_after_its_read_is_paged_out_again() {
    let mut broker = start(&SimulatedDisk::new(0));
    for size in [1, LARGE] {
        send(&broker, "persistent:true\nJMSXGroupID:g\n", size);
    }
    run_for(&mut broker, 500);
    let (mut owner, mut events) = (subscribe(&broker), Vec::new());
    run_for(&mut broker, 100);
    owner.collect(usize::MAX, &mut events);
    let [Event::Delivery(first)] = &events[..] else { panic!("expected a delivery: {events:?}") };

    // Another consumer has the large message read, which then waits for the owner of its group.
    let mut other = subscribe(&broker);
    run_for(&mut broker, 1000);
    other.close(DetachReason::Clean, false);
    owner.begin_turn(broker.now);
    owner.settle(first.consumer, first.tag..first.tag + 1, Outcome::Accepted, None).unwrap();
    owner.flush();
    assert!(broker.router.memory().is_crowded_for(LARGE));
    run_for(&mut broker, 3000);
    assert!(!broker.router.memory().is_crowded_for(LARGE));
}
