//! Who a client is, and that its messages claim to be nobody else's.

use std::sync::Arc;

use ferrymq_jms::{Amendments, Condition, Draft, Message, Refusal, Stamp};

use super::Client;
use crate::auth::User;
use crate::router::connections::{Origin, Presence, Profile};
use crate::router::subscriptions::Publisher;

/// A client's words about itself are cut to this many characters.
const PRODUCT_LENGTH: usize = 100;

/// Vouches for the sender of one batch of messages.
pub(super) struct Notary {
    user: Arc<str>,
    is_trusted: bool,
    /// Shared by the batch, so that no message needs an allocation for it.
    signature: Arc<Amendments>,
}

impl Client {
    /// Lists the client among the connections, until it is dropped.
    pub(crate) fn appear(&mut self, origin: Origin) {
        let (profile, dismissal, waker) = Default::default();
        let (id, since) = (self.connection, self.effects.now.wall);
        let presence = Arc::new(Presence { id, origin, since, profile, dismissal, waker });
        self.router.connections.lock().insert(id, Arc::clone(&presence));
        self.presence = Some(presence);
    }

    /// Holds the client to a user's permissions. Call it before any command: until then, the client
    /// may do anything.
    pub(crate) fn act_as(&mut self, user: Arc<User>) {
        self.describe(|profile| profile.user = Some(Arc::clone(&user)));
        self.presence.iter().for_each(|presence| presence.dismiss_if_revoked());
        self.identities.extend(user.name().cloned().map(Publisher::User));
        // Whoever has no name is on a broker that has no users.
        self.routes.sender = user.name().is_some().then_some(user);
    }

    /// Has the client refused at its greeting, where every protocol can give the reason.
    pub(crate) fn bar(&mut self, why: Refusal) {
        self.barred = Some(why.into());
    }

    /// Why the connection is to be closed, if someone has asked for that.
    pub(crate) fn dismissal(&self) -> Option<&Refusal> {
        self.presence.as_ref()?.dismissal.get()
    }

    pub(super) fn user(&self) -> Option<&Arc<User>> {
        self.routes.sender.as_ref()
    }

    pub(super) fn introduce(&mut self, product: Option<&str>) -> Result<(), Refusal> {
        let product = product.map(|product| format!("{product:.PRODUCT_LENGTH$}").into());
        self.describe(|profile| profile.product = product);
        self.barred.as_deref().or(self.dismissal()).cloned().map_or(Ok(()), Err)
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

    pub(super) fn notary(&self) -> Option<Notary> {
        let user = Arc::<str>::from(&**self.user()?.name()?);
        let signature = Amendments { user: Some(Arc::clone(&user)), ..Default::default() }.into();
        Some(Notary { user, is_trusted: self.user()?.is_trusted(), signature })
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

impl Drop for Client {
    fn drop(&mut self) {
        if self.presence.is_some() {
            self.router.connections.lock().remove(&self.connection);
        }
    }
}

impl Notary {
    /// Sets `JMSXUserID` where the format lets us, and refuses a message that claims another user.
    pub(super) fn attest(&self, draft: &mut Draft, stamp: &Stamp) -> Result<(), Refusal> {
        let view = |draft: &Draft| Message::new(draft.clone(), stamp.clone(), Arc::new(()));
        let may_claim = draft.headers.keyed || draft.amendments.is_some();
        if self.is_trusted && may_claim && view(draft).fields().user_id.is_some() {
            return Ok(());
        }
        match &mut draft.amendments {
            _ if !draft.format.is_signed_by_broker() => {}
            Some(amendments) => Arc::make_mut(amendments).user = Some(Arc::clone(&self.user)),
            none => *none = Some(Arc::clone(&self.signature)),
        }
        if draft.headers.keyed
            && !self.is_trusted
            && let Some(other) = view(draft).claimed_users().find(|claimed| **claimed != *self.user)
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
