//! Parses a database URL as libpq does, with environment variables for the parts that it omits.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_store::InvalidUrl;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio_postgres::Config;
use tokio_postgres::config::Host;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::error::describe;
use super::tls::Tls;

const SCHEMES: [&str; 2] = ["postgres://", "postgresql://"];

/// Each supported URL parameter, and the environment variable that supplies its default.
const PARAMETERS: [(&str, &str); 14] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The idle time before TCP keepalives start, so that firewalls do not drop an idle connection.
const KEEPALIVE: Duration = Duration::from_secs(30);

type Parameters = BTreeMap<&'static str, String>;

/// A database and how to log in to it. Neither `Display` nor `Debug` shows the password.
#[derive(Clone)]
pub struct Database {
    pub(super) name: Arc<str>,
    /// The settings for each host, in the order in which the hosts are tried.
    pub(super) servers: Vec<Config>,
    pub(super) tls: MakeRustlsConnect,
}

impl Database {
    /// Parses a `postgres://` URL. This also reads the `PG*` environment variables and any
    /// certificate files, but does not connect.
    pub fn parse(url: &str) -> Result<Self, InvalidUrl> {
        Self::parse_in(url, |name| std::env::var(name).ok()).map_err(InvalidUrl)
    }

    fn parse_in(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut given = split(url.trim())?;
        for (key, name) in PARAMETERS {
            if let Some(value) = variable(name).filter(|value| !value.is_empty()) {
                given.entry(key).or_insert(value);
            }
        }
        let [mode, roots, certificate, key, hosts, ports] =
            ["sslmode", "sslrootcert", "sslcert", "sslkey", "host", "port"]
                .map(|key| given.remove(key));
        let tls = Tls::new(mode, roots, certificate, key, variable("HOME"))?;
        given.entry("application_name").or_insert("ferrymq".into());

        let hosts = hosts.ok_or("it names no host")?;
        let ports: Vec<_> = ports.as_deref().unwrap_or_default().split(',').collect();
        if ports.len() > 1 && ports.len() != hosts.split(',').count() {
            return Err("it has more ports than one, but not one for each host".into());
        }
        let hosts = hosts.split(',').zip(ports.into_iter().cycle());
        let servers: Vec<_> =
            hosts.map(|(host, port)| server(host, port, &given, &tls)).collect::<Result<_, _>>()?;
        Ok(Self { name: name(&servers).into(), servers, tls: tls.connector })
    }
}

/// Splits `postgres://user:password@host:port,host:port/dbname?key=value` into its parameters.
fn split(url: &str) -> Result<Parameters, String> {
    let rest = SCHEMES.iter().find_map(|scheme| url.strip_prefix(scheme));
    let rest = rest.ok_or("expected one such as postgres://user@host/database")?;
    let (login, rest) = rest.split_once('@').unwrap_or(("", rest));
    if login.contains(['/', '?']) || rest.contains('@') {
        return Err("write @, / and ? in a name or password as %40, %2F and %3F".into());
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut pairs = vec![("user", user), ("password", password), ("dbname", dbname)];
    pairs.extend([("host", &*hosts), ("port", &*ports)]);
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').ok_or("a parameter has no `=`")?;
        let known = PARAMETERS.iter().find(|(known, _)| *known == key).ok_or_else(|| {
            // The key is not quoted if it could be the part of a password after an unescaped `&`.
            let key = if query.contains("password=") { "a parameter" } else { key };
            format!("{key} is not among {}", PARAMETERS.map(|(known, _)| known).join(", "))
        })?;
        pairs.push((known.0, value));
    }
    let decode = |(key, value)| match percent_decode_str(value).decode_utf8() {
        Ok(value) => Ok((key, value.into_owned())),
        Err(_) => Err(format!("its {key} is not UTF-8")),
    };
    pairs.into_iter().filter(|(_, value)| !value.is_empty()).map(decode).collect()
}

fn host_and_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, port)) => (host, port.strip_prefix(':').unwrap_or(port)),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

