//! From the backlog to consumers.

use std::mem::replace;

use ferrymq_jms::{Access, Condition, ConsumerId, Delivery, DetachReason, Event, Refusal};

use super::State;
use super::backlog::{QueuePosition, earlier};
use super::consumer::{Attention, Consumer, Unacked};
use super::entry::{Entry, GroupId};
use super::paging::Paging;
use crate::disk::Log;
use crate::effects::Effects;
use ferrymq_store::{Position, Seq};

/// How many messages one dispatch passes over before it lets others have the lock.
pub(super) const EFFORT: usize = 8192;

/// What came of a [`State::take`].
#[derive(Default)]
pub(crate) struct Taken {
    pub bytes: usize,
    /// More can be taken once this is durable. Until then, the consumer is not signalled.
    pub(crate) held_back: Option<Position>,
}

impl State {
    pub(crate) fn attach(&mut self, consumer: Consumer) -> Result<(), Refusal> {
        if let Some(gone) = &self.closed {
            return Err(gone.clone());
        }
        let private = |it: &Consumer| it.access == Access::Private;
        let is_taken = self.exclusive.front().is_some_and(|id| private(&self.consumers[id]));
        let has_rivals = self.attached > self.abroad.proxies.len() && consumer.proxy.is_none();
        if has_rivals && (!self.shared || is_taken || private(&consumer)) {
            return Err(Condition::Locked.because("another consumer has it, and it is not shared"));
        }
        let id = consumer.id;
        if matches!(consumer.access, Access::Exclusive | Access::Private) {
            self.exclusive.push_back(id);
        }
        self.abroad.note_arrival(&consumer);
        self.consumers.insert(id, consumer);
        self.attached += 1;
        self.line_up(id);
        Ok(())
    }

    pub(crate) fn grant(
        &mut self,
        id: ConsumerId,
        credit: u32,
        drain: bool,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.consumers.get_mut(&id).filter(|it| !it.parted) else { return };
        consumer.credit = credit as usize;
        self.recall(id, credit as usize, effects);
        self.draining.retain(|other| *other != id);
        self.draining.extend(drain.then_some(id));
        self.line_up(id);
    }

    /// Hands a consumer's connection what was dispatched to it.
    pub(crate) fn take(
        &mut self,
        id: ConsumerId,
        durable: Position,
        events: &mut Vec<Event>,
        effects: &mut Effects,
    ) -> Taken {
        let mut taken = Taken::default();
        let Some(consumer) = self.consumers.get_mut(&id) else { return taken };
        let was_away = replace(&mut consumer.attention, Attention::Present) == Attention::Away;
        // Every change ends with a dispatch, so an empty outbox means that nothing is to be had.
        if consumer.outbox.is_empty()
            && !was_away
            && self.draining.contains(&id)
            && !self.unfinished
            && !self.paging.is_awaited_by(id)
        {
            self.draining.retain(|other| *other != id);
            consumer.credit = 0;
            events.push(Event::Drained(id));
        }
        self.gates.open(durable);
        let mut expired = Vec::new();
        while let Some((seq, entry)) = consumer.outbox.pop_front_if(|(seq, _)| {
            taken.held_back = self.gates.holding_back(*seq);
            taken.held_back.is_none()
        }) {
            consumer.outbox_bytes -= entry.size();
            if !entry.is_expired(effects.now.wall) {
                taken.bytes += entry.size();
                if consumer.access != Access::Browse {
                    self.books.tally.delivered += 1;
                    self.books.tally.redelivered += u64::from(entry.attempts.redeliveries > 0);
                }
                events.push(Event::Delivery(deliver(consumer, seq, entry, &self.paging)));
            } else if consumer.access != Access::Browse {
                expired.push((seq, entry));
            }
        }
        consumer.signalled = taken.held_back.is_some();
        for (seq, entry) in expired {
            self.release_claim(entry.group);
            self.expire(seq, entry, effects);
        }
        self.line_up(id);
        taken
    }

