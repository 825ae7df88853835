//! What `fuzz/run` feeds with generated input. It is here so that it reaches the router and the
//! store, and so that the tests run and lint it.

mod conversation;
mod crossing;
mod dice;
mod samples;
mod targets;

pub use targets::TARGETS;

/// Something that takes input from outside, and what must hold of it.
pub struct Target {
    /// That of its file.
    pub name: &'static str,
    /// Panics if the input brings out a fault.
    pub check: fn(&[u8]),
    /// Inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Pieces that are worth inserting, between white space.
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
