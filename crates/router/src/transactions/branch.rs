//! One XA branch, and the steps by which it goes from open to ended.
//!
//! ```text
//!   open ──prepare──> prepared ──operator's commit or rollback──> heuristic
//!     │                  │                                           │
//!     └─one-phase commit └─commit or rollback                        └─forget, or the same
//!       or rollback ────────────────> ended <───────────────────────── outcome
//! ```

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use ferrymq_auth::User;
use ferrymq_jms::{BranchStep, Condition, Refusal, RequestId, TransactionId, Xid};
use ferrymq_store::{BranchRecord, Definition, QueueId, QueueOp};
use ferrymq_system::Permit;
use parking_lot::Mutex;

use super::prepared::PreparedTransaction;
use super::transaction::Transaction;
use super::unknown_branch;
use crate::Router;
use crate::change::Change;
use crate::connections::UserName;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::Queue;
use crate::subscriptions::Publisher;

/// The metadata for a branch with its entry in the table, besides its ids and its transaction.
const BRANCH_SIZE: usize = size_of::<Branch>() + size_of::<PreparedTransaction>() + 128;

pub(crate) struct Branch {
    pub(crate) xid: Xid,
    /// The id by which sessions and queues know the branch.
    pub(crate) transaction: TransactionId,
    pub(super) user: UserName,
    /// The identities of the connection that began the branch.
    pub(super) from: Vec<Publisher>,
    is_open: AtomicBool,
    /// How many connections have joined the branch.
    joins: AtomicUsize,
    /// Whether the branch was committed, once that has been decided.
    outcome: OnceLock<bool>,
    /// This lock is held for the whole of a step.
    state: Mutex<State>,
    pub(super) metadata: Permit,
}

pub(super) enum State {
    /// The transaction manager has the branch's contents.
    Open,
    Prepared(Box<PreparedTransaction>),
    /// An operator has ended the branch. The journal has a record of that under this id.
    Heuristic {
        record: QueueId,
        prepared: i64,
        is_committed: bool,
    },
    Ended,
}

/// Who takes a step with a branch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Decider {
    /// The transaction manager, through a client.
    Client,
    /// An operator. The branch is remembered until its transaction manager has learnt the outcome.
    Operator,
}

/// What an operator is shown of a branch that has been prepared.
pub(crate) struct BranchSummary {
    pub(crate) user: UserName,
    /// When it was prepared, in milliseconds since the Unix epoch.
    pub(crate) prepared: i64,
    pub(crate) sends: usize,
    pub(crate) acknowledgements: usize,
    /// Whether it was committed, if an operator has ended it.
    pub(crate) heuristic_commit: Option<bool>,
}

impl Branch {
    pub(super) fn new(
        router: &Router,
        xid: Xid,
        transaction: TransactionId,
        from: Vec<Publisher>,
    ) -> Self {
        let (mut user, mut size) = (None, BRANCH_SIZE + 3 * xid.to_string().len());
        for publisher in &from {
            match publisher {
                Publisher::User(name) => user = Some(Arc::clone(name)),
                Publisher::Client(id) => size += 2 * id.len(),
                Publisher::Connection(_) => {}
            }
        }
        let (is_open, outcome, state) = (true.into(), OnceLock::new(), State::Open.into());
        let metadata = router.resources.metadata().charge(size);
        Self { xid, transaction, user, from, is_open, joins: 0.into(), outcome, state, metadata }
    }

    pub(crate) fn count_join(&self) {
        self.joins.fetch_add(1, Ordering::Relaxed);
    }

    /// Gives a branch from the journal its state.
    pub(super) fn restored(self, state: State) -> Self {
        Self { is_open: false.into(), state: state.into(), ..self }
    }

