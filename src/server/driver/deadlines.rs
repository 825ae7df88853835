//! A connection's heart-beats and time-outs, which share one timer.

use std::time::Duration;

use ferrymq_jms::{CloseReason, Condition, Context, Phase};
use tokio::time::Instant;

use super::{Driver, login_timeout};

/// How long a closing connection waits for a peer that is not reading its last frames.
const LAST_WRITE_WAIT: Duration = Duration::from_secs(5);

impl Driver<'_> {
    /// Acts on the deadlines that have passed, and returns the next deadline.
    pub(super) fn run_deadlines(&mut self) -> Option<Instant> {
        let (now, heartbeats) = (self.now, self.connection.heartbeats());
        let mut next = self.run_protocol_timers().into_iter().chain(self.spool.deadline()).min();
        let mut has_passed = |deadline: Option<Instant>| match deadline {
            Some(due) if due > now => {
                next = Some(next.map_or(due, |other| other.min(due)));
                false
            }
            other => other.is_some(),
        };
        let after = |start: Instant, wait: Option<Duration>| start.checked_add(wait?);
        if self.close_reason.is_some() {
            let blocked = self.is_sending().then_some(LAST_WRITE_WAIT);
            self.write_failed |= has_passed(after(self.last_write, blocked));
        } else if self.connection.phase() == Phase::Greeting {
            if has_passed(Some(self.login_deadline)) {
                self.close(login_timeout(self.login_time));
            }
        } else if self.is_reading() && has_passed(after(self.last_read, heartbeats.expect_within)) {
            let silence = now - self.last_read;
            let cause = format!("no heart-beat from the client for {} ms", silence.as_millis());
            self.end(CloseReason::Lost(cause.clone()));
            self.close(Condition::TimedOut.because(cause));
        } else {
            if !self.is_sending() && has_passed(after(self.last_write, heartbeats.send_within)) {
                self.connection.heart_beat(&mut self.output);
            }
            // A ping goes out after three fifths of the allowed silence, by which time a heart-beat
            // is late.
            let ping_after = heartbeats.expect_within.map(|allowed| allowed * 3 / 5);
            if self.stream.can_ping()
                && has_passed(after(self.last_read.max(self.last_ping), ping_after))
            {
                self.stream.ping();
                self.last_ping = now;
            }
        }
        next
    }

    fn run_protocol_timers(&mut self) -> Option<Instant> {
        let Self { connection, session, output, spool, .. } = self;
        let context = &mut Context { now: self.router_time.wall, broker: session, output, spool };
        connection.handle_timers(context, self.now.into_std()).map(Instant::from_std)
    }
}
