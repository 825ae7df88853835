//! `ferrymq serve`, which runs the broker, and `ferrymq check`, which validates its settings.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use clap::builder::BoolishValueParser;
use ferrymq_admin::{BrokerState, SettingsReload};
use ferrymq_net::{HostPort, MulticastUrl};
use ferrymq_router::NodeName;
use ferrymq_store::tools::{self, Directory};
use ferrymq_system::{allocator, descriptors};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{Level, error, warn};

use super::Error;
use super::log::{Log, LogFormat};
use crate::config::{
    self, AllowedHost, AllowedOrigin, Config, Endpoint, Listener, LogLevel, Plaintext, StoreUrl,
};
use crate::formats::FORMATS;
use crate::links::Links;
use crate::server::{self, Server, SettingsSource};

const READY: &str = "ready for STOMP, AMQP 1.0 and OpenWire clients";

/// The flags that say where a broker's files are.
#[derive(Clone, clap::Args)]
pub(super) struct FileOptions {
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE", env = "FERRYMQ_CONFIG")]
    config: Option<PathBuf>,
    /// Where persistent messages are kept [default: ./ferrymq-data]
    #[arg(long, global = true, value_name = "DIR", env = "FERRYMQ_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// The file of users [default: users.toml in the data directory]
    #[arg(long, global = true, value_name = "FILE", env = "FERRYMQ_USERS")]
    users: Option<PathBuf>,
}

#[derive(Clone, clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    files: FileOptions,
    /// A host and port for clients of every protocol; repeatable [default: 5672, 61613, 61614 and
    /// 61616 on loopback]
    #[arg(long, value_name = "ADDR", env = "FERRYMQ_LISTEN", value_delimiter = ',')]
    listen: Vec<Endpoint>,
    /// The host and port of the console, the HTTP API and the metrics [default: 8161 on loopback]
    #[arg(long, value_name = "ADDR", env = "FERRYMQ_HTTP")]
    http: Option<Endpoint>,
    /// The three or five brokers that replicate the journal, each as HOST:PORT
    #[arg(long, value_name = "ADDRS", env = "FERRYMQ_REPLICAS", value_delimiter = ',')]
    replicas: Vec<HostPort>,
    /// Which of --replicas this broker is
    #[arg(long, value_name = "ADDR", env = "FERRYMQ_REPLICA")]
    replica: Option<HostPort>,
    /// Where to listen for the other replicas [default: the port of --replica]
    #[arg(long, value_name = "ADDR", env = "FERRYMQ_REPLICA_LISTEN")]
    replica_listen: Option<Endpoint>,
    /// A file with the secret that the replicas share, which they need off loopback
    #[arg(long, value_name = "FILE", env = "FERRYMQ_REPLICA_SECRET_FILE")]
    replica_secret_file: Option<PathBuf>,
    /// Keeps the journal in PostgreSQL, where brokers elect one active: postgres://USER@HOST/DB
    #[arg(long, value_name = "URL", env = "FERRYMQ_STORE", hide_env_values = true)]
    store: Option<StoreUrl>,
    /// The host and port at which other nodes reach this broker, and clients after a failover or
    /// through --discovery
    #[arg(long, value_name = "ADDR", env = "FERRYMQ_ADVERTISE")]
    advertise: Option<HostPort>,
    /// Announces the broker to ActiveMQ clients and to other nodes: multicast://default
    #[arg(long, value_name = "URL", env = "FERRYMQ_DISCOVERY")]
    discovery: Option<MulticastUrl>,
    /// Makes the broker a node of a network, with this name
    #[arg(long, value_name = "NAME", env = "FERRYMQ_NODE")]
    node: Option<NodeName>,
    /// Another node, as amqp://[USER:PASSWORD@]HOST[:PORT] or amqps://; repeatable
    #[arg(long, value_name = "URL", env = "FERRYMQ_PEER", value_delimiter = ',')]
    #[arg(hide_env_values = true)]
    peer: Vec<String>,
    /// Keeps nothing on disk, so that no message survives a restart
    #[arg(long, env = "FERRYMQ_IN_MEMORY", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    in_memory: Option<bool>,
    /// Lets clients in without a login, on addresses other than loopback too
    #[arg(long, env = "FERRYMQ_ALLOW_ANONYMOUS", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    allow_anonymous: Option<bool>,
    /// Serves data that has had users with no logins from now on; it is needed for one start only
    #[arg(long)]
    forget_users: bool,
    /// A PEM file with the broker's certificate chain, which turns on TLS on every port
    #[arg(long, value_name = "FILE", env = "FERRYMQ_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with its private key [default: the certificate's file]
    #[arg(long, value_name = "FILE", env = "FERRYMQ_TLS_KEY")]
    tls_key: Option<PathBuf>,
    /// A PEM file with the authorities whose client certificates count as logins
    #[arg(long, value_name = "FILE", env = "FERRYMQ_TLS_CLIENT_CA")]
    tls_client_ca: Option<PathBuf>,
    /// From where clients may connect without TLS, once the broker has users or a certificate
    /// [default: loopback]
    #[arg(long, value_name = "FROM", env = "FERRYMQ_PLAINTEXT")]
    plaintext: Option<Plaintext>,
    /// Names other than loopback's that the HTTP port answers to while no login is needed;
    /// repeatable
    #[arg(long, value_name = "HOST", env = "FERRYMQ_ALLOWED_HOSTS", value_delimiter = ',')]
    allowed_hosts: Vec<AllowedHost>,
    /// Origins of other web pages that may open a WebSocket or call the HTTP port; repeatable
    #[arg(long, value_name = "ORIGIN", env = "FERRYMQ_ALLOWED_ORIGINS", value_delimiter = ',')]
    allowed_origins: Vec<AllowedOrigin>,
    /// The least severe level to log: error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL", env = "FERRYMQ_LOG")]
    log: Option<Level>,
    /// How to write each line of the log
    #[arg(long, value_name = "FORMAT", env = "FERRYMQ_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

