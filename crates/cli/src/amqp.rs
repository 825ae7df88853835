//! Opens an AMQP 1.0 session with any broker, and turns the client library's errors into failures.

use std::fmt::Display;

use fe2o3_amqp::connection::{ConnectionHandle, ConnectionStopReason, OpenError};
use fe2o3_amqp::link::{
    DetachError, IllegalLinkStateError, LinkStateError, ReceiverAttachError, RecvError, SendError,
    SenderAttachError, SessionStopReason,
};
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::definitions::{self, AmqpError, ErrorCondition, Fields};
use fe2o3_amqp::types::primitives::{Array, Symbol};
use fe2o3_amqp::types::sasl::SaslCode;
use fe2o3_amqp::{Connection, Session};
use ferrymq_jms::Address;
use ferrymq_net::{Login, Protocol, Url};
use tokio::time::timeout;
use uuid::Uuid;

use crate::connection::{BrokerEndpoint, ConnectionOptions, HANDSHAKE_TIMEOUT};
use crate::failure::{Failure, FailureKind};
use crate::{local_broker, sasl};

/// The idle time-out, after which a silent broker counts as lost.
const IDLE_MILLIS: u32 = 60_000;

#[derive(clap::Args)]
pub(crate) struct AddressOptions {
    /// A queue's name, or an address in the broker's spelling, such as /topic/prices
    pub(crate) address: String,
    /// A bare name is that of a topic
    #[arg(long)]
    topic: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct BrokerOptions {
    /// The broker: amqp://, amqps://, amqp+ws:// or amqp+wss://, then HOST[:PORT] [default: the
    /// first address in FERRYMQ_LISTEN, or amqp://localhost:5672]
    #[arg(long, env = "FERRYMQ_URL", hide_env_values = true)]
    url: Option<String>,
    /// A virtual host, as the broker spells it, such as vhost:shop for RabbitMQ
    #[arg(long, value_name = "NAME", env = "FERRYMQ_VIRTUAL_HOST")]
    virtual_host: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// An open AMQP connection and its one session.
pub(crate) struct AmqpClient {
    connection: ConnectionHandle<()>,
    pub(crate) session: SessionHandle<()>,
}

impl AddressOptions {
    /// Returns the terminus capabilities that a JMS client sends for a bare name. Without them,
    /// Artemis treats the name as a topic.
    pub(crate) fn capabilities(&self) -> Result<Option<Array<Symbol>>, Failure> {
        let only = |kind: &str| Ok(Some(vec![Symbol::from(kind)].into()));
        match (Address::is_bare(&self.address), self.topic) {
            (true, is_topic) => only(if is_topic { "topic" } else { "queue" }),
            (false, false) => Ok(None),
            (false, true) => {
                Err(FailureKind::Usage.because("--topic is for a name with no prefix"))
            }
        }
    }
}

impl BrokerOptions {
    pub(crate) async fn open(self) -> Result<AmqpClient, Failure> {
        let endpoint = endpoint(self.url, self.connection)?;
        let profile = match endpoint.url.login.clone() {
            Some(Login { user, password }) => SaslProfile::Plain { username: user, password },
            None => SaslProfile::Anonymous,
        };
        let mut builder = Connection::builder()
            .container_id(format!("ferrymq-{}", Uuid::new_v4()))
            .hostname(self.virtual_host.as_deref().unwrap_or(&endpoint.url.host))
            .properties(Fields::from_iter([("product".into(), "ferrymq".into())]))
            .idle_time_out(IDLE_MILLIS);
        let stream = endpoint.dial().await?;
        let open = async {
            let mut transport = sasl::begin(stream).await?;
            builder.negotiate_sasl(&mut transport, profile).await?;
            builder.open_with_stream(sasl::end(transport)).await
        };
        let opened = timeout(HANDSHAKE_TIMEOUT, open).await;
        let opened = opened.map_err(|_| endpoint.wrong_protocol("AMQP 1.0", "it is silent"))?;
        let mut connection = opened.map_err(|error| open_failure(&endpoint, error))?;
        match Session::begin(&mut connection).await {
            Ok(session) => Ok(AmqpClient { connection, session }),
            // In AMQP, a broker refuses a connection by opening it and then closing it with an
            // error.
            Err(error) => Err(match timeout(HANDSHAKE_TIMEOUT, connection.close()).await {
                Ok(Err(fe2o3_amqp::connection::Error::RemoteClosedWithError(why))) => refusal(&why),
                _ => lost(error),
            }),
        }
    }
}

impl AmqpClient {
    /// Ends the session and closes the connection. Errors are ignored, because the work is done.
    pub(crate) async fn close(mut self) {
        let _ = timeout(HANDSHAKE_TIMEOUT, async {
            let _ = self.session.end().await;
            self.connection.close().await
        })
        .await;
    }
}

/// Returns the broker that `--url` names, or else the local one.
pub(crate) fn endpoint(
    url: Option<String>,
    connection: ConnectionOptions,
) -> Result<BrokerEndpoint, Failure> {
    let url = match url {
        Some(url) => url,
        None => format!("amqp://{}", local_broker::authority("FERRYMQ_LISTEN", 5672)?),
    };
    let url = parse_url(&url, "--url")?;
    let name = url.to_string();
    connection.into_endpoint(url, name, "--url or FERRYMQ_URL")
}

/// Parses the AMQP URL that was given with `flag`.
pub(crate) fn parse_url(url: &str, flag: &str) -> Result<Url, Failure> {
    let wrong = |why| FailureKind::Usage.because(format!("{flag}: {why}"));
    let url = url.parse::<Url>().map_err(wrong)?;
    match url.protocol {
        Protocol::Amqp => Ok(url),
        _ => Err(wrong("this command speaks AMQP, so use amqp://")),
    }
}

/// Converts the broker's error into a failure that quotes its description.
pub(crate) fn refusal(error: &definitions::Error) -> Failure {
    let code = match error.condition {
        ErrorCondition::AmqpError(AmqpError::UnauthorizedAccess) => FailureKind::Denied,
        ErrorCondition::AmqpError(AmqpError::NotFound) => FailureKind::NotFound,
        ErrorCondition::ConnectionError(_) => FailureKind::Unavailable,
        _ => FailureKind::Failed,
    };
    code.because(error.description.clone().unwrap_or_else(|| format!("{:?}", error.condition)))
}

pub(crate) fn unreadable(cause: impl Display) -> Failure {
    Failure::other(format!("a message cannot be read, and is left in its queue: {cause}"))
}

pub(crate) fn lost(cause: impl Display) -> Failure {
    FailureKind::Unavailable.because(format!("the connection to the broker is lost: {cause}"))
}

fn open_failure(endpoint: &BrokerEndpoint, error: OpenError) -> Failure {
    match error {
        OpenError::SaslError { code, additional_data } => {
            let said = additional_data.map(|text| String::from_utf8_lossy(&text).into_owned());
            match code {
                SaslCode::Auth => {
                    endpoint.login_refused(said.as_deref().unwrap_or("it is not known there"))
                }
                _ => FailureKind::Unavailable
                    .because("the broker cannot check a login at the moment"),
            }
        }
        OpenError::NotImplemented(_) if endpoint.url.login.is_none() => {
            endpoint.login_refused("none was given")
        }
        OpenError::NotImplemented(_) => {
            endpoint.login_refused("it takes no password here, or only over TLS")
        }
        OpenError::RemoteClosedWithError(why) => refusal(&why),
        OpenError::Io(cause) => endpoint.wrong_protocol("AMQP 1.0", cause),
        other => endpoint.wrong_protocol("AMQP 1.0", other),
    }
}

impl From<SessionStopReason> for Failure {
    fn from(reason: SessionStopReason) -> Self {
        match reason {
            SessionStopReason::RemoteEndedWithError(why)
            | SessionStopReason::ConnectionStopped(ConnectionStopReason::RemoteClosedWithError(
                why,
            )) => refusal(&why),
            _ => lost("it ended without a reason"),
        }
    }
}

/// The client library has a separate error type for each call, and all of them have these variants.
macro_rules! link_errors {
    ($($error:ident $(| $detached:ident)?,)*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                match error {
                    $error::RemoteClosedWithError(why) $(| $error::$detached(why))? => refusal(&why),
                    $error::SessionStopped(reason) => reason.into(),
                    other => Self::other(format!("the link to the broker failed: {other}")),
                }
            }
        }
    )*};
}

link_errors! {
    SenderAttachError,
    ReceiverAttachError,
    DetachError | RemoteDetachedWithError,
    LinkStateError | RemoteDetachedWithError,
}

impl From<IllegalLinkStateError> for Failure {
    fn from(error: IllegalLinkStateError) -> Self {
        LinkStateError::from(error).into()
    }
}

impl From<SendError> for Failure {
    fn from(error: SendError) -> Self {
        match error {
            SendError::LinkStateError(error) => error.into(),
            SendError::Detached(error) => error.into(),
            other => Self::other(other),
        }
    }
}

impl From<RecvError> for Failure {
    fn from(error: RecvError) -> Self {
        match error {
            RecvError::LinkStateError(error) => error.into(),
            RecvError::MessageDecode(error) => unreadable(error.source),
            other => Self::other(other),
        }
    }
}
