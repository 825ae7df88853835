//! The router's client behind one send, or one receive and its lease.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use ferrymq_jms::{Delivery, DetachReason, Event, Refusal};
use futures_util::task::AtomicWaker;

use ferrymq_router::ClientSession;
use ferrymq_router::manage::Manager;
use ferrymq_system::clock;

/// To drop it is to disconnect, so a request that is abandoned leaves nothing behind.
pub(super) struct Session {
    pub(super) client: ClientSession,
    events: Vec<Event>,
    current_task: Arc<CurrentTask>,
}

/// Wakes whichever task is now waiting on a session.
///
/// A client gives the journal its waker once for each position that it waits for. A lease's session
/// is used by one request after another, each in its own task, so it needs one waker for them all.
#[derive(Default)]
struct CurrentTask(AtomicWaker);

impl Wake for CurrentTask {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

impl Session {
    pub(super) fn new(manager: &Manager) -> Self {
        let mut client = ClientSession::new(Arc::clone(manager.router()), clock::Now::read());
        client.act_as(Arc::clone(manager.user()));
        Self { client, events: Vec::new(), current_task: Arc::default() }
    }

    /// The client, ready for commands.
    pub(super) fn now(&mut self) -> &mut ClientSession {
        self.client.begin_turn(clock::Now::read(), 0);
        &mut self.client
    }

    /// Returns once all commands have taken effect and are durable, or one is refused.
    pub(super) async fn confirmation(&mut self) -> Result<(), Refusal> {
        loop {
            self.turn(0)?;
            if self.client.is_settled() {
                return Ok(());
            }
            self.await_turn(false).await;
        }
    }

    /// Adds the next deliveries to `all`, and tells whether a drain has ended. To cancel it loses none.
    pub(super) async fn deliveries(&mut self, all: &mut Vec<Delivery>) -> Result<bool, Refusal> {
        loop {
            let (deliveries, is_drained) = self.turn(1)?;
            if is_drained || !deliveries.is_empty() {
                all.extend(deliveries);
                return Ok(is_drained);
            }
            self.await_turn(true).await;
        }
    }

    async fn await_turn(&mut self, has_room: bool) {
        let waker = Waker::from(Arc::clone(&self.current_task));
        let mut turn = pin!(self.client.await_turn(has_room));
        poll_fn(|task| {
            self.current_task.0.register(task.waker());
            turn.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await;
    }

    /// Carries out the commands, and takes one round of deliveries if there is any `room`. Tells too
    /// whether a drain has ended.
    pub(super) fn turn(&mut self, room: usize) -> Result<(Vec<Delivery>, bool), Refusal> {
        self.now().flush();
        self.client.collect(room, &mut self.events);
        let is_drained = self.events.iter().any(|event| matches!(event, Event::Drained(_)));
        let deliveries = self.events.drain(..).filter_map(|event| match event {
            Event::Delivery(delivery) => Some(Ok(delivery)),
            Event::Refused(_, refusal) | Event::Cancelled(_, refusal) => Some(Err(refusal)),
            Event::Confirmed(_) | Event::Drained(_) | Event::PeerBatch(_) => None,
        });
        Ok((deliveries.collect::<Result<_, _>>()?, is_drained))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.now().close(DetachReason::Unsure, false);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::Poll;
    use std::time::Duration;

    use ferrymq_jms::{Broker, Kind, Limits};

    use super::*;
    use ferrymq_auth::User;
    use ferrymq_router::{Log, Settings, SimulatedBroker};
    use ferrymq_store::SimulatedDisk;

    #[derive(Default)]
    struct Task {
        is_woken: AtomicBool,
    }

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.is_woken.store(true, Ordering::Relaxed);
        }
    }

    impl Task {
        /// Begins to wait for a confirmation, and gives up if there is none yet.
        fn poll(self: &Arc<Self>, session: &mut Session) -> Poll<Result<(), Refusal>> {
            let waker = Waker::from(Arc::clone(self));
            pin!(session.confirmation()).poll(&mut Context::from_waker(&waker))
        }
    }

    #[test]
    fn a_task_that_takes_over_a_session_is_woken_when_the_journal_syncs() {
        let settings = Settings {
            membership: None,
            limits: Limits::default(),
            memory: 16 << 20,
            formats: ferrymq_jms::Formats(&ferrymq_stomp::FORMATS),
            disk_free: 0,
            subscriber_lag: usize::MAX,
            send_wait: Duration::ZERO,
            topics: Vec::new(),
            rules: Vec::new(),
        };
        let mut machine =
            SimulatedBroker::boot(&SimulatedDisk::new(0), settings, clock::Now::read()).unwrap();
        let manager = Manager::new(Arc::clone(&machine.router), User::anyone());
        let mut session = Session::new(&manager);
        let frame = "SEND\ndestination:q\n\nx\0".into();
        let incoming = ferrymq_stomp::read_send(frame, manager.limits(), clock::now()).unwrap();
        session.now().send(&manager.address(Kind::Queue, "q").unwrap(), incoming, None);

        let [first, second] = [(); 2].map(|()| Arc::<Task>::default());
        assert!(first.poll(&mut session).is_pending());
        assert!(second.poll(&mut session).is_pending());
        machine.try_step(Log::Journal).unwrap();
        assert!(second.is_woken.load(Ordering::Relaxed));
        assert!(matches!(second.poll(&mut session), Poll::Ready(Ok(()))));
    }
}
