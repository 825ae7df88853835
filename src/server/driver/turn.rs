//! What a socket connection does in each step of the router's turn loop.

use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Buf;
use ferrymq_jms::Event;
use ferrymq_router::spool::Admission;
use ferrymq_router::{ClientSession, Frontend, TurnResult};
use tokio::time::Instant;

use super::Driver;

/// Deliveries are collected while less than this many bytes are unwritten.
const WRITE_SIZE: usize = 512 << 10;

/// A connection yields its thread after reading and writing this many bytes. A yield wakes another
/// thread, so yielding more often would cost too much.
const YIELD_AFTER_BYTES: usize = 128 << 10;

/// Write coalescing: within [`COALESCE_GAP`] of its last write, a connection with less than this much
/// output yields once. When many producers each send a little, one write then carries it all.
const COALESCE_SIZE: usize = 16 << 10;
const COALESCE_GAP: Duration = Duration::from_micros(30);

/// How soon a connection looks for deliveries again while memory is overdrawn.
const OVERDRAWN_RECHECK: Duration = Duration::from_millis(50);

/// The state that the steps of one turn share.
#[derive(Default)]
pub(super) struct TurnState {
    /// The bytes read and written in earlier turns since the task was last polled.
    pub(super) bytes_moved: usize,
    read: usize,
    written: usize,
    /// Whether reading was paused, and whether the connection was closing, when the turn began.
    paused_and_closing_at_start: (bool, bool),
    /// Whether output was already waiting before this turn's events were encoded.
    was_sending: bool,
    /// Whether this turn puts off its write. See [`COALESCE_SIZE`].
    is_coalescing: bool,
    /// How many bytes of deliveries the output may have in this turn.
    write_size: usize,
    /// Whether the turn has changed the connection after its last step.
    pub(super) must_repeat: bool,
    /// The connection's next heart-beat, time-out or other deadline.
    deadline: Option<Instant>,
}

impl Frontend for Driver<'_> {
    fn session(&mut self) -> &mut ClientSession {
        &mut self.session
    }

    fn read(&mut self, task: &mut Context<'_>) {
        (self.now, self.router_time) = (Instant::now(), self.session.now());
        let paused_and_closing_at_start = (self.is_paused(), self.close_reason.is_some());
        if let Some(reason) = self.session.close_request().filter(|_| self.is_reading()) {
            self.close(reason.clone());
        }
        let was_deferred = self.resume_input_at.is_some();
        let read = self.read_socket(task);
        self.turn = TurnState {
            // Once the deferred input has been handled, the socket must be polled again.
            must_repeat: was_deferred && self.resume_input_at.is_none(),
            bytes_moved: self.turn.bytes_moved,
            read,
            paused_and_closing_at_start,
            ..TurnState::default()
        };
    }

    fn after_flush(&mut self, task: &mut Context<'_>) {
        let has_waiting_sends = self.session.retry_in().is_some();
        let admission =
            if has_waiting_sends { Admission::AfterEarlierSends } else { Admission::WithinBudget };
        // The turn goes on while the spool is busy. The spool wakes the task when it has finished.
        let _ = self.poll_spool(admission, task);
        self.turn.deadline = self.run_deadlines();
        if let Some(resume) =
            self.resume_input_at.filter(|_| self.is_reading() && !self.is_congested())
        {
            self.wake_by(resume);
        }
        self.turn.was_sending = self.is_sending();
        self.turn.write_size = self.memory.write_size(WRITE_SIZE, self.output.remaining());
        if self.turn.write_size == 0 {
            self.wake_by(self.now + OVERDRAWN_RECHECK);
        }
    }

    fn room(&self) -> usize {
        let wants_deliveries =
            self.is_reading() && !self.write_failed && !self.stream.has_spilled();
        if wants_deliveries {
            self.turn.write_size.saturating_sub(self.output.remaining())
        } else {
            0
        }
    }

    fn session_and_events(&mut self) -> (&mut ClientSession, &mut Vec<Event>) {
        (&mut self.session, &mut self.events)
    }

    fn handle_events(&mut self) {
        self.encode_events();
    }

    fn has_output(&self) -> bool {
        self.is_sending()
    }

    fn write(&mut self, task: &mut Context<'_>) {
        self.turn.is_coalescing = self.turn.read + self.turn.bytes_moved == 0
            && !self.turn.was_sending
            && self.is_sending()
            && self.output.remaining() < COALESCE_SIZE
            && self.now - self.last_write < COALESCE_GAP;
        if !self.turn.is_coalescing {
            self.turn.written = self.write_socket(task);
        }
    }

    fn end_turn(&mut self) -> TurnResult {
        if self.turn.is_coalescing {
            return TurnResult::Yield;
        }
        let bytes_moved = self.turn.read + self.turn.written;
        self.account_for_memory(self.turn.read, self.turn.written)
            .inspect(|next_check| self.wake_by(*next_check));
        self.turn.bytes_moved += bytes_moved;
        if self.is_finished() || (self.login_request.is_some() && self.close_reason.is_none()) {
            TurnResult::Done
        } else if self.turn.bytes_moved >= YIELD_AFTER_BYTES {
            TurnResult::Yield
        } else if bytes_moved == 0
            && !self.turn.must_repeat
            && self.turn.paused_and_closing_at_start
                == (self.is_paused(), self.close_reason.is_some())
        {
            TurnResult::Idle
        } else {
            // After a change of state, another turn must poll for a read or set a deadline.
            TurnResult::Busy
        }
    }

    fn poll_wake(&mut self, task: &mut Context<'_>) -> Poll<()> {
        if let Some(deadline) = self.turn.deadline {
            // A timer that fires early costs one turn. Moving it after each read would cost more.
            if self.timer.is_elapsed() || deadline < self.timer.deadline() {
                self.timer.as_mut().reset(deadline);
            }
            if self.timer.as_mut().poll(task).is_ready() {
                return Poll::Ready(());
            }
        }
        if self.memory.poll_granted(task.waker()).is_ready() {
            Poll::Ready(())
        } else if self.is_reading() {
            self.session.poll_close_request(task.waker())
        } else {
            Poll::Pending
        }
    }

    fn shrink_buffers(&mut self) {
        self.output.release();
        self.input.shrink(self.memory.memory());
        self.events = Vec::new();
        if self.is_sending() {
            self.memory.set_output_size(self.output.heap_size() + self.stream.buffered_size());
        }
    }
}

impl Driver<'_> {
    fn wake_by(&mut self, deadline: Instant) {
        self.turn.deadline = Some(self.turn.deadline.map_or(deadline, |other| other.min(deadline)));
    }
}
