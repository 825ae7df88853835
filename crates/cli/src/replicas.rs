//! `ferrymq replicas`, which lists and changes the group of replicas.

use std::time::Duration;

use ferrymq_admin::{GroupView, ReplicaView};
use ferrymq_net::HostPort;
use http::Method;
use serde_json::json;

use crate::api::{self, Api};
use crate::{Failure, output};

const EXAMPLES: &str = "Examples:
  ferrymq replicas
  ferrymq replicas add mq4:7000
  ferrymq replicas move-leader mq2:7000 --api https://mq1:8161 --user root";

const HEADINGS: [&str; 4] = ["REPLICA", "ROLE", "STATE", ">LAG"];

const PATH: &str = "/api/replicas";

/// How often, and for how long, `move-leader` asks whether the replica has taken over.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const POLLS: usize = 100;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    list: ListOptions,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Lists the replicas, as `ferrymq replicas` alone does
    List(ListOptions),
    /// Adds a replica that is running with an empty data directory
    Add(Target),
    /// Removes a replica from the group
    Remove(Target),
    /// Makes a replica the leader, which disconnects every client
    MoveLeader(Target),
}

#[derive(clap::Args)]
struct ListOptions {
    /// Writes one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

#[derive(clap::Args)]
struct Target {
    /// The replica's HOST:PORT, as in its --replica
    address: HostPort,
    #[command(flatten)]
    broker: api::BrokerOptions,
}

pub(crate) async fn run(options: Options) -> Result<(), Failure> {
    let path = |address: &HostPort| format!("{PATH}/{}", api::segment(&address.to_string()));
    match options.command.unwrap_or(Command::List(options.list)) {
        Command::List(options) => list(options).await,
        Command::Add(Target { address, broker }) => {
            let body = json!({ "address": address }).to_string();
            change(&broker.open()?, Method::POST, PATH, body).await?;
            output::line(&format!("added {address}, which has a vote once it has caught up"))
        }
        Command::Remove(Target { address, broker }) => {
            change(&broker.open()?, Method::DELETE, &path(&address), String::new()).await?;
            output::line(&format!("removed {address}"))
        }
        Command::MoveLeader(Target { address, broker }) => {
            let api = broker.open()?;
            change(&api, Method::POST, &(path(&address) + "/lead"), String::new()).await?;
            wait_for_leader(&api, &address.to_string()).await?;
            output::line(&format!("{address} is the leader"))
        }
    }
}

async fn list(ListOptions { json, broker }: ListOptions) -> Result<(), Failure> {
    let group = broker.open()?.get(PATH, &[]).await?;
    if json {
        return output::line(&output::json(&group));
    }
    let GroupView { replica, leader, items, .. } = api::parse(group)?;
    output::table(Some(HEADINGS), items.into_iter().map(row))?;
    if leader.is_none() {
        output::note(&format!("{replica} reaches no leader"));
    }
    Ok(())
}

async fn change(api: &Api, method: Method, path: &str, body: String) -> Result<(), Failure> {
    let answer = api.request(method, path, body).await?;
    if answer.0.is_success() { Ok(()) } else { api.check_response(answer).map(drop) }
}

async fn wait_for_leader(api: &Api, address: &str) -> Result<(), Failure> {
    for _ in 0..POLLS {
        // A request fails if it is under way when the leader changes.
        if api.get(PATH, &[]).await.is_ok_and(|group| group["leader"] == address) {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Err(Failure::other(format!("{address} has not taken over; `ferrymq replicas` shows who leads")))
}

fn row(ReplicaView { address, role, reachable, lag }: ReplicaView) -> [String; 4] {
    let state = if reachable { "up" } else { "down" };
    [address, role.name().into(), state.into(), lag.map_or("-".into(), |lag| lag.to_string())]
}
