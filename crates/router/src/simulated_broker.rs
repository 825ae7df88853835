//! One run of the broker: the real router and both real logs, with no thread and no clock.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Broker, DetachReason, Event, Flow, Message, Outcome, Subscribe};

use super::queue::Role;
use super::{ClientSession, Log, Router, Settings};
use ferrymq_store::{self as store, Options, SimulatedDisk, Writer};
use ferrymq_system::clock::Now;

pub struct SimulatedBroker {
    pub router: Arc<Router>,
    pub now: Now,
    /// A log that has failed has none.
    pub(super) writers: [Option<Writer>; 2],
}

impl SimulatedBroker {
    /// With segments so small that a short run fills some.
    pub fn boot(
        journal: &SimulatedDisk,
        settings: Settings,
        now: Now,
    ) -> Result<Self, Box<dyn Error>> {
        let options = Options { segment_size: 64 << 10, formats: settings.formats };
        Self::boot_with(journal, &SimulatedDisk::new(0), options, settings, now)
    }

    pub(super) fn boot_with(
        journal: &SimulatedDisk,
        scratch: &SimulatedDisk,
        options: Options,
        settings: Settings,
        now: Now,
    ) -> Result<Self, Box<dyn Error>> {
        let writer = store::recover(Box::new(journal.clone()), options.clone(), now.wall)?;
        let scratch = Writer::scratch(Box::new(scratch.clone()), options)?;
        let disk = journal.clone();
        let router = Router::recovered(settings, &writer, move |_| disk.lock().is_short, now)?;
        Ok(Self { router: router.into(), now, writers: [Some(writer), Some(scratch)] })
    }

    /// One turn of a log's thread.
    pub fn try_step(&mut self, log: Log) -> Result<(), store::Error> {
        let Self { router, now, writers } = self;
        let Some(mut writer) = writers[log as usize].take() else { return Ok(()) };
        let journal = router.disk.log(log).expect("a simulated broker has a disk");
        journal.step(&mut writer, |request: crate::disk::ReadRequest, fetched| {
            request.complete(router, fetched, *now)
        })?;
        writers[log as usize] = Some(writer);
        Ok(())
    }

    pub(super) fn wait(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
        self.router.resources.check_disk(self.now.monotonic);
        while self.router.timers.fire_next(&self.router, self.now).is_ok() {}
    }

    /// Gives both logs a turn, and lets time pass.
    pub fn try_round(&mut self, millis: u64) -> Result<(), store::Error> {
        Log::BOTH.into_iter().try_for_each(|log| self.try_step(log))?;
        self.wait(millis);
        Ok(())
    }

    /// Consumes from each queue and durable subscription until none has more, and shows `visit`
    /// every message.
    pub fn consume_all(&mut self, mut visit: impl FnMut(&Message)) -> Result<(), Box<dyn Error>> {
        const QUIET_ROUNDS: usize = 8;
        let (mut clients, mut attended, mut quiet) = (Vec::new(), Vec::new(), 0);
        while quiet < QUIET_ROUNDS {
            quiet += 1;
            // Dead letters make queues as they go.
            for (id, request) in self.requests() {
                if !attended.contains(&id) {
                    let client = clients.push_mut(ClientSession::new(
                        Arc::clone(&self.router),
                        crate::Principal::Broker,
                        self.now,
                    ));
                    // A queue of a forged journal may have a name that no client can ask for.
                    drop(client.subscribe(request));
                    client.flush();
                    attended.push(id);
                    quiet = 0;
                }
            }
            for client in &mut clients {
                let mut events = Vec::new();
                client.begin_turn(self.now, 0);
                client.collect(usize::MAX, &mut events);
                for event in events {
                    let Event::Delivery(it) = event else { continue };
                    visit(&it.message);
                    client.settle(it.consumer, it.tag..it.tag + 1, Outcome::Accepted, None)?;
                    quiet = 0;
                }
                client.flush();
            }
            // Longer than any retry waits, once all that is ready has come.
            self.try_round(if quiet == QUIET_ROUNDS / 2 - 1 { 60_000 } else { 0 })?;
        }
        clients.iter_mut().for_each(|client| client.close(DetachReason::Clean, false));
        Ok(self.try_round(0)?)
    }

    /// What to ask for, to consume from each queue.
    fn requests(&self) -> Vec<(store::QueueId, Subscribe)> {
        let flow = Flow::Window { messages: usize::MAX, bytes: usize::MAX };
        let queues = self.router.queues.all().into_iter();
        let mut requests: Vec<_> = queues
            .map(|it| {
                (
                    it.id,
                    Subscribe::new(
                        it.name().expect("a registered queue has a name").clone().into(),
                        flow,
                    ),
                )
            })
            .collect();
        for queue in self.router.subscriptions.all() {
            let Role::Subscription(subscription) = &queue.role else { continue };
            let request = Subscribe {
                named: subscription.named.clone(),
                selector: subscription.filter.selector.clone(),
                ..Subscribe::new(subscription.topics.clone(), flow)
            };
            requests.push((queue.id, request));
        }
        requests
    }
}
