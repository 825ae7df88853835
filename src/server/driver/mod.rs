//! The one loop that drives a connection, whatever its protocol and transport.

mod deadlines;
mod turn;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{
    CloseReason, Condition, Connection, Context, Event, LoginRequest, LoginResult, Output, Phase,
    Refusal,
};
use tokio::time::{Instant, Sleep, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::input::Input;
use super::login::Login;
use ferrymq_net::Stream;
use ferrymq_router::spool::{Admission, Progress, Spool};
use ferrymq_router::{ClientSession, poll_turns};
use ferrymq_store::LeaderLease;
use ferrymq_system::clock::Now;
use turn::TurnState;

/// A blocked write never stops reading, unless the peer has left this much of our answers unread.
const MAX_UNREAD_ANSWERS: usize = 16 << 20;

/// When the broker stops, a connection reads this many more times before it closes.
const LAST_READS: usize = 16;

/// How long a connection may take to end once the broker is stopping.
const STOP_WAIT: Duration = Duration::from_secs(2);

pub(super) fn shutting_down() -> Refusal {
    Condition::ShuttingDown.because("the broker is shutting down")
}

pub(super) fn login_timeout(limit: Duration) -> Refusal {
    Condition::TimedOut.because(format!("no login within the limit of {limit:?}"))
}

/// Moves bytes between a stream and a protocol, and commands and events between that and the router.
pub(super) struct Driver<'a> {
    stream: &'a mut Stream,
    connection: Box<dyn Connection>,
    client: ClientSession,
    input: Input,
    spool: Spool,
    output: Output,
    /// Where the first large message in the output ends, and when to look at it again.
    half_sent: Option<(u64, Instant)>,
    events: Vec<Event>,
    /// A login that awaits its verdict. Nothing is read meanwhile.
    attempt: Option<Box<LoginRequest>>,

    /// Why no more can be read. Every whole frame before that is still processed and answered.
    read_failure: Option<String>,
    /// Reading goes on after a failed write, since a client may send and close at once.
    write_failed: bool,
    ending: Option<CloseReason>,

    turn: TurnState,
    router_time: Now,
    now: Instant,
    last_read: Instant,
    last_write: Instant,
    last_ping: Instant,
    login_by: Instant,
    login_time: Duration,
    timer: Pin<Box<Sleep>>,
}

impl<'a> Driver<'a> {
    pub(super) fn new(
        stream: &'a mut Stream,
        connection: Box<dyn Connection>,
        client: ClientSession,
        spool: Spool,
        greeting: BytesMut,
        login_by: Instant,
        login_time: Duration,
    ) -> Self {
        let now = Instant::now();
        Self {
            output: stream.new_output(),
            stream,
            connection,
            client,
            input: Input { bytes: greeting },
            spool,
            half_sent: None,
            events: Vec::new(),
            attempt: None,
            read_failure: None,
            write_failed: false,
            turn: TurnState::default(),
            ending: None,
            router_time: Now::read(),
            now,
            last_read: now,
            last_write: now,
            last_ping: now,
            login_by,
            login_time,
            timer: Box::pin(sleep_until(login_by)),
        }
    }

    /// For a connection that speaks first.
    pub(super) fn with_output(self, output: Output) -> Self {
        Self { output, ..self }
    }

    pub(super) fn id(&self) -> u64 {
        self.client.id()
    }

    /// A connection that we dialled has no `entrance` to pass.
    pub(super) async fn run(
        &mut self,
        entrance: Option<Box<Login<'_>>>,
        stopping: &CancellationToken,
    ) -> CloseReason {
        self.handle_input();
        if let Some(entrance) = entrance {
            Box::pin(stopping.run_until_cancelled(self.log_in(entrance))).await;
        }
        if stopping.run_until_cancelled(poll_fn(|task| self.poll(task))).await.is_none() {
            Box::pin(self.stop()).await;
        }
        let ending = self.ending.take().unwrap_or_else(|| CloseReason::Refused(shutting_down()));
        self.client.admit_pending_sends();
        self.client.close(ending.detach_reason(), false);
        match self.connection.phase() {
            // A send may be refused after its sender has gone, and then only the log can tell.
            Phase::Closed(refused @ CloseReason::Refused(_)) => refused.clone(),
            _ => ending,
        }
    }

    async fn log_in(&mut self, mut entrance: Box<Login<'_>>) {
        loop {
            poll_fn(|task| self.poll(task)).await;
            let Some(attempt) = self.attempt.take() else { return };
            let verdict =
                timeout_at(self.login_by, entrance.authenticate(*attempt, &mut self.client)).await;
            let verdict =
                verdict.unwrap_or_else(|_| LoginResult::Denied(login_timeout(self.login_time)));
            let goes_on = matches!(verdict, LoginResult::Challenge(_));
            self.router_time = Now::read();
            let Self { connection, client, output, spool, .. } = self;
            let context =
                &mut Context { now: self.router_time.wall, broker: client, output, spool };
            connection.handle_login_result(context, verdict);
            self.handle_input();
            if !goes_on {
                return;
            }
        }
    }

    async fn stop(&mut self) {
        if self.client.lease().is_some_and(LeaderLease::is_revoked) {
            return;
        }
        // What has already reached us is processed first.
        for _ in 0..LAST_READS {
            poll_fn(|task| self.poll_spool(Admission::Forced, task)).await;
            self.client.admit_pending_sends();
            poll_fn(|task| Poll::Ready(self.read_socket(task))).await;
        }
        poll_fn(|task| self.poll_spool(Admission::Forced, task)).await;
        self.close(shutting_down());
        let ended = poll_fn(|task| {
            self.client.admit_pending_sends();
            self.poll(task)
        });
        let _ = timeout(STOP_WAIT, ended).await;
    }