    /// Gives out messages in turn, to the consumers that have room.
    pub(crate) fn dispatch(&mut self, effects: &mut Effects) {
        let mut effort = EFFORT;
        self.backlog.take_stirred();
        loop {
            self.paging.wanted.clear();
            self.go_round(&mut effort, effects);
            if !self.abroad.proxies.is_empty() {
                self.serve_proxies(&mut effort, effects);
            }
            // A group that resumed may have something for a consumer that was passed.
            if !self.backlog.take_stirred() {
                break;
            }
        }
        self.unfinished = effort == 0;
        for id in
            self.draining.iter().filter(|id| !self.unfinished && !self.paging.is_awaited_by(**id))
        {
            self.consumers.get_mut(id).expect("it drains").signal(effects);
        }
    }

    /// Removes the consumer, if it is on another connection than that of `successor`.
    pub(crate) fn take_over(&mut self, successor: &Consumer, effects: &mut Effects) {
        let holder = self.consumers.values_mut().find(|it| !it.parted && !it.is_beside(successor));
        let Some(holder) = holder else { return };
        let id = holder.id;
        holder.signal_cancellation(effects);
        self.detach(id, DetachReason::Unsure, false, effects);
        self.ousted.push(id);
    }

    /// Why a consumer was cancelled, if it was.
    pub(crate) fn cancellation(&mut self, id: ConsumerId) -> Option<Refusal> {
        let ousted = self.ousted.extract_if(.., |other| *other == id).next();
        let why = "another connection with this client id has taken the subscription over";
        self.closed.clone().or(ousted.map(|_| Condition::TakenOver.because(why)))
    }

    /// Puts a consumer in line, if it has room.
    pub(super) fn line_up(&mut self, id: ConsumerId) {
        if let Some(consumer) = self.consumers.get_mut(&id)
            && !consumer.hungry
            && consumer.has_room()
        {
            consumer.hungry = true;
            let is_here = consumer.proxy.is_none();
            if is_here { &mut self.hungry } else { &mut self.abroad.hungry }.push_back(id);
        }
    }

