//! A [`SimulatedBroker`] whose disks fail, and what it has afterwards.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{
    Address, Broker, ConsumerId, Conversion, Event, Flow, Kind, Limits, NamedSubscription, Scope,
    Selector, Subscribe, SubscriptionName,
};

use super::model::{Contents, MAX_FAILURES, Model, PLACES, Place};
use crate::{ClientSession, Log, PolicyRule, Settings, SimulatedBroker};
use ferrymq_store::{self as store, Definition, Options, SimulatedDisk};
use ferrymq_system::clock::Now;

/// How many rounds without progress make a stall. They take longer than any wait in the router.
pub(super) const PATIENCE: usize = 300;

/// The sizes that one seed runs with.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) segment: u64,
    pub(super) memory: usize,
}

impl SimulatedBroker {
    pub(super) fn start(
        journal: &SimulatedDisk,
        scratch: &SimulatedDisk,
        sizes: Sizes,
        now: Now,
    ) -> Result<Self, store::Error> {
        let options = Options {
            segment_size: sizes.segment,
            formats: ferrymq_jms::Formats(&ferrymq_stomp::FORMATS),
        };
        let rule = format!("queues = '>'\ntopics = '>'\nmax_failures = {MAX_FAILURES}");
        let rule: PolicyRule = toml::from_str(&format!("{rule}\nidle_timeout = '300ms'")).unwrap();
        let settings = Settings {
            membership: None,
            limits: Limits::default(),
            memory: sizes.memory,
            formats: ferrymq_jms::Formats(&ferrymq_stomp::FORMATS),
            disk_free: 0,
            subscriber_lag: usize::MAX,
            send_wait: Duration::ZERO,
            topics: Vec::new(),
            rules: vec![rule],
        };
        Self::boot_with(journal, scratch, options, settings, now)
            .map_err(|error| *error.downcast().unwrap())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.writers.iter().any(Option::is_none)
    }

    /// One turn of a log's thread.
    pub(super) fn step(&mut self, log: Log) {
        self.try_step(log).unwrap_or_else(expect_fault);
    }

    /// Gives both logs and the timers a turn.
    pub(super) fn round(&mut self) {
        Log::BOTH.into_iter().for_each(|log| self.step(log));
        self.wait(50);
    }

    /// Tells whether the journal closed cleanly.
    pub(super) fn stop(mut self) -> bool {
        self.router.close_logs();
        let journal = self.router.disk.log(Log::Journal).expect("a simulated broker has a disk");
        let deliver = |request: crate::disk::ReadRequest, fetched| {
            request.complete(&self.router, fetched, self.now)
        };
        let writer = self.writers[Log::Journal as usize].take();
        writer.is_some_and(|writer| journal.run(writer, deliver).map_err(expect_fault).is_ok())
    }

    /// All that a broker has which has just started, as consumers get it. Only failure counts and
    /// duplicate ids, which they are not shown, come straight from the journal.
    pub(super) fn inventory(mut self, model: &Model) -> Contents {
        let (mut found, mut failures, mut missing) = (Contents::empty(), BTreeMap::new(), 0);
        for stored in self.writers[Log::Journal as usize].as_ref().unwrap().queues() {
            found.duplicate_ids.extend(stored.duplicates());
            let mut summaries: Vec<_> = stored.messages().map(|(.., summary)| summary).collect();
            missing += summaries.extract_if(.., |it| it.attempts.is_dead_letter_pending()).count();
            let Some(place) = place_of(stored.definition()) else { continue };
            summaries.sort_by_key(|summary| Reverse(summary.priority));
            missing += summaries.len();
            let counts = summaries.into_iter().map(|summary| summary.attempts.failures);
            failures.insert(place, counts);
            found.places.insert(place, Vec::new());
        }
        let mut client =
            ClientSession::new(Arc::clone(&self.router), crate::Principal::Broker, self.now);
        let consumers: BTreeMap<_, _> =
            found.places.keys().map(|it| (subscribe(&mut client, *it, usize::MAX), *it)).collect();
        for round in 0.. {
            assert!(round < 10 * PATIENCE, "{missing} messages never came");
            client.flush();
            self.round();
            client.begin_turn(self.now, 0);
            let mut events = Vec::new();
            client.collect(usize::MAX, &mut events);
            for event in events {
                let Event::Delivery(delivery) = event else { panic!("{event:?}") };
                let place = consumers[&delivery.consumer];
                let failures = failures.get_mut(&place).and_then(Iterator::next).unwrap_or(0);
                let messages = found.places.get_mut(&place).unwrap();
                messages.push((model.identify(place, &delivery), failures));
                if matches!(place, Place::DeadLetters(_)) {
                    messages.sort_unstable();
                }
                missing -= 1;
            }
            if missing == 0 {
                break;
            }
        }
        found
    }
}

/// Only the faults that we inject may make the store fail.
pub(super) fn expect_fault(error: store::Error) {
    assert!(matches!(error, store::Error::Io { action: "write", .. }), "{error}");
}

pub(super) fn address(name: &str) -> Address {
    Address::parse(name, |name| if name == "t" { Kind::Topic } else { Kind::Queue }).unwrap()
}

pub(super) fn subscription_name(name: &str) -> SubscriptionName {
    SubscriptionName { scope: Scope::Global, name: name.into() }
}

pub(super) fn subscribe(client: &mut ClientSession, place: Place, prefetch: usize) -> ConsumerId {
    let flow = Flow::Window { messages: prefetch, bytes: usize::MAX };
    let mut request = Subscribe::new(address(&queue_name(place).unwrap_or("t".into())), flow);
    if let Place::Durable(name) = place {
        let selector = if name == "even" { "n % 2 = 0" } else { "" };
        request.selector =
            Selector::parse(selector, Conversion::Untyped, &Limits::default()).unwrap();
        request.named =
            Some(NamedSubscription { name: subscription_name(name), durable: true, shared: false });
    }
    client.subscribe(request).unwrap()
}

fn queue_name(place: Place) -> Option<String> {
    match place {
        Place::Queue(name) => Some(name.into()),
        Place::DeadLetters(name) => Some(format!("DLQ.{name}")),
        Place::Durable(_) | Place::NonDurable => None,
    }
}

fn place_of(definition: &Definition) -> Option<Place> {
    PLACES.into_iter().find(|place| match (definition, place) {
        (Definition::Queue(name), _) => queue_name(*place).as_ref() == Some(name),
        (Definition::Subscription(record), Place::Durable(name)) => record.name == *name,
        _ => false,
    })
}
