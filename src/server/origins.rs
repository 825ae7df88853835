//! Checks `Host` and `Origin` headers, so that web pages from other sites cannot use the broker.

use std::net::IpAddr;

use http::uri::Authority;
use http::{HeaderMap, Uri, header};

use crate::config::{AllowedHost, AllowedOrigin, Config};

pub(super) struct Origins {
    allowed_origins: Vec<AllowedOrigin>,
    allowed_hosts: Vec<AllowedHost>,
    /// The ports on which the broker serves its own pages.
    http_ports: Vec<u16>,
}

impl Origins {
    pub(super) fn new(config: &Config, http_ports: Vec<u16>) -> Self {
        let Config { allowed_origins, allowed_hosts, .. } = config;
        let (allowed_origins, allowed_hosts) = (allowed_origins.clone(), allowed_hosts.clone());
        Self { allowed_origins, allowed_hosts, http_ports }
    }

    /// Returns these rules with the origins and hosts that `config` allows.
    pub(super) fn allowing(&self, config: &Config) -> Self {
        Self::new(config, self.http_ports.clone())
    }

    /// Checks the `Host` of a request to the HTTP port.
    pub(super) fn check_host(
        &self,
        headers: &HeaderMap,
        needs_login: bool,
    ) -> Result<(), &'static str> {
        self.own_host(headers, needs_login)
            .map(drop)
            .ok_or("this Host is neither loopback nor in allowed_hosts")
    }

    /// Checks the `Origin` of an HTTP request or a WebSocket. A client that sends none is not a
    /// browser, and passes.
    pub(super) fn check_origin(
        &self,
        headers: &HeaderMap,
        needs_login: bool,
    ) -> Result<(), &'static str> {
        let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
        let uri = Uri::try_from(origin.as_bytes()).unwrap_or_default();
        let page = uri.authority().filter(|_| uri.scheme().is_some());
        if self.lists_origin(headers) || page.is_some_and(is_loopback) {
            return Ok(());
        }
        // An origin omits its scheme's default port, which some clients still write in `Host`.
        let default_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
        let port = |authority: &Authority| authority.port_u16().unwrap_or(default_port);
        let is_own = page.zip(host(headers)).is_some_and(|(page, host)| {
            let is_console = page.port_u16().is_some_and(|port| self.http_ports.contains(&port));
            page.host().eq_ignore_ascii_case(host.host())
                && (is_console || port(page) == port(&host))
        });
        if !is_own {
            return Err(
                "this Origin is neither loopback, the broker's own, nor in allowed_origins",
            );
        }
        // Java's WebSocket clients send the broker's own name as their origin. So does a page whose
        // name has been rebound to the broker, and only the operator knows which names are real.
        self.own_host(headers, needs_login)
            .map(drop)
            .ok_or("this Origin needs its host name in allowed_hosts, if that name is the broker's")
    }

    /// Returns whether the request has an `Origin` that is in `allowed_origins`.
    pub(super) fn lists_origin(&self, headers: &HeaderMap) -> bool {
        headers.get(header::ORIGIN).is_some_and(|origin| {
            let mut allowed = self.allowed_origins.iter();
            allowed.any(|allowed| allowed.0.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
        })
    }

    /// Returns the request's `Host` if the broker answers to it. With DNS rebinding, a page can
    /// make its own name resolve to the broker. That helps the page only while no login is needed,
    /// so only then is the host limited to loopback and `allowed_hosts`.
    fn own_host(&self, headers: &HeaderMap, needs_login: bool) -> Option<Authority> {
        let host = host(headers)?;
        let is_listed =
            self.allowed_hosts.iter().any(|allowed| allowed.0.eq_ignore_ascii_case(host.host()));
        (needs_login || is_loopback(&host) || is_listed).then_some(host)
    }
}

fn host(headers: &HeaderMap) -> Option<Authority> {
    Authority::try_from(headers.get(header::HOST)?.as_bytes()).ok()
}

fn is_loopback(authority: &Authority) -> bool {
    let host = authority.host().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
