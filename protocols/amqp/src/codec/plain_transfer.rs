//! A fast path for the simple transfer performative that carries nearly every message.
//!
//! The general codec accepts any encoding of each of a transfer's ten fields, which costs more than
//! any other step for a small message. It still handles every frame that does not match here.

use super::format_code::{
    BINARY_8, DESCRIBED, FALSE, LIST, LIST_8, NULL, TRUE, UINT, UINT_0, UINT_8, ULONG_8,
};
use super::{Transfer, descriptor, frame};

const DESCRIPTOR: [u8; 3] = [DESCRIBED, ULONG_8, descriptor::TRANSFER as u8];

/// For each field after `settled`, the encoding that means the same as null: `false` for the flags.
const UNUSED: [u8; 6] = [FALSE, NULL, NULL, FALSE, FALSE, FALSE];

/// The transfer of a whole message in the standard's format, outside any transaction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PlainTransfer<'a> {
    pub(crate) handle: u32,
    pub(crate) delivery_id: u32,
    /// The delivery tag. [`Self::write`] requires at most 32 bytes.
    pub(crate) tag: &'a [u8],
    pub(crate) settled: Option<bool>,
}

impl<'a> PlainTransfer<'a> {
    /// Parses a frame body into the transfer and its payload. Returns `None` if the general codec
    /// is needed.
    #[inline(always)]
    pub(crate) fn parse(body: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (size, count, rest) = match body.strip_prefix(&DESCRIPTOR)? {
            [LIST_8, size, count, rest @ ..] => (size.checked_sub(1)?, count, rest),
            [LIST, 0, 0, 0, size, 0, 0, 0, count, rest @ ..] => (size.checked_sub(4)?, count, rest),
            _ => return None,
        };
        let (fields, payload) = rest.split_at_checked(size.into())?;
        let (handle, fields) = uint(fields)?;
        let (delivery_id, fields) = uint(fields)?;
        let [BINARY_8, tag_size, fields @ ..] = fields else { return None };
        let (tag, fields) = fields.split_at_checked((*tag_size).into())?;
        let (0, flags) = uint(fields)? else { return None };
        let (settled, unused) = match flags {
            [] => (None, flags),
            [NULL, unused @ ..] => (None, unused),
            [settled @ (TRUE | FALSE), unused @ ..] => (Some(*settled == TRUE), unused),
            _ => return None,
        };
        let is_plain = usize::from(*count) == 4 + flags.len()
            && unused.len() <= UNUSED.len()
            && unused.iter().zip(UNUSED).all(|(code, default)| [NULL, default].contains(code));
        is_plain.then_some((Self { handle, delivery_id, tag, settled }, payload))
    }

    /// Appends the transfer frame. The caller must then append `payload_size` bytes of payload.
    #[inline(always)]
    pub(crate) fn write(self, channel: u16, payload_size: usize, out: &mut Vec<u8>) {
        // Numbers are written at full width, so that everything before the tag has a fixed offset.
        const LIST_AT: usize = 13;
        let settled = self.settled.map_or(NULL, |settled| if settled { TRUE } else { FALSE });
        let (mut start, end) = ([0; 26], [UINT_0, settled]);
        let size = start.len() + self.tag.len() + end.len();
        start[..4].copy_from_slice(&((size + payload_size) as u32).to_be_bytes());
        start[4..6].copy_from_slice(&[2, frame::AMQP]);
        start[6..8].copy_from_slice(&channel.to_be_bytes());
        start[8..11].copy_from_slice(&DESCRIPTOR);
        start[11..15].copy_from_slice(&[LIST_8, (size - LIST_AT) as u8, 5, UINT]);
        start[15..19].copy_from_slice(&self.handle.to_be_bytes());
        start[19] = UINT;
        start[20..24].copy_from_slice(&self.delivery_id.to_be_bytes());
        start[24..].copy_from_slice(&[BINARY_8, self.tag.len() as u8]);
        out.extend_from_slice(&start);
        out.extend_from_slice(self.tag);
        out.extend_from_slice(&end);
    }
}

impl<'a> From<PlainTransfer<'a>> for Transfer<'a> {
    #[inline(always)]
    fn from(PlainTransfer { handle, delivery_id, tag, settled }: PlainTransfer<'a>) -> Self {
        let (delivery_id, delivery_tag, message_format) = (Some(delivery_id), Some(tag), Some(0));
        Self { handle, delivery_id, delivery_tag, message_format, settled, ..Self::default() }
    }
}

#[inline(always)]
fn uint(input: &[u8]) -> Option<(u32, &[u8])> {
    match input {
        [UINT_0, rest @ ..] => Some((0, rest)),
        [UINT_8, value, rest @ ..] => Some(((*value).into(), rest)),
        [UINT, a, b, c, d, rest @ ..] => Some((u32::from_be_bytes([*a, *b, *c, *d]), rest)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::codec::frame::Frame;
    use crate::codec::{Decode, Encode, Item};

    fn fast_path(body: &[u8]) -> Option<(Transfer<'_>, &[u8])> {
        PlainTransfer::parse(body).map(|(plain, payload)| (plain.into(), payload))
    }

    fn general(body: &[u8]) -> Option<(Transfer<'_>, &[u8])> {
        let (payload, item) = Item::parse(body).ok()?;
        Some((Transfer::decode(item).ok()?, payload))
    }

    #[test]
    fn the_fast_path_agrees_with_the_general_codec_after_any_one_byte_change() {
        let fields = [UINT_0, UINT_8, 7, BINARY_8, 1, 9, UINT_0, TRUE, FALSE, NULL, NULL, FALSE];
        for list in [&[LIST_8, 13, 9][..], &[LIST, 0, 0, 0, 16, 0, 0, 0, 9]] {
            let body = [&DESCRIPTOR, list, &fields, &[FALSE; 3]].concat();
            assert!(fast_path(&body).is_some());
            for (at, byte) in (0..body.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
                let mut changed = body.clone();
                changed[at] = byte;
                for body in [&changed, &changed[..=at]] {
                    assert!(
                        fast_path(body).is_none() || fast_path(body) == general(body),
                        "{body:x?}"
                    );
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_codec_reads_what_the_other_writes(
            (handle, delivery_id) in (0..300u32, prop_oneof![0..300u32, any::<u32>()]),
            tag in prop::collection::vec(any::<u8>(), 0..=32),
            settled in any::<Option<bool>>(),
            channel in any::<u16>(),
        ) {
            let plain = PlainTransfer { handle, delivery_id, tag: &tag, settled };
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            plain.write(channel, 2, &mut ours);
            Transfer::from(plain).encode(&mut theirs);
            [&mut ours, &mut theirs].into_iter().for_each(|bytes| bytes.extend_from_slice(b"hi"));
            let frame = Frame::parse(&ours, 512).unwrap().unwrap();
            prop_assert_eq!((frame.size, frame.kind, frame.channel), (ours.len(), frame::AMQP, channel));
            let expected = Some((plain.into(), &b"hi"[..]));
            prop_assert_eq!(&general(frame.body), &expected);
            prop_assert_eq!(&fast_path(&theirs), &expected);
        }
    }
}
