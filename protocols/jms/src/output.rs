//! The buffer of bytes that a connection has produced and the server has not yet written to the
//! socket.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::{ConsumerId, MemoryHandle, Message, Tag};

/// A body of at least this size is written from the message's own buffer, without a copy. For a
/// smaller body, one more slice in a vectored write costs the kernel more than a copy does.
const MIN_SHARED_BODY: usize = 2048;

/// A peer with a small frame size gets a body in small parts. Those of a buffer of at least this size
/// are shared down to an eighth of the usual size, or each such peer would hold a copy of it all.
const HUGE_BODY: usize = 1 << 20;

/// The capacity of the largest buffer that a thread keeps for reuse.
const MAX_SPARE: usize = 2 << 20;

thread_local! {
    static SPARE: Cell<Vec<u8>> = Cell::default();
}

/// The bytes that wait to be written to a peer. Frames are in one buffer, and large bodies are
/// spliced in without being copied.
///
/// Protocols append to it. The server reads it as a [`Buf`], with vectored writes.
#[derive(Debug, Default)]
pub struct Output {
    frames: Vec<u8>,
    /// The number of bytes of `frames` that have been written.
    cursor: usize,
    /// The shared bodies, each with the offset in `frames` at which it is inserted.
    splices: VecDeque<(usize, Bytes)>,
    spliced_bytes: usize,
    /// The total number of bytes written so far.
    written: u64,
    /// The deliveries to settle on write, each with the value that `written` must reach first.
    auto_acks: VecDeque<(u64, ConsumerId, Tag)>,
    /// What counts the shared bodies, each with the value that `written` must reach before it is
    /// dropped.
    retained: VecDeque<(u64, MemoryHandle)>,
    /// The value of `written` at the end of each frame, if the transport needs frame boundaries.
    frame_ends: Option<VecDeque<u64>>,
    /// The largest frame that the peer accepts, if its protocol has such a limit.
    max_frame_size: Option<usize>,
}

impl Output {
    /// Returns the buffer to append frames to. The caller may patch or truncate what it has
    /// appended until it calls another method.
    #[inline]
    pub fn frames(&mut self) -> &mut Vec<u8> {
        &mut self.frames
    }

    /// Appends `part`. It is shared and not copied if it is large and lies within `owner`.
    #[inline]
    pub fn share(&mut self, owner: &Bytes, part: &[u8]) {
        let min_size = if owner.len() < HUGE_BODY { MIN_SHARED_BODY } else { MIN_SHARED_BODY / 8 };
        if part.len() >= min_size && owner.as_ptr_range().contains(&part.as_ptr()) {
            self.spliced_bytes += part.len();
            self.splices.push_back((self.frames.len(), owner.slice_ref(part)));
        } else {
            self.frames.extend_from_slice(part);
        }
    }

    /// Keeps the memory of `message`, which has just been appended, counted for as long as the output
    /// shares its bytes.
    #[inline]
    pub fn retain_until_written(&mut self, message: &Message) {
        if message.encoded().len() >= MIN_SHARED_BODY {
            let end = self.end();
            match self.retained.back_mut() {
                Some((until, memory)) if Arc::ptr_eq(memory, message.memory()) => *until = end,
                _ => self.retained.push_back((end, Arc::clone(message.memory()))),
            }
        }
    }

    /// Returns whether the output keeps any message's memory counted.
    pub fn retains_messages(&self) -> bool {
        !self.retained.is_empty()
    }

    /// Returns the memory that the output's own buffers take.
    #[inline]
    pub fn heap_size(&self) -> usize {
        self.frames.capacity()
            + self.splices.capacity() * size_of::<(usize, Bytes)>()
            + self.auto_acks.capacity() * size_of::<(u64, ConsumerId, Tag)>()
            + self.retained.capacity() * size_of::<(u64, MemoryHandle)>()
            + self.frame_ends.as_ref().map_or(0, |ends| ends.capacity() * size_of::<u64>())
    }

    /// Makes [`Self::end_frame`] record frame boundaries from now on.
    pub fn track_frame_ends(&mut self) {
        self.frame_ends.get_or_insert_default();
    }

