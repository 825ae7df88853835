//! Reaching a broker, and logging in.

use std::env;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::timeout;

use super::failure::{Code, Failure};
use ferrymq_net::{Dialer, Login, Stream, Trust, Url, read_password_file};

/// How long a broker may take to answer a greeting.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct Access {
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

/// A broker that can be dialled.
pub(super) struct Peer {
    pub(super) url: Url,
    dialer: Dialer,
    /// Its URL, without the login.
    name: String,
    /// How the user can name another.
    option: &'static str,
}

impl Access {
    /// `--user` overrides a login in the URL.
    pub(super) fn reach(
        self,
        mut url: Url,
        name: String,
        option: &'static str,
    ) -> Result<Peer, Failure> {
        let trust = Trust { ca: self.ca, certificate: self.cert, key: self.key };
        if !url.tls && trust != Trust::default() {
            let reason = format!("--ca and --cert are for TLS, and {name} has none");
            return Err(Code::Usage.because(reason));
        }
        let dialer = Dialer::new(&trust).map_err(|error| Code::Usage.because(error))?;
        if let Some(user) = self.user {
            url.login = Some(Login { password: password(&user, self.password_file)?, user });
        }
        Ok(Peer { url, dialer, name, option })
    }
}

impl Peer {
    pub(super) async fn dial(&self) -> Result<Stream, Failure> {
        let dialled = timeout(PATIENCE, self.dialer.dial(&self.url)).await;
        dialled.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())).map_err(|error| {
            let Self { name, option, .. } = self;
            let failure = Code::Unavailable.because(format!("cannot connect to {name}: {error}"));
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => failure
                    .and("use a name that its certificate has, and give its authority with --ca"),
                Some(_) => failure.and("check that it has TLS on that port"),
                None => failure.and(format!(
                    "start a broker with `ferrymq serve`, or say where yours is with {option}"
                )),
            }
        })
    }

    /// Something is there, and does not answer as a broker does.
    pub(super) fn is_strange(&self, protocol: &str, cause: impl Display) -> Failure {
        let Self { name, option, .. } = self;
        let reason = format!("{name} does not answer in {protocol}: {cause}");
        Code::Unavailable.because(reason).and(format!("check the scheme and the port in {option}"))
    }

    pub(super) fn denies(&self, cause: impl Display) -> Failure {
        let failure = Code::Denied.because(format!("{} refused the login: {cause}", self.name));
        match self.url.login {
            Some(_) => failure,
            None => failure.and("log in with --user NAME"),
        }
    }
}

fn password(user: &str, file: Option<PathBuf>) -> Result<String, Failure> {
    if let Some(file) = file {
        return read_password_file(&file).map_err(|why| Code::Usage.because(why));
    }
    // The prompt is on the terminal itself, so standard input may be a pipe.
    let ask = || rpassword::prompt_password(format!("Password for {user}: ")).ok();
    let given = env::var("FERRYMQ_PASSWORD").ok();
    given.or_else(|| io::stderr().is_terminal().then(ask).flatten()).ok_or_else(|| {
        Code::Usage.because("--user needs a password: give --password-file or FERRYMQ_PASSWORD")
    })
}
