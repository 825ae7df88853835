//! A session with any AMQP 1.0 broker.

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
use tokio::time::timeout;
use uuid::Uuid;

use super::access::{Access, PATIENCE, Peer};
use super::failure::{Code, Failure};
use super::local;
use ferrymq_net::{Login, Protocol, Url};

/// A broker that is silent for this long is taken to be gone.
const IDLE_MILLIS: u32 = 60_000;

#[derive(clap::Args)]
pub(super) struct Place {
    /// A queue's name, or an address in the broker's spelling, such as /topic/prices
    pub(super) address: String,
    /// A bare name is that of a topic
    #[arg(long)]
    topic: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct Remote {
    /// The broker: amqp://, amqps://, amqp+ws:// or amqp+wss://, then HOST[:PORT] [default: the
    /// first address in FERRYMQ_LISTEN, or amqp://localhost:5672]
    #[arg(long, env = "FERRYMQ_URL", hide_env_values = true)]
    url: Option<String>,
    /// A virtual host, as the broker spells it, such as vhost:shop for RabbitMQ
    #[arg(long, value_name = "NAME", env = "FERRYMQ_VIRTUAL_HOST")]
    virtual_host: Option<String>,
    #[command(flatten)]
    access: Access,
}

pub(super) struct Conversation {
    connection: ConnectionHandle<()>,
    pub(super) session: SessionHandle<()>,
}

impl Place {
    /// What a JMS client would say of a bare name. Told nothing, Artemis takes it for a topic.
    pub(super) fn capabilities(&self) -> Result<Option<Array<Symbol>>, Failure> {
        let only = |kind: &str| Ok(Some(vec![Symbol::from(kind)].into()));
        match (Address::is_bare(&self.address), self.topic) {
            (true, is_topic) => only(if is_topic { "topic" } else { "queue" }),
            (false, false) => Ok(None),
            (false, true) => Err(Code::Usage.because("--topic is for a name with no prefix")),
        }
    }
}

impl Remote {
    pub(super) async fn open(self) -> Result<Conversation, Failure> {
        let url = match self.url {
            Some(url) => url,
            None => format!("amqp://{}", local::authority("FERRYMQ_LISTEN", 5672)?),
        };
        let url = url.parse::<Url>().map_err(|why| Code::Usage.because(format!("--url: {why}")))?;
        if url.protocol != Protocol::Amqp {
            return Err(Code::Usage.because("--url: this command speaks AMQP, so use amqp://"));
        }
        let name = url.to_string();
        let peer = self.access.reach(url, name, "--url or FERRYMQ_URL")?;
        let profile = match peer.url.login.clone() {
            Some(Login { user, password }) => SaslProfile::Plain { username: user, password },
            None => SaslProfile::Anonymous,
        };
        let builder = Connection::builder()
            .container_id(format!("ferrymq-{}", Uuid::new_v4()))
            .hostname(self.virtual_host.as_deref().unwrap_or(&peer.url.host))
            .properties(Fields::from_iter([("product".into(), "ferrymq".into())]))
            .idle_time_out(IDLE_MILLIS)
            .sasl_profile(profile);
        let opened = timeout(PATIENCE, builder.open_with_stream(peer.dial().await?)).await;
        let opened = opened.map_err(|_| peer.is_strange("AMQP 1.0", "it is silent"))?;
        let mut connection = opened.map_err(|error| not_opened(&peer, error))?;
        match Session::begin(&mut connection).await {
            Ok(session) => Ok(Conversation { connection, session }),
            // A broker can refuse a connection only after opening it.
            Err(error) => Err(match timeout(PATIENCE, connection.close()).await {
                Ok(Err(fe2o3_amqp::connection::Error::RemoteClosedWithError(why))) => refusal(&why),
                _ => lost(error),
            }),
        }
    }
}

impl Conversation {
    /// Says goodbye. By now nothing depends on the answer.
    pub(super) async fn close(mut self) {
        let _ = timeout(PATIENCE, async {
            let _ = self.session.end().await;
            self.connection.close().await
        })
        .await;
    }
}

/// The broker's own words.
pub(super) fn refusal(error: &definitions::Error) -> Failure {
    let code = match error.condition {
        ErrorCondition::AmqpError(AmqpError::UnauthorizedAccess) => Code::Denied,
        ErrorCondition::AmqpError(AmqpError::NotFound) => Code::NotFound,
        ErrorCondition::ConnectionError(_) => Code::Unavailable,
        _ => Code::Failed,
    };
    code.because(error.description.clone().unwrap_or_else(|| format!("{:?}", error.condition)))
}

pub(super) fn unreadable(cause: impl Display) -> Failure {
    Failure::other(format!("a message cannot be read, and is left in its queue: {cause}"))
}

fn lost(cause: impl Display) -> Failure {
    Code::Unavailable.because(format!("the connection to the broker is lost: {cause}"))
}

fn not_opened(peer: &Peer, error: OpenError) -> Failure {
    match error {
        OpenError::SaslError { code, additional_data } => {
            let said = additional_data.map(|text| String::from_utf8_lossy(&text).into_owned());
            match code {
                SaslCode::Auth => peer.denies(said.as_deref().unwrap_or("it is not known there")),
                _ => Code::Unavailable.because("the broker cannot check a login at the moment"),
            }
        }
        OpenError::NotImplemented(_) if peer.url.login.is_none() => peer.denies("none was given"),
        OpenError::NotImplemented(_) => peer.denies("it takes no password here, or only over TLS"),
        OpenError::RemoteClosedWithError(why) => refusal(&why),
        OpenError::Io(cause) => peer.is_strange("AMQP 1.0", cause),
        other => peer.is_strange("AMQP 1.0", other),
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

/// The library has a type of error for each call, and each has these two variants.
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
