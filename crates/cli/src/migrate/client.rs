//! An AMQP connection with one session, on the same transport code as the bridges.
//!
//! The client library of `send` and `receive` does not suit a migration. It decodes every message,
//! and it closes a link that is dropped, which would delete a durable subscription and its backlog.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use ferrymq_amqp::codec::{
    Attach, DeliveryState, Error, Open, Outcome, Role, SenderSettleMode, Source, condition,
};
use ferrymq_amqp::transport::{
    Config, Event, IncomingDelivery, LinkId, Login, SendOptions, SessionId, Transport,
};
use ferrymq_jms::Output;
use ferrymq_net::Stream;
use tokio::time::{Instant, Interval, interval, timeout_at};
use tokio_util::io::poll_read_buf;
use uuid::Uuid;

use crate::amqp::lost;
use crate::connection::{BrokerEndpoint, HANDSHAKE_TIMEOUT};
use crate::failure::{Failure, FailureKind};

/// How long a broker may make no progress with a request.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const HEART_BEAT_INTERVAL: Duration = Duration::from_secs(2);
const HEART_BEAT_SIZE: usize = 8;
const READ_SIZE: usize = 64 << 10;
/// The target decides which messages are too large, so the client reads almost any.
const MAX_MESSAGE_SIZE: usize = 2 << 30;

pub(super) struct Client {
    stream: Stream,
    transport: Transport,
    input: BytesMut,
    output: Output,
    heart_beats: Interval,
    remote: Option<Box<Open>>,
    session: Option<SessionId>,
    /// The broker's attach for each link that it has accepted.
    links: HashMap<LinkId, Box<Attach>>,
    inbox: VecDeque<IncomingDelivery>,
    /// The outcomes of sent messages, by delivery tag.
    outcomes: HashMap<u64, Outcome>,
    next_tag: u64,
    is_closing: bool,
    is_closed: bool,
}

impl Client {
    /// Connects with this JMS client id, or else with a random one.
    pub(super) async fn open(
        endpoint: &BrokerEndpoint,
        virtual_host: Option<&str>,
        client_id: Option<&str>,
    ) -> Result<Self, Failure> {
        let random = format!("ferrymq-migrate-{}", Uuid::new_v4());
        let mut config = Config::new(client_id.unwrap_or(&random));
        config.message_size = MAX_MESSAGE_SIZE;
        config.open.hostname = Some(virtual_host.unwrap_or(&endpoint.url.host).into());
        let stream = endpoint.dial().await?;
        let mut output = stream.new_output();
        let login = Login::from(endpoint.url.user_and_password());
        let mut client = Self {
            transport: Transport::dial(config, login, &mut output),
            stream,
            input: BytesMut::new(),
            output,
            heart_beats: interval(HEART_BEAT_INTERVAL),
            remote: None,
            session: None,
            links: HashMap::new(),
            inbox: VecDeque::new(),
            outcomes: HashMap::new(),
            next_tag: 0,
            is_closing: false,
            is_closed: false,
        };
        match client.wait(HANDSHAKE_TIMEOUT, |client| client.session.is_some()).await {
            Ok(true) => Ok(client),
            Ok(false) => Err(endpoint.wrong_protocol("AMQP 1.0", "it is silent")),
            Err(why) if why.code == FailureKind::Denied => Err(endpoint.login_refused(why.reason)),
            Err(why) if client.remote.is_some() => Err(why),
            Err(why) => Err(endpoint.wrong_protocol("AMQP 1.0", why.reason)),
        }
    }

    /// Returns the product name from the broker's open frame, in lower case.
    pub(super) fn product(&self) -> String {
        let product = self.remote.as_ref().and_then(|open| open.properties.get("product"));
        product.and_then(|name| name.text().ok()).unwrap_or_default().to_lowercase()
    }

    pub(super) async fn attach(&mut self, attach: Attach) -> Result<LinkId, Failure> {
        let session = self.session.expect("an open client has a session");
        let link = self.transport.attach(session, attach, &mut self.output).map_err(failure)?;
        self.await_answer(|client| client.links.contains_key(&link)).await?;
        Ok(link)
    }

