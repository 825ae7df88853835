//! Lists the queues of Artemis through its management address.

use ferrymq_amqp::codec::Attach;
use ferrymq_amqp::message::{Sections, write_value};
use ferrymq_amqp::transport::LinkId;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::migrate::client::Client;
use crate::migrate::inventory::{Backlog, Inventory, Origin, Placement, Subscription};
use crate::migrate::message::Message;

const PAGE_SIZE: usize = 200;
/// The queue in which Artemis keeps the state of MQTT sessions. It holds no user's messages.
const MQTT_SESSIONS: &str = "$sys.mqtt.sessions";
/// The names that Artemis's clients write into a filter in place of a JMS header or of no-local.
const CORE_FILTER_NAMES: [&str; 7] = [
    "AMQPriority",
    "AMQDurable",
    "AMQTimestamp",
    "AMQExpiration",
    "AMQUserID",
    "AMQCorrelationID",
    "__AMQ_CID",
];

struct Management {
    client: Client,
    links: (LinkId, LinkId),
    reply_to: String,
}

impl Management {
    async fn open(mut client: Client) -> Result<Self, Failure> {
        let (replies, reply_to) = client.temporary_queue().await?;
        let requests = client.attach(Attach::sender("requests", "activemq.management")).await?;
        Ok(Self { client, links: (requests, replies), reply_to })
    }

    async fn call(&mut self, resource: &str, name: &str, values: Value) -> Result<Value, Failure> {
        self.request(resource, ("_AMQ_OperationName", name), values).await
    }

    async fn attribute(&mut self, resource: &str, name: &str) -> Result<Value, Failure> {
        self.request(resource, ("_AMQ_Attribute", name), json!([])).await
    }

    async fn request(
        &mut self,
        resource: &str,
        (kind, name): (&str, &str),
        values: Value,
    ) -> Result<Value, Failure> {
        let failed = |why: &dyn std::fmt::Display| {
            Failure::other(format!("Artemis's management request {name} failed: {why}"))
        };
        let mut body = Vec::new();
        write_value(&values.to_string(), &mut body);
        let mut request = Message::with_body(&body);
        request.properties.reply_to = Some(&self.reply_to);
        request.set_property("_AMQ_ResourceName", &resource);
        request.set_property(kind, &name);
        let reply = self.client.request(self.links, request.encode()).await;
        let reply = reply.map_err(|why| why.code.because(failed(&why.reason).reason))?;
        let message = Message::parse(&reply).map_err(|why| failed(&why))?;
        let text = Sections::parse(&reply).ok().and_then(|sections| sections.octets());
        let mut results: Value = serde_json::from_slice(text.unwrap_or(b"[]")).unwrap_or_default();
        let result = results.get_mut(0).map(Value::take).unwrap_or_default();
        match message.property("_AMQ_OperationSucceeded") {
            Some(ferrymq_jms::Value::Boolean(true)) => Ok(result),
            _ => Err(failed(&result)),
        }
    }
}

pub(super) async fn list(client: Client, client_ids: &[String]) -> Result<Inventory, Failure> {
    let mut management = Management::open(client).await?;
    let mut inventory = Inventory::default();
    let all = json!({"field": "", "operation": "", "value": "", "sortColumn": "name"}).to_string();
    for page in 1.. {
        let text = management.call("broker", "listQueues", json!([all, page, PAGE_SIZE])).await?;
        let listed: Value = serde_json::from_str(text.as_str().unwrap_or_default())
            .map_err(|why| Failure::other(format!("cannot read Artemis's queues: {why}")))?;
        let queues = listed["data"].as_array().map_or(&[][..], Vec::as_slice);
        for queue in queues {
            add_queue(&mut management, queue, client_ids, &mut inventory).await?;
        }
        if queues.len() < PAGE_SIZE {
            break;
        }
    }
    let prepared = management.call("broker", "listPreparedTransactions", json!([])).await?;
    if prepared.as_array().is_some_and(|branches| !branches.is_empty()) {
        inventory.problems.push("the messages of prepared XA transactions".into());
    }
    management.client.close().await?;
    Ok(inventory)
}

