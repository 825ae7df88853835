//! The transactions that a session has begun. Their contents are in the router's transaction manager.

use std::sync::Arc;

use ferrymq_jms::{Condition, Refusal, RequestId, TransactionId};
use foldhash::HashMap;

use super::context::SessionContext;
use crate::Router;
use crate::transactions::{Branch, TransactionManager};

/// A session may use only the transactions that are listed here.
#[derive(Default)]
pub(super) struct SessionTransactions(HashMap<TransactionId, Status>);

enum Status {
    Open,
    /// The client has asked for a commit or a rollback, which waits behind earlier sends.
    Ended,
    /// An XA branch that the session has joined. Any connection may end it.
    Joined(Arc<Branch>),
}

impl SessionTransactions {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn begin(&mut self, router: &Router) -> TransactionId {
        *self.0.entry(router.transactions.begin(&router.resources)).insert_entry(Status::Open).key()
    }

    /// Begins a transaction for the session's own use, which the client cannot name.
    pub(super) fn begin_ended(&mut self, router: &Router) -> TransactionId {
        *self
            .0
            .entry(router.transactions.begin(&router.resources))
            .insert_entry(Status::Ended)
            .key()
    }

    #[inline]
    pub(super) fn check_open(&self, id: TransactionId) -> Result<(), Refusal> {
        match self.0.get(&id) {
            Some(Status::Open) => Ok(()),
            Some(Status::Joined(branch)) if branch.is_open() => Ok(()),
            _ => Err(Condition::UnknownTransaction.because("no such transaction is open")),
        }
    }

    /// Closes a transaction to further commands.
    pub(super) fn end(&mut self, id: TransactionId) -> Result<(), Refusal> {
        self.check_open(id)?;
        match self.0.get_mut(&id) {
            Some(status @ Status::Open) => *status = Status::Ended,
            _ => return Err(Condition::Invalid.because("an XA branch is ended by its XA id")),
        }
        Ok(())
    }

    pub(super) fn join(&mut self, branch: Arc<Branch>) -> TransactionId {
        *self.0.entry(branch.transaction).insert_entry(Status::Joined(branch)).key()
    }

    /// Returns whether `id` is an XA branch that the session has joined.
    #[inline]
    pub(super) fn is_branch(&self, id: TransactionId) -> bool {
        matches!(self.0.get(&id), Some(Status::Joined(_)))
    }

    /// Implements [`ferrymq_jms::XaResource::take_ended`].
    pub(super) fn take_ended_branches(&mut self) -> Vec<(TransactionId, bool)> {
        let mut ended = Vec::new();
        self.0.retain(|id, status| {
            let Status::Joined(branch) = status else { return true };
            branch.outcome().inspect(|is_committed| ended.push((*id, *is_committed))).is_none()
        });
        ended
    }

    pub(super) fn commit(
        &mut self,
        SessionContext { router, effects, identity, requests }: &mut SessionContext,
        id: TransactionId,
        request_id: RequestId,
    ) -> Result<(), Refusal> {
        self.0.remove(&id);
        if requests.fatal_refusal().is_some() {
            router.transactions.fail(id, &Condition::RolledBack.because("a send was refused"));
        }
        router.transactions.commit(id, request_id, identity.publishers(), router, effects)
    }

    pub(super) fn roll_back(&mut self, context: &mut SessionContext, id: TransactionId) {
        self.0.remove(&id);
        context.router.transactions.roll_back(id, &context.router, &mut context.effects);
    }

    /// Rolls back the transactions that the client has neither ended nor prepared.
    pub(super) fn roll_back_open(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
    ) {
        for (id, status) in self.0.extract_if(|_, status| !matches!(status, Status::Ended)) {
            match status {
                Status::Joined(branch) => branch.abandon(router, effects),
                _ => router.transactions.roll_back(id, router, effects),
            }
        }
    }

    pub(super) fn forget_all(&mut self, manager: &TransactionManager) {
        let local = self.0.drain().filter(|(_, status)| !matches!(status, Status::Joined(_)));
        local.for_each(|(id, _)| manager.forget(id));
    }
}
