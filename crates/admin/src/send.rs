//! Sending over HTTP. The request is converted to a STOMP `SEND` frame, and is stored in that
//! format.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use ferrymq_jms::{Address, Broker, Condition, MessageId, Refusal, Spool as _};
use ferrymq_router::manage::Manager;
use ferrymq_router::spool::{Admission, Progress, RECHECK_INTERVAL, Reserved, Spool};
use ferrymq_stomp::frame::{Command, Version, Writer};
use ferrymq_system::clock;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout};

use crate::context::Context;
use crate::error::Error;
use crate::headers;
use crate::session::HttpSession;

/// How long the broker waits for more of a request's body.
pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A client that has sent nothing for this long counts as slow.
const LONG_PAUSE: Duration = Duration::from_secs(5);

/// Sends `body` with these STOMP headers, and returns once the message is durable.
pub(crate) async fn send(
    context: &Context,
    manager: &Manager,
    to: &Address,
    headers: Vec<(String, String)>,
    body: Body,
) -> Result<MessageId, Error> {
    let headers = headers::for_frame(headers)?;
    let settings = ferrymq_stomp::read_queue_arguments(&headers)?;
    if !settings.is_empty() && (to.is_topics() || to.destination().kind().is_temporary()) {
        let names = settings.names().join(", ");
        return Err(Error::bad_request(format!("a send to {to} cannot set a queue's {names}")));
    }
    let mut session = HttpSession::new(manager);
    // Check the target first, so that a client which may not send there need not upload the body.
    session.client.check_target(to)?;
    let mut upload = Upload {
        spool: Spool::new(context.active()?.1),
        limit: manager.limits().message_size,
        reserved: None,
    };
    let head = |length| head(to, &headers, length);
    let frame = match body.size_hint().exact() {
        Some(length) => upload.read(&head(length), body, b"\0").await?,
        None => {
            // The frame's `content-length` header can be written only after the body is read.
            let body = upload.read(b"", body, b"").await?;
            let frame = [&head(body.len() as u64), &*body, b"\0"].concat();
            upload
                .reserved
                .iter()
                .for_each(|reserved| reserved.memory.add(frame.len() - body.len()));
            frame.into()
        }
    };
    let incoming = ferrymq_stomp::read_send(frame, &manager.limits(), clock::now())?;
    session.now().declare(to, &settings)?;
    session.client.set_reserved(upload.reserved.take());
    drop(upload);
    session.now().send(to, incoming, None);
    session.confirmation().await?;
    Ok(session.client.last_message_id())
}

/// Returns the command and headers of the `SEND` frame.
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

/// A body that is being received. Like a partly received message of any protocol, it is held in a
/// spool: in memory while the budget allows, and on disk otherwise.
struct Upload {
    spool: Spool,
    limit: usize,
    /// What is reserved for the whole body, if it outgrew its buffer.
    reserved: Option<Reserved>,
}

impl Upload {
    async fn read(&mut self, prefix: &[u8], body: Body, suffix: &[u8]) -> Result<Bytes, Refusal> {
        let framing = prefix.len() + suffix.len();
        let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        self.check_size(declared.saturating_add(framing))?;
        let mut part = self.spool.begin(Some(declared + framing));
        part.append(prefix);
        let (mut chunks, mut size) = (body.into_data_stream(), framing);
        while let Some(chunk) = self.next_chunk(chunks.next()).await? {
            let chunk = chunk.map_err(|_| Condition::Malformed.because("the body is cut short"))?;
            size += chunk.len();
            self.check_size(size)?;
            part.append(&chunk);
            self.wait_for_spool().await;
        }
        part.append(suffix);
        loop {
            if let std::task::Poll::Ready(whole) = part.finish() {
                return whole;
            }
            self.wait_for_spool().await;
        }
    }

    /// Waits for more of the body. A client that pauses loses what others are waiting for.
    async fn next_chunk<T>(&mut self, chunk: impl Future<Output = T>) -> Result<T, Refusal> {
        let (mut chunk, deadline) = (pin!(chunk), Instant::now() + BODY_TIMEOUT);
        while Instant::now() < deadline {
            if let Ok(chunk) = timeout(LONG_PAUSE, &mut chunk).await {
                return Ok(chunk);
            }
            self.wait_for_spool().await;
            self.spool.manager().connection_memory().check_slow_peer(self.spool.pinned())?;
        }
        Err(body_timed_out())
    }

    fn check_size(&self, size: usize) -> Result<(), Refusal> {
        if size > self.limit {
            let reason = format!("the message passes limits.message_size, {} bytes", self.limit);
            return Err(Condition::TooLarge.because(reason));
        }
        Ok(())
    }

    /// Drives the spool until it accepts more of the body, or has read the whole body back into
    /// memory.
    async fn wait_for_spool(&mut self) {
        loop {
            let progress = poll_fn(|task| {
                self.spool.poll_progress(Instant::now(), Admission::WithinBudget, task)
            });
            match timeout(RECHECK_INTERVAL, progress).await {
                Ok(Progress::Ready(reserved)) => return self.reserved = reserved,
                Ok(Progress::Idle) => return,
                Err(_) => {}
            }
        }
    }
}

fn body_timed_out() -> Refusal {
    Condition::TimedOut.because(format!("no more of the body came for {BODY_TIMEOUT:?}"))
}
