//! The layout that surrounds every page: the HTML head, the navigation and the error page.

use axum::Extension;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use ferrymq_auth::{Permission, User};
use maud::{DOCTYPE, Markup, html};

use super::assets;
use super::console_user::ConsoleUser;
use super::format::{clip, sentence};
use super::urls::Link;
use crate::error::Error;

/// An entry of the navigation sidebar.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct NavSection {
    path: &'static str,
    pub(super) name: &'static str,
    audience: Audience,
    /// The SVG path of the entry's icon, in a 16 by 16 view box.
    icon: &'static str,
}

/// The users to whom a navigation entry is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Audience {
    All,
    Senders,
    Administrators,
}

#[rustfmt::skip]
impl NavSection {
    pub(super) const OVERVIEW: Self = Self::new("./", "Overview", Audience::Administrators,
        "M1.5 8.5h3l2-5.5 3 10 2-4.5h3");
    pub(super) const QUEUES: Self = Self::new("queues", "Queues", Audience::All,
        "M2.5 4v8M6 4v8M9 8h5.5M12 5.5 14.5 8 12 10.5");
    pub(super) const TOPICS: Self = Self::new("topics", "Topics", Audience::All,
        "M2 8h12M5 8c4 0 2-5 9-5M5 8c4 0 2 5 9 5");
    pub(super) const SUBSCRIPTIONS: Self = Self::new("subscriptions", "Subscriptions",
        Audience::All, "M4 2.5h8v11l-4-3-4 3z");
    pub(super) const DEAD_LETTERS: Self = Self::new("dead-letters", "Dead letters", Audience::All,
        "M8 12.5H2v-9h12V8M2 4l6 4.5L14 4M11 10.5l3 3M14 10.5l-3 3");
    pub(super) const SCHEDULES: Self = Self::new("schedules", "Schedules", Audience::All,
        "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 5v3l2 1.5");
    pub(super) const TRANSACTIONS: Self = Self::new("transactions", "Transactions",
        Audience::Administrators, "M2.5 5.5h11M11 3l2.5 2.5L11 8M13.5 10.5h-11M5 8l-2.5 2.5L5 13");
    pub(super) const CONNECTIONS: Self = Self::new("connections", "Connections",
        Audience::Administrators, "M6 2v3M10 2v3M4 5h8v2.5a4 4 0 0 1-8 0zM8 11.5v3");
    pub(super) const CONSUMERS: Self = Self::new("consumers", "Consumers", Audience::All,
        "M8 2v7.5M5 6.5l3 3 3-3M2.5 10v3.5h11V10");
    pub(super) const LINKS: Self = Self::new("links", "Links", Audience::Administrators,
        "M1.5 6h4v4h-4zM10.5 6h4v4h-4zM5.5 8h5");
    pub(super) const REPLICAS: Self = Self::new("replicas", "Replicas", Audience::Administrators,
        "M2 6h8v8H2zM4 4h8v8M6 2h8v8");
    pub(super) const SEND: Self = Self::new("send", "Send", Audience::Senders,
        "M14 2 2 6.5 7 9l2.5 5zM14 2 7 9");
}

/// The entries of the navigation, in display order.
const SECTIONS: &[NavSection] = &[
    NavSection::OVERVIEW,
    NavSection::QUEUES,
    NavSection::TOPICS,
    NavSection::SUBSCRIPTIONS,
    NavSection::DEAD_LETTERS,
    NavSection::SCHEDULES,
    NavSection::TRANSACTIONS,
    NavSection::CONNECTIONS,
    NavSection::CONSUMERS,
    NavSection::LINKS,
    NavSection::REPLICAS,
    NavSection::SEND,
];

/// The title and content of one page, without the layout around them.
#[derive(Clone)]
pub(super) struct HtmlPage {
    section: Option<NavSection>,
    title: String,
    /// The URL from which the script refreshes the `data-live` elements. It is empty for the page's
    /// own URL, and `None` for a page that is not refreshed.
    poll: Option<String>,
    content: Markup,
}

/// The result of a handler that responds with a page.
pub(super) type PageResult = Result<HtmlPage, Error>;

impl NavSection {
    const fn new(
        path: &'static str,
        name: &'static str,
        audience: Audience,
        icon: &'static str,
    ) -> Self {
        Self { path, name, audience, icon }
    }

    pub(super) fn link(self) -> Link {
        Link::to(self.path)
    }

    fn is_for(self, user: &User) -> bool {
        match self.audience {
            Audience::All => true,
            Audience::Senders => user.has_on_any_name(Permission::Send),
            Audience::Administrators => user.is_admin(),
        }
    }
}

impl HtmlPage {
    pub(super) fn new(section: NavSection, title: &str, content: Markup) -> Self {
        Self { section: Some(section), ..Self::without_section(title, content) }
    }

    /// Creates a page that highlights no navigation entry, such as the response to a form.
    pub(super) fn without_section(title: &str, content: Markup) -> Self {
        Self { section: None, title: clip(title, 80), poll: None, content }
    }

