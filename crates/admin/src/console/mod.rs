//! The web console: pages that the broker renders from the same operations as the API.
//!
//! Every page works as plain links and forms. One script adds to that: it fetches a page again to
//! update its `data-live` parts, and shows the answer to a form in a dialog. All pages are directly
//! under the root and link by relative URLs, so a proxy may serve them under any prefix.

mod actions;
mod addresses;
mod assets;
mod chart;
mod content;
mod layout;
mod lists;
mod pages;
mod reasons;
mod urls;
mod widgets;
mod words;

use axum::Extension;
use axum::extract::{Form, FromRequest, Request};
use axum::http::{Method, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use layout::Screen;
use serde::de::DeserializeOwned;

use super::inputs::{self, BodyFormat, Inputs};
use super::{Context, Error};
use ferrymq_router::manage::Manager;

/// Nothing inline, nothing from elsewhere, and no framing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// Whoever asks for a page, logged in.
type Viewer = Extension<Manager>;
type Answer = Result<Screen, Error>;

/// The fields of a form.
struct Posted<T>(T);

pub(super) fn routes(context: &Context) -> axum::Router<Context> {
    let pages = axum::Router::new()
        .route("/", get(pages::overview::show))
        .route("/queues", get(pages::destinations::queues))
        .route("/topics", get(pages::destinations::topics))
        .route("/topic", get(pages::destinations::topic))
        .route("/subscriptions", get(pages::destinations::subscriptions))
        .route("/queue", get(pages::queue::show))
        .route("/message", get(pages::message::show))
        .route("/dead-letters", get(pages::dead_letters::show))
        .route("/connections", get(pages::clients::connections))
        .route("/connection", get(pages::clients::connection))
        .route("/consumers", get(pages::clients::consumers))
        .route("/links", get(pages::links::show))
        .route("/send", get(pages::send::show));
    // Each form's path and handler, its query parameters, and its fields.
    let forms = [
        (
            "/send",
            post(pages::send::submit),
            "",
            "kind to body-type body headers priority delay lifetime persistent",
        ),
        (
            "/act",
            post(actions::act),
            "name subscription verb selector state from",
            "scope id to back confirmed",
        ),
        ("/create", post(actions::create), "topic", "name confirmed"),
        ("/close", post(actions::close), "id", "confirmed"),
        ("/forget", post(actions::forget), "name", "confirmed"),
    ];
    let (mut routes, mut accepted) = (pages, Vec::new());
    for (path, handler, parameters, fields) in forms {
        routes = routes.route(path, handler);
        accepted.push(form_inputs(path, parameters, fields));
    }
    inputs::enforce(routes, context, accepted)
        .route_layer(from_fn_with_state(context.clone(), frame))
        .merge(assets::routes())
        .route_layer(map_response(protect))
}

fn form_inputs(path: &str, parameters: &str, fields: &str) -> Inputs {
    let split = |names: &str| names.split_whitespace().map(String::from).collect();
    Inputs {
        method: Method::POST,
        path: path.into(),
        needs_login: true,
        parameters: split(parameters),
        body: BodyFormat::Form,
        fields: split(fields),
    }
}

/// Logs a request in, and makes a whole page of the [`Screen`] or [`Error`] that answers it.
async fn frame(manager: Result<Manager, Error>, mut request: Request, next: Next) -> Response {
    let user = manager.as_ref().ok().map(|manager| manager.user().clone());
    let mut response = match manager {
        Ok(manager) => {
            request.extensions_mut().insert(manager);
            next.run(request).await
        }
        Err(error) => error.into_response(),
    };
    let left = response.extensions_mut();
    let failure = left.remove().map(|error| Screen::of_failure(&error));
    let Some(screen) = failure.or_else(|| left.remove()) else { return response };
    let (mut head, _) = response.into_parts();
    head.headers.remove(header::CONTENT_TYPE);
    head.headers.remove(header::CONTENT_LENGTH);
    (head, [(header::CACHE_CONTROL, "no-store")], screen.page(user.as_deref())).into_response()
}

async fn protect(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer`, a browser would hide the origin of our own forms from us.
        (header::REFERRER_POLICY, "same-origin"),
    ];
    (headers, response)
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Posted<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let form = Form::from_request(request, state).await;
        form.map(|Form(fields)| Self(fields))
            .map_err(|bad| Error::new(bad.status(), bad.body_text()))
    }
}
