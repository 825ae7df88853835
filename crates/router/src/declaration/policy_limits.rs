//! The limits that a policy puts on the settings of a user who may not manage the destination.

use ferrymq_jms::QueueSettings;

use crate::policy::Policy;

/// Describes the first limit of `policy` that `given` passes, as a phrase whose subject is the policy.
/// A user may set what the policy leaves unset, or tighten it. `names_other_dlq` tells whether
/// `given` has a dead-letter queue that is not the destination's own.
pub(super) fn exceeded(
    policy: &Policy,
    given: &QueueSettings,
    names_other_dlq: bool,
) -> Option<String> {
    let stated = policy.stated_settings();
    if policy.keeps_dead_letters {
        let names = given.clone().differing_from(&policy.to_settings()).names().join(", ");
        return (!names.is_empty()).then(|| format!("keeps dead letters, so it decides {names}"));
    } else if stated.overflow.zip(given.overflow).is_some_and(|(stated, given)| stated != given) {
        return Some("decides its overflow".into());
    } else if policy.expiry_queue.is_some() && (names_other_dlq || given.expires_after.is_some()) {
        let name = if names_other_dlq { "dead_letter_queue" } else { "expires_after" };
        return Some(format!("keeps expired messages, so it decides {name}"));
    }
    above("max_messages", stated.max_messages, given.max_messages)
        .or_else(|| above("max_bytes", stated.max_bytes, given.max_bytes))
        .or_else(|| above("message_ttl", stated.message_ttl, given.message_ttl))
        .or_else(|| above("max_failures", stated.max_failures, given.max_failures))
}

fn above<T: Ord + std::fmt::Debug>(
    name: &str,
    limit: Option<T>,
    given: Option<T>,
) -> Option<String> {
    let (limit, given) = limit.zip(given)?;
    (given > limit).then(|| format!("limits {name} to {limit:?}"))
}
