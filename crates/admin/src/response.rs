//! Response bodies that count against the broker's memory limit.

use std::io::{self, Write};

use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use ferrymq_router::manage::Manager;
use ferrymq_system::Permit;
use serde::Serialize;

/// Enough for the rest of a message's JSON, unless it has unusually many properties.
const ROOM_AFTER_BODY: usize = 4 << 10;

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

/// A buffer that leaves room behind a large body. The JSON that follows the body would otherwise
/// make the buffer double, and both copies would be in memory at once.
#[derive(Default)]
struct JsonBuffer(Vec<u8>);

impl Write for JsonBuffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.0.capacity() {
            self.0.reserve(bytes.len() + ROOM_AFTER_BODY);
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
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
    let mut buffer = JsonBuffer::default();
    serde_json::to_writer(&mut buffer, value)
        .expect("a response serializes as JSON, because all its map keys are strings");
    let JsonBuffer(json) = buffer;
    ([(header::CONTENT_TYPE, "application/json")], with_permit(manager, json.into()))
        .into_response()
}