    /// Runs turns until the connection has ended, or has made a login request.
    fn poll(&mut self, task: &mut task::Context<'_>) -> Poll<()> {
        self.turn.moved = 0;
        self.output.prepare();
        // An error means that this broker has been replaced, so the connection ends without a word.
        poll_turns(self, task).map(drop)
    }

    fn read_socket(&mut self, task: &mut task::Context<'_>) -> usize {
        if !self.is_listening() || self.attempt.is_some() {
            return 0;
        } else if self.is_paused() {
            // It is we who are not listening, so the peer cannot be called silent.
            self.last_read = self.now;
            return 0;
        }
        match self.input.poll_read(self.stream, task) {
            Poll::Ready(Ok(0)) => {
                let cut =
                    if self.input.bytes.is_empty() { "" } else { " in the middle of a frame" };
                self.read_failure = Some(format!("the client closed its socket{cut}"));
            }
            Poll::Ready(Ok(count)) => {
                self.last_read = self.now;
                self.handle_input();
                return count;
            }
            Poll::Ready(Err(error)) => self.read_failure = Some(format!("cannot read: {error}")),
            Poll::Pending if self.stream.take_pong() => self.last_read = self.now,
            Poll::Pending => {}
        }
        0
    }

    fn handle_input(&mut self) {
        self.client.begin_turn(self.router_time, self.input.bytes.len());
        let Self { connection, client, output, input, spool, .. } = self;
        let context = &mut Context { now: self.router_time.wall, broker: client, output, spool };
        connection.handle_input(context, &mut input.bytes);
        input.release();
        if let Some(attempt) = connection.poll_login() {
            self.attempt = Some(attempt.into());
        }
    }

    /// Lets the protocol have each large message that is ready for it.
    fn poll_spool(&mut self, admission: Admission, task: &mut task::Context<'_>) -> Poll<()> {
        while let Progress::Ready(permit) = ready!(self.spool.poll_tend(self.now, admission, task))
        {
            self.client.set_reserved_memory(permit);
            self.handle_input();
            // A message that its protocol has refused never claims its charge.
            self.client.set_reserved_memory(None);
            self.client.flush();
        }
        Poll::Ready(())
    }

    /// Turns the router's events into frames, and ends the session if the connection is over.
    fn encode_events(&mut self) {
        if !self.events.is_empty() {
            let Self { connection, client, output, events, spool, .. } = self;
            let context =
                &mut Context { now: self.router_time.wall, broker: client, output, spool };
            connection.handle_events(context, events.drain(..));
            self.client.flush();
        }
        if self.ending.is_none() {
            match (self.connection.phase(), &self.read_failure) {
                (Phase::Closed(ending), _) => self.end(ending.clone()),
                (Phase::Greeting | Phase::Open, Some(cause)) => {
                    self.end(CloseReason::Lost(cause.clone()))
                }
                _ => {}
            }
        }
    }

    fn write_socket(&mut self, task: &mut task::Context<'_>) -> usize {
        if self.write_failed {
            self.output = Output::default();
        }
        if !self.is_sending() {
            return 0;
        }
        match self.stream.poll_send(task, &mut self.output) {
            Poll::Ready(Ok(count)) => {
                self.last_write = if count > 0 { self.now } else { self.last_write };
                while let Some((consumer, tags)) = self.output.pop_written() {
                    self.client.settle_written(consumer, tags);
                }
                self.client.flush();
                return count;
            }
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::InvalidData => {
                self.cut_off(&error)
            }
            Poll::Ready(Err(_)) => (self.write_failed, self.output) = (true, Output::default()),
            Poll::Pending if self.stream.take_progress() => self.last_write = self.now,
            Poll::Pending => {}
        }
        0
    }

    /// Gives up writing to a socket that is sound, so that no read would fail and end it.
    fn cut_off(&mut self, why: &io::Error) {
        (self.write_failed, self.output) = (true, Output::default());
        if self.ending.is_none() {
            self.end(CloseReason::Lost(format!("cannot write: {why}")));
        }
    }

    fn close(&mut self, reason: Refusal) {
        let Self { connection, client, output, spool, .. } = self;
        connection.close(
            &mut Context { now: self.router_time.wall, broker: client, output, spool },
            reason,
        );
        self.client.flush();
    }

    fn end(&mut self, ending: CloseReason) {
        self.client.close(ending.detach_reason(), true);
        self.spool.clear();
        self.last_write = self.now;
        self.ending = Some(ending);
    }

    fn is_listening(&self) -> bool {
        self.read_failure.is_none()
            && self.ending.is_none()
            && matches!(self.connection.phase(), Phase::Greeting | Phase::Open)
    }

    fn is_paused(&self) -> bool {
        self.client.is_congested()
            || self.spool.is_paused()
            || self.output.buffered() > MAX_UNREAD_ANSWERS
    }

    fn is_finished(&self) -> bool {
        self.ending.is_some() && self.client.is_settled() && !self.is_sending()
    }

    fn is_sending(&self) -> bool {
        !self.write_failed && (self.output.has_remaining() || self.stream.is_sending())
    }
}
