//! The settings of one end of a connection.

use ferrymq_jms::Limits;

use crate::codec::Open;

/// What this end announces to the peer, and the limits that it enforces on the peer.
#[derive(Clone, Debug)]
pub struct Config {
    /// The open frame that this end sends.
    pub open: Open,
    /// The size in bytes of the largest message that this end accepts.
    pub message_size: usize,
    /// How many bytes the peer may send up to the end of its open frame.
    pub login_size: usize,
    /// The most links at once, across all sessions. [`Open::channel_max`] limits the sessions.
    pub links: usize,
}

impl Config {
    /// Creates settings with 1 MiB frames, a 30-second idle time-out and the default [`Limits`].
    pub fn new(container_id: &str) -> Self {
        Self::with_limits(container_id, &Limits::default())
    }

    /// Creates the same settings as [`Self::new`], with the given limits.
    pub fn with_limits(container_id: &str, limits: &Limits) -> Self {
        let open = Open {
            container_id: container_id.into(),
            max_frame_size: 1 << 20,
            channel_max: limits.sessions.saturating_sub(1).try_into().unwrap_or(u16::MAX),
            idle_time_out: Some(30_000),
            ..Open::default()
        };
        let Limits { message_size, login_size, links, .. } = *limits;
        Self { open, message_size, login_size, links }
    }
}
