//! A seeded simulation of a group, with the real Raft, log, copy and journal, on simulated disks,
//! a simulated network and a paused clock.
//!
//! `FERRYMQ_REPLICATION_SEEDS=0..10000` chooses the seeds, and `FERRYMQ_LOG=info` shows the log.

mod broker;
mod disk;
mod machine;
mod model;
mod network;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferrymq_store::CrashOutcome;
use tokio::time::{Instant, sleep};
use tracing::{Level, info};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;
use tracing_subscriber::layer::SubscriberExt;

use self::machine::{BrokenRule, Machine, World};
use crate::copy::SegmentFiles;
use crate::membership;
use crate::node::Node;
use crate::status::is_voter;
use crate::types::Runtime;

const FAULTS: usize = 12;

/// Once the faults have ended, the group must be whole again within this time.
const HEALING_TIME: Duration = Duration::from_secs(30);

struct SimulatedTime(Instant);

impl FormatTime for SimulatedTime {
    fn format_time(&self, writer: &mut Writer<'_>) -> std::fmt::Result {
        write!(writer, "{:.3}", self.0.elapsed().as_secs_f64())
    }
}

async fn simulate(world: &Arc<World>) {
    world.machines.iter().for_each(|machine| machine.start(world));
    for _ in 0..FAULTS {
        sleep(Duration::from_millis(world.pick(20..1200) as u64)).await;
        if world.model().failure.is_some() {
            return;
        }
        inject_fault(world).await;
    }
    world.network.heal();
    world.machines.iter().for_each(|machine| machine.start(world));
    heal(world).await;
    // A last election checks the journal as the faults have left it.
    let checks = world.model().checks;
    world.model().resign_to = Some(None);
    wait_until(world, "another leader checks the journal", || world.model().checks > checks).await;
    world.model().is_idle = true;
    wait_until(world, "the copies are equal", || are_copies_equal(world)).await;
}

async fn inject_fault(world: &Arc<World>) {
    let leader = world.leader();
    let of_leader = leader.as_ref().and_then(|node| world.machine(&node.local.address));
    let any = || &world.machines[world.pick(0..world.machines.len())];
    let (machine, other) = (of_leader.filter(|_| world.pick(0..2) == 0).unwrap_or_else(any), any());
    // A disk is harmed only when the others are whole, since a majority of them must survive.
    let may_harm = is_whole(world) && world.model().checks > 0;
    // Most faults would not show that a rule is broken.
    let fault = match world.broken_rule {
        Some(BrokenRule::SyncTheLog) if may_harm => {
            world.machines.iter().for_each(Machine::skip_syncs);
            [8, 15][world.pick(0..2)]
        }
        Some(BrokenRule::SyncTheLog) => 15,
        Some(BrokenRule::KeepTheLeaseShort) => [0, 3][world.pick(0..2)],
        None => world.pick(0..16),
    };
    info!(fault, may_harm, machine = %machine.address, other = %other.address);
    match fault {
        0 | 1 => world.network.heal(),
        2 => world.network.cut(&machine.address, &other.address),
        3 => {
            let (sends, receives) = [(true, true), (true, false), (false, true)][world.pick(0..3)];
            for other in &world.machines {
                sends.then(|| world.network.cut(&machine.address, &other.address));
                receives.then(|| world.network.cut(&other.address, &machine.address));
            }
        }
        4 => world.network.set_delay(Duration::from_millis([1, 10, 60][world.pick(0..3)])),
        5 => machine.set_disk_time(Duration::from_millis([2, 20, 300][world.pick(0..3)])),
        6 | 7 => cut_power(world, std::slice::from_ref(machine)).await,
        8 => cut_power(world, &world.machines).await,
        9 => machine.stop(world),
        10 if may_harm => machine.lose_disk(world),
        11 if may_harm && world.pick(0..3) == 0 => machine.damage_log(world),
        11 if may_harm => machine.damage_segment(world),
        12 => world.model().resign_to = Some(other.node().map(|node| node.local.id)),
        13 | 14 if let Some(leader) = leader => {
            let address = other.address.clone();
            let is_member = leader.metrics().is_some_and(|metrics| {
                membership::members_by_address(&metrics).contains_key(&address)
            });
            world.spawn(async move {
                let _ = match is_member {
                    true => membership::remove(&leader, address).await,
                    false => membership::add(&leader, address).await,
                };
            });
        }
        _ => {}
    }
    world.machines.iter().filter(|_| world.pick(0..3) > 0).for_each(|machine| machine.start(world));
}

