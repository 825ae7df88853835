//! Who a session acts for, and what its client has said about itself.

use std::sync::Arc;

use ferrymq_auth::User;
use ferrymq_jms::{Condition, Refusal, Timestamp};
use ferrymq_system::Permit;

use crate::Router;
use crate::connections::{ClientIds, ClientKind, ConnectionInfo, Connections, Origin, Profile};
use crate::subscriptions::Publisher;
use crate::tenants::Tenant;

/// The name of a client library is cut to this many characters.
const MAX_PRODUCT_LENGTH: usize = 100;

/// Whose permissions a session's commands have.
#[derive(Clone)]
pub enum Principal {
    /// A client that has not logged in yet. It may do nothing.
    Unauthenticated,
    /// A user who has logged in. On a broker without users, that is [`User::anyone`].
    User(Arc<User>),
    /// One of the broker's own bridges, which may do anything. Its sends wait for room without a
    /// time limit, and its subscription belongs to no user.
    Bridge,
    /// The broker itself or the program that embeds it, which may do anything.
    Broker,
}

pub(super) struct Identity {
    connection: u64,
    principal: Principal,
    /// The connection, then its user if it has one, then its client id if it has one.
    publishers: Vec<Publisher>,
    /// This is set if the session is listed among the broker's connections.
    info: Option<Arc<ConnectionInfo>>,
    /// Whether the session is listed among the internal clients instead.
    is_internal: bool,
    greeting_refusal: Option<Box<Refusal>>,
    /// Counts the connection against its user's quota.
    quota: Option<Permit>,
}

impl Identity {
    pub(super) fn new(connection: u64, principal: Principal) -> Self {
        let publishers = vec![Publisher::Connection(connection)];
        let mut identity = Self {
            connection,
            principal,
            publishers,
            info: None,
            is_internal: false,
            greeting_refusal: None,
            quota: None,
        };
        identity.publishers.extend(identity.user_name().map(Publisher::User));
        identity
    }

    pub(super) fn connection(&self) -> u64 {
        self.connection
    }

    #[inline]
    pub(super) fn is_bridge(&self) -> bool {
        matches!(self.principal, Principal::Bridge)
    }

    /// Returns the user whose permissions must be checked, or `None` if the session may do anything.
    /// A session that has not logged in is refused.
    #[inline]
    pub(super) fn user(&self) -> Result<Option<&User>, Refusal> {
        match &self.principal {
            Principal::Unauthenticated => {
                Err(Condition::Forbidden.because("the client has not logged in"))
            }
            // A user has no name only on a broker that has no users.
            Principal::User(user) => Ok(user.name().map(|_| &**user)),
            Principal::Bridge | Principal::Broker => Ok(None),
        }
    }

    /// Returns the identities that no-local subscriptions compare.
    #[inline]
    pub(super) fn publishers(&self) -> &[Publisher] {
        &self.publishers
    }

    #[inline]
    pub(super) fn connection_info(&self) -> Option<&ConnectionInfo> {
        self.info.as_deref()
    }

    pub(super) fn register(&mut self, connections: &Connections, origin: Origin, since: Timestamp) {
        self.info = Some(connections.register(self.connection, origin, since));
    }

    pub(super) fn register_internal(
        &mut self,
        router: &Router,
        kind: ClientKind,
        name: Option<Arc<str>>,
    ) {
        router.internal_clients.register(self.connection, kind, name);
        self.is_internal = true;
    }

    pub(super) fn unregister(&self, router: &Router) {
        if self.info.is_some() {
            router.connections.unregister(self.connection);
        } else if self.is_internal {
            router.internal_clients.unregister(self.connection);
        }
    }

    pub(super) fn log_in(&mut self, user: Arc<User>) {
        self.update_profile(|profile| profile.user = Some(Arc::clone(&user)));
        self.info.iter().for_each(|info| info.close_if_revoked());
        self.publishers.extend(user.name().cloned().map(Publisher::User));
        self.principal = Principal::User(user);
    }

    /// Counts the connection against its user's quota, or refuses it at its greeting.
    pub(super) fn count_connection(&mut self, tenant: &Tenant) {
        match tenant.add_connection() {
            Ok(permit) => self.quota = Some(permit),
            Err(refusal) => _ = self.greeting_refusal.get_or_insert(refusal.into()),
        }
    }

    /// Lets the user open another connection in this one's place.
    pub(super) fn release_quota(&mut self) {
        self.quota = None;
    }

    pub(super) fn refuse_at_greeting(&mut self, reason: Refusal) {
        self.greeting_refusal = Some(reason.into());
    }

    /// Records the name of the client library, and returns any reason to refuse the client.
    pub(super) fn greet(&mut self, product: Option<&str>) -> Result<(), Refusal> {
        let product = product.map(|product| format!("{product:.MAX_PRODUCT_LENGTH$}").into());
        self.update_profile(|profile| profile.product = product);
        let close_request = self.connection_info().and_then(ConnectionInfo::close_request);
        self.greeting_refusal.as_deref().or(close_request).cloned().map_or(Ok(()), Err)
    }

    pub(super) fn claim_client_id(
        &mut self,
        ids: &ClientIds,
        id: Arc<str>,
        is_exclusive: bool,
    ) -> Result<(), Refusal> {
        self.user()?;
        self.release_client_id(ids);
        ids.claim(self.user_name(), &id, is_exclusive)?;
        self.update_profile(|profile| profile.client_id = Some(Arc::clone(&id)));
        self.publishers.push(Publisher::Client(id));
        Ok(())
    }

    pub(super) fn release_client_id(&mut self, ids: &ClientIds) {
        if let Some(Publisher::Client(id)) =
            self.publishers.pop_if(|publisher| matches!(publisher, Publisher::Client(_)))
        {
            ids.release(self.user_name(), id);
        }
    }

    pub(super) fn user_name(&self) -> Option<Arc<str>> {
        if let Principal::User(user) = &self.principal { user.name().cloned() } else { None }
    }

    fn update_profile(&self, update: impl FnOnce(&mut Profile)) {
        if let Some(info) = &self.info {
            update(&mut info.profile.lock());
        }
    }
}
