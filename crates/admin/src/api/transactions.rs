//! The API routes that list the XA branches that are in doubt, and end them.

use axum::Json;
use axum::http::StatusCode;
use ferrymq_jms::BranchStep;
use ferrymq_router::manage::{ListQuery, Manager};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::types::{JsonResult, Routes};
use crate::error::Error;
use crate::extract::{PathParams, QueryParams};
use crate::views::lists::Page;
use crate::views::transactions::BranchView;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct BranchListParams {
    /// Only the branches whose id or user contains this text are returned. Case is ignored.
    search: Option<String>,
    /// The number of branches to skip. Pass the `next` of the previous page.
    offset: Option<usize>,
    /// The largest number of branches to return. The default is 100, and the maximum is 1,000.
    limit: Option<usize>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct BranchPath {
    /// The id of the branch.
    xid: String,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(transactions))
        .routes(routes!(show_transaction, forget_transaction))
        .routes(routes!(commit_transaction))
        .routes(routes!(roll_back_transaction))
}

/// Lists the XA branches that are in doubt or that an operator has ended, oldest first.
#[utoipa::path(get, path = "/api/transactions", tag = "transactions", params(BranchListParams),
    responses((status = OK, description = "A page of branches", body = Page<BranchView>)))]
async fn transactions(
    manager: Manager,
    QueryParams(params): QueryParams<BranchListParams>,
) -> JsonResult<Page<BranchView>> {
    let default = ListQuery::default();
    let query = ListQuery {
        search: params.search.unwrap_or_default(),
        offset: params.offset.unwrap_or(default.offset),
        limit: params.limit.unwrap_or(default.limit),
        ..default
    };
    Ok(Json(manager.branches(&query)?.into()))
}

/// Returns one XA branch.
#[utoipa::path(get, path = "/api/transactions/{xid}", tag = "transactions", params(BranchPath),
    responses((status = OK, description = "The branch", body = BranchView)))]
async fn show_transaction(
    manager: Manager,
    PathParams(path): PathParams<BranchPath>,
) -> JsonResult<BranchView> {
    Ok(Json(manager.branch(&path.xid.parse()?)?.into()))
}

/// Commits an XA branch in place of its transaction manager.
#[utoipa::path(post, path = "/api/transactions/{xid}/commit", tag = "transactions",
    params(BranchPath), responses((status = NO_CONTENT, description = "The branch is committed")))]
async fn commit_transaction(
    manager: Manager,
    PathParams(path): PathParams<BranchPath>,
) -> Result<StatusCode, Error> {
    end(&manager, &path, BranchStep::Commit).await
}

/// Rolls an XA branch back in place of its transaction manager.
#[utoipa::path(post, path = "/api/transactions/{xid}/rollback", tag = "transactions",
    params(BranchPath), responses((status = NO_CONTENT, description = "The branch is rolled back")))]
async fn roll_back_transaction(
    manager: Manager,
    PathParams(path): PathParams<BranchPath>,
) -> Result<StatusCode, Error> {
    end(&manager, &path, BranchStep::Rollback).await
}

/// Deletes the record of an XA branch that an operator has ended.
#[utoipa::path(delete, path = "/api/transactions/{xid}", tag = "transactions", params(BranchPath),
    responses((status = NO_CONTENT, description = "The branch is forgotten")))]
async fn forget_transaction(
    manager: Manager,
    PathParams(path): PathParams<BranchPath>,
) -> Result<StatusCode, Error> {
    end(&manager, &path, BranchStep::Forget).await
}

async fn end(manager: &Manager, path: &BranchPath, step: BranchStep) -> Result<StatusCode, Error> {
    manager.end_branch(&path.xid.parse()?, step).await?;
    Ok(StatusCode::NO_CONTENT)
}
