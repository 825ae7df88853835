//! Receiving.

use super::link::after_turn;
use ferrymq_router::{ClientSession, Frontend, TurnResult, poll_turns};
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
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::task::coop::consume_budget;
use tokio_util::task::AbortOnDropHandle;

use super::link::{Host, Link, Task};
use super::{Delivery, Error};

const DEFAULT_PREFETCH: usize = 1000;

/// A consumer gets no more while its unsettled messages are this large.
const WINDOW_BYTES: usize = 16 << 20;

/// What to consume. An address alone converts to one.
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

/// Receives from one queue or subscription. Dropping it gives back what it has not settled.
pub struct Consumer {
    link: Arc<Link<Inbox>>,
    runtime: Handle,
}

#[derive(Default)]
pub(super) struct Inbox {
    is_subscribed: bool,
    deliveries: VecDeque<ferrymq_jms::Delivery>,
    settlements: Vec<(Range<Tag>, Outcome)>,
    /// Why the broker refused or cancelled it.
    refusal: Option<Refusal>,
    /// It has left, and all that it settled is on disk.
    has_left: bool,
}

impl Subscription {
    /// A queue, a topic or a pattern of topics, or the durable subscription `TOPIC::NAME`.
    pub fn new(address: impl Into<String>) -> Self {
        Self { address: address.into(), selector: String::new(), prefetch: DEFAULT_PREFETCH }
    }

    /// Takes only the messages that match a JMS selector.
    pub fn selector(mut self, selector: impl Into<String>) -> Self {
        self.selector = selector.into();
        self
    }

    /// Holds at most this many unsettled messages, or 16 MiB of them. The default is 1,000, and the
    /// least is 1, which shares slow work evenly among consumers.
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
    pub(super) async fn start(host: &Host, subscription: Subscription) -> Result<Self, Error> {
        let link = host.spawn(|task| run(task, subscription));
        let consumer = Self { link, runtime: host.runtime.clone() };
        let subscribed = consumer
            .link
            .wait(|shared| shared.state.failure().or(shared.state.is_subscribed.then_some(Ok(()))));
        subscribed.await?;
        Ok(consumer)
    }

    /// Waits for the next message. No message is lost if the future is dropped.
    pub async fn receive(&mut self) -> Result<Delivery, Error> {
        consume_budget().await;
        let next = self.link.wait(|shared| {
            let inbox = &mut shared.state;
            inbox.failure().or_else(|| match shared.is_closing {
                true => Some(Err(Error::Closed)),
                false => inbox.deliveries.pop_front().map(Ok),
            })
        });
        Ok(Delivery::new(next.await?, Arc::clone(&self.link)))
    }

    /// The same, or `None` if none comes in that time.
    pub async fn receive_within(&mut self, wait: Duration) -> Result<Option<Delivery>, Error> {
        if let Some(received) = self.receive().now_or_never() {
            return received.map(Some);
        }
        // The caller's runtime may have no timers.
        let timer = self.runtime.spawn(async move { tokio::time::sleep(wait).await });
        tokio::select! {
            biased;
            received = self.receive() => received.map(Some),
            slept = AbortOnDropHandle::new(timer) => slept.map(|()| None).or(Err(Error::Closed)),
        }
    }

    /// Leaves as a drop does, and waits until all that it settled is on disk.
    pub async fn close(self) -> Result<(), Error> {
        self.link.close();
        self.link.wait(|shared| shared.state.has_left.then_some(Ok(()))).await
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.link.close();
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").finish_non_exhaustive()
    }
}

impl Inbox {
    fn failure<T>(&self) -> Option<Result<T, Error>> {
        self.refusal.clone().map(|why| Err(why.into()))
    }
}

impl Link<Inbox> {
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
    task: Task<Inbox>,
    id: ConsumerId,
    /// This is cleared when the session is closed, after which the task waits for the journal.
    is_open: bool,
    has_worked: bool,
}

async fn run(mut task: Task<Inbox>, subscription: Subscription) {
    let id = match subscribe(&mut task, subscription) {
        Ok(id) => id,
        Err(why) => return task.link.lock().state.refusal = Some(why),
    };
    let mut receiver = Receiver { task, id, is_open: true, has_worked: false };
    let has_left = poll_fn(|task| poll_turns(&mut receiver, task)).await.is_ok();
    receiver.task.link.lock().state.has_left = has_left;
}

impl Frontend for Receiver {
    fn session(&mut self) -> &mut ClientSession {
        &mut self.task.client
    }

    fn read(&mut self, _: &mut Context<'_>) {
        self.has_worked = false;
        self.task.close_if_stopping();
        if self.is_open && !settle(&mut self.task, self.id) {
            self.is_open = false;
            self.task.client.close(DetachReason::Unsure, false);
            self.task.client.barrier();
        }
    }

    fn room(&self) -> usize {
        if self.is_open { usize::MAX } else { 0 }
    }

    fn session_and_events(&mut self) -> (&mut ClientSession, &mut Vec<Event>) {
        (&mut self.task.client, &mut self.task.events)
    }

    fn has_output(&self) -> bool {
        !self.task.events.is_empty()
    }

    fn write(&mut self, _: &mut Context<'_>) {
        self.has_worked = self.has_output();
        match self.is_open {
            true => deliver(&self.task.link, &mut self.task.events),
            false => self.task.events.clear(),
        }
    }

    fn end_turn(&mut self) -> TurnResult {
        let is_done = !self.is_open && self.task.client.is_settled() && !self.has_output();
        after_turn(is_done, self.has_worked)
    }

    fn poll_wake(&mut self, task: &mut Context<'_>) -> Poll<()> {
        self.task.poll_work(task)
    }
}

fn subscribe(task: &mut Task<Inbox>, wanted: Subscription) -> Result<ConsumerId, Refusal> {
    let selector = Selector::parse(&wanted.selector, Conversion::Untyped, &task.limits)?;
    let flow = Flow::Window { messages: wanted.prefetch, bytes: WINDOW_BYTES };
    let address = task.client.resolve(&wanted.address, None)?;
    let id = task.client.subscribe(Subscribe { selector, ..Subscribe::new(address, flow) })?;
    task.client.barrier();
    Ok(id)
}

/// Carries out the handle's settlements, and tells whether more may come.
fn settle(task: &mut Task<Inbox>, id: ConsumerId) -> bool {
    let mut shared = task.link.lock();
    let (mut settlements, is_open) = (take(&mut shared.state.settlements), !shared.is_closing);
    if !is_open && let Some(unseen) = take(&mut shared.state.deliveries).front() {
        settlements.push((unseen.tag..Tag::MAX, Outcome::Requeued));
    }
    drop(shared);
    for (tags, outcome) in settlements {
        task.client.settle(id, tags, outcome, None).expect("only a transaction can be unknown");
    }
    is_open
}

fn deliver(link: &Link<Inbox>, events: &mut Vec<Event>) {
    if events.is_empty() {
        return;
    }
    let mut shared = link.lock();
    for event in events.drain(..) {
        match event {
            Event::Delivery(delivery) => shared.state.deliveries.push_back(delivery),
            Event::Confirmed(_) => shared.state.is_subscribed = true,
            Event::Cancelled(_, why) | Event::Refused(_, why) => {
                (shared.state.refusal, shared.is_closing) = (Some(why), true);
                link.wake_task();
            }
            Event::Drained(_) | Event::PeerBatch(_) => {}
        }
    }
    drop(shared);
    link.for_handle.notify_one();
}
