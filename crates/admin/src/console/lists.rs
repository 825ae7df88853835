//! A table that the broker searches, sorts and pages, so that a page's size does not depend on the
//! length of the list.

use ferrymq_router::manage::{ListQuery, Page, Sort};
use maud::{Markup, html};
use serde::Deserialize;

use super::format::{clip, count, keyword};
use super::urls::Link;
use super::widgets::empty;
use crate::views::lists;

const PAGE_ROWS: usize = 50;

const SORTS: [(&str, Sort); 5] = [
    ("Name", Sort::Name),
    ("Messages", Sort::Depth),
    ("Oldest", Sort::Age),
    ("Consumers", Sort::Consumers),
    ("Rate", Sort::Rate),
];

/// The query parameters that search, sort and page a list.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ListParams {
    search: String,
    sort: lists::Sort,
    reverse: bool,
    offset: usize,
}

/// One page of a list, as a URL requests it.
pub(super) struct ListTable {
    /// The URL of the current page, including its search, order and offset.
    pub(super) link: Link,
    pub(super) query: ListQuery,
    /// The links that sort the list on a phone, which has no room for every column's heading.
    sorts: Option<Markup>,
}

impl ListTable {
    pub(super) fn new(
        link: &Link,
        ListParams { search, sort, reverse, offset }: ListParams,
    ) -> Self {
        let sort = Sort::from(sort);
        let link = (link.with("search", &search))
            .with_some("sort", (sort != Sort::Name).then(|| keyword(sort)))
            .with_some("reverse", reverse.then_some(true))
            .with_some("offset", (offset > 0).then_some(offset));
        let query =
            ListQuery { search, sort, reverse, offset, limit: PAGE_ROWS, needs_total: true };
        Self { link, query, sorts: None }
    }

    /// Offers every order on a phone.
    pub(super) fn sortable(self) -> Self {
        let sorts = html! {
            nav #sorts .tabs.sorts aria-label="Sort by" data-live {
                @for (name, sort) in SORTS {
                    @let current = (self.query.sort == sort).then_some("true");
                    a href=(self.sorted_by(sort)) aria-current=[current] { (name) }
                }
            }
        };
        Self { sorts: Some(sorts), ..self }
    }

    /// Renders the search box, the pager and the table. `when_empty` replaces a table without rows.
    pub(super) fn show<T>(
        &self,
        page: &Page<T>,
        columns: Markup,
        row: impl Fn(&T) -> Markup,
        when_empty: Markup,
    ) -> Markup {
        html! {
            section.card {
                div.toolbar {
                    (self.search()) (self.pager(page))
                    @if let Some(sorts) = &self.sorts { (sorts) }
                }
                div #list .rows data-live {
                    @if page.items.is_empty() {
                        (self.empty_state(when_empty))
                    } @else {
                        table {
                            thead { tr { (columns) } }
                            tbody { @for item in &page.items { (row(item)) } }
                        }
                    }
                }
            }
        }
    }

    /// Renders a column heading that sorts the list by that column.
    pub(super) fn column(&self, name: &str, sort: Sort, class: &str) -> Markup {
        let is_current = self.query.sort == sort;
        let ascends = (sort == Sort::Name) != self.query.reverse;
        let order = is_current.then_some(if ascends { "ascending" } else { "descending" });
        html! { th class=(class) aria-sort=[order] { a href=(self.sorted_by(sort)) { (name) } } }
    }

    /// Returns the URL of the list in this order, or in the reverse if that is its order already.
    fn sorted_by(&self, sort: Sort) -> Link {
        let reverse = (self.query.sort == sort && !self.query.reverse).then_some(true);
        self.link.with("offset", "").with("sort", keyword(sort)).with_some("reverse", reverse)
    }

    pub(super) fn search(&self) -> Markup {
        let field = html! {
            input type="search" name="search" value=(self.query.search) placeholder="Search"
                aria-label="Search" aria-keyshortcuts="/" autocomplete="off" spellcheck="false";
        };
        self.link.with("search", "").with("offset", "").search_form(true, field)
    }

    pub(super) fn pager<T>(&self, page: &Page<T>) -> Markup {
        let ListQuery { offset, limit, .. } = self.query;
        let previous = (offset > 0).then(|| offset.saturating_sub(limit));
        let at = |offset: usize| self.link.with("offset", offset);
        html! {
            nav #pager .pager aria-label="Pages" data-live {
                @if !page.items.is_empty() {
                    span {
                        (count(offset + 1)) "–" (count(offset + page.items.len()))
                        @if let Some(total) = page.total { " of " (count(total)) }
                    }
                }
                @if previous.or(page.next).is_some() {
                    a.button href=[previous.map(at)] { "Previous" }
                    a.button href=[page.next.map(at)] { "Next" }
                }
            }
        }
    }

    /// Renders the text for a page without rows. `when_empty` is used only if the whole list is
    /// empty.
    pub(super) fn empty_state(&self, when_empty: Markup) -> Markup {
        match &self.query {
            ListQuery { offset: 1.., .. } => empty("The list ends before this page", html! {}),
            ListQuery { search, .. } if search.trim().is_empty() => when_empty,
            ListQuery { search, .. } => {
                empty(&format!("Nothing matches “{}”", clip(search, 100)), html! {})
            }
        }
    }
}