fn server(host: &str, port: &str, given: &Parameters, tls: &Tls) -> Result<Config, String> {
    if host.is_empty() {
        return Err("one of its hosts is empty".into());
    }
    let pairs = given.iter().map(|(key, value)| (*key, value.as_str()));
    let pairs = pairs.chain([("host", host), ("port", port)]);
    let query: Vec<_> = pairs
        .map(|(key, value)| format!("{key}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)))
        .collect();
    let mut config: Config =
        format!("postgres://?{}", query.join("&")).parse().map_err(|error| describe(&error))?;
    // As in libpq, a Unix socket never has TLS.
    if !host.starts_with('/') {
        config.ssl_mode(tls.mode);
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(CONNECT_TIMEOUT);
    }
    config.keepalives_idle(KEEPALIVE);
    Ok(config)
}

fn name(servers: &[Config]) -> String {
    let address = |server: &Config| match (&server.get_hosts()[0], server.get_ports()[0]) {
        (Host::Tcp(host), port) if host.contains(':') => format!("[{host}]:{port}"),
        (Host::Tcp(host), port) => format!("{host}:{port}"),
        (Host::Unix(path), port) => format!("[{}]:{port}", path.display()),
    };
    let addresses: Vec<_> = servers.iter().map(address).collect();
    let dbname = servers[0].get_dbname().or(servers[0].get_user()).unwrap_or_default();
    format!("postgres://{}/{dbname}", addresses.join(","))
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio_postgres::config::SslMode;

    use super::*;

    fn parse(url: &str) -> Result<Database, String> {
        Database::parse_in(url, |_| None)
    }

    #[test]
    fn each_host_gets_the_login_and_its_own_port() {
        let database = parse("postgresql://ann:p%40ss+@one,[::1]:6000/mq?sslmode=require").unwrap();
        assert_eq!(format!("{database:?}"), "postgres://one:5432,[::1]:6000/mq");
        for server in database.servers {
            assert_eq!(server.get_user(), Some("ann"));
            assert_eq!(server.get_password(), Some(&b"p@ss+"[..]));
            assert_eq!(server.get_ssl_mode(), SslMode::Require);
        }
    }

    #[test]
    fn the_environment_fills_only_what_the_url_leaves_out() {
        let variable = |name: &str| ["PGPASSWORD", "PGUSER"].contains(&name).then(|| "env".into());
        let database = Database::parse_in("postgres://ann@/mq?host=/run/pg", variable).unwrap();
        assert_eq!(database.to_string(), "postgres://[/run/pg]:5432/mq");
        assert_eq!(database.servers[0].get_user(), Some("ann"));
        assert_eq!(database.servers[0].get_password(), Some(&b"env"[..]));
    }

    #[test]
    fn what_would_not_work_as_in_libpq_is_refused() {
        for (url, cause) in [
            ("mysql://host/db", "expected one such as"),
            ("postgres:///db", "no host"),
            ("postgres://a,,b/db", "is empty"),
            ("postgres://host:http/db", "port"),
            ("postgres://a,b,c/db?port=1,2", "one for each host"),
            ("postgres://host/db?sslcrl=list", "sslcrl is not among"),
            ("postgres://host/db?sslmode=allow", "sslmode"),
            ("postgres://host/db?sslmode=verify-full", "needs sslrootcert"),
            ("postgres://host/db?sslmode=require&sslrootcert=system", "verify-full"),
            ("postgres://host/db?sslrootcert=/no/such/file", "/no/such/file"),
            ("postgres://host/db?sslcert=client.pem", "sslkey"),
        ] {
            let error = parse(url).unwrap_err();
            assert!(error.contains(cause), "{url}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn no_part_of_a_password_is_shown_however_it_is_typed(marks in "[@/?&=:,%#\\[\\] ]{0,3}") {
            let password = format!("SECRET{marks}SECRET");
            for url in [
                format!("postgres://ann:{password}@host/db"),
                format!("postgres://ann@host/db?password={password}"),
                format!("postgres://host/db?password={password}"),
                format!("host=host password={password}"),
            ] {
                let shown = format!("{:?}", parse(&url));
                prop_assert!(!shown.contains("SECRET"), "{shown}");
            }
        }
    }
}
