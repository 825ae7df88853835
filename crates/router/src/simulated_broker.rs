//! A deterministic broker for tests and fuzzing.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ferrymq_jms::{
    Broker, DetachReason, Event, Flow, Formats, Limits, Message, Outcome, Subscribe,
};
use ferrymq_store::{
    self as store, Journal, JournalThread, Options, PreparedStep, SimulatedDisk, Writer,
};
use ferrymq_system::DiskSpace;
use ferrymq_system::clock::Now;

use super::queue::Role;
use super::{ClientSession, Disks, Log, Router, Settings, reads};

impl Settings {
    /// Returns settings for a test: the default limits, 1 GiB of memory, no policies, and sends that
    /// never wait.
    pub fn for_tests(formats: Formats) -> Self {
        Self {
            formats,
            limits: Limits::default(),
            memory: 1 << 30,
            metadata: 1 << 30,
            disk_free: 0,
            journal_size: u64::MAX,
            quotas: Default::default(),
            subscriber_lag: usize::MAX,
            send_wait: Duration::ZERO,
            topics: Vec::new(),
            rules: Vec::new(),
            queues: Vec::new(),
            subscriptions: Vec::new(),
            node: None,
        }
    }
}

/// One run of the real router, journal and scratch log, on simulated disks.
///
/// The broker has no threads and never reads the clock. The caller steps the logs and advances
/// time.
pub struct SimulatedBroker {
    /// The router, on which the caller opens client sessions.
    pub router: Arc<Router>,
    /// The simulated time.
    pub now: Now,
    /// The thread of each log, indexed by [`Log`]. It is `None` once that log has failed.
    pub(super) threads: [Option<JournalThread>; 2],
    /// The step of each log that is encoded and not yet written.
    prepared: [Option<PreparedStep>; 2],
}

impl SimulatedBroker {
    /// Recovers a broker from `journal`, with segments so small that a short run fills several.
    pub fn boot(
        journal: &SimulatedDisk,
        settings: Settings,
        now: Now,
    ) -> Result<Self, Box<dyn Error>> {
        let options = Options { segment_size: 64 << 10, ..Options::new(settings.formats) };
        Self::boot_with(journal, &SimulatedDisk::new(0), options, settings, now)
    }

