//! Turns a fuzzer's input into choices.

/// Reads a fuzzer's input as a sequence of choices. Once the input is exhausted, every choice is
/// the first option.
pub(super) struct Choices<'a>(pub(super) &'a [u8]);

impl Choices<'_> {
    pub(super) fn is_exhausted(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns a number below `bound`, which must be at most 256.
    pub(super) fn below(&mut self, bound: usize) -> usize {
        self.0.split_off_first().map_or(0, |byte| usize::from(*byte) % bound)
    }

    pub(super) fn one_in(&mut self, bound: usize) -> bool {
        self.below(bound) == bound - 1
    }

    pub(super) fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }
}

/// Returns random seed inputs, for a target that reads its whole input as choices.
pub(super) fn random_seeds() -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..20).map(|_| (0..400).map(|_| rng.u8(..)).collect()).collect()
}
