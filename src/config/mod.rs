//! Settings: one optional TOML file, overridden by the environment, overridden by the command line.

mod bridge;
mod file;
mod limits;
mod network;
mod replication;
mod store;
mod tls;
mod web;

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use ferrymq_auth::{self as auth, Authenticator};
use ferrymq_net::{HostPort, MulticastUrl, TlsError, TlsListener};
use ferrymq_router::{
    self as router, DeclaredQueue, DeclaredSubscription, PolicyRule, Quota, TopicPattern,
};
use ferrymq_stomp::Dialect;
use ferrymq_store::{DEFAULT_DIRECTORY, InvalidUrl, SharedStore, USERS_FILE};
use serde::Deserialize;
use toml::Spanned;
use tracing::Level;

use crate::formats::FORMATS;
pub(crate) use bridge::BridgeSettings;
pub(crate) use file::SettingsFile;
pub(crate) use limits::Limits;
pub(crate) use network::NetworkSettings;
#[cfg(feature = "replication")]
pub(crate) use replication::Replication;
pub(crate) use store::StoreUrl;
pub(crate) use tls::Plaintext;
use tls::Tls;
pub(crate) use web::{AllowedHost, AllowedOrigin, ConsoleSettings};

/// All settings. `docs/settings.md` describes each key.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    pub(crate) data_dir: Option<PathBuf>,
    pub(crate) in_memory: bool,
    pub(crate) store: Option<StoreUrl>,
    pub(crate) replicas: Vec<HostPort>,
    pub(crate) replica: Option<HostPort>,
    pub(crate) replica_listen: Option<Endpoint>,
    pub(crate) replica_secret_file: Option<PathBuf>,
    pub(crate) advertise: Option<HostPort>,
    pub(crate) discovery: Option<MulticastUrl>,
    pub(crate) users: Option<PathBuf>,
    pub(crate) allow_anonymous: bool,
    pub(crate) tls: Tls,
    pub(crate) http: Option<Endpoint>,
    pub(crate) allowed_origins: Vec<AllowedOrigin>,
    pub(crate) allowed_hosts: Vec<AllowedHost>,
    pub(crate) console: ConsoleSettings,
    topics: Vec<TopicPattern>,
    #[serde(rename = "listener")]
    pub(crate) listeners: Vec<Listener>,
    pub(crate) limits: Limits,
    /// The quota of each user, by name.
    pub(crate) quotas: BTreeMap<String, Quota>,
    #[serde(rename = "policy")]
    policies: Vec<Spanned<PolicyRule>>,
    #[serde(rename = "queue")]
    queues: Vec<DeclaredQueue>,
    #[serde(rename = "subscription")]
    subscriptions: Vec<DeclaredSubscription>,
    #[serde(rename = "bridge")]
    pub(crate) bridges: Vec<BridgeSettings>,
    pub(crate) network: NetworkSettings,
    pub(crate) log: Option<LogLevel>,
    /// The file that the settings were read from.
    #[serde(skip)]
    pub(crate) file: Option<SettingsFile>,
    /// The keys of the file that a flag or the environment overrides.
    #[serde(skip)]
    pub(crate) overridden: Vec<String>,
    /// Whether to serve data that has had users although there are none now. This has no key and no
    /// environment variable, because one that was left set would expose the data after a later
    /// restore.
    #[serde(skip)]
    pub(crate) forget_users: bool,
    /// The addresses of the listeners, once they are bound.
    #[serde(skip)]
    pub(crate) listening: Vec<SocketAddr>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Listener {
    pub(crate) address: Endpoint,
    #[serde(default)]
    pub(crate) dialect: Dialect,
}

/// The socket addresses that a `host:port` resolves to.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Endpoint(pub(crate) Vec<SocketAddr>);

/// The least severe level that is logged.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the binary sets up the log"))]
pub(crate) struct LogLevel(pub(crate) Level);

