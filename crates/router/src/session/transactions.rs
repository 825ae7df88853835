//! The transactions that a session has begun. Their contents are in the router's transaction manager.

use ferrymq_jms::{Condition, Refusal, RequestId, TransactionId};
use foldhash::HashMap;

use super::context::SessionContext;
use crate::Router;
use crate::transactions::TransactionManager;

/// A session may use only the transactions that are listed here.
#[derive(Default)]
pub(super) struct SessionTransactions(HashMap<TransactionId, Status>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Open,
    /// The client has asked for a commit or a rollback, which waits behind earlier sends.
    Ended,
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
            _ => Err(Condition::UnknownTransaction.because("no such transaction is open")),
        }
    }

    /// Closes a transaction to further commands.
    pub(super) fn end(&mut self, id: TransactionId) -> Result<(), Refusal> {
        self.check_open(id).map(|()| _ = self.0.insert(id, Status::Ended))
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

    /// Rolls back the transactions that the client has not ended.
    pub(super) fn roll_back_open(
        &mut self,
        SessionContext { router, effects, .. }: &mut SessionContext,
    ) {
        for (id, _) in self.0.extract_if(|_, status| *status == Status::Open) {
            router.transactions.roll_back(id, router, effects);
        }
    }

    pub(super) fn forget_all(&mut self, manager: &TransactionManager) {
        self.0.drain().for_each(|(id, _)| manager.forget(id));
    }
}
