//! The model's tests of consumer priority, time-outs and a queue's own settings.

use super::*;

impl Fixture {
    /// Checks that the queue is within its cap, and still counts each delivery that is not overdue.
    pub(super) fn check_counts(&self) {
        let Some(queue) = self.router.queues.get(address("q").destination()) else { return };
        let mut state = queue.lock();
        let report = state.report().unwrap();
        assert!(report.ready <= state.policy().max_messages.unwrap_or(usize::MAX));
        let consumers = self.consumers.iter().flatten();
        let held = consumers.map(|consumer| consumer.unacked.len() + consumer.enlisted.len());
        assert!(report.unacknowledged >= held.sum());
    }

    fn unacked_numbers(&mut self, slot: usize) -> Vec<usize> {
        self.collect(slot);
        self.consumers[slot].as_ref().unwrap().unacked.iter().map(number).collect()
    }
}

#[test]
fn a_hung_consumer_is_suspended_for_ever_longer_while_another_can_stand_in() {
    let mut fixture = Fixture::new();
    fixture.subscribe(0, "q", 9, Options { has_timeout: true, ..Options::default() });
    (0..2).for_each(|_| fixture.send(None, false, 0, None));
    assert_eq!(fixture.unacked_numbers(0), [0, 1]);
    fixture.subscribe(1, "q", 1, Options::default());
    fixture.wait(50);
    assert_eq!(fixture.unacked_numbers(1), [0]);
    for suspension in [100, 200] {
        fixture.wait(suspension - 1);
        assert!(fixture.unacked_numbers(0).is_empty());
        fixture.send(None, false, 0, None);
        fixture.wait(1);
        assert_eq!(fixture.unacked_numbers(0), [1]);
        fixture.wait(50);
    }
    fixture.apply(Step::AcceptLate(0));
    assert_eq!(fixture.unacked_numbers(0), [2, 3]);
}

#[test]
fn a_late_cumulative_acknowledgement_by_id_settles_no_other_message() {
    let mut fixture = Fixture::new();
    fixture.subscribe(0, "q", 9, Options { has_timeout: true, ..Options::default() });
    (0..3).for_each(|_| fixture.send(None, false, 0, None));
    fixture.collect(0);
    fixture.wait(50);
    // The consumer shows that it is alive, and gets all three messages again.
    fixture.apply(Step::AcceptLate(0));
    assert_eq!(fixture.unacked_numbers(0), [0, 1, 2]);
    let Consumer { client, id, timed_out, .. } = fixture.consumers[0].as_mut().unwrap();
    let tag = client.find_delivery(*id, timed_out[1].message.metadata().id).unwrap();
    client.settle(*id, 0..tag + 1, Outcome::Accepted, None).unwrap();
    client.flush();
    fixture.close(0, DetachReason::Clean);
    assert_eq!(fixture.drain("q"), [0, 2]);
}

#[test]
fn a_message_expires_within_a_thousandth_of_the_time_to_live_and_never_early() {
    let mut fixture = Fixture::new();
    let message_ttl = Some(Duration::from_secs(100));
    fixture.send(None, false, 0, None);
    fixture.wait(500_000);
    fixture.apply(Step::Configure(QueueSettings { message_ttl, ..QueueSettings::default() }));
    // Message 0 counts as arriving now, and each further one arrives 31 ms after the last.
    for step in 1..=8000u64 {
        fixture.wait(31);
        fixture.send(None, false, 0, None);
        let older_than = |millis: u64| (31 * step).saturating_sub(millis).div_ceil(31);
        let expired = fixture.router.counts.expired.get();
        assert!((older_than(100_100)..=older_than(100_000)).contains(&expired), "step {step}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_message_goes_to_the_highest_priority_that_has_room(
        consumers in prop::array::uniform3((-2..3, 1..4usize)),
        turns in prop::collection::vec(prop::option::of(0..SLOTS), 0..60),
    ) {
        let mut fixture = Fixture::new();
        for (slot, (priority, prefetch)) in consumers.into_iter().enumerate() {
            fixture.subscribe(slot, "q", prefetch, Options { priority, ..Options::default() });
        }
        for turn in turns {
            let before = [0, 1, 2].map(|slot| fixture.unacked_numbers(slot).len());
            let with_room = (0..SLOTS).filter(|slot| before[*slot] < consumers[*slot].1);
            match turn {
                Some(slot) if before[slot] > 0 => fixture.settle(slot, 0, Outcome::Accepted, false),
                _ => {
                    fixture.send(None, false, 0, None);
                    let taker = (0..SLOTS).find(|slot| fixture.unacked_numbers(*slot).len() > before[*slot]);
                    let priority = |slot: usize| consumers[slot].0;
                    prop_assert_eq!(taker.map(priority), with_room.map(priority).max());
                }
            }
        }
    }
}
