//! Generates the seeded random client activity between a start and a crash.

use fastrand::Rng;
use ferrymq_jms::{DetachReason, Outcome};

use super::broker::STALL_ROUNDS;
use super::client::SimulatedClient;
use super::model::{Model, ModelQueue, QUEUES, SentMessage};
use crate::{Log, SimulatedBroker};

/// A running broker with one client for each of the model's queues.
pub(super) struct Workload<'a> {
    pub(super) broker: SimulatedBroker,
    clients: [SimulatedClient; QUEUES.len()],
    model: &'a mut Model,
    rng: &'a mut Rng,
}

impl<'a> Workload<'a> {
    pub(super) fn new(broker: SimulatedBroker, model: &'a mut Model, rng: &'a mut Rng) -> Self {
        let clients = QUEUES.map(|queue| SimulatedClient::new(queue, &broker));
        Self { broker, clients, model, rng }
    }

    /// Performs one random action: a client command, a log step or a wait.
    pub(super) fn act(&mut self) {
        // The choice favours the first queues, so that they are the busiest.
        let index = self.rng.usize(..QUEUES.len()).min(self.rng.usize(..QUEUES.len() + 2));
        self.clients[index].set_time(self.broker.now);
        match self.rng.u8(..100) {
            ..14 => self.send(index, false),
            14..19 => (0..self.rng.u8(1..8)).for_each(|_| self.send(index, true)),
            19..27 => self.clients[index].commit(self.model),
            27..29 => self.clients[index].roll_back(self.model),
            29..55 => self.consume(index),
            55..58 => {
                let detach_reason = self.rng.choice([
                    DetachReason::Clean,
                    DetachReason::Unsure,
                    DetachReason::Lost,
                ]);
                self.clients[index].reconnect(detach_reason.unwrap(), &self.broker, self.model);
            }
            58..60 => self.delete_durable(index),
            60 => self.drain(index),
            61..69 => self.collect(),
            69..88 => self.broker.step(Log::Journal),
            88..95 => self.broker.step(Log::Scratch),
            95.. => self.broker.wait(self.rng.u64(..300)),
        }
    }

    /// Makes every client collect its events from the broker.
    pub(super) fn collect(&mut self) {
        for client in &mut self.clients {
            client.set_time(self.broker.now);
            client.collect(self.model);
        }
    }

    /// Stops the broker cleanly, unless a disk fault prevents that.
    pub(super) fn stop(mut self) {
        for client in &mut self.clients {
            client.reconnect(DetachReason::Unsure, &self.broker, self.model);
        }
        if self.broker.stop() {
            self.model.confirm_all();
        }
    }

    fn send(&mut self, index: usize, in_transaction: bool) {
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
        self.model.sent.push(SentMessage { to, encoded, persistent, priority, duplicate_id });
        self.clients[index].send(n, in_transaction, self.model);
    }

    fn consume(&mut self, index: usize) {
        if !self.subscribe(index) {
            return;
        }
        let (client, rng) = (&mut self.clients[index], &mut *self.rng);
        client.collect(self.model);
        let may_fail = client.queue.dlq().is_some();
        let fail_on_rollback = (rng.u8(..4) == 0).then(|| may_fail && rng.bool());
        for tag in client.unacked() {
            let outcome = match rng.u8(..12) {
                ..3 => continue,
                3 => Outcome::Released,
                4..7 if may_fail => Outcome::Failed,
                7 if may_fail => Outcome::Rejected { reason: None },
                _ => Outcome::Accepted,
            };
            client.settle(tag, outcome, fail_on_rollback, self.model);
        }
    }

    /// Subscribes the client if possible, and returns whether it now has a consumer.
    fn subscribe(&mut self, index: usize) -> bool {
        // It is unspecified whether a new subscription gets messages that were sent but not yet
        // committed, so the workload avoids that case.
        let mut uncommitted = self.clients.iter().flat_map(SimulatedClient::uncommitted);
        let is_unclear = self.model.len(QUEUES[index]).is_none()
            && uncommitted.any(|n| self.model.sent[*n].to == "t");
        if !self.clients[index].is_consuming() && !is_unclear {
            self.clients[index].subscribe(self.rng.usize(1..12), self.model);
        }
        self.clients[index].is_consuming()
    }

    fn delete_durable(&mut self, index: usize) {
        if let ModelQueue::Durable(name) = QUEUES[index]
            && self.model.len(QUEUES[index]).is_some()
        {
            self.clients[index].reconnect(DetachReason::Unsure, &self.broker, self.model);
            self.clients[index].delete_durable(name, self.model);
        }
    }

    /// Empties a queue, which shows that the running broker has lost no message, persistent or not.
    fn drain(&mut self, index: usize) {
        if !self.subscribe(index) {
            return;
        }
        let (client, mut idle_rounds) = (&mut self.clients[index], 0);
        client.roll_back(self.model);
        while self.model.len(client.queue) > Some(0) && !self.broker.has_failed() {
            self.broker.round();
            client.set_time(self.broker.now);
            client.collect(self.model);
            idle_rounds += 1;
            for tag in client.unacked() {
                client.settle(tag, Outcome::Accepted, None, self.model);
                idle_rounds = 0;
            }
            let memory = self.broker.router.memory();
            assert!(
                idle_rounds < STALL_ROUNDS,
                "{:?} has stalled or lost a message, with {} of {} bytes of memory held",
                client.queue,
                memory.used(),
                memory.limit()
            );
        }
    }
}
