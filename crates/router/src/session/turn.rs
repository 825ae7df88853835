//! The turn loop, which drives the session of every socket, HTTP request and embedded client.

use std::task::{Context, Poll};

use ferrymq_jms::{Condition, Event, Refusal};
use ferrymq_store::LeaderLease;
use ferrymq_system::clock::Now;

use super::ClientSession;

/// A task yields its thread after this many turns in a row.
const MAX_TURNS: usize = 16;

/// The side of a client session that faces the client. [`run_turn`] calls these methods in the order
/// in which they are declared.
pub trait Frontend {
    /// Returns the session that is driven.
    fn session(&mut self) -> &mut ClientSession;

    /// Takes input from the client, and gives the session the resulting commands.
    fn read(&mut self, _task: &mut Context<'_>) {}

    /// Does any work that needs the commands of [`Self::read`] to have been carried out.
    fn after_flush(&mut self, _task: &mut Context<'_>) {}

    /// Returns how many bytes of deliveries the frontend can take now.
    fn room(&self) -> usize;

    /// Returns the session, and the buffer that receives its events.
    fn session_and_events(&mut self) -> (&mut ClientSession, &mut Vec<Event>);

    /// Turns the events into output. Nothing may reach the client yet.
    fn handle_events(&mut self) {}

    /// Returns whether there is anything for [`Self::write`] to pass on.
    fn has_output(&self) -> bool;

    /// Passes output on to the client. It is not called while another broker may be the leader.
    fn write(&mut self, task: &mut Context<'_>);

    /// Returns whether another turn follows, and when.
    fn end_turn(&mut self) -> TurnResult;

    /// Returns `Ready` when an idle frontend needs another turn, for example for a timer.
    fn poll_wake(&mut self, _task: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    /// Frees buffers before the task goes to sleep.
    fn shrink_buffers(&mut self) {}
}

/// How the turn loop goes on after a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TurnResult {
    /// Another turn follows at once.
    Busy,
    /// Another turn follows after other tasks have run.
    Yield,
    /// Another turn follows when the session or the frontend has something to do.
    Idle,
    /// The loop ends.
    Done,
}

/// Runs turns until the frontend is [done](TurnResult::Done).
///
/// # Errors
/// The frontend has output that can never be written, because another broker has taken over.
#[inline]
pub fn poll_turns(
    frontend: &mut impl Frontend,
    task: &mut Context<'_>,
) -> Poll<Result<(), Refusal>> {
    for _ in 0..MAX_TURNS {
        let is_output_held = !run_turn(frontend, task);
        if is_output_held && frontend.session().lease().is_some_and(LeaderLease::is_revoked) {
            return Poll::Ready(Err(
                Condition::ShuttingDown.because("the broker is no longer the active one")
            ));
        }
        match frontend.end_turn() {
            TurnResult::Busy => {}
            TurnResult::Yield => break,
            TurnResult::Done => return Poll::Ready(Ok(())),
            TurnResult::Idle => {
                let (has_room, recheck) =
                    (frontend.room() > 0, is_output_held.then_some(LeaderLease::RECHECK));
                if frontend.poll_wake(task).is_pending()
                    && frontend.session().poll_ready(has_room, recheck, task).is_pending()
                {
                    frontend.shrink_buffers();
                    frontend.session().shrink_buffers();
                    return Poll::Pending;
                }
            }
        }
    }
    task.waker().wake_by_ref();
    Poll::Pending
}

/// Runs one turn: reads, flushes the commands to the queues, collects events, and writes.
///
/// Returns false if output was held back because the leader lease does not hold. A broker that may
/// have been replaced must confirm and deliver nothing.
#[inline]
pub fn run_turn(frontend: &mut impl Frontend, task: &mut Context<'_>) -> bool {
    frontend.session().begin_turn(Now::read());
    frontend.read(task);
    frontend.session().flush();
    frontend.after_flush(task);
    let room = frontend.room();
    let (session, events) = frontend.session_and_events();
    session.collect(room, events);
    frontend.handle_events();
    let may_write =
        !frontend.has_output() || frontend.session().lease().is_none_or(LeaderLease::is_valid);
    if may_write {
        frontend.write(task);
    }
    frontend.session().encode_ahead();
    may_write
}
