//! The in-process consumer, and its task in the broker.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ferrymq_jms::{
    Broker, ConsumerId, Conversion, DetachReason, Event, Flow, Outcome, Refusal, Selector,
    Subscribe, Tag,
};
use ferrymq_router::{ClientSession, Frontend, TurnResult, poll_turns};
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::task::coop::consume_budget;
use tokio_util::task::AbortOnDropHandle;

use super::channel::after_turn;
use super::channel::{Channel, Task, TaskSpawner};
use super::{Delivery, Error};

const DEFAULT_PREFETCH: usize = 1000;

/// A consumer gets no more deliveries while its unsettled messages total this many bytes.
const PREFETCH_BYTES: usize = 16 << 20;

/// Describes what to consume. An address alone converts to a `Subscription`.
///
/// ```
/// let urgent = ferrymq::Subscription::new("/topic/orders.>").selector("total > 100").prefetch(1);
/// let durable = ferrymq::Subscription::new("/topic/orders::billing");
/// ```
#[derive(Clone, Debug)]
#[must_use = "give it to `Client::subscribe`"]
pub struct Subscription {
    address: String,
    selector: String,
    prefetch: usize,
}

/// Receives from one queue or subscription. Dropping it requeues the messages that it has not
/// settled.
pub struct Consumer {
    channel: Arc<Channel<ReceiveState>>,
    runtime: Handle,
}

#[derive(Default)]
pub(super) struct ReceiveState {
    is_subscribed: bool,
    deliveries: VecDeque<ferrymq_jms::Delivery>,
    settlements: Vec<(Range<Tag>, Outcome)>,
    /// Why the broker refused or cancelled the consumer.
    refusal: Option<Refusal>,
    /// Whether the consumer has closed and all of its settlements are durable.
    is_closed: bool,
}

impl Subscription {
    /// Consumes from a queue, a topic, a pattern of topics, or the durable subscription
    /// `TOPIC::NAME`.
    pub fn new(address: impl Into<String>) -> Self {
        Self { address: address.into(), selector: String::new(), prefetch: DEFAULT_PREFETCH }
    }

    /// Receives only the messages that match a JMS selector.
    pub fn selector(mut self, selector: impl Into<String>) -> Self {
        self.selector = selector.into();
        self
    }

    /// Limits the consumer to this many unsettled messages, and to 16 MiB of them. The default is
    /// 1,000. The minimum is 1, which shares slow work evenly among consumers.
    pub fn prefetch(mut self, messages: usize) -> Self {
        self.prefetch = messages;
        self
    }
}

impl<T: Into<String>> From<T> for Subscription {
    fn from(address: T) -> Self {
        Self::new(address)
    }
}

impl Consumer {
    pub(super) async fn start(
        spawner: &TaskSpawner,
        subscription: Subscription,
    ) -> Result<Self, Error> {
        let channel = spawner.spawn(|task| run(task, subscription));
        let consumer = Self { channel, runtime: spawner.runtime.clone() };
        let subscribed = consumer
            .channel
            .wait(|shared| shared.state.failure().or(shared.state.is_subscribed.then_some(Ok(()))));
        subscribed.await?;
        Ok(consumer)
    }

    /// Waits for the next message. No message is lost if the future is dropped.
    pub async fn receive(&mut self) -> Result<Delivery, Error> {
        consume_budget().await;
        let next = self.channel.wait(|shared| {
            let state = &mut shared.state;
            state.failure().or_else(|| match shared.is_closing {
                true => Some(Err(Error::Closed)),
                false => state.deliveries.pop_front().map(Ok),
            })
        });
        Ok(Delivery::new(next.await?, Arc::clone(&self.channel)))
    }

    /// Like [`Self::receive`], but returns `None` if no message arrives within `wait`.
    pub async fn receive_within(&mut self, wait: Duration) -> Result<Option<Delivery>, Error> {
        if let Some(received) = self.receive().now_or_never() {
            return received.map(Some);
        }
        // The timer runs on the broker's runtime, because the caller's runtime may have no timers.
        let timer = self.runtime.spawn(async move { tokio::time::sleep(wait).await });
        tokio::select! {
            biased;
            received = self.receive() => received.map(Some),
            slept = AbortOnDropHandle::new(timer) => slept.map(|()| None).or(Err(Error::Closed)),
        }
    }

    /// Closes the consumer, as dropping it does, and waits until its settlements are durable.
    pub async fn close(self) -> Result<(), Error> {
        self.channel.close();
        self.channel.wait(|shared| shared.state.is_closed.then_some(Ok(()))).await
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.channel.close();
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").finish_non_exhaustive()
    }
}

impl ReceiveState {
    fn failure<T>(&self) -> Option<Result<T, Error>> {
        self.refusal.clone().map(|why| Err(why.into()))
    }
}

