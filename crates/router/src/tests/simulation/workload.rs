//! Generates the seeded random client activity between a start and a crash.

use fastrand::Rng;
use ferrymq_jms::{DetachReason, Outcome};
use ferrymq_store::{MIN_ENCODED_AHEAD, SimulatedDisk};

use super::branches::{BranchModel, BranchWorkload};
use super::broker::{STALL_ROUNDS, Stage};
use super::client::SimulatedClient;
use super::delivery_rules::{RulesModel, RulesWorkload};
use super::frames;
use super::model::{Model, ModelQueue, QUEUES, SentMessage};
use crate::{Log, SimulatedBroker};

/// A running broker with one client for each of the model's queues.
pub(super) struct Workload<'a> {
    pub(super) broker: SimulatedBroker,
    clients: [SimulatedClient; QUEUES.len()],
    /// The disk of the journal.
    disk: SimulatedDisk,
    /// Whether the disk has been full since the last drain.
    was_disk_full: bool,
    model: &'a mut Model,
    rules: RulesWorkload<'a>,
    branches: BranchWorkload<'a>,
    rng: &'a mut Rng,
}

impl<'a> Workload<'a> {
    pub(super) fn new(
        broker: SimulatedBroker,
        disk: SimulatedDisk,
        model: &'a mut Model,
        rules_model: &'a mut RulesModel,
        branch_model: &'a mut BranchModel,
        rng: &'a mut Rng,
    ) -> Self {
        let clients = QUEUES.map(|queue| SimulatedClient::new(queue, &broker));
        let rules = RulesWorkload::new(&broker, rules_model, rng.fork());
        let branches = BranchWorkload::new(&broker, branch_model, rng.fork());
        Self { broker, clients, disk, was_disk_full: false, model, rules, branches, rng }
    }

    /// Performs one random action: a client command, some work of a log, or a wait.
    pub(super) fn act(&mut self) {
        let log = self.rng.choice([Log::Journal, Log::Journal, Log::Scratch]).unwrap();
        self.was_disk_full |= self.broker.router.resources.space(log).unwrap().is_full();
        match self.rng.u16(..400) {
            ..270 => self.run_command(),
            270..310 => self.broker.step(log),
            310..380 => self.broker.run_stage(log, self.rng.choice(Stage::ALL).unwrap()),
            380..394 => self.broker.wait(self.rng.u64(..300)),
            394..396 => self.overlap_with_write(),
            396.. => {
                self.end_disk_shortage();
                if self.rng.bool() {
                    let index = self.choose_client();
                    self.drain(index);
                } else {
                    self.rules.drain(&mut self.broker);
                }
            }
        }
    }

    /// Makes every client collect its events from the broker.
    pub(super) fn collect(&mut self) {
        for client in &mut self.clients {
            client.set_time(self.broker.now);
            client.collect(self.model);
        }
        self.rules.collect(self.broker.now);
        self.branches.collect(self.broker.now);
    }

    /// Stops the broker cleanly, unless a disk fault prevents that.
    pub(super) fn stop(mut self) {
        for client in &mut self.clients {
            client.reconnect(DetachReason::Unsure, &self.broker, self.model);
        }
        self.branches.disconnect();
        if self.broker.stop() {
            self.model.confirm_all();
            self.rules.model.confirm_all();
        }
    }

    /// Removes what could rightly stall a drain. Dead letters move only while the disk has space, and
    /// a transaction keeps in memory what was forced into it while the disk was full.
    fn end_disk_shortage(&mut self) {
        self.disk.lock().is_short = false;
        if std::mem::take(&mut self.was_disk_full) {
            for client in &mut self.clients {
                client.set_time(self.broker.now);
                client.commit(self.model);
            }
        }
    }

    /// Returns the index of a random client. It favours the first queues, which are thus the busiest.
    fn choose_client(&mut self) -> usize {
        let index = self.rng.usize(..QUEUES.len()).min(self.rng.usize(..QUEUES.len() + 2));
        self.clients[index].set_time(self.broker.now);
        index
    }

    /// Makes a random client give a command, during which no log does any work.
    fn run_command(&mut self) {
        let index = self.choose_client();
        match self.rng.u8(..130) {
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
            60..70 => self.collect(),
            70..110 => self.rules.run_command(&self.broker),
            110.. => self.branches.run_command(&self.broker),
        }
    }

    /// Stages so much during a write that the next batch is encoded ahead, and at times so much that
    /// further batches wait behind that one.
    fn overlap_with_write(&mut self) {
        let index = self.choose_client();
        self.send(index, false);
        self.run_in_both_logs(Stage::Prepare);
        for _ in 0..self.rng.u8(1..5) {
            (0..self.rng.u8(..8)).for_each(|_| self.run_command());
            let size = self.rng.usize(MIN_ENCODED_AHEAD..5 * MIN_ENCODED_AHEAD / 2);
            let (index, in_transaction) = (self.choose_client(), self.rng.u8(..8) == 0);
            self.send_sized(index, in_transaction, size);
            if self.rng.u8(..3) == 0 {
                self.run_in_both_logs(Stage::EncodeAhead);
            }
        }
        self.run_in_both_logs(Stage::EncodeAhead);
    }

    fn run_in_both_logs(&mut self, stage: Stage) {
        Log::BOTH.into_iter().for_each(|log| self.broker.run_stage(log, stage));
    }

    fn send(&mut self, index: usize, in_transaction: bool) {
        let size = frames::body_size(self.rng);
        self.send_sized(index, in_transaction, size);
    }

    fn send_sized(&mut self, index: usize, in_transaction: bool, size: usize) {
        let (n, rng) = (self.model.sent.len(), &mut *self.rng);
        let to = rng.choice(["a", "a", "b", "a,b", "t", "t"]).unwrap();
        // The model keeps one duplicate id for a message, and `a,b` would have one for each queue.
        let duplicate_id = (to != "a,b" && rng.u8(..6) == 0)
            .then(|| format!("{to}{}", rng.usize(n / 20..n / 20 + 3)));
        let header = duplicate_id.as_ref().map(|id| format!("_AMQ_DUPL_ID:{id}\n"));
        let encoded = frames::encode(n, &header.unwrap_or_default(), size);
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
        // A full journal refuses a new durable subscription, and no other consumer.
        let is_refused = matches!(QUEUES[index], ModelQueue::Durable(_))
            && self.model.len(QUEUES[index]).is_none()
            && self.broker.router.resources.space(Log::Journal).unwrap().is_full();
        if !self.clients[index].is_consuming() && !is_unclear && !is_refused {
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
