//! Response bodies that count against the broker's memory limit.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use ferrymq_router::manage::Manager;
use ferrymq_system::Permit;
use serde::Serialize;

/// The bytes of a response with the memory permit that counts them. The permit is released once the
/// response has been written, however slowly the client reads.
struct BytesWithPermit {
    bytes: Bytes,
    _permit: Permit,
}

impl AsRef<[u8]> for BytesWithPermit {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Returns `bytes` in a buffer that counts against the memory limit until it is dropped.
pub(crate) fn with_permit(manager: &Manager, bytes: Bytes) -> Bytes {
    let permit = manager.router().memory().charge(bytes.len());
    Bytes::from_owner(BytesWithPermit { bytes, _permit: permit })
}

/// Returns a JSON response that counts against the memory limit. Use it for any response that
/// contains messages.
pub(crate) fn json_with_permit(manager: &Manager, value: &impl Serialize) -> Response {
    let json = serde_json::to_vec(value)
        .expect("a response serializes as JSON, because all its map keys are strings");
    ([(header::CONTENT_TYPE, "application/json")], with_permit(manager, json.into()))
        .into_response()
}