impl Channel<ReceiveState> {
    pub(super) fn settle(&self, tag: Tag, outcome: Outcome) -> Result<(), Error> {
        let mut shared = self.lock();
        if shared.is_closing {
            return shared.state.failure().unwrap_or(Err(Error::Closed));
        }
        let is_first = shared.state.settlements.is_empty();
        match shared.state.settlements.last_mut() {
            Some((tags, last)) if tags.end == tag && *last == outcome => tags.end += 1,
            _ => shared.state.settlements.push((tag..tag + 1, outcome)),
        }
        drop(shared);
        if is_first {
            self.wake_task();
        }
        Ok(())
    }
}

/// The task behind a [`Consumer`].
struct Receiver {
    task: Task<ReceiveState>,
    id: ConsumerId,
    /// This is cleared when the session is closed, after which the task waits for the journal.
    is_open: bool,
    has_worked: bool,
}

async fn run(mut task: Task<ReceiveState>, subscription: Subscription) {
    let id = match subscribe(&mut task, subscription) {
        Ok(id) => id,
        Err(why) => return task.channel.lock().state.refusal = Some(why),
    };
    let mut receiver = Receiver { task, id, is_open: true, has_worked: false };
    let is_closed = poll_fn(|task| poll_turns(&mut receiver, task)).await.is_ok();
    receiver.task.channel.lock().state.is_closed = is_closed;
}

impl Frontend for Receiver {
    fn session(&mut self) -> &mut ClientSession {
        &mut self.task.session
    }

    fn read(&mut self, _: &mut Context<'_>) {
        self.has_worked = false;
        self.task.close_if_stopping();
        if self.is_open && !settle(&mut self.task, self.id) {
            self.is_open = false;
            self.task.session.close(DetachReason::Unsure, false);
            self.task.session.barrier();
        }
    }

    fn room(&self) -> usize {
        if self.is_open { usize::MAX } else { 0 }
    }

    fn session_and_events(&mut self) -> (&mut ClientSession, &mut Vec<Event>) {
        (&mut self.task.session, &mut self.task.events)
    }

    fn has_output(&self) -> bool {
        !self.task.events.is_empty()
    }

    fn write(&mut self, _: &mut Context<'_>) {
        self.has_worked = self.has_output();
        match self.is_open {
            true => deliver(&self.task.channel, &mut self.task.events),
            false => self.task.events.clear(),
        }
    }

    fn end_turn(&mut self) -> TurnResult {
        let is_done = !self.is_open && self.task.session.has_answered_all() && !self.has_output();
        after_turn(is_done, self.has_worked)
    }

    fn poll_wake(&mut self, task: &mut Context<'_>) -> Poll<()> {
        self.task.poll_work(task)
    }
}

fn subscribe(
    task: &mut Task<ReceiveState>,
    subscription: Subscription,
) -> Result<ConsumerId, Refusal> {
    let selector = Selector::parse(&subscription.selector, Conversion::Untyped, &task.limits)?;
    let flow = Flow::Prefetch { messages: subscription.prefetch, bytes: PREFETCH_BYTES };
    let address = task.session.resolve(&subscription.address, None)?;
    let id = task.session.subscribe(Subscribe { selector, ..Subscribe::new(address, flow) })?;
    task.session.barrier();
    Ok(id)
}

/// Applies the handle's settlements, and returns whether the handle is still open.
fn settle(task: &mut Task<ReceiveState>, id: ConsumerId) -> bool {
    let mut shared = task.channel.lock();
    let (mut settlements, is_open) = (take(&mut shared.state.settlements), !shared.is_closing);
    if !is_open && let Some(unseen) = take(&mut shared.state.deliveries).front() {
        settlements.push((unseen.tag..Tag::MAX, Outcome::Requeued));
    }
    drop(shared);
    for (tags, outcome) in settlements {
        task.session
            .settle(id, tags, outcome, None)
            .expect("a settlement outside a transaction cannot fail");
    }
    is_open
}

fn deliver(channel: &Channel<ReceiveState>, events: &mut Vec<Event>) {
    if events.is_empty() {
        return;
    }
    let mut shared = channel.lock();
    for event in events.drain(..) {
        match event {
            Event::Delivery(delivery) => shared.state.deliveries.push_back(delivery),
            Event::Confirmed(_) => shared.state.is_subscribed = true,
            Event::Cancelled(_, why) | Event::Refused(_, why) => {
                (shared.state.refusal, shared.is_closing) = (Some(why), true);
                channel.wake_task();
            }
            Event::Drained(_) | Event::PeerBatch(_) | Event::TemporaryChanged(..) => {}
        }
    }
    drop(shared);
    channel.handle_notify.notify_one();
}
