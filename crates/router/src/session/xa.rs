//! The XA commands that protocols give a client session.

use std::sync::Arc;

use ferrymq_jms::{BranchStep, Condition, Refusal, RequestId, TransactionId, XaResource, Xid};

use super::ClientSession;
use super::claim::Claim;
use super::commands::{check_new_transaction, submit};
use super::context::SessionContext;
use super::producer::{Command, Commit};
use crate::transactions::{Branch, Decider, unknown_branch};

impl XaResource for ClientSession {
    fn join(&mut self, xid: &Xid) -> Result<Option<TransactionId>, Refusal> {
        let branch = match find(&mut self.context, xid)? {
            None if self.claim.as_ref().is_some_and(|claim| claim.repeats_commit(xid)) => {
                return Ok(None);
            }
            Some(branch) if self.transactions.is_branch(branch.transaction) => branch,
            _ => {
                check_new_transaction(self)?;
                let SessionContext { router, identity, .. } = &self.context;
                let (connection, from) = (identity.connection(), identity.publishers());
                let branch = router.branches.find_or_begin(router, xid, connection, from);
                check_user(&self.context, branch).inspect(|branch| branch.count_join())?
            }
        };
        match branch.is_open() {
            true => Ok(Some(self.transactions.join(branch))),
            false if self.is_reconnect() => Ok(None),
            false => Err(Condition::Malformed.because(format!("the XA branch {xid} is prepared"))),
        }
    }

    fn advance(&mut self, xid: Xid, step: BranchStep) -> Option<RequestId> {
        // A client that has reconnected may be repeating a branch, and then goes on to commit it.
        if step == BranchStep::Prepare
            && !self.is_reconnect()
            && self.is_empty_branch(&xid)
            && advance(&mut self.context, None, &xid, BranchStep::CommitOnePhase).is_ok()
        {
            return None;
        }
        Some(submit(self, Command::Commit(Commit::Branch((xid, step).into()))))
    }

    fn recover(&mut self) -> Result<Vec<Xid>, Refusal> {
        let closed = self.context.router.branches.closed(self.context.identity.user()?);
        let stored = closed.iter().filter(|branch| branch.summary().is_some());
        Ok(stored.map(|branch| branch.xid.clone()).collect())
    }

    fn take_ended(&mut self) -> Vec<(TransactionId, bool)> {
        let ended = self.transactions.take_ended_branches();
        for &(transaction, is_committed) in &ended {
            self.consumers.end_transaction(transaction, is_committed);
        }
        ended
    }
}

impl ClientSession {
    fn is_reconnect(&self) -> bool {
        self.claim.as_deref().is_some_and(Claim::is_reconnect)
    }

    fn is_empty_branch(&mut self, xid: &Xid) -> bool {
        self.flush();
        let branch = find(&mut self.context, xid).ok().flatten();
        self.producer.first_waiting().is_none()
            && branch
                .is_some_and(|branch| self.context.router.transactions.is_empty(branch.transaction))
    }
}

/// Takes a step that a client has asked for, now that its earlier commands have been carried out.
pub(super) fn advance(
    context: &mut SessionContext,
    claim: Option<&mut Claim>,
    xid: &Xid,
    step: BranchStep,
) -> Result<(), Refusal> {
    let Some(branch) = find(context, xid)? else {
        let is_repeat = matches!(step, BranchStep::Prepare | BranchStep::Commit)
            && claim.is_some_and(|claim| claim.repeats_commit(xid));
        return is_repeat.then_some(()).ok_or_else(|| unknown_branch(xid));
    };
    if let Some(claim) = claim.filter(|_| step == BranchStep::Commit && !branch.is_open()) {
        claim.record_commit(context, xid);
    }
    branch.advance(step, Decider::Client, &context.router, &mut context.effects)
}

/// Returns a branch if it exists, and refuses one of another user.
fn find(context: &mut SessionContext, xid: &Xid) -> Result<Option<Arc<Branch>>, Refusal> {
    let found = context.router.branches.find(xid, &mut context.effects);
    found.map(|branch| check_user(context, branch)).transpose()
}

fn check_user(context: &SessionContext, branch: Arc<Branch>) -> Result<Arc<Branch>, Refusal> {
    if !branch.is_for(context.identity.user()?) {
        let reason = format!("the XA branch {} belongs to another user", branch.xid);
        return Err(Condition::Forbidden.because(reason));
    }
    Ok(branch)
}
