//! A session's sends and commits: keeps them in order, and makes them wait while a budget is short.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{
    Address, BranchStep, Condition, IncomingMessage, Message, MessageId, Metadata, Refusal,
    RequestId, SelectorInput, TransactionId, Xid,
};
use ferrymq_system::Permit;
use ferrymq_system::clock::{MonotonicTime, Now};

use super::batch::{Batcher, Send};
use super::context::SessionContext;
use super::send_memory::SendMemory;
use crate::Router;
use crate::resources::{Admission, Demand, MemoryPermit, Resources, Shortage};
use crate::spool::Reserved;

/// A connection with consumers is not read while this many bytes of its sends wait. Below that,
/// acknowledgements behind the sends still arrive, and they may be what frees memory. The figure is
/// more than an AMQP link gets credit for.
const MAX_WAITING_BYTES: usize = 12 << 20;

/// A connection without consumers is not read while this many bytes of its sends wait.
const MAX_WAITING_BYTES_WITHOUT_CONSUMERS: usize = 256 << 10;

/// When memory is scarce, a connection may be read only until this many bytes of its sends wait.
const MIN_WAITING_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(super) struct Producer {
    batcher: Batcher,
    /// A send that waits for memory or disk space, and the sends and commits behind it.
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    /// The size of the buffers that the waiting sends keep allocated.
    pinned_bytes: usize,
    /// Counts `waiting` itself in the memory budget, and its sends in the budget for input. The sends
    /// have memory permits of their own.
    waiting_permits: Option<Box<[Permit; 2]>>,
    memory: SendMemory,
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
    Commit(Commit),
    /// A command that is already known to fail.
    Refuse(Refusal),
}

/// A command that needs all earlier sends to have been published, or added to their transactions.
pub(super) enum Commit {
    Local(TransactionId),
    Branch(Box<(Xid, BranchStep)>),
}

struct Waiting {
    request_id: RequestId,
    since: Now,
    command: Command,
    /// The size of the send's buffer, unless the next send is in the same one.
    pinned: usize,
}

/// Whether the queues at an address can take a bridge's message.
enum QueueRoom {
    Enough,
    NotYet,
    /// The message alone is larger than the limit of one of the queues.
    Never(Refusal),
}

impl Command {
    fn memory(&self) -> Option<&Arc<MemoryPermit>> {
        if let Self::Send(_, send) = self { Some(send.memory.of_buffer()) } else { None }
    }

    /// Returns the memory that the command takes while it waits.
    fn size(&self) -> usize {
        match self {
            Self::Send(_, send) => send.incoming.encoded.len() + size_of::<Waiting>(),
            Self::Commit(Commit::Branch(step)) => size_of::<Waiting>() + step.0.heap_size(),
            Self::Commit(_) | Self::Refuse(_) => size_of::<Waiting>(),
        }
    }
}

impl Producer {
    #[inline]
    pub(super) fn set_input(&mut self, input: &[u8], permit: Option<&Arc<MemoryPermit>>) {
        self.memory.set_input(input, permit);
    }

    pub(super) fn set_reserved(&mut self, reserved: Option<Reserved>) {
        self.memory.set_reserved(reserved);
    }

    /// Returns the permit that counts bytes which the session was given, and the room that is
    /// reserved for them.
    #[inline]
    pub(super) fn memory_for(
        &mut self,
        bytes: &[u8],
        router: &Router,
    ) -> (Arc<MemoryPermit>, Option<Box<Permit>>) {
        self.memory.permit_for(bytes, router.memory())
    }

    #[inline]
    pub(super) fn new_send(
        &mut self,
        incoming: IncomingMessage,
        transaction: Option<TransactionId>,
        router: &Router,
    ) -> Send {
        let (memory, reserved) = self.memory_for(&incoming.encoded, router);
        Send { incoming, transaction, memory, reserved, id: None }
    }

    pub(super) fn admission(&self) -> &Admission {
        self.batcher.admission()
    }

