//! What carries a protocol's bytes, in either direction: TCP, TLS and WebSocket.

mod credentials;
mod detour;
mod dial;
mod stream;
mod tls;
mod upgrade;
mod url;
mod websocket;

pub use credentials::{Credentials, password_in};
pub use dial::Dialer;
pub use stream::{Stream, tune};
pub use tls::{Authorities, Error as TlsError, Identity, TlsListener, Trust, client_config};
pub use upgrade::Upgrade;
pub use url::{Login, Protocol, Url};
#[cfg(any(test, feature = "testing"))]
pub use websocket::WebSocket;
