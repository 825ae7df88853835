//! The in-process client, which sends messages, and its task in the broker.

use std::fmt;
use std::future::poll_fn;
use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use ferrymq_amqp::message::read_message;
use ferrymq_jms::{Address, Broker, Condition, Event, IncomingMessage, Limits, Refusal, Timestamp};
use ferrymq_router::{ClientSession, Frontend, TurnResult, poll_turns};
use tokio::task::coop::consume_budget;

use super::channel::after_turn;
use super::channel::{Channel, Task, TaskSpawner};
use super::{Consumer, Error, Message, Subscription};

/// A client waits while its task has this many bytes of messages still to take.
const BATCH_SIZE: usize = 256 << 10;

/// Sends messages and creates consumers, without a socket. It works on any async runtime.
///
/// Addresses are the same as in the protocols, such as `orders`, `/queue/orders` or
/// `/topic/prices`. Messages that were already fed are still sent if the client is dropped.
pub struct Client {
    spawner: TaskSpawner,
    channel: Arc<Channel<SendState>>,
    /// The address of the last message.
    to: Option<String>,
    /// How many messages have been fed in total, and how many had been at the last flush.
    fed: u64,
    flushed: u64,
}

#[derive(Default)]
struct SendState {
    batch: Batch,
    /// The size of the last batch, which is the capacity to reserve for the next.
    last_batch_size: usize,
    /// How many messages the router has confirmed or refused.
    answered: u64,
    refused: Option<Refused>,
}

/// Messages in AMQP's encoding. They share one buffer, as the messages of one socket read do.
#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    /// Each message's size, with its address if that differs from the previous message's.
    messages: Vec<(usize, Option<String>)>,
}

struct Refused {
    first: u64,
    count: u64,
    why: Refusal,
}

impl Client {
    pub(super) fn new(spawner: TaskSpawner) -> Self {
        Self { channel: spawner.spawn(run), spawner, to: None, fed: 0, flushed: 0 }
    }

    /// Sends a message, and waits until the broker has confirmed it. A persistent message is then
    /// on disk, if the broker has a data directory. This is [`Self::feed`] followed by
    /// [`Self::flush`].
    pub async fn send(&mut self, to: &str, message: &Message<'_>) -> Result<(), Error> {
        self.feed(to, message).await?;
        self.flush().await
    }

    /// Sends a message without waiting for its confirmation, which is many times faster than
    /// [`Self::send`]. It waits only for back-pressure. Call [`Self::flush`] to learn whether the
    /// broker accepted the message.
    ///
    /// ```
    /// # use ferrymq::{Broker, Error, Message};
    /// # let broker = Broker::in_memory()?;
    /// # broker.block_on(async {
    /// let mut client = broker.client();
    /// for number in 0..1000 {
    ///     client.feed("orders", &Message::text(number.to_string())).await?;
    /// }
    /// client.flush().await
    /// # })?;
    /// # Ok::<(), Error>(())
    /// ```
    pub async fn feed(&mut self, to: &str, message: &Message<'_>) -> Result<(), Error> {
        consume_budget().await;
        let added = self.channel.wait(|shared| {
            let SendState { batch: Batch { bytes, messages }, last_batch_size, .. } =
                &mut shared.state;
            let start = bytes.len();
            if shared.is_closing {
                return Some(Err(Error::Closed));
            } else if start >= BATCH_SIZE {
                return None;
            } else if start == 0 {
                bytes.reserve(*last_batch_size);
            }
            message.encode(bytes);
            let is_new = self.to.as_deref() != Some(to);
            messages.push((bytes.len() - start, is_new.then(|| self.to.insert(to.into()).clone())));
            Some(Ok(start == 0))
        });
        if added.await? {
            self.channel.wake_task();
        }
        self.fed += 1;
        Ok(())
    }

    /// Waits until the broker has confirmed or refused every message that was fed.
    ///
    /// # Errors
    /// [`Error::Refused`] if the one message since the last flush was refused, and
    /// [`Error::SomeRefused`] if any of several were.
    pub async fn flush(&mut self) -> Result<(), Error> {
        let answered = self.channel.wait(|shared| {
            (shared.state.answered == self.fed).then(|| Ok(shared.state.refused.take()))
        });
        let refused = answered.await?;
        let start = std::mem::replace(&mut self.flushed, self.fed);
        match refused {
            None => Ok(()),
            Some(Refused { why, .. }) if self.fed - start == 1 => Err(why.into()),
            Some(Refused { first, count, why }) => {
                Err(Error::SomeRefused { first: first - start, count, why })
            }
        }
    }

    /// Starts consuming from an address, or as a [`Subscription`] describes. The consumer receives
    /// every message that is published after this returns, and it may outlive the client.
    pub async fn subscribe(&self, to: impl Into<Subscription>) -> Result<Consumer, Error> {
        Consumer::start(&self.spawner, to.into()).await
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.channel.close();
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("fed", &self.fed).finish_non_exhaustive()
    }
}

