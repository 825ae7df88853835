//! Runs a [`SimulatedBroker`] on failing disks, and lists what it contains after a restart.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{
    Address, Broker, ConsumerId, Conversion, Event, Flow, Kind, Limits, NamedSubscription, Scope,
    Selector, Subscribe, SubscriptionName,
};
use ferrymq_store::{self as store, Definition, Options, SimulatedDisk};
use ferrymq_system::clock::Now;

use super::delivery_rules;
use super::model::{Contents, MAX_FAILURES, Model, ModelQueue, QUEUES};
use crate::{ClientSession, Log, PolicyRule, Settings, SimulatedBroker};

/// How many rounds without progress count as a stall. Together they last longer than any wait in
/// the router.
pub(super) const STALL_ROUNDS: usize = 300;

/// The segment size, the memory budget and the usual size of a batch that one seed runs with.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) segment: u64,
    pub(super) memory: usize,
    pub(super) batch: usize,
}

/// The work of a log that different threads do in a real broker, and that can therefore interleave.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    EncodeAhead,
    Prepare,
    Write,
    Read,
    CompleteReads,
}

impl Stage {
    pub(super) const ALL: [Self; 5] =
        [Self::EncodeAhead, Self::Prepare, Self::Write, Self::Read, Self::CompleteReads];
}

impl SimulatedBroker {
    pub(super) fn start(
        journal: &SimulatedDisk,
        scratch: &SimulatedDisk,
        sizes: Sizes,
        now: Now,
    ) -> Result<Self, store::Error> {
        let formats = ferrymq_jms::Formats(&ferrymq_stomp::FORMATS);
        let options = Options { segment_size: sizes.segment, batch_size: sizes.batch, formats };
        let rule = format!("queues = '>'\ntopics = '>'\nmax_failures = {MAX_FAILURES}");
        let rule: PolicyRule = toml::from_str(&format!("{rule}\nidle_timeout = '300ms'")).unwrap();
        let settings = Settings {
            memory: sizes.memory,
            rules: [rule].into_iter().chain(delivery_rules::policy_rules()).collect(),
            ..Settings::for_tests(ferrymq_jms::Formats(&ferrymq_stomp::FORMATS))
        };
        Self::boot_with(journal, scratch, options, settings, now)
            .map_err(|error| *error.downcast().unwrap())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.threads.iter().any(Option::is_none)
    }

    /// Steps a log once, and tolerates injected write faults.
    pub(super) fn step(&mut self, log: Log) {
        self.try_step(log).unwrap_or_else(expect_fault);
    }

    /// Runs one stage of a log's pipeline, and tolerates injected write faults.
    pub(super) fn run_stage(&mut self, log: Log, stage: Stage) {
        match stage {
            Stage::EncodeAhead => self.log(log).encode_ahead(),
            Stage::Prepare => self.try_prepare(log).unwrap(),
            Stage::Write => self.try_write(log).unwrap_or_else(expect_fault),
            Stage::Read => _ = self.log(log).serve_read(Duration::ZERO).unwrap(),
            Stage::CompleteReads => self.complete_reads(),
        }
    }

    /// Steps both logs once, and then advances the time.
    pub(super) fn round(&mut self) {
        Log::BOTH.into_iter().for_each(|log| self.step(log));
        self.wait(50);
    }

    /// Stops the broker, and returns whether the journal closed cleanly.
    pub(super) fn stop(mut self) -> bool {
        self.step(Log::Journal);
        self.router.close_logs();
        let thread = self.threads[Log::Journal as usize].take();
        thread
            .is_some_and(|thread| thread.run(self.log(Log::Journal)).map_err(expect_fault).is_ok())
    }

