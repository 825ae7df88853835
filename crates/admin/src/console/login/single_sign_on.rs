//! Sends the browser to the OIDC issuer, and begins a session when it returns.

use axum::extract::State;
use axum::http::request::Parts;
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ferrymq_auth::SignOnResponse;
use ferrymq_jms::{Condition, Refusal};
use serde::Deserialize;
use url::Url;

use super::return_to::ReturnTo;
use super::{begin_session, failure_page};
use crate::browser::{Browser, CookieKind, Initiator};
use crate::context::Context;
use crate::extract::{QueryParams, peer_info};

pub(super) const START_PATH: &str = "sso";
pub(super) const CALLBACK_PATH: &str = "sso-callback";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct StartParams {
    next: ReturnTo,
    /// Whether the issuer must ask for a login even if it knows the browser.
    again: bool,
}

pub(super) async fn start(
    State(context): State<Context>,
    QueryParams(StartParams { next, again }): QueryParams<StartParams>,
    head: Parts,
) -> Response {
    let redirect = async {
        let callback = callback_url(&head, &context)?;
        // A link on another site must not log the browser in without the user's doing anything.
        let again = again || Browser(&head).initiator() == Initiator::Foreign;
        let request =
            context.authenticator.begin_sign_on(peer_info(&head), &callback, again).await?;
        let value = format!("{}:{}", request.ticket, BASE64_URL_SAFE_NO_PAD.encode(next.as_str()));
        let is_secure = is_secure(&head, &callback);
        let cookie = Browser(&head).set_cookie(CookieKind::SignOn, Some(&value), is_secure);
        Ok(([cookie], Redirect::to(request.url.as_str())).into_response())
    };
    redirect.await.unwrap_or_else(|refusal| failure_page(&head, &context, &next, "", refusal))
}

pub(super) async fn finish(
    State(context): State<Context>,
    QueryParams(response): QueryParams<SignOnResponse>,
    head: Parts,
) -> Response {
    let browser = Browser(&head);
    let cookies = browser.cookies(CookieKind::SignOn);
    // A browser lists the cookie with the longest path first, which is that of this console.
    let (ticket, next) =
        cookies.first().and_then(|value| value.split_once(':')).unwrap_or_default();
    let next = BASE64_URL_SAFE_NO_PAD.decode(next).unwrap_or_default();
    let next = ReturnTo::from(String::from_utf8(next).unwrap_or_default());
    let redirect = async {
        let (callback, peer) = (callback_url(&head, &context)?, peer_info(&head));
        let user = context.authenticator.finish_sign_on(peer, &callback, ticket, &response).await?;
        let is_secure = is_secure(&head, &callback);
        let session = begin_session(&head, &context, &user, is_secure)?;
        let cookies = [session, browser.set_cookie(CookieKind::SignOn, None, is_secure)];
        Ok((AppendHeaders(cookies), next.redirect()).into_response())
    };
    redirect.await.unwrap_or_else(|refusal| failure_page(&head, &context, &next, "", refusal))
}

/// Returns the redirect URI, unless this broker offers no single sign-on now. The URI comes from the
/// settings, because the broker cannot see the scheme or the path prefix of a proxy.
fn callback_url(head: &Parts, context: &Context) -> Result<Url, Refusal> {
    context.active().map_err(|error| Condition::ShuttingDown.because(error.reason))?;
    let console = context.authenticator.sign_on_url(Browser(head).host());
    let callback = console.and_then(|console| console.join(CALLBACK_PATH).ok());
    callback.ok_or_else(|| Condition::NotFound.because("single sign-on is not set up"))
}

fn is_secure(head: &Parts, callback: &Url) -> bool {
    callback.scheme() == "https" || Browser(head).uses_https()
}