async fn add_queue(
    management: &mut Management,
    queue: &Value,
    client_ids: &[String],
    inventory: &mut Inventory,
) -> Result<(), Failure> {
    // Artemis writes every field as text.
    let text = |field: &str| queue[field].as_str().unwrap_or_default();
    let is = |field| text(field) == "true";
    let number = |field| {
        let missing = |_| Failure::other(format!("Artemis's list of queues has no {field}"));
        text(field).parse::<u64>().map_err(missing)
    };
    let (name, address, filter) = (text("name"), text("address"), text("filter"));
    let (count, is_topic) = (number("messageCount")?, text("routingType") == "MULTICAST");
    // Artemis can create a dead-letter or expiry queue for each address, as a subscription.
    let is_dead_letters = is("autoCreated") && filter.starts_with("_AMQ_ORIG_ADDRESS");
    let filter = if is_dead_letters { "" } else { filter };
    let is_volatile = is("temporary") || is_topic && !is("durable");
    let is_internal = is("internalQueue") || name.starts_with("$.artemis.internal.");
    if name == MQTT_SESSIONS || (is_volatile || is_internal) && count == 0 {
        return Ok(());
    }
    let placement = if is_volatile {
        Err("it lasts only as long as its consumer's connection".into())
    } else if is_internal {
        Err("it is internal to Artemis, and its messages are on their way to another node".into())
    } else if !is_topic || is_dead_letters {
        Ok(Placement::of_queue(name))
    } else if is("autoCreated")
        || management.attribute(&format!("queue.{name}"), "configurationManaged").await? == true
    {
        Ok(Placement::Addressed { topic: address.into(), name: name.into() })
    } else {
        subscription(address, name, filter, client_ids)
    };
    if !filter.is_empty()
        && matches!(placement, Ok(Placement::Queue(_) | Placement::Addressed { .. }))
    {
        inventory.warnings.push(format!("{name}: its consumers must now select {filter}"));
    }
    if !is_topic && name != address && placement.is_ok() {
        inventory.warnings.push(format!("{name}: its producers must send to it, not to {address}"));
    }
    let (scheduled, consumers) = (number("scheduledCount")?, number("consumerCount")?);
    let obstacle = match &placement {
        Err(why) => Some(why.clone()),
        _ if is("paused") && count > 0 => Some("it is paused".into()),
        _ if scheduled > 0 && consumers > 0 => {
            Some("its consumers would get its scheduled messages early; stop them".into())
        }
        _ => None,
    };
    let capability = if is_topic { "topic" } else { "queue" };
    let origin = Origin::Queue { address: format!("{address}::{name}"), capability };
    let backlog = Backlog::new(name.into(), origin, placement.unwrap_or(Placement::Various), count);
    inventory.backlogs.push(Backlog { scheduled, consumers, obstacle, ..backlog });
    Ok(())
}

/// Works out the subscription that a client's multicast queue stands for. Artemis keeps only the
/// queue's name, which is `CLIENT.NAME`, or `NAME:global` for a shared one without a client id.
fn subscription(
    topic: &str,
    queue: &str,
    filter: &str,
    client_ids: &[String],
) -> Result<Placement, String> {
    let parts = split_at_dots(queue);
    let known = client_ids.iter().filter_map(|id| {
        Some((id.clone(), queue.strip_prefix(id.as_str())?.strip_prefix('.')?.to_owned()))
    });
    let known = known.max_by_key(|(id, _)| id.len());
    let (client_id, name) = match (queue.strip_suffix(":global"), known, &parts[..]) {
        (Some(name), ..) => (None, name.into()),
        (_, Some((id, name)), _) => (Some(id), name),
        (.., [id, name]) => (Some(id.clone()), name.clone()),
        (.., [_]) => return Ok(Placement::Addressed { topic: topic.into(), name: queue.into() }),
        _ => return Err("its name does not show where the client id ends; give --client-id".into()),
    };
    // A client that resumed the subscription with another selector would empty it.
    if CORE_FILTER_NAMES.iter().any(|name| filter.contains(name)) {
        return Err(format!("Artemis has rewritten its client's selector, as {filter}"));
    }
    let selector = (!filter.is_empty()).then(|| filter.into());
    let topic = topic.into();
    Ok(Placement::Subscription(Subscription { client_id, name, topic, selector, no_local: false }))
}

/// Splits a queue's name at its dots. Core and OpenWire clients escape other dots with a backslash.
fn split_at_dots(name: &str) -> Vec<String> {
    let (mut parts, mut part, mut characters) = (Vec::new(), String::new(), name.chars());
    while let Some(character) = characters.next() {
        match character {
            '.' => parts.push(std::mem::take(&mut part)),
            '\\' => part.extend(characters.next()),
            _ => part.push(character),
        }
    }
    parts.push(part);
    parts
}

/// Artemis gives no consumer a message before its time. This makes them all due, and each keeps its
/// delivery time as an annotation.
pub(super) async fn release_scheduled(client: Client, backlog: &Backlog) -> Result<(), Failure> {
    let mut management = Management::open(client).await?;
    let queue = format!("queue.{}", backlog.name);
    // The one consumer that is expected is the migration's own.
    if management.attribute(&queue, "consumerCount").await? != 1 {
        return Err(Failure::other("a consumer has attached, and would get its messages early"));
    }
    management.call(&queue, "deliverScheduledMessages", json!([""])).await?;
    management.client.close().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queues_name_gives_its_subscription() {
        let place = |queue, filter| {
            subscription("t", queue, filter, &["a.b".into()]).map(|place| place.to_string())
        };
        for (queue, expected) in [
            ("shop.audit", "/topic/t, subscription audit of client shop"),
            (r"my\.shop.audit\.1", "/topic/t, subscription audit.1 of client my.shop"),
            ("a.b.c.d", "/topic/t, subscription c.d of client a.b"),
            ("audit.1:global", "/topic/t, shared subscription audit.1"),
            ("audit", "/topic/t::audit"),
        ] {
            assert_eq!(place(queue, "").as_deref(), Ok(expected));
        }
        assert!(place("x.y.z", "").unwrap_err().contains("--client-id"));
        assert!(place("shop.audit", "AMQPriority > 4").unwrap_err().contains("rewritten"));
    }
}
