//! ActiveMQ's multicast discovery, in which each broker repeats a datagram that gives its address.
//! Nothing in it is authenticated.

mod announcement;
mod socket;
mod url;

pub use announcement::Announcement;
pub use socket::MulticastSocket;
pub use url::MulticastUrl;
