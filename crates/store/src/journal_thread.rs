//! The thread of a running log, which writes and syncs its batches and compacts it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrymq_system::{AdaptiveSpin, Budget, Permit, allocator};
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::Error;
use super::compactor::{Compactor, Headroom};
use super::encoder::Encoder;
use super::journal::Journal;
use super::read_pool::Written;
use super::segment_set::Write;
use super::staging::{Position, StagedBatch, Wakeup};
use super::storage::Storage;

/// How often an idle log measures the free space, which other programs change too.
const IDLE_INTERVAL: Duration = Duration::from_millis(200);

/// A log frees its buffers after this many idle intervals.
const RELEASE_MEMORY_AFTER: u32 = 5;

/// A log with less space than this gives back what it can.
const LOW_SPACE: usize = 4 << 20;

/// A busy log with plenty of space measures it no more often than this, because a measurement is a
/// system call between two syncs.
const MEASURE_INTERVAL: Duration = Duration::from_millis(10);

/// The storage of a running log, and the state that only the thread which writes to it needs.
pub struct JournalThread {
    compactor: Compactor,
    storage: Box<dyn Storage>,
    /// Counts the ledger's memory.
    ledger_memory: Permit,
    /// Reserves the disk space for the running checkpoint.
    checkpoint_space: Permit,
    /// Counts what the storage's reserve lacks, so that the reserve is filled before clients are served.
    reserve_space: Permit,
    /// Counts the batches that were written after `measured_at`.
    unmeasured: Permit,
    measured_at: Instant,
    measure_interval: Duration,
    /// The buffer of the batch that was written last.
    used_buffer: Vec<u8>,
    /// The position of the last batch, which may not be durable yet.
    position: Position,
    is_compacting: bool,
}

/// A batch that is encoded and has yet to be written, with the writes of compaction that follow it.
pub struct PreparedStep {
    batch: Option<(Position, StagedBatch)>,
    writes: Vec<Write>,
    began: Instant,
    written: Written,
    size: u64,
    reserve: u64,
    is_low_on_space: bool,
}

impl JournalThread {
    pub(super) fn new<R>(
        journal: &Journal<R>,
        compactor: Compactor,
        storage: Box<dyn Storage>,
    ) -> Self {
        Self {
            compactor,
            storage,
            ledger_memory: journal.context.metadata.charge(0),
            checkpoint_space: journal.space().budget().charge(0),
            reserve_space: journal.space().budget().charge(0),
            unmeasured: journal.space().budget().charge(0),
            measured_at: Instant::now(),
            measure_interval: MEASURE_INTERVAL,
            used_buffer: Vec::new(),
            position: 0,
            // The first step also publishes the state of the recovered log.
            is_compacting: true,
        }
    }

    /// Makes every step measure the free space, so that a simulation does not depend on real time.
    #[cfg(feature = "testing")]
    pub fn always_measuring(self) -> Self {
        Self { measure_interval: Duration::ZERO, ..self }
    }

    /// Writes batches until the log is closed. An error ends the loop, and nothing more is
    /// confirmed, because the state of the disk is unknown after a failed write or sync.
    pub fn run<R>(mut self, journal: &Journal<R>) -> Result<(), Error> {
        let (mut spin, mut idle_intervals) = (AdaptiveSpin::default(), 0u32);
        loop {
            let timeout = if self.is_compacting { Duration::ZERO } else { IDLE_INTERVAL };
            match journal.staging.wait(timeout, &mut spin) {
                Wakeup::Work => idle_intervals = 0,
                Wakeup::TimedOut => idle_intervals = idle_intervals.saturating_add(1),
                Wakeup::Closed => return self.close(journal),
            }
            let step = self.prepare(journal)?;
            self.write(journal, step)?;
            if idle_intervals == RELEASE_MEMORY_AFTER {
                self.used_buffer = Vec::new();
                encoder_of(journal).batch.shrink();
                allocator::release_free_memory();
            }
        }
    }

