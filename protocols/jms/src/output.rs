use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::{ConsumerId, Message, Tag};

/// From this size, a body is written from where it lies. Below it, the kernel's cost for one more
/// piece in a vectored write is higher than that of a copy.
const SHARE_FROM: usize = 2048;

/// From this size, a message counts until it is written. Smaller ones are part of a write's batch.
const KEEP_FROM: usize = 1 << 20;

const MAX_SPARE: usize = 2 << 20;

thread_local! {
    static SPARE: Cell<Vec<u8>> = Cell::default();
}

/// Bytes on their way to a peer: frames in one buffer, with large bodies spliced in uncopied.
///
/// Protocols append to it; the server takes from it as a [`Buf`], with vectored writes.
#[derive(Debug, Default)]
pub struct Output {
    frames: Vec<u8>,
    /// How much of `frames` is written.
    cursor: usize,
    /// Bodies, each with the offset in `frames` before which it goes.
    splices: VecDeque<(usize, Bytes)>,
    spliced_bytes: usize,
    /// All bytes ever written.
    written: u64,
    /// Deliveries, each with the value of `written` at which it has left.
    departures: VecDeque<(u64, ConsumerId, Tag)>,
    /// Large messages, likewise.
    kept: VecDeque<(u64, Message)>,
    /// The value of `written` at the end of each frame, for a transport that keeps frames apart.
    frame_ends: Option<VecDeque<u64>>,
    /// The largest frame that the peer accepts, if its protocol has such a limit.
    max_frame_size: Option<usize>,
}

impl Output {
    /// The buffer to append frames to. What a caller appends it may patch or truncate again, until
    /// it calls another method.
    #[inline]
    pub fn frames(&mut self) -> &mut Vec<u8> {
        &mut self.frames
    }

    /// Appends `part`, without a copy if it is large and lies within `owner`.
    #[inline]
    pub fn share(&mut self, owner: &Bytes, part: &[u8]) {
        if part.len() >= SHARE_FROM && owner.as_ptr_range().contains(&part.as_ptr()) {
            self.spliced_bytes += part.len();
            self.splices.push_back((self.frames.len(), owner.slice_ref(part)));
        } else {
            self.frames.extend_from_slice(part);
        }
    }

    /// Says that `message` has just been appended. A large one is kept until that is written, so
    /// that its [`MemoryHandle`](crate::Hold) lasts as long as its bytes.
    #[inline]
    pub fn keep(&mut self, message: &Message) {
        if message.encoded().len() >= KEEP_FROM {
            self.kept.push_back((self.end(), message.clone()));
        }
    }

    /// Where the first message that is kept ends, in all that was ever appended.
    pub fn first_kept(&self) -> Option<u64> {
        self.kept.front().map(|(end, _)| *end)
    }

    /// Has [`Self::end_frame`] take note from now on.
    pub fn keep_frame_ends(&mut self) {
        self.frame_ends.get_or_insert_default();
    }

    /// Says that a frame is complete, in a protocol whose clients want one in each WebSocket message.
    #[inline]
    pub fn end_frame(&mut self) {
        let end = self.end();
        self.frame_ends.iter_mut().for_each(|ends| ends.push_back(end));
    }

    /// The size of the first frame, if its end was noted. Each is told once.
    pub fn next_frame(&mut self) -> Option<usize> {
        Some((self.frame_ends.as_mut()?.pop_front()? - self.written) as usize)
    }

    /// Sets the size of the largest frame that the peer accepts. Clients apply that limit to
    /// WebSocket frames as well, so a transport that adds its own framing must stay within it.
    pub fn set_max_frame_size(&mut self, size: usize) {
        self.max_frame_size = Some(size);
    }

    /// The limit that [`Self::set_max_frame_size`] last set.
    pub fn max_frame_size(&self) -> Option<usize> {
        self.max_frame_size
    }

    /// Whether the first `size` bytes are UTF-8.
    pub fn starts_with_text(&self, mut size: usize) -> bool {
        let mut pieces = self.pieces().map_while(|piece| {
            let part = &piece[..piece.len().min(size)];
            size -= part.len();
            (!part.is_empty()).then_some(part)
        });
        pieces.all(|piece| str::from_utf8(piece).is_ok())
    }

    /// Has a delivery accepted once all that was appended so far is written to the socket.
    #[inline]
    pub fn settle_when_written(&mut self, consumer: ConsumerId, tag: Tag) {
        self.departures.push_back((self.end(), consumer, tag));
    }

