//! The task that fires schedules. A firing is subject to all that a send by the schedule's user is.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrymq_auth::{Permission, User};
use ferrymq_jms::{
    Condition, Firing, IncomingMessage, Message, Metadata, Refusal, RequestId, Schedule, Target,
};
use ferrymq_system::clock::Now;
use tokio::time::{sleep_until, timeout};
use tracing::warn;

use super::table::Entry;
use super::timing;
use crate::disk::Log;
use crate::effects::Effects;
use crate::publish::{PublishMode, RoutedMessage, publish};
use crate::queue::NewEntry;
use crate::resources::{Admission, Demand, Holding, MemoryPermit, Shortage};
use crate::routing::Route;
use crate::{Router, quotas};

/// A round of firings ends after this long.
const ROUND_TIME: Duration = Duration::from_millis(2);

/// Rounds take at most one part in this many of one thread's time, however many schedules are due.
const DUTY_CYCLE: u32 = 4;

/// How soon a step of the wall clock is noticed.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Blocked firings are logged at most this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// The memory to reserve for a firing's own headers and its bookkeeping.
const FIRING_OVERHEAD: usize = Message::OVERHEAD + 256;

/// Why a firing has not happened.
enum Failure {
    /// The firing is in line for a log's write buffer.
    WriteBuffer,
    Refused(Refusal),
}

struct Task<'a, F> {
    router: &'a Router,
    find_user: F,
    admission: Admission,
    last_warning: Option<Instant>,
}

/// Fires each schedule when it is due. It never returns.
pub(crate) async fn run(router: &Router, find_user: impl Fn(&str) -> Option<Arc<User>>) {
    let mut task = Task { router, find_user, admission: Admission::default(), last_warning: None };
    loop {
        let (start, mut effects) = (Instant::now(), Effects::new(Now::read()));
        let is_in_line = task.run_round(start, &mut effects);
        let rested = start + start.elapsed() * DUTY_CYCLE;
        router.disk.written(&effects).await;
        Log::BOTH.into_iter().for_each(|log| task.admission.record_written(log));
        sleep_until(rested.into()).await;
        if is_in_line {
            poll_fn(|waiting| task.admission.poll_granted(waiting.waker())).await;
            continue;
        }
        let has_new_first = router.scheduler.has_new_first.notified();
        let next_try = router.scheduler.table.lock().next_try();
        match next_try.map(|time| time.since(Now::read().wall).min(CLOCK_CHECK_INTERVAL)) {
            Some(Duration::ZERO) => {}
            Some(wait) => _ = timeout(wait, has_new_first).await,
            None => has_new_first.await,
        }
    }
}

