//! An HTTP test client that shares no code with the broker.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::Agent;
use ureq::http::Request;

use crate::common::{Broker, Headers, Stomp, TIMEOUT};

/// Settings under which a few thousand small messages are paged out to disk.
pub(crate) const LOW_MEMORY: &str = "[limits]\nmemory = '4 MiB'";

#[derive(Clone)]
pub(crate) struct Api {
    agent: Agent,
    base: String,
    login: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) headers: ureq::http::HeaderMap,
    pub(crate) body: Vec<u8>,
}

impl Api {
    pub(crate) fn of(broker: &Broker) -> Self {
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(3 * TIMEOUT)).build().into();
        Self { agent, base: format!("http://{}", broker.http), login: None }
    }

    pub(crate) fn as_user(&self, name: &str, password: &str) -> Self {
        let login = BASE64_STANDARD.encode(format!("{name}:{password}"));
        Self { login: Some(format!("Basic {login}")), ..self.clone() }
    }

    /// Sends a request. A `path` with no leading slash is relative to `/api`.
    pub(crate) fn try_call(
        &self,
        method: &str,
        path: &str,
        headers: Headers,
        body: &[u8],
    ) -> Result<Response, ureq::Error> {
        let root = if path.starts_with('/') { "" } else { "/api/" };
        let mut request = Request::builder().method(method).uri([&self.base, root, path].concat());
        let login = self.login.as_deref().map(|login| ("authorization", login));
        for (name, value) in headers.iter().copied().chain(login) {
            request = request.header(name, value);
        }
        let (head, mut body) = self.agent.run(request.body(body)?)?.into_parts();
        let body = body.with_config().limit(u64::MAX).read_to_vec()?;
        Ok(Response { status: head.status.as_u16(), headers: head.headers, body })
    }

    #[track_caller]
    pub(crate) fn call(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> Response {
        self.try_call(method, path, &[], body.as_ref()).unwrap()
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.call("GET", path, "").ok()
    }

    #[track_caller]
    pub(crate) fn put(&self, path: &str) -> Value {
        self.call("PUT", path, "").ok()
    }

    #[track_caller]
    pub(crate) fn put_json(&self, path: &str, body: Value) -> Value {
        self.call("PUT", path, body.to_string()).ok()
    }

    #[track_caller]
    pub(crate) fn post(&self, path: &str) -> Value {
        self.call("POST", path, "").ok()
    }

    #[track_caller]
    pub(crate) fn post_json(&self, path: &str, body: Value) -> Value {
        self.call("POST", path, body.to_string()).ok()
    }

    /// Sends text, and returns the message's id.
    #[track_caller]
    pub(crate) fn send(&self, queue: &str, query: &str, text: &str) -> String {
        let (path, plain) =
            (format!("queues/{queue}/messages?{query}"), [("content-type", "text/plain")]);
        let sent = self.try_call("POST", &path, &plain, text.as_bytes()).unwrap().ok();
        sent["id"].as_str().unwrap().into()
    }

    /// Returns the items of every page of a browse. `path` must already have a query string.
    #[track_caller]
    pub(crate) fn browse(&self, path: &str) -> Vec<Value> {
        let (mut all, mut page) = (Vec::new(), self.get(path));
        loop {
            all.append(page["items"].as_array_mut().unwrap());
            let Some(next) = page["next"].as_str() else { return all };
            page = self.get(&format!("{path}&from={next}"));
        }
    }

    /// Returns the first 16 bytes of the body of each message in a queue.
    #[track_caller]
    pub(crate) fn texts(&self, queue: &str) -> Vec<String> {
        bodies(&self.browse(&format!("queues/{queue}/messages?limit=1000&body=16")))
    }

    #[track_caller]
    pub(crate) fn depth(&self, queue: &str) -> u64 {
        self.get(&format!("queues/{queue}"))["messages"].as_u64().unwrap()
    }

    /// Returns one field of each item of a list.
    #[track_caller]
    pub(crate) fn column(&self, path: &str, field: &str) -> Value {
        self.get(path)["items"].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
    }
}

impl Response {
    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Value {
        assert!((200..300).contains(&self.status), "{}: {}", self.status, self.text());
        if self.status == 204 { Value::Null } else { serde_json::from_slice(&self.body).unwrap() }
    }

    /// Asserts that the response is a JSON error with this status, whose text contains `words`.
    #[track_caller]
    pub(crate) fn fails(self, status: u16, words: &str) {
        let problem: Value =
            serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("{}", self.text()));
        assert_eq!(self.status, status, "{problem}");
        assert!(problem["error"].as_str().unwrap().contains(words), "{problem}");
    }
}

pub(crate) fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub(crate) fn bodies(messages: &[Value]) -> Vec<String> {
    messages
        .iter()
        .map(|message| message["body"]["content"].as_str().unwrap().trim_end().into())
        .collect()
}

/// Sends the numbers below `count`, each as the property `n` and as a body of 200 bytes.
pub(crate) fn fill(broker: &Broker, destination: &str, count: usize, headers: Headers) {
    let mut producer = Stomp::connect(broker);
    let frame = |n: usize| {
        let number = n.to_string();
        let own = [("destination", destination), ("n", &number)];
        Stomp::encode("SEND", &[&own, headers].concat(), format!("{n:<200}"))
    };
    producer.write_bytes((0..count).flat_map(frame).collect::<Vec<_>>());
    producer.disconnect();
}

pub(crate) fn numbers(all: impl IntoIterator<Item = usize>) -> Vec<String> {
    all.into_iter().map(|n| n.to_string()).collect()
}
