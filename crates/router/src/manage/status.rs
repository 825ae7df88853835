//! Sums up the state of a queue in one word.

use ferrymq_system::clock::Now;

use super::figures::Figures;
use crate::queue::Symptoms;

/// A queue is overdue once its oldest message is older than this.
const OVERDUE_AFTER_MS: i64 = 10_000;

/// The state of a queue or subscription. The states that need attention come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QueueStatus {
    /// It has reached a limit, and refuses sends.
    Full,
    /// It is overdue, and its consumers have stopped acknowledging.
    Stalled,
    /// It has messages that are due, and no consumer.
    NoConsumer,
    /// An operator has paused it.
    Paused,
    /// It is overdue, although its consumers acknowledge messages.
    Behind,
    /// A message waits for a retry.
    Retrying,
    /// It is a dead-letter queue with messages.
    DeadLetters,
    /// Its consumers keep up.
    Flowing,
    /// It has consumers and recent messages, and nothing has been acknowledged lately.
    Waiting,
    /// All of its messages wait for their delivery time.
    Delayed,
    /// It has no messages.
    Empty,
    /// It holds a topic's retained messages.
    Retained,
}

/// What a queue's status is derived from.
#[derive(Clone, Copy, Default)]
pub(super) struct StatusInputs {
    pub(super) symptoms: Symptoms,
    pub(super) is_paused: bool,
    pub(super) holds_dead_letters: bool,
    pub(super) is_retention: bool,
}

impl QueueStatus {
    /// Returns the status as the API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Stalled => "stalled",
            Self::NoConsumer => "no_consumer",
            Self::Paused => "paused",
            Self::Behind => "behind",
            Self::Retrying => "retrying",
            Self::DeadLetters => "dead_letters",
            Self::Flowing => "flowing",
            Self::Waiting => "waiting",
            Self::Delayed => "delayed",
            Self::Empty => "empty",
            Self::Retained => "retained",
        }
    }

    /// Returns how urgent the status is for a queue with messages, unless it needs no attention.
    /// Zero is the most urgent.
    pub(super) fn urgency(self) -> Option<u8> {
        match self {
            Self::Full => Some(0),
            Self::Stalled | Self::NoConsumer | Self::Paused => Some(1),
            Self::Behind | Self::Retrying => Some(2),
            Self::DeadLetters => Some(3),
            Self::Flowing | Self::Waiting | Self::Delayed | Self::Empty | Self::Retained => None,
        }
    }
}

impl StatusInputs {
    pub(super) fn status(&self, figures: &Figures, now: Now) -> QueueStatus {
        let Symptoms { is_full, has_retries, has_blocked_dead_letters, stops_at } = self.symptoms;
        let is_moving = stops_at.is_some_and(|stop| now.monotonic < stop);
        let is_due = figures.ready + figures.unacknowledged > 0;
        // A message whose arrival has not been read from disk may be of any age.
        let is_overdue = (figures.oldest_arrived)
            .is_none_or(|arrived| now.wall.millis() - arrived > OVERDUE_AFTER_MS);
        match figures.messages {
            _ if self.is_retention => QueueStatus::Retained,
            _ if self.is_paused => QueueStatus::Paused,
            0 if figures.rates.acknowledged > 0.0 => QueueStatus::Flowing,
            0 => QueueStatus::Empty,
            _ if is_full => QueueStatus::Full,
            _ if self.holds_dead_letters => QueueStatus::DeadLetters,
            _ if has_blocked_dead_letters => QueueStatus::Stalled,
            // A client that polls has no consumer between its requests, but acknowledges.
            _ if (is_due || has_retries) && figures.consumers == 0 && !is_moving => {
                QueueStatus::NoConsumer
            }
            _ if is_due && is_overdue && !is_moving => QueueStatus::Stalled,
            _ if has_retries => QueueStatus::Retrying,
            _ if !is_due => QueueStatus::Delayed,
            _ if is_overdue => QueueStatus::Behind,
            _ if is_moving => QueueStatus::Flowing,
            _ => QueueStatus::Waiting,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn status(age_ms: Option<i64>, consumers: usize, stops_in_secs: Option<u64>) -> QueueStatus {
        let now = Now::read();
        let oldest_arrived = age_ms.map(|age| now.wall.millis() - age);
        let figures =
            Figures { messages: 5, ready: 5, consumers, oldest_arrived, ..Figures::default() };
        let stops_at = stops_in_secs.map(|secs| now.monotonic + Duration::from_secs(secs));
        let symptoms = Symptoms { stops_at, ..Symptoms::default() };
        StatusInputs { symptoms, ..StatusInputs::default() }.status(&figures, now)
    }

    #[test]
    fn only_a_queue_whose_consumers_have_stopped_is_stalled() {
        assert_eq!(status(Some(60_000), 1, Some(7)), QueueStatus::Behind);
        assert_eq!(status(Some(60_000), 1, Some(0)), QueueStatus::Stalled);
        assert_eq!(status(Some(60_000), 1, None), QueueStatus::Stalled);
        assert_eq!(status(Some(1000), 1, None), QueueStatus::Waiting);
        assert_eq!(status(Some(1000), 0, None), QueueStatus::NoConsumer);
        assert_eq!(status(Some(1000), 0, Some(7)), QueueStatus::Flowing);
    }

    #[test]
    fn a_message_of_unknown_age_is_not_taken_for_a_new_one() {
        assert_eq!(status(None, 1, None), QueueStatus::Stalled);
    }
}
