//! Fuzzes recovery, check and repair. The input is a [script](journal_script) that builds a journal
//! with valid checksums, and may then damage it.
//!
//! A broker must either refuse the journal or deliver all of it. The tools must report damage in
//! every journal that recovery refuses, and a repaired journal must have none.

use std::sync::Arc;

use ferrymq_jms::{
    Address, Broker, Conversion, DetachReason, Flow, IncomingMessage, Kind, NamedSubscription,
    Outcome, Scope, Selector, Subscribe, SubscriptionName,
};
use ferrymq_router::{ClientSession, Principal, SimulatedBroker};
use ferrymq_store::{SimulatedDisk, journal_script, tools};
use ferrymq_system::clock::Now;

use crate::samples::{FORMATS, SENDS, amqp_messages, limits, now, read_amqp, settings};

pub(super) const DICTIONARY: &str = "DLQ.a";

pub(super) fn seeds() -> Vec<Vec<u8>> {
    sample_journals().iter().map(journal_script::from_disk).collect()
}

/// Returns journals that a real broker wrote, each from before and after a restart.
pub(super) fn sample_journals() -> Vec<SimulatedDisk> {
    let read_send = |send: &'static str| ferrymq_stomp::read_send(send.into(), &limits(), now());
    let amqp = amqp_messages().into_iter().map(|message| read_amqp(&message, &limits()));
    let messages = SENDS.map(read_send).into_iter().chain(amqp);
    let journals = messages.flat_map(|incoming| {
        let disk = SimulatedDisk::new(0);
        use_broker(&disk, incoming.expect("a sample message is valid"));
        let before = disk.copy();
        SimulatedBroker::boot(&disk, settings(1 << 20), Now::simulated(now()))
            .expect("a broker can restart on its own journal");
        [before, disk]
    });
    journals.collect()
}

fn use_broker(disk: &SimulatedDisk, mut incoming: IncomingMessage) {
    let mut broker = SimulatedBroker::boot(disk, settings(1 << 20), Now::simulated(now()))
        .expect("a broker can start on an empty disk");
    let mut client =
        ClientSession::new(Arc::clone(&broker.router), Principal::Broker, Now::simulated(now()));
    let address = |text| Address::parse(text, |_| Kind::Queue).expect("a sample address is valid");
    let flow = Flow::Prefetch { messages: 9, bytes: usize::MAX };
    let name = SubscriptionName { scope: Scope::Global, name: "d".into() };
    let durable = Subscribe {
        named: Some(NamedSubscription { name, durable: true, shared: false }),
        selector: Selector::parse("u IS NULL", Conversion::Untyped, &limits()).ok().flatten(),
        ..Subscribe::new(address("/topic/t"), flow)
    };
    let consumers =
        [durable, Subscribe::new(address("a"), flow)].map(|request| client.subscribe(request));
    incoming.headers.persistent = true;
    client.send(&address("a,/topic/t"), incoming, None);
    for _ in 0..3 {
        client.flush();
        broker.try_round(10).expect("a write to a healthy disk succeeds");
        client.collect(usize::MAX, &mut Vec::new());
    }
    for (consumer, outcome) in consumers.into_iter().zip([Outcome::Failed, REJECTED]) {
        consumer
            .and_then(|id| client.settle(id, 0..1, outcome, None))
            .expect("a consumer can settle its first delivery");
    }
    client.close(DetachReason::Clean, false);
    broker.try_round(0).expect("a write to a healthy disk succeeds");
}

const REJECTED: Outcome = Outcome::Rejected { reason: None };

pub(super) fn check(input: &[u8]) {
    let disk = journal_script::to_disk(input);
    let (original, repaired) = (disk.copy(), SimulatedDisk::new(0));
    let report = tools::repair(FORMATS, &original, &repaired, false);
    let is_intact = report.as_ref().is_ok_and(|report| !report.has_damage());
    let run = |disk| {
        SimulatedBroker::boot(disk, settings(1 << 20), Now::simulated(now()))?.consume_all(|_| ())
    };
    // Only the store's errors count, because the tools cannot know what the router may refuse.
    let refusal = |disk| run(disk).err().filter(|error| error.is::<ferrymq_store::Error>());
    if let Some(error) = refusal(&disk) {
        assert!(!is_intact, "check finds no damage, but {error}");
    }
    if let Ok(report) = report {
        assert!(is_intact || report.to_string().contains("is damaged at offset"));
        let again = tools::check(FORMATS, &repaired).expect("a repaired journal can be checked");
        assert!(!again.has_damage() && again.totals == report.totals, "{again:?} after {report:?}");
        assert!(refusal(&repaired).is_none(), "recovery must accept a repaired journal");
    }
}