/// Why the settings cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The file cannot be read as text.
    #[error("cannot read the settings in {0}: {1}")]
    Unreadable(PathBuf, io::Error),
    /// A key or value in the file is wrong.
    #[error("{0}: {1}")]
    File(PathBuf, Box<toml::de::Error>),
    /// A key or value is wrong on a line that may hold a password, so the line is not shown.
    #[error("{0}, line {1}: {2}")]
    SecretLine(PathBuf, usize, String),
    /// The database's URL is wrong.
    #[error(transparent)]
    Store(#[from] InvalidUrl),
    /// Two settings do not fit together.
    #[error("{0}")]
    Conflict(&'static str),
    /// The settings of replication do not fit together.
    #[error("{0}")]
    Replication(String),
    /// The keys of `[tls]` do not fit together.
    #[error("TLS is only half set up: {0}")]
    Tls(&'static str),
    /// A certificate or key cannot be used.
    #[error(transparent)]
    Certificate(#[from] TlsError),
    /// The users cannot be read.
    #[error(transparent)]
    Users(#[from] auth::Error),
    /// The users file that the settings name does not exist.
    #[error(
        "there is no file of users at {0}; `ferrymq user add NAME --admin --users {0}` makes it"
    )]
    NoUsers(PathBuf),
    /// The operator asked to serve without users, and this file has some.
    #[error("--forget-users is for data whose users are gone; leave it out, or remove {0} first")]
    UsersRemain(PathBuf),
    /// A peer's URL is wrong. It is not shown, because it may hold a password.
    #[cfg(feature = "cli")]
    #[error("--peer: {0}")]
    Peer(&'static str),
    /// A policy, or one of its keys, would apply to nothing.
    #[error("{0}: in the policy at line {1}, expected {2}")]
    EmptyPolicy(PathBuf, usize, &'static str),
    /// A path in the file is empty, or starts with a `~` that only a shell would expand.
    #[error("{0}: expected a path that is absolute or relative to this file, found {1:?}")]
    Path(PathBuf, PathBuf),
    /// An environment variable is wrong.
    #[error("{0}: {1}")]
    Environment(String, String),
    /// Clients on other machines could connect without a login.
    #[error(
        "{0} is not a loopback address, and anyone who can reach it could send and consume without \
         a login; add a user with `ferrymq user add NAME --admin --users {1}`, or pass \
         --allow-anonymous"
    )]
    Exposed(SocketAddr, PathBuf),
    /// Passwords would cross a network unencrypted.
    #[error(
        "{0} is not a loopback address, and the broker has users but no certificate, so their \
         passwords would cross the network in plain text; give it a certificate with --tls-cert, \
         or allow plain text with --plaintext always, FERRYMQ_PLAINTEXT=always or \
         plaintext = \"always\" in [tls]"
    )]
    Unencrypted(SocketAddr),
}

impl Config {
    /// Reads `file`, if there is one, and then the environment's `FERRYMQ_LIMITS_*`.
    pub(crate) fn load(file: Option<&Path>) -> Result<Self, Error> {
        let read = |path: &Path| {
            fs::read_to_string(path).map_err(|error| Error::Unreadable(path.into(), error))
        };
        let text = file.map(read).transpose()?;
        Self::parse(file.zip(text.as_deref()))
    }

