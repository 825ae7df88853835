//! Sending over HTTP. The request is converted to a STOMP `SEND` frame, and is stored in that
//! format.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use ferrymq_jms::{Address, Broker, Condition, MessageId, Refusal, Spool as _};
use ferrymq_router::SendReport;
use ferrymq_router::manage::Manager;
use ferrymq_router::spool::{Admission, Progress, RECHECK_INTERVAL, Reserved, Spool};
use ferrymq_stomp::frame::{Command, Version, Writer};
use ferrymq_system::clock;
use futures_util::{Stream, StreamExt};
use tokio::time::{Instant, timeout};

use crate::context::Context;
use crate::error::Error;
use crate::headers;
use crate::session::HttpSession;

/// How long the broker waits for more of a request's body.
pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A client that has sent nothing for this long counts as slow.
const LONG_PAUSE: Duration = Duration::from_secs(5);

/// The body of a message to send.
pub(crate) enum Content {
    /// The body has yet to be read from its request.
    Unread(Body),
    /// The body was a field of a form, and has been read.
    #[cfg_attr(not(feature = "console"), expect(dead_code))]
    Read(Uploaded),
}

/// A body that has been received whole.
pub(crate) struct Uploaded {
    pub(crate) bytes: Bytes,
    /// What is reserved for the body, if it outgrew its buffer.
    reserved: Option<Reserved>,
}

/// What became of a message that the broker has accepted.
pub(crate) struct SendOutcome {
    pub(crate) id: MessageId,
    pub(crate) report: SendReport,
}

/// Sends a message with these STOMP headers, and returns once it is durable.
pub(crate) async fn send(
    context: &Context,
    manager: &Manager,
    to: &Address,
    headers: Vec<(String, String)>,
    content: Content,
) -> Result<SendOutcome, Error> {
    let headers = headers::for_frame(headers)?;
    let settings = ferrymq_stomp::read_queue_arguments(&headers)?;
    if !settings.is_empty() && (to.is_topics() || to.destination().kind().is_temporary()) {
        let names = settings.names().join(", ");
        return Err(Error::bad_request(format!("a send to {to} cannot set a queue's {names}")));
    }
    let mut session = HttpSession::new(manager);
    // Check the target first, so that a client which may not send there need not upload the body.
    session.client.check_target(to)?;
    let Uploaded { bytes: frame, reserved } = content.framed(context, to, &headers).await?;
    let incoming = ferrymq_stomp::read_send(frame, &manager.limits(), clock::now())?;
    session.now().declare(to, &settings)?;
    session.client.set_reserved(reserved);
    session.client.start_send_report();
    session.now().send(to, incoming, None);
    session.confirmation().await?;
    Ok(SendOutcome { id: session.client.last_message_id(), report: session.client.send_report() })
}

/// Receives a body whose length is not known in advance.
pub(crate) async fn upload(context: &Context, body: impl Chunks) -> Result<Uploaded, Error> {
    Ok(Upload::new(context)?.read(b"", body, 0, b"").await?)
}

/// Returns the chunks of a request's body.
pub(crate) fn chunks(body: Body) -> impl Chunks {
    let cut_short = |_| Condition::Malformed.because("the body is cut short");
    body.into_data_stream().map(move |chunk| chunk.map_err(cut_short))
}

/// A body that arrives piece by piece.
pub(crate) trait Chunks: Stream<Item = Result<Bytes, Refusal>> + Unpin {}

impl<T: Stream<Item = Result<Bytes, Refusal>> + Unpin> Chunks for T {}

impl Content {
    /// Returns the whole `SEND` frame.
    async fn framed(
        self,
        context: &Context,
        to: &Address,
        headers: &[(String, String)],
    ) -> Result<Uploaded, Error> {
        let receiver = Upload::new(context)?;
        let Uploaded { bytes: body, reserved } = match self {
            Self::Unread(body) if let Some(length) = body.size_hint().exact() => {
                let head = head(to, headers, length);
                return Ok(receiver.read(&head, chunks(body), length, b"\0").await?);
            }
            // The frame's `content-length` header can be written only after the body is read.
            Self::Unread(body) => upload(context, chunks(body)).await?,
            Self::Read(uploaded) => uploaded,
        };
        let head = head(to, headers, body.len() as u64);
        receiver.check_size(head.len() + body.len() + 1)?;
        reserved.iter().for_each(|reserved| reserved.memory.add(head.len() + 1));
        Ok(Uploaded { bytes: [&head, &*body, b"\0"].concat().into(), reserved })
    }
}

impl SendOutcome {
    /// Returns why no consumer will get the message, or a copy of it, if that is so.
    pub(crate) fn warning(&self) -> Option<&'static str> {
        let SendReport { queues, duplicates, unrouted, only_retained, expires_undelivered } =
            self.report;
        let is_partial = queues + only_retained > 0 || duplicates + unrouted > 1;
        Some(match (duplicates, unrouted) {
            (1.., _) if is_partial => {
                "a destination has seen its duplicate id, and dropped its copy"
            }
            (1.., _) => "it repeats the duplicate id of an earlier message, so it was dropped",
            (_, 1..) if is_partial => {
                "a topic has no subscription that takes it, and dropped its copy"
            }
            (_, 1..) => "the topic has no subscription that takes it, so it was dropped",
            _ if expires_undelivered => {
                "it expires before it is due, so it will never be delivered"
            }
            _ if only_retained > 0 => {
                "the topic has no subscription that takes it, and only retains it"
            }
            _ => return None,
        })
    }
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
    fn new(context: &Context) -> Result<Self, Error> {
        let (router, spools) = context.active()?;
        Ok(Self { spool: Spool::new(spools), limit: router.limits().message_size, reserved: None })
    }

    /// Returns a body of at least `declared` bytes, between `prefix` and `suffix`.
    async fn read(
        mut self,
        prefix: &[u8],
        mut body: impl Chunks,
        declared: u64,
        suffix: &[u8],
    ) -> Result<Uploaded, Refusal> {
        let mut size = prefix.len() + suffix.len();
        let expected = usize::try_from(declared).unwrap_or(usize::MAX).saturating_add(size);
        self.check_size(expected)?;
        let mut part = self.spool.begin(Some(expected));
        part.append(prefix);
        while let Some(chunk) = self.next_chunk(body.next()).await?.transpose()? {
            size += chunk.len();
            self.check_size(size)?;
            part.append(&chunk);
            self.wait_for_spool().await;
        }
        part.append(suffix);
        loop {
            if let std::task::Poll::Ready(whole) = part.finish() {
                return Ok(Uploaded { bytes: whole?, reserved: self.reserved });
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
            let reason =
                format!("the message is larger than limits.message_size, {} bytes", self.limit);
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
