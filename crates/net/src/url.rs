//! Broker URLs, which give the protocol, the transport, the address and an optional login.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::host_port::authority;

/// A messaging protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// STOMP.
    Stomp,
    /// AMQP 1.0.
    Amqp,
    /// OpenWire, the protocol of ActiveMQ Classic.
    OpenWire,
}

/// A user name and a password.
#[derive(Clone, PartialEq, Eq)]
pub struct Login {
    /// The user name.
    pub user: String,
    /// The password, in plain text.
    pub password: String,
}

/// A broker's URL: `SCHEME://[USER:PASSWORD@]HOST[:PORT][/PATH]`. It is displayed without the
/// login.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Url {
    /// The protocol that the scheme names.
    pub protocol: Protocol,
    /// Whether the connection uses TLS.
    pub tls: bool,
    /// The login, if the URL has one.
    pub login: Option<Login>,
    /// A host name or an IP address, without brackets.
    pub host: String,
    /// The port, which defaults to the scheme's usual one.
    pub port: u16,
    /// The request path, if the connection is a WebSocket.
    pub websocket: Option<String>,
}

/// Each scheme's name, protocol, use of TLS, use of WebSocket, and default port.
const SCHEMES: [(&str, Protocol, bool, bool, u16); 10] = [
    ("amqp", Protocol::Amqp, false, false, 5672),
    ("amqps", Protocol::Amqp, true, false, 5671),
    ("amqp+ws", Protocol::Amqp, false, true, 61614),
    ("amqp+wss", Protocol::Amqp, true, true, 61614),
    ("stomp", Protocol::Stomp, false, false, 61613),
    ("stomps", Protocol::Stomp, true, false, 61614),
    ("stomp+ws", Protocol::Stomp, false, true, 61614),
    ("stomp+wss", Protocol::Stomp, true, true, 61614),
    ("openwire", Protocol::OpenWire, false, false, 61616),
    ("openwires", Protocol::OpenWire, true, false, 61616),
];

impl Url {
    /// Returns the login as a pair.
    pub fn user_and_password(&self) -> Option<(String, String)> {
        self.login.clone().map(|login| (login.user, login.password))
    }

    /// Returns `HOST:PORT`.
    pub fn authority(&self) -> String {
        authority(&self.host, self.port)
    }
}

/// No error quotes the text, which may hold a password.
impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SCHEME: &str = "expected a URL that starts with amqp:// or stomp://, or for TLS \
            amqps:// or stomps://, or for WebSocket amqp+ws(s):// or stomp+ws(s)://";
        const SHAPE: &str = "expected [USER:PASSWORD@]HOST[:PORT], with any of / ? # % in the \
            login percent-encoded, and a path only for WebSocket";
        let (scheme, _) = text.trim().split_once("://").ok_or(SCHEME)?;
        let known = SCHEMES.iter().find(|(name, ..)| name.eq_ignore_ascii_case(scheme));
        let &(_, protocol, tls, is_websocket, default_port) = known.ok_or(SCHEME)?;
        let url = url::Url::parse(text).or(Err(SHAPE))?;
        let rest = &url[url::Position::BeforePath..];
        if !(is_websocket || matches!(rest, "" | "/")) || rest.contains(['@', '#']) {
            return Err(SHAPE);
        }
        let decoded =
            |text| percent_decode_str(text).decode_utf8().map(String::from).or(Err(SHAPE));
        let login = match (url.username(), url.password()) {
            ("", None) => None,
            (user, password) => {
                Some(Login { user: decoded(user)?, password: decoded(password.ok_or(SHAPE)?)? })
            }
        };
        let host = url.host_str().ok_or(SHAPE)?.trim_matches(['[', ']']).into();
        let websocket = is_websocket.then(|| format!("/{}", rest.trim_start_matches('/')));
        Ok(Self { protocol, tls, login, host, port: url.port().unwrap_or(default_port), websocket })
    }
}

impl TryFrom<String> for Url {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wanted = (self.protocol, self.tls, self.websocket.is_some());
        let scheme =
            SCHEMES.iter().find(|row| (row.1, row.2, row.3) == wanted).map_or("", |row| row.0);
        write!(f, "{scheme}://{}{}", self.authority(), self.websocket.as_deref().unwrap_or(""))
    }
}

/// Leaves out the password.
impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_in_full_without_its_login() {
        for (text, shown) in [
            ("stomp://localhost", "stomp://localhost:61613"),
            ("AMQPS://ann:secret@[::1]/", "amqps://[::1]:5671"),
            ("stomp+wss://host:7/ws", "stomp+wss://host:7/ws"),
            ("amqp+ws://host", "amqp+ws://host:61614/"),
        ] {
            let url: Url = text.parse().unwrap();
            assert_eq!(url.to_string(), shown);
            assert!(!format!("{url:?}").contains("secret"));
        }
    }

    #[test]
    fn a_password_may_hold_the_separators() {
        let login = "amqp://ann:a:b@c%2F@localhost".parse::<Url>().unwrap().login.unwrap();
        assert_eq!((&*login.user, &*login.password), ("ann", "a:b@c/"));
    }

    #[test]
    fn other_urls_are_refused() {
        for url in ["a", "mqtt://a", "amqp://", "amqp://a/b", "amqp://ann@a", "amqp+ws://a:1/b@c"] {
            assert!(url.parse::<Url>().is_err(), "{url}");
        }
    }
}
