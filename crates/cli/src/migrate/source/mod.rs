//! The broker that the messages come from. Its messages are read over AMQP 1.0, but each product
//! lists its destinations in its own way.

mod artemis;
mod classic;
mod classic_jobs;
mod classic_origins;
mod jolokia;
mod rabbitmq;

use std::path::PathBuf;

use ferrymq_net::{ClientTlsSettings, Url};

use self::classic_origins::OriginalDestinations;
use self::jolokia::Jolokia;
use self::rabbitmq::Catalog;
use super::client::Client;
use super::inventory::{Backlog, Inventory, Origin};
use super::report::Outcome;
use super::transfer::Migration;
use crate::amqp;
use crate::api::{Api, HttpUrl};
use crate::connection::BrokerEndpoint;
use crate::failure::{Failure, FailureKind};

#[derive(clap::Args)]
#[command(next_help_heading = "The old broker")]
pub(super) struct SourceOptions {
    /// Its AMQP 1.0 port: amqp:// or amqps://, then HOST[:PORT]
    #[arg(long, value_name = "URL")]
    from: String,
    /// Logs in, with the password from --from-password-file, FERRYMQ_FROM_PASSWORD or a prompt
    #[arg(long, value_name = "NAME")]
    from_user: Option<String>,
    /// A file whose first line is the password
    #[arg(long, value_name = "FILE", requires = "from_user")]
    from_password_file: Option<PathBuf>,
    /// A PEM file with the authorities to trust, in place of the system's
    #[arg(long, value_name = "FILE")]
    from_ca: Option<PathBuf>,
    /// A PEM file with a client certificate and its private key
    #[arg(long, value_name = "FILE")]
    from_cert: Option<PathBuf>,
    /// Classic's Jolokia or RabbitMQ's management API [default: http://HOST:8161/api/jolokia, or
    /// http://HOST:15672]
    #[arg(long, value_name = "URL")]
    from_api: Option<String>,
    /// RabbitMQ's virtual host [default: /]
    #[arg(long, value_name = "NAME")]
    from_virtual_host: Option<String>,
    /// Takes RabbitMQ's queues from an export of its definitions, in place of its management API
    #[arg(long, value_name = "FILE", conflicts_with = "from_api")]
    definitions: Option<PathBuf>,
    /// A client id, for Artemis's subscriptions whose names have several dots
    #[arg(long, value_name = "ID")]
    client_id: Vec<String>,
    /// A no-local subscription of Classic, or `none`; its subscriptions are moved only with this
    #[arg(long, value_name = "CLIENT:NAME")]
    no_local: Vec<String>,
}

pub(super) struct Source {
    endpoint: BrokerEndpoint,
    /// The host name in the open frame, by which RabbitMQ selects a virtual host.
    hostname: Option<String>,
    product: Product,
}

enum Product {
    Artemis { client_ids: Vec<String> },
    Classic { jolokia: Jolokia, no_local: Vec<String> },
    RabbitMq { catalog: Catalog, virtual_host: String },
}

impl Source {
    /// Connects once, to learn which product the broker is.
    pub(super) async fn open(options: SourceOptions) -> Result<Self, Failure> {
        let SourceOptions { from_api, from_virtual_host, definitions, client_id, no_local, .. } =
            options;
        let url = amqp::parse_url(&options.from, "--from")?;
        let tls =
            ClientTlsSettings { ca: options.from_ca, certificate: options.from_cert, key: None };
        if !url.tls && tls != ClientTlsSettings::default() {
            let why = format!("--from-ca and --from-cert are for TLS, and {url} has none");
            return Err(FailureKind::Usage.because(why));
        }
        let name = url.to_string();
        let mut endpoint = BrokerEndpoint::new(url, name, "--from", "--from-", tls)?;
        if let Some(user) = options.from_user {
            endpoint.log_in(user, options.from_password_file, "FERRYMQ_FROM_PASSWORD")?;
        }
        let hostname = from_virtual_host.as_ref().map(|name| format!("vhost:{name}"));
        let client = Client::open(&endpoint, hostname.as_deref(), None).await?;
        let name = client.product();
        client.close().await?;

        let (is_artemis, is_rabbitmq) = (name.contains("artemis"), name == "rabbitmq");
        let misplaced = [
            ("--from-api", from_api.is_some() && is_artemis),
            ("--from-virtual-host", from_virtual_host.is_some() && !is_rabbitmq),
            ("--definitions", definitions.is_some() && !is_rabbitmq),
            ("--client-id", !client_id.is_empty() && !is_artemis),
            ("--no-local", !no_local.is_empty() && (is_artemis || is_rabbitmq)),
        ];
        if let Some((flag, _)) = misplaced.iter().find(|(_, is_misplaced)| *is_misplaced) {
            return Err(FailureKind::Usage.because(format!("{flag} does not apply to {name}")));
        }
        let api = |default, protocol| management_api(&endpoint, from_api, default, protocol);
        let product = if is_artemis {
            Product::Artemis { client_ids: client_id }
        } else if is_rabbitmq {
            let catalog = match definitions {
                Some(path) => Catalog::Definitions(path),
                None => Catalog::Api(Box::new(api((15672, ""), "RabbitMQ's management API")?)),
            };
            Product::RabbitMq { catalog, virtual_host: from_virtual_host.unwrap_or("/".into()) }
        } else if name == "activemq" {
            let jolokia = Jolokia::new(api((8161, "/api/jolokia"), "Jolokia's protocol")?);
            Product::Classic { jolokia, no_local }
        } else {
            let why = format!("--from: {name:?} is not ActiveMQ Classic, Artemis or RabbitMQ");
            return Err(FailureKind::Usage.because(why).and("a bridge can drain any broker"));
        };
        Ok(Self { endpoint, hostname, product })
    }

