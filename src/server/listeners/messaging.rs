//! The messaging ports. They open and close as the broker starts and stops serving, and a reload
//! adds and removes them in either state.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ferrymq_stomp::Dialect;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tracing::warn;

use super::{BoundPort, bind_all, loopback};
use crate::config::{Endpoint, Listener};
use crate::server::acceptor::{AcceptedConnection, Acceptor, Incoming};
use crate::server::{Error, Shared, connection};

/// The default ports for AMQP, STOMP, and STOMP over WebSocket.
const DEFAULT_PORTS: [u16; 3] = [5672, 61613, 61614];
/// OpenWire's default port, which a broker that FerryMQ is about to replace may still have.
const OPENWIRE_PORT: u16 = 61616;
const AMQP_TLS_PORT: u16 = 5671;

/// The messaging ports, which are bound. Until they are opened they refuse connections, which is the
/// only answer that makes every client try its next host at once.
#[derive(Clone, Default)]
pub(in crate::server) struct Listeners(Arc<Mutex<Ports>>);

/// Keeps the messaging ports listening until it is dropped.
pub(in crate::server) struct Listening(Listeners);

/// One task accepts on all ports, so that a port is closed as soon as it is removed from here.
#[derive(Default)]
struct Ports {
    all: Vec<Port>,
    is_open: bool,
    /// Each port is polled first in turn, so that a busy one cannot starve the others.
    turn: usize,
    accept_task: Option<Waker>,
}

struct Port {
    /// The listener's address in the settings, which may have several ports, or port 0.
    endpoint: Endpoint,
    dialect: Dialect,
    bound: BoundPort,
    listener: Option<TcpListener>,
}

impl Listeners {
    /// Makes these the ports of the `configured` listeners, or the default ports if there are none.
    /// A port that stays is not disturbed. After an error the ports are as they were.
    pub(in crate::server) fn update(
        &self,
        configured: &[Listener],
        has_certificate: bool,
    ) -> Result<(), Error> {
        let mut wanted: Vec<_> = configured
            .iter()
            .map(|listener| (listener.address.clone(), listener.dialect))
            .collect();
        let mut optional = None;
        if configured.is_empty() {
            let for_tls = has_certificate.then_some(AMQP_TLS_PORT);
            let defaults = DEFAULT_PORTS.into_iter().chain([OPENWIRE_PORT]).chain(for_tls);
            wanted.extend(defaults.map(|port| (loopback(port), Dialect::default())));
            optional = Some(loopback(OPENWIRE_PORT));
        }
        let mut ports = self.0.lock();
        let updated = ports.update(&wanted, optional.as_ref());
        ports.accept_task.take().into_iter().for_each(Waker::wake);
        updated
    }

    pub(in crate::server) fn addresses(&self) -> Vec<SocketAddr> {
        self.0.lock().all.iter().map(|port| port.bound.address).collect()
    }

    /// Starts listening. This can be called again once the previous [`Listening`] is dropped.
    pub(in crate::server) fn open(&self) -> Result<Listening, Error> {
        let listening = Listening(self.clone());
        let mut ports = self.0.lock();
        ports.is_open = true;
        let opened = ports.all.iter_mut().try_for_each(Port::open);
        drop(ports);
        opened.map(|()| listening)
    }
}

impl Listening {
    /// Accepts clients for `shared` until it stops.
    pub(in crate::server) fn serve(self, shared: &Arc<Shared>) {
        let service = Arc::clone(shared);
        shared.spawn_until_stopped(async move {
            loop {
                let (socket, accepted, dialect) = self.accept(&service.acceptor).await;
                let (incoming, shared) = (Incoming::Socket(socket), Arc::clone(&service));
                let stopping = shared.stopping.child_token();
                service
                    .tasks
                    .spawn(connection::serve(incoming, accepted, dialect, shared, stopping));
            }
        });
    }

