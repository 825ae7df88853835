//! The queue of replies that wait for the router to confirm a request.

use std::collections::VecDeque;

use ferrymq_jms::heap::{self, Buffer, HeapSize};
use ferrymq_jms::{RequestId, TransactionId};

use super::endpoint::Endpoints;
use crate::codec::{Attach, Error, Outcome};
use crate::transport::{LinkId, ReceivedDeliveries, SentDeliveries, SessionId};

/// A frame to send to the client.
#[derive(Debug)]
pub(super) enum Reply {
    /// The outcome of consecutive sends, and the credit that they free.
    Send(ReceivedDeliveries, Option<TransactionId>),
    /// The outcome of a commit.
    Commit(ReceivedDeliveries, TransactionId),
    /// The settlement of deliveries whose consumer settles second.
    Settle(Box<(SentDeliveries, Outcome)>),
    /// Our attach and, if it refuses the link, the error for the detach that follows.
    Attach(LinkId, Box<(Attach, Option<Error>)>),
    Detach {
        link: LinkId,
        closed: bool,
        error: Option<Box<Error>>,
    },
    End(SessionId, Box<[LinkId]>),
    Close,
}

impl Reply {
    /// Returns how many requests the reply answers.
    #[inline]
    fn count(&self) -> u32 {
        if let Self::Send(run, _) = self { run.count() } else { 1 }
    }

    /// Returns the link whose later frames must not overtake this reply.
    #[inline]
    fn link(&self) -> Option<LinkId> {
        match self {
            Self::Send(delivery, _) | Self::Commit(delivery, _) => Some(delivery.link),
            Self::Attach(link, _) | Self::Detach { link, .. } => Some(*link),
            Self::Settle(settle) => Some(settle.0.link),
            Self::End(..) | Self::Close => None,
        }
    }
}

impl HeapSize for Reply {
    #[inline]
    fn heap_size(&self) -> usize {
        match self {
            Self::Send(..) | Self::Commit(..) | Self::Close => 0,
            Self::Settle(settle) => {
                heap::boxed::<(SentDeliveries, Outcome)>() + settle.1.heap_size()
            }
            Self::Attach(_, answer) => answer.heap_size(),
            Self::Detach { error, .. } => error.heap_size(),
            Self::End(_, links) => heap::allocation(size_of_val(&**links)),
        }
    }
}

/// Replies in the order of their request ids. A run of sends is stored under its first id.
#[derive(Debug, Default)]
pub(super) struct ReplyQueue {
    replies: VecDeque<(RequestId, Reply)>,
    /// The total heap size of the replies.
    owned: usize,
}

impl HeapSize for ReplyQueue {
    #[inline]
    fn heap_size(&self) -> usize {
        self.replies.buffer_size() + self.owned
    }
}

impl ReplyQueue {
    /// Frees spare capacity.
    pub(super) fn trim(&mut self) {
        self.replies.trim();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    /// Queues a reply, and counts it as pending on its link.
    #[inline]
    pub(super) fn push(&mut self, endpoints: &mut Endpoints, request_id: RequestId, reply: Reply) {
        if let Some(endpoint) = reply.link().and_then(|link| endpoints.get_mut(link)) {
            endpoint.pending_replies += 1;
        }
        self.owned += reply.heap_size();
        self.replies.push_back((request_id, reply));
    }

    /// Queues the outcome of a send. It joins the previous reply if their ids are consecutive.
    /// The caller, which has already looked up the endpoint, counts the reply as pending on it.
    #[inline]
    pub(super) fn push_send(
        &mut self,
        request_id: RequestId,
        delivery: ReceivedDeliveries,
        transaction: Option<TransactionId>,
    ) {
        if let Some((first, Reply::Send(run, run_transaction))) = self.replies.back_mut()
            && (first.0 + u64::from(run.count()), *run_transaction) == (request_id.0, transaction)
            && run.try_merge(&delivery)
        {
            return;
        }
        self.replies.push_back((request_id, Reply::Send(delivery, transaction)));
    }

    /// Removes the first reply if its request id is at most `up_to`. Of a run of sends, it removes
    /// only those up to that id.
    #[inline]
    pub(super) fn pop(&mut self, endpoints: &mut Endpoints, up_to: RequestId) -> Option<Reply> {
        let (first, reply) = self.replies.front_mut().filter(|(first, _)| *first <= up_to)?;
        let covered = (up_to.0 - first.0).saturating_add(1);
        let reply = match reply {
            Reply::Send(run, transaction) if covered < run.count().into() => {
                first.0 += covered;
                Reply::Send(run.split_to(covered as u32), *transaction)
            }
            _ => self.replies.pop_front()?.1,
        };
        self.owned -= reply.heap_size();
        if let Some(endpoint) = reply.link().and_then(|link| endpoints.get_mut(link)) {
            endpoint.pending_replies -= reply.count();
        }
        Some(reply)
    }
}
