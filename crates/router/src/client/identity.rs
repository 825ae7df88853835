//! Who a client is, and that its messages claim to be nobody else's.

use std::sync::Arc;

use ferrymq_jms::{BrokerAnnotations, Condition, IncomingMessage, Message, Metadata, Refusal};

use super::ClientSession;
use crate::connections::{ConnectionInfo, Origin, Profile};
use crate::subscriptions::Publisher;
use ferrymq_auth::User;

/// A client's words about itself are cut to this many characters.
const PRODUCT_LENGTH: usize = 100;

/// Vouches for the sender of one batch of messages.
pub(super) struct UserIdValidator {
    user: Arc<str>,
    is_trusted: bool,
    /// Shared by the batch, so that no message needs an allocation for it.
    signature: Arc<BrokerAnnotations>,
}

impl ClientSession {
    /// Lists the client among the connections, until it is dropped.
    pub fn register_connection(&mut self, origin: Origin) {
        let (profile, close_request, waker) = Default::default();
        let (id, since) = (self.connection, self.effects.now.wall);
        let presence =
            Arc::new(ConnectionInfo { id, origin, since, profile, close_request, waker });
        self.router.connections.lock().insert(id, Arc::clone(&presence));
        self.presence = Some(presence);
    }

    /// Holds the client to a user's permissions. Call it before any command: until then, the client
    /// may do anything.
    pub fn act_as(&mut self, user: Arc<User>) {
        self.describe(|profile| profile.user = Some(Arc::clone(&user)));
        self.presence.iter().for_each(|presence| presence.close_if_revoked());
        self.identities.extend(user.name().cloned().map(Publisher::User));
        // Whoever has no name is on a broker that has no users.
        self.routes.sender = user.name().is_some().then_some(user);
    }

    /// Has the client refused at its greeting, where every protocol can give the reason.
    pub fn refuse_at_greeting(&mut self, why: Refusal) {
        self.barred = Some(why.into());
    }

    /// Why the connection is to be closed, if someone has asked for that.
    pub fn close_request(&self) -> Option<&Refusal> {
        self.presence.as_ref()?.close_request.get()
    }

    pub(super) fn user(&self) -> Option<&Arc<User>> {
        self.routes.sender.as_ref()
    }

    pub(super) fn introduce(&mut self, product: Option<&str>) -> Result<(), Refusal> {
        let product = product.map(|product| format!("{product:.PRODUCT_LENGTH$}").into());
        self.describe(|profile| profile.product = product);
        self.barred.as_deref().or(self.close_request()).cloned().map_or(Ok(()), Err)
    }

    pub(super) fn claim_client_id(&mut self, id: Arc<str>, sole: bool) -> Result<(), Refusal> {
        self.release_client_id();
        self.router.client_ids.claim(self.user_name(), &id, sole)?;
        self.describe(|profile| profile.client_id = Some(Arc::clone(&id)));
        self.identities.push(Publisher::Client(id));
        Ok(())
    }

    pub(super) fn release_client_id(&mut self) {
        if let Some(Publisher::Client(id)) =
            self.identities.pop_if(|identity| matches!(identity, Publisher::Client(_)))
        {
            self.router.client_ids.release(self.user_name(), id);
        }
    }

    pub(super) fn notary(&self) -> Option<UserIdValidator> {
        let user = Arc::<str>::from(&**self.user()?.name()?);
        let signature =
            BrokerAnnotations { user: Some(Arc::clone(&user)), ..Default::default() }.into();
        Some(UserIdValidator { user, is_trusted: self.user()?.is_trusted(), signature })
    }

    fn user_name(&self) -> Option<Arc<str>> {
        self.user()?.name().cloned()
    }

    fn describe(&self, change: impl FnOnce(&mut Profile)) {
        if let Some(presence) = &self.presence {
            change(&mut presence.profile.lock());
        }
    }
}

impl Drop for ClientSession {
    fn drop(&mut self) {
        if self.presence.is_some() {
            self.router.connections.lock().remove(&self.connection);
        }
    }
}

impl UserIdValidator {
    /// Sets `JMSXUserID` where the format lets us, and refuses a message that claims another user.
    pub(super) fn attest(
        &self,
        incoming: &mut IncomingMessage,
        metadata: &Metadata,
    ) -> Result<(), Refusal> {
        let view = |incoming: &IncomingMessage| {
            Message::new(incoming.clone(), metadata.clone(), Arc::new(()))
        };
        let may_claim = incoming.headers.keyed || incoming.broker_annotations.is_some();
        if self.is_trusted && may_claim && view(incoming).fields().user_id.is_some() {
            return Ok(());
        }
        match &mut incoming.broker_annotations {
            _ if !incoming.format.is_signed_by_broker() => {}
            Some(broker_annotations) => {
                Arc::make_mut(broker_annotations).user = Some(Arc::clone(&self.user))
            }
            none => *none = Some(Arc::clone(&self.signature)),
        }
        if incoming.headers.keyed
            && !self.is_trusted
            && let Some(other) =
                view(incoming).claimed_users().find(|claimed| **claimed != *self.user)
        {
            return Err(Condition::Forbidden.because(format!(
                "the user {:?} may not send as {:?}: that JMSXUserID needs the trusted permission",
                self.user,
                format!("{other:.PRODUCT_LENGTH$}"),
            )));
        }
        Ok(())
    }
}
