//! Crash simulation: runs the real router and journal on a failing disk, and checks them against a
//! simple model.
//!
//! The journal is a single sequence. A restart must therefore recover exactly the state that the
//! model had after some command, and that command must not precede the last confirmed one. This one
//! check covers lost and duplicated messages, order, acknowledgements, failure counts, and partly
//! applied transactions or dead-letter moves.
//!
//! The stages of each log run in a random order between the commands, so a crash can find one batch
//! being written, the next one partly encoded, and more staged. Expiry, message groups and last
//! values depend on timing, and have a model of their own in [`delivery_rules`]. XA has one in
//! [`branches`].
//!
//! `FERRYMQ_SEEDS=0..20000` runs other seeds, each with [`CRASHES_PER_SEED`] crashes.

mod branches;
mod broker;
mod client;
mod delivery_rules;
mod frames;
mod model;
mod workload;

use std::ops::Range;
use std::panic::catch_unwind;

use fastrand::Rng;
use ferrymq_jms::Timestamp;
use ferrymq_store::{CrashOutcome, SimulatedDisk};
use ferrymq_system::clock::Now;

use crate::SimulatedBroker;
use branches::BranchModel;
use broker::{Sizes, expect_fault};
use delivery_rules::RulesModel;
use model::{Contents, Model};
use workload::Workload;

/// The number of crashes per seed, not counting crashes during recovery.
const CRASHES_PER_SEED: usize = 5;

struct Simulation {
    rng: Rng,
    sizes: Sizes,
    disk: SimulatedDisk,
    model: Model,
    rules_model: RulesModel,
    branch_model: BranchModel,
    now: Now,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let sizes = Sizes {
            segment: 8192 << rng.u8(..5),
            memory: 4096 << rng.u8(..10),
            batch: 1024 << rng.u8(..10),
        };
        let disk = SimulatedDisk::new(rng.u64(..));
        let (model, (rules_model, branch_model)) = (Model::new(), Default::default());
        Self {
            rng,
            sizes,
            disk,
            model,
            rules_model,
            branch_model,
            now: Now::simulated(Timestamp::MIN),
        }
    }

    /// Runs all crashes of the seed, and returns what each restart recovered.
    fn run(&mut self) -> Vec<Contents> {
        let mut restarts = Vec::new();
        for _ in 0..CRASHES_PER_SEED {
            if self.rng.u8(..8) == 0 {
                self.run_until_crash(true);
                restarts.push(self.check_recovery());
            }
            self.run_until_crash(false);
            while self.rng.u8(..3) == 0 {
                self.crash_in_recovery();
            }
            restarts.push(self.check_recovery());
        }
        restarts
    }

    /// Runs the broker until a write fails, the power is cut or the broker stops cleanly.
    fn run_until_crash(&mut self, stops_cleanly: bool) {
        let scratch = SimulatedDisk::new(self.rng.u64(..));
        let broker = SimulatedBroker::start(&self.disk, &scratch, self.sizes, self.now).unwrap();
        self.disk.lock().writes_left = (!stops_cleanly).then(|| self.rng.usize(..50));
        scratch.lock().writes_left = Some(self.rng.usize(..200));
        let (actions, disk_low_from) = (self.rng.usize(..400), self.rng.usize(..900));
        let mut workload = Workload::new(
            broker,
            self.disk.clone(),
            &mut self.model,
            &mut self.rules_model,
            &mut self.branch_model,
            &mut self.rng,
        );
        // Clients continue briefly after a failure, and nothing more may be confirmed to them.
        let mut grace = 4;
        for action in 0..actions {
            self.disk.lock().is_short = (disk_low_from..disk_low_from + 60).contains(&action);
            workload.act();
            grace -= u8::from(workload.broker.has_failed());
            if grace == 0 {
                break;
            }
        }
        workload.collect();
        self.now = workload.broker.now;
        if stops_cleanly {
            workload.stop();
        }
        self.crash();
    }

    fn crash_in_recovery(&mut self) {
        self.disk.lock().writes_left = Some(self.rng.usize(..6));
        let started =
            SimulatedBroker::start(&self.disk, &SimulatedDisk::new(0), self.sizes, self.now);
        if let Ok(mut broker) = started.map_err(expect_fault) {
            // The checkpoint that begins at start-up may take several steps to write.
            (0..3).for_each(|_| broker.round());
            self.now = broker.now;
        }
        self.crash();
    }

    fn crash(&mut self) {
        self.disk.crash(self.rng.choice(CrashOutcome::ALL).unwrap());
    }

    /// Recovers a copy of the disk and checks its contents against the model. Using a copy lets the
    /// next run start from the disk as the crash left it.
    fn check_recovery(&mut self) -> Contents {
        let disk = self.disk.copy();
        let mut copy = SimulatedBroker::start(&disk, &SimulatedDisk::new(0), self.sizes, self.now)
            .unwrap_or_else(|error| panic!("recovery failed: {error}"));
        // The broker must start on a full disk, but its dead letters wait until there is space.
        disk.lock().is_short = false;
        let consumed = delivery_rules::consume_recovered(&mut copy, &self.rules_model);
        let found = copy.contents(self.disk.copy(), &self.model);
        self.model.restart(found.clone());
        self.rules_model.restart(&consumed);

        let disk = self.disk.copy();
        let mut copy =
            SimulatedBroker::start(&disk, &SimulatedDisk::new(0), self.sizes, self.now).unwrap();
        disk.lock().is_short = false;
        self.branch_model.restart(&mut copy, &mut self.rng);
        found
    }
}

fn seeds() -> Range<u64> {
    let text = std::env::var("FERRYMQ_SEEDS").unwrap_or("0..150".into());
    let (first, end) = text.split_once("..").expect("FERRYMQ_SEEDS is a range, such as 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_crash_loses_what_was_confirmed_or_leaves_half_of_anything() {
    for seed in seeds() {
        let outcome = catch_unwind(|| Simulation::new(seed).run());
        assert!(outcome.is_ok(), "to run it again: FERRYMQ_SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn restarts_find_xa_branches_in_doubt() {
    let recovered = |seed| {
        let mut simulation = Simulation::new(seed);
        simulation.run();
        simulation.branch_model.recovered
    };
    let count: usize = (0..20).map(recovered).sum();
    assert!(count > 20, "only {count}");
}

#[test]
fn a_seed_always_runs_the_same_way() {
    for seed in 0..5 {
        assert!(Simulation::new(seed).run() == Simulation::new(seed).run(), "seed {seed}");
    }
}

#[test]
fn the_model_catches_a_disk_that_skips_its_syncs() {
    let failure = |seed| {
        let run = move || {
            let mut simulation = Simulation::new(seed);
            simulation.disk.lock().skips_syncs = true;
            simulation.run()
        };
        catch_unwind(run).err()?.downcast::<String>().ok()
    };
    // With many seeds, recovery reports damage before the model can notice the loss.
    assert!(
        (0..100).filter_map(failure).any(|message| message.contains("neither what was confirmed"))
    );
}