    /// Returns the contents of a broker that has just started, as consumers receive them. Only the
    /// failure counts and duplicate ids, which consumers cannot see, are read directly from the
    /// journal.
    pub(super) fn contents(mut self, journal: SimulatedDisk, model: &Model) -> Contents {
        let options = Options::new(self.router.settings.formats);
        let journal = store::recover(Box::new(journal), options, self.now.wall).unwrap();
        let (mut found, mut failures, mut missing) = (Contents::empty(), BTreeMap::new(), 0);
        for stored in journal.queues() {
            found.duplicate_ids.extend(stored.duplicates().iter());
            let mut summaries: Vec<_> = stored.messages().map(|(.., summary)| summary).collect();
            missing += summaries
                .extract_if(.., |summary| summary.attempts.is_dead_letter_pending())
                .count();
            let Some(queue) = model_queue(stored.definition()) else { continue };
            summaries.sort_by_key(|summary| Reverse(summary.priority));
            missing += summaries.len();
            let counts = summaries.into_iter().map(|summary| summary.attempts.failures);
            failures.insert(queue, counts);
            found.queues.insert(queue, Vec::new());
        }
        let mut session =
            ClientSession::new(Arc::clone(&self.router), crate::Principal::Broker, self.now);
        let consumers: BTreeMap<_, _> = found
            .queues
            .keys()
            .map(|queue| (subscribe(&mut session, *queue, usize::MAX), *queue))
            .collect();
        for round in 0.. {
            assert!(round < 10 * STALL_ROUNDS, "{missing} recovered messages were never delivered");
            session.flush();
            self.round();
            session.begin_turn(self.now);
            let mut events = Vec::new();
            session.collect(usize::MAX, &mut events);
            for event in events {
                let Event::Delivery(delivery) = event else {
                    panic!("expected a delivery, got {event:?}")
                };
                let queue = consumers[&delivery.consumer];
                let failures = failures.get_mut(&queue).and_then(Iterator::next).unwrap_or(0);
                let messages = found.queues.get_mut(&queue).unwrap();
                messages.push((model.identify(queue, &delivery), failures));
                if matches!(queue, ModelQueue::Dlq(_)) {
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

/// Asserts that a store error is one of the write faults that the simulation injects.
pub(super) fn expect_fault(error: store::Error) {
    assert!(
        matches!(error, store::Error::Io { action: "write", .. }),
        "expected an injected write fault, got: {error}"
    );
}

pub(super) fn address(name: &str) -> Address {
    Address::parse(name, |name| if name == "t" { Kind::Topic } else { Kind::Queue }).unwrap()
}

pub(super) fn subscription_name(name: &str) -> SubscriptionName {
    SubscriptionName { scope: Scope::Global, name: name.into() }
}

pub(super) fn subscribe(
    session: &mut ClientSession,
    queue: ModelQueue,
    prefetch: usize,
) -> ConsumerId {
    let flow = Flow::Prefetch { messages: prefetch, bytes: usize::MAX };
    let mut request = Subscribe::new(address(&queue_name(queue).unwrap_or("t".into())), flow);
    if let ModelQueue::Durable(name) = queue {
        let selector = if name == "even" { "n % 2 = 0" } else { "" };
        request.selector =
            Selector::parse(selector, Conversion::Untyped, &Limits::default()).unwrap();
        request.named =
            Some(NamedSubscription { name: subscription_name(name), durable: true, shared: false });
    }
    session.subscribe(request).unwrap()
}

fn queue_name(queue: ModelQueue) -> Option<String> {
    match queue {
        ModelQueue::Queue(name) => Some(name.into()),
        ModelQueue::Dlq(name) => Some(format!("DLQ.{name}")),
        ModelQueue::Durable(_) | ModelQueue::NonDurable => None,
    }
}

fn model_queue(definition: &Definition) -> Option<ModelQueue> {
    QUEUES.into_iter().find(|queue| match (definition, queue) {
        (Definition::Queue(name), _) => queue_name(*queue).as_ref() == Some(name),
        (Definition::Subscription(record), ModelQueue::Durable(name)) => record.name == *name,
        _ => false,
    })
}
