//! The extractors with which the console's handlers read a request.

use axum::Extension;
use axum::extract::{Form, FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use ferrymq_router::manage::{Manager, QueueRef};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::extract::QueryParams;

/// The manager of the logged-in user, which the console's middleware adds to each request.
pub(super) type LoggedIn = Extension<Manager>;

/// The parsed fields of a posted form.
pub(super) struct FormBody<T>(pub(super) T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for FormBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let form = Form::from_request(request, state).await;
        form.map(|Form(fields)| Self(fields))
            .map_err(|bad| Error::new(bad.status(), bad.body_text()))
    }
}

/// The query of a URL that names a connection.
#[derive(Deserialize)]
pub(super) struct ConnectionParam {
    pub(super) id: u64,
}

/// The queue or subscription that a URL names in its `name` or `subscription` parameter.
pub(super) struct QueueParam(pub(super) QueueRef);

impl<S: Sync> FromRequestParts<S> for QueueParam {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Either {
            name: Option<String>,
            subscription: Option<u64>,
        }
        let QueryParams(Either { name, subscription }) =
            QueryParams::from_request_parts(parts, state).await?;
        match (name, subscription) {
            (Some(name), None) => Ok(Self(QueueRef::Queue(name))),
            (None, Some(id)) => Ok(Self(QueueRef::Subscription(id))),
            _ => Err(Error::bad_request("the URL must have either `name` or `subscription`")),
        }
    }
}
