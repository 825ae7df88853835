//! The `[limits]` table of the settings file.
//!
//! The limits that protocols and the router enforce are listed in [`ferrymq_jms::with_limits`].
//! This file adds the limits on connections, memory and disk, and checks the range of each value.

use std::num::NonZeroUsize;
use std::time::Duration;

use bytesize::ByteSize;
use ferrymq_router::Memory;
use ferrymq_system::machine;
use serde::Deserialize;
use tracing::warn;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The memory budget, unless the settings give one or the largest message needs more.
const DEFAULT_MEMORY: usize = 256 << 20;

/// A smaller memory budget could not hold a few read buffers, so it is raised to this.
const MIN_MEMORY: usize = 1 << 20;

/// Defines [`Limits`] as one flat struct. With `#[serde(flatten)]`, an error would lose its line
/// number, and an unknown key would not be answered with the list of valid keys.
macro_rules! define_settings {
    (
        input {
            $($(#[$_input_doc:meta])*
            $input:ident: $unit:ident($min:expr, $max:expr) = $input_default:expr,)*
        }
        resources {
            $($(#[$_resource_doc:meta])*
            $resource:ident: Count($fewest:expr, $most:expr) = $resource_default:expr,)*
        }
    ) => {
        /// The values of the `[limits]` table.
        #[derive(Clone, Debug, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct Limits {
            $($input: $unit<{ $min }, { $max }>,)*
            #[serde(with = "humantime_serde")]
            pub(crate) login_time: Duration,
            heartbeat_grace: Grace,
            pub(crate) connections: NonZeroUsize,
            pub(crate) connections_per_address: NonZeroUsize,
            pub(crate) connections_before_login: NonZeroUsize,
            pub(crate) connections_before_login_per_address: NonZeroUsize,
            $($resource: Count<{ $fewest }, { $most }>,)*
            memory: Option<Size<{ 64 * KIB }, { u64::MAX }>>,
            metadata: Option<Size<MIB, { u64::MAX }>>,
            pub(crate) disk_free: ByteSize,
            pub(crate) journal_size: ByteSize,
            pub(super) subscriber_lag: Size<KIB, { u64::MAX }>,
            #[serde(with = "humantime_serde")]
            pub(crate) send_wait: Duration,
        }

        impl Default for Limits {
            fn default() -> Self {
                Self {
                    $($input: $unit($input_default),)*
                    login_time: Duration::from_secs(10),
                    heartbeat_grace: Grace(ferrymq_jms::Limits::default().heartbeat_grace_percent),
                    connections: const { NonZeroUsize::new(200_000).unwrap() },
                    connections_per_address: const { NonZeroUsize::new(50_000).unwrap() },
                    connections_before_login: const { NonZeroUsize::new(40_000).unwrap() },
                    connections_before_login_per_address: const {
                        NonZeroUsize::new(10_000).unwrap()
                    },
                    $($resource: Count($resource_default),)*
                    memory: None,
                    metadata: None,
                    disk_free: ByteSize::mib(256),
                    journal_size: ByteSize::gib(16),
                    subscriber_lag: Size(1 << 30),
                    send_wait: Duration::from_secs(30),
                }
            }
        }

        impl Limits {
            fn as_written(&self) -> ferrymq_jms::Limits {
                ferrymq_jms::Limits {
                    $($input: self.$input.0,)*
                    $($resource: self.$resource.0,)*
                    heartbeat_grace_percent: self.heartbeat_grace.0,
                }
            }
        }
    };
}

ferrymq_jms::with_limits!(define_settings);

impl Limits {
    /// Returns the limits that protocols and the router enforce. No message may be larger than the
    /// memory budget can hold.
    pub(crate) fn for_protocols(&self) -> ferrymq_jms::Limits {
        let message_size = self.message_size.0.min(Memory::largest_message(self.memory()));
        ferrymq_jms::Limits { message_size, ..self.as_written() }
    }

    pub(crate) fn has_own_journal_size(&self) -> bool {
        self.journal_size != Self::default().journal_size
    }

    pub(crate) fn warn_if_lowered(&self) {
        let (wanted, allowed) = (self.message_size.0, self.for_protocols().message_size);
        if allowed < wanted {
            let [allowed, needed] =
                [allowed, Memory::needed_for(wanted)].map(|size| ByteSize(size as u64));
            warn!("messages may be at most {allowed}, because limits.memory is less than {needed}");
        }
    }

    pub(super) fn memory(&self) -> usize {
        let default = || DEFAULT_MEMORY.max(Memory::needed_for(self.message_size.0));
        self.memory.map_or_else(default, |memory| memory.0.max(MIN_MEMORY))
    }

    pub(super) fn metadata(&self) -> usize {
        let default = || usize::try_from(*machine::MEMORY / 4).unwrap_or(usize::MAX);
        self.metadata.map_or_else(default, |metadata| metadata.0)
    }
}

/// A size from `MIN` to `MAX` bytes, which may be written with a unit.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "ByteSize")]
pub(super) struct Size<const MIN: u64, const MAX: u64>(pub(super) usize);

/// A count from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "usize")]
struct Count<const MIN: usize, const MAX: usize>(usize);

/// A number of heart-beat periods, which is kept as a percentage.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
struct Grace(u32);

impl TryFrom<f64> for Grace {
    type Error = &'static str;

    fn try_from(periods: f64) -> Result<Self, Self::Error> {
        let within = (1.0..=1000.0).contains(&periods);
        let percent = (periods * 100.0).round() as u32;
        within.then_some(Self(percent)).ok_or("expected a number of periods from 1 to 1000")
    }
}

impl<const MIN: u64, const MAX: u64> TryFrom<ByteSize> for Size<MIN, MAX> {
    type Error = String;

    fn try_from(ByteSize(bytes): ByteSize) -> Result<Self, String> {
        match usize::try_from(bytes) {
            _ if bytes < MIN => Err(format!("expected at least {}", ByteSize(MIN))),
            Ok(size) if bytes <= MAX => Ok(Self(size)),
            _ => Err(format!("expected at most {}", ByteSize(MAX))),
        }
    }
}

impl<const MIN: usize, const MAX: usize> TryFrom<usize> for Count<MIN, MAX> {
    type Error = String;

    fn try_from(count: usize) -> Result<Self, String> {
        let within = (MIN..=MAX).contains(&count);
        within.then_some(Self(count)).ok_or(format!("expected a number from {MIN} to {MAX}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_overrides_only_its_own_default() {
        let limits: Limits = toml::from_str("name_size = '2 KiB'\nlinks = 7").unwrap();
        let expected = ferrymq_jms::Limits { name_size: 2048, links: 7, ..Default::default() };
        assert_eq!(limits.for_protocols(), expected);
    }

    #[test]
    fn the_grace_multiplies_the_heartbeat_period_and_adds_at_least_a_second() {
        for (text, seconds) in [
            ("", 20),
            ("heartbeat_grace = 3", 30),
            ("heartbeat_grace = 1.5", 15),
            ("heartbeat_grace = 1", 11),
        ] {
            let limits = toml::from_str::<Limits>(text).unwrap().for_protocols();
            assert_eq!(
                limits.allowed_silence(Duration::from_secs(10)).as_secs(),
                seconds,
                "{text}"
            );
        }
    }

    #[test]
    fn the_largest_message_always_fits_in_memory() {
        for (text, memory_mib, message_mib) in [
            ("", 256, 100),
            ("message_size = '1 GiB'", 2560, 1024),
            ("memory = '100 MiB'", 100, 40),
            ("memory = '1 MiB'", 1, 8),
            ("memory = '1 MiB'\nmessage_size = '2 MiB'", 1, 2),
        ] {
            let limits: Limits = toml::from_str(text).unwrap();
            let found = (limits.memory(), limits.for_protocols().message_size);
            assert_eq!(found, (memory_mib << 20, message_mib << 20), "{text}");
        }
    }

    #[test]
    fn a_value_out_of_range_or_an_unknown_key_is_refused() {
        for (text, error) in [
            ("header_size = 255", "expected at least 256 B"),
            ("message_size = '3 GiB'", "expected at most 1.0 GiB"),
            ("nesting = 129", "expected a number from 4 to 128"),
            ("heartbeat_grace = 0.5", "expected a number of periods from 1 to 1000"),
            ("sessions = 0", "expected a number from 1 to 65536"),
            ("link = 1", "unknown field `link`, expected one of `message_size`, `header_size`"),
        ] {
            let refused = toml::from_str::<Limits>(text).unwrap_err();
            assert!(refused.message().starts_with(error), "{text}: {refused}");
        }
    }
}
