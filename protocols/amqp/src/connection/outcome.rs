//! Translates the outcomes that consumers send (section 3.4) into the router's.

use ferrymq_jms as jms;

use crate::codec::Outcome;

/// How many bytes of a consumer's reason for a rejection are kept with the dead letter.
const MAX_REASON_SIZE: usize = 1024;

/// Translates an AMQP outcome into the router's.
#[inline]
pub(super) fn router_outcome(outcome: &Outcome) -> jms::Outcome {
    match *outcome {
        Outcome::Accepted => jms::Outcome::Accepted,
        Outcome::Modified { undeliverable_here: true, delivery_failed: failed } => {
            jms::Outcome::Undeliverable { failed }
        }
        Outcome::Modified { delivery_failed: true, .. } => jms::Outcome::Failed,
        Outcome::Modified { .. } | Outcome::Released | Outcome::Declared(_) => {
            jms::Outcome::Released
        }
        Outcome::Rejected(ref error) => {
            let reason = error.as_ref().map(|error| {
                let text = error.to_string();
                text[..text.floor_char_boundary(MAX_REASON_SIZE)].into()
            });
            jms::Outcome::Rejected { reason }
        }
    }
}