    /// Seals the next batch, and plans one step of compaction after it.
    pub fn prepare<R>(&mut self, journal: &Journal<R>) -> Result<PreparedStep, Error> {
        let (began, space) = (Instant::now(), journal.space().budget());
        let is_low = space.free() < LOW_SPACE || !space.longest_wait().is_zero();
        let encoder = &mut *encoder_of(journal);
        encoder.batch.recycle(std::mem::take(&mut self.used_buffer));
        let batch = journal.staging.take_batch();
        if let Some((_, StagedBatch { records, .. })) = &batch {
            encoder.encode(records);
            encoder.seal_batch();
        }
        let headroom = Headroom { bytes: space.free() as u64, is_low };
        self.compactor.step(encoder, &*self.storage, headroom)?;
        self.is_compacting = self.compactor.is_busy(encoder);
        self.ledger_memory.resize(encoder.ledger.memory_size() + self.compactor.memory_size());
        self.checkpoint_space.resize(self.compactor.space_needed(encoder) as usize);
        let (reserve, segments) = (self.compactor.reserve(encoder), &mut encoder.segments);
        self.position = batch.as_ref().map_or(self.position, |(position, _)| *position);
        let end = (segments.active.id, segments.active_size());
        Ok(PreparedStep {
            batch,
            writes: segments.take_pending(),
            began,
            written: Written { position: self.position, end },
            size: segments.sealed_bytes() + segments.active_size(),
            reserve,
            is_low_on_space: is_low,
        })
    }

    /// Carries out a step. Its batch is confirmed as soon as it is durable. Meanwhile other threads
    /// may encode the next batch. A replicated storage lets this return before then.
    pub fn write<R>(&mut self, journal: &Journal<R>, step: PreparedStep) -> Result<(), Error> {
        let (mut writes, space) = (step.writes.into_iter(), journal.space().budget());
        let own = step.batch.as_ref().map_or(0, |(_, batch)| batch.granted_space());
        let held =
            [&self.reserve_space, &self.checkpoint_space, &self.unmeasured].map(Permit::bytes);
        let others = space.used().saturating_sub(own + held.iter().sum::<usize>());
        self.storage.set_granted_space(others as u64);
        if let Some((position, _)) = step.batch {
            let Some(Write::Append(batch)) = writes.next() else {
                unreachable!("a batch is the first write of its step");
            };
            let (staging, stats) = (Arc::clone(&journal.staging), Arc::clone(&journal.stats));
            let confirm = move || {
                stats.lock().record_sync(step.began.elapsed());
                staging.mark_durable(position);
            };
            match batch.size() {
                // Only the scratch log has empty batches, and it has one batch in flight at most.
                0 => confirm(),
                _ => self.storage.start_append(&batch.pieces(), Box::new(confirm))?,
            }
            self.used_buffer = batch.into_buffer();
        }
        let is_routine = step.batch.is_some() && writes.len() == 0;
        writes.try_for_each(|write| write.carry_out(&mut *self.storage).map(drop))?;
        journal.reads.set_written(step.written);
        journal.stats.lock().bytes = step.size;
        self.unmeasured.add(own);
        drop(step.batch);
        let has_plenty = !step.is_low_on_space && self.unmeasured.bytes() < space.free() / 16;
        if !(is_routine && has_plenty && step.began < self.measured_at + self.measure_interval) {
            self.keep_reserve(space, step.reserve, step.is_low_on_space);
            // The permits are released only after the measurement has counted their bytes.
            journal.space().measure(step.size);
            self.reserve_space.resize(self.storage.reserve_level().missing as usize);
            self.unmeasured.resize(0);
            self.measured_at = step.began;
        }
        Ok(())
    }

    /// Gives the storage's reserve any space that is not granted, even if clients wait for it.
    fn keep_reserve(&mut self, space: &Budget, bytes: u64, is_low: bool) {
        self.storage.keep_reserve(bytes, is_low, &mut |missing| {
            self.reserve_space.resize(self.reserve_space.bytes().max(missing as usize));
            let others = space.used().saturating_sub(self.reserve_space.bytes());
            missing.min(space.limit().saturating_sub(others) as u64)
        });
    }

    /// Appends an empty batch, which proves that all earlier batches were synced.
    fn close<R>(mut self, journal: &Journal<R>) -> Result<(), Error> {
        let mut encoder = journal.encoder.lock().take().expect("a started log has an encoder");
        encoder.open_batch();
        encoder.seal_batch();
        let mut writes = encoder.segments.take_pending().into_iter();
        writes.try_for_each(|write| write.carry_out(&mut *self.storage).map(drop))
    }
}

fn encoder_of<R>(journal: &Journal<R>) -> MappedMutexGuard<'_, Encoder> {
    let encoder = journal.encoder.lock();
    MutexGuard::map(encoder, |encoder| encoder.as_mut().expect("a started log has an encoder"))
}