    /// Waits for the next connection on any port. Only one task may do so.
    pub(in crate::server) async fn accept(
        &self,
        acceptor: &Acceptor,
    ) -> (TcpStream, AcceptedConnection, Dialect) {
        loop {
            let (result, dialect) = poll_fn(|task| self.0.0.lock().poll_accept(task)).await;
            if let Some((socket, accepted)) = acceptor.accept(result).await {
                return (socket, accepted, dialect);
            }
        }
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let mut ports = self.0.0.lock();
        ports.is_open = false;
        ports.all.iter_mut().for_each(|port| port.listener = None);
    }
}

impl Ports {
    fn poll_accept(
        &mut self,
        task: &mut Context<'_>,
    ) -> Poll<(std::io::Result<(TcpStream, SocketAddr)>, Dialect)> {
        self.turn = (self.turn + 1) % self.all.len().max(1);
        let (later, first) = self.all.split_at(self.turn);
        for Port { listener, dialect, .. } in first.iter().chain(later) {
            if let Some(Poll::Ready(result)) = listener.as_ref().map(|open| open.poll_accept(task))
            {
                return Poll::Ready((result, *dialect));
            }
        }
        self.accept_task = Some(task.waker().clone());
        Poll::Pending
    }

    /// Implements [`Listeners::update`]. The `optional` endpoint is left out if it is in use.
    fn update(
        &mut self,
        wanted: &[(Endpoint, Dialect)],
        optional: Option<&Endpoint>,
    ) -> Result<(), Error> {
        // This has the new dialect of each port that stays.
        let (mut kept, mut missing) = (vec![None; self.all.len()], Vec::new());
        for (endpoint, dialect) in wanted {
            let mut found = false;
            for address in &endpoint.0 {
                // Several listeners can have the same endpoint if its port is 0.
                let is_match = |(port, kept): &(&Port, &mut Option<Dialect>)| {
                    kept.is_none()
                        && port.endpoint == *endpoint
                        && port.bound.address.ip() == address.ip()
                };
                if let Some((_, kept)) = self.all.iter().zip(&mut kept).find(is_match) {
                    (*kept, found) = (Some(*dialect), true);
                }
            }
            missing.extend((!found).then_some((endpoint, *dialect)));
        }
        // A port number can move to another interface only once its former socket is closed.
        for (port, _) in self.all.iter_mut().zip(&kept).filter(|(_, kept)| kept.is_none()) {
            let mut addresses = missing.iter().flat_map(|(endpoint, _)| &endpoint.0);
            if addresses.any(|address| address.port() == port.bound.address.port()) {
                (port.listener, port.bound.socket) = (None, None);
            }
        }
        let added = self.bind(&missing, optional).inspect_err(|_| self.reopen())?;
        let staying = self.all.drain(..).zip(kept);
        let staying =
            staying.filter_map(|(port, dialect)| Some(Port { dialect: dialect?, ..port }));
        self.all = staying.chain(added).collect();
        Ok(())
    }

    fn bind(
        &self,
        missing: &[(&Endpoint, Dialect)],
        optional: Option<&Endpoint>,
    ) -> Result<Vec<Port>, Error> {
        let mut added = Vec::new();
        for &(endpoint, dialect) in missing {
            let port = |bound| Port { endpoint: endpoint.clone(), dialect, bound, listener: None };
            match bind_all(endpoint) {
                Err(Error::Listen(address, error))
                    if Some(endpoint) == optional && error.kind() == ErrorKind::AddrInUse =>
                {
                    warn!("{address} is in use, so OpenWire clients must use another port");
                }
                bound => added.extend(bound?.into_iter().map(port)),
            }
        }
        if self.is_open {
            added.iter_mut().try_for_each(Port::open)?;
        }
        Ok(added)
    }

    /// Opens the ports again that were closed for an update which then failed.
    fn reopen(&mut self) {
        for port in self.all.iter_mut().filter(|port| self.is_open && port.listener.is_none()) {
            port.open().unwrap_or_else(|error| warn!("{error}"));
        }
    }
}

impl Port {
    fn open(&mut self) -> Result<(), Error> {
        self.bound.listen().map(|listener| self.listener = Some(listener))
    }
}
