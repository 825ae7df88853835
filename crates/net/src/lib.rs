//! The transports that carry a protocol's bytes, on accepted and outgoing connections: TCP, TLS and
//! WebSocket. This crate also has the multicast datagrams by which brokers are discovered.

pub mod busy_poll;
mod credentials;
mod dial;
mod host_port;
mod multicast;
mod output_spill;
mod stream;
mod tls;
mod upgrade;
mod url;
#[cfg_attr(
    not(any(test, feature = "testing")),
    expect(unreachable_pub, reason = "only the `testing` feature exports `WebSocket`")
)]
mod websocket;

pub use credentials::{Credentials, read_password_file};
pub use dial::Dialer;
pub use host_port::HostPort;
pub use multicast::{Announcement, MulticastSocket, MulticastUrl};
pub use stream::{Stream, set_socket_options};
pub use tls::{
    ClientTlsSettings, Error as TlsError, ServerTlsSettings, SharedSecretTls, TlsListener,
    TrustedRoots, client_config,
};
pub use upgrade::Upgrade;
pub use url::{Login, Protocol, Url};
#[cfg(any(test, feature = "testing"))]
pub use websocket::WebSocket;
