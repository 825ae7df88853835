//! Announces the active broker by multicast, and passes on the announcements of other nodes.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ferrymq_net::{Announcement, HostPort, MulticastSocket, MulticastUrl};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{info, warn};

use super::Shared;
use super::announced_nodes::{AnnouncedNodes, NODE_PREFIX};
use crate::config::Config;

/// ActiveMQ's interval. Its client forgets a broker that has been silent for ten of these.
const INTERVAL: Duration = Duration::from_millis(500);
/// The broker name that ActiveMQ announces, whatever its broker is called.
const UNNAMED: &str = "localhost";
const OPENWIRE_PORT: u16 = 61616;
/// The longest datagram that is read in full. A node's announcement is always shorter.
const DATAGRAM_SIZE: usize = 1024;

struct Discovery {
    shared: Arc<Shared>,
    url: MulticastUrl,
    /// The host to announce. `None` stands for the address of the multicast interface.
    host: Option<String>,
    port: u16,
    tls: bool,
    nodes: Option<AnnouncedNodes>,
    /// The error that was logged last, unless an announcement has been sent since.
    last_error: Option<String>,
}

/// Says that the broker is dead when it is dropped, so that every way of stopping does so.
struct Announcer {
    socket: MulticastSocket,
    dead: String,
}

pub(super) fn start(
    config: &Config,
    url: &MulticastUrl,
    nodes: Option<AnnouncedNodes>,
    shared: &Arc<Shared>,
) {
    // Every listener accepts every protocol, so the choice is only about who can reach it.
    let preference = |address: &&SocketAddr| {
        (address.ip().is_loopback(), address.is_ipv6(), address.port() != OPENWIRE_PORT)
    };
    let Some(listener) = config.listening.iter().min_by_key(preference) else { return };
    let (mut url, ip) = (url.clone(), listener.ip());
    let (host, port) = match config.advertise.clone() {
        Some(HostPort { host, port }) => (Some(host), port),
        None => ((!ip.is_unspecified()).then(|| ip.to_string()), listener.port()),
    };
    match ip {
        // A client on another machine would take a loopback address for its own.
        _ if ip.is_loopback() && config.advertise.is_none() => url.time_to_live = 0,
        IpAddr::V4(ip) if !ip.is_loopback() && !ip.is_unspecified() => {
            url.interface.get_or_insert(ip);
        }
        _ => {}
    }
    let tls = config.tls.certificate.is_some();
    let discovery =
        Discovery { shared: Arc::clone(shared), url, host, port, tls, nodes, last_error: None };
    shared.spawn_until_stopped(discovery.run());
}

impl Discovery {
    /// Opens a new socket after each error, because an interface can come up late or be renumbered.
    async fn run(mut self) {
        loop {
            let Err(error) = self.announce_and_listen().await;
            let error = error.to_string();
            if self.last_error.as_ref() != Some(&error) {
                warn!(
                    "cannot announce the broker to {}: {error}; it needs a network interface with \
                     a route to that address, or one that the option `interface` names",
                    self.url.address
                );
                self.last_error = Some(error);
            }
            sleep(INTERVAL).await;
        }
    }

    async fn announce_and_listen(&mut self) -> io::Result<Infallible> {
        let socket = MulticastSocket::open(&self.url, self.nodes.is_some())?;
        let (group, announcement) = (&self.url.group, self.announcement(socket.local_ip()));
        let alive = announcement.alive(group);
        socket.send(&alive)?;
        self.last_error = None;
        info!(group, address = %announcement.address, "announcing the broker to {}", self.url.address);

        let Announcer { socket, .. } = &Announcer { socket, dead: announcement.dead(group) };
        let (mut ticks, mut buffer) = (interval(INTERVAL), [0; DATAGRAM_SIZE]);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    // Without the lease, a standby may already have taken over.
                    if self.shared.router.lease().is_none_or(|lease| lease.is_valid()) {
                        socket.send(&alive)?;
                    }
                }
                received = socket.receive(&mut buffer) => {
                    let (size, source) = received?;
                    let heard = Announcement::parse_alive(&buffer[..size], group);
                    if let Some((nodes, heard)) = self.nodes.as_ref().zip(heard) {
                        nodes.consider(heard, source.ip(), source.ip() == socket.local_ip());
                    }
                }
            }
        }
    }

    fn announcement(&self, interface: IpAddr) -> Announcement {
        let node = self.shared.router.node_name();
        let host = self.host.clone().unwrap_or_else(|| interface.to_string());
        Announcement {
            broker: node.map_or_else(|| UNNAMED.into(), |node| format!("{NODE_PREFIX}{node}")),
            tls: self.tls,
            address: HostPort { host, port: self.port },
        }
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        // If this datagram is lost, clients notice the silence.
        let _ = self.socket.send(&self.dead);
    }
}
