//! Logging in to the console and out of it. These routes need no login themselves.

mod page;
mod return_to;
mod single_sign_on;

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use bytesize::ByteSize;
use ferrymq_auth::User;
use ferrymq_jms::{Condition, Refusal};
use serde::Deserialize;
use tracing::info;

use self::page::LoginPrompt;
use self::return_to::ReturnTo;
use self::single_sign_on::{CALLBACK_PATH, START_PATH};
use super::console_user::refuse_cross_site;
use super::layout::into_document;
use super::urls::Link;
use crate::browser::{Browser, CookieKind, Session};
use crate::context::Context;
use crate::error::Error;
use crate::extract::{QueryParams, login_error, peer_info};
use crate::inputs::decode_pairs;
use crate::send::BODY_TIMEOUT;

/// The size limit of the login form, which anyone may send. It has room for a token as the password.
const MAX_FORM_BYTES: usize = 16 << 10;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Params {
    next: ReturnTo,
    /// Whether the user has just logged out.
    out: bool,
    /// Whether to go on to `next` after logging out, as the anonymous user or by a certificate.
    stay: bool,
}

pub(super) fn routes(context: &Context) -> axum::Router<Context> {
    axum::Router::new()
        .route("/login", get(show).post(log_in))
        .route(&format!("/{START_PATH}"), get(single_sign_on::start))
        .route(&format!("/{CALLBACK_PATH}"), get(single_sign_on::finish))
        .route("/logout", post(log_out))
        .route_layer(from_fn_with_state(context.clone(), prepare))
}

/// Answers a request that the console has not admitted. A browser that needs a login goes to the
/// login page.
pub(super) fn require_login(head: &Parts, error: Error) -> Response {
    if error.status != StatusCode::UNAUTHORIZED || !Browser(head).is_navigating() {
        return error.into_response();
    }
    let next =
        if head.method.is_safe() { ReturnTo::requested(&head.uri) } else { ReturnTo::default() };
    Redirect::to(&next.via("login").to_string()).into_response()
}

/// Refuses cross-site forms, and renders the page that a handler returns.
async fn prepare(State(context): State<Context>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    context.authenticator.refresh_if_stale().await;
    let response = match refuse_cross_site(&head) {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        Err(error) => error.into_response(),
    };
    into_document(response, None)
}

async fn show(
    State(context): State<Context>,
    QueryParams(Params { next, out, .. }): QueryParams<Params>,
    head: Parts,
) -> Result<Response, Error> {
    context.active()?;
    let prompt = match Browser(&head).session(&context.authenticator) {
        Session::Open(_) => return Ok(next.redirect().into_response()),
        _ if !context.authenticator.has_users() => return Ok(next.redirect().into_response()),
        Session::Ended => LoginPrompt::SessionEnded,
        Session::Absent if out => LoginPrompt::LoggedOut,
        Session::Absent => LoginPrompt::FirstVisit,
    };
    Ok(page::render(&head, &context, &next, &prompt))
}

async fn log_in(
    State(context): State<Context>,
    QueryParams(Params { next, .. }): QueryParams<Params>,
    head: Parts,
    body: Body,
) -> Result<Response, Error> {
    // The active broker would not know a session that began here.
    context.active()?;
    let fields = read_form(body).await?;
    let [name, password] = ["user", "password"].map(|wanted| {
        fields.iter().find(|(field, _)| field == wanted).map_or("", |(_, value)| value.as_str())
    });
    let redirect = async {
        // No user's name begins or ends with a space, and a phone's keyboard often adds one.
        let user = context.authenticator.log_in(peer_info(&head), name.trim(), password).await?;
        if user.name().is_none() {
            return Ok(next.redirect().into_response());
        }
        let cookie = begin_session(&head, &context, &user, Browser(&head).uses_https())?;
        Ok(([cookie], next.redirect()).into_response())
    };
    Ok(redirect.await.unwrap_or_else(|refusal| failure_page(&head, &context, &next, name, refusal)))
}

async fn log_out(
    State(context): State<Context>,
    QueryParams(Params { next, stay, .. }): QueryParams<Params>,
    head: Parts,
) -> impl IntoResponse {
    end_sessions(&head, &context);
    let browser = Browser(&head);
    let login_page = || Redirect::to(&Link::to("login").with("out", true).to_string());
    let cookie = browser.set_cookie(CookieKind::Session, None, browser.uses_https());
    ([cookie], if stay { next.redirect() } else { login_page() })
}

async fn read_form(body: Body) -> Result<Vec<(String, String)>, Error> {
    let Ok(Ok(form)) = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, MAX_FORM_BYTES)).await
    else {
        let limit = ByteSize(MAX_FORM_BYTES as u64);
        let reason = format!("the login form is cut short, or larger than {limit}");
        return Err(Error::bad_request(reason));
    };
    decode_pairs(&form)
}

/// Replaces the browser's session with a new one, and returns the header that sets its cookie.
fn begin_session(
    head: &Parts,
    context: &Context,
    user: &Arc<User>,
    is_secure: bool,
) -> Result<(HeaderName, HeaderValue), Refusal> {
    end_sessions(head, context);
    let id = context.authenticator.begin_session(user);
    let id =
        id.ok_or_else(|| Condition::Forbidden.because("the user has just changed; try again"))?;
    let (peer, user) = (peer_info(head).address, user.name().map(|name| &**name));
    info!(%peer, user, "a user logged in to the console");
    Ok(Browser(head).set_cookie(CookieKind::Session, Some(&id), is_secure))
}

fn end_sessions(head: &Parts, context: &Context) {
    for id in Browser(head).cookies(CookieKind::Session) {
        context.authenticator.end_session(&id);
    }
}

/// Returns the login page with the reason why a login was refused.
fn failure_page(
    head: &Parts,
    context: &Context,
    next: &ReturnTo,
    name: &str,
    refusal: Refusal,
) -> Response {
    let prompt = LoginPrompt::Failed { error: login_error(refusal), name: name.into() };
    page::render(head, context, next, &prompt)
}
