//! A TCP proxy on loopback that injects network faults. It keeps its port while the broker behind
//! it restarts.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

/// How many of a client's first bytes are searched for blocked text.
const PREFIX_SIZE: usize = 1024;

/// The handle of a running proxy. Dropping it stops the proxy.
pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
    shared: Arc<Shared>,
}

type Shared = Mutex<State>;

#[derive(Default)]
struct State {
    target: Option<SocketAddr>,
    connections: Vec<Connection>,
    blocked: Vec<String>,
    /// Whether bytes are discarded on their way to the target, and on their way from it.
    discards: [bool; 2],
}

struct Connection {
    sockets: [TcpStream; 2],
    prefix: Arc<Mutex<Vec<u8>>>,
}

impl Proxy {
    /// Starts a proxy with no target. It closes every connection until it is given one.
    pub(crate) fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = Arc::downgrade(&proxy.shared);
        thread::spawn(move || accept(&listener, &shared));
        proxy
    }

    pub(crate) fn to(target: SocketAddr) -> Self {
        let proxy = Self::new();
        proxy.set_target(target);
        proxy
    }

    /// Forwards new connections to `target`.
    pub(crate) fn set_target(&self, target: SocketAddr) {
        self.shared.lock().unwrap().target = Some(target);
    }

    /// Closes every connection, and refuses new ones.
    pub(crate) fn clear_target(&self) {
        self.shared.lock().unwrap().target = None;
        self.close_connections();
    }

    /// Calls `stop` to end the target while its connections are still open. The target is cleared
    /// first, so that no new connection reaches another process that takes over its port.
    pub(crate) fn stop_target(&self, stop: impl FnOnce()) {
        self.shared.lock().unwrap().target = None;
        stop();
        self.close_connections();
    }

    /// Closes every connection, and stops discarding bytes.
    pub(crate) fn close_connections(&self) {
        let mut state = self.shared.lock().unwrap();
        state.connections.drain(..).for_each(|connection| connection.close());
        state.discards = [false; 2];
    }

    /// Closes and refuses the connections whose first bytes contain `text`.
    pub(crate) fn block(&self, text: &str) {
        let mut state = self.shared.lock().unwrap();
        state.blocked.push(text.into());
        let is_blocked =
            |connection: &&Connection| state.blocks(&connection.prefix.lock().unwrap());
        state.connections.iter().filter(is_blocked).for_each(Connection::close);
    }

    pub(crate) fn unblock(&self) {
        self.shared.lock().unwrap().blocked.clear();
    }

    /// Discards the bytes to the target, or those from it, until [`Self::close_connections`].
    pub(crate) fn discard(&self, to_target: bool, from_target: bool) {
        self.shared.lock().unwrap().discards = [to_target, from_target];
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.clear_target();
        self.shared = Arc::default();
        // This connection wakes the accepting thread, which then exits.
        let _ = TcpStream::connect(self.address);
    }
}

impl State {
    fn blocks(&self, prefix: &[u8]) -> bool {
        let prefix = String::from_utf8_lossy(prefix);
        self.blocked.iter().any(|text| prefix.contains(text))
    }
}

impl Connection {
    fn close(&self) {
        self.sockets.iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

fn accept(listener: &TcpListener, shared: &Weak<Shared>) {
    while let (Ok((client, _)), Some(shared)) = (listener.accept(), shared.upgrade()) {
        let mut state = shared.lock().unwrap();
        let Some(Ok(target)) = state.target.map(TcpStream::connect) else { continue };
        let connection = Connection { sockets: [client, target], prefix: Arc::default() };
        for direction in 0..2 {
            connection.sockets[direction].set_nodelay(true).unwrap();
            let sockets =
                [direction, 1 - direction].map(|end| connection.sockets[end].try_clone().unwrap());
            let (half, shared) =
                (Connection { sockets, prefix: connection.prefix.clone() }, shared.clone());
            thread::spawn(move || relay(&half, direction, &shared));
        }
        state.connections.push(connection);
    }
}

/// Copies bytes in one direction: 0 is to the target, and 1 is from it.
fn relay(half: &Connection, direction: usize, shared: &Shared) {
    let [mut from, mut to] = half.sockets.each_ref();
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let (state, mut prefix) = (shared.lock().unwrap(), half.prefix.lock().unwrap());
        if direction == 0 && prefix.len() < PREFIX_SIZE {
            prefix.extend_from_slice(&buffer[..count.min(PREFIX_SIZE)]);
        }
        let (is_blocked, discards) = (state.blocks(&prefix), state.discards[direction]);
        drop((state, prefix));
        if is_blocked || (!discards && to.write_all(&buffer[..count]).is_err()) {
            break;
        }
    }
    half.close();
}
