//! A list that the broker searches, sorts and pages, so that its length does not matter.

use maud::{Markup, html};
use serde::Deserialize;

use super::urls::Link;
use super::widgets::empty;
use super::words::{clip, count, keyword};
use ferrymq_router::manage::{Listing, Page, Sort};

const ROWS: usize = 50;

/// Which part of a list a URL asks for.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Wanted {
    search: String,
    sort: Sort,
    reverse: bool,
    offset: usize,
}

pub(super) struct List {
    /// Of this very page.
    pub(super) link: Link,
    pub(super) listing: Listing,
}

impl List {
    pub(super) fn new(link: &Link, Wanted { search, sort, reverse, offset }: Wanted) -> Self {
        let link = (link.with("search", &search))
            .with_some("sort", (sort != Sort::Name).then(|| keyword(sort)))
            .with_some("reverse", reverse.then_some(true))
            .with_some("offset", (offset > 0).then_some(offset));
        Self { link, listing: Listing { search, sort, reverse, offset, limit: ROWS } }
    }

    /// The whole of it, with what to say if there is `nothing` to list.
    pub(super) fn show<T>(
        &self,
        page: &Page<T>,
        columns: Markup,
        row: impl Fn(&T) -> Markup,
        nothing: Markup,
    ) -> Markup {
        html! {
            section.card {
                div.toolbar { (self.search()) (self.pager(page)) }
                div #list .rows data-live {
                    @if page.items.is_empty() {
                        (self.instead_of_rows(nothing))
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

    /// The head of a column by which it can be sorted.
    pub(super) fn column(&self, name: &str, sort: Sort, class: &str) -> Markup {
        let is_current = self.listing.sort == sort;
        let ascends = (sort == Sort::Name) != self.listing.reverse;
        let order = is_current.then_some(if ascends { "ascending" } else { "descending" });
        let reverse = (is_current && !self.listing.reverse).then_some(true);
        let link = self.link.with("offset", "").with("sort", keyword(sort));
        html! {
            th class=(class) aria-sort=[order] {
                a href=(link.with_some("reverse", reverse)) { (name) }
            }
        }
    }

    pub(super) fn search(&self) -> Markup {
        let field = html! {
            input type="search" name="search" value=(self.listing.search) placeholder="Search"
                aria-label="Search" aria-keyshortcuts="/" autocomplete="off" spellcheck="false";
        };
        self.link.with("search", "").with("offset", "").search_form(true, field)
    }

    pub(super) fn pager<T>(&self, page: &Page<T>) -> Markup {
        let Listing { offset, limit, .. } = self.listing;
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

    pub(super) fn instead_of_rows(&self, nothing: Markup) -> Markup {
        match &self.listing {
            Listing { offset: 1.., .. } => empty("The list ends before this page", html! {}),
            Listing { search, .. } if search.is_empty() => nothing,
            Listing { search, .. } => {
                empty(&format!("Nothing matches “{}”", clip(search, 100)), html! {})
            }
        }
    }
}