    /// Takes back all but the first `keep` messages of a consumer's outbox.
    pub(super) fn recall(&mut self, id: ConsumerId, keep: usize, effects: &mut Effects) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let recalled = consumer.outbox.split_off(keep.min(consumer.outbox.len()));
        consumer.outbox_bytes -= recalled.iter().map(|(_, entry)| entry.size()).sum::<usize>();
        let is_browser = consumer.access == Access::Browse;
        for (seq, entry) in recalled {
            if is_browser {
                self.backlog.unsee(id, QueuePosition::new(entry.priority, seq));
            } else {
                self.release_claim(entry.group);
                self.requeue(seq, entry, effects);
            }
        }
    }

    pub(super) fn go_round(&mut self, effort: &mut usize, effects: &mut Effects) {
        // Those that found nothing keep their turn.
        let mut passed = Vec::new();
        while !self.backlog.is_empty()
            && *effort > 0
            && let Some(id) = self.hungry.pop_front()
        {
            let Some(consumer) = self.consumers.get_mut(&id) else { continue };
            let was_served = match consumer.access {
                _ if !consumer.has_room() => {
                    consumer.hungry = false;
                    continue;
                }
                Access::Browse => self.show_next(id, effort, effects),
                _ if self.orders.paused => None,
                _ => self.serve_plain(id, effects).or_else(|| self.serve_next(id, effort, effects)),
            };
            if was_served.is_some() || *effort == 0 {
                self.hungry.push_back(id);
            } else {
                passed.push(id);
            }
        }
        passed.into_iter().rev().for_each(|id| self.hungry.push_front(id));
    }

    /// The usual case of [`Self::serve_next`], in which neither consumer nor message is particular.
    /// With nobody else in line, it gives all that the consumer has room for.
    fn serve_plain(&mut self, id: ConsumerId, effects: &mut Effects) -> Option<()> {
        let is_plain = |it: &&mut Consumer| !it.is_picky() && it.owed.is_empty();
        let may_have = self.exclusive.front().is_none_or(|exclusive| *exclusive == id);
        let consumer = self.consumers.get_mut(&id).filter(|it| may_have && is_plain(it))?;
        let (mut served, mut last_stored) = (None, None);
        while let Some((seq, entry)) = self.backlog.pop_plain(effects.now.wall) {
            last_stored = last_stored.max((entry.home == Some(Log::Journal)).then_some(seq));
            consumer.assign(seq, entry, effects);
            served = Some(());
            if !self.hungry.is_empty() || !consumer.has_room() {
                break;
            }
        }
        if let Some(seq) = last_stored {
            self.advance_mark(seq, effects);
        }
        served
    }

    /// Gives a consumer its next message, if there is one in memory.
    fn serve_next(
        &mut self,
        id: ConsumerId,
        effort: &mut usize,
        effects: &mut Effects,
    ) -> Option<()> {
        loop {
            let consumer = self.consumers.get_mut(&id)?;
            let is_picky = consumer.is_picky();
            let offered = match self.exclusive.front() {
                Some(exclusive) if *exclusive != id => None,
                _ if is_picky => {
                    self.backlog.search(id, effort, |seq, entry| consumer.wants(seq, entry))
                }
                _ => self.backlog.first(),
            };
            let owed = consumer.owed.first_key_value().map(|(place, _)| *place);
            let place = earlier(owed, offered).filter(|_| *effort > 0)?;
            let group = self.backlog.resident(place).map(|entry| entry.group);
            if group.is_none() && self.backlog.contains(place) {
                self.paging.wanted.push((id, place));
                return None;
            }
            let owed_by =
                owed.filter(|owed| *owed == place).and_then(|_| consumer.owed.remove(&place));
            let taker = match group {
                Some(None) => Some(id),
                Some(Some(group)) => self.claim(group, place, id),
                // It was owed, and has since expired or been replaced.
                None => None,
            };
            self.release_claim(owed_by);
            match (taker, group.flatten()) {
                (Some(owner), Some(group)) if owner != id => {
                    self.pass_on(place, group, owner, is_picky, effects);
                }
                (Some(_), _) if self.give(place, id, effects) => return Some(()),
                _ => {}
            }
            *effort -= 1;
        }
    }

    /// Passes a message to its group's owner. One that was found `out_of_turn` may have others of
    /// its group before it, which the owner must come to first.
    fn pass_on(
        &mut self,
        place: QueuePosition,
        group: GroupId,
        owner: ConsumerId,
        out_of_turn: bool,
        effects: &mut Effects,
    ) {
        let consumer = self.consumers.get_mut(&owner).expect("it owns the group");
        if consumer.has_room() && consumer.owed.is_empty() && !out_of_turn {
            self.give(place, owner, effects);
        } else {
            consumer.owed.insert(place, group);
            self.backlog.park(place);
        }
    }

    /// Moves a message to a consumer's outbox. False if it turns out to have expired.
    fn give(&mut self, place: QueuePosition, to: ConsumerId, effects: &mut Effects) -> bool {
        let (seq, entry) = (place.seq(), self.backlog.remove(place).expect("it was just found"));
        if entry.is_expired(effects.now.wall) {
            self.release_claim(entry.group);
            self.expire(seq, entry, effects);
            return false;
        } else if entry.home == Some(Log::Journal) {
            self.advance_mark(seq, effects);
        }
        self.consumers.get_mut(&to).expect("it has room").assign(seq, entry, effects);
        true
    }

    /// Gives a browser a copy of its next message, if there is one in memory.
    fn show_next(
        &mut self,
        id: ConsumerId,
        effort: &mut usize,
        effects: &mut Effects,
    ) -> Option<()> {
        let browser = self.consumers.get_mut(&id)?;
        while *effort > 0 {
            let place = self.backlog.browse(id)?;
            let Some(entry) = self.backlog.resident(place) else {
                self.paging.wanted.push((id, place));
                break;
            };
            if browser.wants(place.seq(), entry) {
                browser.assign(place.seq(), entry.clone(), effects);
                return Some(());
            }
            *effort -= 1;
        }
        None
    }
}

fn deliver(consumer: &mut Consumer, seq: Seq, mut entry: Entry, paging: &Paging) -> Delivery {
    let message = entry.message.clone().expect("only what is in memory is dispatched");
    let (tag, redeliveries) = (consumer.next_tag, entry.attempts.redeliveries.into());
    consumer.next_tag += 1;
    consumer.credit = consumer.credit.saturating_sub(1);
    if consumer.access != Access::Browse {
        paging.evict_delivered(&mut entry);
        consumer.held_bytes += entry.size();
        consumer.held.insert(tag, Unacked { seq, id: message.metadata().id, entry });
    }
    Delivery { consumer: consumer.id, tag, redeliveries, message }
}
