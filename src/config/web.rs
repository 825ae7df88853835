//! The settings for browsers: the `[console]` table, and the entries of `allowed_origins` and
//! `allowed_hosts`, which are normalized to the form that a browser sends.

use std::str::FromStr;
use std::time::Duration;

use ferrymq_auth::SessionLimits;
use humantime_serde::Serde;
use serde::Deserialize;
use url::{Host, Position, Url};

/// The `[console]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ConsoleSettings {
    session_idle_time: Option<SessionTime>,
    session_lifetime: Option<SessionTime>,
}

/// A time that is long enough for a login to reach its first page.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Serde<Duration>")]
struct SessionTime(Duration);

/// A scheme and a host, with a port unless it is the scheme's default.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct AllowedOrigin(pub(crate) String);

/// A host name or an IP address, without a port.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct AllowedHost(pub(crate) String);

impl ConsoleSettings {
    pub(crate) fn session_limits(&self) -> SessionLimits {
        let default = SessionLimits::default();
        SessionLimits {
            idle_time: self.session_idle_time.map_or(default.idle_time, |time| time.0),
            lifetime: self.session_lifetime.map_or(default.lifetime, |time| time.0),
        }
    }
}

impl TryFrom<Serde<Duration>> for SessionTime {
    type Error = &'static str;

    fn try_from(time: Serde<Duration>) -> Result<Self, Self::Error> {
        (*time >= Duration::from_secs(1)).then_some(Self(*time)).ok_or("expected at least 1s")
    }
}

impl TryFrom<String> for AllowedOrigin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // A page that was opened from a file has the origin `null`.
        if text == "null" {
            return Ok(Self(text));
        }
        let is_origin = |url: &Url| {
            url.has_host()
                && matches!(&url[Position::AfterPort..], "" | "/")
                && url.username() == ""
        };
        let url = Url::parse(&text).ok().filter(|url| is_origin(url) && !text.contains('*'));
        url.map(|url| Self(url[..Position::AfterPort].into()))
            .ok_or("expected an origin, such as https://app.example, with no path or wildcard")
    }
}

impl TryFrom<String> for AllowedHost {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let host = Host::parse(&text).ok().filter(|_| !text.contains('*'));
        host.map(|host| Self(host.to_string()))
            .ok_or("expected a host, such as mq.example, with no scheme, port or wildcard")
    }
}

impl FromStr for AllowedOrigin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().to_owned().try_into()
    }
}

impl FromStr for AllowedHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().to_owned().try_into()
    }
}