    /// Like [`Self::load`], for a file whose text has been read.
    pub(crate) fn parse(file: Option<(&Path, &str)>) -> Result<Self, Error> {
        let (mut config, mut limits) = (Self::default(), toml::Table::new());
        if let Some((path, text)) = file {
            let line_at = |offset| text.as_bytes()[..offset].split(|byte| *byte == b'\n').count();
            let invalid = |error: toml::de::Error| {
                let line = line_at(error.span().unwrap_or_default().start);
                let shown = text.lines().nth(line - 1).unwrap_or_default().to_lowercase();
                match shown.contains('@') || shown.contains("pass") {
                    true => Error::SecretLine(path.into(), line, error.message().into()),
                    false => Error::File(path.into(), Box::new(error)),
                }
            };
            config = toml::from_str(text).map_err(invalid)?;
            for rule in &mut config.policies {
                let line = line_at(rule.span().start);
                rule.get_mut().line = line;
                if let Some(missing) = rule.get_ref().missing_key() {
                    return Err(Error::EmptyPolicy(path.into(), line, missing));
                }
            }
            if let Some(invalid_path) =
                config.paths().find(|entry| entry.starts_with("~") || **entry == *"")
            {
                return Err(Error::Path(path.into(), invalid_path.clone()));
            }
            // Paths are relative to the settings file, so they do not depend on the working
            // directory.
            config.paths().for_each(|entry| *entry = path.with_file_name("").join(&entry));
            let mut keys: toml::Table = text.parse().map_err(invalid)?;
            config.file = Some(SettingsFile::new(path, text, keys.clone()));
            if let Some(toml::Value::Table(table)) = keys.remove("limits") {
                limits = table;
            }
        }
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            if let Some(key) = name.strip_prefix("FERRYMQ_LIMITS_") {
                let value = value.parse().unwrap_or_else(|_| toml::Value::from(&*value));
                config.overridden.push(format!("limits.{}", key.to_lowercase()));
                limits.insert(key.to_lowercase(), value);
                config.limits = limits.clone().try_into().map_err(|error: toml::de::Error| {
                    Error::Environment(name.to_string(), error.message().into())
                })?;
            }
        }
        Ok(config)
    }

    pub(crate) fn data_dir(&self) -> &Path {
        self.data_dir.as_deref().unwrap_or(Path::new(DEFAULT_DIRECTORY))
    }

    pub(crate) fn users_file(&self) -> PathBuf {
        self.users.clone().unwrap_or_else(|| self.data_dir().join(USERS_FILE))
    }

    /// Returns the shared store that holds the journal, if one is configured.
    pub(crate) fn database(&self) -> Result<Option<Box<dyn SharedStore>>, Error> {
        let is_announced = self.network.node.is_some() || self.discovery.is_some();
        match &self.store {
            Some(_) if self.in_memory => Err(Error::Conflict("--store contradicts --in-memory")),
            Some(url) => Ok(Some(url.parse()?)),
            None if self.advertise.is_some() && !is_announced => {
                Err(Error::Conflict("--advertise needs --store, --node or --discovery"))
            }
            None => Ok(None),
        }
    }

    /// Reads the users and any certificate.
    pub(crate) fn load_security(&self) -> Result<(Authenticator, Option<TlsListener>), Error> {
        let authenticator = Authenticator::new(Some(self.users_file()), self.allow_anonymous)?;
        if !authenticator.has_users() {
            self.users.clone().map_or(Ok(()), |named| Err(Error::NoUsers(named)))?;
        } else if self.forget_users {
            return Err(Error::UsersRemain(self.users_file()));
        }
        let tls = self.tls.server_settings()?;
        self.check_exposure(authenticator.has_users())?;
        Ok((authenticator, tls.map(TlsListener::new).transpose()?))
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let Tls { certificate, key, client_ca, .. } = &mut self.tls;
        let own = [
            &mut self.data_dir,
            &mut self.users,
            &mut self.replica_secret_file,
            certificate,
            key,
            client_ca,
        ];
        let of_bridges = self.bridges.iter_mut().flat_map(BridgeSettings::paths);
        own.into_iter().flatten().chain(of_bridges).chain(self.network.paths())
    }

    /// Refuses an address beyond loopback that would take clients without a login, or passwords
    /// without TLS, unless the operator has allowed that.
    pub(crate) fn check_exposure(&self, has_users: bool) -> Result<(), Error> {
        let endpoints = self.listeners.iter().map(|listener| &listener.address).chain(&self.http);
        self.check_exposure_of(endpoints, has_users)
    }

    /// Applies the rule of [`Self::check_exposure`] to any `endpoints`.
    pub(crate) fn check_exposure_of<'a>(
        &self,
        endpoints: impl Iterator<Item = &'a Endpoint>,
        has_users: bool,
    ) -> Result<(), Error> {
        let mut addresses = endpoints.flat_map(|endpoint| &endpoint.0);
        let needs_certificate =
            self.tls.certificate.is_none() && self.tls.plaintext() != Plaintext::Always;
        match addresses.find(|address| !address.ip().to_canonical().is_loopback()) {
            Some(address) if has_users && needs_certificate => Err(Error::Unencrypted(*address)),
            Some(address) if !has_users && !self.allow_anonymous => {
                Err(Error::Exposed(*address, self.users_file()))
            }
            _ => Ok(()),
        }
    }

    /// Returns the settings that the router needs.
    pub(crate) fn for_router(&self) -> router::Settings {
        let advertised =
            self.advertise.as_ref().map(|advertised| (advertised.host.as_str(), advertised.port));
        router::Settings {
            limits: self.limits.for_protocols(),
            memory: self.limits.memory(),
            metadata: self.limits.metadata(),
            journal_size: self.limits.journal_size.0,
            quotas: self.quotas.clone(),
            formats: FORMATS,
            disk_free: self.limits.disk_free.0,
            subscriber_lag: self.limits.subscriber_lag.0,
            send_wait: self.limits.send_wait,
            topics: self.topics.clone(),
            rules: self.policies.iter().map(|rule| rule.get_ref().clone()).collect(),
            queues: self.queues.clone(),
            subscriptions: self.subscriptions.clone(),
            node: self.network.node_settings(advertised, &self.listening),
        }
    }
}

impl TryFrom<String> for LogLevel {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self).or(Err("expected error, warn, info or debug"))
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut addresses: Vec<_> = text
            .to_socket_addrs()
            .map_err(|error| format!("expected a host and port, such as 127.0.0.1:5672: {error}"))?
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        Ok(Self(addresses))
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
