//! A queue's part in a network of brokers: what its consumers could take from other nodes, and the
//! proxies that stand for consumers there.

use std::collections::VecDeque;

use ferrymq_jms::{Access, ConsumerId, Flow, Message, Selector, SelectorInput};
use foldhash::HashMap;

use super::State;
use super::consumer::{Attention, Consumer};
use super::entry::{Entry, NewEntry};
use crate::disk::Log;
use crate::effects::{Effects, Source};
use crate::network::{NodeIdPrefix, selector_key};
use ferrymq_store::{DeliveryCounts, QueueOp};

/// Tells apart selectors that may choose different messages.
pub(crate) type SelectorKey = Option<(Box<str>, bool)>;

#[derive(Default)]
pub(super) struct FederationState {
    /// Whether it holds what is on its way to another node.
    pub(super) is_outbox: bool,
    pub(super) proxies: Vec<ConsumerId>,
    /// Those of them that have room. They get what the consumers here leave.
    pub(super) hungry: VecDeque<ConsumerId>,
    /// Whether a consumer came or went since the proxies last learned what to leave alone.
    has_changed: bool,
    /// Whether the links have yet to look at it since they were last told to.
    is_reported: bool,
    /// Whether it had consumers when they last looked.
    was_wanted: bool,
}

/// What makes a consumer stand for those on another node.
pub(super) struct Proxy {
    home: NodeIdPrefix,
    /// The selectors of the consumers here. A message from another node that one of them would
    /// take does not move on, so none goes back and forth.
    spared_for: Vec<Option<Selector>>,
}

/// What the consumers with one selector could take from other nodes.
#[derive(Default)]
pub(crate) struct RemoteDemand {
    /// How many messages they have room for, and find none here.
    pub room: usize,
    /// How many they have ever settled.
    pub settled: u64,
    /// How many wait here that they have no room for.
    pub waiting: usize,
}

impl FederationState {
    pub(super) fn note_arrival(&mut self, consumer: &Consumer) {
        self.proxies.extend(consumer.proxy.as_ref().map(|_| consumer.id));
        self.has_changed = true;
    }

    pub(super) fn note_departure(&mut self, id: ConsumerId) {
        self.proxies.retain(|other| *other != id);
        self.hungry.retain(|other| *other != id);
        self.has_changed = true;
    }

    pub(super) fn close(&mut self) {
        (self.proxies, self.hungry, self.is_reported) = Default::default();
    }
}

impl Proxy {
    pub(super) fn is_picky(&self) -> bool {
        !self.spared_for.is_empty()
    }

    pub(super) fn spares(&self, entry: &Entry) -> bool {
        let Some(message) = &entry.message else { return false };
        let redeliveries = entry.attempts.redeliveries.into();
        let selects = |it: &Selector| it.matches(&SelectorInput::new(message, redeliveries));
        self.home.is_foreign(message.metadata().id)
            && self.spared_for.iter().any(|selector| selector.as_ref().is_none_or(selects))
    }
}

impl Consumer {
    pub(crate) fn into_proxy(mut self, home: NodeIdPrefix) -> Self {
        self.proxy = Some(Box::new(Proxy { home, spared_for: Vec::new() }));
        self
    }

    fn takes_here(&self) -> bool {
        !self.parted && self.proxy.is_none() && self.access != Access::Browse
    }

    fn selector_key(&self) -> SelectorKey {
        self.selector.as_ref().map(selector_key)
    }

    /// How many more messages it would take now.
    pub(super) fn room(&self) -> usize {
        let within_window = match self.flow {
            Flow::Window { messages, .. } => {
                messages.saturating_sub(self.held.len() + self.outbox.len())
            }
            Flow::Credit => usize::MAX,
        };
        within_window.min(self.credit.saturating_sub(self.outbox.len()))
    }
}

impl State {
    /// Whether the links must be told to look at it, which they then are.
    pub(crate) fn take_news(&mut self, is_subscription: bool) -> bool {
        let FederationState { is_outbox, proxies, is_reported, was_wanted, .. } = &mut self.abroad;
        let matters = is_subscription || *was_wanted || self.attached > proxies.len();
        matters && !*is_outbox && !std::mem::replace(is_reported, true)
    }

    pub(crate) fn appetites(&mut self) -> HashMap<SelectorKey, RemoteDemand> {
        let mut appetites = HashMap::<_, RemoteDemand>::default();
        let is_served = |it: &&Consumer| self.exclusive.front().is_none_or(|only| *only == it.id);
        for consumer in self.consumers.values().filter(|it| it.takes_here()).filter(is_served) {
            let appetite = appetites.entry(consumer.selector_key()).or_default();
            appetite.settled += consumer.next_tag - consumer.held.len() as u64;
            let is_looking = self.unfinished || self.paging.is_awaited_by(consumer.id);
            let room = match consumer.has_room() {
                true if !is_looking => consumer.room(),
                // One that polls has credit only for a moment, too short to fetch anything.
                _ => usize::from(
                    consumer.credit == 0 && consumer.held.is_empty() && self.backlog.is_empty(),
                ),
            };
            appetite.room = appetite.room.saturating_add(room);
            appetite.waiting = if appetite.room > 0 { 0 } else { self.backlog.len() };
        }
        (self.abroad.is_reported, self.abroad.was_wanted) = (false, !appetites.is_empty());
        appetites
    }

