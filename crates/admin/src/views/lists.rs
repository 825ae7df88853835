//! The query parameters and the response of the routes that return a list.

use ferrymq_router::manage::{self, ListQuery};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The order of a list. Every order except `name` puts the highest value first, and breaks ties by
/// name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sort {
    #[default]
    Name,
    Depth,
    Age,
    Rate,
    Consumers,
}

/// The query parameters that search, sort and page a list.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ListParams {
    /// Only the items whose name contains this text are returned. Case and surrounding white space
    /// are ignored.
    search: String,
    #[param(inline)]
    sort: Sort,
    /// Whether the order is reversed.
    reverse: bool,
    /// The number of items to skip. Pass the `next` of the previous page.
    offset: usize,
    /// The largest number of items to return. The default is 100, and the maximum is 1,000.
    limit: usize,
}

/// One page of a list.
#[derive(Serialize, ToSchema)]
pub(crate) struct Page<T> {
    items: Vec<T>,
    /// The offset of the next page, or null if this page is the last.
    next: Option<usize>,
    /// The length of the whole list, or null if the broker would have to scan the list to know it.
    total: Option<usize>,
}

impl From<Sort> for manage::Sort {
    fn from(sort: Sort) -> Self {
        match sort {
            Sort::Name => Self::Name,
            Sort::Depth => Self::Depth,
            Sort::Age => Self::Age,
            Sort::Rate => Self::Rate,
            Sort::Consumers => Self::Consumers,
        }
    }
}

impl Default for ListParams {
    fn default() -> Self {
        let ListQuery { search, reverse, offset, limit, .. } = ListQuery::default();
        Self { search, sort: Sort::default(), reverse, offset, limit }
    }
}

impl From<ListParams> for ListQuery {
    fn from(ListParams { search, sort, reverse, offset, limit }: ListParams) -> Self {
        Self { search, sort: sort.into(), reverse, offset, limit, needs_total: false }
    }
}

impl<T: From<Snapshot>, Snapshot> From<manage::Page<Snapshot>> for Page<T> {
    fn from(manage::Page { items, next, total }: manage::Page<Snapshot>) -> Self {
        Self { items: items.into_iter().map(T::from).collect(), next, total }
    }
}
