//! Requests to FerryMQ's HTTP API.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ferrymq_jms::{Address, Kind};
use http::{Method, Request, StatusCode, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;
use url::Position::{AfterHost, BeforeHost, BeforeUsername};

use super::access::{Access, Peer};
use super::failure::{Code, Failure};
use super::{local, output};
use ferrymq_net::{Login, Url};
use ferrymq_router::manage::Handled;

const PROTOCOL: &str = "FerryMQ's HTTP API";
const LARGEST_PAGE: usize = 1000;

/// How long a GET may take. A change takes as long as its queue is deep.
const READ_WAIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct Remote {
    /// The broker's HTTP port: http:// or https://, then HOST:PORT [default: the address in
    /// FERRYMQ_HTTP, or http://localhost:8161]
    #[arg(long, value_name = "URL", env = "FERRYMQ_API", hide_env_values = true)]
    api: Option<String>,
    #[command(flatten)]
    access: Access,
}

pub(super) struct Api {
    peer: Peer,
    /// What a proxy puts before every path.
    base: String,
}

/// A parameter that is `None` is left out.
pub(super) type Query<'a> = [(&'a str, Option<String>)];

#[derive(Deserialize)]
struct Page {
    items: Vec<Value>,
    next: Option<Value>,
}

impl Remote {
    pub(super) fn open(self) -> Result<Api, Failure> {
        let api = match self.api {
            Some(api) => api,
            None => format!("http://{}", local::authority("FERRYMQ_HTTP", 8161)?),
        };
        // The text may hold a password, so it is not quoted.
        let wrong = || Code::Usage.because("--api: expected a URL such as http://localhost:8161");
        let http = url::Url::parse(&api).map_err(|_| wrong())?;
        let (scheme, port) = (http.scheme(), http.port_or_known_default().unwrap_or_default());
        // An @ behind the host is that of a login with a separator in it.
        if !matches!(scheme, "http" | "https") || http[AfterHost..].contains('@') {
            return Err(wrong());
        }
        // It is dialled as any other port is.
        let url = format!("amqp://{}:{port}", &http[BeforeUsername..AfterHost]).parse::<Url>();
        let url = Url { tls: scheme == "https", ..url.map_err(|_| wrong())? };
        let name = format!("{scheme}://{}:{port}", &http[BeforeHost..AfterHost]);
        let peer = self.access.reach(url, name, "--api or FERRYMQ_API")?;
        Ok(Api { peer, base: http.path().trim_end_matches('/').trim_end_matches("/api").into() })
    }
}

impl Api {
    pub(super) fn has_login(&self) -> bool {
        self.peer.url.login.is_some()
    }

    pub(super) async fn get(&self, path: &str, query: &Query<'_>) -> Result<Value, Failure> {
        let given = query.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let query =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let answer = self.ask(Method::GET, &format!("{path}?{query}"), String::new()).await?;
        self.authenticate(answer)
    }

    /// Shows `visit` up to `limit` items of a list, and tells whether there may be more. `cursor`
    /// is the parameter that takes a page's `next`.
    pub(super) async fn list(
        &self,
        (path, cursor): (&str, &str),
        query: &Query<'_>,
        mut limit: usize,
        mut visit: impl FnMut(Value) -> Result<(), Failure>,
    ) -> Result<bool, Failure> {
        let mut from = None;
        while limit > 0 {
            let paging = [(cursor, from), ("limit", Some(limit.min(LARGEST_PAGE).to_string()))];
            let Page { items, next } = parse(self.get(path, &[query, &paging].concat()).await?)?;
            limit = limit.saturating_sub(items.len());
            items.into_iter().try_for_each(&mut visit)?;
            let Some(next) = next else { return Ok(false) };
            from = Some(next.as_str().map_or_else(|| next.to_string(), String::from));
        }
        Ok(true)
    }

    /// Has the broker act on messages, and says how many it has `done` that to.
    pub(super) async fn act(
        &self,
        path: &str,
        choice: Option<Value>,
        (done, json): (&str, bool),
    ) -> Result<(), Failure> {
        let body = choice.map(|choice| choice.to_string()).unwrap_or_default();
        let handled: Handled =
            parse(self.authenticate(self.ask(Method::POST, path, body).await?)?)?;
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

    /// Each request has a connection of its own, since a prompt or a pipe may keep us any time.
    pub(super) async fn ask(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(StatusCode, Bytes), Failure> {
        let wait = if method == Method::GET { READ_WAIT } else { Duration::MAX };
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.base))
            .header(header::HOST, self.peer.url.authority())
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(Login { user, password }) = &self.peer.url.login {
            let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
            request = request.header(header::AUTHORIZATION, format!("Basic {login}"));
        }
        let request = request.body(body).map_err(|error| Code::Usage.because(error))?;
        let stream = TokioIo::new(self.peer.dial().await?);
        let exchange = async {
            let (mut sender, connection) = http1::handshake(stream).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            Ok::<_, axum::BoxError>((head.status, to_bytes(Body::new(body), usize::MAX).await?))
        };
        let answer = timeout(wait, exchange).await.unwrap_or_else(|_| Err("it is silent".into()));
        answer.map_err(|cause| self.peer.is_strange(PROTOCOL, cause))
    }

    pub(super) fn authenticate(
        &self,
        (status, body): (StatusCode, Bytes),
    ) -> Result<Value, Failure> {
        let json = serde_json::from_slice::<Value>(&body).ok();
        let reason = json.as_ref().and_then(|json| json["error"].as_str()).map(String::from);
        // What stands before the API answers in plain text.
        let text = || format!("{:.300}", String::from_utf8_lossy(body.trim_ascii()));
        Err(match (status, json, reason) {
            (StatusCode::OK, Some(json), _) => return Ok(json),
            (StatusCode::UNAUTHORIZED, _, why) => self.peer.denies(why.unwrap_or_else(text)),
            (StatusCode::FORBIDDEN, _, why) => Code::Denied.because(why.unwrap_or_else(text)),
            (StatusCode::SERVICE_UNAVAILABLE, _, why) => {
                Code::Unavailable.because(why.unwrap_or_else(text))
            }
            (StatusCode::NOT_FOUND, _, Some(why)) => Code::NotFound.because(why),
            (StatusCode::BAD_REQUEST, _, Some(why)) => Code::Usage.because(why),
            (_, _, Some(why)) => Failure::other(why),
            (status, ..) => self.peer.is_strange(PROTOCOL, format!("it says {status}")),
        })
    }
}

pub(super) fn parse<T: DeserializeOwned>(json: Value) -> Result<T, Failure> {
    let version = env!("CARGO_PKG_VERSION");
    let strange = |error| format!("the answer is not one that FerryMQ {version} gives: {error}");
    serde_json::from_value(json).map_err(|error| Failure::other(strange(error)))
}

/// The API's path for a queue, which is given by its bare name or its address.
pub(super) fn queue_path(queue: &str) -> Result<String, Failure> {
    let path = |name| format!("/api/queues/{}", segment(name));
    if Address::is_bare(queue) && !queue.is_empty() {
        return Ok(path(queue));
    }
    let address = Address::parse(queue, |_| Kind::Queue).map_err(|why| Code::Usage.because(why))?;
    match address.targets() {
        [one] if !one.destination.kind().is_topic() => Ok(path(one.destination.name())),
        _ => Err(Code::Usage.because(format!("{queue:?} is not one queue"))),
    }
}

pub(super) fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
