//! Turns the router's events into frames.

use std::vec::Drain;

use ferrymq_jms::{BranchStep, Condition, ConsumerId, Context, Event, Refusal, RequestId};

use super::Session;
use crate::codec::command::{ConsumerControl, DataArrayResponse, ProducerAck};
use crate::codec::{CommandHeader, Dispatch, ProducerId, Xid};
use crate::connection::failure::Class;
use crate::connection::replies::{Awaited, Pending, Replies, XA_OK};

impl Session {
    /// Handles `event`, and any deliveries for the same consumer that directly follow it in `later`.
    #[inline]
    pub(in crate::connection) fn handle_event(
        &mut self,
        context: &mut Context<'_>,
        replies: &mut Replies,
        event: Event,
        later: &mut Drain<'_, Event>,
    ) {
        match event {
            Event::Delivery(first) => {
                self.consumers.deliver(context, &mut self.dispatcher, first, later)
            }
            Event::Confirmed(request) => {
                while let Some(pending) = replies.pop_through(request) {
                    self.confirm(context, replies, pending);
                }
            }
            Event::Refused(request, refusal) => self.refuse(context, replies, request, refusal),
            Event::Drained(consumer) => {
                if let Some(key) = self.consumers.drained(context.broker, consumer) {
                    Dispatch::write_empty(
                        key.id(self.dispatcher.connection()),
                        context.output.frames(),
                    );
                }
            }
            Event::Cancelled(consumer, refusal) => self.cancel(context, replies, consumer, refusal),
            Event::TemporaryChanged(destination, exists) => {
                self.dispatcher.announce(context, &destination, exists);
            }
            Event::PeerBatch(_) => {}
        }
    }

    #[inline]
    fn confirm(&mut self, context: &mut Context<'_>, replies: &mut Replies, pending: Pending) {
        let Pending { header, awaited, .. } = pending;
        match awaited {
            Awaited::Window { .. } => return self.free_window(context, replies, awaited),
            Awaited::Branch(BranchStep::Prepare) => {
                return replies.vote(context.output, header, XA_OK);
            }
            Awaited::Recover => return self.list_branches(context, replies, header),
            Awaited::Commit(id) => self.transactions.end(&mut self.consumers, id, true),
            Awaited::Command | Awaited::Branch(_) => {}
        }
        replies.respond(context.output, header);
    }

    #[cold]
    fn refuse(
        &mut self,
        context: &mut Context<'_>,
        replies: &mut Replies,
        request: RequestId,
        refusal: Refusal,
    ) {
        let pending = replies.pop_refused(request);
        let (header, mut class) =
            (pending.map(|one| one.header).unwrap_or_default(), Class::General);
        match pending.map_or(Awaited::Command, |pending| pending.awaited) {
            window @ Awaited::Window { .. } => self.free_window(context, replies, window),
            Awaited::Commit(id) => self.transactions.end(&mut self.consumers, id, false),
            Awaited::Branch(step) => class = Class::Xa(Some(step)),
            Awaited::Recover => self.transactions.pending_recovers -= 1,
            Awaited::Command => {}
        }
        // A reply whose requester has left is no failure of the responder's connection.
        if header.response_required || refusal.condition != Condition::Gone {
            replies.fail(context.output, header, &class.of(refusal));
        }
    }

    pub(super) fn free_window(
        &self,
        context: &mut Context<'_>,
        replies: &Replies,
        window: Awaited,
    ) {
        if let Awaited::Window { session, producer: value, size } = window {
            let producer_id =
                ProducerId { connection: self.dispatcher.connection(), session, value };
            replies.write(context.output, &ProducerAck { producer_id, size });
        }
    }

    fn list_branches(
        &mut self,
        context: &mut Context<'_>,
        replies: &mut Replies,
        header: CommandHeader,
    ) {
        self.transactions.pending_recovers -= 1;
        match context.broker.xa().and_then(|xa| xa.recover()) {
            Err(refusal) => replies.fail(context.output, header, &Class::Xa(None).of(refusal)),
            Ok(_) if !header.response_required => {}
            Ok(branches) => {
                let data = branches.iter().map(ferrymq_jms::Xid::parts);
                let data = data.map(|(format, global, branch)| Xid {
                    format,
                    global: Some(global),
                    branch: Some(branch),
                });
                replies.write(
                    context.output,
                    &DataArrayResponse { correlation_id: header.id, data: data.collect() },
                );
            }
        }
    }

    /// Closes a consumer that the router has removed, and tells the program why. A program that has
    /// deleted a temporary destination expects its consumers to end.
    #[cold]
    fn cancel(
        &mut self,
        context: &mut Context<'_>,
        replies: &Replies,
        id: ConsumerId,
        why: Refusal,
    ) {
        let Some(consumer) = self.consumers.forget(id) else { return };
        let consumer_id = consumer.key.id(self.dispatcher.connection());
        replies.write(
            context.output,
            &ConsumerControl { consumer_id, close: true, ..Default::default() },
        );
        if !consumer.destination.is_some_and(|source| source.kind.is_temporary())
            || why.condition != Condition::Gone
        {
            replies.report(context.output, why);
        }
    }
}