    #[inline]
    pub(super) fn waiting_size(&self) -> usize {
        self.waiting_bytes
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

    #[inline]
    pub(super) fn is_congested(&self, has_consumers: bool, resources: &Resources) -> bool {
        let limit =
            if has_consumers { MAX_WAITING_BYTES } else { MAX_WAITING_BYTES_WITHOUT_CONSUMERS };
        let is_over_share = || {
            resources.memory().allowance(self.waiting_bytes) == 0
                && !(has_consumers && resources.input().allowance(self.waiting_bytes) > 0)
        };
        self.waiting_bytes >= limit || (self.waiting_bytes >= MIN_WAITING_BYTES && is_over_share())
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
            let following = self.memory.input_after(&send.incoming.encoded);
            self.batcher.prepare(context, &send, following);
            if matches!(self.queue_room(context, to, &send.incoming), QueueRoom::Enough)
                && (self.batcher.admit_if_plenty(context, to, &send.incoming)
                    || self.admit(context, to, &send, false, following).is_ok())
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
        let (since, pinned) = (context.effects.now, command.memory().map_or(0, |it| it.bytes()));
        if let Some(last) = self.waiting.back_mut()
            && last.command.memory().map(Arc::as_ptr) == command.memory().map(Arc::as_ptr)
        {
            self.pinned_bytes -= std::mem::take(&mut last.pinned);
        }
        self.pinned_bytes += pinned;
        self.waiting.push_back(Waiting { request_id, since, command, pinned });
        request_id
    }

    /// Inserts a commit that the client did not ask for, behind the last waiting command before the
    /// request `before`. The commit shares that command's request id.
    pub(super) fn insert_commit(&mut self, transaction: TransactionId, before: RequestId) {
        let index = self.waiting.partition_point(|waiting| waiting.request_id < before);
        let (Waiting { request_id, since, .. }, command) =
            (&self.waiting[index - 1], Command::Commit(Commit::Local(transaction)));
        self.waiting_bytes += command.size();
        let commit = Waiting { request_id: *request_id, since: *since, command, pinned: 0 };
        self.waiting.insert(index, commit);
    }

    /// Carries out waiting commands until a send must go on waiting, or a commit is next. A commit is
    /// returned to the caller, after all earlier sends have been published.
    #[inline]
    pub(super) fn run_until_commit(
        &mut self,
        context: &mut SessionContext,
        admission: SendAdmission,
    ) -> Option<(RequestId, Commit)> {
        while let Some(Waiting { request_id, since, command, pinned }) = self.waiting.pop_front() {
            let size = command.size();
            match command {
                Command::Send(to, send) => {
                    if let Some(send) =
                        self.try_send(context, (request_id, since), &to, send, admission)
                    {
                        let command = Command::Send(to, send);
                        self.waiting.push_front(Waiting { request_id, since, command, pinned });
                        break;
                    }
                }
                Command::Commit(commit) => {
                    self.waiting_bytes -= size;
                    self.batcher.publish(context);
                    return Some((request_id, commit));
                }
                Command::Refuse(refusal) => self.batcher.refuse(context, request_id, None, refusal),
            }
            self.waiting_bytes -= size;
            self.pinned_bytes -= pinned;
        }
        None
    }

    /// Publishes the last batch of a read.
    #[inline]
    pub(super) fn finish_read(&mut self, context: &mut SessionContext) {
        self.batcher.finish(context);
        self.memory.finish_read();
        if !self.waiting.is_empty() || self.waiting_permits.is_some() {
            self.count_waiting(&context.router.resources);
        }
    }

    fn count_waiting(&mut self, resources: &Resources) {
        let new = || [resources.memory(), resources.input()].map(|budget| budget.charge(0)).into();
        let [list, sends] = &mut **self.waiting_permits.get_or_insert_with(new);
        list.resize(self.waiting.capacity() * size_of::<Waiting>());
        sends.resize(self.pinned_bytes + list.bytes());
    }

    pub(super) fn shrink_buffers(&mut self) {
        if self.waiting.is_empty() {
            (self.waiting, self.waiting_permits) = Default::default();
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
        if !self.batcher.has_room(context) {
            self.count_waiting(&context.router.resources);
        }
        self.batcher.prepare(context, &send, self.waiting_bytes);
        let is_forced = admission == SendAdmission::Forced;
        let room = if is_forced {
            QueueRoom::Enough
        } else {
            self.queue_room(context, to, &send.incoming)
        };
        let admitted = match room {
            QueueRoom::NotYet => {
                self.batcher.leave_lines();
                return Some(send);
            }
            QueueRoom::Enough if !is_forced => {
                // An acknowledgement that waits behind the send may be the only thing that can make
                // room.
                let is_unblocking = context.requests.blocks_ack(request_id);
                self.admit(context, to, &send, is_unblocking, self.waiting_bytes)
            }
            QueueRoom::Enough | QueueRoom::Never(_) => Ok(()),
        };
        let (now, send_wait) =
            (context.effects.now.monotonic, context.router.resources.send_wait());
        if let Err(shortage) = admitted
            // The disk always catches up, however long that takes.
            && (shortage == Shortage::WriteBuffer
                || context.identity.is_bridge()
                || now.since(since.monotonic) < send_wait)
        {
            context.router.resources.note_wait(shortage, since.monotonic, now);
            return Some(send);
        }
        self.batcher.leave_lines();
        match (room, admitted) {
            // This refusal is not fatal, because the bridge answers it with a dead letter.
            (QueueRoom::Never(refusal), _) => {
                context.requests.refuse_and_continue(request_id, refusal)
            }
            (_, Ok(())) => self.batcher.add(context, request_id, since.wall, to, send),
            (_, Err(shortage)) => {
                let cause = context.router.resources.describe(shortage);
                let reason = format!("a send to {to} waited {send_wait:?} for room: {cause}");
                let refusal = Condition::LimitExceeded.because(reason);
                self.batcher.refuse(context, request_id, send.transaction, refusal);
            }
        }
        None
    }

    #[inline]
    fn admit(
        &mut self,
        context: &mut SessionContext,
        to: &Address,
        send: &Send,
        is_unblocking: bool,
        following: usize,
    ) -> Result<(), Shortage> {
        if context.requests.fatal_refusal().is_some() {
            return Ok(());
        }
        self.batcher.admit(context, to, send, Demand::new(is_unblocking, following))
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
