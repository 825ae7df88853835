//! The connection and login options that all client commands share.

use std::env;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use ferrymq_net::{ClientTlsSettings, Dialer, Login, Stream, Url, read_password_file};
use tokio::time::timeout;

use crate::failure::{Failure, FailureKind};

/// How long a broker may take to complete a handshake or to answer a close.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);

/// The prefix of the flags in [`ConnectionOptions`].
const OWN_FLAGS: &str = "--";

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct ConnectionOptions {
    /// Logs in, with the password from --password-file, FERRYMQ_PASSWORD or a prompt
    #[arg(long, short, value_name = "NAME", env = "FERRYMQ_USER")]
    user: Option<String>,
    /// A file whose first line is the password
    #[arg(long, value_name = "FILE", env = "FERRYMQ_PASSWORD_FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// A PEM file with the authorities to trust, in place of the system's
    #[arg(long, value_name = "FILE", env = "FERRYMQ_CA")]
    ca: Option<PathBuf>,
    /// A PEM file with a client certificate
    #[arg(long, value_name = "FILE", env = "FERRYMQ_CERT")]
    cert: Option<PathBuf>,
    /// A PEM file with its private key [default: the certificate's file]
    #[arg(long, value_name = "FILE", env = "FERRYMQ_KEY", requires = "cert")]
    key: Option<PathBuf>,
}

/// A broker to connect to, with its login and TLS settings.
pub(crate) struct BrokerEndpoint {
    pub(crate) url: Url,
    tls_settings: ClientTlsSettings,
    dialer: Dialer,
    /// The broker's URL without the login, for error messages.
    name: String,
    /// The option and variable that select the broker, for error messages.
    option: &'static str,
    /// How the flags for this broker's login and certificates begin, for error messages.
    flag_prefix: &'static str,
}

impl ConnectionOptions {
    /// Applies these options to `url`. `--user` overrides a login in the URL.
    pub(crate) fn into_endpoint(
        self,
        url: Url,
        name: String,
        option: &'static str,
    ) -> Result<BrokerEndpoint, Failure> {
        let tls_settings = ClientTlsSettings { ca: self.ca, certificate: self.cert, key: self.key };
        if !url.tls && tls_settings != ClientTlsSettings::default() {
            let reason = format!("--ca and --cert are for TLS, and {name} has none");
            return Err(FailureKind::Usage.because(reason));
        }
        let mut endpoint = BrokerEndpoint::new(url, name, option, OWN_FLAGS, tls_settings)?;
        if let Some(user) = self.user {
            endpoint.log_in(user, self.password_file, "FERRYMQ_PASSWORD")?;
        }
        Ok(endpoint)
    }
}

impl BrokerEndpoint {
    pub(crate) fn new(
        url: Url,
        name: String,
        option: &'static str,
        flag_prefix: &'static str,
        tls_settings: ClientTlsSettings,
    ) -> Result<Self, Failure> {
        let dialer =
            Dialer::new(&tls_settings).map_err(|error| FailureKind::Usage.because(error))?;
        Ok(Self { url, tls_settings, dialer, name, option, flag_prefix })
    }

    /// Returns another port of the same broker. It has the same certificates, and the same login
    /// unless `url` has its own.
    pub(crate) fn other_port(
        &self,
        mut url: Url,
        name: String,
        option: &'static str,
    ) -> Result<Self, Failure> {
        url.login = url.login.or_else(|| self.url.login.clone());
        Self::new(url, name, option, self.flag_prefix, self.tls_settings.clone())
    }

    /// Sets the login, with the password from `file`, the environment `variable` or a prompt.
    pub(crate) fn log_in(
        &mut self,
        user: String,
        file: Option<PathBuf>,
        variable: &str,
    ) -> Result<(), Failure> {
        let flag = self.flag_prefix;
        let password = password(&user, file, variable)?.ok_or_else(|| {
            FailureKind::Usage.because(format!(
                "{flag}user needs a password: give {flag}password-file or {variable}"
            ))
        })?;
        self.url.login = Some(Login { user, password });
        Ok(())
    }

    pub(crate) async fn dial(&self) -> Result<Stream, Failure> {
        let dialled = timeout(HANDSHAKE_TIMEOUT, self.dialer.dial(&self.url)).await;
        dialled.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())).map_err(|error| {
            let Self { name, option, flag_prefix, .. } = self;
            let failure =
                FailureKind::Unavailable.because(format!("cannot connect to {name}: {error}"));
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => failure.and(format!(
                    "use a name that its certificate has, and give its authority with \
                     {flag_prefix}ca"
                )),
                Some(_) => failure.and("check that it has TLS on that port"),
                None if *flag_prefix != OWN_FLAGS => failure.and(format!("check {option}")),
                None => failure.and(format!(
                    "start a broker with `ferrymq serve`, or say where yours is with {option}"
                )),
            }
        })
    }

    /// Returns the failure for a server that accepts the connection but does not speak `protocol`.
    pub(crate) fn wrong_protocol(&self, protocol: &str, cause: impl Display) -> Failure {
        let Self { name, option, .. } = self;
        let reason = format!("{name} does not answer in {protocol}: {cause}");
        FailureKind::Unavailable
            .because(reason)
            .and(format!("check the scheme and the port in {option}"))
    }

    pub(crate) fn login_refused(&self, cause: impl Display) -> Failure {
        let failure =
            FailureKind::Denied.because(format!("{} refused the login: {cause}", self.name));
        match self.url.login {
            Some(_) => failure,
            None => failure.and(format!("log in with {}user NAME", self.flag_prefix)),
        }
    }
}

fn password(user: &str, file: Option<PathBuf>, variable: &str) -> Result<Option<String>, Failure> {
    if let Some(file) = file {
        return read_password_file(&file).map(Some).map_err(|why| FailureKind::Usage.because(why));
    }
    // The prompt uses the terminal directly, so standard input may still be a pipe.
    let prompt = || rpassword::prompt_password(format!("Password for {user}: ")).ok();
    Ok(env::var(variable).ok().or_else(|| io::stderr().is_terminal().then(prompt).flatten()))
}
