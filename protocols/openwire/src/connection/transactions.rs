//! A connection's local transactions, and the XA branches that it has joined.

use std::hash::BuildHasher;
use std::ops::Range;

use ferrymq_jms::heap::{Buffer, CountedMap, HeapSize};
use ferrymq_jms::{BranchStep, Broker, Condition, ConsumerId, Refusal, Tag, TransactionId, Xid};
use foldhash::quality::FixedState;

use super::consumers::Consumers;
use super::failure::{Class, Failure};
use super::replies::{Answer, Awaited};
use crate::codec;
use crate::codec::command::TransactionInfo;

/// The number of `RECOVER` commands that may wait on one connection. Each answer can be large.
const MAX_PENDING_RECOVERS: usize = 4;

/// The number of finished branches that a reconnected client may be repeating at once.
const MAX_REPEATED_BRANCHES: usize = 4096;

/// A digest of the client's id for a transaction.
type Key = u64;

pub(super) struct Transaction {
    pub(super) id: TransactionId,
    key: Key,
    acknowledged: Vec<(ConsumerId, Range<Tag>)>,
    /// Whether the client began it on an earlier connection. It then repeats the sends, but not the
    /// acknowledgements.
    is_replayed: bool,
}

impl HeapSize for Transaction {
    fn heap_size(&self) -> usize {
        self.acknowledged.buffer_size()
    }
}

impl Transaction {
    /// Records that the transaction acknowledges these deliveries.
    pub(super) fn enlist(&mut self, consumer: ConsumerId, tags: Range<Tag>) {
        match self.acknowledged.last_mut() {
            Some((last, range)) if *last == consumer && range.end == tags.start => {
                range.end = tags.end
            }
            _ => self.acknowledged.push((consumer, tags)),
        }
    }
}

/// What becomes of a send or an acknowledgement that names a transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Of(TransactionId),
    /// It belongs to a prepared or committed branch, which a reconnected client is repeating.
    Dropped,
}

impl HeapSize for Part {}

#[derive(Default)]
pub(super) struct Transactions {
    /// The transactions that take sends and acknowledgements.
    ids: CountedMap<Key, Part>,
    /// Those transactions, and the ones whose outcome is not known yet.
    by_id: CountedMap<TransactionId, Transaction>,
    has_joined_branch: bool,
    pub(super) pending_recovers: usize,
}

impl HeapSize for Transactions {
    fn heap_size(&self) -> usize {
        self.ids.heap_size() + self.by_id.heap_size()
    }
}

impl Transactions {
    #[inline]
    pub(super) fn find(&self, id: &codec::TransactionId<'_>) -> Result<Part, Refusal> {
        let unknown = || Condition::UnknownTransaction.because("no such transaction is open");
        self.ids.get(&key(id)).copied().ok_or_else(unknown)
    }

    /// Calls `change` with a transaction that [`Self::find`] has returned.
    #[inline]
    pub(super) fn update<T>(
        &mut self,
        id: TransactionId,
        change: impl FnOnce(&mut Transaction) -> T,
    ) -> Option<T> {
        self.by_id.update(&id, change)
    }

    /// Carries out a `TransactionInfo`. `is_replay` says whether it may repeat one of an earlier
    /// connection.
    pub(super) fn handle(
        &mut self,
        broker: &mut dyn Broker,
        consumers: &mut Consumers,
        info: &TransactionInfo<'_>,
        is_replay: bool,
    ) -> Result<Answer, Failure> {
        let Some(id) = &info.transaction_id else {
            return self.recover(broker, info.operation).map_err(|why| Class::Xa(None).of(why));
        };
        // Another connection may prepare a branch, so this one's part is checked when it ends.
        let is_ending =
            matches!(info.operation, TransactionInfo::END | TransactionInfo::COMMIT_ONE_PHASE);
        if is_ending && !consumers.is_empty() {
            self.fail_if_acks_are_lost(broker, id);
        }
        match id {
            codec::TransactionId::Local(..) => {
                Ok(self.handle_local(broker, consumers, key(id), info.operation, is_replay)?)
            }
            codec::TransactionId::Xa(xid) => {
                let step = branch_step(info.operation);
                self.handle_branch(broker, key(id), xid, info.operation, is_replay)
                    .map_err(|refusal| Class::Xa(step).of(refusal))
            }
        }
    }

    fn handle_local(
        &mut self,
        broker: &mut dyn Broker,
        consumers: &mut Consumers,
        key: Key,
        operation: u8,
        is_replay: bool,
    ) -> Result<Answer, Refusal> {
        match (operation, self.ids.get(&key).copied()) {
            (TransactionInfo::BEGIN, None) => self.insert(key, broker.begin()?, is_replay),
            (TransactionInfo::BEGIN, Some(_)) | (TransactionInfo::ROLLBACK, None) => {}
            (TransactionInfo::COMMIT_ONE_PHASE, Some(Part::Of(id))) => {
                self.ids.remove(&key);
                return Ok(Answer::After(broker.commit(id), Awaited::Commit(id)));
            }
            (TransactionInfo::COMMIT_ONE_PHASE, None) => {
                return Err(Condition::UnknownTransaction.because("no such transaction is open"));
            }
            (TransactionInfo::ROLLBACK, Some(Part::Of(id))) => {
                self.end(consumers, id, false);
                broker.rollback(id)?;
            }
            _ => return Err(Condition::Malformed.because("that command needs an XA id")),
        }
        Ok(Answer::Now)
    }

