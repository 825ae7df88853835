//! Sets and checks `JMSXUserID`, so that a message cannot claim to come from another user.

use std::sync::Arc;

use ferrymq_auth::User;
use ferrymq_jms::{BrokerAnnotations, Condition, IncomingMessage, Message, Metadata, Refusal};

/// A claimed user name is cut to this many characters in an error.
const MAX_QUOTED_LENGTH: usize = 100;

/// Validates the user id of each message in one batch.
pub(super) struct UserIdValidator {
    user: Arc<str>,
    is_trusted: bool,
    /// Annotations that name the user. The batch shares them, so that no message needs an allocation.
    annotations: Arc<BrokerAnnotations>,
}

impl UserIdValidator {
    /// Returns `None` for a user who has no name.
    pub(super) fn new(user: &User) -> Option<Self> {
        // The name is copied, so that batches on different threads share no reference count.
        let name = Arc::<str>::from(&**user.name()?);
        let annotations = BrokerAnnotations { user: Some(Arc::clone(&name)), ..Default::default() };
        Some(Self { user: name, is_trusted: user.is_trusted(), annotations: annotations.into() })
    }

    /// Sets `JMSXUserID` if the format leaves that to the broker, and refuses a message that names
    /// another user unless the sender is trusted.
    pub(super) fn validate(
        &self,
        incoming: &mut IncomingMessage,
        metadata: &Metadata,
    ) -> Result<(), Refusal> {
        let view = |incoming: &IncomingMessage| {
            Message::new(incoming.clone(), metadata.clone(), Arc::new(()))
        };
        let may_name_user = incoming.headers.keyed || incoming.broker_annotations.is_some();
        if self.is_trusted && may_name_user && view(incoming).fields().user_id.is_some() {
            return Ok(());
        }
        match &mut incoming.broker_annotations {
            _ if !incoming.format.broker_sets_user_id() => {}
            Some(annotations) => Arc::make_mut(annotations).user = Some(Arc::clone(&self.user)),
            none => *none = Some(Arc::clone(&self.annotations)),
        }
        if incoming.headers.keyed
            && !self.is_trusted
            && let Some(other) =
                view(incoming).claimed_users().find(|claimed| **claimed != *self.user)
        {
            return Err(Condition::Forbidden.because(format!(
                "the user {:?} may not send as {:?}: that JMSXUserID needs the trusted permission",
                self.user,
                format!("{other:.MAX_QUOTED_LENGTH$}"),
            )));
        }
        Ok(())
    }
}
