//! Links that attach with no source, to find a durable subscription by the link's name.
//!
//! Such a link either closes, which deletes the subscription, or grants credit, which consumes from
//! it. It becomes a consumer only at its first credit, so that an attempt to delete a subscription
//! that is in use does not take it away from its consumer.

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{Broker, Refusal, Scope, Subscribe, SubscriptionName, Value};

use super::client::ClientInfo;
use super::consumer::Consumer;
use super::terminus::{GLOBAL, NEVER, SHARED, max_message_size};
use crate::codec::{Attach, Encoded, Fields, SenderSettleMode, Source, descriptor};

/// The terminus durability `unsettled-state` (section 3.5.5).
const UNSETTLED_STATE: u32 = 2;

/// The durable subscription that a link has found, and the delivery options of its attach.
#[derive(Debug)]
pub(super) struct Lookup {
    pub(super) name: SubscriptionName,
    presettled: bool,
    max_size: u64,
}

impl HeapSize for Lookup {
    fn heap_size(&self) -> usize {
        self.name.heap_size()
    }
}

impl Lookup {
    /// Finds the durable subscription that `attach` names, and puts its source in `answer`.
    pub(super) fn find(
        client: &ClientInfo,
        broker: &mut dyn Broker,
        attach: &Attach,
        answer: &mut Attach,
    ) -> Result<Self, Refusal> {
        let desires = |capability| attach.desired_capabilities.contains(capability);
        let name = client.subscription_name(&attach.name, desires(SHARED), desires(GLOBAL))?;
        let found = broker.find_durable(&name).map_err(|refusal| {
            refusal.condition.because(format!("no address was given, and {refusal}"))
        })?;
        answer.source = Some(source_of(&found));
        let presettled = attach.snd_settle_mode == SenderSettleMode::Settled;
        Ok(Self { name, presettled, max_size: max_message_size(attach) })
    }

    /// Subscribes. It looks the subscription up again, because it may have been changed or deleted
    /// since the attach.
    pub(super) fn subscribe(&self, broker: &mut dyn Broker) -> Result<Consumer, Refusal> {
        let found = broker.find_durable(&self.name)?;
        let request = Subscribe { settle_on_write: self.presettled, ..found };
        let mut consumer = Consumer::new(broker.subscribe(request.clone())?, &request);
        consumer.max_size = self.max_size;
        Ok(consumer)
    }
}

/// Returns the source with which a client would attach to the same subscription.
fn source_of(subscription: &Subscribe) -> Source {
    let filter = |key: &str, descriptor, value| {
        let described = Value::Described(Box::new((Value::Ulong(descriptor), value)));
        (key.into(), Encoded::new(&described))
    };
    let selector = subscription.selector.as_ref().map(|selector| {
        filter("jms-selector", descriptor::SELECTOR_FILTER, Value::String(selector.text().into()))
    });
    let no_local = subscription
        .no_local
        .then(|| filter("no-local", descriptor::NO_LOCAL_FILTER, Value::List(Vec::new())));
    let named = subscription.named.as_ref();
    let capabilities = [
        Some("topic"),
        named.filter(|named| named.shared).map(|_| SHARED),
        named.filter(|named| named.name.scope == Scope::Global).map(|_| GLOBAL),
    ];
    Source {
        address: Some(subscription.address.to_string()),
        durable: UNSETTLED_STATE,
        expiry_policy: Some(NEVER.into()),
        filter: Fields(selector.into_iter().chain(no_local).collect()),
        capabilities: capabilities.into_iter().flatten().collect(),
        ..Source::default()
    }
}
