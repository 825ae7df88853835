//! XA under the simulation's crashes. A branch moves one numbered message from one queue to another,
//! as several copies. After a restart, each such transfer must be wholly in one of its states, and not
//! in one before the last that was confirmed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use ferrymq_jms::{
    BodyType, BranchStep, Broker, ConsumerId, DetachReason, Enlistment, Event, Flow, Headers,
    Outcome, RequestId, Subscribe, Tag, TransactionId, XaResource, Xid,
};
use ferrymq_system::clock::Now;

use super::broker::{STALL_ROUNDS, address};
use super::frames;
use super::model::MessageNumber;
use crate::{ClientSession, Principal, SimulatedBroker};

const SOURCE: &str = "xa.in";
const TARGET: &str = "xa.out";
const COPIES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Unsent,
    Queued,
    InDoubt,
    Committed,
}

/// For each transfer, the states that a restart may find, from the last confirmed to the latest.
#[derive(Default)]
pub(super) struct BranchModel {
    transfers: Vec<Vec<State>>,
    /// How many branches restarts have found in doubt.
    pub(super) recovered: usize,
}

/// A client session, and the state that each of its unconfirmed requests leads to.
struct Client {
    session: ClientSession,
    unconfirmed: VecDeque<(RequestId, MessageNumber, State)>,
}

pub(super) struct BranchWorkload<'a> {
    model: &'a mut BranchModel,
    rng: Rng,
    /// Sends the first messages, and ends the branches that the worker has prepared.
    manager: Client,
    worker: Client,
    consumer: ConsumerId,
    deliveries: VecDeque<(Tag, MessageNumber)>,
    /// The branches whose prepare has been confirmed, and that the manager has not ended yet.
    in_doubt: Vec<MessageNumber>,
}

impl Client {
    fn new(broker: &SimulatedBroker) -> Self {
        let session = ClientSession::new(Arc::clone(&broker.router), Principal::Broker, broker.now);
        Self { session, unconfirmed: VecDeque::new() }
    }

    fn subscribe(&mut self, queue: &str, messages: usize) -> ConsumerId {
        let flow = Flow::Prefetch { messages, bytes: usize::MAX };
        self.session.subscribe(Subscribe::new(address(queue), flow)).unwrap()
    }

    fn send(
        &mut self,
        to: &str,
        n: usize,
        size: usize,
        branch: Option<TransactionId>,
    ) -> RequestId {
        let incoming =
            frames::incoming(&frames::encode(n, "", size), Headers::new(BodyType::Text, true));
        self.session.send(&address(to), incoming, branch)
    }

    fn flush(&mut self) {
        self.session.admit_pending_sends();
        self.session.flush();
        self.session.shrink_buffers();
    }

    fn events(&mut self, now: Now) -> Vec<Event> {
        let mut events = Vec::new();
        self.session.begin_turn(now);
        self.flush();
        self.session.collect(usize::MAX, &mut events);
        events
    }

    /// Records that a request leads to `state`.
    fn expect(
        &mut self,
        request: RequestId,
        n: MessageNumber,
        state: State,
        model: &mut BranchModel,
    ) {
        self.unconfirmed.push_back((request, n, state));
        model.transfers[n].push(state);
        self.flush();
    }
}

impl<'a> BranchWorkload<'a> {
    pub(super) fn new(broker: &SimulatedBroker, model: &'a mut BranchModel, rng: Rng) -> Self {
        let (manager, mut worker) = (Client::new(broker), Client::new(broker));
        let consumer = worker.subscribe(SOURCE, 8);
        let in_doubt =
            (0..model.transfers.len()).filter(|n| model.transfers[*n] == [State::InDoubt]);
        let (in_doubt, deliveries) = (in_doubt.collect(), VecDeque::new());
        Self { model, rng, manager, worker, consumer, deliveries, in_doubt }
    }

    pub(super) fn run_command(&mut self, broker: &SimulatedBroker) {
        self.collect(broker.now);
        let size = frames::body_size(&mut self.rng);
        match self.rng.u8(..8) {
            ..3 => {
                let n = self.model.transfers.len();
                self.model.transfers.push(vec![State::Unsent]);
                let request = self.manager.send(SOURCE, n, size, None);
                self.manager.expect(request, n, State::Queued, self.model);
            }
            3..7 => {
                self.deliveries.pop_front().into_iter().for_each(|next| self.prepare(next, size))
            }
            _ if self.in_doubt.is_empty() || self.rng.bool() => {}
            _ => {
                let n = self.in_doubt.swap_remove(self.rng.usize(..self.in_doubt.len()));
                let endings =
                    [(BranchStep::Commit, State::Committed), (BranchStep::Rollback, State::Queued)];
                let (step, state) = self.rng.choice(endings).unwrap();
                let request = self.manager.session.advance(xid(n), step).unwrap();
                self.manager.expect(request, n, state, self.model);
            }
        }
    }