    /// Returns whether the branch still takes sends and settlements.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Acquire)
    }

    /// Returns whether the branch was committed, once that has been decided.
    pub(crate) fn outcome(&self) -> Option<bool> {
        self.outcome.get().copied()
    }

    /// Returns whether `user` may see and end the branch. `None` stands for a client that may do
    /// anything.
    pub(crate) fn is_for(&self, user: Option<&User>) -> bool {
        user.is_none_or(|user| {
            user.is_admin() || self.user.is_some() && user.name() == self.user.as_ref()
        })
    }

    pub(crate) fn summary(&self) -> Option<BranchSummary> {
        let (prepared, (sends, acknowledgements), heuristic_commit) = match &*self.state.lock() {
            State::Prepared(found) => (found.prepared, found.counts(), None),
            State::Heuristic { prepared, is_committed, .. } => {
                (*prepared, (0, 0), Some(*is_committed))
            }
            State::Open | State::Ended => return None,
        };
        let user = self.user.clone();
        Some(BranchSummary { user, prepared, sends, acknowledgements, heuristic_commit })
    }

    pub(super) fn sends_to(&self, queue: &Queue) -> bool {
        matches!(&*self.state.lock(), State::Prepared(found) if found.transaction.sends_to(queue))
    }

    /// Returns the branch's record, without anything that it has sent or acknowledged.
    pub(super) fn record(&self, prepared: i64, heuristic_commit: Option<bool>) -> BranchRecord {
        let client_id = self.from.iter().find_map(|publisher| match publisher {
            Publisher::Client(id) => Some(id.to_string()),
            _ => None,
        });
        let (xid, user) = (self.xid.to_string(), self.user.as_deref().map(String::from));
        let (acknowledged, subscriptions) = Default::default();
        BranchRecord {
            xid,
            user,
            client_id,
            prepared,
            acknowledged,
            subscriptions,
            heuristic_commit,
        }
    }

    /// Rolls the branch back if it is open, because a connection that has joined it is closing.
    pub(crate) fn abandon(&self, router: &Router, effects: &mut Effects) {
        let mut state = self.state.lock();
        if let State::Open = *state {
            router.branches.record_abandoned(
                router,
                &self.xid,
                self.joins.load(Ordering::Relaxed) > 1,
            );
            let _ = self.step(&mut state, BranchStep::Rollback, Decider::Client, router, effects);
        }
    }

    /// Takes one step, and stages its records.
    pub(crate) fn advance(
        &self,
        step: BranchStep,
        decider: Decider,
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        self.step(&mut self.state.lock(), step, decider, router, effects)
    }

    fn step(
        &self,
        state: &mut State,
        step: BranchStep,
        decider: Decider,
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        // The queues that a commit creates belong to the branch's user, whoever commits.
        let tenant = self.user.as_deref().map(|user| router.tenants.get(user));
        let own_tenant = std::mem::replace(&mut effects.tenant, tenant);
        let was_stored = state.is_stored();
        let result = match std::mem::replace(state, State::Ended) {
            State::Open => self.step_open(state, step, router, effects),
            State::Prepared(prepared) => {
                self.step_prepared(state, prepared, step, decider, &mut router.change(effects))
            }
            State::Heuristic { record, prepared, is_committed } => {
                *state = State::Heuristic { record, prepared, is_committed };
                self.step_heuristic(state, (record, is_committed), step, decider, router, effects)
            }
            State::Ended => Err(unknown_branch(&self.xid)),
        };
        effects.tenant = own_tenant;
        router.disk.stage(effects);
        router.branches.record_step(self, was_stored, state, effects);
        result
    }

    fn step_open(
        &self,
        state: &mut State,
        step: BranchStep,
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let id = self.transaction;
        let result = match step {
            BranchStep::Commit | BranchStep::Forget => {
                *state = State::Open;
                return Err(self.out_of_order("has not been prepared"));
            }
            BranchStep::Prepare => {
                let prepared = PreparedTransaction::new(self.close(router), self, router, effects);
                match prepared {
                    Ok(prepared) => {
                        *state = State::Prepared(prepared.into());
                        return Ok(());
                    }
                    Err(refusal) => Err(refusal),
                }
            }
            BranchStep::CommitOnePhase => {
                self.close(router).commit(id, RequestId(0), &self.from, router, effects)
            }
            BranchStep::Rollback => {
                self.close(router).roll_back(id, true, router, effects);
                Ok(())
            }
        };
        let _ = self.outcome.set(step == BranchStep::CommitOnePhase && result.is_ok());
        result
    }

    fn step_prepared(
        &self,
        state: &mut State,
        mut found: Box<PreparedTransaction>,
        step: BranchStep,
        decider: Decider,
        change: &mut Change<'_>,
    ) -> Result<(), Refusal> {
        let is_committed = match step {
            BranchStep::Commit | BranchStep::CommitOnePhase => true,
            BranchStep::Rollback => false,
            BranchStep::Prepare | BranchStep::Forget => {
                *state = State::Prepared(found);
                let is_repeat = step == BranchStep::Prepare;
                return is_repeat.then_some(()).ok_or_else(|| self.out_of_order("is in doubt"));
            }
        };
        let (mut ended, mut heuristic) = (State::Ended, None);
        if decider == Decider::Operator {
            let (record, prepared) = (change.router.ids.next(), found.prepared);
            let definition = Definition::Branch(self.record(prepared, Some(is_committed)).into());
            heuristic = Some(QueueOp::Define(record, definition.into()));
            ended = State::Heuristic { record, prepared, is_committed };
        }
        if !is_committed {
            found.roll_back(self.transaction, heuristic, change);
        } else if let Err(cause) = found.commit(self, heuristic, change) {
            *state = State::Prepared(found);
            let reason = format!("the XA branch {} stays in doubt: {cause}", self.xid);
            return Err(Condition::Locked.because(reason));
        }
        *state = ended;
        let _ = self.outcome.set(is_committed);
        Ok(())
    }

    fn step_heuristic(
        &self,
        state: &mut State,
        (record, is_committed): (QueueId, bool),
        step: BranchStep,
        decider: Decider,
        router: &Router,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let wants_commit = step != BranchStep::Rollback;
        match step {
            BranchStep::Prepare => return Ok(()),
            BranchStep::Forget => {}
            _ if wants_commit != is_committed => {
                let outcome = if is_committed { "committed" } else { "rolled back" };
                let reason = format!("an operator has {outcome} the XA branch {}", self.xid);
                return Err(Condition::Heuristic.because(reason));
            }
            _ if decider == Decider::Operator => return Ok(()),
            _ => {}
        }
        if router.disk.exists() {
            effects.record(Log::Journal, QueueOp::Delete(record));
        }
        *state = State::Ended;
        Ok(())
    }

    /// Closes the branch to sends and settlements, and returns its contents.
    fn close(&self, router: &Router) -> Transaction {
        let _no_settlement_is_being_applied = router.branches.exclude_settlements();
        self.is_open.store(false, Ordering::Release);
        router.transactions.take(self.transaction)
    }

    fn out_of_order(&self, state: &str) -> Refusal {
        Condition::Malformed.because(format!("the XA branch {} {state}", self.xid))
    }
}

impl State {
    /// Returns whether the journal has the branch.
    pub(super) fn is_stored(&self) -> bool {
        matches!(self, Self::Prepared(_) | Self::Heuristic { .. })
    }
}