/// The flags and the log of a running broker, which each reload of its file needs.
struct Process {
    options: Options,
    log: Log,
}

impl SettingsSource for Process {
    fn parse(&self, text: &str) -> Result<Config, config::Error> {
        let file = self.options.files.config.as_deref().map(|path| (path, text));
        self.options.clone().override_file(Config::parse(file)?)
    }

    fn apply(&self, config: &Config) {
        self.log.set_level(config.log.map(|LogLevel(level)| level));
    }
}

impl FileOptions {
    pub(super) fn load(self) -> Result<Config, config::Error> {
        let config = Config::load(self.config.as_deref())?;
        Ok(self.override_file(config))
    }

    fn override_file(self, mut config: Config) -> Config {
        config.data_dir = self.data_dir.or(config.data_dir);
        config.users = self.users.or(config.users);
        config
    }
}

impl Options {
    fn into_config(self) -> Result<Config, config::Error> {
        let config = Config::load(self.files.config.as_deref())?;
        self.override_file(config)
    }

    /// Returns the keys of the settings file for which a flag or a variable is given.
    fn overridden_keys(&self) -> impl Iterator<Item = String> {
        let flags = [
            ("data_dir", self.files.data_dir.is_some()),
            ("users", self.files.users.is_some()),
            ("listener", !self.listen.is_empty()),
            ("http", self.http.is_some()),
            ("replicas", !self.replicas.is_empty()),
            ("replica", self.replica.is_some()),
            ("replica_listen", self.replica_listen.is_some()),
            ("replica_secret_file", self.replica_secret_file.is_some()),
            ("store", self.store.is_some()),
            ("advertise", self.advertise.is_some()),
            ("discovery", self.discovery.is_some()),
            ("network.node", self.node.is_some()),
            ("network.peers", !self.peer.is_empty()),
            ("in_memory", self.in_memory.is_some()),
            ("allow_anonymous", self.allow_anonymous.is_some()),
            ("tls.certificate", self.tls_cert.is_some()),
            ("tls.key", self.tls_key.is_some()),
            ("tls.client_ca", self.tls_client_ca.is_some()),
            ("tls.plaintext", self.plaintext.is_some()),
            ("allowed_hosts", !self.allowed_hosts.is_empty()),
            ("allowed_origins", !self.allowed_origins.is_empty()),
            ("log", self.log.is_some()),
        ];
        flags.into_iter().filter(|(_, is_given)| *is_given).map(|(key, _)| key.into())
    }

