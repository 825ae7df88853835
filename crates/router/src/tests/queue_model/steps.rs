//! Generates the random steps of the model.

use ferrymq_jms::Overflow;

use super::*;

pub(super) fn step() -> impl Strategy<Value = Step> {
    let outcome = prop::sample::select(vec![
        Outcome::Accepted,
        Outcome::Accepted,
        Outcome::Released,
        Outcome::Failed,
        Outcome::Failed,
        Outcome::Undeliverable { failed: true },
        Outcome::Rejected { reason: None },
    ]);
    let detach_reason =
        prop::sample::select(vec![DetachReason::Clean, DetachReason::Unsure, DetachReason::Lost]);
    let rarely = || prop::bool::weighted(0.2);
    let millis = || prop::option::weighted(0.15, 1..400u64);
    let options = (rarely(), rarely(), -1..2, prop::bool::weighted(0.4)).prop_map(
        |(has_selector, exclusive, priority, has_timeout)| Options {
            has_selector,
            exclusive,
            priority,
            has_timeout,
        },
    );
    prop_oneof![
        6 => (prop::option::weighted(0.8, 0..3u8), rarely(), millis(), millis()).prop_map(
            |(group, closes_group, delay, ttl_ms)| Step::Send { group, closes_group, delay_ms: delay.unwrap_or(0), ttl_ms }
        ),
        2 => (0..SLOTS, 1..5usize, options).prop_map(
            |(slot, prefetch, options)| Step::Subscribe { slot, prefetch, options }
        ),
        8 => (0..SLOTS).prop_map(Step::Collect),
        8 => (0..SLOTS, any::<Index>(), outcome, rarely()).prop_map(
            |(slot, which, outcome, in_transaction)| Step::Settle { slot, which, outcome, in_transaction }
        ),
        2 => (0..SLOTS, any::<bool>()).prop_map(|(slot, commit)| Step::EndTransaction { slot, commit }),
        1 => (0..SLOTS, detach_reason).prop_map(|(slot, detach_reason)| Step::Close(slot, detach_reason)),
        2 => (1..150u64).prop_map(Step::Wait),
        1 => rarely().prop_map(Step::Pause),
        2 => any::<Index>().prop_map(Step::Delete),
        1 => (0..SLOTS).prop_map(Step::AcceptLate),
        1 => any_settings().prop_map(Step::Configure),
    ]
}

fn any_settings() -> impl Strategy<Value = QueueSettings> {
    let (cap, ttl) = (prop::option::weighted(0.3, 0..8u64), prop::option::weighted(0.3, 0..400u64));
    (cap, ttl, prop::option::of(any::<bool>())).prop_map(|(max_messages, ttl, is_single)| {
        QueueSettings {
            max_messages,
            overflow: Some(Overflow::DropOldest),
            message_ttl: ttl.map(Duration::from_millis),
            single_active_consumer: is_single,
            ..QueueSettings::default()
        }
    })
}
