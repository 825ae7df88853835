//! The fixture for bridge tests: two brokers and a proxy between them.

use serde_json::Value;

use crate::common::*;

pub(crate) const PROTOCOLS: [&str; 2] = ["amqp", "stomp"];

/// Two brokers. `near` runs the bridge, and connects to `far` through the proxy.
pub(crate) struct BridgeFixture {
    pub(crate) near: Broker,
    pub(crate) far: Broker,
    pub(crate) proxy: Proxy,
    pub(crate) direction: &'static str,
}

/// Runs a test for each protocol and direction, in parallel.
pub(crate) fn for_each_protocol_and_direction(test: impl Fn(&'static str, &'static str) + Sync) {
    std::thread::scope(|scope| {
        for (protocol, direction) in
            PROTOCOLS.into_iter().flat_map(|protocol| [(protocol, "out"), (protocol, "in")])
        {
            let (thread, test) = (std::thread::Builder::new(), &test);
            let thread = thread.name(format!("{protocol} {direction}"));
            thread.spawn_scoped(scope, move || test(protocol, direction)).unwrap();
        }
    });
}

/// Returns the settings of one bridge. `keys` holds further lines of TOML.
pub(crate) fn bridge(url: &str, direction: &str, keys: &str) -> String {
    format!("[[bridge]]\nname = '{direction}'\ndirection = '{direction}'\nurl = '{url}'\n{keys}\n")
}

impl BridgeFixture {
    /// Starts a bridge from `from` on the source to `to` on the target, and waits until it
    /// connects. `keys` is added to the bridge's settings, and `settings` to the target broker's.
    pub(crate) fn new(
        protocol: &str,
        direction: &'static str,
        [from, to]: [&str; 2],
        keys: &str,
        settings: &str,
    ) -> Self {
        let ([local, remote], [near, far]) = match direction {
            "out" => ([from, to], ["", settings]),
            _ => ([to, from], [settings, ""]),
        };
        let far = Broker::with_settings(far);
        let proxy = Proxy::to(far.address);
        let keys = format!("local = '{local}'\nremote = '{remote}'\n{keys}");
        let bridge = bridge(&format!("{protocol}://{}", proxy.address), direction, &keys);
        let fixture = Self {
            near: Broker::with_settings(&format!("{near}\n{bridge}")),
            far,
            proxy,
            direction,
        };
        fixture.await_connected(true);
        fixture
    }

    pub(crate) fn source(&self) -> &Broker {
        if self.direction == "out" { &self.near } else { &self.far }
    }

    pub(crate) fn target(&self) -> &Broker {
        if self.direction == "out" { &self.far } else { &self.near }
    }

    pub(crate) fn await_connected(&self, connected: bool) {
        await_state(&self.near, "connected", connected);
    }
}

/// Returns the state of a broker's first bridge, as the API reports it.
pub(crate) fn state(broker: &Broker) -> Value {
    broker.json("/api/bridges")["items"][0].take()
}

#[track_caller]
pub(crate) fn await_state(broker: &Broker, field: &str, value: impl Into<Value>) {
    let value = value.into();
    eventually(&format!("{field} is {value}"), || state(broker)[field] == value);
}
