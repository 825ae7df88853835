//! The page to which the browser returns after a login.

use axum::http::Uri;
use axum::response::Redirect;
use serde::Deserialize;

use crate::console::urls::Link;

/// A longer URL would not fit in the cookie of a single sign-on.
const MAX_LENGTH: usize = 2500;

/// The relative URL of one of the console's pages. Any other text becomes the URL of the first page,
/// so a link to the login page cannot lead to another site.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "String")]
pub(super) struct ReturnTo(String);

impl ReturnTo {
    /// Returns the page that a request asked for.
    pub(super) fn requested(uri: &Uri) -> Self {
        let target = uri.path_and_query().and_then(|target| target.as_str().strip_prefix('/'));
        target.unwrap_or_default().to_owned().into()
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the URL of a step of the login at `path`, which passes this page on.
    pub(super) fn via(&self, path: impl Into<String>) -> Link {
        Link::to(path).with("next", &self.0)
    }

    pub(super) fn redirect(&self) -> Redirect {
        Redirect::to(&format!("./{}", self.0))
    }
}

impl From<String> for ReturnTo {
    fn from(url: String) -> Self {
        let (page, query) = url.split_once('?').unwrap_or((&url, ""));
        let is_page = page.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-')
            && query.bytes().all(|byte| byte.is_ascii_graphic());
        if is_page && url.len() <= MAX_LENGTH { Self(url) } else { Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_of_the_console_is_kept() {
        for url in ["", "dead-letters", "queue?name=a%2Fb&selector=x+%3D+1", "?search=//a"] {
            assert_eq!(ReturnTo::from(url.to_owned()).as_str(), url);
        }
        let long = format!("queue?name={}", "a".repeat(MAX_LENGTH));
        for url in
            ["//a.test", "https://a.test", r"\\a.test", "../a", "javascript:a", "a?\r\n", &long]
        {
            assert_eq!(ReturnTo::from(url.to_owned()).as_str(), "", "{url}");
        }
    }
}
