//! The FerryMQ that receives the messages. They are sent over AMQP, and counted over HTTP.
//!
//! No address reaches a client's own durable subscription. Its backlog is therefore sent to a
//! staging queue, and moved from there with the API, which a crash cannot leave half done.

use ferrymq_admin::Handled;
use ferrymq_amqp::codec::{self, AnyTarget, Attach};
use ferrymq_jms::{Address, Conversion, Kind, Limits, Selector};
use http::Method;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::client::Client;
use super::inventory::{
    Backlog, Inventory, Origin, Placement, Subscription, queue_address, topic_address,
};
use super::message::TOPIC;
use super::room::Room;
use super::transfer::Link;
use crate::amqp;
use crate::api::{self, Api};
use crate::connection::{BrokerEndpoint, ConnectionOptions};
use crate::failure::{Failure, FailureKind};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct TargetOptions {
    /// FerryMQ's AMQP port [default: the first address in FERRYMQ_LISTEN, or amqp://localhost:5672]
    #[arg(long, env = "FERRYMQ_URL", hide_env_values = true)]
    url: Option<String>,
    /// FerryMQ's HTTP port [default: the address in FERRYMQ_HTTP, or http://localhost:8161]
    #[arg(long, value_name = "URL", env = "FERRYMQ_API", hide_env_values = true)]
    api: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

pub(super) struct Target {
    endpoint: BrokerEndpoint,
    api: Api,
}

impl Target {
    /// Checks that both ports answer, and that `--url` is not the old broker's.
    pub(super) async fn open(options: TargetOptions) -> Result<Self, Failure> {
        let endpoint = amqp::endpoint(options.url, options.connection)?;
        let api = Api::beside(&endpoint, options.api)?;
        let client = Client::open(&endpoint, None, None).await?;
        let product = client.product();
        client.close().await?;
        if product != "ferrymq" {
            let why = format!("--url: {} is not FerryMQ, but {product:?}", endpoint.url);
            return Err(FailureKind::Usage.because(why));
        }
        api.get("/api/queues", &[("limit", Some("1".into()))]).await?;
        Ok(Self { endpoint, api })
    }

    /// Refuses a FerryMQ that stores nothing. Returns a warning if the user may not find that out.
    pub(super) async fn check_storage(&self) -> Result<Option<String>, Failure> {
        match self.api.get("/api/overview", &[]).await {
            Ok(overview) if overview["storage"].is_null() => Err(FailureKind::Usage.because(
                "FerryMQ runs with --in-memory, so it would lose the messages when it stops",
            )),
            Ok(_) => Ok(None),
            Err(why) if why.code == FailureKind::Denied => Ok(Some(
                "only a monitor or an administrator can see whether FerryMQ stores its messages; \
                 make sure that it does not run with --in-memory"
                    .into(),
            )),
            Err(why) => Err(why),
        }
    }

    /// Returns why `placement` cannot be used, if it cannot.
    pub(super) async fn obstacle(&self, placement: &Placement) -> Result<Option<String>, Failure> {
        let address = match placement {
            Placement::Various => return Ok(None),
            Placement::Subscription(subscription) => topic_address(&subscription.topic),
            addressable => addressable.to_string(),
        };
        let address = match Address::parse(&address, |_| Kind::Queue) {
            Ok(address) if address.targets().len() == 1 => address,
            Ok(_) => return Ok(Some(format!("FerryMQ reads {address:?} as a list"))),
            Err(why) => return Ok(Some(why.reason)),
        };
        let Placement::Subscription(wanted) = placement else { return Ok(None) };
        let selector = wanted.selector.as_deref().unwrap_or_default();
        if let Err(why) = Selector::narrow(None, selector, Conversion::Untyped, &Limits::default())
        {
            return Ok(Some(format!("FerryMQ refuses its selector: {}", why.reason)));
        }
        let differs = |found: &Value| {
            found["topics"] != json!([address.destination().name()])
                || found["selector"].as_str().unwrap_or_default().trim() != selector.trim()
        };
        let why = "FerryMQ has a subscription of this name with another topic or selector";
        match self.find(placement).await {
            Ok(found) => Ok(found.filter(differs).map(|_| why.into())),
            Err(why) if why.code == FailureKind::Failed => Ok(Some(why.reason)),
            Err(why) => Err(why),
        }
    }

    /// A subscription belongs to the first user who consumes from it, and creating one counts.
    pub(super) fn ownership_warning(&self, inventory: &Inventory) -> Option<String> {
        let user = &self.endpoint.url.login.as_ref()?.user;
        let mut placements = inventory.backlogs.iter().map(|backlog| &backlog.placement);
        placements.any(|placement| matches!(placement, Placement::Subscription(_))).then(|| {
            format!(
                "the clients' subscriptions that this creates belong to the user {user:?}, and \
                 other users need the manage permission on their topics to resume them"
            )
        })
    }

    /// A schedule fires with the permissions that its sender has at that time.
    pub(super) fn schedule_warning(&self, inventory: &Inventory) -> Option<String> {
        let user = &self.endpoint.url.login.as_ref()?.user;
        let has_jobs = |backlog: &Backlog| {
            matches!(backlog.origin, Origin::ClassicScheduler { .. }) && backlog.count > 0
        };
        inventory.backlogs.iter().any(has_jobs).then(|| {
            format!(
                "the schedules that Classic's jobs become belong to the user {user:?}, and stop \
                 firing if that user is removed, or is an LDAP or token user and disconnects"
            )
        })
    }

    /// Returns the room in `placement` or its staging queue, whichever has less, if one of them
    /// drops its oldest messages. Only those that exist have settings to read.
    pub(super) async fn room(&self, placement: &Placement) -> Result<Option<Room>, Failure> {
        let held = |found: &Value| found["messages"].as_u64().unwrap_or_default();
        let (mut places, mut staged) = (Vec::new(), 0);
        if let Placement::Subscription(_) = placement {
            let name = staging_queue(placement);
            staged = self.queue(&name).await?.as_ref().map_or(0, held);
            places.push((format!("the staging queue {name}"), queue_path(&name), staged));
        }
        if let Some(found) = self.find(placement).await? {
            let path = match placement {
                Placement::Queue(name) => queue_path(name),
                _ => format!("/api/subscriptions/{}", found["id"]),
            };
            places.push((placement.to_string(), path, held(&found) + staged));
        }
        let mut rooms = Vec::new();
        for (place, path, held) in places {
            let settings = self.get(&format!("{path}/settings")).await?;
            rooms.extend(settings.and_then(|settings| Room::of(&place, &settings, held)));
        }
        Ok(rooms.into_iter().min_by_key(|room| room.messages))
    }

    /// Creates a subscription that does not exist yet.
    pub(super) async fn prepare(&self, placement: &Placement) -> Result<(), Failure> {
        // The API shows a shared subscription as it does `topic::name`, so finding one proves
        // nothing. Creating either of them again is harmless.
        let is_unshared =
            matches!(placement, Placement::Subscription(one) if one.client_id.is_some());
        if is_unshared && self.find(placement).await?.is_some() {
            return Ok(());
        }
        match placement {
            Placement::Subscription(subscription) => self.subscribe(subscription).await,
            Placement::Addressed { topic, name } => {
                let (topic, name) = (api::segment(topic), api::segment(name));
                let path = format!("/api/topics/{topic}/subscriptions/{name}");
                self.change(Method::PUT, &path).await
            }
            Placement::Queue(_) | Placement::Various => Ok(()),
        }
    }

    /// Opens the link on which the messages for `placement` are sent. That creates a queue or a
    /// staging queue that does not exist yet.
    pub(super) async fn sender(&self, placement: &Placement) -> Result<Link, Failure> {
        let address = match placement {
            Placement::Various => None,
            Placement::Subscription(_) => Some(queue_address(&staging_queue(placement))),
            addressable => Some(addressable.to_string()),
        };
        let target = Some(AnyTarget::Node(codec::Target { address, ..Default::default() }));
        let mut client = Client::open(&self.endpoint, None, None).await?;
        Ok(Link {
            id: client.attach(Attach { target, ..Attach::sender("out", "") }).await?,
            client,
        })
    }

    /// Moves what this run or an earlier one has staged into its subscription. Until the transfer
    /// `is_complete`, the staging queue stays, because it has the duplicate ids.
    pub(super) async fn finish(
        &self,
        placement: &Placement,
        is_complete: bool,
    ) -> Result<(), Failure> {
        let Placement::Subscription(subscription) = placement else { return Ok(()) };
        let staging = staging_queue(placement);
        let stranded = |why: Failure| why.and(format!("its messages wait in the queue {staging}"));
        let Some(queue) = self.queue(&staging).await.map_err(stranded)? else { return Ok(()) };
        let path = queue_path(&staging);
        if queue["messages"] != 0 {
            let unstaged = match placement.has_wildcard() {
                true => self.unstage_by_topic(&subscription.name, &path).await,
                false => self.unstage(placement, &path).await,
            };
            unstaged.map_err(stranded)?;
        }
        let is_empty = self.queue(&staging).await?.is_some_and(|queue| queue["messages"] == 0);
        match is_complete && is_empty {
            true => self.change(Method::DELETE, &path).await,
            false => Ok(()),
        }
    }

    /// Returns how many messages `placement` holds or has passed on. Those that it has dropped,
    /// such as expired ones, do not count.
    pub(super) async fn arrivals(&self, placement: &Placement) -> Result<u64, Failure> {
        let Some(found) = self.find(placement).await? else { return Ok(0) };
        let counts = &found["counts"];
        let kept = [&found["messages"], &counts["acknowledged"], &counts["dead_lettered"]];
        Ok(kept.into_iter().filter_map(Value::as_u64).sum())
    }

    async fn unstage(&self, placement: &Placement, staging_path: &str) -> Result<(), Failure> {
        let gone = || Failure::other("the subscription is not there; is --api the same broker?");
        let subscription = self.find(placement).await?.ok_or_else(gone)?;
        let body = json!({"all": true, "to": format!("/subscriptions/{}", subscription["id"])});
        self.move_staged(staging_path, body).await
    }

    /// A move to a subscription with a wildcard must name one topic, which the messages then have
    /// as their destination. Consecutive messages of one topic are therefore moved together.
    async fn unstage_by_topic(&self, name: &str, staging_path: &str) -> Result<(), Failure> {
        let topic = |message: &Value| {
            let properties = message["properties"].as_array()?;
            Some(properties.iter().find(|one| one["name"] == TOPIC)?["value"].as_str()?.to_owned())
        };
        let path = format!("{staging_path}/messages");
        loop {
            let page = self.api.get(&path, &[("body", Some("0".into()))]).await?;
            let messages = page["items"].as_array().filter(|messages| !messages.is_empty());
            let Some(messages) = messages else { return Ok(()) };
            for run in messages.chunk_by(|one, next| topic(one) == topic(next)) {
                let topic =
                    topic(&run[0]).ok_or_else(|| Failure::other("a message has no topic"))?;
                let ids: Vec<_> = run.iter().map(|message| &message["id"]).collect();
                let body = json!({"ids": ids, "to": format!("{topic}::{name}")});
                self.move_staged(staging_path, body).await?;
            }
        }
    }

    async fn move_staged(&self, staging_path: &str, body: Value) -> Result<(), Failure> {
        let path = format!("{staging_path}/move");
        let answer = self.api.request(Method::POST, &path, body.to_string()).await?;
        let handled: Handled = api::parse(self.api.check_response(answer)?)?;
        match handled.skipped {
            0 => Ok(()),
            _ => Err(Failure::other(handled.reason.unwrap_or_default())),
        }
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<(), Failure> {
        let Subscription { client_id, name, topic, .. } = subscription;
        let mut client = Client::open(&self.endpoint, None, client_id.as_deref()).await?;
        client.attach_receiver(name, subscription.terminus(topic_address(topic))).await?;
        client.close().await
    }

    /// Returns the API's description of a queue or a durable subscription, if it exists.
    async fn find(&self, placement: &Placement) -> Result<Option<Value>, Failure> {
        let (name, client_id, topic) = match placement {
            Placement::Various => return Ok(None),
            Placement::Queue(name) => return self.queue(name).await,
            Placement::Addressed { topic, name } => (name, None, Some(topic)),
            Placement::Subscription(wanted) => (&wanted.name, wanted.client_id.as_deref(), None),
        };
        let mut ids = Vec::new();
        let visit = |one: Value| {
            let is_named = one["name"] == **name && one["client_id"].as_str() == client_id;
            let is_on_topic = topic.is_none_or(|topic| one["topics"] == json!([topic]));
            if is_named && is_on_topic && one["durable"] == true {
                ids.extend(one["id"].as_u64());
            }
            Ok(())
        };
        let query = [("search", Some(name.clone()))];
        self.api.list(("/api/subscriptions", "offset"), &query, usize::MAX, visit).await?;
        match ids[..] {
            // The figures in a list may be a second old.
            [id] => self.get(&format!("/api/subscriptions/{id}")).await,
            [] => Ok(None),
            _ => Err(Failure::other(format!("FerryMQ has several subscriptions named {name}"))),
        }
    }

    async fn queue(&self, name: &str) -> Result<Option<Value>, Failure> {
        self.get(&queue_path(name)).await
    }

    async fn get(&self, path: &str) -> Result<Option<Value>, Failure> {
        match self.api.get(path, &[]).await {
            Err(why) if why.code == FailureKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    async fn change(&self, method: Method, path: &str) -> Result<(), Failure> {
        match self.api.request(method, path, String::new()).await? {
            (status, _) if status.is_success() => Ok(()),
            refusal => self.api.check_response(refusal).map(drop),
        }
    }
}

fn queue_path(name: &str) -> String {
    format!("/api/queues/{}", api::segment(name))
}

/// Returns the name of a subscription's staging queue, which is the same in every run.
fn staging_queue(placement: &Placement) -> String {
    format!("ferrymq.migrate.{:016x}", xxh3_64(placement.to_string().as_bytes()))
}
