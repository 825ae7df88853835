//! The types that all modules of API routes use.

use axum::Json;
use utoipa_axum::router::OpenApiRouter;

use crate::context::Context;
use crate::error::Error;

/// A set of routes together with their OpenAPI description.
pub(super) type Routes = OpenApiRouter<Context>;

/// The result of a handler that responds with JSON.
pub(super) type JsonResult<T> = Result<Json<T>, Error>;