    /// The next run of deliveries that [`Self::settle_when_written`] named and that are written.
    pub fn pop_written(&mut self) -> Option<(ConsumerId, Range<Tag>)> {
        let written = self.written;
        let (_, consumer, first) = self.departures.pop_front_if(|(at, ..)| *at <= written)?;
        let mut tags = first..first + 1;
        while let Some((_, _, tag)) = self.departures.pop_front_if(|(at, whose, tag)| {
            *at <= written && (*whose, *tag) == (consumer, tags.end)
        }) {
            tags.end = tag + 1;
        }
        Some((consumer, tags))
    }

    /// The unwritten bytes that are held here, rather than shared with a message.
    pub fn buffered(&self) -> usize {
        self.frames.len() - self.cursor
    }

    /// Borrows this thread's spare buffer, if it has none, for a batch that may be large. That one is
    /// still in the processor's cache, and has no need to grow.
    pub fn prepare(&mut self) {
        if self.frames.capacity() == 0 {
            self.frames = SPARE.take();
        }
    }

    /// Gives back its memory, if all is written and settled.
    pub fn release(&mut self) {
        if !self.has_remaining() && self.departures.is_empty() {
            let Self { frames, frame_ends, max_frame_size, .. } = std::mem::take(self);
            self.max_frame_size = max_frame_size;
            self.frame_ends = frame_ends.map(|_| VecDeque::new());
            if (1..=MAX_SPARE).contains(&frames.capacity()) {
                SPARE.set(frames);
            }
        }
    }

    #[inline]
    fn end(&self) -> u64 {
        self.written + self.remaining() as u64
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let tail = self.splices.back().map_or(self.cursor, |(offset, _)| *offset);
        let mut from = self.cursor;
        self.splices
            .iter()
            .flat_map(move |(offset, body)| {
                [&self.frames[std::mem::replace(&mut from, *offset)..*offset], body]
            })
            .chain([&self.frames[tail..]])
            .filter(|piece| !piece.is_empty())
    }

    /// Drops written frames once they outweigh the rest, so that moving the rest is amortized.
    fn reclaim(&mut self) {
        if self.cursor >= self.buffered() + self.splices.len() {
            self.frames.drain(..self.cursor);
            for (offset, _) in &mut self.splices {
                *offset -= self.cursor;
            }
            self.cursor = 0;
        }
    }
}

impl Buf for Output {
    #[inline]
    fn remaining(&self) -> usize {
        self.buffered() + self.spliced_bytes
    }

    fn chunk(&self) -> &[u8] {
        self.pieces().next().unwrap_or_default()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices
            .iter_mut()
            .zip(self.pieces())
            .map(|(slice, bytes)| *slice = IoSlice::new(bytes))
            .count()
    }

    fn advance(&mut self, mut count: usize) {
        assert!(count <= self.remaining(), "more was written than there is");
        self.written += count as u64;
        while let Some((offset, body)) = self.splices.front_mut() {
            let of_frames = count.min(*offset - self.cursor);
            let of_body = (count - of_frames).min(body.len());
            self.cursor += of_frames;
            self.spliced_bytes -= of_body;
            body.advance(of_body);
            count -= of_frames + of_body;
            if !body.is_empty() {
                break;
            }
            self.splices.pop_front();
        }
        self.cursor += count;
        while self.kept.pop_front_if(|(end, _)| *end <= self.written).is_some() {}
        self.reclaim();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bytes_leave_in_order_and_deliveries_settle_only_after_them(
            steps in prop::collection::vec((0..3 * SHARE_FROM, 0..4 * SHARE_FROM), 1..20),
        ) {
            let mut output = Output::default();
            let (mut expected, mut sent, mut ends, mut settled) = (vec![], vec![], vec![], 0);
            for (tag, (size, write)) in (0..).zip(steps) {
                let body = Bytes::from(vec![tag as u8; size]);
                output.frames().push(b'<');
                output.share(&body, &body);
                output.settle_when_written(ConsumerId(0), tag);
                expected.extend([b"<", &*body].concat());
                ends.push(expected.len());

                sent.extend(output.copy_to_bytes(write.min(output.remaining())));
                while let Some((_, tags)) = output.pop_written() {
                    prop_assert_eq!(tags.start, settled);
                    settled = tags.end;
                }
                prop_assert_eq!(settled as usize, ends.partition_point(|end| *end <= sent.len()));
            }
            sent.extend(output.copy_to_bytes(output.remaining()));
            prop_assert_eq!(sent, expected);
        }
    }
}
