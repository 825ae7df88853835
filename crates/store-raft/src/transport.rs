//! The sockets between replicas, and the [`Host`] of a real machine.
//!
//! A connection starts with eight bytes in plain text: `FerryMQ` and its [`Channel`]. If the group
//! has a secret, a TLS handshake follows.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use ferrymq_net::{Dialer, HostPort, SharedSecretTls, Stream, set_socket_options};
use ferrymq_system::tasks;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::host::{Host, Socket};

const MAGIC: &[u8; 7] = b"FerryMQ";

/// The flag of a channel's byte that says that TLS follows.
const HAS_TLS: u8 = 0x80;

/// What a connection carries. A later version of the protocol will use other numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Channel {
    Raft = 1,
    Tunnel = 2,
}

pub(crate) struct Transport {
    pub(crate) tls: Option<SharedSecretTls>,
    pub(crate) dialer: Dialer,
    pub(crate) directory: PathBuf,
    pub(crate) disk_free: u64,
    pub(crate) has_users: Box<dyn Fn() -> bool + Send + Sync>,
}

impl Transport {
    pub(crate) async fn dial(&self, address: &HostPort, channel: Channel) -> io::Result<Stream> {
        let mut addresses = self.dialer.resolve_host(&address.host, address.port).await?;
        addresses.retain(|address| self.tls.is_some() || address.ip().to_canonical().is_loopback());
        if addresses.is_empty() {
            return Err(io::Error::other(
                "it is not on loopback, so the group needs --replica-secret-file",
            ));
        }
        let mut socket = TcpStream::connect(&*addresses).await?;
        set_socket_options(&socket);
        socket.write_all(&[&MAGIC[..], &[channel as u8 | self.tls_flag()]].concat()).await?;
        match &self.tls {
            Some(tls) => tls.connect(socket).await.map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                    io::Error::other("it has closed the connection, and may have no secret")
                }
                _ => error,
            }),
            None => Ok(Stream::plain(socket)),
        }
    }

    /// Reads the first bytes of an accepted connection.
    pub(crate) async fn read_channel(&self, socket: &mut TcpStream) -> io::Result<Channel> {
        let mut start = [0; 8];
        socket.read_exact(&mut start).await?;
        let [magic @ .., byte] = start;
        let channel =
            [Channel::Raft, Channel::Tunnel].into_iter().find(|one| *one as u8 == byte & !HAS_TLS);
        match channel.filter(|_| magic == *MAGIC) {
            None => Err(io::Error::other("this port is only for the replicas of a group")),
            Some(_) if byte & HAS_TLS != self.tls_flag() => {
                Err(io::Error::other("only one of the two replicas has --replica-secret-file"))
            }
            Some(channel) => Ok(channel),
        }
    }

    /// Completes a connection whose channel has been read.
    pub(crate) async fn authenticate(&self, socket: TcpStream) -> io::Result<Stream> {
        set_socket_options(&socket);
        match &self.tls {
            Some(tls) => tls.accept(socket).await,
            None => Ok(Stream::plain(socket)),
        }
    }

    fn tls_flag(&self) -> u8 {
        self.tls.as_ref().map_or(0, |_| HAS_TLS)
    }
}

impl Host for Transport {
    fn connect(&self, address: HostPort) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        Box::pin(async move { Ok(Box::new(self.dial(&address, Channel::Raft).await?) as _) })
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        tasks::spawn_blocking(work);
    }

    fn headroom(&self) -> u64 {
        ferrymq_store::headroom(&self.directory, self.disk_free)
    }

    fn has_users(&self) -> bool {
        (self.has_users)()
    }

    fn random(&self) -> u64 {
        rand::random()
    }
}
