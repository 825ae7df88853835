//! Answers that wait for the router.

use std::collections::VecDeque;

use ferrymq_jms::{Context, Refusal, RequestId, TransactionId};

use super::attach::Answer;
use super::{Connection, Stage};
use crate::codec::{Error, Outcome};
use crate::transport::{LinkId, Received, Sent, SessionId};

/// Something that the peer is owed.
#[derive(Debug)]
pub(super) enum Reply {
    /// The outcome of a send, and credit for another.
    Send(Received, Option<TransactionId>),
    /// The outcome of a commit.
    Commit(Received, TransactionId),
    /// Our settling of deliveries whose consumer settles second.
    Settle(Box<(Sent, Outcome)>),
    Attach(LinkId, Box<Answer>),
    Detach {
        link: LinkId,
        closed: bool,
        error: Option<Box<Error>>,
    },
    End(SessionId, Box<[LinkId]>),
    Close,
}

impl Reply {
    /// The link whose later frames must not overtake this.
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

/// Owes the outcome of a send, in one reply with those before it if they have the tickets before.
#[inline]
pub(super) fn owe_outcome(
    replies: &mut VecDeque<(RequestId, Reply)>,
    request_id: RequestId,
    delivery: Received,
    transaction: Option<TransactionId>,
) {
    if let Some((first, Reply::Send(run, theirs))) = replies.back_mut()
        && (first.0 + u64::from(run.count()), *theirs) == (request_id.0, transaction)
        && run.absorb(&delivery)
    {
        return;
    }
    replies.push_back((request_id, Reply::Send(delivery, transaction)));
}

impl Connection {
    /// Replies now or, if it must `wait`, once all that came before is on disk.
    pub(super) fn reply(&mut self, context: &mut Context<'_>, wait: bool, reply: Reply) {
        if wait {
            self.owe(context.broker.barrier(), reply);
        } else {
            self.pay(context, reply, None);
        }
    }

    #[inline]
    pub(super) fn owe(&mut self, request_id: RequestId, reply: Reply) {
        if let Some(endpoint) = reply.link().and_then(|link| self.endpoints.get_mut(&link)) {
            endpoint.owed += 1;
        }
        self.replies.push_back((request_id, reply));
    }

    pub(super) fn on_confirmed(&mut self, context: &mut Context<'_>, request_id: RequestId) {
        while let Some(reply) = self.take_reply(request_id) {
            self.pay(context, reply, None);
        }
    }

    /// All earlier tickets are confirmed by now, so this one is at the front.
    pub(super) fn on_refused(
        &mut self,
        context: &mut Context<'_>,
        request_id: RequestId,
        why: Refusal,
    ) {
        if let Some(reply) = self.take_reply(request_id) {
            self.pay(context, reply, Some(why));
        }
    }

    /// The first reply, or as much of a run of sends as has tickets `up_to` this one.
    #[inline]
    fn take_reply(&mut self, up_to: RequestId) -> Option<Reply> {
        let (first, reply) = self.replies.front_mut().filter(|(first, _)| *first <= up_to)?;
        let covered = (up_to.0 - first.0).saturating_add(1);
        let reply = match reply {
            Reply::Send(run, transaction) if covered < run.count().into() => {
                first.0 += covered;
                Reply::Send(run.split_to(covered as u32), *transaction)
            }
            _ => self.replies.pop_front()?.1,
        };
        if let Some(endpoint) = reply.link().and_then(|link| self.endpoints.get_mut(&link)) {
            endpoint.owed -= if let Reply::Send(run, _) = &reply { run.count() } else { 1 };
        }
        Some(reply)
    }

    #[inline]
    fn pay(&mut self, context: &mut Context<'_>, reply: Reply, refusal: Option<Refusal>) {
        match reply {
            Reply::Send(delivery, transaction) => {
                self.conclude_send(context, delivery, transaction, refusal);
            }
            Reply::Commit(delivery, transaction) => {
                self.conclude_commit(context, delivery, transaction, refusal);
            }
            Reply::Settle(settle) => {
                let (sent, outcome) = *settle;
                self.conclude_outcome(context, &sent, outcome);
            }
            Reply::Attach(link, answer) => self.answer_attach(context, link, *answer),
            Reply::Detach { link, closed, error } => {
                let error = error.map(|error| *error).or(self.forget(link));
                self.transport.detach(link, closed || error.is_some(), error, context.output);
            }
            Reply::End(session, links) => {
                let error = links.iter().filter_map(|link| self.forget(*link)).last();
                self.transport.end(session, error, context.output);
            }
            Reply::Close => {
                if let Stage::Closing(ending, error) = &mut self.stage {
                    self.transport.close(error.take(), context.output);
                    self.stage = Stage::Closed(ending.clone());
                }
            }
        }
    }
}
