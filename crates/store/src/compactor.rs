//! Decides when to seal a segment, write a checkpoint, copy messages forward and remove segments.

use super::Error;
use super::checkpoint::Checkpoint;
use super::encoder::Encoder;
use super::segment::{BLOCK, Salt, SegmentHeader};
use super::storage::{SegmentId, Storage};

/// A checkpoint is written only if it saves at least this many times its own size.
const MIN_CHECKPOINT_GAIN_RATIO: u64 = 4;

/// When disk space is low, segments are this many times smaller, so that they are reclaimed sooner.
const LOW_SPACE_DIVISOR: u64 = 64;

/// How many messages of deleted queues are released between two batches.
const RELEASES_PER_STEP: usize = 16 << 10;

/// How much space the disk has for the log.
#[derive(Clone, Copy)]
pub(super) struct Headroom {
    /// How many more bytes clients may write.
    pub(super) bytes: u64,
    /// Whether writes wait for space, or soon will.
    pub(super) is_low: bool,
}

/// Keeps a log's replay short and its size near that of its live data, one bounded step at a time.
/// It plans the writes for that in the encoder, whose batch must not be open.
pub(super) struct Compactor {
    segment_size: u64,
    checkpoint: Option<Checkpoint>,
    /// Whether the last step completed a checkpoint. Messages that were consumed meanwhile may
    /// justify another one.
    has_just_completed: bool,
}

impl Headroom {
    pub(super) const UNLIMITED: Self = Self { bytes: u64::MAX, is_low: false };
}

impl Compactor {
    pub(super) fn new(segment_size: u64) -> Self {
        Self { segment_size, checkpoint: None, has_just_completed: false }
    }

    /// Returns whether [`Self::step`] has more to do even if nothing is appended.
    pub(super) fn is_busy(&self, encoder: &Encoder) -> bool {
        self.checkpoint.is_some() || self.has_just_completed || encoder.ledger.has_retired()
    }

    pub(super) fn memory_size(&self) -> usize {
        self.checkpoint.as_ref().map_or(0, Checkpoint::memory_size)
    }

    /// Returns the disk space that the running checkpoint may still need.
    pub(super) fn space_needed(&self, Encoder { ledger, .. }: &Encoder) -> u64 {
        let needed =
            |checkpoint: &Checkpoint| checkpoint.bytes_to_copy(ledger) + ledger.checkpoint_size();
        self.checkpoint.as_ref().map_or(0, needed)
    }

    /// Returns the space to keep in reserve. It must suffice to record acknowledgements until a
    /// checkpoint frees some space.
    pub(super) fn reserve(&self, encoder: &Encoder) -> u64 {
        let largest_victim = encoder.segments.sealed_bytes().min(self.segment_size);
        min_gain(encoder) + (largest_victim / 2).max(self.segment_size / 16)
    }

    /// Seals a full segment or writes a slice of a checkpoint, and removes fully consumed segments.
    pub(super) fn step(
        &mut self,
        encoder: &mut Encoder,
        storage: &dyn Storage,
        headroom: Headroom,
    ) -> Result<(), Error> {
        encoder.ledger.release_retired(RELEASES_PER_STEP);
        self.has_just_completed = false;
        let (min_gain, Encoder { ledger, segments, .. }) = (min_gain(encoder), &*encoder);
        let target_size = match headroom.is_low {
            true => (self.segment_size / LOW_SPACE_DIVISOR).max(min_gain).min(self.segment_size),
            false => self.segment_size,
        };
        // The newest segment's header must say whether the broker has had users, so a change to that
        // starts a new segment.
        let is_full = segments.active_size() >= target_size
            || ledger.has_users() != segments.active.has_users;
        let segment_size = self.segment_size;
        let copy_limit = || copy_limit(encoder, storage, headroom, segment_size);
        let victims = || victims(encoder, target_size, copy_limit());
        let gain = min_gain.max(2 * target_size);
        if let Some(checkpoint) = &mut self.checkpoint {
            encoder.open_batch();
            checkpoint.advance(encoder, storage)?;
            encoder.seal_batch();
            self.has_just_completed = checkpoint.is_complete();
            if is_full || self.has_just_completed {
                self.roll(encoder, storage, None)?;
            }
        } else if is_full && segments.replay_size() >= min_gain {
            let victims = victims();
            self.roll(encoder, storage, Some(victims))?;
        } else if segments.sealed_bytes().saturating_sub(ledger.live_bytes()) >= gain
            && !segments.has_pinned_garbage()
            && let victims = victims()
            && victims.iter().filter_map(|id| Some(segments.get(*id)?.size)).sum::<u64>() >= gain
        {
            self.roll(encoder, storage, Some(victims))?;
        } else if is_full {
            self.roll(encoder, storage, None)?;
        }
        if encoder.ledger.take_emptied() || encoder.segments.has_pinned_garbage() {
            remove_consumed(encoder);
        }
        Ok(())
    }

