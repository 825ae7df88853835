//! Receiving over HTTP.
//!
//! Each receive creates its own consumer, which holds the messages unacknowledged until they are
//! settled or the receive's lease expires.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{
    Address, Broker, Condition, ConsumerId, Delivery, DetachReason, Flow, Outcome, Refusal,
    Selector, Subscribe, Tag,
};
use ferrymq_router::ClientKind;
use ferrymq_router::manage::Manager;
use ferrymq_system::tasks;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

use crate::session::HttpSession;

/// The limit on open leases across all users.
const MAX_LEASES: usize = 100_000;
const MAX_LEASES_PER_USER: usize = 10_000;

/// Once a receive has one message, it stops adding more when their size reaches this limit.
const BATCH_BYTES: usize = 512 << 10;
/// Once a receive has one message, it waits no longer than this for the rest of the backlog.
const BATCH_WAIT: Duration = Duration::from_millis(100);

/// The parameters of one receive.
pub(crate) struct ReceiveRequest {
    pub(crate) from: Address,
    pub(crate) selector: Option<Selector>,
    pub(crate) max_messages: u32,
    pub(crate) wait: Duration,
    pub(crate) duration: Duration,
}

/// The leases of all receives that still have unsettled messages.
#[derive(Default)]
pub(crate) struct ReceiveLeases(Mutex<LeaseTable>);

#[derive(Default)]
struct LeaseTable {
    open: HashMap<Uuid, Arc<ReceiveLease>>,
    by_user: HashMap<Option<Arc<str>>, usize>,
}

/// The consumer of one receive, and the user who may settle its messages.
struct ReceiveLease {
    owner: Manager,
    consumer: ConsumerId,
    state: tokio::sync::Mutex<LeaseState>,
}

struct LeaseState {
    session: HttpSession,
    unsettled: BTreeSet<Tag>,
    timer: Option<AbortHandle>,
}

impl ReceiveLeases {
    /// Waits for messages, and returns them with the id of their lease. Returns `None` if no
    /// message arrives in time.
    pub(crate) async fn receive(
        self: &Arc<Self>,
        manager: &Manager,
        ReceiveRequest { from, selector, max_messages, wait, duration }: ReceiveRequest,
    ) -> Result<Option<(Uuid, Vec<Delivery>)>, Refusal> {
        self.0.lock().check_limits(manager)?;
        let mut session = HttpSession::new(manager);
        session.client.register_internal(ClientKind::Http, manager.user().name().cloned());
        // The lease takes the place of the queue's acknowledgement time-out.
        let ack_timeout = Some(Duration::ZERO);
        let request = Subscribe { selector, ack_timeout, ..Subscribe::new(from, Flow::Credit) };
        let consumer = session.client.subscribe(request)?;
        let deliveries = take_deliveries(&mut session, consumer, max_messages, wait).await?;
        if let Some(revocation) = manager.user().revocation() {
            return Err(revocation);
        } else if deliveries.is_empty() {
            return Ok(None);
        }
        let (id, unsettled) =
            (Uuid::new_v4(), deliveries.iter().map(|delivery| delivery.tag).collect());
        let state = LeaseState { session, unsettled, timer: None }.into();
        let lease = Arc::new(ReceiveLease { owner: manager.clone(), consumer, state });
        let mut state = lease.state.lock().await;
        self.0.lock().insert(id, Arc::clone(&lease));
        self.start_timer(manager, id, &mut state, duration);
        Ok(Some((id, deliveries)))
    }

    /// Settles the message with this `tag`, or without a tag all unsettled messages of the lease.
    /// Returns once the outcome is durable.
    pub(crate) async fn settle(
        &self,
        manager: &Manager,
        id: Uuid,
        tag: Option<Tag>,
        outcome: Outcome,
    ) -> Result<(), Refusal> {
        let lease = self.find(manager, id)?;
        let mut state = lease.state.lock().await;
        let (tags, was_unsettled) = match tag {
            Some(tag) => (tag..tag.saturating_add(1), state.unsettled.remove(&tag)),
            None => (0..Tag::MAX, !std::mem::take(&mut state.unsettled).is_empty()),
        };
        if !was_unsettled {
            return Err(lease_gone());
        }
        let is_last = state.unsettled.is_empty();
        if is_last {
            self.0.lock().remove(id);
        }
        let session = &mut state.session;
        // This turn fails if the queue has been deleted since the receive.
        session.check()?;
        session.client.settle(lease.consumer, tags, outcome, None)?;
        if is_last {
            session.client.unsubscribe(lease.consumer, DetachReason::Clean);
        }
        session.client.barrier();
        session.confirmation().await
    }

