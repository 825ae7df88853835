//! The real router and journal over a disk that fails, against a plain model.
//!
//! The journal is one sequence, so a restart must find exactly what the model had after some
//! command, and none before the last that was confirmed. That one check covers loss, duplicates,
//! order, acknowledgements, failure counts, and half a transaction or dead-letter move.
//!
//! `FERRYMQ_SEEDS=0..20000` runs other seeds, each with [`CRASHES_PER_SEED`] crashes.

mod machine;
mod model;
mod session;
mod workload;

use std::ops::Range;
use std::panic::catch_unwind;

use crate::SimulatedBroker;
use fastrand::Rng;
use ferrymq_jms::Timestamp;
use machine::{Sizes, expect_fault};
use model::{Contents, Model};
use workload::Workload;

use ferrymq_store::{CrashOutcome, SimulatedDisk};
use ferrymq_system::clock::Now;

/// Not counting those during recovery.
const CRASHES_PER_SEED: usize = 5;

struct Simulation {
    rng: Rng,
    sizes: Sizes,
    disk: SimulatedDisk,
    model: Model,
    now: Now,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let sizes = Sizes { segment: 8192 << rng.u8(..4), memory: 4096 << rng.u8(..6) };
        let disk = SimulatedDisk::new(rng.u64(..));
        Self { rng, sizes, disk, model: Model::new(), now: Now::simulated(Timestamp::MIN) }
    }

    /// Returns what each restart found.
    fn run(&mut self) -> Vec<Contents> {
        let mut restarts = Vec::new();
        for _ in 0..CRASHES_PER_SEED {
            if self.rng.u8(..8) == 0 {
                self.live(true);
                restarts.push(self.inspect());
            }
            self.live(false);
            while self.rng.u8(..3) == 0 {
                self.crash_in_recovery();
            }
            restarts.push(self.inspect());
        }
        restarts
    }

    /// Runs the broker until a write fails, or else until the power does or it is stopped.
    fn live(&mut self, stops_cleanly: bool) {
        let scratch = SimulatedDisk::new(self.rng.u64(..));
        let machine = SimulatedBroker::start(&self.disk, &scratch, self.sizes, self.now).unwrap();
        self.disk.lock().writes_left = (!stops_cleanly).then(|| self.rng.usize(..50));
        scratch.lock().writes_left = Some(self.rng.usize(..200));
        let (actions, short_from) = (self.rng.usize(..250), self.rng.usize(..600));
        let mut workload = Workload::new(machine, &mut self.model, &mut self.rng);
        // Clients carry on for a moment after a failure, and must be promised nothing more.
        let mut grace = 4;
        for action in 0..actions {
            self.disk.lock().is_short = (short_from..short_from + 40).contains(&action);
            workload.act();
            grace -= u8::from(workload.machine.has_failed());
            if grace == 0 {
                break;
            }
        }
        workload.collect();
        self.now = workload.machine.now;
        if stops_cleanly {
            workload.stop();
        }
        self.crash();
    }

    fn crash_in_recovery(&mut self) {
        self.disk.lock().writes_left = Some(self.rng.usize(..6));
        let started =
            SimulatedBroker::start(&self.disk, &SimulatedDisk::new(0), self.sizes, self.now);
        if let Ok(mut machine) = started.map_err(expect_fault) {
            // The checkpoint that a start begins may take several slices.
            (0..3).for_each(|_| machine.round());
        }
        self.crash();
    }

    fn crash(&mut self) {
        self.disk.crash(self.rng.choice(CrashOutcome::ALL).unwrap());
    }

    /// Drains a copy of the disk, so that the next life starts from the crash itself.
    fn inspect(&mut self) -> Contents {
        let copy =
            SimulatedBroker::start(&self.disk.copy(), &SimulatedDisk::new(0), self.sizes, self.now);
        let found = copy.unwrap_or_else(|error| panic!("{error}")).inventory(&self.model);
        self.model.restart(found.clone());
        found
    }
}

fn seeds() -> Range<u64> {
    let text = std::env::var("FERRYMQ_SEEDS").unwrap_or("0..200".into());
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
fn a_seed_always_runs_the_same_way() {
    for seed in 0..5 {
        assert!(Simulation::new(seed).run() == Simulation::new(seed).run());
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
    // Often recovery notices first, and reports damage.
    assert!((0..100).filter_map(failure).any(|it| it.contains("neither what was confirmed")));
}
