//! Drives one connection, whatever its protocol and transport. The turn loop is the router's
//! `poll_turns`, and `turn.rs` has this connection's part in each of its steps.

mod deadlines;
mod memory;
mod turn;

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{
    CloseReason, Condition, Connection, Context, Event, LoginRequest, LoginResult, Output, Phase,
    Refusal,
};
use ferrymq_net::{Stream, busy_poll};
use ferrymq_router::spool::{Admission, Progress, Spool};
use ferrymq_router::{ClientSession, ConnectionMemory, poll_turns};
use ferrymq_store::LeaderLease;
use ferrymq_system::clock::Now;
use tokio::time::{Instant, Sleep, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::input::Input;
use super::login::LoginHandler;
use super::slow_peer::SlowPeerWatch;
use turn::TurnState;

/// A blocked write does not pause reading until this many bytes of replies are waiting for the
/// peer.
const MAX_UNREAD_REPLIES: usize = 16 << 20;

/// How long deferred input waits. A task that only yielded would run many more times before its
/// thread looked at other sockets.
const DEFERRED_INPUT_PAUSE: Duration = Duration::from_millis(1);

/// When the broker stops, a connection reads this many more times before it closes.
const LAST_READS: usize = 16;

/// How long a connection may take to close once the broker is stopping.
const STOP_WAIT: Duration = Duration::from_secs(2);

pub(super) fn shutting_down() -> Refusal {
    Condition::ShuttingDown.because("the broker is shutting down")
}

pub(super) fn login_timeout(limit: Duration) -> Refusal {
    Condition::TimedOut.because(format!("no login within the limit of {limit:?}"))
}

/// Moves bytes between a stream and a protocol connection, and moves commands and events between
/// that connection and the router.
pub(super) struct Driver<'a> {
    stream: &'a mut Stream,
    connection: Box<dyn Connection>,
    session: ClientSession,
    input: Input,
    spool: Spool,
    output: Output,
    memory: ConnectionMemory,
    /// Whether the protocol has handled input or events since its state was last counted.
    has_state_changed: bool,
    slow_peer: SlowPeerWatch,
    events: Vec<Event>,
    /// A login request that awaits its result. Nothing is read in the meantime.
    login_request: Option<Box<LoginRequest>>,

    /// When the protocol goes on with input that it has deferred. Nothing is read until then.
    resume_input_at: Option<Instant>,

    /// Why nothing more can be read. Every complete frame before that point is still processed and
    /// answered.
    read_failure: Option<String>,
    /// Whether a write has failed. Reading continues, because a client may send and then close at
    /// once.
    write_failed: bool,
    close_reason: Option<CloseReason>,

    turn: TurnState,
    /// The time of this turn on the broker's clocks, which the session and the protocol use.
    router_time: Now,
    /// The time of this turn on Tokio's clock, which the connection's deadlines use.
    now: Instant,
    last_read: Instant,
    last_write: Instant,
    last_ping: Instant,
    login_deadline: Instant,
    /// How long a client has to log in.
    login_time: Duration,
    timer: Pin<Box<Sleep>>,
}

impl<'a> Driver<'a> {
    pub(super) fn new(
        stream: &'a mut Stream,
        connection: Box<dyn Connection>,
        session: ClientSession,
        spool: Spool,
        first_bytes: BytesMut,
        login_deadline: Instant,
        login_time: Duration,
    ) -> Self {
        busy_poll::watch(stream);
        let now = Instant::now();
        Self {
            output: stream.new_output(),
            stream,
            connection,
            session,
            input: Input::new(first_bytes),
            memory: spool.manager().connection_memory(),
            spool,
            has_state_changed: true,
            slow_peer: SlowPeerWatch::default(),
            events: Vec::new(),
            login_request: None,
            resume_input_at: None,
            read_failure: None,
            write_failed: false,
            turn: TurnState::default(),
            close_reason: None,
            router_time: Now::read(),
            now,
            last_read: now,
            last_write: now,
            last_ping: now,
            login_deadline,
            login_time,
            timer: Box::pin(sleep_until(login_deadline)),
        }
    }

    /// Sets the initial output, for an outbound connection, on which this broker sends first.
    pub(super) fn with_output(self, output: Output) -> Self {
        Self { output, ..self }
    }

    pub(super) fn id(&self) -> u64 {
        self.session.id()
    }

