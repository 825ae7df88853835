//! The entries of `allowed_origins` and `allowed_hosts`, normalized to the form that a browser
//! sends.

use std::str::FromStr;

use serde::Deserialize;
use url::{Host, Position, Url};

/// A scheme and a host, with a port unless it is the scheme's default.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct AllowedOrigin(pub(crate) String);

/// A host name or an IP address, without a port.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct AllowedHost(pub(crate) String);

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
