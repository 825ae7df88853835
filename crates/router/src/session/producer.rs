//! A session's sends and commits: keeps them in order, and makes them wait during a resource alarm.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrymq_jms::{
    Address, Condition, IncomingMessage, Message, MessageId, Metadata, Refusal, RequestId,
    SelectorInput, TransactionId,
};
use ferrymq_system::clock::{MonotonicTime, Now};

use super::batch::{Batcher, Send};
use super::context::SessionContext;
use crate::Router;
use crate::memory::MemoryPermit;
use crate::resources::{ResourceAlarm, ResourceState};

/// A connection with consumers is not read while this many bytes of its sends wait. Below that,
/// acknowledgements behind the sends still arrive, and they may be what frees memory. The figure is
/// more than an AMQP link gets credit for.
const MAX_WAITING_BYTES: usize = 12 << 20;

/// A connection without consumers is not read while this many bytes of its sends wait.
const MAX_WAITING_BYTES_WITHOUT_CONSUMERS: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Producer {
    batcher: Batcher,
    /// A send that waits for memory or disk space, and the sends and commits behind it.
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    /// The memory that is already reserved for the next send.
    reserved: Option<Arc<MemoryPermit>>,
}

/// Whether waiting sends must respect the memory and disk limits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SendAdmission {
    IfRoom,
    Forced,
}

/// A command that must take effect in the order in which the client gave it.
pub(super) enum Command {
    Send(Address, Send),
    Commit(TransactionId),
    /// A command that is already known to fail.
    Refuse(Refusal),
}

struct Waiting {
    request_id: RequestId,
    since: Now,
    command: Command,
}

/// Whether the queues at an address can take a bridge's message.
enum QueueRoom {
    Enough,
    NotYet,
    /// The message alone is larger than the limit of one of the queues.
    Never(Refusal),
}

impl Command {
    /// Returns the memory that the command takes while it waits.
    fn size(&self) -> usize {
        match self {
            Self::Send(_, send) => send.incoming.encoded.len() + size_of::<Waiting>(),
            Self::Commit(_) | Self::Refuse(_) => size_of::<Waiting>(),
        }
    }
}

impl Producer {
    #[inline]
    pub(super) fn set_buffer_size(&mut self, size: usize) {
        self.batcher.set_buffer_size(size);
    }

    pub(super) fn set_reserved_memory(&mut self, permit: Option<Arc<MemoryPermit>>) {
        self.reserved = permit;
    }

    pub(super) fn take_reserved_memory(&mut self) -> Option<Arc<MemoryPermit>> {
        self.reserved.take()
    }

    /// Prepares a send, with the reserved memory if that was reserved for this message. It may have
    /// been for an earlier one that the protocol refused.
    #[inline]
    pub(super) fn new_send(
        &mut self,
        incoming: IncomingMessage,
        transaction: Option<TransactionId>,
    ) -> Send {
        let reserved = self.reserved.take_if(|permit| permit.bytes() == incoming.encoded.len());
        Send { incoming, transaction, reserved }
    }

    pub(super) fn last_message_id(&self, router: &Router) -> MessageId {
        self.batcher.last_message_id(router)
    }

    /// Checks that sends to an address could succeed.
    pub(super) fn check_target(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
    ) -> Result<(), Refusal> {
        to.targets().iter().try_for_each(|target| self.batcher.route(context, target).map(drop))
    }

    /// Returns the id of the first request that waits.
    #[inline]
    pub(super) fn first_waiting(&self) -> Option<RequestId> {
        self.waiting.front().map(|first| first.request_id)
    }

    pub(super) fn waiting_since(&self) -> Option<MonotonicTime> {
        self.waiting.front().map(|first| first.since.monotonic)
    }

    pub(super) fn is_congested(&self, has_consumers: bool) -> bool {
        self.waiting_bytes
            >= if has_consumers { MAX_WAITING_BYTES } else { MAX_WAITING_BYTES_WITHOUT_CONSUMERS }
    }

