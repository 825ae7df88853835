//! Copies the bytes of a forwarded client to the leader and back.

use std::io;
use std::time::Duration;

use ferrymq_net::Stream;
use futures_util::future::poll_immediate;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::sync::Semaphore;

/// Each direction has a buffer of this size.
const SMALL_BUFFER: usize = 4 << 10;

/// A direction that has more to copy borrows a larger buffer, of which there are only so many.
const LARGE_BUFFER: usize = 256 << 10;
const LARGE_BUFFERS: usize = 64;

/// How long a client's input is still read after the leader has closed the connection. Closing a
/// socket that has unread input resets it, and the client might then never see an error frame.
const LINGER: Duration = Duration::from_secs(2);

pub(super) struct Pipes {
    large_buffers: Semaphore,
}

impl Default for Pipes {
    fn default() -> Self {
        Self { large_buffers: Semaphore::new(LARGE_BUFFERS) }
    }
}

impl Pipes {
    /// Copies in both directions until the leader has closed the connection or the client is lost.
    pub(super) async fn join(&self, client: Stream, leader: Stream) {
        let ((mut from_client, mut to_client), (mut from_leader, mut to_leader)) =
            (split(client), split(leader));
        let upwards = async {
            let _ = self.copy(&mut from_client, &mut to_leader).await;
            // However the input has ended, the leader then ends the connection.
            let _ = to_leader.shutdown().await;
            std::future::pending().await
        };
        let downwards = async {
            self.copy(&mut from_leader, &mut to_client).await?;
            to_client.shutdown().await
        };
        if tokio::select! { never = upwards => never, ended = downwards => ended.is_ok() } {
            let _ = tokio::time::timeout(
                LINGER,
                tokio::io::copy(&mut from_client, &mut tokio::io::sink()),
            )
            .await;
        }
    }

    async fn copy(
        &self,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let mut small = Vec::with_capacity(SMALL_BUFFER);
        while from.read_buf(&mut small).await? > 0 {
            let permit =
                (small.len() >= SMALL_BUFFER).then(|| self.large_buffers.try_acquire().ok());
            if let Some(_permit) = permit.flatten() {
                let mut large = Vec::with_capacity(LARGE_BUFFER);
                large.extend_from_slice(&small);
                let read = poll_immediate(from.read_buf(&mut large)).await;
                to.write_all(&large).await?;
                read.transpose()?;
            } else {
                to.write_all(&small).await?;
            }
            to.flush().await?;
            small.clear();
        }
        Ok(())
    }
}
