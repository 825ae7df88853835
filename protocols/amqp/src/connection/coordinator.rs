//! Local transactions (part 4).

use ferrymq_jms::{
    self as jms, Condition, ConsumerId, Context, Enlistment, Refusal, TransactionId,
};

use super::Connection;
use super::consumer::meaning;
use super::pending::Comparison;
use super::reply::Reply;
use crate::codec::{Declare, DecodeError, Discharge, Error, Outcome, TxnId};
use crate::message::Sections;
use crate::transport::{LinkId, Received, Sent};

pub(super) const CAPABILITIES: [&str; 3] =
    ["amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn"];
/// The credit of a link to the coordinator.
pub(super) const WINDOW: u32 = 1024;

#[derive(Debug)]
pub(super) struct Transaction {
    coordinator: LinkId,
    /// Whether its commit is with the router.
    committing: bool,
    /// Why it cannot commit: a send or an outcome of its own never reached the router.
    doom: Option<String>,
    /// Outcomes that their consumers gave without settling, which a commit settles.
    unsettled: Vec<(ConsumerId, Sent, Outcome)>,
}

pub(super) fn wire_id(id: TransactionId) -> TxnId {
    TxnId::new(&id.0.to_be_bytes()).unwrap_or_default()
}

fn our_id(id: TxnId) -> Option<TransactionId> {
    Some(TransactionId(u64::from_be_bytes(id.octets().try_into().ok()?)))
}

impl Connection {
    pub(super) fn open_transaction(&self, id: TxnId) -> Result<TransactionId, Refusal> {
        let is_open = |id: &_| self.transactions.get(id).is_some_and(|t| !t.committing);
        our_id(id).filter(is_open).ok_or_else(|| {
            let why = format!("no transaction is open with the id {:02x?}", id.octets());
            Condition::UnknownTransaction.because(why)
        })
    }

    /// Handles a message to the coordinator.
    pub(super) fn on_control(
        &mut self,
        context: &mut Context<'_>,
        delivery: Received,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        if delivery.settled {
            return Err(Condition::Invalid.because("a declare or discharge must not be settled"));
        }
        let sections = Sections::parse(payload)?;
        let outcome = match sections.value::<Discharge>() {
            Ok(Discharge { txn_id, fail }) => {
                let id = self.open_transaction(txn_id)?;
                if fail != Some(true) {
                    return self.commit(context, delivery, id);
                }
                self.roll_back(context, id)?;
                Outcome::Accepted
            }
            Err(DecodeError::UnknownDescriptor | DecodeError::Mismatch) => {
                let declare = sections.value().map_err(|e| e.in_field("a declare or discharge"))?;
                Outcome::Declared(wire_id(self.declare(context, delivery.link, &declare)?))
            }
            Err(error) => return Err(error.into()),
        };
        self.transport.settle(delivery, outcome.into(), context.output);
        self.replenish(context, delivery.link);
        Ok(())
    }

    /// Makes a consumer's outcome part of a transaction. If the outcome cannot take effect, the
    /// commit fails. `consumer` is `None` if the link has been detached.
    pub(super) fn enlist(
        &mut self,
        context: &mut Context<'_>,
        id: TxnId,
        (consumer, sent): (Option<ConsumerId>, Sent),
        outcome: Outcome,
        forgotten: bool,
    ) -> Result<(), Refusal> {
        let Comparison { new, conflicts } = self.pending_outcomes.compare(&sent, our_id(id));
        if new.is_empty() && !conflicts {
            // A client may repeat an outcome, or settle it, even while the commit is under way.
            return Ok(());
        }
        let transaction = self.open_transaction(id)?;
        if conflicts {
            self.doom(transaction, "a delivery already had an outcome outside the transaction");
        }
        let Some(consumer) = consumer else {
            // The detach returned the deliveries to their queue, which is all that a release asks.
            if meaning(&outcome) != jms::Outcome::Released {
                self.doom(transaction, "an outcome came after its link had been detached");
            }
            return Ok(());
        };
        let enlistment = Some(Enlistment { transaction, forgotten });
        context.broker.settle(consumer, sent.tags, meaning(&outcome), enlistment)?;
        if !forgotten && let Some(open) = self.transactions.get_mut(&transaction) {
            for run in new {
                self.pending_outcomes.insert(&run, Some(transaction));
                open.unsettled.push((consumer, run, outcome.clone()));
            }
        }
        Ok(())
    }

