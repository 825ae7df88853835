//! The loop that drives one connection. Each batch costs one clock reading, one write and one read.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use ferrymq_jms::Output;
use ferrymq_net::{Protocol, Stream};
use tokio::sync::watch;
use tokio::{task, time};
use tokio_util::io::poll_read_buf;

use super::Error;
use super::amqp::AmqpClient;
use super::client::{Client, Plan, Role};
use super::nats::NatsClient;
use super::openwire::OpenWireClient;
use super::payload::Stamp;
use super::producer::{Producer, Wait};
use super::shared::{Phase, Shared};
use super::stomp::StompClient;
use super::verifier::ReceivedMessage;

const READ_BYTES: usize = 256 * 1024;
const LOGIN_BYTES: usize = 1024;
const HEART_BEAT_INTERVAL: Duration = Duration::from_secs(1);
/// Idle connections send heart-beats less often, because thousands of heart-beats a second would be
/// a load themselves.
const IDLE_HEART_BEAT_INTERVAL: Duration = Duration::from_secs(10);

/// Runs a connection in `role` until the broker has confirmed its close.
pub(super) async fn run(
    shared: &Shared,
    role: Role,
    phases: watch::Receiver<Phase>,
) -> Result<(), Error> {
    match role {
        Role::Reconnect(index) => reconnect_repeatedly(shared, index, phases).await,
        _ => connect(shared, role, phases).await,
    }
}

/// Connects, logs in and disconnects once for each message that a producer would have sent.
async fn reconnect_repeatedly(
    shared: &Shared,
    index: u16,
    mut phases: watch::Receiver<Phase>,
) -> Result<(), Error> {
    let (mut producer, mut stamps) = (Producer::new(shared, index), Vec::new());
    loop {
        let phase = *phases.borrow_and_update();
        let wait = producer.next_batch(phase, Instant::now(), 1, &mut stamps);
        match (stamps.pop(), wait) {
            (Some(stamp), _) => {
                connect(shared, Role::Reconnect(index), phases.clone()).await?;
                shared.record(&[ReceivedMessage { subscription: 0, stamp }], Instant::now())?;
            }
            (None, Wait::Time(_)) => sleep(wait).await,
            (None, _) if phase == Phase::Closing || phases.changed().await.is_err() => {
                return Ok(());
            }
            (None, _) => {}
        }
    }
}

async fn connect(shared: &Shared, role: Role, phases: watch::Receiver<Phase>) -> Result<(), Error> {
    let plan = Plan::new(&shared.options, role);
    let url = plan.url;
    let connection_error = |cause| Error::Connection { address: url.authority(), cause };
    // The message template is built before dialling. A very large one takes a while, and a broker
    // limits the time for a login.
    let connection = Connection::new(shared, plan);
    let stream = shared.dialer.dial(url).await.map_err(connection_error)?;
    connection.drive(stream, phases, connection_error).await
}

/// What a connection does with its client.
enum Work<'a> {
    /// Sends messages and receives any replies.
    Produce(Producer<'a>),
    Consume,
    Respond,
    Idle,
    /// Disconnects as soon as it has logged in.
    Reconnect,
}

struct Connection<'a> {
    shared: &'a Shared,
    client: Box<dyn Client + 'a>,
    work: Work<'a>,
    input: BytesMut,
    output: Output,
    /// Whether the socket accepted only part of the last write.
    blocked: bool,
    messages: Vec<ReceivedMessage>,
    /// The next batch to send.
    stamps: Vec<Stamp>,
}

impl<'a> Connection<'a> {
    fn new(shared: &'a Shared, plan: Plan<'a>) -> Self {
        let work = match plan.role {
            Role::Producer(index) => Work::Produce(Producer::new(shared, index)),
            Role::Consumer(_) if plan.target.is_some() => Work::Respond,
            Role::Consumer(_) => Work::Consume,
            Role::Idle(_) => Work::Idle,
            Role::Reconnect(_) => Work::Reconnect,
        };
        let mut output = Output::default();
        let client: Box<dyn Client> = match plan.url.protocol {
            _ if shared.options.nats => Box::new(NatsClient::new(shared, plan, &mut output)),
            Protocol::Stomp => Box::new(StompClient::new(shared, plan, &mut output)),
            Protocol::OpenWire => Box::new(OpenWireClient::new(shared, plan, &mut output)),
            Protocol::Amqp => Box::new(AmqpClient::new(shared, plan, &mut output)),
        };
        let (input, messages, stamps) = Default::default();
        Self { shared, client, work, input, output, blocked: false, messages, stamps }
    }