    /// Makes the script refresh the page's `data-live` elements from the page's own URL.
    pub(super) fn live(self) -> Self {
        self.live_from(&Link::to(""))
    }

    /// Makes the script refresh the `data-live` elements from `link`. This lets a page leave out of
    /// a refresh the parts that are expensive to render or that change too quickly to read.
    pub(super) fn live_from(self, link: &Link) -> Self {
        Self { poll: Some(link.to_string()), ..self }
    }

    /// Creates the page that reports a failed request.
    pub(super) fn for_error(Error { status, reason }: &Error) -> Self {
        let (title, advice) = match *status {
            StatusCode::SERVICE_UNAVAILABLE => {
                ("This broker is not serving clients", "This page opens by itself once it is.")
            }
            StatusCode::UNAUTHORIZED => ("Log in", "Reload this page to log in."),
            StatusCode::FORBIDDEN => ("Not allowed", ""),
            StatusCode::NOT_FOUND | StatusCode::GONE => ("Not here", ""),
            _ => ("That did not work", ""),
        };
        let content = html! {
            section.card.notice data-failure {
                h1 { (title) }
                p data-reason { (sentence(&clip(reason, 2000))) }
                @if !advice.is_empty() { p.muted { (advice) } }
            }
        };
        let page = Self::without_section(title, content);
        if *status == StatusCode::SERVICE_UNAVAILABLE { page.live() } else { page }
    }

    /// Renders the whole HTML document. Without a `viewer`, the navigation is empty.
    fn render(&self, viewer: Option<&ConsoleUser>) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · FerryMQ" }
                    link rel="icon" href=(assets::url("icon.svg"));
                    link rel="stylesheet" href=(assets::url("console.css"));
                    // The script is not deferred, so that it sets the theme before the first paint.
                    script src=(assets::url("console.js")) {}
                }
                body {
                    a.skip href="#main" { "Skip to content" }
                    (self.sidebar(viewer))
                    div.sheet {
                        p #away role="alert" hidden {}
                        main #main tabindex="-1" data-poll=[&self.poll] { (self.content) }
                    }
                    dialog #dialog aria-labelledby="question" {}
                    p #toast role="status" {}
                }
            }
        }
    }

    fn sidebar(&self, viewer: Option<&ConsoleUser>) -> Markup {
        let user = viewer.map(|viewer| &*viewer.user);
        let sections =
            SECTIONS.iter().filter(|section| user.is_some_and(|user| section.is_for(user)));
        html! {
            header.sidebar {
                a.brand href="./" { img src=(assets::url("icon.svg")) alt=""; "FerryMQ" }
                nav aria-label="Sections" {
                    @for section in sections {
                        @let current = (self.section == Some(*section)).then_some("page");
                        a href=(section.path) aria-current=[current] {
                            (icon(section.icon)) (section.name)
                        }
                    }
                }
                div.tools {
                    @if let Some(viewer) = viewer { (account(viewer)) }
                    @if self.poll.is_some() {
                        button #pulse type="button" title="Pause or resume updates" { "Live" }
                    }
                    button #theme type="button" aria-label="Switch between light and dark"
                        title="Light or dark" {
                        (icon("M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2v12M8 5h5M8 8h6M8 11h5"))
                    }
                }
            }
        }
    }
}

/// Stores the page in a response extension. The console's middleware, which knows the user, renders
/// it.
impl IntoResponse for HtmlPage {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

/// Renders the [`HtmlPage`] or the [`Error`] in a handler's response as a whole HTML document.
pub(super) fn into_document(mut response: Response, viewer: Option<&ConsoleUser>) -> Response {
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if response.status() == StatusCode::UNAUTHORIZED {
        // The API's challenge would make the browser show its own password dialog.
        let challenge = HeaderValue::from_static(r#"Cookie realm="FerryMQ""#);
        response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
    }
    let extensions = response.extensions_mut();
    let failure = extensions.remove().map(|error| HtmlPage::for_error(&error));
    let Some(page) = failure.or_else(|| extensions.remove()) else { return response };
    let (mut head, _) = response.into_parts();
    head.headers.remove(header::CONTENT_TYPE);
    head.headers.remove(header::CONTENT_LENGTH);
    (head, page.render(viewer)).into_response()
}

/// Renders the user's name, with the control that changes the user. A broker without users has none.
fn account(viewer: &ConsoleUser) -> Markup {
    html! {
        @if let Some(name) = viewer.user.name().map(|name| clip(name, 255)) {
            div.account {
                span.user title={ "Logged in as " (name) } { (name) }
                @if viewer.has_session {
                    form method="post" action="logout" data-navigates { button { "Log out" } }
                } @else {
                    a.button href="login" { "Log in" }
                }
            }
        }
    }
}

fn icon(outline: &str) -> Markup {
    html! { svg.icon viewBox="0 0 16 16" aria-hidden="true" { path d=(outline) {} } }
}
