//! Lists the queues, durable subscriptions and scheduled jobs of ActiveMQ Classic.

use std::collections::HashMap;

use serde_json::Value;

use super::classic_jobs;
use super::jolokia::Jolokia;
use crate::failure::Failure;
use crate::migrate::inventory::{
    Backlog, Inventory, Origin, Placement, Subscription, queue_address, topic_address,
};

/// The name of the scheduler's backlog.
const SCHEDULER: &str = "ActiveMQ.Scheduler";

pub(super) async fn list(jolokia: &Jolokia) -> Result<Inventory, Failure> {
    let brokers = jolokia.read_all("", &["BrokerName"]).await?.len();
    if brokers != 1 {
        let why = format!("Jolokia shows {brokers} brokers, and must show one");
        return Err(Failure::other(why).and("check --from-api, and that the broker has useJmx"));
    }
    let mut inventory = Inventory::default();
    let attributes = ["Name", "QueueSize", "ConsumerCount", "DLQ", "Paused"];
    let queues = jolokia.read_all(",destinationType=Queue,destinationName=*", &attributes).await?;
    for (mbean, attributes) in queues {
        inventory.backlogs.push(queue(mbean, &attributes)?);
    }
    inventory.backlogs.extend(subscriptions(jolokia).await?);
    let schedulers =
        jolokia.read_all(",service=JobScheduler,name=*", &["NextScheduleTime"]).await?;
    for (mbean, _) in schedulers {
        let count = classic_jobs::list(jolokia, &mbean).await?.len() as u64;
        let origin = Origin::ClassicScheduler { mbean };
        let backlog = Backlog::new(SCHEDULER.into(), origin, Placement::Various, count);
        inventory.backlogs.push(Backlog { scheduled: count, ..backlog });
    }
    for (name, attributes) in temporary_queues(jolokia).await? {
        if number(&attributes, "QueueSize")? > 0 {
            let name = attributes["Name"].as_str().unwrap_or(&name);
            inventory.problems.push(format!("the messages in the temporary queue {name}"));
        }
    }
    let keys = ",transactionType=RecoveredXaTransaction,*";
    if !jolokia.read_all(keys, &["FormatId"]).await?.is_empty() {
        inventory.problems.push("the messages of prepared XA transactions".into());
    }
    Ok(inventory)
}

/// Returns the name and size of each temporary queue, by its MBean's name.
pub(super) async fn temporary_queues(
    jolokia: &Jolokia,
) -> Result<serde_json::Map<String, Value>, Failure> {
    jolokia.read_all(",destinationType=TempQueue,destinationName=*", &["Name", "QueueSize"]).await
}

fn queue(mbean: String, attributes: &Value) -> Result<Backlog, Failure> {
    let name = text(attributes, "Name")?;
    let (address, count) = (format!("queue://{name}"), number(attributes, "QueueSize")?);
    // Classic sets the attribute only when it first dead-letters a message after a start.
    let is_dead_letters = attributes["DLQ"] == true || name.split('.').any(|word| word == "DLQ");
    let origin = match is_dead_letters {
        true => Origin::ClassicDeadLetters { address, mbean },
        false => Origin::Queue { address, capability: "queue" },
    };
    Ok(Backlog {
        consumers: number(attributes, "ConsumerCount")?,
        obstacle: (attributes["Paused"] == true && count > 0).then(|| "it is paused".into()),
        ..Backlog::new(name.into(), origin, Placement::of_queue(name), count)
    })
}

async fn subscriptions(jolokia: &Jolokia) -> Result<Vec<Backlog>, Failure> {
    let attributes = [
        "Durable",
        "Active",
        "ClientId",
        "SubscriptionName",
        "DestinationName",
        "Selector",
        "NoLocal",
        "PendingQueueSize",
    ];
    let keys = ",destinationType=Topic,endpoint=Consumer,*";
    let mut backlogs = HashMap::<String, Backlog>::new();
    for attributes in jolokia.read_all(keys, &attributes).await?.values() {
        if attributes["Durable"] != true {
            continue;
        }
        let (client_id, name) =
            (text(attributes, "ClientId")?, text(attributes, "SubscriptionName")?);
        let selector = attributes["Selector"].as_str().filter(|text| !text.trim().is_empty());
        let placement = Placement::Subscription(Subscription {
            client_id: Some(client_id.into()),
            name: name.into(),
            topic: text(attributes, "DestinationName")?.into(),
            selector: selector.map(String::from),
            no_local: attributes["NoLocal"] == true,
        });
        let origin = Origin::ClassicSubscription { client_id: client_id.into(), name: name.into() };
        let count = number(attributes, "PendingQueueSize")?;
        let mut backlog = Backlog::new(format!("{client_id}:{name}"), origin, placement, count);
        if attributes["Active"] == true {
            backlog.consumers = 1;
            backlog.obstacle = Some("its client is connected; stop it".into());
        } else if text(attributes, "DestinationName")?.contains(',') {
            backlog.obstacle = Some("it is on a list of topics".into());
        }
        backlogs.insert(backlog.name.clone(), backlog);
    }
    Ok(backlogs.into_values().collect())
}

/// Classic does not give AMQP consumers a message's original destination, but its MBeans show it.
pub(super) async fn original_destinations(
    jolokia: &Jolokia,
    mbean: &str,
) -> Result<HashMap<String, String>, Failure> {
    let entry = |message: &Value| {
        let address = match message["OriginalDestination"].as_str()?.split_once("://")? {
            ("queue", name) => queue_address(name),
            ("topic", name) => topic_address(name),
            _ => return None,
        };
        Some((message["JMSMessageID"].as_str()?.into(), address))
    };
    let messages = jolokia.call(mbean, "browse()").await?;
    Ok(messages.as_array().into_iter().flatten().filter_map(entry).collect())
}

fn text<'a>(attributes: &'a Value, name: &str) -> Result<&'a str, Failure> {
    attributes[name].as_str().ok_or_else(|| missing(name))
}

/// Classic's counters can drift below zero.
fn number(attributes: &Value, name: &str) -> Result<u64, Failure> {
    attributes[name].as_i64().map(|count| count.max(0).unsigned_abs()).ok_or_else(|| missing(name))
}

fn missing(attribute: &str) -> Failure {
    Failure::other(format!("an MBean of Classic lacks the attribute {attribute}"))
}