    /// Marks the end of a frame. A protocol calls this if its clients expect one frame in each
    /// WebSocket message.
    #[inline]
    pub fn end_frame(&mut self) {
        let end = self.end();
        self.frame_ends.iter_mut().for_each(|ends| ends.push_back(end));
    }

    /// Removes the oldest recorded frame boundary, and returns the number of unwritten bytes before
    /// it.
    pub fn next_frame(&mut self) -> Option<usize> {
        Some((self.frame_ends.as_mut()?.pop_front()? - self.written) as usize)
    }

    /// Sets the size of the largest frame that the peer accepts. Clients apply that limit to
    /// WebSocket frames as well, so a transport that adds its own framing must stay within it.
    pub fn set_max_frame_size(&mut self, size: usize) {
        self.max_frame_size = Some(size);
    }

    /// Returns the limit that [`Self::set_max_frame_size`] last set.
    pub fn max_frame_size(&self) -> Option<usize> {
        self.max_frame_size
    }

    /// Returns whether the first `size` unwritten bytes are valid UTF-8.
    pub fn starts_with_text(&self, mut size: usize) -> bool {
        let mut pieces = self.pieces().map_while(|piece| {
            let part = &piece[..piece.len().min(size)];
            size -= part.len();
            (!part.is_empty()).then_some(part)
        });
        pieces.all(|piece| str::from_utf8(piece).is_ok())
    }

    /// Arranges for a delivery to be acknowledged once everything appended so far has been written
    /// to the socket.
    #[inline]
    pub fn settle_when_written(&mut self, consumer: ConsumerId, tag: Tag) {
        self.auto_acks.push_back((self.end(), consumer, tag));
    }

    /// Removes and returns the next range of consecutive deliveries that were passed to
    /// [`Self::settle_when_written`] and have now been written.
    pub fn pop_written(&mut self) -> Option<(ConsumerId, Range<Tag>)> {
        let written = self.written;
        let (_, consumer, first) = self.auto_acks.pop_front_if(|(at, ..)| *at <= written)?;
        let mut tags = first..first + 1;
        while let Some((_, _, tag)) = self.auto_acks.pop_front_if(|(at, other, tag)| {
            *at <= written && (*other, *tag) == (consumer, tags.end)
        }) {
            tags.end = tag + 1;
        }
        Some((consumer, tags))
    }

    /// Returns the number of unwritten bytes in the frame buffer, which excludes shared bodies.
    pub fn buffered(&self) -> usize {
        self.frames.len() - self.cursor
    }

    /// Takes this thread's spare buffer if the output has no buffer yet. Call this before a batch
    /// that may be large: the spare buffer is still in the processor's cache, and need not grow.
    pub fn prepare(&mut self) {
        if self.frames.capacity() == 0 {
            self.frames = SPARE.take();
        }
    }

    /// Frees the output's memory if everything has been written and settled. The frame buffer
    /// becomes this thread's spare, unless it is too large. Otherwise this only trims a frame buffer
    /// that is mostly unused.
    pub fn release(&mut self) {
        if !self.has_remaining() && self.auto_acks.is_empty() {
            let Self { frames, frame_ends, max_frame_size, .. } = std::mem::take(self);
            self.max_frame_size = max_frame_size;
            self.frame_ends = frame_ends.map(|_| VecDeque::new());
            if (1..=MAX_SPARE).contains(&frames.capacity()) {
                SPARE.set(frames);
            }
        } else if self.frames.capacity() > 4 * self.frames.len() {
            self.frames = self.frames.clone();
        }
    }

    /// Returns the position in the output stream after the last appended byte.
    #[inline]
    fn end(&self) -> u64 {
        self.written + self.remaining() as u64
    }

    /// Returns the unwritten bytes in order, as slices of the frame buffer and shared bodies.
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

    /// Removes the written bytes from the frame buffer once they outnumber the unwritten ones, so
    /// that the cost of moving the rest is amortized.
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
        assert!(
            count <= self.remaining(),
            "the bytes written do not exceed the bytes in the output"
        );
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
        while self.retained.pop_front_if(|(end, _)| *end <= self.written).is_some() {}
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
            steps in prop::collection::vec((0..3 * MIN_SHARED_BODY, 0..4 * MIN_SHARED_BODY), 1..20),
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