/// Cuts the power of machines, if possible in the middle of a write.
async fn cut_power(world: &Arc<World>, machines: &[Machine]) {
    machines.iter().for_each(|machine| machine.fail_writes_after(world.pick(0..3)));
    sleep(Duration::from_millis(world.pick(0..60) as u64)).await;
    machines
        .iter()
        .for_each(|machine| machine.cut_power(world, CrashOutcome::ALL[world.pick(0..4)]));
}

async fn heal(world: &World) {
    world.network.set_delay(Duration::from_millis(1));
    world.machines.iter().for_each(|machine| machine.set_disk_time(Duration::from_millis(2)));
    wait_until(world, "every member has a vote and an intact copy", || is_whole(world)).await;
}

async fn wait_until(world: &World, what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + HEALING_TIME;
    while !condition() && world.model().failure.is_none() {
        if Instant::now() > deadline {
            return world.model().fail(format!("it never happened that {what}"));
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Returns the members, if each is running, has a vote, and no change of members is under way.
fn settled_members(world: &World) -> Option<Vec<Arc<Node>>> {
    let metrics = world.leader()?.metrics()?;
    let members = &metrics.membership_config;
    let is_settled =
        *members == metrics.committed_membership_config && members.get_joint_config().len() == 1;
    let running = members.nodes().map(|(id, address)| {
        let node = world.machine(address)?.node()?;
        (node.local.id == *id && is_voter(&metrics, *id) && node.local.group().is_some())
            .then_some(node)
    });
    is_settled.then(|| running.collect())?
}

fn is_whole(world: &World) -> bool {
    let is_intact =
        |node: &Arc<Node>| world.machine(&node.local.address).is_some_and(Machine::is_repaired);
    settled_members(world).is_some_and(|members| members.iter().all(is_intact))
}

fn are_copies_equal(world: &World) -> bool {
    let Some(members) = settled_members(world) else { return false };
    let expected = members[0].local.copy.contents().manifest.segments.clone();
    members.iter().all(|node| {
        let files: &dyn SegmentFiles = &*node.local.copy.files;
        node.local.copy.contents().manifest.segments == expected
            && expected
                .iter()
                .all(|(id, digest)| files.digest(*id, digest.size).ok() == Some(*digest))
    })
}

/// Runs one seed, and returns the model as it ended.
fn run(seed: u64, broken_rule: Option<BrokenRule>) -> model::Model {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let world = World::new(seed, broken_rule);
    runtime.block_on(Runtime::scope(seed, async {
        let _logging = std::env::var("FERRYMQ_LOG").map(|filter| {
            let logger = tracing_subscriber::fmt()
                .with_timer(SimulatedTime(Instant::now()))
                .with_max_level(Level::DEBUG);
            tracing::subscriber::set_default(
                logger.finish().with(filter.parse::<Targets>().unwrap()),
            )
        });
        simulate(&world).await;
        world.machines.iter().for_each(|machine| machine.stop(&world));
    }));
    std::mem::take(&mut *world.model())
}

fn seeds() -> Range<u64> {
    let seeds = std::env::var("FERRYMQ_REPLICATION_SEEDS").unwrap_or("0..24".into());
    let (first, end) = seeds.split_once("..").expect("the seeds are a range, such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn a_group_loses_nothing_that_it_confirmed_and_never_has_two_leaders() {
    let (mut failures, mut confirmed, mut checks) = (Vec::new(), 0, 0);
    for seed in seeds() {
        let model = run(seed, None);
        failures.extend(model.failure.map(|failure| format!("seed {seed}: {failure}")));
        (confirmed, checks) = (confirmed + model.confirmations, checks + model.checks);
    }
    println!("{confirmed} batches confirmed, and {checks} journals checked by a new leader");
    assert!(failures.is_empty(), "{failures:#?}");
    assert!(confirmed > 20 * seeds().count());
}

#[test]
fn a_broken_rule_is_noticed() {
    for (rule, expected) in [
        (BrokenRule::SyncTheLog, "was confirmed, and is lost"),
        (BrokenRule::KeepTheLeaseShort, "both have the lease"),
    ] {
        let is_expected = |failure: &String| failure.contains(expected);
        let seed = (0..40).find(|seed| {
            run(*seed, Some(rule)).failure.is_some_and(|failure| is_expected(&failure))
        });
        println!(
            "seed {} notices {rule:?}",
            seed.unwrap_or_else(|| panic!("no seed notices {rule:?}"))
        );
    }
}
