//! A client for FerryMQ's HTTP API, and for the JSON APIs of the brokers that `migrate` reads.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ferrymq_admin::Handled;
use ferrymq_jms::{Address, Kind};
use ferrymq_net::{Login, Url};
use http::{Method, Request, StatusCode, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;
use url::Position::{AfterHost, BeforeHost, BeforeUsername};

use crate::connection::{BrokerEndpoint, ConnectionOptions};
use crate::failure::{Failure, FailureKind};
use crate::{local_broker, output};

const PROTOCOL: &str = "FerryMQ's HTTP API";
const OPTION: &str = "--api or FERRYMQ_API";
const MAX_PAGE_SIZE: usize = 1000;

/// The time limit of a GET. Other requests have none, because their time grows with the queue's
/// depth.
const GET_TIMEOUT: Duration = Duration::from_secs(60);

/// The flags that say how to reach a broker's HTTP API.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct BrokerOptions {
    /// The broker's HTTP port: http:// or https://, then HOST:PORT [default: the address in
    /// FERRYMQ_HTTP, or http://localhost:8161]
    #[arg(long, value_name = "URL", env = "FERRYMQ_API", hide_env_values = true)]
    api: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

pub(crate) struct Api {
    endpoint: BrokerEndpoint,
    /// The path prefix under which a reverse proxy serves the API.
    base: String,
    /// What the server is expected to speak, for error messages.
    protocol: &'static str,
    /// The `Origin` header, without which ActiveMQ's Jolokia refuses a request.
    origin: Option<String>,
}

/// Query parameters. One whose value is `None` is left out.
pub(crate) type Query<'a> = [(&'a str, Option<String>)];

#[derive(Deserialize)]
struct Page {
    items: Vec<Value>,
    next: Option<Value>,
}

/// The parts of an `http://` or `https://` URL.
pub(crate) struct HttpUrl {
    url: Url,
    /// The scheme, the host and the port.
    origin: String,
    path: String,
}

impl HttpUrl {
    /// Parses the URL that was given with `flag`.
    pub(crate) fn parse(text: &str, flag: &str) -> Result<Self, Failure> {
        // The error does not quote the URL, which may contain a password.
        let wrong = || {
            FailureKind::Usage
                .because(format!("{flag}: expected a URL such as http://localhost:8161"))
        };
        let http = url::Url::parse(text).map_err(|_| wrong())?;
        let (scheme, port) = (http.scheme(), http.port_or_known_default().unwrap_or_default());
        // An `@` after the host means that the login contains an unescaped separator, such as `/`.
        if !matches!(scheme, "http" | "https") || http[AfterHost..].contains('@') {
            return Err(wrong());
        }
        // The dialer takes only broker URLs. It does not look at the protocol, so `amqp` stands in.
        let url = format!("amqp://{}:{port}", &http[BeforeUsername..AfterHost]).parse::<Url>();
        Ok(Self {
            url: Url { tls: scheme == "https", ..url.map_err(|_| wrong())? },
            origin: format!("{scheme}://{}:{port}", &http[BeforeHost..AfterHost]),
            path: http.path().trim_end_matches('/').trim_end_matches("/api").into(),
        })
    }

    /// Returns the URL that `--api` gives, or else that of the local broker.
    fn of_ferrymq(api: Option<String>) -> Result<Self, Failure> {
        let api = match api {
            Some(api) => api,
            None => format!("http://{}", local_broker::authority("FERRYMQ_HTTP", 8161)?),
        };
        Self::parse(&api, "--api")
    }
}

impl BrokerOptions {
    pub(crate) fn open(self) -> Result<Api, Failure> {
        let HttpUrl { url, origin, path } = HttpUrl::of_ferrymq(self.api)?;
        let endpoint = self.connection.into_endpoint(url, origin, OPTION)?;
        Ok(Api { endpoint, base: path, protocol: PROTOCOL, origin: None })
    }
}

impl Api {
    /// Returns the API of the FerryMQ whose AMQP port is `broker`, with that port's login.
    pub(crate) fn beside(broker: &BrokerEndpoint, api: Option<String>) -> Result<Self, Failure> {
        let HttpUrl { url, origin, path } = HttpUrl::of_ferrymq(api)?;
        let endpoint = broker.other_port(url, origin, OPTION)?;
        Ok(Self { endpoint, base: path, protocol: PROTOCOL, origin: None })
    }

    /// Returns the management API of another product, whose AMQP port is `broker`.
    pub(crate) fn foreign(
        broker: &BrokerEndpoint,
        HttpUrl { url, origin, path }: HttpUrl,
        protocol: &'static str,
        option: &'static str,
    ) -> Result<Self, Failure> {
        let endpoint = broker.other_port(url, origin.clone(), option)?;
        Ok(Self { endpoint, base: path, protocol, origin: Some(origin) })
    }

    pub(crate) fn has_login(&self) -> bool {
        self.endpoint.url.login.is_some()
    }

    pub(crate) async fn get(&self, path: &str, query: &Query<'_>) -> Result<Value, Failure> {
        let given = query.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let query =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let answer = self.request(Method::GET, &format!("{path}?{query}"), String::new()).await?;
        self.check_response(answer)
    }

