//! What a request says about the browser that made it: its cookies, its session, and the site of the
//! page that caused it.

use std::sync::Arc;

use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use cookie::{Cookie, SameSite};
use ferrymq_auth::{Activity, Authenticator, User};

use crate::context::{ListedOrigin, OverTls};
use crate::error::Error;
use crate::extract::peer_info;

const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// The console's script sends this header with a form that it posts by itself to follow a job.
const BACKGROUND: HeaderName = HeaderName::from_static("ferrymq-background");

/// A browser lets only an `https://` page set a cookie whose name has this prefix.
const SECURE_PREFIX: &str = "__Secure-";

/// The head of a request that may come from a browser.
#[derive(Clone, Copy)]
pub(crate) struct Browser<'a>(pub(crate) &'a Parts);

/// The cookies of the console.
#[derive(Clone, Copy)]
pub(crate) enum CookieKind {
    /// The id of the session.
    Session,
    /// The ticket of a single sign-on in progress, and the page to which it leads.
    SignOn,
}

/// The state of the session that a request's cookie names.
pub(crate) enum Session {
    Open(Arc<User>),
    Ended,
    /// The request has no such cookie, or the broker has no users.
    Absent,
}

/// The page that caused a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Initiator {
    /// One of the console's pages, or the user, as with a bookmark.
    Own,
    /// A page of another origin, which includes another port of the same host.
    Foreign,
    /// The request does not say. A browser says it of every `POST`.
    Unknown,
}

impl<'a> Browser<'a> {
    /// Returns the host and port that the request asked for.
    pub(crate) fn host(self) -> &'a str {
        self.header(header::HOST).unwrap_or_default()
    }

    /// Returns whether the browser shows the response as a page, and does not pass it to a script.
    pub(crate) fn is_navigating(self) -> bool {
        self.header(header::ACCEPT).is_some_and(|types| types.contains("text/html"))
    }

    /// Returns whether the browser uses HTTPS, to the broker or to a proxy. A proxy shows only in
    /// the `Origin` of a `POST`.
    pub(crate) fn uses_https(self) -> bool {
        let origin = self.header(header::ORIGIN).unwrap_or_default();
        self.is_over_tls() || origin.starts_with("https://")
    }

    pub(crate) fn initiator(self) -> Initiator {
        // Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback. Elsewhere, the origin must
        // be the request's own, or be listed because a proxy rewrites `Host`.
        let is_own = match (self.header(SEC_FETCH_SITE), self.header(header::ORIGIN)) {
            (Some(site), _) => matches!(site, "same-origin" | "none"),
            (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| {
                host.eq_ignore_ascii_case(self.host())
                    || self.0.extensions.get::<ListedOrigin>().is_some()
            }),
            (None, None) => return Initiator::Unknown,
        };
        if is_own { Initiator::Own } else { Initiator::Foreign }
    }

    /// Looks up the request's session. A page that updates itself does not extend it.
    pub(crate) fn session(self, authenticator: &Authenticator) -> Session {
        let ids = self.cookies(CookieKind::Session);
        if ids.is_empty() || !authenticator.has_users() {
            return Session::Absent;
        }
        let is_submitted = !self.0.method.is_safe() && self.header(BACKGROUND).is_none();
        let is_by_user = self.is_navigating() || is_submitted;
        let activity = if is_by_user { Activity::ByUser } else { Activity::Background };
        let resume = |id: &String| authenticator.resume_session(peer_info(self.0), id, activity);
        ids.iter().find_map(resume).map_or(Session::Ended, Session::Open)
    }

    /// Returns the user of the session for a request to the API, such as a download. A refusal has
    /// the status 403, because the browser would answer 401 by asking for a password.
    pub(crate) fn api_user(
        self,
        authenticator: &Authenticator,
    ) -> Result<Option<Arc<User>>, Error> {
        if self.0.headers.contains_key(header::AUTHORIZATION) {
            return Ok(None);
        }
        let is_allowed = self.0.method.is_safe() && self.initiator() != Initiator::Foreign;
        let reason = match self.session(authenticator) {
            Session::Absent => return Ok(None),
            Session::Open(user) if is_allowed => return Ok(Some(user)),
            Session::Open(_) => {
                "the API accepts the console's cookie only for a GET from the console"
            }
            Session::Ended => "the session has ended: log in to the console again",
        };
        Err(Error::new(StatusCode::FORBIDDEN, reason))
    }

    /// Returns the values of a cookie. There are several if consoles have nested path prefixes.
    pub(crate) fn cookies(self, kind: CookieKind) -> Vec<String> {
        let mut values = Vec::new();
        for line in self.0.headers.get_all(header::COOKIE) {
            let name = self.cookie_name(kind);
            // Another application's cookie on this host need not be text.
            let line = String::from_utf8_lossy(line.as_bytes());
            let is_ours = |cookie: &Cookie| match cookie.name().strip_prefix(SECURE_PREFIX) {
                Some(rest) => rest == name,
                None => cookie.name() == name && !self.is_over_tls(),
            };
            let ours = Cookie::split_parse(line).flatten().filter(is_ours);
            values.extend(ours.map(|cookie| cookie.value().to_owned()));
        }
        values
    }

    /// Returns the `Set-Cookie` header that sets a cookie, or removes it if there is no `value`.
    ///
    /// The cookie has no `Path`, so the browser limits it to the prefix under which a proxy serves
    /// the console. It is `Lax`, so that a link from an alert or from the OIDC issuer carries it.
    pub(crate) fn set_cookie(
        self,
        kind: CookieKind,
        value: Option<&str>,
        is_secure: bool,
    ) -> (HeaderName, HeaderValue) {
        let prefix = if is_secure { SECURE_PREFIX } else { "" };
        let name = format!("{prefix}{}", self.cookie_name(kind));
        let cookie = Cookie::build((name, value.unwrap_or_default()));
        let cookie = cookie.http_only(true).same_site(SameSite::Lax).secure(is_secure);
        let cookie = if value.is_some() { cookie } else { cookie.removal() };
        (
            header::SET_COOKIE,
            cookie.to_string().try_into().expect("the console's cookies are ASCII"),
        )
    }

    /// A browser sends a host's cookies to all of its ports, so the name includes the port.
    fn cookie_name(self, kind: CookieKind) -> String {
        let name = match kind {
            CookieKind::Session => "ferrymq-session",
            CookieKind::SignOn => "ferrymq-sign-on",
        };
        let port = self.host().parse::<Authority>().ok().and_then(|host| host.port_u16());
        port.map_or_else(|| name.into(), |port| format!("{name}-{port}"))
    }

    fn is_over_tls(self) -> bool {
        self.0.extensions.get::<OverTls>().is_some()
    }

    fn header(self, name: HeaderName) -> Option<&'a str> {
        self.0.headers.get(name).map(|value| value.to_str().unwrap_or_default())
    }
}
