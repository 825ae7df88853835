//! Decides who makes a request to the console, and turns away those who must log in first.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use ferrymq_auth::User;
use ferrymq_router::manage::Manager;

use crate::browser::{Browser, Initiator, Session};
use crate::context::Context;
use crate::error::Error;
use crate::extract::Login;

/// The user to whom a page is shown.
pub(super) struct ConsoleUser {
    pub(super) user: Arc<User>,
    /// Whether the user can log out. A certificate, an `Authorization` header and the anonymous user
    /// need no session.
    pub(super) has_session: bool,
}

impl ConsoleUser {
    /// Authenticates a request, and adds the user's [`Manager`] to it. The status of the error is 401
    /// if logging in would help.
    pub(super) async fn admit(head: &mut Parts, context: &Context) -> Result<Self, Error> {
        refuse_cross_site(head)?;
        // This comes first, because a replica that cannot reach its leader knows no session.
        let (router, _) = context.active()?;
        context.authenticator.refresh_if_stale().await;
        let browser = Browser(head);
        let (user, has_session) = match browser.session(&context.authenticator) {
            Session::Open(_) if !head.method.is_safe() && browser.initiator() != Initiator::Own => {
                let reason = "a form that is sent with the console's cookie needs an Origin header";
                return Err(Error::new(StatusCode::FORBIDDEN, reason));
            }
            Session::Open(user) => (user, true),
            Session::Ended if !head.headers.contains_key(header::AUTHORIZATION) => {
                let reason = "your session has ended, so log in again";
                return Err(Error::new(StatusCode::UNAUTHORIZED, reason));
            }
            _ => (Login::from_request_parts(head, context).await?.0, false),
        };
        head.extensions.insert(Login(Arc::clone(&user)));
        head.extensions.insert(Manager::new(router, Arc::clone(&user)));
        Ok(Self { user, has_session })
    }
}

/// Refuses a form that a page of another origin has submitted.
pub(super) fn refuse_cross_site(head: &Parts) -> Result<(), Error> {
    if !head.method.is_safe() && Browser(head).initiator() == Initiator::Foreign {
        let reason = "the console accepts a form only from its own pages";
        return Err(Error::new(StatusCode::FORBIDDEN, reason));
    }
    Ok(())
}
