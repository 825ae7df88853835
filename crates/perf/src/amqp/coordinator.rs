//! Transactions, declared ahead of their use so that many can be in flight, as over STOMP.

use std::collections::VecDeque;

use bytes::Bytes;
use ferrymq_amqp::codec::{self, AnyTarget, Attach, Declare, Discharge, Encode, TxnId};
use ferrymq_amqp::message;
use ferrymq_amqp::transport::{LinkId, Payload, Sending, Sent, SessionId, Transport};
use ferrymq_jms::Output;
use foldhash::HashMap;

use crate::{Error, Options};

pub(super) struct Coordinator {
    link: LinkId,
    size: u64,
    /// How many more transactions to ask for.
    wanted: u64,
    unused: VecDeque<TxnId>,
    open: Option<Open>,
    /// The size of each transaction whose commit awaits its outcome, by the commit's tag.
    committing: HashMap<u64, u64>,
    next_tag: u64,
    scratch: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Open {
    id: TxnId,
    size: u64,
    sent: u64,
}

impl Coordinator {
    /// Attaches to the broker's coordinator, if the run has transactions.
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
            wanted: in_flight / size,
            unused: VecDeque::new(),
            open: None,
            committing: HashMap::default(),
            next_tag: 0,
            scratch: Vec::new(),
        }))
    }

    /// Commits a full transaction, and gives the one for the next of the `waiting` messages.
    pub(super) fn advance(
        &mut self,
        waiting: usize,
        transport: &mut Transport,
        output: &mut Output,
    ) -> Option<TxnId> {
        if let Some(Open { id, size, sent }) = self.open {
            if sent < size {
                return Some(id);
            }
            let tag = self.send(&Discharge { txn_id: id, fail: Some(false) }, transport, output)?;
            self.committing.insert(tag, size);
            self.open = None;
        }
        while self.wanted > 0 && self.send(&Declare::default(), transport, output).is_some() {
            self.wanted -= 1;
        }
        let id = self.unused.pop_front_if(|_| waiting > 0)?;
        self.wanted += 1;
        self.open = Some(Open { id, size: self.size.min(waiting as u64), sent: 0 });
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

    /// Returns how many messages those commits held.
    pub(super) fn handle_committed(&mut self, commits: &Sent) -> u64 {
        commits.tags.clone().filter_map(|tag| self.committing.remove(&tag)).sum()
    }

    /// Returns the request's tag, unless there is no credit for it.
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
            transport.send(self.link, Sending::unsettled(self.next_tag), payload, output);
            self.next_tag
        })
    }
}