    /// Attaches a link whose deliveries stay at the broker until they are accepted.
    pub(super) async fn attach_receiver(
        &mut self,
        name: &str,
        source: Source,
    ) -> Result<LinkId, Failure> {
        // Deliveries that are unsettled when the connection ends must not count as failed.
        let default_outcome = Some(Outcome::Released);
        let source = Some(Source { default_outcome, ..source });
        let snd_settle_mode = SenderSettleMode::Unsettled;
        self.attach(Attach { source, snd_settle_mode, ..Attach::receiver(name, "") }).await
    }

    /// Creates a temporary queue, and returns a receiving link to it and its address.
    pub(super) async fn temporary_queue(&mut self) -> Result<(LinkId, String), Failure> {
        let capabilities = ["temporary-queue"].into_iter().collect();
        let source = Source { dynamic: true, capabilities, ..Source::default() };
        let link = self.attach_receiver("replies", source).await?;
        let address = self.links[&link].source.as_ref().and_then(|source| source.address.clone());
        Ok((link, address.ok_or_else(|| Failure::other("the broker made no temporary queue"))?))
    }

    /// Sends `messages` in order, and returns for each whether the broker has accepted it.
    pub(super) async fn send_all(
        &mut self,
        link: LinkId,
        messages: &[Bytes],
    ) -> Result<Vec<Result<(), Failure>>, Failure> {
        let limit = self.links[&link].max_message_size.filter(|limit| *limit > 0);
        let tags = self.next_tag..self.next_tag + messages.len() as u64;
        self.next_tag = tags.end;
        for (tag, message) in tags.clone().zip(messages) {
            // A message over the link's limit would end the link.
            if let Some(limit) = limit.filter(|limit| message.len() as u64 > *limit) {
                let why = format!("it is larger than the limit of {limit} bytes (message_size)");
                let error = Error::new(condition::MESSAGE_SIZE_EXCEEDED, why);
                self.outcomes.insert(tag, Outcome::rejected(error));
            } else {
                self.send(link, SendOptions::unsettled(tag), message).await?;
            }
        }
        let mut results = Vec::new();
        for tag in tags {
            self.await_answer(|client| client.outcomes.contains_key(&tag)).await?;
            results.push(match self.outcomes.remove(&tag) {
                Some(Outcome::Accepted) => Ok(()),
                Some(Outcome::Rejected(Some(error))) => Err(failure(*error)),
                _ => Err(Failure::other("the broker did not take it")),
            });
        }
        Ok(results)
    }

    /// Sends a management request, and returns the reply that arrives on `replies`.
    pub(super) async fn request(
        &mut self,
        (requests, replies): (LinkId, LinkId),
        request: Bytes,
    ) -> Result<Bytes, Failure> {
        self.transport.grant(replies, 1, false, &mut self.output);
        if self.links[&requests].snd_settle_mode == SenderSettleMode::Settled {
            self.next_tag += 1;
            self.send(requests, SendOptions::settled(self.next_tag - 1), &request).await?;
        } else {
            self.send_all(requests, &[request]).await?.into_iter().collect::<Result<(), _>>()?;
        }
        self.await_answer(|client| !client.inbox.is_empty()).await?;
        let reply = self.inbox.pop_front().expect("the inbox has a message");
        self.accept(&reply);
        Ok(reply.payload)
    }

    /// Returns up to about `count` messages, or none if the link is silent for `patience`.
    pub(super) async fn receive(
        &mut self,
        link: LinkId,
        count: u32,
        patience: Duration,
    ) -> Result<Vec<IncomingDelivery>, Failure> {
        /// A batch that is not full ends after a pause of this length.
        const PAUSE: Duration = Duration::from_millis(50);
        let wanted = count.saturating_sub(self.inbox.len() as u32);
        if wanted > self.transport.credit(link) {
            self.transport.grant(link, wanted, false, &mut self.output);
        }
        if self.wait(patience, |client| !client.inbox.is_empty()).await? {
            self.wait(PAUSE, |client| client.transport.credit(link) == 0).await?;
        }
        Ok(self.inbox.drain(..).collect())
    }

    pub(super) fn accept(&mut self, message: &IncomingDelivery) {
        self.transport.settle(message.delivery, Outcome::Accepted.into(), &mut self.output);
    }