    /// Recovers a broker from `journal`, with the given scratch disk and store options.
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
        let space = DiskSpace::new(move |_| if disk.lock().is_short { 0 } else { 1 << 40 });
        // No directory can be made here, so a damaged message is skipped and never saved.
        let disks =
            Disks { directory: "/dev/null".into(), local: Arc::clone(&space), journal: space };
        let router = Arc::new(Router::recovered(settings, &writer, disks, now)?);
        let start = |log, writer| router.disk.log(log).map(|log| log.start(writer)).transpose();
        let threads = [start(Log::Journal, writer)?, start(Log::Scratch, scratch)?];
        let threads = threads.map(|thread| thread.map(JournalThread::always_measuring));
        Ok(Self { router, now, threads, prepared: [None, None] })
    }

    /// Runs a log's thread up to its next write, so that what follows overlaps with that write.
    pub fn try_prepare(&mut self, log: Log) -> Result<(), store::Error> {
        if self.prepared[log as usize].is_none()
            && let Some(mut thread) = self.threads[log as usize].take()
        {
            self.prepared[log as usize] = Some(thread.prepare(self.log(log))?);
            self.threads[log as usize] = Some(thread);
        }
        Ok(())
    }

    /// Runs one iteration of the loop of a log's thread. After an error, that log does nothing more.
    pub(super) fn try_write(&mut self, log: Log) -> Result<(), store::Error> {
        self.try_prepare(log)?;
        let (thread, step) =
            (self.threads[log as usize].take(), self.prepared[log as usize].take());
        let Some((mut thread, step)) = thread.zip(step) else { return Ok(()) };
        thread.write(self.log(log), step)?;
        self.threads[log as usize] = Some(thread);
        Ok(())
    }

    /// Runs one iteration of the loop of a log's thread, and then its readers.
    pub fn try_step(&mut self, log: Log) -> Result<(), store::Error> {
        self.try_write(log)?;
        self.try_read(log)
    }

    /// Serves the read requests that a log has now, and gives the messages to their queues.
    pub fn try_read(&mut self, log: Log) -> Result<(), store::Error> {
        while self.log(log).serve_read(Duration::ZERO)? {}
        self.complete_reads();
        Ok(())
    }

    /// Gives the messages that have been read to their queues.
    pub(super) fn complete_reads(&mut self) {
        let (router, task) = (&*self.router, &mut Context::from_waker(Waker::noop()));
        while let Poll::Ready(completion) = router.reads.poll_next(router, task) {
            reads::complete(router, completion, self.now);
        }
    }

    pub(super) fn log(&self, log: Log) -> &Journal<reads::ReadRequest> {
        self.router.disk.log(log).expect("a simulated broker has a disk")
    }

    /// Advances the simulated time, checks the free disk space and fires the timers that are due.
    pub(super) fn wait(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
        self.router.resources.space(Log::Journal).inspect(|space| space.measure(0));
        while self.router.timers.fire_next(&self.router, self.now).is_ok() {}
    }

    /// Steps both logs once, and then advances the time by `millis` milliseconds.
    pub fn try_round(&mut self, millis: u64) -> Result<(), store::Error> {
        Log::BOTH.into_iter().try_for_each(|log| self.try_step(log))?;
        self.wait(millis);
        Ok(())
    }

    /// Consumes from every queue and durable subscription until all are empty, and calls `visit`
    /// with each message.
    pub fn consume_all(&mut self, mut visit: impl FnMut(&Message)) -> Result<(), Box<dyn Error>> {
        const IDLE_ROUNDS: usize = 8;
        let (mut clients, mut subscribed, mut idle_rounds) = (Vec::new(), Vec::new(), 0);
        while idle_rounds < IDLE_ROUNDS
            || (idle_rounds < 8 * IDLE_ROUNDS && self.router.memory().is_contended())
        {
            idle_rounds += 1;
            // Dead-lettering can create new queues, so each round looks for them.
            for (id, request) in self.subscribe_requests() {
                if !subscribed.contains(&id) {
                    let client = clients.push_mut(ClientSession::new(
                        Arc::clone(&self.router),
                        crate::Principal::Broker,
                        self.now,
                    ));
                    // A queue from a fuzzed journal may have a name that no client can subscribe
                    // to.
                    drop(client.subscribe(request));
                    client.flush();
                    subscribed.push(id);
                    idle_rounds = 0;
                }
            }
            for client in &mut clients {
                let mut events = Vec::new();
                client.begin_turn(self.now);
                client.collect(usize::MAX, &mut events);
                for event in events {
                    let Event::Delivery(delivery) = event else { continue };
                    visit(&delivery.message);
                    client.settle(
                        delivery.consumer,
                        delivery.tag..delivery.tag + 1,
                        Outcome::Accepted,
                        None,
                    )?;
                    idle_rounds = 0;
                }
                client.flush();
            }
            // Once all ready messages have arrived, skip past the longest redelivery delay.
            // Later skips let pages expire that were read for consumers which have left.
            let skips = idle_rounds % IDLE_ROUNDS == IDLE_ROUNDS / 2 - 1;
            self.try_round(if skips { 60_000 } else { 0 })?;
        }
        clients.iter_mut().for_each(|client| client.close(DetachReason::Clean, false));
        Ok(self.try_round(0)?)
    }

    /// Returns a subscribe request for each queue and subscription, with the id of its queue.
    fn subscribe_requests(&self) -> Vec<(store::QueueId, Subscribe)> {
        let flow = Flow::Prefetch { messages: usize::MAX, bytes: usize::MAX };
        let queues = self.router.queues.all().into_iter();
        let mut subscribe_requests: Vec<_> = queues
            .map(|queue| {
                (
                    queue.id,
                    Subscribe::new(
                        queue.name().expect("a registered queue has a name").clone().into(),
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
            subscribe_requests.push((queue.id, request));
        }
        subscribe_requests
    }
}