    /// Adds a send to the current batch, unless it has to wait.
    #[inline]
    pub(super) fn send(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
        send: Send,
    ) -> RequestId {
        if self.waiting.is_empty() {
            let resources = self.batcher.prepare(context, &send, 0);
            if self.alarm_for(context, to, &send, resources).is_none()
                && matches!(self.queue_room(context, to, &send.incoming), QueueRoom::Enough)
            {
                let (request_id, arrived) = (context.requests.issue_id(), context.effects.now.wall);
                self.batcher.add(context, request_id, arrived, to, send);
                return request_id;
            }
        }
        self.enqueue(context, Command::Send(to.clone(), send))
    }

    /// Puts a command behind those that wait.
    pub(super) fn enqueue(&mut self, context: &mut SessionContext, command: Command) -> RequestId {
        let request_id = context.requests.issue_id();
        self.waiting_bytes += command.size();
        self.waiting.push_back(Waiting { request_id, since: context.effects.now, command });
        request_id
    }

    /// Inserts a commit that the client did not ask for, behind the last waiting command before the
    /// request `before`. The commit shares that command's request id.
    pub(super) fn insert_commit(&mut self, transaction: TransactionId, before: RequestId) {
        let index = self.waiting.partition_point(|waiting| waiting.request_id < before);
        let (Waiting { request_id, since, .. }, command) =
            (&self.waiting[index - 1], Command::Commit(transaction));
        self.waiting_bytes += command.size();
        self.waiting.insert(index, Waiting { request_id: *request_id, since: *since, command });
    }

    /// Carries out waiting commands until a send must go on waiting, or a commit is next. A commit is
    /// returned to the caller, after all earlier sends have been published.
    #[inline]
    pub(super) fn run_until_commit(
        &mut self,
        context: &mut SessionContext,
        admission: SendAdmission,
    ) -> Option<(RequestId, TransactionId)> {
        while let Some(Waiting { request_id, since, command }) = self.waiting.pop_front() {
            let size = command.size();
            match command {
                Command::Send(to, send) => {
                    if let Some(send) =
                        self.try_send(context, (request_id, since), &to, send, admission)
                    {
                        self.waiting.push_front(Waiting {
                            request_id,
                            since,
                            command: Command::Send(to, send),
                        });
                        break;
                    }
                }
                Command::Commit(transaction) => {
                    self.waiting_bytes -= size;
                    self.batcher.publish(context);
                    return Some((request_id, transaction));
                }
                Command::Refuse(refusal) => self.batcher.refuse(context, request_id, None, refusal),
            }
            self.waiting_bytes -= size;
        }
        None
    }

    /// Publishes the last batch of a read.
    #[inline]
    pub(super) fn finish_read(&mut self, context: &mut SessionContext) {
        self.batcher.finish(context, self.waiting.is_empty());
    }

    pub(super) fn shrink_buffers(&mut self) {
        if self.waiting.is_empty() {
            self.waiting = VecDeque::new();
        }
    }

    /// Accepts or refuses a send that has waited, or returns it if it must go on waiting.
    fn try_send(
        &mut self,
        context: &mut SessionContext,
        (request_id, since): (RequestId, Now),
        to: &Address,
        send: Send,
        admission: SendAdmission,
    ) -> Option<Send> {
        let resources = self.batcher.prepare(context, &send, self.waiting.len());
        let resources =
            if admission == SendAdmission::Forced { ResourceState::UNLIMITED } else { resources };
        // An acknowledgement that waits behind the send may be the only thing that can make room, so
        // such a send may exceed the limits a little.
        let alarm = (self.alarm_for(context, to, &send, resources)).filter(|_| {
            !(context.requests.blocks_ack(request_id)
                && context.router.resources.allows_overcommit())
        });
        let (now, send_wait) = (context.effects.now, context.router.settings.send_wait);
        let may_wait =
            context.identity.is_bridge() || now.monotonic.since(since.monotonic) < send_wait;
        if let Some(alarm) = alarm.filter(|_| may_wait) {
            context.router.resources.log_alarm(alarm, now);
            return Some(send);
        }
        let room = match admission {
            SendAdmission::IfRoom => self.queue_room(context, to, &send.incoming),
            SendAdmission::Forced => QueueRoom::Enough,
        };
        match (room, alarm) {
            (QueueRoom::NotYet, _) => return Some(send),
            // This refusal is not fatal, because the bridge answers it with a dead letter.
            (QueueRoom::Never(refusal), _) => {
                context.requests.refuse_and_continue(request_id, refusal)
            }
            (QueueRoom::Enough, None) => {
                self.batcher.add(context, request_id, since.wall, to, send)
            }
            (QueueRoom::Enough, Some(alarm)) => {
                let cause = context.router.resources.describe(alarm);
                let reason = format!("a send to {to} waited {send_wait:?} for room: {cause}");
                self.batcher.refuse(
                    context,
                    request_id,
                    send.transaction,
                    Condition::LimitExceeded.because(reason),
                );
            }
        }
        None
    }

