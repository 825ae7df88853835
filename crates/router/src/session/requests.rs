//! Numbers a session's requests, and answers them in order once their effects are durable.

use std::collections::VecDeque;

use ferrymq_jms::{Condition, Event, Refusal, RequestId};
use ferrymq_store::Position;

#[derive(Default)]
pub(super) struct Requests {
    next_id: u64,
    /// Every request with a lower id has an answer, in `answers` or already collected.
    first_unanswered: u64,
    /// The refusals since the last flush, in order of request id.
    refusals: Vec<(RequestId, Refusal)>,
    /// Confirmations and refusals in order, each with the journal position that it waits for.
    answers: VecDeque<(Position, Event)>,
    are_refusals_fatal: bool,
    /// The first fatal refusal. No later command takes effect.
    fatal_refusal: Option<RequestId>,
    /// Requests with a lower id were followed by an acknowledgement.
    followed_by_ack: u64,
}

impl Requests {
    #[inline]
    pub(super) fn issue_id(&mut self) -> RequestId {
        self.next_id += 1;
        RequestId(self.next_id - 1)
    }

    /// Returns the id that the next request will get.
    #[inline]
    pub(super) fn next_id(&self) -> RequestId {
        RequestId(self.next_id)
    }

    /// Implements [`ferrymq_jms::Broker::make_refusals_fatal`].
    pub(super) fn make_refusals_fatal(&mut self) {
        self.are_refusals_fatal = true;
    }

    #[inline]
    pub(super) fn are_refusals_fatal(&self) -> bool {
        self.are_refusals_fatal
    }

    #[inline]
    pub(super) fn fatal_refusal(&self) -> Option<RequestId> {
        self.fatal_refusal
    }

    /// Records that the client has settled a delivery after all requests so far.
    #[inline]
    pub(super) fn record_ack(&mut self) {
        self.followed_by_ack = self.next_id;
    }

    /// Returns whether an acknowledgement waits for this request. That acknowledgement may be the only
    /// thing that can make room for the request.
    pub(super) fn blocks_ack(&self, id: RequestId) -> bool {
        self.are_refusals_fatal && id.0 < self.followed_by_ack
    }

    pub(super) fn refuse(&mut self, id: RequestId, refusal: Refusal) {
        if self.are_refusals_fatal && refusal.condition != Condition::Gone {
            self.fatal_refusal.get_or_insert(id);
        }
        self.refuse_and_continue(id, refusal);
    }

    /// Refuses a request without affecting later ones, even if refusals are fatal.
    pub(super) fn refuse_and_continue(&mut self, id: RequestId, refusal: Refusal) {
        self.refusals.push((id, refusal));
    }

    /// Returns how many refusals have yet to be answered.
    #[inline]
    pub(super) fn refusal_count(&self) -> usize {
        self.refusals.len()
    }

    /// Queues the answers to all requests before `first_waiting`. They are released once the journal
    /// has reached `position`.
    #[inline]
    pub(super) fn answer_up_to(&mut self, first_waiting: Option<RequestId>, position: Position) {
        for (id, refusal) in std::mem::take(&mut self.refusals) {
            self.confirm_below(id, position);
            self.answers.push_back((position, Event::Refused(id, refusal)));
        }
        self.confirm_below(first_waiting.unwrap_or(self.next_id()), position);
    }

    /// Moves the answers that wait for no more than the position `durable` to `events`.
    #[inline]
    pub(super) fn take_answers(&mut self, durable: Position, events: &mut Vec<Event>) {
        while let Some((_, answer)) =
            self.answers.pop_front_if(|(position, _)| *position <= durable)
        {
            events.push(answer);
        }
    }

    /// Returns the journal position that the next answer waits for.
    #[inline]
    pub(super) fn next_answer_at(&self) -> Option<Position> {
        self.answers.front().map(|(position, _)| *position)
    }

    /// Queues a confirmation of all requests below `end`. Confirmations are cumulative, so it
    /// replaces an earlier one that waits for the same position.
    fn confirm_below(&mut self, RequestId(end): RequestId, position: Position) {
        if self.first_unanswered < end {
            self.answers.pop_back_if(|(at, answer)| {
                *at == position && matches!(answer, Event::Confirmed(_))
            });
            self.answers.push_back((position, Event::Confirmed(RequestId(end - 1))));
            self.first_unanswered = end;
        }
    }
}