    fn handle_branch(
        &mut self,
        broker: &mut dyn Broker,
        key: Key,
        xid: &codec::Xid<'_>,
        operation: u8,
        is_replay: bool,
    ) -> Result<Answer, Refusal> {
        let xid =
            Xid::new(xid.format, xid.global.unwrap_or_default(), xid.branch.unwrap_or_default())?;
        if let Some(step) = branch_step(operation) {
            if self.ids.get(&key) == Some(&Part::Dropped) {
                self.ids.remove(&key);
            }
            let request = broker.xa()?.advance(xid, step);
            return Ok(
                request.map_or(Answer::ReadOnly, |id| Answer::After(id, Awaited::Branch(step)))
            );
        }
        match operation {
            TransactionInfo::BEGIN => match broker.xa()?.join(&xid)? {
                Some(id) => {
                    self.has_joined_branch = true;
                    self.insert(key, id, is_replay);
                }
                None if self.ids.len() < self.by_id.len() + MAX_REPEATED_BRANCHES => {
                    self.ids.insert(key, Part::Dropped);
                }
                None => {
                    return Err(Condition::LimitExceeded.because("too many branches are repeated"));
                }
            },
            // Another connection may prepare the branch once this one's part of it has taken effect.
            TransactionInfo::END if self.ids.contains_key(&key) => return Ok(Answer::AfterBarrier),
            TransactionInfo::END => {
                let reason = format!("the XA branch {xid} is not open on this connection");
                return Err(Condition::UnknownTransaction.because(reason));
            }
            _ => return self.recover(broker, operation),
        }
        Ok(Answer::Now)
    }

    fn recover(&mut self, broker: &mut dyn Broker, operation: u8) -> Result<Answer, Refusal> {
        if operation != TransactionInfo::RECOVER {
            return Err(Condition::Malformed.because("the transaction command is not valid"));
        } else if self.pending_recovers >= MAX_PENDING_RECOVERS {
            return Err(Condition::LimitExceeded.because("too many recoveries are in progress"));
        }
        self.pending_recovers += 1;
        Ok(Answer::After(broker.barrier(), Awaited::Recover))
    }

    fn insert(&mut self, key: Key, id: TransactionId, is_replayed: bool) {
        self.ids.insert(key, Part::Of(id));
        if !self.by_id.contains_key(&id) {
            self.by_id.insert(id, Transaction { id, key, acknowledged: Vec::new(), is_replayed });
        }
    }

    /// A replayed transaction without acknowledgements may have lost them with the earlier connection.
    /// If its sends were committed, the messages that it consumed would be processed a second time.
    fn fail_if_acks_are_lost(&self, broker: &mut dyn Broker, id: &codec::TransactionId<'_>) {
        if let Ok(Part::Of(id)) = self.find(id)
            && self
                .by_id
                .get(&id)
                .is_some_and(|open| open.is_replayed && open.acknowledged.is_empty())
        {
            let reason = "its acknowledgements may have been lost when the client reconnected";
            broker.fail(id, &Condition::RolledBack.because(reason));
        }
    }

    /// Forgets a transaction whose outcome is known.
    pub(super) fn end(&mut self, consumers: &mut Consumers, id: TransactionId, is_committed: bool) {
        let Some(Transaction { key, acknowledged, .. }) = self.by_id.remove(&id) else { return };
        if self.ids.get(&key) == Some(&Part::Of(id)) {
            self.ids.remove(&key);
        }
        consumers.end_transaction(id, acknowledged, is_committed);
    }

    /// Forgets every transaction, because the router has rolled back those that were open.
    pub(super) fn clear(&mut self) {
        (self.ids, self.by_id) = Default::default();
    }

    /// Forgets the XA branches that this connection or another has ended.
    #[inline]
    pub(super) fn end_branches(&mut self, broker: &mut dyn Broker, consumers: &mut Consumers) {
        if self.has_joined_branch && !self.by_id.is_empty() {
            for (id, is_committed) in broker.xa().map(|xa| xa.take_ended()).unwrap_or_default() {
                self.end(consumers, id, is_committed);
            }
        }
    }
}

#[inline]
fn key(id: &codec::TransactionId<'_>) -> Key {
    FixedState::default().hash_one(id)
}

fn branch_step(operation: u8) -> Option<BranchStep> {
    Some(match operation {
        TransactionInfo::PREPARE => BranchStep::Prepare,
        TransactionInfo::COMMIT_ONE_PHASE => BranchStep::CommitOnePhase,
        TransactionInfo::COMMIT_TWO_PHASE => BranchStep::Commit,
        TransactionInfo::ROLLBACK => BranchStep::Rollback,
        TransactionInfo::FORGET => BranchStep::Forget,
        _ => return None,
    })
}
