//! `CONNECT` and `CONNECTED`: agreeing on a version and on heart-beats.

use std::sync::Arc;
use std::time::Duration;

use ferrymq_jms::{Condition, Heartbeats, Limits, LoginRequest, Refusal};

use crate::frame::{Command, Frame, Version, Writer, unescape};
use crate::values::{self, invalid};

pub(super) const VERSIONS: &str = "1.0,1.1,1.2";

/// stomp-php offers durable subscriptions only to a server whose name it knows.
const SERVER: &str = concat!("FerryMQ/", env!("CARGO_PKG_VERSION"), " (ActiveMQ-compatible)");

/// The shortest interval that we agree to, in milliseconds.
const FASTEST_BEAT: u32 = 50;
const LEAST_GRACE: Duration = Duration::from_secs(1);

/// What a client's `CONNECT` settles.
pub(super) struct Greeting {
    pub(super) version: Version,
    pub(super) client_id: Option<Arc<str>>,
    /// Milliseconds between our heart-beats and between the client's. Zero is none.
    beats: (u32, u32),
}

impl Greeting {
    pub(super) fn read(frame: &Frame<'_>, limits: &Limits) -> Result<Self, Refusal> {
        if !matches!(frame.command(), Command::Connect | Command::Stomp) {
            let reason = format!("the first frame must be CONNECT, not {}", frame.command().name());
            return Err(Condition::Malformed.because(reason));
        }
        let version = frame.header("accept-version").map_or(Ok(Version::V1_0), |accepted| {
            let shared = accepted.split(',').filter_map(|name| Version::named(name.trim_ascii()));
            shared.max().ok_or_else(|| invalid("accept-version", "1.0, 1.1 or 1.2", &accepted))
        })?;
        let beats = match frame.header("heart-beat").filter(|_| version > Version::V1_0) {
            Some(offer) => agree_on_beats(&offer)
                .ok_or_else(|| invalid("heart-beat", "two counts of milliseconds", &offer))?,
            None => (0, 0),
        };
        let client_id = frame.header("client-id");
        let client_id = client_id.as_deref().map(str::trim_ascii).filter(|id| !id.is_empty());
        let client_id = client_id.map(|id| values::name("client-id", id, limits.name_size));
        Ok(Self { version, client_id: client_id.transpose()?.map(Arc::from), beats })
    }

    pub(super) fn answer(&self, out: &mut Vec<u8>, session: u64) {
        Writer::new(out, self.version, Command::Connected)
            .raw("version", self.version.name())
            .display("heart-beat", format_args!("{},{}", self.beats.0, self.beats.1))
            .number("session", session)
            .raw("server", SERVER)
            .end();
    }

    /// We beat early, because some clients allow no lateness, and allow the client much.
    pub(super) fn heartbeats(&self) -> Heartbeats {
        let interval = |millis: u32| (millis > 0).then(|| Duration::from_millis(millis.into()));
        Heartbeats {
            send_within: interval(self.beats.0).map(|ours| ours / 2),
            expect_within: interval(self.beats.1).map(|theirs| theirs + theirs.max(LEAST_GRACE)),
        }
    }
}

/// Several clients send an empty `login` when they have none.
pub(super) fn login(frame: &Frame<'_>) -> LoginRequest {
    match frame.header("login").filter(|user| !user.is_empty()) {
        Some(user) => {
            // STOMP has no escapes in this frame, but some clients write them all the same.
            let password = frame.header("passcode").unwrap_or_default();
            let mut readings = vec![password.to_string(), unescape(&password)];
            readings.dedup();
            LoginRequest::Password { user: user.into(), readings }
        }
        None => LoginRequest::Unnamed,
    }
}

fn agree_on_beats(offer: &str) -> Option<(u32, u32)> {
    let interval = |text: &str| match text.trim_ascii().parse::<u64>().ok()? {
        0 => Some(0),
        millis => Some(u32::try_from(millis).unwrap_or(u32::MAX).max(FASTEST_BEAT)),
    };
    let (can_send, wants) = offer.split_once(',')?;
    Some((interval(wants)?, interval(can_send)?))
}

pub(super) fn too_large(limits: &Limits) -> Refusal {
    let limit = limits.login_size;
    let reason = format!("the frame passes the limit of {limit} bytes before login (login_size)");
    Condition::LimitExceeded.because(reason)
}
