//! The names under which the network of brokers still calls the queue's general features.

use ferrymq_jms::{ConsumerId, Message};
use ferrymq_store::{DeliveryCounts, Position, Seq, StoredQueue};
use foldhash::HashMap;

use super::{Consumer, Demand, NewEntry, SelectorKey, State};
use crate::effects::Effects;
use crate::network::NodeIdPrefix;

pub(crate) type RemoteDemand = Demand;

impl State {
    pub(crate) fn open_outbox(
        &mut self,
        stored: Option<&StoredQueue<'_>>,
        epoch: u64,
        effects: &mut Effects,
    ) {
        self.open_strictly_ordered(stored, epoch, effects);
    }

    pub(crate) fn take_outbound(
        &mut self,
        id: ConsumerId,
        durable: Position,
        send: impl FnMut(Seq, DeliveryCounts, &Message),
    ) -> Option<Position> {
        self.take_in_order(id, durable, send)
    }

    pub(crate) fn outbox_extent(&self) -> (usize, Seq) {
        (self.depth(), self.end())
    }

    pub(crate) fn empty_outbox(&mut self, reason: &str, effects: &mut Effects) {
        self.dead_letter_all(reason, effects);
    }

    pub(crate) fn hand_over(
        &mut self,
        id: ConsumerId,
        to: &mut Self,
        effects: &mut Effects,
    ) -> u64 {
        self.transfer(id, to, effects)
    }

    pub(crate) fn appetites(&mut self) -> HashMap<SelectorKey, Demand> {
        self.demand()
    }
}

impl Consumer {
    pub(crate) fn into_proxy(self, home: NodeIdPrefix) -> Self {
        self.into_fallback(move |message| home.is_foreign(message.metadata().id))
    }
}

impl NewEntry {
    #[inline]
    pub(crate) fn relayed(message: Message, counts: DeliveryCounts) -> Self {
        Self::transferred(message, counts)
    }
}
