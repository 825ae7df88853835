//! The extractors with which handlers read a request. Each one reports bad input as an [`Error`].

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ferrymq_auth::{PeerInfo, User};
use ferrymq_jms::{Condition, Refusal};
use ferrymq_router::manage::{Manager, QueueRef};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::context::Context;
use crate::error::Error;

/// The parsed query string.
pub(crate) struct QueryParams<T>(pub T);

/// The percent-decoded parameters of the path.
pub(crate) struct PathParams<T>(pub T);

/// A JSON body. The content type is ignored, because curl labels a body as a form by default. The
/// [input check](crate::inputs) has already limited the size and checked the field names.
pub(crate) struct JsonBody<T>(pub T);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(crate) struct NameParam {
    /// The bare name of a queue or topic, the id of a subscription or connection, or the address of
    /// a replica.
    pub name: String,
}

/// A request extension which marks the route's [`NameParam`] as the id of a subscription.
#[derive(Clone, Copy)]
pub(crate) struct SubscriptionRoute;

impl NameParam {
    /// Parses the name as the id of a subscription or connection.
    pub(crate) fn as_id(&self) -> Result<u64, Error> {
        let name = &self.name;
        name.parse().map_err(|_| Error::bad_request(format!("{name:?} is not an id from the list")))
    }
}

/// Authenticates the request unless a middleware already has. Fails while the broker is not ready.
impl FromRequestParts<Context> for Manager {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, context: &Context) -> Result<Self, Error> {
        if let Some(manager) = parts.extensions.get::<Self>() {
            return Ok(manager.clone());
        }
        let Login(user) = Login::from_request_parts(parts, context).await?;
        Ok(Self::new(context.active()?.0, user))
    }
}

/// A request of an administrator. Unlike a [`Manager`], it needs no router, so a broker that is not
/// serving clients can answer it.
pub(crate) struct Administrator;

impl FromRequestParts<Context> for Administrator {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, context: &Context) -> Result<Self, Error> {
        let Login(user) = Login::from_request_parts(parts, context).await?;
        Ok(user.require_admin().map(|()| Self)?)
    }
}

/// A request of a monitor or an administrator. Like [`Administrator`], it needs no router.
pub(crate) struct Monitor;

impl FromRequestParts<Context> for Monitor {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, context: &Context) -> Result<Self, Error> {
        let Login(user) = Login::from_request_parts(parts, context).await?;
        Ok(user.require_monitor().map(|()| Self)?)
    }
}

/// The user who makes a request.
#[derive(Clone)]
pub(crate) struct Login(pub Arc<User>);

/// Authenticates the request unless a middleware already has.
impl FromRequestParts<Context> for Login {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, context: &Context) -> Result<Self, Error> {
        if let Some(login) = parts.extensions.get::<Self>() {
            return Ok(login.clone());
        }
        let login = Self(log_in(parts, context).await?);
        parts.extensions.insert(login.clone());
        Ok(login)
    }
}

/// Returns the credentials in the `Authorization` header, if they are of this scheme.
fn credentials<'a>(parts: &'a Parts, scheme: &str) -> Option<&'a str> {
    let value = parts.headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (given, credentials) = value.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then_some(credentials.trim())
}

/// Authenticates by HTTP Basic, or by a bearer token (RFC 6750) if the broker accepts tokens.
/// Without either, the user is that of the console's session, or the one that the client certificate
/// names, or else the anonymous user.
async fn log_in(parts: &Parts, context: &Context) -> Result<Arc<User>, Error> {
    let peer = peer_info(parts);
    let basic = credentials(parts, "basic")
        .and_then(|login| String::from_utf8(BASE64_STANDARD.decode(login).ok()?).ok());
    let authenticator = &context.authenticator;
    authenticator.refresh_if_stale().await;
    let token = credentials(parts, "bearer").filter(|_| authenticator.accepts_tokens());
    let user = match (basic.as_ref().and_then(|login| login.split_once(':')), token) {
        (Some((name, password)), _) => authenticator.log_in(peer, name, password).await,
        (None, Some(token)) => Box::pin(authenticator.log_in_with_token(peer, token)).await,
        (None, None) => {
            #[cfg(feature = "console")]
            if let Some(user) = crate::browser::Browser(parts).api_user(authenticator)? {
                return Ok(user);
            }
            // The certificate's user may be newer than the last check.
            if peer.certificate_name.is_some() && authenticator.admit(peer).is_err() {
                authenticator.refresh().await;
            }
            authenticator.admit(peer)
        }
    };
    user.map_err(login_error)
}

/// Returns the error for a login that was refused.
pub(crate) fn login_error(refusal: Refusal) -> Error {
    match refusal.condition {
        Condition::Forbidden => Error::new(StatusCode::UNAUTHORIZED, refusal.reason),
        // The provider did not answer, so the credentials may well be right.
        Condition::TimedOut => Error::new(StatusCode::SERVICE_UNAVAILABLE, refusal.reason),
        _ => refusal.into(),
    }
}

pub(crate) fn peer_info(parts: &Parts) -> &PeerInfo {
    parts.extensions.get().expect("the server adds a PeerInfo to every request")
}

impl FromRequestParts<Context> for QueueRef {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &Context) -> Result<Self, Error> {
        let PathParams::<NameParam>(path) = PathParams::from_request_parts(parts, state).await?;
        match parts.extensions.get() {
            Some(SubscriptionRoute) => path.as_id().map(Self::Subscription),
            None => Ok(Self::Queue(path.name)),
        }
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for QueryParams<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Error> {
        let query = Query::try_from_uri(&parts.uri);
        query.map(|Query(value)| Self(value)).map_err(|bad| Error::bad_request(bad.body_text()))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for PathParams<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Error> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(value)| Self(value)).map_err(|bad| Error::bad_request(bad.body_text()))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let json = Bytes::from_request(request, state).await;
        let json = json.map_err(|bad| Error::bad_request(bad.body_text()))?;
        let invalid =
            |error| Error::bad_request(format!("the body is not the expected JSON: {error}"));
        serde_json::from_slice(&json).map(Self).map_err(invalid)
    }
}
