//! The limits that protocols and the router enforce on peers.

use std::time::Duration;

/// A peer may always be this much later than its heart-beat period, which covers a busy machine.
const MIN_GRACE: Duration = Duration::from_secs(1);

/// The single list of the limits in [`Limits`], with the default and the allowed range of each.
///
/// This calls the macro `$define` with the list. It is used here to define [`Limits`], and by the
/// broker to define the matching keys of its `[limits]` settings. A `Size` is in bytes, and a
/// `Count` is a plain number. Both give their smallest and largest allowed value.
#[macro_export]
macro_rules! with_limits {
    ($define:ident) => {
        $define! {
            input {
                /// The size of one whole message as it arrives. Its range is bounded because
                /// journal records and AMQP sections have 32-bit sizes.
                message_size: Size(1 << 10, 1 << 30) = 100 << 20,
                /// The total size of a message's headers, annotations and properties.
                header_size: Size(256, 1 << 30) = 1 << 20,
                /// The total number of a message's headers, annotations and properties.
                header_count: Count(16, 1_000_000) = 1000,
                /// The nesting depth of a structured value or a selector. Its range is bounded
                /// because parsers recurse once for each level.
                nesting: Count(4, 128) = 64,
                /// The number of elements in a structured body, including zero-width ones.
                elements: Count(16, 100_000_000) = 1_000_000,
                /// The size of a selector's text.
                selector_size: Size(1, 1 << 30) = 64 << 10,
                /// The size of the name of a destination, subscription or client. Its range is
                /// bounded because wildcard matching recurses once for each word.
                name_size: Size(64, 4 << 10) = 1 << 10,
                /// The size of what a peer may send before it has logged in.
                login_size: Size(1 << 10, 1 << 30) = 16 << 10,
            }
            resources {
                /// The number of AMQP sessions on one connection. AMQP numbers them with 16 bits.
                sessions: Count(1, 65_536) = 16_384,
                /// The number of AMQP links on one connection.
                links: Count(1, 1_000_000_000) = 65_536,
                /// The number of consumers on one connection, and also the number of its temporary
                /// destinations.
                subscriptions: Count(1, 1_000_000_000) = 65_536,
                /// The number of open transactions on one connection.
                transactions: Count(1, 1_000_000_000) = 16_384,
                /// The number of queues, subscriptions and temporary destinations in the broker.
                destinations: Count(1, 1_000_000_000) = 250_000,
            }
        }
    };
}

macro_rules! define_limits {
    ($($group:ident {
        $($(#[$doc:meta])* $name:ident: $unit:ident $range:tt = $default:expr,)*
    })*) => {
        /// The limits on what a peer may send, and on the resources that it may create. Sizes are
        /// in bytes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Limits {
            $($($(#[$doc])* pub $name: usize,)*)*
            /// How long a peer may be silent, as a percentage of its heart-beat period.
            pub heartbeat_grace_percent: u32,
        }

        impl Default for Limits {
            fn default() -> Self {
                Self { $($($name: $default,)*)* heartbeat_grace_percent: 200 }
            }
        }
    };
}

with_limits!(define_limits);

impl Limits {
    /// Returns the limits for reading a stored message. It was validated on arrival, under limits that
    /// may have been higher than the current ones.
    pub fn for_stored_messages() -> Self {
        let max = usize::MAX;
        Self {
            message_size: max,
            header_size: max,
            header_count: max,
            nesting: max,
            elements: max,
            ..Self::default()
        }
    }

    /// Returns how long a peer that has agreed to send a heart-beat in each `period` may be silent.
    pub fn allowed_silence(&self, period: Duration) -> Duration {
        (period.saturating_mul(self.heartbeat_grace_percent) / 100).max(period + MIN_GRACE)
    }
}