    /// Runs the connection until it closes, and returns why. An outbound connection has no
    /// `login_handler`.
    pub(super) async fn run(
        &mut self,
        login_handler: Option<Box<LoginHandler<'_>>>,
        stopping: &CancellationToken,
    ) -> CloseReason {
        self.handle_input();
        if let Some(login_handler) = login_handler {
            Box::pin(stopping.run_until_cancelled(self.log_in(login_handler))).await;
        }
        if stopping.run_until_cancelled(poll_fn(|task| self.poll(task))).await.is_none() {
            Box::pin(self.stop()).await;
        }
        let close_reason =
            self.close_reason.take().unwrap_or_else(|| CloseReason::Refused(shutting_down()));
        self.session.admit_pending_sends();
        self.session.close(close_reason.detach_reason(), false);
        self.session.record_link_end(&close_reason);
        match self.connection.phase() {
            // A send may be refused after its sender has disconnected, and then only the log can
            // report it.
            Phase::Closed(refused @ CloseReason::Refused(_)) => refused.clone(),
            _ => close_reason,
        }
    }

    async fn log_in(&mut self, mut login_handler: Box<LoginHandler<'_>>) {
        loop {
            poll_fn(|task| self.poll(task)).await;
            let Some(login_request) = self.login_request.take() else { return };
            let claim = self.connection.claim();
            let login = async {
                let result = login_handler.authenticate(*login_request, &mut self.session).await;
                let is_admitted = matches!(result, LoginResult::Admitted(_));
                let Some(claim) = claim.filter(|_| is_admitted) else { return result };
                self.session.claim(claim).await.map_or_else(LoginResult::Denied, |()| result)
            };
            let result = timeout_at(self.login_deadline, login).await;
            let result =
                result.unwrap_or_else(|_| LoginResult::Denied(login_timeout(self.login_time)));
            let is_challenge = matches!(result, LoginResult::Challenge(_));
            self.router_time = Now::read();
            let Self { connection, session, output, spool, .. } = self;
            let context =
                &mut Context { now: self.router_time.wall, broker: session, output, spool };
            connection.handle_login_result(context, result);
            self.handle_input();
            if !is_challenge {
                return;
            }
        }
    }

    async fn stop(&mut self) {
        if self.session.lease().is_some_and(LeaderLease::is_revoked) {
            return;
        }
        // Input that has already arrived is processed before the connection closes.
        for _ in 0..LAST_READS {
            poll_fn(|task| self.poll_spool(Admission::Forced, task)).await;
            self.session.admit_pending_sends();
            poll_fn(|task| Poll::Ready(self.read_socket(task))).await;
        }
        poll_fn(|task| self.poll_spool(Admission::Forced, task)).await;
        self.close(shutting_down());
        let ended = poll_fn(|task| {
            self.session.admit_pending_sends();
            self.poll(task)
        });
        let _ = timeout(STOP_WAIT, ended).await;
    }

    /// Runs turns until the connection has closed or has made a login request.
    fn poll(&mut self, task: &mut task::Context<'_>) -> Poll<()> {
        self.turn.bytes_moved = 0;
        self.output.prepare();
        // An error means that this broker has lost the leader lease, so the connection closes
        // without sending anything more.
        poll_turns(self, task).map(drop)
    }