    async fn drive(
        mut self,
        mut stream: Stream,
        mut phases: watch::Receiver<Phase>,
        connection_error: impl Fn(io::Error) -> Error,
    ) -> Result<(), Error> {
        let (read_bytes, interval) = match self.work {
            Work::Idle | Work::Reconnect => (LOGIN_BYTES, IDLE_HEART_BEAT_INTERVAL),
            _ => (READ_BYTES, HEART_BEAT_INTERVAL),
        };
        let mut heart_beats = time::interval_at(time::Instant::now() + interval, interval);
        heart_beats.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        let mut phase = *phases.borrow_and_update();
        let mut now = Instant::now();
        while !self.client.status().closed {
            // This future is created before the send window is checked, so that no wake-up is
            // missed.
            let arrived = self.shared.arrived.notified();
            let wait = poll_fn(|task| Poll::Ready(self.send(phase, now, &mut stream, task))).await;
            self.input.reserve(read_bytes);
            let has_more = !self.blocked && wait == Wait::Nothing;
            tokio::select! {
                read = poll_fn(|task| self.poll_socket(&mut stream, task)) => {
                    now = Instant::now();
                    match read.transpose().map_err(&connection_error)? {
                        Some(0) if phase == Phase::Closing => break,
                        Some(0) => return Err(connection_error(io::Error::other("the broker closed it"))),
                        Some(_) => self.receive(now)?,
                        None => {}
                    }
                    continue;
                }
                () = task::yield_now(), if has_more => {}
                () = arrived, if wait == Wait::Window => {}
                () = sleep(wait), if matches!(wait, Wait::Time(_)) => {}
                _ = heart_beats.tick(), if phase != Phase::Closing => {
                    self.client.heart_beat(&mut self.output);
                }
                Ok(()) = phases.changed() => {
                    phase = *phases.borrow_and_update();
                    if phase == Phase::Closing {
                        self.client.close(&mut self.output);
                    }
                }
            }
            now = Instant::now();
        }
        Ok(())
    }

    /// Writes any pending output and the next batch. Returns what the following batch has to wait
    /// for.
    fn send(
        &mut self,
        phase: Phase,
        now: Instant,
        stream: &mut Stream,
        task: &mut Context<'_>,
    ) -> Wait {
        if self.blocked {
            self.flush(stream, task);
        }
        let credit = if self.blocked { 0 } else { self.client.credit() };
        let wait = match &mut self.work {
            Work::Produce(producer) => producer.next_batch(phase, now, credit, &mut self.stamps),
            _ => Wait::Event,
        };
        self.client.send(&self.stamps, &mut self.output);
        self.stamps.clear();
        if !self.blocked {
            self.flush(stream, task);
        }
        wait
    }

    /// Writes pending output until the socket blocks. A write error is left for the next read to
    /// report, because that read may bring the broker's reason.
    fn flush(&mut self, stream: &mut Stream, task: &mut Context<'_>) {
        self.blocked = false;
        while !self.blocked && (self.output.has_remaining() || stream.is_sending()) {
            match stream.poll_send(task, &mut self.output) {
                Poll::Ready(Ok(_)) => {}
                Poll::Ready(Err(_)) => {
                    self.output = Output::default();
                    return;
                }
                Poll::Pending => self.blocked = true,
            }
        }
    }

    /// Polls the socket. The result is the size of a read, or `None` when a blocked write has
    /// completed.
    fn poll_socket(
        &mut self,
        stream: &mut Stream,
        task: &mut Context<'_>,
    ) -> Poll<Option<io::Result<usize>>> {
        let was_blocked = self.blocked;
        if was_blocked {
            self.flush(stream, task);
        }
        match poll_read_buf(Pin::new(stream), task, &mut self.input) {
            Poll::Pending if was_blocked && !self.blocked => Poll::Ready(None),
            read => read.map(Some),
        }
    }

    fn receive(&mut self, now: Instant) -> Result<(), Error> {
        let was_ready = self.client.status().ready;
        self.client.handle_input(&mut self.input, &mut self.messages, &mut self.output)?;
        let status = self.client.status();
        if !was_ready {
            self.shared.counts.setup_reads.add(1);
            match self.work {
                _ if !status.ready => {}
                Work::Reconnect => self.client.close(&mut self.output),
                _ => self.shared.counts.ready_connections.add(1),
            }
        }
        if let Work::Produce(producer) = &mut self.work {
            producer.handle_confirmed(status.confirmed)?;
        }
        match self.work {
            Work::Respond => self.stamps.extend(self.messages.iter().map(|message| message.stamp)),
            _ if self.messages.is_empty() => {}
            _ => self.shared.record(&self.messages, now)?,
        }
        self.messages.clear();
        Ok(())
    }
}

async fn sleep(wait: Wait) {
    if let Wait::Time(time) = wait {
        time::sleep_until(time.into()).await;
    }
}
