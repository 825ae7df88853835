//! Receiving over HTTP. Each receive is a consumer of its own, which lasts as long as its lease.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{
    Address, Broker, Condition, ConsumerId, Delivery, DetachReason, Flow, Outcome, Refusal,
    Selector, Subscribe, Tag,
};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

use super::session::Session;
use ferrymq_router::manage::Manager;
use ferrymq_system::tasks;

/// How many leases there may be, and how many of them one user may have.
const MOST: usize = 100_000;
const MOST_OF_USER: usize = 10_000;

/// A receive that has some messages takes no more once they are this large, or after this long.
const ENOUGH_BYTES: usize = 512 << 10;
const TOP_UP_WAIT: Duration = Duration::from_millis(100);

/// What a receive asks for.
pub(super) struct Wish {
    pub(super) from: Address,
    pub(super) selector: Option<Selector>,
    pub(super) most: u32,
    pub(super) wait: Duration,
    pub(super) term: Duration,
}

/// All that is received and not yet settled.
#[derive(Default)]
pub(super) struct Leases(Mutex<Register>);

#[derive(Default)]
struct Register {
    open: HashMap<Uuid, Arc<Lease>>,
    by_user: HashMap<Option<Arc<str>>, usize>,
}

struct Lease {
    holder: Manager,
    consumer: ConsumerId,
    state: tokio::sync::Mutex<Holding>,
}

struct Holding {
    session: Session,
    unsettled: BTreeSet<Tag>,
    timer: Option<AbortHandle>,
}

impl Leases {
    /// Waits for messages, and returns them with their lease unless none came.
    pub(super) async fn receive(
        self: &Arc<Self>,
        manager: &Manager,
        Wish { from, selector, most, wait, term }: Wish,
    ) -> Result<Option<(Uuid, Vec<Delivery>)>, Refusal> {
        self.0.lock().check_room(manager)?;
        let mut session = Session::new(manager);
        let request = Subscribe { selector, ..Subscribe::new(from, Flow::Credit) };
        let consumer = session.client.subscribe(request)?;
        let deliveries = take(&mut session, consumer, most, wait).await?;
        if manager.user().is_revoked() {
            return Err(Condition::Forbidden.because("the user's permissions have changed"));
        } else if deliveries.is_empty() {
            return Ok(None);
        }
        let (id, unsettled) = (Uuid::new_v4(), deliveries.iter().map(|it| it.tag).collect());
        let state = Holding { session, unsettled, timer: None }.into();
        let lease = Arc::new(Lease { holder: manager.clone(), consumer, state });
        let mut holding = lease.state.lock().await;
        self.0.lock().insert(id, Arc::clone(&lease));
        self.set_term(manager, id, &mut holding, term);
        Ok(Some((id, deliveries)))
    }

    /// Settles one message of a lease or else all that it has left, and returns once that is durable.
    pub(super) async fn settle(
        &self,
        manager: &Manager,
        id: Uuid,
        tag: Option<Tag>,
        outcome: Outcome,
    ) -> Result<(), Refusal> {
        let lease = self.find(manager, id)?;
        let mut holding = lease.state.lock().await;
        let (tags, was_held) = match tag {
            Some(tag) => (tag..tag.saturating_add(1), holding.unsettled.remove(&tag)),
            None => (0..Tag::MAX, !std::mem::take(&mut holding.unsettled).is_empty()),
        };
        if !was_held {
            return Err(ended());
        }
        let is_last = holding.unsettled.is_empty();
        if is_last {
            self.0.lock().remove(id);
        }
        let session = &mut holding.session;
        // It says so if the queue has been deleted meanwhile.
        session.turn(0)?;
        session.client.settle(lease.consumer, tags, outcome, None)?;
        if is_last {
            session.client.unsubscribe(lease.consumer, DetachReason::Clean);
        }
        session.client.barrier();
        session.confirmation().await
    }

