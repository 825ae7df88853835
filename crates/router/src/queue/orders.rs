//! What an operator does to a queue.

use ferrymq_jms::Access;

use super::State;
use crate::disk::Log;
use crate::effects::Effects;
use ferrymq_store::{AdminFlags, QueueOp};

impl State {
    pub(crate) fn orders(&self) -> AdminFlags {
        self.orders
    }

    pub(crate) fn set_admin_flags(&mut self, orders: AdminFlags, effects: &mut Effects) {
        if self.is_closed() {
            return;
        }
        self.orders = orders;
        if orders.paused {
            self.recall_all(effects);
        }
        if self.durable {
            self.define(effects);
            effects.note(Log::Journal, QueueOp::Order(self.id, orders));
        }
    }

    /// Takes back all that is set aside for consumers and has not reached them.
    fn recall_all(&mut self, effects: &mut Effects) {
        let takers = self.consumers.values().filter(|it| it.access != Access::Browse);
        for id in takers.filter(|it| !it.outbox.is_empty()).map(|it| it.id).collect::<Vec<_>>() {
            self.recall(id, 0, effects);
            self.line_up(id);
        }
    }
}
