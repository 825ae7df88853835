//! Reading messages back from the logs: waiting for the memory, and giving the messages to their
//! queues. That runs on a task of the router, so no selector delays the store's threads.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use ferrymq_jms::Message;
use ferrymq_store::{ReadCompletion, Seq, SetAside};
use ferrymq_system::clock::Now;
use ferrymq_system::{Permit, Request};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tracing::error;

use crate::Router;
use crate::disk::Log;
use crate::effects::Effects;
use crate::queue::Queue;
use crate::resources::MemoryPermit;

/// The messages to read from one log, and the memory that they need.
pub(crate) struct Fetch {
    pub(crate) log: Log,
    pub(crate) seqs: Vec<Seq>,
    pub(crate) bytes: usize,
}

/// Travels with a [`Fetch`] through a log's readers, and says who gets the messages.
pub(crate) struct ReadRequest {
    queue: Arc<Queue>,
    permit: Arc<MemoryPermit>,
    /// This is set for an operator's request, which does not page the messages into their queue.
    browser: Option<oneshot::Sender<Vec<(Seq, Message)>>>,
}

/// The reads of both logs that have not reached their queues yet.
pub(crate) struct Reads {
    /// The fetches that wait in line for memory, in the order in which they will get it.
    awaiting_memory: Mutex<VecDeque<(Request, Arc<Queue>, Fetch)>>,
    waker: AtomicWaker,
    completions: Mutex<UnboundedReceiver<ReadCompletion<ReadRequest>>>,
}

impl Reads {
    pub(crate) fn new(completions: UnboundedReceiver<ReadCompletion<ReadRequest>>) -> Self {
        let (awaiting_memory, waker) = Default::default();
        Self { awaiting_memory, waker, completions: completions.into() }
    }

    /// Starts reading messages back into their queue, as soon as there is memory for them.
    pub(crate) fn page_in(&self, router: &Router, queue: &Arc<Queue>, fetch: Fetch) {
        let (memory, bytes) = (router.resources.memory(), fetch.bytes..=fetch.bytes);
        if let Some(permit) = memory.try_acquire(bytes.clone(), 0) {
            return start(router, Arc::clone(queue), fetch, permit, None);
        }
        let mut awaiting_memory = self.awaiting_memory.lock();
        awaiting_memory.push_back((memory.request(bytes), Arc::clone(queue), fetch));
        self.waker.wake();
    }

    /// Reads those of a queue's messages that are still stored, without giving them to the queue.
    pub(crate) async fn peek(
        router: &Router,
        queue: &Arc<Queue>,
        fetch: Fetch,
        permit: Permit,
    ) -> Vec<(Seq, Message)> {
        let (sender, messages) = oneshot::channel();
        start(router, Arc::clone(queue), fetch, permit, Some(sender));
        messages.await.unwrap_or_default()
    }

    /// Completes reads as they arrive. It never returns.
    pub(crate) async fn run(&self, router: &Router) {
        loop {
            let completion = poll_fn(|task| self.poll_next(router, task)).await;
            complete(router, completion, Now::read());
        }
    }

    /// Starts the fetches that have got their memory, and returns a read that has finished.
    pub(crate) fn poll_next(
        &self,
        router: &Router,
        task: &mut Context<'_>,
    ) -> Poll<ReadCompletion<ReadRequest>> {
        self.waker.register(task.waker());
        let is_granted =
            |(request, ..): &mut (Request, _, _)| request.poll_granted(task.waker()).is_ready();
        while let Some((request, queue, fetch)) =
            self.awaiting_memory.lock().pop_front_if(is_granted)
        {
            let permit = request.take().expect("a request that was granted has a permit");
            start(router, queue, fetch, permit, None);
        }
        match self.completions.lock().poll_recv(task) {
            Poll::Ready(Some(completion)) => Poll::Ready(completion),
            // A broker without a disk has no logs that could send anything.
            Poll::Ready(None) | Poll::Pending => Poll::Pending,
        }
    }
}

fn start(
    router: &Router,
    queue: Arc<Queue>,
    Fetch { log, seqs, .. }: Fetch,
    permit: Permit,
    browser: Option<oneshot::Sender<Vec<(Seq, Message)>>>,
) {
    let (id, permit) = (queue.id, MemoryPermit::share(permit));
    if let Some(journal) = router.disk.log(log) {
        journal.fetch(id, seqs, permit.clone(), ReadRequest { queue, permit, browser });
    }
}

/// Gives the messages that were read to the queue or the browser that asked for them.
pub(crate) fn complete(router: &Router, completion: ReadCompletion<ReadRequest>, now: Now) {
    let ReadCompletion { requester: ReadRequest { queue, permit, browser }, fetched, set_aside } =
        completion;
    let size = fetched.buffer_size + fetched.messages.len() * Message::OVERHEAD;
    permit.add(size.saturating_sub(permit.bytes()));
    drop(permit);
    let effects = &mut Effects::new(now);
    for SetAside { seq, file } in set_aside {
        match &file {
            Ok(file) => error!(%queue, number = seq, ?file, "set a damaged message aside"),
            Err(error) => {
                error!(%queue, number = seq, %error, "skipping a damaged message that cannot be set aside");
            }
        }
        router.update(&queue, effects, |state, effects| {
            state.remove_damaged(seq, file.is_ok(), effects)
        });
    }
    if let Some(browser) = browser {
        return drop(browser.send(fetched.messages));
    }
    router.update(&queue, effects, |state, effects| {
        let mut messages = fetched.messages;
        state.drop_unselected(&mut messages, |message| queue.selects(message), effects);
        state.page_in(messages, effects);
    });
    // The fetch ends in a second change, after the dead letters of the first have moved.
    // Otherwise the dead letters of the next fetch could overtake them.
    router.update(&queue, effects, |state, effects| state.end_fetch(effects));
}
