//! Checks that a request has only the query parameters and body fields that its route acts on.
//!
//! An ignored parameter is dangerous: a purge that ignores a selector deletes every message. The
//! API's inputs are read from its OpenAPI document, and the console lists those of its forms.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::http::Method;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use bytes::Bytes;
use bytesize::ByteSize;
use percent_encoding::percent_decode;
use serde::de::IgnoredAny;

use crate::context::Context;
use crate::error::Error;
use crate::extract::Login;
use crate::form_upload::{self, MESSAGE_FIELD};
use crate::send::BODY_TIMEOUT;

/// The size limit of a JSON body, which is enough for about twenty thousand message ids.
const MAX_JSON_BYTES: usize = 1 << 20;
const MAX_FORM_BYTES: usize = 2 << 20;
/// The size limit of the body on a route that takes no fields.
const MAX_UNUSED_BODY_BYTES: usize = 4 << 10;

/// The only form field that may be repeated. The console sends one for each ticked message.
const REPEATABLE_FIELD: &str = "id";

/// The query parameters and body fields that one route accepts.
pub(crate) struct RouteInputs {
    pub(crate) method: Method,
    /// The path pattern of the route, such as `/api/queues/{name}/purge`.
    pub(crate) path: String,
    pub(crate) needs_login: bool,
    pub(crate) parameters: Vec<String>,
    pub(crate) body: BodyFormat,
    pub(crate) fields: Vec<String>,
}

/// How a route reads its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BodyFormat {
    /// A JSON object. An empty body and `null` mean an object with no fields.
    Json,
    /// An HTML form.
    Form,
    /// The body is a message, and each query parameter is one of its headers.
    Message,
}

/// The part of a request in which an input was given.
#[derive(Clone, Copy)]
enum InputLocation {
    Query,
    Body,
}

/// Adds a middleware to `routes` that refuses any input which `all_inputs` does not list for the
/// route. Routes that are not listed are not checked.
pub(crate) fn enforce(
    routes: axum::Router<Context>,
    context: &Context,
    all_inputs: Vec<RouteInputs>,
) -> axum::Router<Context> {
    routes.route_layer(from_fn_with_state((context.clone(), Arc::from(all_inputs)), check))
}

