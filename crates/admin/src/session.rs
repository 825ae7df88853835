//! The client session behind an HTTP send, or behind a receive and its lease.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Waker};

use ferrymq_jms::{Delivery, DetachReason, Event, Refusal};
use ferrymq_router::manage::Manager;
use ferrymq_router::{ClientSession, Frontend, Principal, TurnResult, poll_turns, run_turn};
use ferrymq_system::clock::Now;

/// Dropping it disconnects the client, so an abandoned request leaves nothing behind.
pub(super) struct HttpSession {
    pub(super) client: ClientSession,
}

/// One wait of a request on its session.
struct Wait<'a> {
    session: &'a mut HttpSession,
    events: Vec<Event>,
    /// The request waits for deliveries if this is set, and otherwise for all of its answers.
    deliveries: Option<&'a mut Vec<Delivery>>,
    has_delivered: bool,
    is_drained: bool,
    refusal: Option<Refusal>,
}

impl HttpSession {
    pub(super) fn new(manager: &Manager) -> Self {
        let principal = Principal::User(Arc::clone(manager.user()));
        let client = ClientSession::new(Arc::clone(manager.router()), principal, Now::read());
        Self { client }
    }

    /// Returns the client session with its time brought up to date, ready for commands.
    pub(super) fn now(&mut self) -> &mut ClientSession {
        self.client.begin_turn(Now::read());
        &mut self.client
    }

    /// Returns once all commands have taken effect and are durable, or one of them is refused.
    pub(super) async fn confirmation(&mut self) -> Result<(), Refusal> {
        Wait::new(self, None).run().await.map(drop)
    }

    /// Adds the next deliveries to `all`, and returns whether a drain has ended. Cancelling the
    /// future loses no delivery.
    pub(super) async fn deliveries(&mut self, all: &mut Vec<Delivery>) -> Result<bool, Refusal> {
        Wait::new(self, Some(all)).run().await
    }

    /// Returns the reason if a command was refused or the consumer was cancelled. It does not wait.
    pub(super) fn check(&mut self) -> Result<(), Refusal> {
        let mut wait = Wait::new(self, None);
        run_turn(&mut wait, &mut Context::from_waker(Waker::noop()));
        wait.refusal.map_or(Ok(()), Err)
    }
}

impl Drop for HttpSession {
    fn drop(&mut self) {
        self.now().close(DetachReason::Unsure, false);
    }
}

impl<'a> Wait<'a> {
    fn new(session: &'a mut HttpSession, deliveries: Option<&'a mut Vec<Delivery>>) -> Self {
        Self {
            session,
            events: Vec::new(),
            deliveries,
            has_delivered: false,
            is_drained: false,
            refusal: None,
        }
    }

    /// Returns whether a drain has ended.
    async fn run(mut self) -> Result<bool, Refusal> {
        poll_fn(|task| poll_turns(&mut self, task)).await?;
        self.refusal.map_or(Ok(self.is_drained), Err)
    }
}

impl Frontend for Wait<'_> {
    fn session(&mut self) -> &mut ClientSession {
        &mut self.session.client
    }

    /// One byte of room takes one round of deliveries.
    fn room(&self) -> usize {
        usize::from(self.deliveries.is_some())
    }

    fn session_and_events(&mut self) -> (&mut ClientSession, &mut Vec<Event>) {
        (&mut self.session.client, &mut self.events)
    }

    fn handle_events(&mut self) {
        for event in self.events.drain(..) {
            match event {
                Event::Delivery(delivery) => {
                    self.has_delivered = true;
                    if let Some(deliveries) = &mut self.deliveries {
                        deliveries.push(delivery);
                    }
                }
                Event::Drained(_) => self.is_drained = true,
                Event::Refused(_, refusal) | Event::Cancelled(_, refusal) => {
                    self.refusal.get_or_insert(refusal);
                }
                Event::Confirmed(_) | Event::PeerBatch(_) | Event::TemporaryChanged(..) => {}
            }
        }
    }

    /// Nothing reaches the client during a turn. The response is written afterwards, and
    /// `require_leader_lease` holds it back.
    fn has_output(&self) -> bool {
        false
    }

    fn write(&mut self, _: &mut Context<'_>) {}

    fn end_turn(&mut self) -> TurnResult {
        let is_complete = match self.deliveries {
            Some(_) => self.has_delivered || self.is_drained,
            None => self.session.client.has_answered_all(),
        };
        if is_complete || self.refusal.is_some() { TurnResult::Done } else { TurnResult::Idle }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::{Poll, Wake};

    use ferrymq_auth::User;
    use ferrymq_jms::{Broker, Flow, Formats, Kind, Subscribe};
    use ferrymq_router::{Log, Router, Settings, SimulatedBroker};
    use ferrymq_store::{LeaderLease, SimulatedDisk};

    use super::*;

    fn settings() -> Settings {
        Settings::for_tests(Formats(&ferrymq_stomp::FORMATS))
    }

    fn send(session: &mut HttpSession, manager: &Manager) {
        let frame = "SEND\ndestination:q\n\nx\0".into();
        let incoming =
            ferrymq_stomp::read_send(frame, &manager.limits(), Now::read().wall).unwrap();
        session.now().send(&manager.address(Kind::Queue, "q").unwrap(), incoming, None);
    }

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
        fn poll(self: &Arc<Self>, session: &mut HttpSession) -> Poll<Result<(), Refusal>> {
            let waker = Waker::from(Arc::clone(self));
            pin!(session.confirmation()).poll(&mut Context::from_waker(&waker))
        }
    }

    #[test]
    fn a_task_that_takes_over_a_session_is_woken_when_the_journal_syncs() {
        let mut machine =
            SimulatedBroker::boot(&SimulatedDisk::new(0), settings(), Now::read()).unwrap();
        let manager = Manager::new(Arc::clone(&machine.router), User::anyone());
        let mut session = HttpSession::new(&manager);
        send(&mut session, &manager);

        let [first, second] = [(); 2].map(|()| Arc::<Task>::default());
        assert!(first.poll(&mut session).is_pending());
        assert!(second.poll(&mut session).is_pending());
        machine.try_step(Log::Journal).unwrap();
        assert!(second.is_woken.load(Ordering::Relaxed));
        assert!(matches!(second.poll(&mut session), Poll::Ready(Ok(()))));
    }

    /// A receive may be cancelled at any time, and its acknowledgement covers all that was collected.
    #[tokio::test]
    async fn a_receive_has_each_collected_delivery_while_the_leader_lease_has_lapsed() {
        let lease = Arc::new(LeaderLease::new(std::time::Duration::from_secs(2)));
        assert!(!lease.is_valid());
        let router = Router::in_memory(settings(), Now::read()).with_lease(Some(lease));
        let manager = Manager::new(router.into(), User::anyone());
        let mut session = HttpSession::new(&manager);
        let request = Subscribe::new(manager.address(Kind::Queue, "q").unwrap(), Flow::Credit);
        let consumer = session.now().subscribe(request).unwrap();
        session.now().grant(consumer, 1, false);
        send(&mut session, &manager);

        let mut all = Vec::new();
        let task = &mut Context::from_waker(Waker::noop());
        let _ = pin!(session.deliveries(&mut all)).poll(task);
        assert_eq!(all.len(), 1);
    }
}
