//! The text of a datagram, such as `default.ActiveMQ-4.alive.%localhost%tcp://10.0.0.1:61616`.

use crate::HostPort;

/// What a broker says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// The broker's name, which has no `%`. Clients ignore it.
    pub broker: String,
    /// Whether clients should connect with TLS.
    pub tls: bool,
    /// The address at which clients reach the broker.
    pub address: HostPort,
}

impl Announcement {
    /// Returns the datagram that says that the broker is serving.
    pub fn alive(&self, group: &str) -> String {
        self.datagram(group, "alive")
    }

    /// Returns the datagram that says that the broker has stopped.
    pub fn dead(&self, group: &str) -> String {
        self.datagram(group, "dead")
    }

    /// Parses a datagram that says that a broker of `group` is serving. Returns `None` for any other.
    pub fn parse_alive(datagram: &[u8], group: &str) -> Option<Self> {
        let text = str::from_utf8(datagram).ok()?.strip_prefix(group)?;
        let (broker, url) = text.strip_prefix(".ActiveMQ-4.alive.%")?.split_once('%')?;
        let (tls, address) = match url.split_once("://")? {
            ("tcp", address) => (false, address),
            ("ssl", address) => (true, address),
            _ => return None,
        };
        Some(Self { broker: broker.into(), tls, address: address.parse().ok()? })
    }

    fn datagram(&self, group: &str, state: &str) -> String {
        let Self { broker, tls, address } = self;
        let scheme = if *tls { "ssl" } else { "tcp" };
        format!("{group}.ActiveMQ-4.{state}.%{broker}%{scheme}://{address}")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_a_live_broker_of_the_same_group_is_recognised() {
        let address = "[fd00::1]:61617".parse().unwrap();
        let announcement = Announcement { broker: "localhost".into(), tls: true, address };
        let alive = announcement.alive("shop");
        assert_eq!(alive, "shop.ActiveMQ-4.alive.%localhost%ssl://[fd00::1]:61617");
        let parse = |datagram: &str, group| Announcement::parse_alive(datagram.as_bytes(), group);
        assert_eq!(parse(&announcement.dead("shop"), "shop"), None);
        assert_eq!(parse(&alive, "sho"), None);
        assert_eq!(parse(&alive.replace("ssl", "udp"), "shop"), None);
        assert_eq!(parse(&alive, "shop"), Some(announcement));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), ..Default::default() })]

        /// The host of a forged datagram may end up in the log.
        #[test]
        fn a_parsed_host_is_printable(host in "(?s).{0,4}|[a-c%0-9.:\\[\\]\n ]{0,12}") {
            let datagram = format!("default.ActiveMQ-4.alive.%a%tcp://{host}:1");
            if let Some(parsed) = Announcement::parse_alive(datagram.as_bytes(), "default") {
                prop_assert!(parsed.address.host.bytes().all(|byte| byte.is_ascii_graphic()));
            }
        }
    }
}