    /// Renews a lease, so that it expires `duration` from now.
    pub(crate) async fn extend(
        self: &Arc<Self>,
        manager: &Manager,
        id: Uuid,
        duration: Duration,
    ) -> Result<(), Refusal> {
        let lease = self.find(manager, id)?;
        let mut state = lease.state.lock().await;
        if state.unsettled.is_empty() {
            return Err(lease_gone());
        }
        self.start_timer(manager, id, &mut state, duration);
        Ok(())
    }

    fn find(&self, manager: &Manager, id: Uuid) -> Result<Arc<ReceiveLease>, Refusal> {
        let is_owned = |ReceiveLease { owner, .. }: &ReceiveLease| {
            Arc::ptr_eq(owner.router(), manager.router()) && manager.user().continues(owner.user())
        };
        self.0.lock().open.get(&id).filter(|lease| is_owned(lease)).cloned().ok_or_else(lease_gone)
    }

    fn start_timer(
        self: &Arc<Self>,
        manager: &Manager,
        id: Uuid,
        state: &mut LeaseState,
        duration: Duration,
    ) {
        let (leases, router) = (Arc::downgrade(self), Arc::clone(manager.router()));
        let timer = tasks::spawn(async move {
            match router.lease() {
                // Stop waiting when leadership is lost, so that this task does not keep the old
                // router alive.
                Some(leader_lease) => _ = timeout(duration, leader_lease.revoked()).await,
                None => tokio::time::sleep(duration).await,
            }
            let Some(leases) = leases.upgrade() else { return };
            let Some(lease) = leases.0.lock().open.get(&id).cloned() else { return };
            let mut state = lease.state.lock().await;
            leases.0.lock().remove(id);
            state.unsettled.clear();
            // An expired lease counts as a failed delivery. Otherwise a message that makes every
            // receiver hang would be redelivered for ever.
            let client = state.session.now();
            let _ = client.settle(lease.consumer, 0..Tag::MAX, Outcome::Failed, None);
        });
        state.timer.replace(timer.abort_handle()).inspect(|earlier| earlier.abort());
    }
}

/// Takes up to `max_messages` from the backlog. If the backlog is empty, takes the first messages
/// that arrive within `wait`.
async fn take_deliveries(
    session: &mut HttpSession,
    consumer: ConsumerId,
    max_messages: u32,
    wait: Duration,
) -> Result<Vec<Delivery>, Refusal> {
    // A drain checks the whole backlog even if `wait` is zero, however long paging takes.
    session.client.grant(consumer, max_messages, true);
    let mut deliveries = Vec::new();
    let mut is_drained = session.deliveries(&mut deliveries).await?;
    let batch_deadline = Instant::now() + BATCH_WAIT;
    while !is_drained
        && deliveries.len() < max_messages as usize
        && deliveries.iter().map(|delivery| delivery.message.encoded().len()).sum::<usize>()
            < BATCH_BYTES
    {
        let more = timeout_at(batch_deadline, session.deliveries(&mut deliveries));
        is_drained = more.await.unwrap_or(Ok(true))?;
    }
    if deliveries.is_empty() && !wait.is_zero() {
        session.now().grant(consumer, max_messages, false);
        timeout(wait, session.deliveries(&mut deliveries)).await.unwrap_or(Ok(true))?;
    }
    session.now().grant(consumer, 0, false);
    Ok(deliveries)
}

impl Drop for LeaseState {
    fn drop(&mut self) {
        self.timer.iter().for_each(AbortHandle::abort);
    }
}

impl LeaseTable {
    fn check_limits(&self, manager: &Manager) -> Result<(), Refusal> {
        let user_leases = self.by_user.get(&manager.user().name().cloned()).copied().unwrap_or(0);
        if user_leases >= MAX_LEASES_PER_USER || self.open.len() >= MAX_LEASES {
            let limits =
                format!("the limits are {MAX_LEASES_PER_USER} for a user and {MAX_LEASES} in all");
            return Err(Condition::LimitExceeded.because(format!("too many leases: {limits}")));
        }
        Ok(())
    }

    fn insert(&mut self, id: Uuid, lease: Arc<ReceiveLease>) {
        *self.by_user.entry(lease.owner.user().name().cloned()).or_default() += 1;
        self.open.insert(id, lease);
    }

    fn remove(&mut self, id: Uuid) {
        if let Some(lease) = self.open.remove(&id) {
            let user = lease.owner.user().name().cloned();
            if let Some(left @ 1..) = self.by_user.remove(&user).map(|count| count - 1) {
                self.by_user.insert(user, left);
            }
        }
    }
}

fn lease_gone() -> Refusal {
    Condition::Gone.because("the receipt is unknown or settled, or its lease has ended")
}
