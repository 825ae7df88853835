//! The budget for disk space, whose limit follows the space that is free.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Budget;

/// Writes stop when the next one does not fit, and so before the space has fallen to zero.
const MIN_USEFUL_SPACE: usize = 1 << 20;

/// The space that writes may still take on one disk.
///
/// A writer holds a permit from before it writes until it has called [`Self::measure`] afterwards.
/// Its bytes are thus always counted, either by the permit or by the measurement.
pub struct DiskSpace {
    budget: Arc<Budget>,
    /// The lock keeps an older measurement from replacing a newer one.
    probe: Mutex<Box<dyn Fn(u64) -> u64 + Send>>,
}

impl DiskSpace {
    /// Creates the budget and measures it. `probe` returns how many bytes may still be written. It
    /// is given the size of the caller's own data, for a limit that depends on nothing else.
    pub fn new(probe: impl Fn(u64) -> u64 + Send + 'static) -> Arc<Self> {
        let space = Self { budget: Budget::new(0), probe: Mutex::new(Box::new(probe)) };
        space.measure(0);
        Arc::new(space)
    }

    /// Returns the budget, in which writes reserve their space.
    #[inline]
    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Returns whether next to nothing more may be written, as of the last measurement.
    pub fn is_full(&self) -> bool {
        self.budget.limit() < MIN_USEFUL_SPACE
    }

    /// Sets the budget's limit to the space that is left now. This may block on the disk.
    pub fn measure(&self, own_size: u64) {
        let probe = self.probe.lock();
        self.budget.set_limit(usize::try_from(probe(own_size)).unwrap_or(usize::MAX));
    }
}