    /// Has a lease end `term` from now.
    pub(super) async fn extend(
        self: &Arc<Self>,
        manager: &Manager,
        id: Uuid,
        term: Duration,
    ) -> Result<(), Refusal> {
        let lease = self.find(manager, id)?;
        let mut holding = lease.state.lock().await;
        if holding.unsettled.is_empty() {
            return Err(ended());
        }
        self.set_term(manager, id, &mut holding, term);
        Ok(())
    }

    fn find(&self, manager: &Manager, id: Uuid) -> Result<Arc<Lease>, Refusal> {
        let is_theirs = |Lease { holder, .. }: &Lease| {
            Arc::ptr_eq(holder.router(), manager.router())
                && Arc::ptr_eq(holder.user(), manager.user())
        };
        self.0.lock().open.get(&id).filter(|lease| is_theirs(lease)).cloned().ok_or_else(ended)
    }

    fn set_term(
        self: &Arc<Self>,
        manager: &Manager,
        id: Uuid,
        holding: &mut Holding,
        term: Duration,
    ) {
        let (leases, router) = (Arc::downgrade(self), Arc::clone(manager.router()));
        let timer = tasks::spawn(async move {
            match router.lease() {
                // A router that is deposed must not be kept alive.
                Some(on_journal) => _ = timeout(term, on_journal.revoked()).await,
                None => tokio::time::sleep(term).await,
            }
            let Some(leases) = leases.upgrade() else { return };
            let Some(lease) = leases.0.lock().open.get(&id).cloned() else { return };
            let mut holding = lease.state.lock().await;
            leases.0.lock().remove(id);
            holding.unsettled.clear();
            // As a failure, or a message that stalls every receiver would come back for ever.
            let client = holding.session.now();
            let _ = client.settle(lease.consumer, 0..Tag::MAX, Outcome::Failed, None);
        });
        holding.timer.replace(timer.abort_handle()).inspect(|earlier| earlier.abort());
    }
}

/// Up to `most` messages: those that are there, or else the first that come within `wait`.
async fn take(
    session: &mut Session,
    consumer: ConsumerId,
    most: u32,
    wait: Duration,
) -> Result<Vec<Delivery>, Refusal> {
    // A drain looks at all that is there, however long the disk needs, even with no time to wait.
    session.client.grant(consumer, most, true);
    let mut taken = Vec::new();
    let mut is_drained = session.deliveries(&mut taken).await?;
    let top_up_until = Instant::now() + TOP_UP_WAIT;
    while !is_drained
        && taken.len() < most as usize
        && taken.iter().map(|it| it.message.encoded().len()).sum::<usize>() < ENOUGH_BYTES
    {
        let more = timeout_at(top_up_until, session.deliveries(&mut taken));
        is_drained = more.await.unwrap_or(Ok(true))?;
    }
    if taken.is_empty() && !wait.is_zero() {
        session.now().grant(consumer, most, false);
        timeout(wait, session.deliveries(&mut taken)).await.unwrap_or(Ok(true))?;
    }
    session.now().grant(consumer, 0, false);
    Ok(taken)
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.timer.iter().for_each(AbortHandle::abort);
    }
}

impl Register {
    fn check_room(&self, manager: &Manager) -> Result<(), Refusal> {
        let theirs = self.by_user.get(&manager.user().name().cloned()).copied().unwrap_or(0);
        if theirs >= MOST_OF_USER || self.open.len() >= MOST {
            let limits = format!("the limits are {MOST_OF_USER} for a user and {MOST} in all");
            return Err(Condition::LimitExceeded.because(format!("too many leases: {limits}")));
        }
        Ok(())
    }

    fn insert(&mut self, id: Uuid, lease: Arc<Lease>) {
        *self.by_user.entry(lease.holder.user().name().cloned()).or_default() += 1;
        self.open.insert(id, lease);
    }

    fn remove(&mut self, id: Uuid) {
        if let Some(lease) = self.open.remove(&id) {
            let user = lease.holder.user().name().cloned();
            if let Some(left @ 1..) = self.by_user.remove(&user).map(|count| count - 1) {
                self.by_user.insert(user, left);
            }
        }
    }
}

fn ended() -> Refusal {
    Condition::Gone.because("the receipt is unknown or settled, or its lease has ended")
}
