//! A bridge's sends wait for room in a full queue, where another client's would be refused.
//!
//! A refusal would make the bridge reconnect, and some brokers drop a message that they have had to
//! redeliver too often.

use std::sync::Arc;

use ferrymq_jms::{Address, Condition, IncomingMessage, Message, Metadata, Refusal, SelectorInput};

use super::ClientSession;

/// Whether the queues at an address can take a bridge's message.
pub(super) enum Room {
    Enough,
    NotYet,
    /// The message alone is larger than the limit of one of them.
    Never(Refusal),
}

impl ClientSession {
    /// Any other client has [`Room::Enough`] here, and its sends are checked as they are posted.
    #[inline]
    pub(super) fn room_for(&mut self, to: &Address, incoming: &IncomingMessage) -> Room {
        if self.is_bridge && self.fatal.is_none() {
            self.find_room(to, incoming)
        } else {
            Room::Enough
        }
    }

    fn find_room(&mut self, to: &Address, incoming: &IncomingMessage) -> Room {
        for target in to.targets() {
            // One that cannot be routed is refused at once.
            let Ok(route) = self.routes.get(&self.router, target, &mut self.effects) else { break };
            for queue in route.queues.iter().filter(|queue| queue.lock().is_bounded()) {
                // The queue must count the messages that came before this one.
                self.post();
                let (size, destination) = (incoming.encoded.len(), target.destination.clone());
                let metadata =
                    Metadata { id: self.last_id(), arrived: self.effects.now.wall, destination };
                let message = Message::new(incoming.clone(), metadata, Arc::new(()));
                if !route.admits(queue, &SelectorInput::new(&message, 0), &self.identities) {
                    continue;
                }
                let state = queue.lock();
                match state.check_room(queue, 1, size) {
                    Ok(()) => {}
                    Err(_) if state.could_hold(size) => return Room::NotYet,
                    Err(why) => return Room::Never(Condition::TooLarge.because(why.reason)),
                }
            }
        }
        Room::Enough
    }
}
