//! The `multicast://` URL, which ActiveMQ's clients and brokers use too.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

use serde::Deserialize;

const DEFAULT: &str = "default";
const DEFAULT_IP: Ipv4Addr = Ipv4Addr::new(239, 255, 2, 3);
const DEFAULT_PORT: u16 = 6155;
const MAX_GROUP_LENGTH: usize = 255;

/// Where announcements are sent: `multicast://ADDRESS[:PORT][?OPTIONS]`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct MulticastUrl {
    /// The multicast address and the port.
    pub address: SocketAddrV4,
    /// The name that separates sets of brokers that share one address.
    pub group: String,
    /// The datagrams' time to live. With 1 they stay on the local network.
    pub time_to_live: u8,
    /// The address of the network interface to use. By default, the routing table chooses it.
    pub interface: Option<Ipv4Addr>,
}

impl MulticastUrl {
    fn set_option(&mut self, name: &str, value: &str) -> Result<(), String> {
        let expected = |what: &str| format!("expected {what} for {name}, found {value:?}");
        match name {
            // The client decodes a datagram in its platform's charset, so only ASCII is portable.
            "group" => {
                let is_printable = value.bytes().all(|byte| byte.is_ascii_graphic());
                if !is_printable || !(1..=MAX_GROUP_LENGTH).contains(&value.len()) {
                    let rule = format!("1 to {MAX_GROUP_LENGTH} ASCII characters without spaces");
                    return Err(expected(&rule));
                }
                self.group = value.into();
            }
            "timeToLive" => {
                self.time_to_live = value.parse().map_err(|_| expected("a number up to 255"))?;
            }
            "interface" => {
                self.interface = Some(value.parse().map_err(|_| expected("an IPv4 address"))?);
            }
            _ => return Err(format!("expected group, timeToLive or interface, found {name:?}")),
        }
        Ok(())
    }
}

impl FromStr for MulticastUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SHAPE: &str = "expected multicast://default, or a URL with an IPv4 multicast \
            address, such as multicast://239.255.2.3:6155?group=shop";
        let url = url::Url::parse(text).or(Err(SHAPE))?;
        let has_other_parts = url.authority().contains('@')
            || !matches!(url.path(), "" | "/")
            || url.fragment().is_some();
        if url.scheme() != "multicast" || has_other_parts || url.port() == Some(0) {
            return Err(SHAPE.into());
        }
        let ip = match url.host_str().ok_or(SHAPE)? {
            DEFAULT => DEFAULT_IP,
            host => host.parse().ok().filter(Ipv4Addr::is_multicast).ok_or(SHAPE)?,
        };
        let address = SocketAddrV4::new(ip, url.port().unwrap_or(DEFAULT_PORT));
        let mut parsed = Self { address, group: DEFAULT.into(), time_to_live: 1, interface: None };
        url.query_pairs().try_for_each(|(name, value)| parsed.set_option(&name, &value))?;
        Ok(parsed)
    }
}

impl TryFrom<String> for MulticastUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_are_those_of_activemq_and_each_can_be_changed() {
        let parts = |text: &str| {
            let MulticastUrl { address, group, time_to_live, interface } = text.parse().unwrap();
            format!("{address} {group} {time_to_live} {interface:?}")
        };
        assert_eq!(parts("multicast://default"), "239.255.2.3:6155 default 1 None");
        assert_eq!(
            parts("multicast://224.1.2.3:7?group=shop.eu&timeToLive=4&interface=10.0.0.1"),
            "224.1.2.3:7 shop.eu 4 Some(10.0.0.1)"
        );
    }

    #[test]
    fn a_mistake_is_refused_with_what_was_expected() {
        for (text, expected) in [
            ("true", "multicast://default"),
            ("discovery:(multicast://default)", "multicast://default"),
            ("udp://239.255.2.3:6155", "multicast://default"),
            ("multicast://10.0.0.1", "IPv4 multicast address"),
            ("multicast://default:0", "multicast://default"),
            ("multicast://default/shop", "?group=shop"),
            ("multicast://default?group=", "1 to 255 ASCII characters"),
            ("multicast://default?timeToLive=256", "up to 255"),
            ("multicast://default?interface=eth0", "an IPv4 address"),
            ("multicast://default?ttl=2", "group, timeToLive or interface"),
        ] {
            let error = text.parse::<MulticastUrl>().unwrap_err();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