    fn override_file(self, mut config: Config) -> Result<Config, config::Error> {
        config.overridden.extend(self.overridden_keys());
        let mut config = self.files.override_file(config);
        config.log = self.log.map(LogLevel).or(config.log);
        config.tls.certificate = self.tls_cert.or(config.tls.certificate);
        config.tls.key = self.tls_key.or(config.tls.key);
        config.tls.client_ca = self.tls_client_ca.or(config.tls.client_ca);
        config.tls.plaintext = self.plaintext.unwrap_or(config.tls.plaintext);
        if !self.allowed_hosts.is_empty() {
            config.allowed_hosts = self.allowed_hosts;
        }
        if !self.allowed_origins.is_empty() {
            config.allowed_origins = self.allowed_origins;
        }
        if !self.replicas.is_empty() {
            config.replicas = self.replicas;
        }
        config.replica = self.replica.or(config.replica);
        config.replica_listen = self.replica_listen.or(config.replica_listen);
        config.replica_secret_file = self.replica_secret_file.or(config.replica_secret_file);
        config.store = self.store.or(config.store);
        config.advertise = self.advertise.or(config.advertise);
        config.discovery = self.discovery.or(config.discovery);
        config.network.node = self.node.or(config.network.node);
        if !self.peer.is_empty() {
            let urls = self.peer.iter().map(|url| url.parse().map_err(config::Error::Peer));
            config.network.peers = urls.collect::<Result<_, _>>()?;
        }
        config.forget_users = self.forget_users;
        config.http = self.http.or(config.http);
        config.in_memory = self.in_memory.unwrap_or(config.in_memory);
        config.allow_anonymous = self.allow_anonymous.unwrap_or(config.allow_anonymous);
        if !self.listen.is_empty() {
            let plain = |address| Listener { address, dialect: Default::default() };
            config.listeners = self.listen.into_iter().map(plain).collect();
        }
        Ok(config)
    }
}

pub(super) fn check(options: Options) -> Result<(), Error> {
    let config = options.into_config()?;
    let ((authenticator, _), database) = (config.load_security()?, config.database()?);
    Links::new(&config).map_err(server::Error::from)?;
    if config.replication()?.is_none() {
        server::refuse_replica_directory(&config)?;
    }
    // A journal in PostgreSQL is not examined, because `check` opens no connections.
    let has_local_journal = !config.in_memory && database.is_none() && config.data_dir().is_dir();
    if has_local_journal && !authenticator.has_users() && !config.forget_users {
        // Reading the journal keeps every segment open, so the limit on open files is raised first.
        descriptors::limit();
        if tools::has_had_users(FORMATS, &Directory(config.data_dir().into()))? {
            return Err(server::Error::UsersMissing(config.users_file()).into());
        }
    }
    Ok(writeln!(io::stdout(), "the settings are valid")?)
}

pub(super) fn run(options: Options) -> Result<(), Error> {
    let (format, log) = (options.log_format, Log::start(options.log_format, options.log));
    let served = serve(Process { options, log }.into());
    match format {
        LogFormat::Text => served,
        LogFormat::Json => served.inspect_err(|error| error!("{error}")).or(Err(Error::Logged)),
    }
}

fn serve(process: Arc<Process>) -> Result<(), Error> {
    let format = process.options.log_format;
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    ferrymq_net::busy_poll::enable(&mut builder)?;
    let runtime = builder.thread_keep_alive(allocator::IDLE_THREAD_LIFE).enable_all().build()?;
    let served = runtime.block_on(async {
        // The handler is installed first, because by default SIGHUP ends the process. One that
        // arrives during start-up is acted on afterwards.
        let hangups = signal(SignalKind::hangup())?;
        let config = process.options.clone().into_config()?;
        process.apply(&config);
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let server = Server::start(config, Some(process)).await?;
        tokio::spawn(reload_on_hangup(hangups, server.reloads.clone()));
        let watched = server.state.clone();
        tokio::spawn(allocator::release_memory_periodically(move || match &*watched.borrow() {
            BrokerState::Active(router, _) => Some(router.resources().allowance()),
            BrokerState::NotReady(_) => None,
        }));
        // A closed standard output is no reason to stop.
        let _ = announce(&server, format);
        if server.waits_for().is_some() {
            let ready = server.has_been_ready.clone();
            tokio::spawn(async move {
                ready.cancelled().await;
                let _ = format.print(READY);
            });
        }
        let stop = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        };
        Ok(server.run_until(stop).await?)
    });
    // Dropping the runtime would wait forever for a read of the users or a certificate that hangs.
    runtime.shutdown_timeout(std::time::Duration::from_secs(2));
    served
}

async fn reload_on_hangup(mut hangups: Signal, reloads: Arc<dyn SettingsReload>) {
    while hangups.recv().await.is_some() {
        // A reload that is attempted logs its own outcome.
        if let Err(refusal) = reloads.reload().await {
            warn!("ignoring SIGHUP: {}", refusal.reason);
        }
    }
}

fn announce(server: &Server, format: LogFormat) -> io::Result<()> {
    let state = server.waits_for().unwrap_or(READY);
    let listening = server.addresses.iter().map(|address| format!("listening on {address}"));
    let http = server.http_addresses.iter().map(|address| format!("http on {address}"));
    listening.chain(http).chain([state.into()]).try_for_each(|line| format.print(&line))
}