    fn prepare(&mut self, (tag, n): (Tag, MessageNumber), size: usize) {
        let session = &mut self.worker.session;
        session.take_ended();
        let transaction = session.join(&xid(n)).unwrap().unwrap();
        let enlistment = Some(Enlistment { transaction, fail_on_rollback: false });
        session.settle(self.consumer, tag..tag + 1, Outcome::Accepted, enlistment).unwrap();
        (0..COPIES).for_each(|_| _ = self.worker.send(TARGET, n, size, Some(transaction)));
        let (step, state) = match self.rng.u8(..5) {
            0 => (BranchStep::CommitOnePhase, State::Committed),
            _ => (BranchStep::Prepare, State::InDoubt),
        };
        let request = self.worker.session.advance(xid(n), step).unwrap();
        self.worker.expect(request, n, state, self.model);
    }

    pub(super) fn collect(&mut self, now: Now) {
        for client in [&mut self.manager, &mut self.worker] {
            for event in client.events(now) {
                match event {
                    Event::Delivery(it) => {
                        self.deliveries.push_back((it.tag, frames::number_of(&it)))
                    }
                    Event::Confirmed(confirmed) => {
                        while let Some((_, n, state)) =
                            client.unconfirmed.pop_front_if(|it| it.0 <= confirmed)
                        {
                            let states = &mut self.model.transfers[n];
                            // The first of them was confirmed before, by this client or the other.
                            let later = states.iter().skip(1).position(|other| *other == state);
                            states.drain(..later.map_or(0, |index| index + 1));
                            self.in_doubt.extend((state == State::InDoubt).then_some(n));
                        }
                    }
                    // A full disk refuses a prepare, and the transfer then stays as it was.
                    Event::Refused(refused, _) => {
                        _ = client.unconfirmed.pop_front_if(|it| it.0 == refused)
                    }
                    other => panic!("expected a delivery or an answer, got {other:?}"),
                }
            }
        }
    }

    /// Closes the sessions, so that the broker can stop.
    pub(super) fn disconnect(&mut self) {
        for client in [&mut self.manager, &mut self.worker] {
            client.session.close(DetachReason::Unsure, false);
        }
    }
}

impl BranchModel {
    /// Checks what a copy of the restarted broker has, ends its branches there, and checks again.
    pub(super) fn restart(&mut self, broker: &mut SimulatedBroker, rng: &mut Rng) {
        let mut client = Client::new(broker);
        let branches = client.session.recover().unwrap();
        let consumers = [SOURCE, TARGET].map(|queue| client.subscribe(queue, usize::MAX));
        let mut found = BTreeMap::<MessageNumber, [usize; 2]>::new();
        let mut receive = |client: &mut Client, found: &mut BTreeMap<_, [usize; 2]>| {
            let mut idle_rounds = 0;
            while idle_rounds
                < if has_undelivered(broker) { STALL_ROUNDS } else { STALL_ROUNDS / 50 }
            {
                broker.round();
                idle_rounds += 1;
                for event in client.events(broker.now) {
                    let Event::Delivery(it) = event else { continue };
                    let counts = found.entry(frames::number_of(&it)).or_default();
                    counts[usize::from(it.consumer == consumers[1])] += 1;
                    idle_rounds = 0;
                }
            }
        };
        receive(&mut client, &mut found);

        let (mut endings, mut expected) = (Vec::new(), found.clone());
        for (n, allowed) in self.transfers.iter_mut().enumerate() {
            let state = match (found.get(&n), branches.contains(&xid(n))) {
                (None, false) => State::Unsent,
                (Some([1, 0]), false) => State::Queued,
                (None, true) => State::InDoubt,
                (Some([0, COPIES]), false) => State::Committed,
                partial => panic!("transfer {n} is in no state: {partial:?}, after {allowed:?}"),
            };
            assert!(
                allowed.contains(&state),
                "transfer {n} is {state:?}, and not one of {allowed:?}"
            );
            *allowed = vec![state];
            if state == State::InDoubt {
                let choices = [(BranchStep::Commit, [0, COPIES]), (BranchStep::Rollback, [1, 0])];
                let (step, counts) = rng.choice(choices).unwrap();
                endings.push((xid(n), step));
                expected.insert(n, counts);
            }
        }
        self.recovered += endings.len();
        endings.into_iter().for_each(|(xid, step)| _ = client.session.advance(xid, step));
        receive(&mut client, &mut found);
        assert_eq!(found, expected, "the recovered branches did not end as they were told to");
        client.session.close(DetachReason::Clean, false);
    }
}

/// Returns whether a message has yet to reach a consumer that acknowledges nothing. With little
/// memory, that can take many rounds.
fn has_undelivered(broker: &SimulatedBroker) -> bool {
    let queues = [SOURCE, TARGET].map(|name| broker.router.queues.get(address(name).destination()));
    queues.into_iter().flatten().any(|queue| {
        let mut state = queue.lock();
        let consumers = state.consumer_stats();
        state.report().is_some_and(|report| report.ready > 0)
            || consumers.iter().any(|found| found.unacknowledged as u64 > found.delivered)
    })
}

fn xid(n: MessageNumber) -> Xid {
    Xid::new(1, &n.to_be_bytes(), b"").unwrap()
}
