//! Writes frames to the output, merging consecutive dispositions.

use ferrymq_jms::Output;

use crate::codec::{DeliveryState, Disposition, Encode, Error, Outcome, frame};

/// An upper bound on the size of a frame that holds an error, excluding the error's description.
const ERROR_FRAME_OVERHEAD: usize = 192;

/// Holds back the latest disposition, so that consecutive ones can be written as one range.
#[derive(Debug)]
pub(super) struct Writer {
    /// The peer's max-frame-size.
    pub(super) max_frame_size: usize,
    /// The disposition that has not been written yet, with its channel.
    pending: Option<(u16, Disposition)>,
}

impl Writer {
    pub(super) fn new() -> Self {
        Self { max_frame_size: frame::MIN_MAX_SIZE as usize, pending: None }
    }

    /// Writes a frame, after any disposition that was held back.
    pub(super) fn frame(&mut self, channel: u16, body: &impl Encode, output: &mut Output) {
        self.flush(output);
        frame::write(frame::AMQP, channel, body, 0, output.frames());
    }

    /// Holds back a disposition, merging it into the previous one if possible. A range never wraps
    /// around, because some clients count from `first` up to `last`.
    #[inline]
    pub(super) fn disposition(&mut self, channel: u16, mut next: Disposition, output: &mut Output) {
        if let Some((pending_channel, pending)) = &mut self.pending
            && pending.last.unwrap_or(pending.first).checked_add(1) == Some(next.first)
            && (*pending_channel, pending.role, pending.settled)
                == (channel, next.role, next.settled)
            && pending.state == next.state
        {
            pending.last = next.last.or(Some(next.first));
            return;
        }
        if let Some(
            DeliveryState::Outcome(Outcome::Rejected(Some(error)))
            | DeliveryState::Transactional(_, Some(Outcome::Rejected(Some(error)))),
        ) = &mut next.state
        {
            self.shorten(error);
        }
        self.flush(output);
        self.pending = Some((channel, next));
    }

    #[inline]
    pub(super) fn flush(&mut self, output: &mut Output) {
        if let Some((channel, disposition)) = self.pending.take() {
            frame::write(frame::AMQP, channel, &disposition, 0, output.frames());
        }
    }

    /// Truncates an error's description, which may quote the peer at length, so that it fits in a
    /// frame.
    pub(super) fn fit_error(&self, mut error: Option<Error>) -> Option<Error> {
        error.iter_mut().for_each(|error| self.shorten(error));
        error
    }

    fn shorten(&self, error: &mut Error) {
        if let Some(text) = &mut error.description {
            text.truncate(text.floor_char_boundary(self.max_frame_size - ERROR_FRAME_OVERHEAD));
        }
    }
}
