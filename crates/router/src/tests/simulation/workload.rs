//! What happens between a start and a crash, as the seed decides.

use fastrand::Rng;
use ferrymq_jms::{DetachReason, Outcome};

use super::machine::PATIENCE;
use super::model::{Model, PLACES, Place, Sent};
use super::session::Session;
use crate::Log;
use crate::SimulatedBroker;

pub(super) struct Workload<'a> {
    pub(super) machine: SimulatedBroker,
    sessions: [Session; PLACES.len()],
    model: &'a mut Model,
    rng: &'a mut Rng,
}

impl<'a> Workload<'a> {
    pub(super) fn new(machine: SimulatedBroker, model: &'a mut Model, rng: &'a mut Rng) -> Self {
        let sessions = PLACES.map(|place| Session::new(place, &machine));
        Self { machine, sessions, model, rng }
    }

    pub(super) fn act(&mut self) {
        // The first places are the busy ones.
        let who = self.rng.usize(..PLACES.len()).min(self.rng.usize(..PLACES.len() + 2));
        self.sessions[who].set_time(self.machine.now);
        match self.rng.u8(..100) {
            ..14 => self.send(who, false),
            14..19 => (0..self.rng.u8(1..8)).for_each(|_| self.send(who, true)),
            19..27 => self.sessions[who].commit(self.model),
            27..29 => self.sessions[who].roll_back(self.model),
            29..55 => self.consume(who),
            55..58 => {
                let detach_reason = self.rng.choice([
                    DetachReason::Clean,
                    DetachReason::Unsure,
                    DetachReason::Lost,
                ]);
                self.sessions[who].reconnect(detach_reason.unwrap(), &self.machine, self.model);
            }
            58..60 => self.delete_durable(who),
            60 => self.drain(who),
            61..69 => self.collect(),
            69..88 => self.machine.step(Log::Journal),
            88..95 => self.machine.step(Log::Scratch),
            95.. => self.machine.wait(self.rng.u64(..300)),
        }
    }

    /// Has every client read what the broker has for it.
    pub(super) fn collect(&mut self) {
        for session in &mut self.sessions {
            session.set_time(self.machine.now);
            session.collect(self.model);
        }
    }

    /// Stops the broker cleanly, if its disk lets it.
    pub(super) fn stop(mut self) {
        for session in &mut self.sessions {
            session.reconnect(DetachReason::Unsure, &self.machine, self.model);
        }
        if self.machine.stop() {
            self.model.confirm_all();
        }
    }

    fn send(&mut self, who: usize, in_transaction: bool) {
        let (n, rng) = (self.model.sent.len(), &mut *self.rng);
        let to = rng.choice(["a", "a", "b", "t", "t"]).unwrap();
        let duplicate_id =
            (rng.u8(..6) == 0).then(|| format!("{to}{}", rng.usize(n / 20..n / 20 + 3)));
        let header = duplicate_id.as_ref().map(|id| format!("_AMQ_DUPL_ID:{id}\n"));
        let size = match rng.u16(..1000) {
            0 => 140_000,
            1..100 => rng.usize(..6000),
            _ => rng.usize(..600),
        };
        let body = format!("{n:06}").repeat(size / 6);
        let encoded = format!("SEND\nn:{n:06}\n{}\n{body}\0", header.unwrap_or_default()).into();
        let (persistent, priority) = (rng.u8(..4) > 0, rng.choice([4, 4, 4, 0, 9]).unwrap());
        self.model.sent.push(Sent { to, encoded, persistent, priority, duplicate_id });
        self.sessions[who].send(n, in_transaction, self.model);
    }

    fn consume(&mut self, who: usize) {
        if !self.subscribe(who) {
            return;
        }
        let (session, rng) = (&mut self.sessions[who], &mut *self.rng);
        session.collect(self.model);
        let may_fail = session.place.dead_letters().is_some();
        let forgotten = (rng.u8(..4) == 0).then(|| may_fail && rng.bool());
        for tag in session.held() {
            let outcome = match rng.u8(..12) {
                ..3 => continue,
                3 => Outcome::Released,
                4..7 if may_fail => Outcome::Failed,
                7 if may_fail => Outcome::Rejected { reason: None },
                _ => Outcome::Accepted,
            };
            session.settle(tag, outcome, forgotten, self.model);
        }
    }

    /// Tells whether the session now has its consumer.
    fn subscribe(&mut self, who: usize) -> bool {
        // Whether a new subscription gets what is sent but not yet committed is left open.
        let mut uncommitted = self.sessions.iter().flat_map(Session::uncommitted);
        let is_unclear = self.model.len(PLACES[who]).is_none()
            && uncommitted.any(|n| self.model.sent[*n].to == "t");
        if !self.sessions[who].is_consuming() && !is_unclear {
            self.sessions[who].subscribe(self.rng.usize(1..12), self.model);
        }
        self.sessions[who].is_consuming()
    }

    fn delete_durable(&mut self, who: usize) {
        if let Place::Durable(name) = PLACES[who]
            && self.model.len(PLACES[who]).is_some()
        {
            self.sessions[who].reconnect(DetachReason::Unsure, &self.machine, self.model);
            self.sessions[who].delete_durable(name, self.model);
        }
    }

    /// Empties a place, which shows that the running broker has lost nothing, persistent or not.
    fn drain(&mut self, who: usize) {
        if !self.subscribe(who) {
            return;
        }
        let (session, mut idle_rounds) = (&mut self.sessions[who], 0);
        session.roll_back(self.model);
        while self.model.len(session.place) > Some(0) && !self.machine.has_failed() {
            self.machine.round();
            session.set_time(self.machine.now);
            session.collect(self.model);
            idle_rounds += 1;
            for tag in session.held() {
                session.settle(tag, Outcome::Accepted, None, self.model);
                idle_rounds = 0;
            }
            let memory = &self.machine.router.memory;
            assert!(
                idle_rounds < PATIENCE,
                "{:?} has stalled or lost a message, with {} of {} bytes of memory held",
                session.place,
                memory.held(),
                memory.limit()
            );
        }
    }
}
