//! The API routes that list the XA branches that are in doubt, and end them.

use axum::Json;
use axum::http::StatusCode;
use ferrymq_jms::BranchStep;
use ferrymq_router::manage::Manager;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::types::{JsonResult, Routes, SearchParams};
use crate::error::Error;
use crate::extract::{PathParams, QueryParams};
use crate::views::lists::Page;
use crate::views::transactions::BranchView;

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

/// Lists the XA branches that are in doubt or that an operator has ended, oldest first. A search looks
/// at their ids and users.
#[utoipa::path(get, path = "/api/transactions", tag = "transactions", params(SearchParams),
    responses((status = OK, description = "A page of branches", body = Page<BranchView>)))]
async fn transactions(
    manager: Manager,
    QueryParams(params): QueryParams<SearchParams>,
) -> JsonResult<Page<BranchView>> {
    Ok(Json(manager.branches(&params.into())?.into()))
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
