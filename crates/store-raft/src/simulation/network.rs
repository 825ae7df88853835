//! A network whose links can be slowed, and cut in one direction. Like TCP, a link that is cut
//! holds its bytes back, and delivers them late if the connection is still open when it heals.

use std::collections::BTreeSet;
use std::time::Duration;

use ferrymq_net::HostPort;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};

pub(super) const BUFFER_SIZE: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Network {
    cuts: Mutex<BTreeSet<(HostPort, HostPort)>>,
    delay: Mutex<Duration>,
}

impl Network {
    pub(super) fn cut(&self, from: &HostPort, to: &HostPort) {
        self.cuts.lock().insert((from.clone(), to.clone()));
    }

    pub(super) fn heal(&self) {
        self.cuts.lock().clear();
    }

    /// Sets the longest time that bytes take.
    pub(super) fn set_delay(&self, delay: Duration) {
        *self.delay.lock() = delay;
    }

    /// Carries one direction of a connection, until it is closed.
    pub(super) async fn carry(
        &self,
        link: (HostPort, HostPort),
        mut from: ReadHalf<DuplexStream>,
        mut to: WriteHalf<DuplexStream>,
        mut rng: fastrand::Rng,
    ) {
        let mut bytes = Vec::new();
        loop {
            bytes.clear();
            let is_open = from.read_buf(&mut bytes).await.is_ok_and(|count| count > 0);
            futures_util::future::poll_immediate(
                (&mut from).take(BUFFER_SIZE as u64).read_to_end(&mut bytes),
            )
            .await;
            let delay = self.delay.lock().mul_f64(rng.f64());
            tokio::time::sleep(delay).await;
            while self.cuts.lock().contains(&link) {
                tokio::time::sleep(Duration::from_millis(rng.u64(20..200))).await;
            }
            if !is_open || to.write_all(&bytes).await.is_err() {
                let _ = to.shutdown().await;
                return;
            }
        }
    }
}
