//! A [script](forgery) for a journal with right checksums, and for damage to it. A broker either
//! refuses it or can deliver all of it. Check finds fault with what start-up refuses, and what
//! repair makes has none.

use crate::samples::FORMATS;
use std::sync::Arc;

use ferrymq_jms::{
    Address, Broker, Conversion, DetachReason, Flow, IncomingMessage, Kind, NamedSubscription,
    Outcome, Scope, Selector, Subscribe, SubscriptionName,
};

use crate::samples::{SENDS, amqp_messages, limits, now, read_amqp, settings};
use ferrymq_router::{ClientSession, SimulatedBroker};
use ferrymq_store::tools;
use ferrymq_store::{SimulatedDisk, forgery};
use ferrymq_system::clock::Now;

pub(super) const WORDS: &str = "DLQ.a";

pub(super) fn seeds() -> Vec<Vec<u8>> {
    sample_journals().iter().map(forgery::script).collect()
}

/// Real ones, each from before and after a restart.
pub(super) fn sample_journals() -> Vec<SimulatedDisk> {
    let read_send = |send: &'static str| ferrymq_stomp::read_send(send.into(), &limits(), now());
    let amqp = amqp_messages().into_iter().map(|message| read_amqp(&message, &limits()));
    let drafts = SENDS.map(read_send).into_iter().chain(amqp);
    let journals = drafts.flat_map(|incoming| {
        let disk = SimulatedDisk::new(0);
        use_broker(&disk, incoming.expect("it is a sample"));
        let before = disk.copy();
        SimulatedBroker::boot(&disk, settings(1 << 20), Now::simulated(now()))
            .expect("it has no fault");
        [before, disk]
    });
    journals.collect()
}

fn use_broker(disk: &SimulatedDisk, mut incoming: IncomingMessage) {
    let mut machine =
        SimulatedBroker::boot(disk, settings(1 << 20), Now::simulated(now())).expect("it is new");
    let mut client = ClientSession::new(Arc::clone(&machine.router), Now::simulated(now()));
    let address = |text| Address::parse(text, |_| Kind::Queue).expect("it is a sample");
    let flow = Flow::Window { messages: 9, bytes: usize::MAX };
    let name = SubscriptionName { scope: Scope::Global, name: "d".into() };
    let durable = Subscribe {
        named: Some(NamedSubscription { name, durable: true, shared: false }),
        selector: Selector::parse("u IS NULL", Conversion::Untyped, &limits()).ok().flatten(),
        ..Subscribe::new(address("/topic/t"), flow)
    };
    let consumers = [durable, Subscribe::new(address("a"), flow)].map(|it| client.subscribe(it));
    incoming.headers.persistent = true;
    client.send(&address("a,/topic/t"), incoming, None);
    for _ in 0..3 {
        client.flush();
        machine.try_round(10).expect("the disk has no fault");
        client.collect(usize::MAX, &mut Vec::new());
    }
    for (consumer, outcome) in consumers.into_iter().zip([Outcome::Failed, REJECTED]) {
        consumer.and_then(|it| client.settle(it, 0..1, outcome, None)).expect("it may");
    }
    client.close(DetachReason::Clean, false);
    machine.try_round(0).expect("the disk has no fault");
}

const REJECTED: Outcome = Outcome::Rejected { reason: None };

pub(super) fn check(input: &[u8]) {
    let disk = forgery::journal(input);
    let (home, repaired) = (disk.copy(), SimulatedDisk::new(0));
    let report = tools::repair(FORMATS, &home, &repaired, false);
    let is_whole = report.as_ref().is_ok_and(|report| !report.has_damage());
    let run = |disk| {
        SimulatedBroker::boot(disk, settings(1 << 20), Now::simulated(now()))?.consume_all(|_| ())
    };
    // The store knows nothing of what the router may refuse.
    let refusal = |disk| run(disk).err().filter(|fault| fault.is::<ferrymq_store::Error>());
    if let Some(fault) = refusal(&disk) {
        assert!(!is_whole, "check finds no damage, but {fault}");
    }
    if let Ok(report) = report {
        assert!(is_whole || report.to_string().contains("is damaged at offset"));
        let again = tools::check(FORMATS, &repaired).expect("it is repaired");
        assert!(!again.has_damage() && again.totals == report.totals, "{again:?} after {report:?}");
        assert!(refusal(&repaired).is_none(), "it is repaired");
    }
}
