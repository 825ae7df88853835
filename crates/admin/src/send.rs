//! Sending over HTTP. The request becomes a STOMP `SEND` frame, and is stored as one.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use ferrymq_jms::{Address, Broker, Condition, MessageId, Refusal, Spool as _};
use ferrymq_stomp::frame::{Command, Version, Writer};
use futures_util::StreamExt;
use tokio::time::{Instant, sleep_until, timeout};

use super::session::Session;
use super::{Context, Error, headers};
use ferrymq_router::MemoryPermit;
use ferrymq_router::manage::Manager;
use ferrymq_router::spool::{Admission, Progress, Spool};
use ferrymq_system::clock;

/// How long a client may pause in the middle of a body.
pub(super) const BODY_PAUSE: Duration = Duration::from_secs(30);

/// Sends `body` with these STOMP headers, and returns once the message is durable.
pub async fn send(
    context: &Context,
    manager: &Manager,
    to: &Address,
    headers: Vec<(String, String)>,
    body: Body,
) -> Result<MessageId, Error> {
    let headers = headers::for_frame(headers)?;
    let mut session = Session::new(manager);
    // Before the body is read, which spares a client that may not send it.
    session.client.check_target(to)?;
    let mut upload = Upload {
        spool: Spool::new(context.active()?.1, session.client.id()),
        limit: manager.limits().message_size,
        permit: None,
    };
    let head = |length| head(to, &headers, length);
    let frame = match body.size_hint().exact() {
        Some(length) => upload.read(&head(length), body, b"\0").await?,
        None => {
            // The head names the length, which is known only now.
            let body = upload.read(b"", body, b"").await?;
            let frame = [&head(body.len() as u64), &*body, b"\0"].concat();
            upload.permit.iter().for_each(|permit| permit.add(frame.len() - body.len()));
            frame.into()
        }
    };
    let incoming = ferrymq_stomp::read_send(frame, manager.limits(), clock::now())?;
    session.client.set_reserved_memory(upload.permit.take());
    drop(upload);
    session.now().send(to, incoming, None);
    session.confirmation().await?;
    Ok(session.client.last_id())
}

fn head(to: &Address, headers: &[(String, String)], length: u64) -> Vec<u8> {
    let mut head = Vec::with_capacity(256);
    let mut frame = Writer::new(&mut head, Version::V1_2, Command::Send);
    frame.display("destination", to).number("content-length", length);
    for (name, value) in headers {
        frame.header(name, value);
    }
    frame.end_head();
    head
}

/// A body on its way in, which waits where a protocol's would: within the budget, or on disk.
struct Upload {
    spool: Spool,
    limit: usize,
    /// For all of it, if it had to be read back.
    permit: Option<Arc<MemoryPermit>>,
}

impl Upload {
    async fn read(&mut self, before: &[u8], body: Body, after: &[u8]) -> Result<Bytes, Refusal> {
        let framing = before.len() + after.len();
        let claimed = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        self.check_size(claimed.saturating_add(framing))?;
        let mut part = self.spool.begin(Some(claimed + framing));
        part.append(before);
        let (mut pieces, mut size) = (body.into_data_stream(), framing);
        while let Some(piece) = timeout(BODY_PAUSE, pieces.next()).await.map_err(|_| stalled())? {
            let piece = piece.map_err(|_| Condition::Malformed.because("the body is cut short"))?;
            size += piece.len();
            self.check_size(size)?;
            part.append(&piece);
            self.tend().await;
        }
        part.append(after);
        loop {
            if let std::task::Poll::Ready(whole) = part.finish() {
                return whole;
            }
            self.tend().await;
        }
    }

    fn check_size(&self, size: usize) -> Result<(), Refusal> {
        if size > self.limit {
            let reason = format!("the message passes limits.message_size, {} bytes", self.limit);
            return Err(Condition::TooLarge.because(reason));
        }
        Ok(())
    }

    /// Returns when more may be read, or the whole is back in memory.
    async fn tend(&mut self) {
        loop {
            let tend =
                poll_fn(|task| self.spool.poll_tend(Instant::now(), Admission::IfRoom, task));
            match (tend.await, self.spool.due()) {
                (Progress::Ready(permit), _) => return self.permit = permit,
                (Progress::Idle, Some(due)) if self.spool.is_paused() => sleep_until(due).await,
                (Progress::Idle, _) => return,
            }
        }
    }
}

fn stalled() -> Refusal {
    Condition::TimedOut.because(format!("no more of the body came for {BODY_PAUSE:?}"))
}
