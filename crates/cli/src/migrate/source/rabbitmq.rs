//! Lists the queues of RabbitMQ.
//!
//! The names come from the management API or a definitions file. The counts come from the AMQP
//! management node of RabbitMQ 4, because a file has none and the API's are seconds old.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use ferrymq_amqp::codec::{AnyTarget, Attach, Encoded, Fields, SenderSettleMode, Target};
use ferrymq_amqp::message::{Sections, write_value};
use ferrymq_amqp::transport::LinkId;
use ferrymq_jms::{Id, Value};
use serde::Deserialize;
use serde_json::json;

use super::Source;
use crate::api::{self, Api};
use crate::failure::{Failure, FailureKind};
use crate::migrate::client::Client;
use crate::migrate::inventory::{Accuracy, Backlog, Inventory, Origin, Placement};
use crate::migrate::message::Message;

const MANAGEMENT: &str = "/management";

/// Where the names of the queues come from.
pub(super) enum Catalog {
    Api(Box<Api>),
    Definitions(PathBuf),
}

#[derive(Deserialize)]
struct Definitions {
    queues: Vec<Definition>,
    #[serde(default)]
    exchanges: Vec<Definition>,
}

/// A queue or an exchange.
#[derive(Deserialize)]
struct Definition {
    name: String,
    /// An export of one virtual host leaves this out.
    vhost: Option<String>,
    #[serde(rename = "type", default)]
    kind: String,
    #[serde(default)]
    exclusive: bool,
}

impl Catalog {
    async fn read(&self) -> Result<Definitions, Failure> {
        match self {
            Self::Api(api) => {
                let query = [("disable_stats", Some("true".into()))];
                let queues = api.get("/api/queues", &query).await?;
                let exchanges = api.get("/api/exchanges", &query).await?;
                serde_json::from_value(json!({"queues": queues, "exchanges": exchanges})).map_err(
                    |why| Failure::other(format!("--from-api is not RabbitMQ's API: {why}")),
                )
            }
            Self::Definitions(path) => {
                let json = fs::read(path).map_err(|why| why.to_string());
                let read = json
                    .and_then(|json| serde_json::from_slice(&json).map_err(|why| why.to_string()));
                read.map_err(|why| {
                    FailureKind::Usage.because(format!("cannot read {}: {why}", path.display()))
                })
            }
        }
    }
}

pub(super) async fn list(
    source: &Source,
    catalog: &Catalog,
    virtual_host: &str,
) -> Result<Inventory, Failure> {
    let Definitions { queues, exchanges } = catalog.read().await?;
    let is_here = |one: &Definition| one.vhost.as_ref().is_none_or(|name| name == virtual_host);
    let (queues, elsewhere): (Vec<_>, Vec<_>) = queues.into_iter().partition(is_here);
    let mut inventory = Inventory::default();
    if let Catalog::Definitions(path) = catalog {
        inventory.warnings.push(format!(
            "only the queues in {} were checked, {} in this virtual host; RabbitMQ may have others",
            path.display(),
            queues.len()
        ));
    }
    for name in elsewhere.into_iter().filter_map(|queue| queue.vhost).collect::<BTreeSet<_>>() {
        let warning = format!("the virtual host {name} has queues too; give --from-virtual-host");
        inventory.warnings.push(warning);
    }
    for Definition { name, .. } in
        exchanges.iter().filter(|one| is_here(one) && one.kind == "x-delayed-message")
    {
        inventory.problems.push(format!("any delayed messages that the exchange {name} holds"));
    }

    let mut client = source.connect(None).await?;
    let links = attach_management(&mut client).await?;
    for Definition { name, exclusive, .. } in queues {
        let address = format!("/queues/{}", api::segment(&name));
        let description = match exclusive {
            true => Err("it is exclusive to one connection".into()),
            false => describe(&mut client, links, &address).await?,
        };
        let origin = Origin::Queue { address, capability: "queue" };
        let mut backlog = Backlog::new(name.clone(), origin, Placement::of_queue(&name), 0);
        backlog.accuracy = Accuracy::ReadyOnly;
        match description {
            Ok(Description { count, consumers, is_stream }) => {
                (backlog.count, backlog.consumers) = (count, consumers);
                backlog.obstacle =
                    is_stream.then(|| "it is a stream, which a consumer cannot empty".into());
            }
            Err(why) => backlog.obstacle = Some(why),
        }
        inventory.backlogs.push(backlog);
    }
    client.close().await?;
    Ok(inventory)
}

/// Attaches the link pair for requests and replies.
async fn attach_management(client: &mut Client) -> Result<(LinkId, LinkId), Failure> {
    let address = Some(MANAGEMENT.to_owned());
    let replies = Attach {
        snd_settle_mode: SenderSettleMode::Settled,
        target: Some(AnyTarget::Node(Target { address, ..Target::default() })),
        properties: Fields(vec![("paired".into(), Encoded::new(&true))]),
        ..Attach::receiver("management", MANAGEMENT)
    };
    let requests = Attach { role: replies.role.opposite(), ..replies.clone() };
    let attached = async { Ok((client.attach(requests).await?, client.attach(replies).await?)) };
    attached.await.map_err(|why: Failure| why.and("migrating needs RabbitMQ 4.0 or later"))
}

struct Description {
    /// The messages that are ready. Those that a consumer holds are not counted.
    count: u64,
    consumers: u64,
    is_stream: bool,
}

/// Returns the figures of the queue at `address`, or why RabbitMQ gives none.
async fn describe(
    client: &mut Client,
    links: (LinkId, LinkId),
    address: &str,
) -> Result<Result<Description, String>, Failure> {
    let mut body = Vec::new();
    write_value(&Value::Null, &mut body);
    let mut request = Message::with_body(&body);
    request.properties.message_id = Some(Id::String(address.into()));
    request.properties.to = Some(address);
    request.properties.subject = Some("GET");
    request.properties.reply_to = Some("$me");
    let reply = client.request(links, request.encode()).await?;
    let body = Sections::parse(&reply).ok().and_then(|sections| sections.body().next());
    let body = body.and_then(|(_, value)| value.to_value().ok()).unwrap_or(Value::Null);
    let field = |name| match &body {
        Value::Map(fields) => {
            fields.iter().find(|(key, _)| key.as_str() == Some(name)).map(|(_, value)| value)
        }
        _ => None,
    };
    let number = |name| u64::try_from(field(name)?.as_i64()?).ok();
    let is_stream = field("type").and_then(Value::as_str) == Some("stream");
    Ok(match number("message_count").zip(number("consumer_count")) {
        Some((count, consumers)) => Ok(Description { count, consumers, is_stream }),
        None => Err(format!("RabbitMQ does not count it: {body}")),
    })
}
