//! The `CONNECT` and `CONNECTED` frames, which negotiate the version and the heart-beats.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, Heartbeats, Limits, LoginRequest, Refusal};

use crate::frame::{Command, Frame, Version, Writer, to_text, unescape};
use crate::values::{self, invalid, parsed};

pub(super) const VERSIONS: &str = "1.0,1.1,1.2";

/// The value of the `server` header. It mentions ActiveMQ because stomp-php offers durable
/// subscriptions only to a server whose name it knows.
const SERVER: &str = concat!("FerryMQ/", env!("CARGO_PKG_VERSION"), " (ActiveMQ-compatible)");

/// The shortest heart-beat interval that the broker agrees to, in milliseconds.
const MIN_HEARTBEAT_MILLIS: u32 = 50;

/// The values that are negotiated from a client's `CONNECT` frame.
pub(super) struct ConnectRequest {
    pub(super) version: Version,
    pub(super) client_id: Option<Arc<str>>,
    /// The heart-beat intervals of the broker and of the client, in milliseconds. Zero means none.
    heartbeat_millis: (u32, u32),
}

impl ConnectRequest {
    pub(super) fn read(frame: &Frame<'_>, limits: &Limits) -> Result<Self, Refusal> {
        if !matches!(frame.command(), Command::Connect | Command::Stomp) {
            let reason = format!("the first frame must be CONNECT, not {}", frame.command().name());
            return Err(Condition::Malformed.because(reason));
        }
        let version = parsed(frame, "accept-version", negotiate_version)?.unwrap_or(Version::V1_0);
        let heartbeat_millis = match version {
            Version::V1_0 => None,
            _ => parsed(frame, "heart-beat", |name, offer| {
                negotiate_heartbeats(offer)
                    .ok_or_else(|| invalid(name, "two counts of milliseconds", offer))
            })?,
        };
        let heartbeat_millis = heartbeat_millis.unwrap_or_default();
        let client_id = frame.header("client-id");
        let client_id = client_id.as_deref().map(str::trim_ascii).filter(|id| !id.is_empty());
        let client_id = client_id.map(|id| values::name("client-id", id, limits.name_size));
        Ok(Self { version, client_id: client_id.transpose()?.map(Arc::from), heartbeat_millis })
    }

    pub(super) fn write_connected(&self, out: &mut Vec<u8>, session_id: u64) {
        Writer::new(out, self.version, Command::Connected)
            .raw("version", self.version.name())
            .display(
                "heart-beat",
                format_args!("{},{}", self.heartbeat_millis.0, self.heartbeat_millis.1),
            )
            .number("session", session_id)
            .raw("server", SERVER)
            .end();
    }

    /// Returns the heart-beat deadlines. The broker sends at half its interval, because some
    /// clients tolerate no delay.
    pub(super) fn heartbeats(&self, limits: &Limits) -> Heartbeats {
        let interval = |millis: u32| (millis > 0).then(|| Duration::from_millis(millis.into()));
        Heartbeats {
            send_within: interval(self.heartbeat_millis.0).map(|ours| ours / 2),
            expect_within: interval(self.heartbeat_millis.1)
                .map(|theirs| limits.allowed_silence(theirs)),
        }
    }
}

/// Returns the credentials in a `CONNECT` frame. An empty `login` counts as none, because several
/// clients send that when they have no credentials.
pub(super) fn login(frame: &Frame<'_>) -> LoginRequest {
    match frame.header("login").filter(|user| !user.is_empty()) {
        Some(user) => {
            // STOMP defines no escapes in `CONNECT`, but some clients escape the password anyway.
            let password = frame.header("passcode").unwrap_or_default();
            let unescaped = to_text(unescape(password.as_bytes()));
            let mut readings = vec![password.to_string(), unescaped.into_owned()];
            readings.dedup();
            LoginRequest::Password { user: user.into(), readings }
        }
        None => LoginRequest::Anonymous,
    }
}

fn negotiate_version(name: &str, accepted: &str) -> Result<Version, Refusal> {
    let shared = accepted.split(',').filter_map(|version| Version::named(version.trim_ascii()));
    shared.max().ok_or_else(|| invalid(name, "1.0, 1.1 or 1.2", accepted))
}

/// Returns the broker's and the client's interval for the client's `heart-beat` header, or `None`
/// if the header is malformed.
fn negotiate_heartbeats(offer: &str) -> Option<(u32, u32)> {
    let interval = |text: &str| match text.trim_ascii().parse::<u64>().ok()? {
        0 => Some(0),
        millis => Some(u32::try_from(millis).unwrap_or(u32::MAX).max(MIN_HEARTBEAT_MILLIS)),
    };
    let (can_send, wants) = offer.split_once(',')?;
    Some((interval(wants)?, interval(can_send)?))
}

pub(super) fn too_large(limits: &Limits) -> Refusal {
    let limit = limits.login_size;
    let reason = format!("the frame passes the limit of {limit} bytes before login (login_size)");
    Condition::LimitExceeded.because(reason)
}