    fn read_socket(&mut self, task: &mut task::Context<'_>) -> usize {
        if !self.is_reading() || self.login_request.is_some() {
            return 0;
        }
        if let Some(resume) = self.resume_input_at {
            self.last_read = self.now;
            if resume <= self.now && !self.is_congested() {
                self.handle_input();
            }
            return 0;
        }
        let Some(size) = self.read_size() else {
            // The broker has paused reading, so this time must not count as silence from the peer.
            self.last_read = self.now;
            return 0;
        };
        match self.input.poll_read(self.stream, size, self.memory.memory(), task) {
            Poll::Ready(Ok(0)) => {
                let suffix =
                    if self.input.bytes.is_empty() { "" } else { " in the middle of a frame" };
                self.read_failure = Some(format!("the client closed its socket{suffix}"));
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

    /// Returns how many bytes to read now, unless reading is paused.
    fn read_size(&mut self) -> Option<usize> {
        if self.is_congested() {
            self.memory.leave_line();
            return None;
        }
        let wanted = Input::buffer_size(self.memory.memory());
        self.memory.read_size(wanted, self.input.bytes.len(), self.session.waiting_size())
    }

    fn handle_input(&mut self) {
        self.session.begin_turn(self.router_time);
        self.session.set_input(&self.input.bytes, self.input.permit());
        let Self { connection, session, output, input, spool, .. } = self;
        let context = &mut Context { now: self.router_time.wall, broker: session, output, spool };
        connection.handle_input(context, &mut input.bytes);
        session.set_input(&[], None);
        input.release();
        self.has_state_changed = true;
        self.resume_input_at =
            connection.has_deferred_input().then(|| Instant::now() + DEFERRED_INPUT_PAUSE);
        if let Some(login_request) = connection.poll_login() {
            self.login_request = Some(login_request.into());
        }
    }

    /// Passes each large message that the spool has completed to the protocol.
    fn poll_spool(&mut self, admission: Admission, task: &mut task::Context<'_>) -> Poll<()> {
        while let Progress::Ready(reserved) =
            ready!(self.spool.poll_progress(self.now, admission, task))
        {
            self.session.set_reserved(reserved);
            self.handle_input();
            // If the protocol refused the message, what was reserved for it is released here.
            self.session.set_reserved(None);
            self.session.flush();
        }
        Poll::Ready(())
    }

    /// Encodes the router's events as frames, and closes the client session if the connection is
    /// over.
    fn encode_events(&mut self) {
        if !self.events.is_empty() {
            let Self { connection, session, output, events, spool, .. } = self;
            let context =
                &mut Context { now: self.router_time.wall, broker: session, output, spool };
            connection.handle_events(context, events.drain(..));
            self.has_state_changed = true;
            self.session.flush();
        }
        if self.close_reason.is_none() {
            match (self.connection.phase(), &self.read_failure) {
                (Phase::Closed(close_reason), _) => self.end(close_reason.clone()),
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
                self.settle_written();
                return count;
            }
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::InvalidData => {
                self.abort_writing(CloseReason::Lost(format!("cannot write: {error}")))
            }
            Poll::Ready(Err(_)) => (self.write_failed, self.output) = (true, Output::default()),
            Poll::Pending if let count @ 1.. = self.stream.take_progress() => {
                self.last_write = self.now;
                self.slow_peer.record_progress(count);
            }
            Poll::Pending => {}
        }
        0
    }

    /// Acknowledges the deliveries that count as consumed once they are written.
    fn settle_written(&mut self) {
        let mut has_settled = false;
        while let Some((consumer, tags)) = self.output.pop_written() {
            self.session.settle_written(consumer, tags);
            has_settled = true;
        }
        if has_settled {
            self.session.flush();
        }
    }

    /// Closes the connection and drops its output, although the socket is healthy.
    fn abort_writing(&mut self, close_reason: CloseReason) {
        (self.write_failed, self.output) = (true, Output::default());
        if self.close_reason.is_none() {
            self.end(close_reason);
        }
    }

    /// Tells the protocol to close the connection, and to send `reason` to the peer.
    fn close(&mut self, reason: Refusal) {
        let Self { connection, session, output, spool, .. } = self;
        connection.close(
            &mut Context { now: self.router_time.wall, broker: session, output, spool },
            reason,
        );
        self.session.flush();
    }

    /// Closes the client session and records why. Pending output is still written.
    fn end(&mut self, close_reason: CloseReason) {
        self.session.close(close_reason.detach_reason(), true);
        self.spool.clear();
        self.memory.leave_line();
        self.last_write = self.now;
        self.close_reason = Some(close_reason);
    }

    fn is_reading(&self) -> bool {
        self.read_failure.is_none()
            && self.close_reason.is_none()
            && matches!(self.connection.phase(), Phase::Greeting | Phase::Open)
    }

    /// Returns whether back-pressure has paused reading.
    fn is_paused(&self) -> bool {
        self.is_congested() || self.memory.is_in_line()
    }

    /// Returns whether earlier input must be dealt with before more is read.
    fn is_congested(&self) -> bool {
        let unread = self.output.buffered();
        self.session.is_congested()
            || self.spool.is_paused()
            || unread > MAX_UNREAD_REPLIES
            || (unread > ConnectionMemory::UNCOUNTED && self.memory.is_overdrawn())
    }

    fn is_finished(&self) -> bool {
        self.close_reason.is_some() && self.session.has_answered_all() && !self.is_sending()
    }

    fn is_sending(&self) -> bool {
        !self.write_failed && (self.output.has_remaining() || self.stream.is_sending())
    }
}
