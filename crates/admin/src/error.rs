//! The error with which an HTTP request fails.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use ferrymq_jms::{Condition, Refusal};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A failed request, which becomes a JSON response or, in the console, an error page.
#[derive(Clone, Debug)]
pub struct Error {
    /// The status of the response.
    pub status: StatusCode,
    /// The cause, as text for the user.
    pub reason: String,
}

/// The body of every error response.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Problem {
    /// A readable description of the cause.
    pub error: String,
}

impl Error {
    pub(crate) fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    /// Returns the error of a broker that is not serving clients.
    pub fn not_ready(reason: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}"))
    }

    pub(crate) fn bad_request(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { condition, reason }: Refusal) -> Self {
        let status = match condition {
            Condition::Forbidden => StatusCode::FORBIDDEN,
            Condition::NotFound | Condition::UnknownTransaction => StatusCode::NOT_FOUND,
            Condition::Gone => StatusCode::GONE,
            Condition::Locked | Condition::TakenOver | Condition::Heuristic => StatusCode::CONFLICT,
            Condition::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Condition::LimitExceeded => StatusCode::TOO_MANY_REQUESTS,
            Condition::TimedOut => StatusCode::REQUEST_TIMEOUT,
            Condition::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, reason }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let problem = Json(Problem { error: self.reason.clone() });
        // The console reads this extension to render an error page in place of the JSON.
        let mut response = (self.status, Extension(self.clone()), problem).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static(r#"Basic realm="FerryMQ", charset="UTF-8""#);
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}