    /// Fails the commit of a transaction whose transfer or disposition the transport has dropped.
    pub(super) fn on_work_dropped(&mut self, id: TxnId) {
        if let Some(id) = our_id(id) {
            self.doom(id, "a send or an outcome came after its link had been closed");
        }
    }

    pub(super) fn conclude_commit(
        &mut self,
        context: &mut Context<'_>,
        delivery: Received,
        id: TransactionId,
        refusal: Option<Refusal>,
    ) {
        match self.transactions.remove(&id) {
            Some(transaction) if refusal.is_some() => self.undo(context, transaction),
            Some(transaction) => {
                for (_, sent, outcome) in transaction.unsettled {
                    self.pending_outcomes.remove(&sent);
                    self.transport.settle_sent(&sent, &outcome.into(), context.output);
                }
            }
            None => {}
        }
        // Whatever the cause, what the client must learn is that nothing took effect.
        let refusal = refusal.map(|why| Condition::RolledBack.because(why.reason));
        self.conclude_send(context, delivery, None, refusal);
    }

    /// Makes a transaction's commit fail. Clients do not wait to learn the fate of each send.
    pub(super) fn doom(&mut self, id: TransactionId, cause: &str) {
        if let Some(transaction) = self.transactions.get_mut(&id) {
            transaction.doom.get_or_insert_with(|| cause.into());
        }
    }

    /// A producer was cut off, and the sends that it lost may be part of its session's work.
    pub(super) fn doom_transactions_beside(&mut self, producer: LinkId, error: &Error) {
        for transaction in self.transactions.values_mut() {
            if transaction.coordinator.shares_session_with(producer) {
                transaction.doom.get_or_insert_with(|| format!("a send failed: {error}"));
            }
        }
    }

    pub(super) fn roll_back_all_of(&mut self, context: &mut Context<'_>, coordinator: LinkId) {
        let its_own = |(id, transaction): (&TransactionId, &Transaction)| {
            (transaction.coordinator == coordinator && !transaction.committing).then_some(*id)
        };
        for id in self.transactions.iter().filter_map(its_own).collect::<Vec<_>>() {
            // Only a transaction that the router has already ended can be refused.
            let _ = self.roll_back(context, id);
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
        let new = Transaction { coordinator, committing: false, doom: None, unsettled: Vec::new() };
        self.transactions.insert(id, new);
        Ok(id)
    }

    fn commit(
        &mut self,
        context: &mut Context<'_>,
        delivery: Received,
        id: TransactionId,
    ) -> Result<(), Refusal> {
        let Some(transaction) = self.transactions.get_mut(&id) else { return Ok(()) };
        let is_partial = self.transport.is_receiving_in(wire_id(id));
        let partial = is_partial.then(|| "a send's last frame had not come at the commit".into());
        if let Some(cause) = transaction.doom.take().or(partial) {
            self.roll_back(context, id)?;
            let why = format!("the transaction was rolled back, because {cause}");
            return Err(Condition::RolledBack.because(why));
        }
        transaction.committing = true;
        self.owe(context.broker.commit(id), Reply::Commit(delivery, id));
        Ok(())
    }

    fn roll_back(&mut self, context: &mut Context<'_>, id: TransactionId) -> Result<(), Refusal> {
        let rolled_back = context.broker.rollback(id);
        if let Some(transaction) = self.transactions.remove(&id) {
            self.undo(context, transaction);
        }
        rolled_back
    }

    /// After a rollback, unsettled deliveries stay with their consumer. Those that it has settled
    /// in the meantime it will never name again, so they fail as if it had settled at once.
    fn undo(&mut self, context: &mut Context<'_>, transaction: Transaction) {
        for (consumer, sent, _) in transaction.unsettled {
            self.pending_outcomes.remove(&sent);
            for tags in self.transport.settled_among(&sent) {
                // Only an enlistment can be refused.
                let _ = context.broker.settle(consumer, tags, jms::Outcome::Failed, None);
            }
        }
    }
}
