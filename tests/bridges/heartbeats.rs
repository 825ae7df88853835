//! Tests that a bridge distinguishes a frozen broker from an idle one, even if that broker asks for
//! no heart-beats.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use crate::common::*;
use crate::fixture::*;
use crate::mock::{Answer, MockTarget};

/// How long a bridge lets the other broker stay silent.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// Starts a proxy for one connection, which sets the idle time-out in the broker's `open` to zero.
fn without_idle_time_out(broker: SocketAddr) -> SocketAddr {
    const THIRTY_SECONDS: [u8; 5] = [0x70, 0, 0, 0x75, 0x30];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || -> io::Result<u64> {
        let (mut near, mut far) = (listener.accept()?.0, TcpStream::connect(broker)?);
        let (mut from, mut to) = (near.try_clone()?, far.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
        let mut seen = Vec::new();
        while !seen.ends_with(&THIRTY_SECONDS[..4]) {
            let mut byte = [0];
            far.read_exact(&mut byte)?;
            seen.push(byte[0]);
            near.write_all(if seen.ends_with(&THIRTY_SECONDS[..4]) { &[0] } else { &byte })?;
        }
        let mut last = [0];
        far.read_exact(&mut last)?;
        assert_eq!(last, THIRTY_SECONDS[4..]);
        near.write_all(&[0])?;
        io::copy(&mut far, &mut near)
    });
    address
}

#[test]
fn a_bridge_disconnects_from_a_frozen_broker_but_not_from_an_idle_one() {
    let (far, mut targets, mut bridges) = (Broker::start(), Vec::new(), Vec::new());
    for is_frozen in [false, true] {
        for (protocol, direction) in [("amqp", "out"), ("amqp", "in"), ("stomp", "out")] {
            let proxy = Proxy::to(match protocol {
                "amqp" => without_idle_time_out(far.address),
                _ => targets.push_mut(MockTarget::start(|_| Answer::Accept)).address,
            });
            let keys = format!("local = 'q'\nclient_id = '{}'", bridges.len());
            let url = format!("{protocol}://{}", proxy.address);
            let near = Broker::with_settings(&bridge(&url, direction, &keys));
            await_state(&near, "connected", true);
            proxy.discard(false, is_frozen);
            bridges.push((near, proxy, is_frozen));
        }
    }
    thread::sleep(SILENCE_TIMEOUT);
    for (near, ..) in bridges.iter().filter(|(.., is_frozen)| *is_frozen) {
        near.wait_for_log("no heart-beat");
    }
    for (near, ..) in bridges.iter().filter(|(.., is_frozen)| !is_frozen) {
        assert_eq!(state(near)["outages"], 0, "{}", state(near));
    }
}
