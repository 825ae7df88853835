//! Lists the queues, durable subscriptions and scheduled jobs of ActiveMQ Classic.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::classic_jobs;
use super::jolokia::Jolokia;
use crate::failure::{Failure, FailureKind};
use crate::migrate::inventory::{Accuracy, Backlog, Inventory, Origin, Placement, Subscription};

/// The name of the scheduler's backlog.
const SCHEDULER: &str = "ActiveMQ.Scheduler";

pub(super) async fn list(jolokia: &Jolokia, no_local: &[String]) -> Result<Inventory, Failure> {
    let lists = ["DurableTopicSubscribers", "InactiveDurableTopicSubscribers"];
    let brokers = jolokia.read_all("", &lists).await?;
    let [broker] = brokers.values().collect::<Vec<_>>()[..] else {
        let why = format!("Jolokia shows {} brokers, and must show one", brokers.len());
        return Err(Failure::other(why).and("check --from-api, and that the broker has useJmx"));
    };
    let mut inventory = Inventory::default();
    let attributes = ["Name", "QueueSize", "ConsumerCount", "DLQ", "Paused"];
    let queues = jolokia.read_all(",destinationType=Queue,destinationName=*", &attributes).await?;
    for (mbean, attributes) in queues {
        inventory.backlogs.push(queue(mbean, &attributes)?);
    }
    let mut subscriptions = BTreeMap::new();
    for list in lists {
        for subscriber in broker[list].as_array().ok_or_else(|| missing(list))? {
            let mbean = text(subscriber, "objectName")?;
            let (key, backlog) = subscription(jolokia, mbean, no_local).await?;
            // A subscription with a wildcard can be listed once for each topic.
            subscriptions.entry(key).or_insert(backlog);
        }
    }
    let is_listed = |name: &&String| subscriptions.values().any(|known| known.name == **name);
    if let Some(name) = no_local.iter().find(|name| *name != "none" && !is_listed(name)) {
        let why = format!("--no-local: the source has no subscription {name:?}");
        return Err(FailureKind::NotFound.because(why));
    }
    add_subscriptions(&mut inventory, subscriptions);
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

/// Adds the subscriptions, which are keyed by client id and name. One whose `CLIENT:NAME` is
/// ambiguous is not moved, because `--only`, `--skip` and `--no-local` could mean the other.
fn add_subscriptions(
    inventory: &mut Inventory,
    subscriptions: BTreeMap<(String, String), Backlog>,
) {
    let mut uses = BTreeMap::<String, usize>::new();
    for backlog in inventory.backlogs.iter().chain(subscriptions.values()) {
        *uses.entry(backlog.name.clone()).or_default() += 1;
    }
    for ((client_id, name), mut backlog) in subscriptions {
        if uses[&backlog.name] > 1 {
            backlog.obstacle = Some(format!(
                "the subscription {name:?} of client {client_id:?} cannot be told by name from a \
                 queue or another subscription"
            ));
            let numbered = (1..).map(|number| format!("{}#{number}", backlog.name));
            let mut unused =
                numbered.filter(|name| !uses.contains_key(name) && inventory.find(name).is_none());
            backlog.name = unused.next().expect("only finitely many names are in use");
        }
        inventory.backlogs.push(backlog);
    }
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
    // A consumer of a name with a wildcard or a comma would take the messages of other queues.
    let is_plain = !name.contains(['*', '>', ',']);
    Ok(Backlog {
        accuracy: if is_plain { Accuracy::Drifting } else { Accuracy::Exact },
        consumers: number(attributes, "ConsumerCount")?,
        obstacle: (attributes["Paused"] == true && count > 0).then(|| "it is paused".into()),
        ..Backlog::new(name.into(), origin, Placement::of_queue(name), count)
    })
}

/// Returns a subscription's client id and name, and its backlog.
async fn subscription(
    jolokia: &Jolokia,
    mbean: &str,
    no_local: &[String],
) -> Result<((String, String), Backlog), Failure> {
    let names = [
        "Active",
        "ClientId",
        "SubscriptionName",
        "DestinationName",
        "Selector",
        "PendingQueueSize",
    ];
    let attributes = &jolokia.read(mbean, json!(names)).await?;
    let (client_id, name) = (text(attributes, "ClientId")?, text(attributes, "SubscriptionName")?);
    let topic = text(attributes, "DestinationName")?;
    let full_name = format!("{client_id}:{name}");
    let subscription = Subscription {
        client_id: Some(client_id.into()),
        name: name.into(),
        topic: topic.into(),
        selector: attributes["Selector"].as_str().map(String::from),
        no_local: no_local.contains(&full_name),
    };
    let origin = Origin::ClassicSubscription(subscription.clone());
    let placement = Placement::Subscription(subscription);
    let count = number(attributes, "PendingQueueSize")?;
    let mut backlog = Backlog::new(full_name, origin, placement, count);
    if attributes["Active"] == true {
        backlog.consumers = 1;
        backlog.obstacle = Some("its client is connected; stop it".into());
    } else if topic.contains(',') {
        backlog.obstacle = Some("it is on a list of topics".into());
    } else if no_local.is_empty() {
        // The attribute `NoLocal` is always false while the client is offline.
        let why = "Classic does not show whether it is no-local, and would empty it after a wrong \
                   guess; name those that are with --no-local, or give --no-local none";
        backlog.obstacle = Some(why.into());
    }
    Ok(((client_id.into(), name.into()), backlog))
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
