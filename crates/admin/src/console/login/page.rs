//! The login page.

use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use maud::html;

use super::return_to::ReturnTo;
use super::single_sign_on::START_PATH;
use crate::browser::Browser;
use crate::console::format::{clip, sentence};
use crate::console::layout::HtmlPage;
use crate::context::Context;
use crate::error::Error;
use crate::extract::peer_info;

/// Why the login page is shown.
pub(super) enum LoginPrompt {
    FirstVisit,
    SessionEnded,
    LoggedOut,
    /// A login has failed. The form keeps the name that was typed.
    Failed {
        error: Error,
        name: String,
    },
}

pub(super) fn render(
    head: &Parts,
    context: &Context,
    next: &ReturnTo,
    prompt: &LoginPrompt,
) -> Response {
    let authenticator = &context.authenticator;
    let (failure, name) = match prompt {
        LoginPrompt::Failed { error, name } => (Some(error), name.as_str()),
        _ => (None, ""),
    };
    // This is a link and not a form, because `form-action` would forbid the redirect to the issuer.
    let sign_on = authenticator.sign_on_url(Browser(head).host()).map(|console| {
        // The issuer may still know the browser, and would otherwise admit the same user again.
        let forces_login = matches!(prompt, LoginPrompt::LoggedOut | LoginPrompt::Failed { .. });
        next.via(format!("{console}{START_PATH}")).with_some("again", forces_login.then_some(true))
    });
    let without_login = authenticator.admit(peer_info(head)).ok();
    let content = html! {
        section.card.notice.login {
            h1 { "Log in" }
            @match prompt {
                LoginPrompt::FirstVisit => {}
                LoginPrompt::SessionEnded => p.callout.quiet role="status" { "Your session has ended." },
                LoginPrompt::LoggedOut => p.callout.quiet role="status" { "You have logged out." },
                LoginPrompt::Failed { error, .. } => {
                    p.callout.bad role="alert" { (sentence(&clip(&error.reason, 500))) }
                }
            }
            @if let Some(link) = &sign_on {
                a.button.primary #sign-on href=(link) { "Log in with single sign-on" }
                p.or { "or" }
            }
            form method="post" action=(next.via("login")) data-navigates {
                label.field {
                    "User"
                    input name="user" value=(name) required autocomplete="username"
                        autocapitalize="none" spellcheck="false"
                        autofocus[name.is_empty() && sign_on.is_none()];
                }
                label.field {
                    "Password"
                    input type="password" name="password" required autocomplete="current-password"
                        autofocus[!name.is_empty()];
                }
                button.primary[sign_on.is_none()] { "Log in" }
            }
            @if let Some(name) = without_login.as_deref().and_then(|user| user.name()) {
                form method="post" action=(next.via("logout").with("stay", true)) data-navigates {
                    button { "Continue as " (clip(name, 30)) }
                }
            }
        }
    };
    let status = failure.map(|error| error.status).unwrap_or_default();
    (status, HtmlPage::without_section("Log in", content)).into_response()
}