    /// Calls `visit` for up to `limit` items of a paged list, and returns whether there may be
    /// more. `cursor` names the query parameter that takes a page's `next` value.
    pub(crate) async fn list(
        &self,
        (path, cursor): (&str, &str),
        query: &Query<'_>,
        mut limit: usize,
        mut visit: impl FnMut(Value) -> Result<(), Failure>,
    ) -> Result<bool, Failure> {
        let mut from = None;
        while limit > 0 {
            let paging = [(cursor, from), ("limit", Some(limit.min(MAX_PAGE_SIZE).to_string()))];
            let Page { items, next } = parse(self.get(path, &[query, &paging].concat()).await?)?;
            limit = limit.saturating_sub(items.len());
            items.into_iter().try_for_each(&mut visit)?;
            let Some(next) = next else { return Ok(false) };
            from = Some(next.as_str().map_or_else(|| next.to_string(), String::from));
        }
        Ok(true)
    }

    /// Posts an action on messages, such as a purge, and prints how many it affected. `done` is the
    /// verb to print.
    pub(crate) async fn post_action(
        &self,
        path: &str,
        selection: Option<Value>,
        (done, json): (&str, bool),
    ) -> Result<(), Failure> {
        let body = selection.map(|selection| selection.to_string()).unwrap_or_default();
        let handled: Handled =
            parse(self.check_response(self.request(Method::POST, path, body).await?)?)?;
        output::line(&match json {
            true => output::json(&handled),
            false => format!("{done} {}", output::messages(handled.done as u64)),
        })?;
        let (skipped, reason) = (handled.skipped as u64, handled.reason.unwrap_or_default());
        match skipped {
            0 => Ok(()),
            _ => Err(Failure::other(format!("skipped {}: {reason}", output::messages(skipped)))),
        }
    }

    /// Sends one request on a new connection. Connections are not reused, because a prompt or a
    /// pipe can delay the next request for any length of time.
    pub(crate) async fn request(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(StatusCode, Bytes), Failure> {
        let wait = if method == Method::GET { GET_TIMEOUT } else { Duration::MAX };
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.base))
            .header(header::HOST, self.endpoint.url.authority())
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(Login { user, password }) = &self.endpoint.url.login {
            let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
            request = request.header(header::AUTHORIZATION, format!("Basic {login}"));
        }
        if let Some(origin) = &self.origin {
            request = request.header(header::ORIGIN, origin);
        }
        let request = request.body(body).map_err(|error| FailureKind::Usage.because(error))?;
        let stream = TokioIo::new(self.endpoint.dial().await?);
        let exchange = async {
            let (mut sender, connection) = http1::handshake(stream).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            Ok::<_, axum::BoxError>((head.status, to_bytes(Body::new(body), usize::MAX).await?))
        };
        let answer = timeout(wait, exchange).await.unwrap_or_else(|_| Err("it is silent".into()));
        answer.map_err(|cause| self.endpoint.wrong_protocol(self.protocol, cause))
    }

    /// Returns the JSON of a successful response, or the failure that its status stands for.
    pub(crate) fn check_response(
        &self,
        (status, body): (StatusCode, Bytes),
    ) -> Result<Value, Failure> {
        let json = serde_json::from_slice::<Value>(&body).ok();
        let reason = json.as_ref().and_then(|json| json["error"].as_str()).map(String::from);
        // The checks that run before the API's routes answer in plain text, as a proxy may.
        let text = || format!("{:.300}", String::from_utf8_lossy(body.trim_ascii()));
        Err(match (status, json, reason) {
            (StatusCode::OK, Some(json), _) => return Ok(json),
            (StatusCode::UNAUTHORIZED, _, why) => {
                self.endpoint.login_refused(why.unwrap_or_else(text))
            }
            (StatusCode::FORBIDDEN, _, why) => {
                FailureKind::Denied.because(why.unwrap_or_else(text))
            }
            (StatusCode::SERVICE_UNAVAILABLE, _, why) => {
                FailureKind::Unavailable.because(why.unwrap_or_else(text))
            }
            (StatusCode::NOT_FOUND, _, Some(why)) => FailureKind::NotFound.because(why),
            (StatusCode::BAD_REQUEST, _, Some(why)) => FailureKind::Usage.because(why),
            (_, _, Some(why)) => Failure::other(why),
            (status, ..) => {
                self.endpoint.wrong_protocol(self.protocol, format!("it says {status}"))
            }
        })
    }
}

pub(crate) fn parse<T: DeserializeOwned>(json: Value) -> Result<T, Failure> {
    let version = env!("CARGO_PKG_VERSION");
    let unexpected = |error| format!("the answer is not one that FerryMQ {version} gives: {error}");
    serde_json::from_value(json).map_err(|error| Failure::other(unexpected(error)))
}

/// Returns the API path of a queue, which is given by its bare name or its address.
pub(crate) fn queue_path(queue: &str) -> Result<String, Failure> {
    let path = |name| format!("/api/queues/{}", segment(name));
    if Address::is_bare(queue) && !queue.is_empty() {
        return Ok(path(queue));
    }
    let address =
        Address::parse(queue, |_| Kind::Queue).map_err(|why| FailureKind::Usage.because(why))?;
    match address.targets() {
        [one] if !one.destination.kind().is_topic() => Ok(path(one.destination.name())),
        _ => Err(FailureKind::Usage.because(format!("{queue:?} is not one queue"))),
    }
}

/// Percent-encodes `text` as one segment of a path.
pub(crate) fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
