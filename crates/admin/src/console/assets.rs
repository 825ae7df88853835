//! The stylesheet, the script and the icon. They are compiled into the binary and need no login.

use std::sync::LazyLock;

use axum::http::header;
use axum::routing::get;
use xxhash_rust::xxh3::xxh3_64;

const STYLESHEET: &str = concat!(
    include_str!("assets/console.css"),
    include_str!("assets/login.css"),
    include_str!("assets/messages.css")
);

const FILES: [(&str, &str, &str); 3] = [
    ("console.css", "text/css; charset=utf-8", STYLESHEET),
    ("console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> axum::Router<S> {
    FILES.into_iter().fold(axum::Router::new(), |routes, (name, kind, text)| {
        let forever = (header::CACHE_CONTROL, "max-age=31536000, immutable");
        routes.route(&format!("/{name}"), get(([(header::CONTENT_TYPE, kind), forever], text)))
    })
}

/// Returns the URL of an asset. It includes a hash of all assets, so a browser may cache it
/// indefinitely.
pub(super) fn url(name: &str) -> String {
    static VERSION: LazyLock<u64> =
        LazyLock::new(|| FILES.iter().fold(0, |all, (.., text)| all ^ xxh3_64(text.as_bytes())));
    format!("{name}?v={:x}", *VERSION)
}
