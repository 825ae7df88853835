//! Sends and receives the datagrams of one multicast address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use super::MulticastUrl;

/// A member of a multicast address on one network interface.
pub struct MulticastSocket {
    sender: std::net::UdpSocket,
    receiver: Option<UdpSocket>,
    local_ip: IpAddr,
}

impl MulticastSocket {
    /// Joins the address. Unless the socket `receives`, the multicast port is not bound.
    pub fn open(url: &MulticastUrl, receives: bool) -> io::Result<Self> {
        let interface = url.interface.unwrap_or(Ipv4Addr::UNSPECIFIED);
        let join = || {
            let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
            socket.set_nonblocking(true)?;
            socket.join_multicast_v4(url.address.ip(), &interface)?;
            io::Result::Ok(socket)
        };
        // The sender joins too, because Linux keeps a datagram whose time to live is 0 on this
        // machine only if the address has a member here.
        let sender = join()?;
        sender.set_multicast_if_v4(&interface)?;
        sender.set_multicast_ttl_v4(url.time_to_live.into())?;
        sender.connect(&url.address.into())?;
        let sender = std::net::UdpSocket::from(sender);

        let listen = || {
            let socket = join()?;
            // Clients and other brokers on this machine bind the same port.
            socket.set_reuse_address(true)?;
            // Without this, Linux also delivers what other programs receive on other interfaces.
            #[cfg(target_os = "linux")]
            socket.set_multicast_all_v4(false)?;
            // A socket that is bound to the multicast address gets no unicast datagrams, which
            // could come from anywhere.
            socket.bind(&url.address.into())?;
            UdpSocket::from_std(socket.into())
        };
        let receiver = receives.then(listen).transpose()?;
        Ok(Self { local_ip: sender.local_addr()?.ip(), sender, receiver })
    }

    /// Returns the address that this machine's datagrams come from.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// Sends a datagram without waiting.
    pub fn send(&self, datagram: &str) -> io::Result<()> {
        self.sender.send(datagram.as_bytes()).map(drop)
    }

    /// Waits for a datagram, and returns its size and its source. A socket that does not receive
    /// waits forever.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        match &self.receiver {
            Some(receiver) => receiver.recv_from(buffer).await,
            None => std::future::pending().await,
        }
    }
}
