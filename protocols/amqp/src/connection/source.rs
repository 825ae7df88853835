//! Reads what a receiving link asks for.

use ferrymq_jms::{
    Access, Address, Broker, Condition, Context, Conversion, Flow, NamedSubscription, Refusal,
    Scope, Selector, Subscribe, SubscriptionName,
};

use super::address::resolve;
use super::attach::{Granted, Purpose, create_dynamic, kind_among};
use super::consumer::Consumer;
use super::{Connection, check_name};
use crate::codec::{Attach, Fields, SenderSettleMode, Source, descriptor};
use crate::transport::LinkId;

pub(super) const SHARED: &str = "shared";
pub(super) const GLOBAL: &str = "global";
/// The expiry policy of a terminus that stays until it is deleted.
pub(super) const NEVER: &str = "never";

impl Connection {
    pub(super) fn attach_receiver(
        &mut self,
        context: &mut Context<'_>,
        link: LinkId,
        attach: &Attach,
        answer: &mut Attach,
    ) -> Result<Granted, Refusal> {
        let names_node = |source: &&mut Source| source.dynamic || source.address.is_some();
        let Some(source) = answer.source.as_mut().filter(names_node) else {
            return self.look_up(context.broker, attach, answer);
        };
        let temporary = source.dynamic.then(|| {
            let kind = kind_among(&source.capabilities);
            let (address, properties) = (&mut source.address, &mut source.dynamic_node_properties);
            create_dynamic(context.broker, kind, address, properties)
        });
        let temporary = temporary.transpose()?;
        let subscribed = self.request(context.broker, attach, source).and_then(|request| {
            let consumer = Consumer::new(context.broker.subscribe(request.clone())?, &request);
            Ok((consumer, request))
        });
        let (mut consumer, request) = subscribed.inspect_err(|_| {
            temporary.iter().for_each(|node| context.broker.delete_temporary(node));
        })?;
        consumer.default_outcome = source.default_outcome.clone();
        consumer.max_size = max_message_size(attach);
        if consumer.durable.is_some() {
            // The answer says what the terminus is, whatever was asked for (section 2.6.3).
            (source.expiry_policy, source.timeout) = (Some(NEVER.into()), 0);
        }
        consumer.presettled |= request.access == Access::Browse
            && attach.snd_settle_mode != SenderSettleMode::Unsettled;
        self.consumers.insert(consumer.id, link);
        let durable = consumer.durable.is_some() || names_subscription(&request.address);
        Ok(Granted { purpose: Purpose::Consumer(consumer), temporary, durable })
    }

    fn request(
        &self,
        broker: &mut dyn Broker,
        attach: &Attach,
        source: &Source,
    ) -> Result<Subscribe, Refusal> {
        refuse_priority(&attach.properties)?;
        let text = source.address.as_deref().unwrap_or_default();
        let address = resolve(broker, text, kind_among(&source.capabilities));
        let address = address.map_err(|why| self.bad_address(why))?;
        let is_topic = address.destination().kind().is_topic() && !names_subscription(&address);
        let mut request = Subscribe::new(address, Flow::Credit);
        self.apply_filters(&source.filter, &mut request)?;

        let durable = source.durable > 0 && !source.dynamic;
        let outlasts_link = source.expiry_policy.as_deref() == Some(NEVER) || source.timeout > 0;
        if is_topic && outlasts_link && !durable && !source.dynamic {
            return Err(Condition::Unsupported.because(
                "only a durable subscription outlasts its link: \
                 make the source durable, or give it no timeout and another expiry-policy",
            ));
        }
        let shared = source.capabilities.contains(SHARED);
        if is_topic && (durable || shared) {
            let global = source.capabilities.contains(GLOBAL);
            let name = self.subscription_name(&attach.name, shared, global)?;
            request.named = Some(NamedSubscription { name, durable, shared });
        }
        match source.distribution_mode.as_deref() {
            // Every subscriber of a topic gets copies, so there the mode asks for nothing.
            Some("copy") if !is_topic => request.access = Access::Browse,
            Some("copy" | "move") | None => {
                request.settle_on_write = attach.snd_settle_mode == SenderSettleMode::Settled;
            }
            Some(other) => {
                let why = format!("the distribution-mode {other:?} is neither move nor copy");
                return Err(Condition::Unsupported.because(why));
            }
        }
        Ok(request)
    }

    /// An unknown filter is refused, so that nobody consumes what they meant to exclude.
    fn apply_filters(&self, filters: &Fields, request: &mut Subscribe) -> Result<(), Refusal> {
        let mut has_selector = false;
        for (key, filter) in filters.0.iter().filter(|(_, filter)| !filter.item().is_null()) {
            let refuse = |condition: Condition, why| {
                condition.because(format!("the filter {:?} {why}", &**key))
            };
            match filter.item().described() {
                Ok((descriptor::NO_LOCAL_FILTER, _)) => request.no_local = true,
                Ok((descriptor::SELECTOR_FILTER, _)) if has_selector => {
                    return Err(refuse(Condition::Unsupported, "is a second selector"));
                }
                Ok((descriptor::SELECTOR_FILTER, text)) => {
                    let text =
                        text.text().map_err(|_| refuse(Condition::Invalid, "is not text"))?;
                    request.selector = Selector::parse(text, Conversion::Untyped, &self.limits)?;
                    has_selector = true;
                }
                _ => return Err(refuse(Condition::Unsupported, "is not a selector or no-local")),
            }
        }
        Ok(())
    }

    /// The links of one shared subscription differ only in what follows a `|` in their names.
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
        let scope = if global { Scope::Global } else { Scope::Client((*self.client_id).into()) };
        Ok(SubscriptionName { scope, name: name.into() })
    }
}

/// The size of the largest message that a receiving link takes.
pub(super) fn max_message_size(attach: &Attach) -> u64 {
    attach.max_message_size.filter(|size| *size > 0).unwrap_or(u64::MAX)
}

/// Artemis and RabbitMQ rank consumers by these, from a default of zero.
fn refuse_priority(properties: &Fields) -> Result<(), Refusal> {
    for key in ["priority", "rabbitmq:priority"] {
        if let Some(rank) = properties.get(key).filter(|rank| !rank.is_null())
            && !rank.to_value().is_ok_and(|rank| rank.as_i64() == Some(0))
        {
            return Err(Condition::Unsupported.because(format!(
                "the link property {key} must be 0: consumers take turns; \
                 for a standby, add ?exclusive=true to the address"
            )));
        }
    }
    Ok(())
}

fn names_subscription(address: &Address) -> bool {
    address.targets().iter().any(|target| target.subscription.is_some())
}
