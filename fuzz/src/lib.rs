//! The fuzz targets. They are in a library so that `cargo test` and clippy cover them without
//! libFuzzer. `fuzz/run` runs them under libFuzzer.

mod choices;
mod openwire;
mod samples;
mod scenario;
mod targets;
mod translation;

pub use targets::TARGETS;

/// A fuzz target: code that takes untrusted input, and the invariants that must hold for it.
pub struct Target {
    /// The target's name, which is also the name of its module.
    pub name: &'static str,
    /// Runs one input, and panics if an invariant is broken.
    pub check: fn(&[u8]),
    /// Returns the inputs of the initial corpus.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// The tokens of the fuzzer's dictionary, separated by white space.
    pub words: &'static str,
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const MUTANTS: usize = 20;

    fn mutant(target: &Target, seeds: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
        let words: Vec<_> = target.words.split_whitespace().collect();
        let mut input = seeds[rng.usize(..seeds.len())].clone();
        let at = rng.usize(..input.len());
        match rng.choice(words) {
            Some(word) if rng.bool() => drop(input.splice(at..at, word.bytes())),
            _ => input[at] = rng.u8(..),
        }
        input
    }

    #[test]
    fn every_target_passes_on_its_seeds_and_on_mutants_of_them() {
        for target in TARGETS {
            let (seeds, mut rng) = ((target.seeds)(), Rng::with_seed(1));
            let mutants = (0..MUTANTS).map(|_| mutant(&target, &seeds, &mut rng));
            for input in seeds.iter().cloned().chain(mutants) {
                let checked = std::panic::catch_unwind(|| (target.check)(&input));
                assert!(checked.is_ok(), "{} fails on b\"{}\"", target.name, input.escape_ascii());
            }
        }
    }
}
