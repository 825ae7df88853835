//! XA: transactions that belong to the broker and not to a connection, and that an outside
//! transaction manager ends in two phases.

use std::fmt;
use std::str::FromStr;

use crate::heap::{self, HeapSize};
use crate::{Condition, Refusal, RequestId, TransactionId};

/// Identifies one branch of a global transaction. Its text form is `FORMAT:GLOBAL:BRANCH`, with the
/// last two parts in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Xid {
    format: i32,
    global: Box<[u8]>,
    branch: Box<[u8]>,
}

/// What a transaction manager asks of a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchStep {
    /// Stores the branch, after which only a commit or a rollback ends it.
    Prepare,
    /// Commits a branch that has not been prepared.
    CommitOnePhase,
    /// Commits a prepared branch.
    Commit,
    /// Rolls a branch back, whether it is prepared or not.
    Rollback,
    /// Discards the record of a branch that an operator has ended.
    Forget,
}

/// The commands of XA. Any connection of a branch's user, or of an administrator, may give them.
pub trait XaResource {
    /// Begins a branch or joins it, and returns the id under which sends and settlements take part.
    ///
    /// Returns `None` if the client has reconnected, and is repeating a branch that is prepared or
    /// committed already. The caller must then drop that branch's sends.
    fn join(&mut self, xid: &Xid) -> Result<Option<TransactionId>, Refusal>;

    /// Takes a step with a branch. Returns `None` if the step is [`BranchStep::Prepare`] and the
    /// branch is empty, in which case it has ended.
    fn advance(&mut self, xid: Xid, step: BranchStep) -> Option<RequestId>;

    /// Returns the branches that are prepared, or that an operator has ended.
    fn recover(&mut self) -> Result<Vec<Xid>, Refusal>;

    /// Returns the branches that this connection has joined and that have ended since the last call,
    /// each with whether it was committed. A protocol calls this before it handles input.
    fn take_ended(&mut self) -> Vec<(TransactionId, bool)>;
}

impl Xid {
    /// The limit on the size of each of the two ids. XA itself allows 64 bytes.
    pub const MAX_PART_SIZE: usize = 256;

    /// Creates an id from the transaction manager's number for its format, the global transaction id
    /// and the branch qualifier.
    pub fn new(format: i32, global: &[u8], branch: &[u8]) -> Result<Self, Refusal> {
        if global.len().max(branch.len()) > Self::MAX_PART_SIZE {
            let limit = Self::MAX_PART_SIZE;
            let reason = format!("a part of an XA id is longer than the limit of {limit} bytes");
            return Err(Condition::Invalid.because(reason));
        }
        Ok(Self { format, global: global.into(), branch: branch.into() })
    }

    /// Returns the arguments of [`Self::new`].
    pub fn parts(&self) -> (i32, &[u8], &[u8]) {
        (self.format, &self.global, &self.branch)
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.format, hex::encode(&self.global), hex::encode(&self.branch))
    }
}

impl FromStr for Xid {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let parts = || {
            let (format, rest) = text.split_once(':')?;
            let (global, branch) = rest.split_once(':')?;
            Some((format.parse().ok()?, hex::decode(global).ok()?, hex::decode(branch).ok()?))
        };
        let (format, global, branch) = parts().ok_or_else(|| {
            Condition::Invalid.because(format!("{text:?} is not an XA id, such as 1:0a0b:01"))
        })?;
        Self::new(format, &global, &branch)
    }
}

impl HeapSize for Xid {
    fn heap_size(&self) -> usize {
        heap::allocation(self.global.len()) + heap::allocation(self.branch.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_its_text_form() {
        let xid = Xid::new(-7, b"\0\xff", b"").unwrap();
        assert_eq!(xid.to_string(), "-7:00ff:");
        assert_eq!("-7:00FF:".parse(), Ok(xid));
        for text in ["", "1:00", "1:0:00", "x:00:00", &format!("1::{}", "00".repeat(257))] {
            assert!(text.parse::<Xid>().is_err(), "{text}");
        }
    }
}