impl SendState {
    fn refuse(&mut self, number: u64, why: Refusal) {
        let count = 1 + self.refused.as_ref().map_or(0, |earlier| earlier.count);
        self.refused = Some(match self.refused.take() {
            Some(earlier) if earlier.first < number => Refused { count, ..earlier },
            _ => Refused { first: number, count, why },
        });
    }
}

impl Drop for SendState {
    fn drop(&mut self) {
        if let Some(Refused { count, why, .. }) = &self.refused {
            tracing::warn!(count, "a client was dropped without a flush, after a refusal: {why}");
        }
    }
}

/// The task behind a [`Client`]. Each message uses one request id, so request ids number the messages.
struct Sender {
    task: Task<SendState>,
    /// The address of the most recent message.
    to: Result<Address, Refusal>,
    has_worked: bool,
    /// Whether back-pressure made this turn leave the handle's batch where it was.
    was_congested: bool,
    /// Whether the handle has closed and has no more messages.
    is_last: bool,
}

async fn run(task: Task<SendState>) {
    let to = Err(Condition::Invalid.because("no address"));
    let mut sender = Sender { task, to, has_worked: false, was_congested: false, is_last: false };
    // An error means that the broker lost the leader lease. The handle then reports that it is
    // closed.
    let _ = poll_fn(|task| poll_turns(&mut sender, task)).await;
}

impl Frontend for Sender {
    fn session(&mut self) -> &mut ClientSession {
        &mut self.task.session
    }

    fn read(&mut self, _: &mut Context<'_>) {
        let (is_stopping, task) = (self.task.close_if_stopping(), &mut self.task);
        task.session.flush();
        self.was_congested = !is_stopping && task.session.is_congested();
        self.has_worked = !self.was_congested && send_batch(task, &mut self.to);
        if is_stopping {
            task.session.admit_pending_sends();
        }
    }

    fn room(&self) -> usize {
        0
    }

    fn session_and_events(&mut self) -> (&mut ClientSession, &mut Vec<Event>) {
        (&mut self.task.session, &mut self.task.events)
    }

    fn has_output(&self) -> bool {
        !self.task.events.is_empty()
    }

    fn write(&mut self, _: &mut Context<'_>) {
        self.is_last = report(&self.task.channel, &mut self.task.events);
    }

    fn end_turn(&mut self) -> TurnResult {
        let is_done = self.is_last && self.task.session.has_answered_all() && !self.has_output();
        // If the back-pressure ended during this turn, nothing else would wake the task for the batch.
        let has_resumed = self.was_congested && !self.task.session.is_congested();
        after_turn(is_done, self.has_worked || has_resumed)
    }

    fn poll_wake(&mut self, task: &mut Context<'_>) -> Poll<()> {
        self.task.poll_work(task)
    }
}

/// Sends the messages that the handle has gathered, and returns whether there were any.
fn send_batch(task: &mut Task<SendState>, to: &mut Result<Address, Refusal>) -> bool {
    let now = task.session.now();
    let Batch { bytes, messages } = {
        let state = &mut task.channel.lock().state;
        if state.batch.messages.is_empty() {
            return false;
        }
        state.last_batch_size = state.batch.bytes.len().min(2 * BATCH_SIZE);
        take(&mut state.batch)
    };
    if bytes.len() >= BATCH_SIZE {
        task.channel.handle_notify.notify_one();
    }
    task.session.begin_turn(now);
    let permit = task.session.memory().permit(bytes.capacity());
    task.session.set_input(&bytes, Some(&permit));
    let mut bytes = Bytes::from(bytes);
    for (size, address) in messages {
        if let Some(address) = address {
            *to = task.session.resolve(&address, None);
        }
        let incoming = inspect(bytes.split_to(size), &task.limits, now.wall);
        match to.as_ref().map_err(Refusal::clone).and_then(|to| Ok((to, incoming?))) {
            Ok((to, incoming)) => _ = task.session.send(to, incoming, None),
            Err(why) => task.channel.lock().state.refuse(task.session.barrier().0, why),
        }
    }
    task.session.set_input(&[], None);
    true
}

fn inspect(encoded: Bytes, limits: &Limits, now: Timestamp) -> Result<IncomingMessage, Refusal> {
    let limit = limits.message_size;
    if encoded.len() > limit {
        let reason = format!("the message passes the limit of {limit} bytes (message_size)");
        return Err(Condition::TooLarge.because(reason));
    }
    read_message(encoded, limits, now)
}

/// Passes the router's confirmations and refusals to the handle. Returns whether the handle has
/// closed and has no messages left.
fn report(channel: &Channel<SendState>, events: &mut Vec<Event>) -> bool {
    let (mut shared, has_events) = (channel.lock(), !events.is_empty());
    for event in events.drain(..) {
        match event {
            Event::Refused(request_id, why) => shared.state.refuse(request_id.0, why),
            Event::Confirmed(request_id) => shared.state.answered = request_id.0 + 1,
            Event::Delivery(_)
            | Event::Drained(_)
            | Event::Cancelled(..)
            | Event::PeerBatch(_)
            | Event::TemporaryChanged(..) => {}
        }
    }
    let is_last = shared.is_closing && shared.state.batch.messages.is_empty();
    drop(shared);
    if has_events {
        channel.handle_notify.notify_one();
    }
    is_last
}