    /// Seals the active segment and starts the next. If `victims` is set, the new segment begins a
    /// checkpoint that compacts them. A checkpoint takes effect with the first header that is
    /// written after its last slice.
    pub(super) fn roll(
        &mut self,
        encoder: &mut Encoder,
        storage: &dyn Storage,
        victims: Option<Vec<SegmentId>>,
    ) -> Result<(), Error> {
        let mut header = SegmentHeader {
            id: encoder.segments.active.id + 1,
            salt: Salt::random(),
            previous_end: encoder.segments.active_size(),
            has_users: encoder.ledger.has_users(),
            ..encoder.segments.active
        };
        encoder.batch.begin(&header, BLOCK as u64);
        if let Some(victims) = victims {
            let begun = Checkpoint::begin(encoder, victims, self.segment_size);
            self.checkpoint.insert(begun).advance(encoder, storage)?;
        }
        if let Some(complete) = self.checkpoint.take_if(|checkpoint| checkpoint.is_complete()) {
            header.replay_from = complete.start;
        }
        encoder.segments.create(header, encoder.batch.seal());
        remove_consumed(encoder);
        Ok(())
    }
}

/// Returns how many bytes one checkpoint may copy. No victim is removed until all have been copied,
/// so all the copies must fit on the disk. When clients have filled it, a full reserve has room for
/// the live half of one segment, besides the checkpoint's records and further acknowledgements.
fn copy_limit(
    encoder: &Encoder,
    storage: &dyn Storage,
    headroom: Headroom,
    segment_size: u64,
) -> u64 {
    let reserve = storage.reserve_level().held;
    let spare = (reserve - reserve / 8).saturating_sub(encoder.ledger.checkpoint_size());
    (headroom.bytes / 2).max(spare.min(segment_size / 2)).min(storage.free_space() / 2)
}

fn min_gain(encoder: &Encoder) -> u64 {
    MIN_CHECKPOINT_GAIN_RATIO * encoder.ledger.checkpoint_size()
}

fn remove_consumed(Encoder { ledger, segments, .. }: &mut Encoder) {
    segments.remove_consumed(|id| ledger.live_bytes_in(id) == 0);
}

/// Returns the sorted ids of the segments that a checkpoint should compact. They are the fully
/// consumed segments and, while the log is more than twice the size of its live data, the segments
/// with the fewest live bytes, up to `room` live bytes in all.
fn victims(
    Encoder { ledger, segments, .. }: &Encoder,
    target_size: u64,
    mut room: u64,
) -> Vec<SegmentId> {
    let with_live_bytes = segments.sealed().map(|(id, size)| (ledger.live_bytes_in(id), id, size));
    let mut candidates: Vec<_> =
        with_live_bytes.filter(|(live, _, size)| *live < size / 2).collect();
    candidates.sort_unstable();
    let (mut kept, tolerated) = (segments.sealed_bytes(), 2 * ledger.live_bytes() + target_size);
    let mut victims = Vec::new();
    for (live, id, size) in candidates {
        if live == 0 || (kept > tolerated && live <= room) {
            (kept, room) = (kept - size, room - live);
            victims.push(id);
        }
    }
    victims.sort_unstable();
    victims
}
