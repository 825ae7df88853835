//! AMQP transactions. They are declared before they are needed, so that many commits can be in
//! flight at once, as they can over STOMP.

use std::collections::VecDeque;

use bytes::Bytes;
use ferrymq_amqp::codec::{self, AnyTarget, Attach, Declare, Discharge, Encode, TxnId};
use ferrymq_amqp::message;
use ferrymq_amqp::transport::{LinkId, Payload, SendOptions, SentDeliveries, SessionId, Transport};
use ferrymq_jms::Output;
use foldhash::HashMap;

use crate::{Error, Options};

/// The link to the broker's transaction coordinator, and the transactions declared on it.
pub(super) struct Coordinator {
    link: LinkId,
    size: u64,
    /// The number of transactions that still have to be declared.
    undeclared: u64,
    unused: VecDeque<TxnId>,
    open: Option<OpenTransaction>,
    /// The size of each transaction whose commit has no outcome yet, keyed by the commit's delivery
    /// tag.
    committing: HashMap<u64, u64>,
    next_tag: u64,
    scratch: Vec<u8>,
}

/// The transaction that messages are currently sent in.
#[derive(Clone, Copy)]
struct OpenTransaction {
    id: TxnId,
    size: u64,
    sent: u64,
}

impl Coordinator {
    /// Attaches a link to the broker's coordinator. Returns `None` if the run uses no transactions.
    pub(super) fn attach(
        options: &Options,
        transport: &mut Transport,
        session: SessionId,
        output: &mut Output,
    ) -> Result<Option<Self>, Error> {
        let Some((size, in_flight)) = options.transaction.zip(options.confirm) else {
            return Ok(None);
        };
        let capabilities = ["amqp:local-transactions", "amqp:multi-txns-per-ssn"];
        let target = codec::Coordinator { capabilities: capabilities.into_iter().collect() };
        let target = Some(AnyTarget::Coordinator(target));
        let request = Attach { target, ..Attach::sender("coordinator", "") };
        Ok(Some(Self {
            link: transport.attach(session, request, output)?,
            size,
            undeclared: in_flight / size,
            unused: VecDeque::new(),
            open: None,
            committing: HashMap::default(),
            next_tag: 0,
            scratch: Vec::new(),
        }))
    }

    /// Commits the open transaction if it is full, and returns the transaction for the next of the
    /// `waiting` messages. Returns `None` if no transaction is available yet.
    pub(super) fn advance(
        &mut self,
        waiting: usize,
        transport: &mut Transport,
        output: &mut Output,
    ) -> Option<TxnId> {
        if let Some(OpenTransaction { id, size, sent }) = self.open {
            if sent < size {
                return Some(id);
            }
            let tag = self.send(&Discharge { txn_id: id, fail: Some(false) }, transport, output)?;
            self.committing.insert(tag, size);
            self.open = None;
        }
        while self.undeclared > 0 && self.send(&Declare::default(), transport, output).is_some() {
            self.undeclared -= 1;
        }
        let id = self.unused.pop_front_if(|_| waiting > 0)?;
        self.undeclared += 1;
        self.open = Some(OpenTransaction { id, size: self.size.min(waiting as u64), sent: 0 });
        Some(id)
    }

    pub(super) fn count_send(&mut self) {
        if let Some(open) = &mut self.open {
            open.sent += 1;
        }
    }

    pub(super) fn handle_declared(&mut self, id: TxnId) {
        self.unused.push_back(id);
    }

    /// Returns the number of messages in the transactions that `commits` completed.
    pub(super) fn handle_committed(&mut self, commits: &SentDeliveries) -> u64 {
        commits.tags.clone().filter_map(|tag| self.committing.remove(&tag)).sum()
    }

    /// Sends a declare or discharge request and returns its delivery tag, or `None` if the link has
    /// no credit.
    fn send(
        &mut self,
        request: &impl Encode,
        transport: &mut Transport,
        output: &mut Output,
    ) -> Option<u64> {
        transport.can_send(self.link).then(|| {
            self.scratch.clear();
            message::write_value(request, &mut self.scratch);
            let payload = Payload { head: &self.scratch, tail: &[], owner: &Bytes::new() };
            self.next_tag += 1;
            transport.send(self.link, SendOptions::unsettled(self.next_tag), payload, output);
            self.next_tag
        })
    }
}
