//! Writes each reply to the client, once the router has confirmed or refused its request.

use ferrymq_jms::{Condition, Context, Refusal, RequestId};

use super::Links;
use crate::connection::reply::Reply;
use crate::connection::stage::Stage;

impl Links {
    /// Sends a reply now or, with `wait`, once all earlier requests have taken effect and are on
    /// disk.
    pub(super) fn reply(&mut self, context: &mut Context<'_>, wait: bool, reply: Reply) {
        if wait {
            self.replies.push(&mut self.endpoints, context.broker.barrier(), reply);
        } else {
            self.send_reply(context, reply, None);
        }
    }

    pub(crate) fn on_confirmed(&mut self, context: &mut Context<'_>, request_id: RequestId) {
        while let Some(reply) = self.replies.pop(&mut self.endpoints, request_id) {
            self.send_reply(context, reply, None);
        }
        self.replies.trim();
    }

    /// Reports a refused request. All earlier ones are confirmed, so its reply is first in the
    /// queue.
    pub(crate) fn on_refused(
        &mut self,
        context: &mut Context<'_>,
        request_id: RequestId,
        why: Refusal,
    ) {
        if let Some(reply) = self.replies.pop(&mut self.endpoints, request_id) {
            self.send_reply(context, reply, Some(why));
        }
    }

    #[inline]
    fn send_reply(&mut self, context: &mut Context<'_>, reply: Reply, refusal: Option<Refusal>) {
        match reply {
            Reply::Send(delivery, transaction) => {
                self.finish_send(context, delivery, transaction, refusal);
            }
            Reply::Commit(delivery, transaction) => {
                let Self { transactions, transport, pending, .. } = self;
                transactions.finish_commit(
                    context,
                    transport,
                    pending,
                    transaction,
                    refusal.is_none(),
                );
                // Whatever the cause, the client must learn that nothing took effect.
                let refusal = refusal.map(|why| Condition::RolledBack.because(why.reason));
                self.finish_send(context, delivery, None, refusal);
            }
            Reply::Settle(settle) => {
                let (sent, outcome) = *settle;
                let was_full = self.pending.is_full();
                self.pending.remove(&sent);
                self.transport.settle_sent(&sent, &outcome.into(), context.output);
                if was_full && !self.pending.is_full() {
                    self.resume_stalled_consumers(context);
                }
            }
            Reply::Attach(link, answer) => {
                let (attach, error) = *answer;
                self.transport.answer_attach(link, attach, context.output);
                if error.is_some() {
                    self.endpoints.remove(link);
                    self.transport.detach(link, true, error, context.output);
                } else {
                    self.on_flow(context, link);
                }
            }
            Reply::Detach { link, closed, error } => {
                let error = error.map(|error| *error).or(self.endpoints.remove(link));
                self.transport.detach(link, closed || error.is_some(), error, context.output);
            }
            Reply::End(session, links) => {
                let error = links.iter().filter_map(|link| self.endpoints.remove(*link)).last();
                self.transport.end(session, error, context.output);
            }
            Reply::Close => {
                if let Stage::Closing(reason, error) = &mut self.stage {
                    self.transport.close(error.take(), context.output);
                    self.stage = Stage::Closed(reason.clone());
                }
            }
        }
    }
}
