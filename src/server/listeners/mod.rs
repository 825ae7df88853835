//! Binds ports, and runs the accept loop of the HTTP port. `messaging` has the ports for clients.

mod messaging;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use ferrymq_system::tasks;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(super) use self::messaging::{Listeners, Listening};
use super::acceptor::Incoming;
use super::{Error, http};
use crate::config::{Config, Endpoint};

const DEFAULT_HTTP_PORT: u16 = 8161;
const BACKLOG: u32 = 4096;

pub(super) struct HttpListeners(Vec<(TcpListener, SocketAddr)>);

struct BoundPort {
    /// Reserves the port until the first `listen`.
    socket: Option<TcpSocket>,
    address: SocketAddr,
}

impl HttpListeners {
    pub(super) fn bind(config: &Config) -> Result<Self, Error> {
        let bound = bind_all(config.http.as_ref().unwrap_or(&loopback(DEFAULT_HTTP_PORT)))?;
        let listeners = bound.into_iter().map(|mut bound| Ok((bound.listen()?, bound.address)));
        listeners.collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        self.0.iter().map(|(_, address)| *address).collect()
    }

    /// Serves HTTP until the returned guard is dropped.
    pub(super) fn serve(self, port: &http::Port) -> DropGuard {
        let stopping = CancellationToken::new();
        for (listener, _) in self.0 {
            let accept = accept_http(listener, port.clone(), stopping.clone());
            tasks::spawn(stopping.child_token().run_until_cancelled_owned(accept));
        }
        stopping.drop_guard()
    }
}

impl BoundPort {
    fn listen(&mut self) -> Result<TcpListener, Error> {
        let socket = self.socket.take().map_or_else(|| socket_at(self.address), Ok);
        socket
            .and_then(|socket| socket.listen(BACKLOG))
            .map_err(|error| Error::Listen(self.address, error))
    }
}

/// Listens on the first of `addresses` that the machine has.
#[cfg(feature = "replication")]
pub(super) fn listen_on_first(addresses: &[SocketAddr]) -> Result<TcpListener, Error> {
    let (&address, others) = addresses.split_first().expect("an endpoint has an address");
    match bind(address) {
        Err(error) if error.kind() != ErrorKind::AddrInUse && !others.is_empty() => {
            listen_on_first(others)
        }
        bound => bound.map_err(|error| Error::Listen(address, error))?.listen(),
    }
}

fn loopback(port: u16) -> Endpoint {
    Endpoint(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()])
}

fn bind_all(Endpoint(addresses): &Endpoint) -> Result<Vec<BoundPort>, Error> {
    let mut all = Vec::new();
    for &address in addresses {
        match bind(address) {
            Ok(bound) => all.push(bound),
            // On a machine without IPv6, the endpoint's IPv4 address is enough.
            Err(error)
                if address.is_ipv6() && !all.is_empty() && error.kind() != ErrorKind::AddrInUse => {
            }
            Err(error) => return Err(Error::Listen(address, error)),
        }
    }
    Ok(all)
}

fn bind(address: SocketAddr) -> std::io::Result<BoundPort> {
    let socket = socket_at(address)?;
    Ok(BoundPort { address: socket.local_addr()?, socket: Some(socket) })
}

fn socket_at(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

async fn accept_http(listener: TcpListener, port: http::Port, stopping: CancellationToken) {
    loop {
        if let Some((socket, accepted)) = port.acceptor.accept(listener.accept().await).await {
            let serve = http::serve(Incoming::Socket(socket), accepted, port.clone());
            tasks::spawn(stopping.child_token().run_until_cancelled_owned(serve));
        }
    }
}