    #[inline]
    fn alarm_for(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
        send: &Send,
        resources: ResourceState,
    ) -> Option<ResourceAlarm> {
        if context.requests.fatal_refusal().is_some() {
            return None;
        }
        let resources =
            if send.reserved.is_some() { resources.with_reserved_memory() } else { resources };
        resources
            .alarm_for(send.incoming.headers.persistent, || self.consumers_keep_up(context, to))
    }

    /// Returns whether a message would go straight to consumers.
    ///
    /// This is asked when memory is nearly full and there is no disk for a backlog. Stalled non-durable
    /// subscribers are therefore cancelled here, so that they do not block producers for long.
    fn consumers_keep_up(&mut self, context: &mut SessionContext, to: &Address) -> bool {
        let (max_lag, mut keep_up) = (context.router.memory.limit() / 8, true);
        for target in to.targets() {
            // A send that cannot be routed does not wait, and is refused at once.
            let Ok(route) = self.batcher.route(context, target) else { return true };
            for queue in &route.queues {
                keep_up &= queue.lock().keeps_up();
                if queue.is_transient()
                    && queue.lock().has_stalled_with(max_lag, context.effects.now.monotonic)
                {
                    let mut change = context.change();
                    change.router.subscriptions.cancel_slow(&mut change, queue, max_lag);
                }
            }
        }
        keep_up
    }

    /// A bridge's send waits for room in a full queue, where another client's is refused when it is
    /// published. A refusal would make the bridge reconnect, and some brokers drop a message that they
    /// have redelivered too often.
    #[inline]
    fn queue_room(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
        incoming: &IncomingMessage,
    ) -> QueueRoom {
        match context.identity.is_bridge() && context.requests.fatal_refusal().is_none() {
            true => self.queue_room_for_bridge(context, to, incoming),
            false => QueueRoom::Enough,
        }
    }

    fn queue_room_for_bridge(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
        incoming: &IncomingMessage,
    ) -> QueueRoom {
        for target in to.targets() {
            // A send that cannot be routed does not wait, and is refused at once.
            let Ok(route) = self.batcher.route(context, target) else { break };
            for queue in route.queues.iter().filter(|queue| queue.lock().is_bounded()) {
                // The queue must count the messages that came before this one.
                self.batcher.publish(context);
                let (size, destination) = (incoming.encoded.len(), target.destination.clone());
                let (id, arrived) =
                    (self.last_message_id(&context.router), context.effects.now.wall);
                let message = Message::new(
                    incoming.clone(),
                    Metadata { id, arrived, destination },
                    Arc::new(()),
                );
                if !route.admits(
                    queue,
                    &SelectorInput::new(&message, 0),
                    context.identity.publishers(),
                ) {
                    continue;
                }
                let state = queue.lock();
                match state.check_room(queue, 1, size) {
                    Ok(()) => {}
                    Err(_) if state.could_hold(size) => return QueueRoom::NotYet,
                    Err(full) => return QueueRoom::Never(Condition::TooLarge.because(full.reason)),
                }
            }
        }
        QueueRoom::Enough
    }
}
