//! Binds the messaging and HTTP ports, and runs their accept loops.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ferrymq_stomp::Dialect;
use ferrymq_system::tasks;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::acceptor::Incoming;
use super::{Error, Shared, connection, http};
use crate::config::{Config, Endpoint};

/// The default ports for AMQP, STOMP, and STOMP over WebSocket.
const DEFAULT_PORTS: [u16; 3] = [5672, 61613, 61614];
/// OpenWire's default port, which a broker that FerryMQ is about to replace may still have.
const OPENWIRE_PORT: u16 = 61616;
const AMQP_TLS_PORT: u16 = 5671;
const DEFAULT_HTTP_PORT: u16 = 8161;
const BACKLOG: u32 = 4096;

/// The messaging ports, bound but not listening. Until they are opened they refuse connections,
/// which is the only answer that makes every client try its next host at once.
#[derive(Default)]
pub(super) struct Listeners(Vec<(BoundPort, Dialect)>);

/// The messaging ports while they are listening.
pub(super) struct Listening(pub(super) Vec<(TcpListener, Dialect)>);

pub(super) struct HttpListeners(Vec<(TcpListener, SocketAddr)>);

struct BoundPort {
    /// Reserves the port until the first `listen`.
    socket: Option<TcpSocket>,
    address: SocketAddr,
}

impl Listeners {
    pub(super) fn bind(config: &Config) -> Result<Self, Error> {
        let mut messaging = Vec::new();
        for listener in &config.listeners {
            messaging.extend(
                bind_all(&listener.address)?.into_iter().map(|bound| (bound, listener.dialect)),
            );
        }
        if config.listeners.is_empty() {
            let for_tls = config.tls.certificate.as_ref().map(|_| AMQP_TLS_PORT);
            for port in DEFAULT_PORTS.into_iter().chain([OPENWIRE_PORT]).chain(for_tls) {
                match bind_all(&loopback(port)) {
                    Err(Error::Listen(address, error))
                        if port == OPENWIRE_PORT && error.kind() == ErrorKind::AddrInUse =>
                    {
                        warn!("{address} is in use, so OpenWire clients must use another port");
                    }
                    bound => {
                        messaging.extend(bound?.into_iter().map(|one| (one, Dialect::default())));
                    }
                }
            }
        }
        Ok(Self(messaging))
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        self.0.iter().map(|(bound, _)| bound.address).collect()
    }

    /// Starts listening. This can be called again after the previous [`Listening`] has stopped.
    pub(super) fn open(&mut self) -> Result<Listening, Error> {
        let listeners = self.0.iter_mut().map(|(bound, dialect)| Ok((bound.listen()?, *dialect)));
        listeners.collect::<Result<_, _>>().map(Listening)
    }
}

impl Listening {
    pub(super) fn serve(self, shared: &Arc<Shared>) {
        for (listener, dialect) in self.0 {
            shared.spawn_until_stopped(accept(listener, dialect, Arc::clone(shared)));
        }
    }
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

async fn accept(listener: TcpListener, dialect: Dialect, shared: Arc<Shared>) {
    loop {
        let (socket, accepted) = shared.acceptor.accept(&listener).await;
        let (incoming, stopping) = (Incoming::Socket(socket), shared.stopping.child_token());
        shared.tasks.spawn(connection::serve(
            incoming,
            accepted,
            dialect,
            Arc::clone(&shared),
            stopping,
        ));
    }
}

async fn accept_http(listener: TcpListener, port: http::Port, stopping: CancellationToken) {
    loop {
        let (socket, accepted) = port.acceptor.accept(&listener).await;
        let serve = http::serve(Incoming::Socket(socket), accepted, port.clone());
        tasks::spawn(stopping.child_token().run_until_cancelled_owned(serve));
    }
}
