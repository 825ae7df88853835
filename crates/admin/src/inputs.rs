//! The check that a request has only query parameters and body fields that its route acts on.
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

use super::send::BODY_PAUSE;
use super::{Context, Error};
use ferrymq_router::manage::Manager;

/// The size limits of a JSON body (enough for some twenty thousand ids), of a form, and of a body
/// on a route that takes no fields.
const JSON_SIZE: usize = 1 << 20;
const FORM_SIZE: usize = 2 << 20;
const NO_FIELDS_SIZE: usize = 4 << 10;

/// The only form field that may be repeated: one for each ticked message.
const REPEATABLE_FIELD: &str = "id";

/// What one route accepts.
pub(super) struct Inputs {
    pub(super) method: Method,
    /// The path as the router spells it, such as `/api/queues/{name}/purge`.
    pub(super) path: String,
    pub(super) needs_login: bool,
    pub(super) parameters: Vec<String>,
    pub(super) body: BodyFormat,
    pub(super) fields: Vec<String>,
}

/// How a route reads its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BodyFormat {
    /// A JSON object. An empty body and `null` mean an object with no fields.
    Json,
    /// An HTML form.
    Form,
    /// The body is a message, and each query parameter is one of its headers.
    Message,
}

/// Where in a request a name was given.
#[derive(Clone, Copy)]
enum Place {
    Query,
    Body,
}

/// Makes each of `routes` that is listed in `all` refuse what the list does not allow.
pub(super) fn enforce(
    routes: axum::Router<Context>,
    context: &Context,
    all: Vec<Inputs>,
) -> axum::Router<Context> {
    routes.route_layer(from_fn_with_state((context.clone(), Arc::from(all)), check))
}

/// Passes the request on with its body in memory, unless that is a message.
async fn check(
    State((context, all)): State<(Context, Arc<[Inputs]>)>,
    path: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response, Error> {
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    let route = all.iter().find(|route| route.path == path.as_str() && route.method == method);
    // An unlisted method is answered with 405, and a send checks its own headers.
    let Some(route) = route.filter(|route| route.body != BodyFormat::Message) else {
        return Ok(next.run(request).await);
    };
    let (mut head, body) = request.into_parts();
    if route.needs_login {
        // The login comes first, so that a stranger cannot make the broker hold a large body.
        let manager = Manager::from_request_parts(&mut head, &context).await?;
        head.extensions.insert(manager);
    }
    let parameters = decode_pairs(head.uri.query().unwrap_or_default().as_bytes())?;
    route.check_names(Place::Query, parameters.iter().map(|(name, _)| name), &all)?;
    let (fields, body) = route.read_fields(body).await?;
    route.check_names(Place::Body, fields.iter(), &all)?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

impl Inputs {
    /// Returns the names of the body's fields, and the body for the handler to parse.
    async fn read_fields(&self, body: Body) -> Result<(Vec<String>, Bytes), Error> {
        let limit = match self.body {
            _ if self.fields.is_empty() => NO_FIELDS_SIZE,
            BodyFormat::Form => FORM_SIZE,
            _ => JSON_SIZE,
        };
        let Ok(Ok(body)) = tokio::time::timeout(BODY_PAUSE, to_bytes(body, limit)).await else {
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
        place: Place,
        names: impl Iterator<Item = &'a String>,
        all: &[Self],
    ) -> Result<(), Error> {
        let mut seen = BTreeSet::new();
        for name in names {
            let noun = place.noun();
            if !self.names(place).contains(name) {
                let (title, advice) = (self.title(), self.advice(place, name, all));
                let reason = format!("{title} does not take the {noun} {name:?}: {advice}");
                return Err(Error::bad_request(reason));
            } else if !seen.insert(name)
                && !matches!((place, &**name), (Place::Body, REPEATABLE_FIELD))
            {
                return Err(Error::bad_request(format!("the {noun} {name:?} is given twice")));
            }
        }
        Ok(())
    }

    /// Says where a refused name is accepted, or else what this route accepts in its place.
    fn advice(&self, place: Place, name: &String, all: &[Self]) -> String {
        let place_of = |route: &Self| {
            [Place::Query, Place::Body].into_iter().find(|place| route.names(*place).contains(name))
        };
        if let Some(other) = place_of(self) {
            return format!("give it as a {}", other.noun());
        }
        let alternatives: Vec<_> = (all.iter())
            .filter(|route| route.resource() == self.resource())
            .filter(|route| route.method.is_safe() == self.method.is_safe())
            .filter_map(|route| Some(format!("{} ({})", route.title(), place_of(route)?.noun())))
            .collect();
        match self.names(place) {
            _ if !alternatives.is_empty() => format!("it belongs to {}", alternatives.join(", ")),
            [] => format!("it takes no {}s", place.noun()),
            names => format!("it takes {}", names.join(", ")),
        }
    }

    fn names(&self, place: Place) -> &[String] {
        match place {
            Place::Query => &self.parameters,
            Place::Body => &self.fields,
        }
    }

    /// The path up to its first variable, which the routes of one kind of resource share.
    fn resource(&self) -> &str {
        self.path.split_once('{').map_or(&self.path, |(resource, _)| resource)
    }

    fn title(&self) -> String {
        format!("{} {}", self.method, self.path)
    }
}

impl Place {
    fn noun(self) -> &'static str {
        match self {
            Self::Query => "query parameter",
            Self::Body => "body field",
        }
    }
}

/// Decodes a query or a form. The usual decoder replaces bytes that are not UTF-8, which would
/// alter a message or a selector in silence, so this one refuses them.
pub(super) fn decode_pairs(encoded: &[u8]) -> Result<Vec<(String, String)>, Error> {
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