impl<F: Fn(&str) -> Option<Arc<User>>> Task<'_, F> {
    /// Fires schedules that are due, and returns whether the next is in line for a write buffer.
    fn run_round(&mut self, start: Instant, effects: &mut Effects) -> bool {
        let mut is_in_line = false;
        while !is_in_line && start.elapsed() < ROUND_TIME {
            let mut table = self.router.scheduler.table.lock();
            effects.now = Now::read();
            let Some(mut entry) = table.pop_due(effects.now) else { break };
            let is_over = match self.fire(&mut entry, effects) {
                Ok(is_over) => is_over,
                Err(Failure::WriteBuffer) => {
                    is_in_line = true;
                    false
                }
                // A schedule for a temporary destination is not stored, and ends with it.
                Err(Failure::Refused(gone))
                    if gone.condition == Condition::Gone && entry.seq.is_none() =>
                {
                    self.router.counts.count_drop(&gone);
                    true
                }
                Err(Failure::Refused(refusal)) => {
                    self.block(&mut entry, refusal, effects.now);
                    false
                }
            };
            if !is_over {
                table.insert(entry);
            }
            if !is_in_line {
                self.admission.leave_lines();
            }
            self.admission.end_batch();
        }
        if !is_in_line {
            self.admission.leave_lines();
        }
        is_in_line
    }

    /// Publishes one message and records the schedule's progress, both in one journal batch. Returns
    /// whether the schedule is over.
    fn fire(&mut self, entry: &mut Entry, effects: &mut Effects) -> Result<bool, Failure> {
        let (router, scheduler, target) = (self.router, &self.router.scheduler, entry.target());
        self.check_permissions(entry, &target)?;
        effects.tenant = entry.schedule.user.as_deref().map(|user| router.tenants.get(user));
        quotas::check_target(router, effects, &target)?;
        let route = Arc::new(Route::find(&mut router.change(effects), &target)?);
        let message = self.new_message(entry, effects.now)?;

        let mut demand = Demand::default();
        demand.add(&route, message.incoming());
        if entry.seq.is_some() {
            demand.add(&route, entry.message.incoming());
        }
        match self.admission.admit(&router.resources, &demand, || Holding::of(&route.queues)) {
            Ok(()) => {}
            Err(Shortage::WriteBuffer) => return Err(Failure::WriteBuffer),
            Err(shortage) => return Err(router.resources.refusal(shortage).into()),
        }

        let advanced = timing::advance(&entry.schedule, effects.now.wall);
        let seq = entry.seq.map(|_| scheduler.next_seq.add(1));
        let record_progress = |effects: &mut Effects| {
            scheduler.record_removal(entry.seq, effects);
            if let Some((schedule, seq)) = advanced.as_ref().zip(seq) {
                scheduler.record(&entry.message, schedule, seq, effects);
            }
        };
        let mut messages =
            vec![RoutedMessage { request_id: RequestId(0), entry: NewEntry::new(message), route }];
        effects.has_reserved_scratch = self.admission.has_reserved_scratch();
        let mode = PublishMode::Firing(&record_progress);
        let refused = publish(&mut router.change(effects), &mut messages, &[], mode).pop();
        effects.has_reserved_scratch = false;
        if let Some((_, refusal)) = refused {
            return Err(refusal.into());
        }
        let Some(schedule) = advanced else { return Ok(true) };
        (entry.schedule, entry.seq, entry.blocked) = (schedule, seq, None);
        Ok(false)
    }

    /// Checks that the schedule's user could still send its message.
    fn check_permissions(&self, entry: &Entry, target: &Target) -> Result<(), Refusal> {
        let Some(name) = entry.schedule.user.as_deref() else { return Ok(()) };
        let forbidden = |why| Condition::Forbidden.because(format!("the user {name:?} {why}"));
        let user = (self.find_user)(name).ok_or_else(|| forbidden("no longer exists"))?;
        let destination = self.router.network.without_node(&target.destination);
        user.check_target(Permission::Send, &Target { destination, ..target.clone() })?;
        if !user.is_trusted() && entry.message.claimed_users().any(|claimed| claimed != name) {
            return Err(forbidden("needs the trusted permission for the message's JMSXUserID"));
        }
        Ok(())
    }

    /// Creates the message of one firing. It has the time to live that the sender's had on arrival.
    fn new_message(&self, entry: &Entry, Now { wall, .. }: Now) -> Result<Message, Refusal> {
        let (Entry { message, schedule: Schedule { persistent, .. }, .. }, router) =
            (entry, self.router);
        let size = message.encoded().len() + FIRING_OVERHEAD;
        let memory = (router.memory().try_acquire(size..=size, 0))
            .ok_or_else(|| router.resources.refusal(Shortage::Memory))?;
        let (id, format) = (router.ids.next_message_id(), message.incoming().format);
        let expires =
            message.headers().expires.map(|at| wall + at.since(message.metadata().arrived));
        let firing = Firing { schedule: entry.id(), id, timestamp: wall, expires };
        let encoded = format.encode_firing(message, &firing);
        let layout = format.layout(&encoded).expect("a firing is in its message's format");
        let mut incoming = IncomingMessage { encoded, layout, ..message.incoming().clone() };
        let headers = &mut incoming.headers;
        (headers.persistent, headers.timestamp, headers.expires) =
            (*persistent, Some(wall), expires);
        let metadata = Metadata { id, arrived: wall, ..message.metadata().clone() };
        Ok(Message::new(incoming, metadata, MemoryPermit::share(memory)))
    }

    fn block(&mut self, entry: &mut Entry, Refusal { reason, .. }: Refusal, now: Now) {
        if self.last_warning.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            warn!(id = %entry.id(), reason, "a schedule cannot fire, and will be tried again");
        }
        entry.block(reason, now.wall, self.router.resources.metadata().charge(0));
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}
