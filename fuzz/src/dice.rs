//! Turns a fuzzer's input into choices.

/// Reads a fuzzer's input as a sequence of choices. Once the input is exhausted, every choice is
/// the first option.
pub(super) struct Dice<'a>(pub(super) &'a [u8]);

impl Dice<'_> {
    pub(super) fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns a number below `sides`, which must be at most 256.
    pub(super) fn roll(&mut self, sides: usize) -> usize {
        self.0.split_off_first().map_or(0, |byte| usize::from(*byte) % sides)
    }

    pub(super) fn one_in(&mut self, sides: usize) -> bool {
        self.roll(sides) == sides - 1
    }

    pub(super) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.roll(choices.len())].clone()
    }
}

/// Returns random seed inputs, for a target that reads its whole input as choices.
pub(super) fn throws() -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..20).map(|_| (0..400).map(|_| rng.u8(..)).collect()).collect()
}