    /// Returns text that tells this source from others in the state file. It has no login.
    pub(super) fn identity(&self) -> String {
        let virtual_host = self.hostname.as_deref().unwrap_or_default();
        format!("{}/{virtual_host}", self.endpoint.url.authority())
    }

    pub(super) async fn connect(&self, client_id: Option<&str>) -> Result<Client, Failure> {
        Client::open(&self.endpoint, self.hostname.as_deref(), client_id).await
    }

    /// Lists and counts the backlogs, and changes nothing.
    pub(super) async fn list(&self) -> Result<Inventory, Failure> {
        let mut inventory = match &self.product {
            Product::Artemis { client_ids } => {
                artemis::list(self.connect(None).await?, client_ids).await?
            }
            Product::Classic { jolokia, no_local } => classic::list(jolokia, no_local).await?,
            Product::RabbitMq { catalog, virtual_host } => {
                rabbitmq::list(self, catalog, virtual_host).await?
            }
        };
        // Jobs go last, so that the subscriptions that they fire into exist.
        inventory.backlogs.sort_by_cached_key(|backlog| {
            (matches!(backlog.origin, Origin::ClassicScheduler { .. }), backlog.name.clone())
        });
        Ok(inventory)
    }

    /// Makes the scheduled messages of one of Artemis's queues available to a consumer.
    pub(super) async fn release_scheduled(&self, backlog: &Backlog) -> Result<(), Failure> {
        artemis::release_scheduled(self.connect(None).await?, backlog).await
    }

    /// Returns the means to find where dead letters came from, if they do not say so themselves.
    pub(super) fn original_destinations<'a>(
        &'a self,
        origin: &'a Origin,
    ) -> Option<OriginalDestinations<'a>> {
        let Origin::ClassicDeadLetters { mbean, .. } = origin else { return None };
        Some(OriginalDestinations::new(self.jolokia(), mbean))
    }

    /// Moves the jobs of Classic's scheduler.
    pub(super) async fn move_jobs(
        &self,
        mbean: &str,
        migration: &Migration<'_>,
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        classic_jobs::move_all(self.jolokia(), mbean, migration, outcome).await
    }

    fn jolokia(&self) -> &Jolokia {
        match &self.product {
            Product::Classic { jolokia, .. } => jolokia,
            _ => unreachable!("only Classic's backlogs have MBeans"),
        }
    }
}

/// Returns the API that `--from-api` names, or else the one at the product's default port and path.
fn management_api(
    broker: &BrokerEndpoint,
    given: Option<String>,
    (port, path): (u16, &str),
    protocol: &'static str,
) -> Result<Api, Failure> {
    let url = match given {
        Some(url) => url,
        None if broker.url.tls => {
            let why = "give --from-api, because its default would send the password without TLS";
            return Err(FailureKind::Usage.because(why));
        }
        None => format!("http://{}{path}", Url { port, ..broker.url.clone() }.authority()),
    };
    Api::foreign(broker, HttpUrl::parse(&url, "--from-api")?, protocol, "--from-api")
}