    /// Awaits `work`, and meanwhile sends heart-beats on this connection.
    pub(super) async fn keep_alive<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                result = &mut work => return result,
                exchanged = self.exchange() => exchanged?,
            };
        }
    }

    /// Ends the connection without closing its links, so that durable subscriptions stay. The
    /// broker's answer shows that it has read the acknowledgements.
    pub(super) async fn close(mut self) -> Result<(), Failure> {
        self.is_closing = true;
        self.transport.flush(&mut self.output);
        if let Some(session) = self.session {
            self.transport.end(session, None, &mut self.output);
        }
        self.transport.close(None, &mut self.output);
        self.await_answer(|client| client.is_closed).await
    }

    async fn send(
        &mut self,
        link: LinkId,
        options: SendOptions,
        message: &Bytes,
    ) -> Result<(), Failure> {
        self.await_answer(|client| client.transport.can_send(link)).await?;
        self.transport.send(link, options, message.into(), &mut self.output);
        Ok(())
    }

    async fn await_answer(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<(), Failure> {
        let seconds = ANSWER_TIMEOUT.as_secs();
        self.wait(ANSWER_TIMEOUT, is_done).await?.then_some(()).ok_or_else(|| {
            let why = format!("the broker has not answered for {seconds} s, and may be full");
            FailureKind::Unavailable.because(why)
        })
    }

    /// Runs the connection until `is_done`. Returns false if nothing but heart-beats has crossed it
    /// for `patience`.
    async fn wait(
        &mut self,
        patience: Duration,
        is_done: impl Fn(&Self) -> bool,
    ) -> Result<bool, Failure> {
        let mut deadline = Instant::now() + patience;
        while !is_done(self) {
            let Ok(bytes) = timeout_at(deadline, self.exchange()).await else { return Ok(false) };
            if bytes? > HEART_BEAT_SIZE {
                deadline = Instant::now() + patience;
            }
        }
        Ok(true)
    }

    /// Writes or reads once, and returns the number of bytes. It may be cancelled at any time.
    async fn exchange(&mut self) -> Result<usize, Failure> {
        self.transport.flush(&mut self.output);
        self.input.reserve(READ_SIZE);
        let Self { stream, input, output, .. } = self;
        let io = poll_fn(|task| match stream.poll_send(task, output)? {
            Poll::Ready(written @ 1..) => Poll::Ready(Ok(written)),
            _ => poll_read_buf(Pin::new(&mut *stream), task, input),
        });
        let bytes: io::Result<usize> = tokio::select! {
            bytes = io => bytes,
            _ = self.heart_beats.tick() => {
                self.transport.heart_beat(&mut self.output);
                return Ok(0);
            }
        };
        let bytes = match bytes.map_err(lost)? {
            0 => return Err(lost("the broker closed it")),
            bytes => bytes,
        };
        while let Some(event) =
            self.transport.poll_event(&mut self.input, &mut self.output).map_err(failure)?
        {
            self.handle_event(event).map_err(failure)?;
        }
        Ok(bytes)
    }

    fn handle_event(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Opened(open) => {
                self.remote = Some(open);
                self.session = Some(self.transport.begin(&mut self.output)?);
            }
            Event::Attached(link, answer) => {
                // A null terminus refuses the link. The detach that follows gives the reason.
                let is_accepted = match answer.role {
                    Role::Sender => answer.source.is_some(),
                    Role::Receiver => answer.target.is_some(),
                };
                self.links.extend(is_accepted.then_some((link, answer)));
            }
            Event::Message(message) => self.inbox.push_back(message),
            Event::Disposition { sent, state: Some(DeliveryState::Outcome(outcome)), .. } => {
                self.outcomes.extend(sent.tags.map(|tag| (tag, outcome.clone())));
            }
            Event::Closed(None) if self.is_closing => self.is_closed = true,
            Event::Detached { error, .. } | Event::Ended { error, .. } | Event::Closed(error) => {
                let silent = || Error::new(condition::CONNECTION_FORCED, "the broker hung up");
                return Err(error.unwrap_or_else(silent));
            }
            Event::LinkError(_, error) => return Err(error),
            Event::Discarded(_, why) => return Err((*why).into()),
            _ => {}
        }
        Ok(())
    }
}

fn failure(error: Error) -> Failure {
    let code = match &*error.condition {
        condition::UNAUTHORIZED_ACCESS => FailureKind::Denied,
        condition::CONNECTION_FORCED => FailureKind::Unavailable,
        _ => FailureKind::Failed,
    };
    code.because(error.description.unwrap_or_else(|| error.condition.to_string()))
}
