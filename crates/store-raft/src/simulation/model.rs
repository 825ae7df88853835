//! What the clients of the simulated group have been told, and the checks against it.

use std::collections::{BTreeMap, BTreeSet};

use ferrymq_net::HostPort;
use ferrymq_store::Seq;
use tokio::time::Instant;

use crate::types::NodeId;

#[derive(Default)]
pub(super) struct Model {
    /// The number of the next message, which is its sequence number too.
    pub(super) next_message: Seq,
    promised: Promised,
    /// The messages that a client has acknowledged, whether or not that was confirmed.
    acknowledged: BTreeSet<Seq>,
    /// When each leader's lease expires.
    leases: BTreeMap<HostPort, Instant>,
    /// Asks the leader to hand over, to this replica or to any.
    pub(super) resign_to: Option<Option<NodeId>>,
    /// Whether the clients have stopped.
    pub(super) is_idle: bool,
    pub(super) confirmations: usize,
    /// How many leaders have checked the journal.
    pub(super) checks: usize,
    pub(super) failure: Option<String>,
}

/// What every later leader must find.
#[derive(Clone, Default)]
pub(super) struct Promised {
    present: BTreeSet<Seq>,
    absent: BTreeSet<Seq>,
    /// All messages before this one had been sent when the promises were read.
    sent: Seq,
}

impl Model {
    pub(super) fn fail(&mut self, failure: String) {
        self.failure.get_or_insert(failure);
    }

    pub(super) fn promised(&self) -> Promised {
        Promised { sent: self.next_message, ..self.promised.clone() }
    }

    pub(super) fn acknowledge(&mut self, message: Seq) {
        self.acknowledged.insert(message);
    }

    pub(super) fn confirm(&mut self, sent: Vec<Seq>, acknowledged: Vec<Seq>) {
        self.promised.present.extend(sent);
        self.promised.absent.extend(acknowledged);
        self.confirmations += 1;
    }

    /// Checks what a new leader has found against what was promised before its session began. A
    /// leader delivers what it finds, so that is promised from then on.
    pub(super) fn check(&mut self, before: &Promised, found: &BTreeSet<Seq>) {
        let lost =
            before.present.difference(found).find(|message| !self.acknowledged.contains(message));
        if let Some(message) = lost {
            self.fail(format!("message {message} was confirmed, and is lost"));
        } else if let Some(message) = before.absent.intersection(found).next() {
            self.fail(format!("message {message} was gone, and has returned"));
        }
        self.promised.present.extend(found);
        self.promised.absent.extend((0..before.sent).filter(|message| !found.contains(message)));
        self.checks += 1;
    }

    pub(super) fn renew_lease(&mut self, leader: &HostPort, until: Instant) {
        let now = Instant::now();
        let other = self.leases.iter().find(|(other, expiry)| *other != leader && now < **expiry);
        if let Some((other, _)) = other.filter(|_| now < until) {
            self.fail(format!("{leader} and {other} both have the lease"));
        }
        self.leases.insert(leader.clone(), until);
    }

    pub(super) fn revoke_lease(&mut self, leader: &HostPort) {
        self.leases.remove(leader);
    }
}
