//! The types that all modules of API routes use.

use axum::Json;
use ferrymq_router::manage::ListQuery;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::context::Context;
use crate::error::Error;

/// A set of routes together with their OpenAPI description.
pub(super) type Routes = OpenApiRouter<Context>;

/// The result of a handler that responds with JSON.
pub(super) type JsonResult<T> = Result<Json<T>, Error>;

/// The parameters of a list that has a fixed order.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct SearchParams {
    /// Only the items that contain this text are returned. Case is ignored.
    search: Option<String>,
    /// The number of items to skip. Pass the `next` of the previous page.
    offset: Option<usize>,
    /// The largest number of items to return. The default is 100, and the maximum is 1,000.
    limit: Option<usize>,
}

impl From<SearchParams> for ListQuery {
    fn from(SearchParams { search, offset, limit }: SearchParams) -> Self {
        let default = Self::default();
        Self {
            search: search.unwrap_or_default(),
            offset: offset.unwrap_or(default.offset),
            limit: limit.unwrap_or(default.limit),
            ..default
        }
    }
}