/// Checks a request's inputs and passes it on with its body buffered. A body that is a message is
/// passed on unread.
async fn check(
    State((context, all_inputs)): State<(Context, Arc<[RouteInputs]>)>,
    path: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response, Error> {
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    let route =
        all_inputs.iter().find(|route| route.path == path.as_str() && route.method == method);
    // An unlisted method is answered with 405, and a send checks its own headers.
    let Some(route) = route.filter(|route| route.body != BodyFormat::Message) else {
        return Ok(next.run(request).await);
    };
    let (mut head, mut body) = request.into_parts();
    if route.needs_login {
        // Authenticate first, so that an unauthenticated client cannot make the broker buffer a
        // large body.
        Login::from_request_parts(&mut head, &context).await?;
    }
    let parameters = decode_pairs(head.uri.query().unwrap_or_default().as_bytes())?;
    route.check_names(
        InputLocation::Query,
        parameters.iter().map(|(name, _)| name),
        &all_inputs,
    )?;
    if route.body == BodyFormat::Form && route.fields.iter().any(|name| name == MESSAGE_FIELD) {
        let (other_fields, message) = form_upload::read(&context, body, MAX_FORM_BYTES).await?;
        head.extensions.insert(message);
        body = other_fields.into();
    }
    let (fields, body) = route.read_fields(body).await?;
    route.check_names(InputLocation::Body, fields.iter(), &all_inputs)?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

impl RouteInputs {
    /// Returns the names of the body's fields, and the body for the handler to parse.
    async fn read_fields(&self, body: Body) -> Result<(Vec<String>, Bytes), Error> {
        let limit = match self.body {
            _ if self.fields.is_empty() => MAX_UNUSED_BODY_BYTES,
            BodyFormat::Form => MAX_FORM_BYTES,
            _ => MAX_JSON_BYTES,
        };
        let Ok(Ok(body)) = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, limit)).await else {
            let limit = ByteSize(limit as u64);
            let reason = format!("the body is cut short, or larger than {limit}");
            return Err(Error::bad_request(reason));
        };
        if self.body == BodyFormat::Form {
            return Ok((decode_pairs(&body)?.into_iter().map(|(name, _)| name).collect(), body));
        }
        let json = match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body).trim_ascii() {
            b"" | b"null" => Bytes::from_static(b"{}"),
            json => body.slice_ref(json),
        };
        match serde_json::from_slice::<BTreeMap<String, IgnoredAny>>(&json) {
            Ok(object) => Ok((object.into_keys().collect(), json)),
            Err(_) if self.fields.is_empty() => {
                Err(Error::bad_request(format!("{} takes no body", self.title())))
            }
            Err(error) => {
                Err(Error::bad_request(format!("the body is not a JSON object: {error}")))
            }
        }
    }

    fn check_names<'a>(
        &self,
        location: InputLocation,
        names: impl Iterator<Item = &'a String>,
        all_inputs: &[Self],
    ) -> Result<(), Error> {
        let mut seen = BTreeSet::new();
        for name in names {
            let noun = location.noun();
            if !self.names(location).contains(name) {
                let (title, advice) = (self.title(), self.advice(location, name, all_inputs));
                let reason = format!("{title} does not take the {noun} {name:?}: {advice}");
                return Err(Error::bad_request(reason));
            } else if !seen.insert(name)
                && !matches!((location, &**name), (InputLocation::Body, REPEATABLE_FIELD))
            {
                return Err(Error::bad_request(format!("the {noun} {name:?} is given twice")));
            }
        }
        Ok(())
    }

    /// Returns advice for a refused name: where that name is accepted, or else which names this
    /// route accepts.
    fn advice(&self, location: InputLocation, name: &String, all_inputs: &[Self]) -> String {
        let location_in = |route: &Self| {
            [InputLocation::Query, InputLocation::Body]
                .into_iter()
                .find(|location| route.names(*location).contains(name))
        };
        if let Some(other) = location_in(self) {
            return format!("give it as a {}", other.noun());
        }
        let alternatives: Vec<_> = (all_inputs.iter())
            .filter(|route| route.resource() == self.resource())
            .filter(|route| route.method.is_safe() == self.method.is_safe())
            .filter_map(|route| Some(format!("{} ({})", route.title(), location_in(route)?.noun())))
            .collect();
        match self.names(location) {
            _ if !alternatives.is_empty() => format!("it belongs to {}", alternatives.join(", ")),
            [] => format!("it takes no {}s", location.noun()),
            names => format!("it takes {}", names.join(", ")),
        }
    }

    fn names(&self, location: InputLocation) -> &[String] {
        match location {
            InputLocation::Query => &self.parameters,
            InputLocation::Body => &self.fields,
        }
    }

    /// Returns the path up to its first parameter. All routes of one kind of resource share it.
    fn resource(&self) -> &str {
        self.path.split_once('{').map_or(&self.path, |(resource, _)| resource)
    }

    fn title(&self) -> String {
        format!("{} {}", self.method, self.path)
    }
}

impl InputLocation {
    fn noun(self) -> &'static str {
        match self {
            Self::Query => "query parameter",
            Self::Body => "body field",
        }
    }
}

/// Decodes a query string or a form, and refuses bytes that are not UTF-8. The usual decoder
/// replaces such bytes, which would silently alter a message or a selector.
pub(crate) fn decode_pairs(encoded: &[u8]) -> Result<Vec<(String, String)>, Error> {
    let not_text = |_| Error::bad_request("a query parameter or form field is not UTF-8");
    let decode = |text: &str| {
        let text = text.replace('+', " ");
        percent_decode(text.as_bytes()).decode_utf8().map(String::from).map_err(not_text)
    };
    let pairs = str::from_utf8(encoded).map_err(not_text)?.split('&');
    (pairs.filter(|pair| !pair.is_empty()))
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(name, value)| Ok((decode(name)?, decode(value)?)))
        .collect()
}