    /// Gives the proxies what the consumers here have left.
    pub(super) fn serve_proxies(&mut self, effort: &mut usize, effects: &mut Effects) {
        if std::mem::take(&mut self.abroad.has_changed) {
            self.brief_proxies();
        }
        std::mem::swap(&mut self.hungry, &mut self.abroad.hungry);
        self.go_round(effort, effects);
        std::mem::swap(&mut self.hungry, &mut self.abroad.hungry);
    }

    /// Moves what was dispatched to a proxy into its node's outbox, and counts it. The caller
    /// stages both halves as one record.
    pub(crate) fn hand_over(
        &mut self,
        id: ConsumerId,
        to: &mut Self,
        effects: &mut Effects,
    ) -> u64 {
        let Some(proxy) = self.consumers.get_mut(&id) else { return 0 };
        let (mut expired, mut moved) = (Vec::new(), Vec::with_capacity(proxy.outbox.len()));
        for (seq, entry) in proxy.outbox.drain(..) {
            if entry.is_expired(effects.now.wall) { &mut expired } else { &mut moved }
                .push((seq, entry));
        }
        proxy.credit = proxy.credit.saturating_sub(moved.len());
        (proxy.outbox_bytes, proxy.signalled, proxy.attention) = (0, false, Attention::Present);
        proxy.next_tag += moved.len() as u64;
        self.books.tally.delivered += moved.len() as u64;
        self.books.tally.acknowledged += moved.len() as u64;
        for (seq, entry) in &moved {
            // Part of a transaction must not leave before all of it is durable.
            let gate = self.gates.holding_back(*seq);
            gate.into_iter().for_each(|position| effects.depend_on(position));
            let source = match (entry.home, &entry.message) {
                (None | Some(Log::Scratch), Some(message)) => Source::Memory(message),
                _ => Source::Stashed(self.id, *seq),
            };
            let persistent = entry.home == Some(Log::Journal);
            if gate.is_some() {
                to.hold_back_until_durable();
            }
            to.post_entry(entry.clone(), source, persistent, effects);
        }
        for (seq, entry) in &moved {
            self.discard(*seq, entry, effects);
            self.release_claim(entry.group);
        }
        for (seq, entry) in expired {
            self.release_claim(entry.group);
            self.expire(seq, entry, effects);
        }
        self.line_up(id);
        moved.len() as u64
    }

    /// Takes a message from another node. If it is persistent, a crash would have it sent again,
    /// so no consumer sees it until it is durable.
    pub(crate) fn push_relayed(&mut self, new_entry: &NewEntry, effects: &mut Effects) {
        if self.abroad.is_outbox || self.is_closed() {
            return;
        } else if new_entry.persistent {
            self.hold_back_until_durable();
        }
        let (seq, attempts) = (self.next_seq, new_entry.entry.attempts);
        self.push(new_entry, effects);
        if attempts != DeliveryCounts::default() && self.durable && new_entry.persistent {
            effects.note(Log::Journal, QueueOp::Attempt(self.id, seq, attempts));
        }
    }

    fn brief_proxies(&mut self) {
        let locals = self.consumers.values().filter(|it| it.takes_here());
        let mut selectors: Vec<_> = locals.map(|it| it.selector.clone()).collect();
        selectors
            .sort_by(|a, b| a.as_ref().map(Selector::text).cmp(&b.as_ref().map(Selector::text)));
        selectors.dedup();
        for id in &self.abroad.proxies {
            let proxy = self.consumers.get_mut(id).and_then(|it| it.proxy.as_mut());
            if let Some(proxy) = proxy.filter(|it| it.spared_for != selectors) {
                proxy.spared_for.clone_from(&selectors);
                self.backlog.forget(*id);
            }
        }
    }
}

impl NewEntry {
    /// A message from another node, which has checked its duplicate id, with its history there.
    #[inline]
    pub(crate) fn relayed(message: Message, mut attempts: DeliveryCounts) -> Self {
        let mut new_entry = Self::new(message);
        attempts.failures = attempts.failures.min(DeliveryCounts::DEAD_LETTER_PENDING.failures - 1);
        new_entry.deliver_at.take_if(|_| attempts != DeliveryCounts::default());
        (new_entry.entry.attempts, new_entry.duplicate_id) = (attempts, None);
        new_entry
    }
}
