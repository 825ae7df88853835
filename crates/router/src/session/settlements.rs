//! The settlements that a session has gathered and not yet applied to their queues.

use std::ops::Range;

use ferrymq_jms::{ConsumerId, Enlistment, Outcome, RequestId, Tag};

/// One outcome for a range of one consumer's deliveries.
pub(super) struct Settlement {
    pub(super) consumer: ConsumerId,
    pub(super) tags: Range<Tag>,
    pub(super) outcome: Outcome,
    pub(super) enlistment: Option<Enlistment>,
    /// The id of the first request that the client made after this settlement.
    pub(super) next_request: RequestId,
}

#[derive(Default)]
pub(super) struct Settlements(Vec<Settlement>);

impl Settlements {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a settlement, which extends the previous one if their tags are adjacent.
    #[inline]
    pub(super) fn add(&mut self, next: Settlement) {
        match self.0.last_mut() {
            Some(last)
                if (last.consumer, last.enlistment, last.next_request)
                    == (next.consumer, next.enlistment, next.next_request)
                    && last.outcome == next.outcome
                    && (last.tags.start..=last.tags.end).contains(&next.tags.start) =>
            {
                last.tags.end = last.tags.end.max(next.tags.end);
            }
            _ => self.0.push(next),
        }
    }

    /// Adds the acknowledgement of deliveries that were written. It depends on no request.
    pub(super) fn add_written(&mut self, consumer: ConsumerId, tags: Range<Tag>) {
        let (outcome, next_request) = (Outcome::Accepted, RequestId(0));
        self.add(Settlement { consumer, tags, outcome, enlistment: None, next_request });
    }

    /// Removes the settlements that were made before the request `end`. Those that were made after a
    /// fatal refusal are dropped, and the others are returned.
    pub(super) fn take_before(
        &mut self,
        end: RequestId,
        fatal_refusal: Option<RequestId>,
    ) -> Vec<Settlement> {
        (self.0.extract_if(.., |settlement| settlement.next_request <= end))
            .filter(|settlement| fatal_refusal.is_none_or(|fatal| settlement.next_request <= fatal))
            .collect()
    }

    /// Returns the settlements that were made after a request, and outside any transaction.
    pub(super) fn unenlisted_after(
        &mut self,
        request: RequestId,
    ) -> impl Iterator<Item = &mut Settlement> {
        (self.0.iter_mut()).filter(move |settlement| {
            settlement.enlistment.is_none() && settlement.next_request > request
        })
    }

    pub(super) fn shrink_buffers(&mut self) {
        self.0 = Vec::new();
    }
}
