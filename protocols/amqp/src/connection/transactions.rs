//! The transaction coordinator, which supports local transactions (part 4).

use ferrymq_jms::heap::{Buffer, CountedMap, HeapSize};
use ferrymq_jms::{
    self as jms, Condition, ConsumerId, Context, Enlistment, Refusal, RequestId, TransactionId,
};

use super::outcome::router_outcome;
use super::pending::{Comparison, PendingOutcomes};
use crate::codec::{Declare, DecodeError, Discharge, Error, Outcome, TxnId};
use crate::message::Sections;
use crate::transport::{LinkId, ReceivedDeliveries, SentDeliveries, Transport};

/// The capabilities that the coordinator offers (section 4.5.7).
pub(super) const CAPABILITIES: [&str; 3] =
    ["amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn"];
/// The credit of a link to the coordinator.
pub(super) const COORDINATOR_CREDIT: u32 = 1024;

#[derive(Debug)]
struct Transaction {
    /// The link on which the transaction was declared.
    coordinator: LinkId,
    /// Whether the commit has been sent to the router.
    committing: bool,
    /// Why the transaction must not commit: one of its sends or outcomes never reached the router.
    rollback_only: Option<String>,
    /// Outcomes that consumers gave without settling. A successful commit settles them.
    unsettled: Vec<(ConsumerId, SentDeliveries, Outcome)>,
    /// The total heap size of the outcomes in `unsettled`.
    outcome_bytes: usize,
}

impl HeapSize for Transaction {
    fn heap_size(&self) -> usize {
        self.rollback_only.heap_size() + self.unsettled.buffer_size() + self.outcome_bytes
    }
}

/// The result of a declare or a discharge.
pub(super) enum ControlResult {
    /// The request is complete, and has this outcome.
    Done(Outcome),
    /// The router is committing the transaction, and will answer this request id.
    Committing(RequestId, TransactionId),
}

/// Converts the router's transaction id to the one that the client sees.
pub(super) fn wire_id(id: TransactionId) -> TxnId {
    TxnId::new(&id.0.to_be_bytes()).unwrap_or_default()
}

fn router_id(id: TxnId) -> Option<TransactionId> {
    Some(TransactionId(u64::from_be_bytes(id.octets().try_into().ok()?)))
}

/// The open transactions of a connection.
#[derive(Debug, Default)]
pub(super) struct Transactions {
    by_id: CountedMap<TransactionId, Transaction>,
}

impl HeapSize for Transactions {
    #[inline]
    fn heap_size(&self) -> usize {
        self.by_id.heap_size()
    }
}

impl Transactions {
    /// Returns the router's id for a transaction that is declared and not yet discharged.
    pub(super) fn find_open(&self, id: TxnId) -> Result<TransactionId, Refusal> {
        let is_open = |id: &_| self.by_id.get(id).is_some_and(|found| !found.committing);
        router_id(id).filter(is_open).ok_or_else(|| {
            let why = format!("no transaction is open with the id {:02x?}", id.octets());
            Condition::UnknownTransaction.because(why)
        })
    }

    /// Handles a message to the coordinator, which is a declare or a discharge.
    pub(super) fn on_control(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        pending: &mut PendingOutcomes,
        delivery: ReceivedDeliveries,
        payload: &[u8],
    ) -> Result<ControlResult, Refusal> {
        if delivery.settled {
            return Err(Condition::Invalid.because("a declare or discharge must not be settled"));
        }
        let sections = Sections::parse(payload)?;
        let outcome = match sections.value::<Discharge>() {
            Ok(Discharge { txn_id, fail }) => {
                let id = self.find_open(txn_id)?;
                if fail != Some(true) {
                    return self.commit(context, transport, pending, id);
                }
                self.roll_back(context, transport, pending, id)?;
                Outcome::Accepted
            }
            Err(DecodeError::UnknownDescriptor | DecodeError::Mismatch) => {
                let declare =
                    sections.value().map_err(|error| error.in_field("a declare or discharge"))?;
                Outcome::Declared(wire_id(self.declare(context, delivery.link, &declare)?))
            }
            Err(error) => return Err(error.into()),
        };
        Ok(ControlResult::Done(outcome))
    }

    /// Makes a consumer's outcome part of a transaction. If the outcome cannot take effect, the
    /// commit fails. `consumer` is `None` if the link has been detached.
    pub(super) fn enlist(
        &mut self,
        context: &mut Context<'_>,
        pending: &mut PendingOutcomes,
        id: TxnId,
        (consumer, sent): (Option<ConsumerId>, SentDeliveries),
        outcome: Outcome,
        settled: bool,
    ) -> Result<(), Refusal> {
        let Comparison { new, conflicts } = pending.compare(&sent, router_id(id));
        if new.is_empty() && !conflicts {
            // A client may repeat an outcome, or settle it, even while the commit is under way.
            return Ok(());
        }
        let transaction = self.find_open(id)?;
        if conflicts {
            self.set_rollback_only(
                transaction,
                "a delivery already had an outcome outside the transaction",
            );
        }
        let Some(consumer) = consumer else {
            // The detach returned the deliveries to their queue, which is all that a release asks.
            if router_outcome(&outcome) != jms::Outcome::Released {
                self.set_rollback_only(
                    transaction,
                    "an outcome came after its link had been detached",
                );
            }
            return Ok(());
        };
        let enlistment = Some(Enlistment { transaction, fail_on_rollback: settled });
        context.broker.settle(consumer, sent.tags, router_outcome(&outcome), enlistment)?;
        if !settled {
            self.by_id.update(&transaction, |open| {
                for run in new {
                    pending.insert(&run, Some(transaction));
                    open.outcome_bytes += outcome.heap_size();
                    open.unsettled.push((consumer, run, outcome.clone()));
                }
            });
        }
        Ok(())
    }

