//! The transports that carry a protocol's bytes, on accepted and outgoing connections: TCP, TLS and
//! WebSocket.

mod credentials;
mod dial;
mod output_spill;
mod stream;
mod tls;
mod upgrade;
mod url;
mod websocket;

pub use credentials::{Credentials, read_password_file};
pub use dial::Dialer;
pub use stream::{Stream, set_socket_options};
pub use tls::{
    Authorities, Error as TlsError, ServerTlsSettings, TlsListener, Trust, client_config,
};
pub use upgrade::Upgrade;
pub use url::{Login, Protocol, Url};
#[cfg(any(test, feature = "testing"))]
pub use websocket::WebSocket;
