//! A session's claim to the id that its client has chosen, and the history of its sends.

use std::sync::Arc;

use ferrymq_jms::{ConnectionClaim, Refusal, SendId, Xid};
use ferrymq_store::key_hash;
use xxhash_rust::xxh3::xxh3_128;

use super::context::SessionContext;
use crate::connection_ids::{self, Claimed};
use crate::duplicates::{DuplicateId, DuplicateWindow};
use crate::effects::Effects;
use crate::{Router, names};

/// The bounds on the number of sends that a history has.
const MIN_HISTORY: usize = 256;
const MAX_HISTORY: usize = 1 << 18;

/// A history has this many sends for each that has been unanswered at once, because answers that were
/// written may be lost with the connection.
const HISTORY_FACTOR: usize = 4;

/// About how much metadata a history takes for each send.
const SEND_SIZE: usize = 48;

pub(super) struct Claim {
    id: Arc<str>,
    is_reconnect: bool,
    history: Option<Arc<DuplicateWindow>>,
    /// How many sends the history keeps, or zero before this connection's first.
    capacity: usize,
}

impl Claim {
    /// Claims an id, after any earlier connection of the client has closed.
    pub(super) async fn new(
        SessionContext { router, effects, identity, .. }: &mut SessionContext,
        claim: ConnectionClaim<'_>,
    ) -> Result<Self, Refusal> {
        names::check_name(&router.settings.limits(), "a connection id", claim.id)?;
        loop {
            let (user, connection) = (identity.user_name(), identity.connection());
            let claimed =
                router.connection_ids.claim(&mut router.change(effects), claim, user, connection);
            match claimed? {
                Claimed::NotYet(mut released) => _ = released.changed().await,
                Claimed::Yes(history) => {
                    let (id, is_reconnect) = (claim.id.into(), claim.is_reconnect);
                    return Ok(Self { id, is_reconnect, history, capacity: 0 });
                }
            }
        }
    }

    pub(super) fn is_reconnect(&self) -> bool {
        self.is_reconnect
    }

    /// Returns whether the connection may give this name to a temporary destination.
    pub(super) fn covers(&self, name: &str) -> bool {
        name.strip_prefix(&*self.id).is_some_and(|rest| rest.starts_with(':'))
    }

    /// Keeps the id for its user, because the connection has named a temporary destination after it.
    pub(super) fn reserve(&self, SessionContext { router, identity, .. }: &SessionContext) {
        router.connection_ids.reserve(&self.id, identity.user_name());
    }

    /// Returns the id by which the history recognises a send.
    #[inline]
    pub(super) fn duplicate_id(&mut self, context: &SessionContext, send: SendId) -> DuplicateId {
        let hash = xxh3_128(send.numbers.map(i64::to_le_bytes).as_flattened()).to_le_bytes();
        DuplicateId { hash, history: Some(Arc::clone(self.history(context, send.unanswered))) }
    }

    /// Adds the commit of an XA branch to the history, because the client repeats the whole branch if
    /// it gets no answer.
    pub(super) fn record_commit(&mut self, context: &mut SessionContext, xid: &Xid) {
        let mut ids = self.history(context, 0).ids.lock();
        ids.insert(key_hash(&xid.to_string()), true, &mut context.effects);
    }

    /// Returns whether the client has reconnected, and had committed this branch.
    pub(super) fn repeats_commit(&self, xid: &Xid) -> bool {
        let history = self.history.as_ref().filter(|_| self.is_reconnect);
        history.is_some_and(|history| history.ids.lock().contains(&key_hash(&xid.to_string())))
    }

    /// Deletes the history of a client that will repeat nothing. No answer waits for the deletion.
    pub(super) fn forget_history(&mut self, context: &SessionContext) {
        let effects = &mut Effects::new(context.effects.now);
        connection_ids::delete(self.history.take(), effects);
        context.router.disk.stage(effects);
        self.capacity = 0;
    }

    pub(super) fn release(self, router: &Router, effects: &Effects) {
        router.connection_ids.release(self.id, self.history, effects.now.monotonic);
    }

    /// Returns the history, with room for the `unanswered` sends as far as metadata allows.
    #[inline]
    fn history(&mut self, context: &SessionContext, unanswered: usize) -> &Arc<DuplicateWindow> {
        let SessionContext { router, effects, .. } = context;
        let create = || connection_ids::new_history(router, &self.id, effects);
        let history = self.history.get_or_insert_with(create);
        let wanted = (HISTORY_FACTOR * unanswered).clamp(MIN_HISTORY, MAX_HISTORY);
        if wanted > self.capacity {
            let mut ids = history.ids.lock();
            // The sends that a reconnected client is repeating must not push each other out.
            let least = self.capacity.max(MIN_HISTORY).max(ids.len());
            let affordable = least + router.resources.metadata().allowance(0) / SEND_SIZE;
            self.capacity = wanted.next_power_of_two().clamp(least, affordable);
            ids.set_capacity(self.capacity);
        }
        history
    }
}
