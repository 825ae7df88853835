//! The journal's record that its messages are protected by logins.
//!
//! Users live in a file of their own, which a restore or a failover can leave behind. The marker
//! travels with the messages, so that a broker can tell that its users are missing.

use parking_lot::Mutex;

use super::Router;
use super::disk::Log;
use super::effects::Effects;
use ferrymq_store::{Definition, QueueId, QueueOp};
use ferrymq_system::clock::Now;

/// The id under which the journal holds the marker, if it holds one.
#[derive(Default)]
pub(super) struct UsersMarker(Mutex<Option<QueueId>>);

impl UsersMarker {
    pub(super) fn restore(&self, id: QueueId) {
        *self.0.lock() = Some(id);
    }
}

impl Router {
    /// Returns whether the journal says that a broker with users has served it.
    pub fn has_had_users(&self) -> bool {
        self.users_marker.0.lock().is_some()
    }

    /// Sets or clears the marker, and returns once that change is durable.
    pub async fn record_users(&self, has_users: bool) {
        if self.disk.is_none() {
            return;
        }
        let mut effects = Effects::new(Now::read());
        {
            let mut marker = self.users_marker.0.lock();
            if has_users {
                // Repeating the definition makes this call wait for a concurrent one's write.
                let id = *marker.get_or_insert_with(|| self.ids.add(1));
                effects.note(Log::Journal, QueueOp::Define(id, Definition::HasUsers.into()));
            } else if let Some(id) = marker.take() {
                effects.note(Log::Journal, QueueOp::Delete(id));
            }
            self.stage(&mut effects);
        }
        self.written(&effects).await;
    }
}
