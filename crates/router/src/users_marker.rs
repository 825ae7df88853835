//! The journal's record that its messages are protected by logins.
//!
//! Users live in a file of their own, which a restore or a failover can leave behind. The marker
//! travels with the messages, so that a broker can tell that its users are missing.

use ferrymq_store::{Definition, QueueId, QueueOp};
use ferrymq_system::clock::Now;
use parking_lot::Mutex;

use crate::counters::Ids;
use crate::disk::{Disk, Log};
use crate::effects::Effects;

/// The id under which the journal holds the marker, if it holds one.
#[derive(Default)]
pub(crate) struct UsersMarker(Mutex<Option<QueueId>>);

impl UsersMarker {
    pub(crate) fn restore(&self, id: QueueId) {
        *self.0.lock() = Some(id);
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Sets or clears the marker, and returns once that change is durable.
    pub(crate) async fn set(&self, has_users: bool, ids: &Ids, disk: &Disk) {
        if !disk.exists() {
            return;
        }
        let mut effects = Effects::new(Now::read());
        {
            let mut marker = self.0.lock();
            if has_users {
                // Repeating the definition makes this call wait for a concurrent call's write.
                let id = *marker.get_or_insert_with(|| ids.next());
                effects.record(Log::Journal, QueueOp::Define(id, Definition::HasUsers.into()));
            } else if let Some(id) = marker.take() {
                effects.record(Log::Journal, QueueOp::Delete(id));
            }
            disk.stage(&mut effects);
        }
        disk.written(&effects).await;
    }
}