    /// Fails the commit of a transaction whose transfer or disposition the transport has dropped.
    pub(super) fn on_work_dropped(&mut self, id: TxnId) {
        if let Some(id) = router_id(id) {
            self.set_rollback_only(id, "a send or an outcome came after its link had been closed");
        }
    }

    /// Ends a transaction whose commit the router has answered. If it `committed`, this settles
    /// the deliveries that waited for it.
    pub(super) fn finish_commit(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        pending: &mut PendingOutcomes,
        id: TransactionId,
        committed: bool,
    ) {
        let Some(transaction) = self.by_id.remove(&id) else { return };
        if !committed {
            return transaction.undo(context, transport, pending);
        }
        for (_, sent, outcome) in transaction.unsettled {
            pending.remove(&sent);
            transport.settle_sent(&sent, &outcome.into(), context.output);
        }
    }

    /// Makes a transaction's commit fail. Clients commit without waiting for each send's outcome.
    pub(super) fn set_rollback_only(&mut self, id: TransactionId, cause: &str) {
        self.by_id.update(&id, |open| _ = open.rollback_only.get_or_insert_with(|| cause.into()));
    }

    /// Fails the commits of the transactions on the session of a producer that the broker has
    /// detached. The sends that the producer lost may belong to any of them.
    pub(super) fn on_producer_failed(&mut self, producer: LinkId, error: &Error) {
        let affected = self.by_id.iter().filter(|(_, open)| {
            open.rollback_only.is_none() && open.coordinator.shares_session_with(producer)
        });
        let cause = format!("a send failed: {error}");
        for id in affected.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.set_rollback_only(id, &cause);
        }
    }

    /// Rolls back the undischarged transactions that were declared on a coordinator link.
    pub(super) fn roll_back_all_of(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        pending: &mut PendingOutcomes,
        coordinator: LinkId,
    ) {
        let declared_here = |(id, transaction): (&TransactionId, &Transaction)| {
            (transaction.coordinator == coordinator && !transaction.committing).then_some(*id)
        };
        for id in self.by_id.iter().filter_map(declared_here).collect::<Vec<_>>() {
            // Only a transaction that the router has already ended can be refused.
            let _ = self.roll_back(context, transport, pending, id);
        }
    }

    fn declare(
        &mut self,
        context: &mut Context<'_>,
        coordinator: LinkId,
        declare: &Declare,
    ) -> Result<TransactionId, Refusal> {
        if declare.global_id.is_some() {
            return Err(
                Condition::Unsupported.because("distributed transactions are not supported")
            );
        }
        let id = context.broker.begin()?;
        let new = Transaction {
            coordinator,
            committing: false,
            rollback_only: None,
            unsettled: Vec::new(),
            outcome_bytes: 0,
        };
        self.by_id.insert(id, new);
        Ok(id)
    }

    fn commit(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        pending: &mut PendingOutcomes,
        id: TransactionId,
    ) -> Result<ControlResult, Refusal> {
        let transaction = self.by_id.get_mut(&id).expect("a discharged transaction was found open");
        let is_partial = transport.is_receiving_in(wire_id(id));
        let partial = is_partial.then(|| "a send's last frame had not come at the commit".into());
        if let Some(cause) = transaction.rollback_only.clone().or(partial) {
            self.roll_back(context, transport, pending, id)?;
            let why = format!("the transaction was rolled back, because {cause}");
            return Err(Condition::RolledBack.because(why));
        }
        transaction.committing = true;
        Ok(ControlResult::Committing(context.broker.commit(id), id))
    }

    fn roll_back(
        &mut self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        pending: &mut PendingOutcomes,
        id: TransactionId,
    ) -> Result<(), Refusal> {
        let rolled_back = context.broker.rollback(id);
        if let Some(transaction) = self.by_id.remove(&id) {
            transaction.undo(context, transport, pending);
        }
        rolled_back
    }
}

impl Transaction {
    /// Withdraws the transaction's outcomes after a rollback. Unsettled deliveries stay with their
    /// consumer. It will never refer again to those that it has settled since, so they count as
    /// failed.
    fn undo(
        self,
        context: &mut Context<'_>,
        transport: &mut Transport,
        pending: &mut PendingOutcomes,
    ) {
        for (consumer, sent, _) in self.unsettled {
            pending.remove(&sent);
            for tags in transport.settled_among(&sent) {
                // The router can refuse only a transactional settlement.
                let _ = context.broker.settle(consumer, tags, jms::Outcome::Failed, None);
            }
        }
    }
}
