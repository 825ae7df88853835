//! What the broker knows about the client, and the checks that depend on it.

use ferrymq_jms::{Condition, Limits, Refusal, Scope, SubscriptionName};

/// The client's identity, from its open frame, and the limits that apply to it.
#[derive(Debug)]
pub(super) struct ClientInfo {
    /// The client's container id, which is also its JMS client id.
    pub(super) id: Box<str>,
    /// Whether the client is Qpid JMS, which needs some errors and bodies in a particular form.
    pub(super) is_qpid_jms: bool,
    pub(super) limits: Limits,
}

impl ClientInfo {
    /// Adapts the refusal of an address to the client. JMS requires an
    /// `InvalidDestinationException`, which Qpid JMS throws only for `amqp:not-found`.
    pub(super) fn address_refusal(&self, why: Refusal) -> Refusal {
        match why.condition {
            Condition::Invalid if self.is_qpid_jms => Condition::NotFound.because(why.reason),
            _ => why,
        }
    }

    /// Derives a subscription's name from a link's name. The links of one shared subscription
    /// differ only in what follows a `|`.
    pub(super) fn subscription_name(
        &self,
        link_name: &str,
        shared: bool,
        global: bool,
    ) -> Result<SubscriptionName, Refusal> {
        let name = match link_name.split_once('|') {
            Some((name, _)) if shared || global => name,
            _ => link_name,
        };
        check_name("subscription name", name, self.limits.name_size)?;
        let scope = if global { Scope::Global } else { Scope::Client((*self.id).into()) };
        Ok(SubscriptionName { scope, name: name.into() })
    }
}

/// Refuses a name of more than `limit` bytes. The limit derives from the setting `name_size`.
pub(super) fn check_name(what: &str, text: &str, limit: usize) -> Result<(), Refusal> {
    if text.len() <= limit {
        return Ok(());
    }
    Err(Condition::LimitExceeded
        .because(format!("the {what} passes the limit of {limit} bytes (name_size)")))
}
