//! A message that is encoded once, then copied and patched for each send.

use std::ops::Range;

use bytes::Bytes;

use super::client::{Plan, Role, Target};
use super::payload::{Stamp, write_digits};
use super::shared::Shared;

/// Enough for any sequence number, in hexadecimal.
const SERIAL_DIGITS: usize = 12;

/// The parts of a message that vary. Each keeps its length.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub(super) key: &'a str,
    /// The sequence number, for receipts and correlation ids.
    pub(super) serial: &'a str,
    /// The sequence number of the transaction's first message.
    pub(super) transaction: &'a str,
    pub(super) body: &'a [u8],
}

impl<'a> Fields<'a> {
    /// The body of a run whose bodies are text or maps.
    pub(super) fn text(self) -> &'a str {
        str::from_utf8(self.body).expect("its stamp and filler are ASCII")
    }
}

#[derive(Clone)]
pub(super) struct Template {
    /// Up to the end of the last part that varies.
    head: Vec<u8>,
    /// The rest, which a large message has no need to copy.
    tail: Bytes,
    key: Vec<Range<usize>>,
    serial: Vec<Range<usize>>,
    transaction: Vec<Range<usize>>,
    stamp: Vec<Range<usize>>,
}

impl Template {
    /// For what `plan` sends. All producers send the same, and a huge one is slow to make.
    pub(super) fn of(
        shared: &Shared,
        plan: &Plan<'_>,
        encode: fn(&Shared, Target<'_>, Fields<'_>) -> Vec<u8>,
    ) -> Option<Self> {
        let target = plan.target?;
        let make = || Self::new(shared, |fields| encode(shared, target, fields));
        Some(match plan.role {
            Role::Producer(_) => shared.producers_template.get_or_init(make).clone(),
            _ => make(),
        })
    }

    /// Finds each field by changing it and seeing which bytes follow, so that `encode` may be
    /// any codec and may use a field any number of times.
    fn new(shared: &Shared, encode: impl Fn(Fields<'_>) -> Vec<u8>) -> Self {
        let key_digits = shared.options.key_digits();
        let (zeros, ones) = ("0".repeat(SERIAL_DIGITS), "1".repeat(SERIAL_DIGITS));
        let bodies = [b'0', b'1'].map(|digit| shared.payload.blank(digit));
        let blank = Fields {
            key: &zeros[..key_digits],
            serial: &zeros,
            transaction: &zeros,
            body: &bodies[0],
        };
        let mut head = encode(blank);
        let places = |fields: Fields<'_>, width: usize| -> Vec<_> {
            let changed = encode(fields);
            differences(&head, &changed).step_by(width).map(|start| start..start + width).collect()
        };
        let key = places(Fields { key: &ones[..key_digits], ..blank }, key_digits);
        let serial = places(Fields { serial: &ones, ..blank }, SERIAL_DIGITS);
        let transaction = places(Fields { transaction: &ones, ..blank }, SERIAL_DIGITS);
        let stamp = places(Fields { body: &bodies[1], ..blank }, shared.options.body.stamp_size());
        // The body comes last, so nothing varies after its stamp.
        let tail = head.split_off(stamp.last().expect("a message has a stamp").end).into();
        head.shrink_to_fit();
        Self { head, tail, key, serial, transaction, stamp }
    }

    /// A sequence number as messages spell it.
    pub(super) fn serial(sequence: u64) -> [u8; SERIAL_DIGITS] {
        let mut digits = [0; SERIAL_DIGITS];
        write_digits::<16>(sequence, &mut digits);
        digits
    }

    /// The head of the message for `stamp`, as part of the transaction that `first` opened. The
    /// tail is to follow it.
    #[inline]
    pub(super) fn patch(&mut self, shared: &Shared, stamp: Stamp, first: u64) -> (&[u8], &Bytes) {
        let message = &mut self.head;
        for place in &self.key {
            let key = shared.routing.key(stamp.sequence);
            write_digits::<10>(key.into(), &mut message[place.clone()]);
        }
        for place in &self.serial {
            write_digits::<16>(stamp.sequence, &mut message[place.clone()]);
        }
        for place in &self.transaction {
            write_digits::<16>(first, &mut message[place.clone()]);
        }
        for place in &self.stamp {
            shared.payload.write_stamp(stamp, &mut message[place.clone()]);
        }
        (&self.head, &self.tail)
    }
}

/// The offsets at which two messages of one length differ. Skips a large body a block at a time.
fn differences(one: &[u8], other: &[u8]) -> impl Iterator<Item = usize> {
    const BLOCK: usize = 4096;
    let blocks = (0..one.len()).step_by(BLOCK).map(|start| start..one.len().min(start + BLOCK));
    let unequal = blocks.filter(|block| one[block.clone()] != other[block.clone()]);
    unequal.flatten().filter(|&at| one[at] != other[at])
}
