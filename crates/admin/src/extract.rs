//! What handlers take from a request. Whatever is wrong with it becomes an [`Error`].

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::{Context, Error};
use ferrymq_auth::{PeerInfo, User};
use ferrymq_router::manage::{Manager, QueueRef};

/// The query.
pub(crate) struct Params<T>(pub T);

/// The parts of the path that vary, decoded.
pub(crate) struct Segments<T>(pub T);

/// A JSON body, whatever its content type says, since curl's default says otherwise. The
/// [input check](super::inputs) has already limited its size and checked the names of its fields.
pub(crate) struct Document<T>(pub T);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(crate) struct Name {
    /// The bare name of a queue or topic, or the id of a subscription or connection.
    pub name: String,
}

/// As an extension of a request, says that its [`Name`] is the id of a subscription.
#[derive(Clone, Copy)]
pub(crate) struct OfSubscription;

impl Name {
    pub(crate) fn as_id(&self) -> Result<u64, Error> {
        let name = &self.name;
        name.parse().map_err(|_| Error::bad_request(format!("{name:?} is not an id from the list")))
    }
}

/// Logs the request in unless a middleware has, and refuses it while the broker is not ready.
impl FromRequestParts<Context> for Manager {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, context: &Context) -> Result<Self, Error> {
        if let Some(manager) = parts.extensions.get::<Self>() {
            return Ok(manager.clone());
        }
        let user = log_in(parts, context).await?;
        Ok(Self::new(context.active()?.0, user))
    }
}

/// By HTTP Basic, or else by the client's certificate or as anonymous.
async fn log_in(parts: &Parts, context: &Context) -> Result<Arc<User>, Error> {
    let visitor = parts.extensions.get::<PeerInfo>().expect("the server adds it to every request");
    let basic = parts.headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, login) = value.to_str().ok()?.split_once(' ')?;
        let login = scheme.eq_ignore_ascii_case("basic").then_some(login.trim())?;
        String::from_utf8(BASE64_STANDARD.decode(login).ok()?).ok()
    });
    let user = match basic.as_ref().and_then(|login| login.split_once(':')) {
        Some((name, password)) => context.gate.log_in(visitor, name, password).await,
        None => context.gate.admit(visitor),
    };
    user.map_err(|refusal| Error::new(StatusCode::UNAUTHORIZED, refusal.reason))
}

impl FromRequestParts<Context> for QueueRef {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &Context) -> Result<Self, Error> {
        let Segments::<Name>(path) = Segments::from_request_parts(parts, state).await?;
        match parts.extensions.get() {
            Some(OfSubscription) => path.as_id().map(Self::Subscription),
            None => Ok(Self::Queue(path.name)),
        }
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Error> {
        let query = Query::try_from_uri(&parts.uri);
        query.map(|Query(it)| Self(it)).map_err(|bad| Error::bad_request(bad.body_text()))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Segments<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Error> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(it)| Self(it)).map_err(|bad| Error::bad_request(bad.body_text()))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Document<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let json = Bytes::from_request(request, state).await;
        let json = json.map_err(|bad| Error::bad_request(bad.body_text()))?;
        let unfit =
            |error| Error::bad_request(format!("the body is not the expected JSON: {error}"));
        serde_json::from_slice(&json).map(Self).map_err(unfit)
    }
}
