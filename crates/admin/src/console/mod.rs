//! The web console, whose pages the broker renders from the same operations as the API.
//!
//! Every page works with plain links and forms. One script adds two things: it fetches a page again
//! to refresh its `data-live` elements, and it shows the response to a form in a dialog. All pages
//! are directly under the root and use relative URLs, so a proxy may serve them under any prefix.
//!
//! The modules form layers, and each imports only from the layers before it:
//!
//! 1. `addresses`, `assets`, `extract`, `format` and `console_user` read requests and format
//!    values.
//! 2. `urls` builds links, and `layout` wraps a page's content.
//! 3. `widgets`, `chart`, `forms` and `message_content` render small parts of a page.
//! 4. `lists`, `blocked_reasons`, `consumer_table`, `queue_summary`, `settings` and
//!    `message_browser` render the larger parts.
//! 5. `pages`, `actions` and `login` are the handlers. No handler imports another.

mod actions;
mod addresses;
mod assets;
mod blocked_reasons;
mod chart;
mod console_user;
mod consumer_table;
mod extract;
mod format;
mod forms;
mod job_progress;
mod layout;
mod lists;
mod login;
mod message_browser;
mod message_content;
mod pages;
mod queue_summary;
mod settings;
mod urls;
mod widgets;

use axum::extract::{Request, State};
use axum::http::{Method, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

use self::console_user::ConsoleUser;
use self::layout::into_document;
use crate::context::Context;
use crate::inputs::{self, BodyFormat, RouteInputs};

/// The content security policy, which forbids inline code, other origins and framing.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; \
    frame-ancestors 'none'";

/// Returns the routes of the console's pages, forms and assets.
pub(super) fn routes(context: &Context) -> axum::Router<Context> {
    let pages = axum::Router::new()
        .route("/", get(pages::overview::show))
        .route("/attention", get(pages::overview::attention))
        .route("/quotas", get(pages::quotas::show))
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
        .route("/schedules", get(pages::schedules::show))
        .route("/transactions", get(pages::transactions::show))
        .route("/links", get(pages::links::show))
        .route("/replicas", get(pages::replicas::show))
        .route("/send", get(pages::send::show));
    // Each entry has a form's path, its handler, its query parameters and its fields.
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
            "name subscription verb state group from",
            "selector text scope id to create back job stop confirmed",
        ),
        (
            "/search",
            post(actions::search),
            "name subscription state group",
            "selector text scope id",
        ),
        ("/job", post(actions::job), "id", "stop back"),
        ("/create", post(actions::create), "topic", "name confirmed"),
        ("/close", post(actions::close), "id", "confirmed"),
        ("/cancel-schedule", post(actions::cancel_schedule), "name", "confirmed"),
        ("/end-transaction", post(pages::transactions::end), "name verb", "confirmed"),
        ("/change-replica", post(pages::replicas::change), "name verb", "confirmed"),
        ("/forget", post(actions::forget), "name", "confirmed"),
    ];
    let (mut routes, mut accepted) = (pages, Vec::new());
    for (path, handler, parameters, fields) in forms {
        routes = routes.route(path, handler);
        accepted.push(form_inputs(path, parameters, fields));
    }
    inputs::enforce(routes, context, accepted)
        .route_layer(from_fn_with_state(context.clone(), render_page))
        .merge(login::routes(context))
        .merge(assets::routes())
        .route_layer(map_response(add_security_headers))
}

fn form_inputs(path: &str, parameters: &str, fields: &str) -> RouteInputs {
    let split = |names: &str| names.split_whitespace().map(String::from).collect();
    RouteInputs {
        method: Method::POST,
        path: path.into(),
        needs_login: true,
        parameters: split(parameters),
        body: BodyFormat::Form,
        fields: split(fields),
    }
}

/// Authenticates a request, and renders the page or the error that its handler returns.
async fn render_page(State(context): State<Context>, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    match ConsoleUser::admit(&mut head, &context).await {
        Ok(viewer) => into_document(next.run(Request::from_parts(head, body)).await, Some(&viewer)),
        Err(error) => into_document(login::require_login(&head, error), None),
    }
}

async fn add_security_headers(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer`, a browser would send `Origin: null` with the console's own forms, and
        // they would fail the origin check.
        (header::REFERRER_POLICY, "same-origin"),
    ];
    (headers, response)
}
