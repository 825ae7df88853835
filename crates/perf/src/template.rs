//! A message template, which is encoded once and then patched for each send.

use std::ops::Range;

use bytes::Bytes;

use super::client::{Plan, Role, Target};
use super::payload::{Stamp, write_digits};
use super::shared::Shared;

/// The number of hexadecimal digits that any sequence number fits in.
const SERIAL_DIGITS: usize = 12;

/// The parts of a message that vary between sends. Each has a fixed length.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub(super) key: &'a str,
    /// The sequence number, for receipts and correlation ids.
    pub(super) serial: &'a str,
    /// The sequence number of the transaction's first message.
    pub(super) transaction: &'a str,
    /// The same two as binary numbers. See [`Template::number`].
    pub(super) number: i64,
    pub(super) transaction_number: i64,
    pub(super) body: &'a [u8],
}

impl<'a> Fields<'a> {
    /// Returns the body as text. The run's bodies must be text or maps.
    pub(super) fn text(self) -> &'a str {
        str::from_utf8(self.body).expect("the stamp and filler of a text body are ASCII")
    }
}

#[derive(Clone)]
pub(super) struct Template {
    /// The encoded message up to the end of the last part that varies.
    head: Vec<u8>,
    /// The rest of the message, which is shared between sends so that a large body is not copied.
    tail: Bytes,
    key: Vec<Range<usize>>,
    serial: Vec<Range<usize>>,
    transaction: Vec<Range<usize>>,
    number: Vec<Range<usize>>,
    transaction_number: Vec<Range<usize>>,
    stamp: Vec<Range<usize>>,
}

impl Template {
    /// Returns the template for the messages that `plan` sends, if it sends any. Producers share
    /// one template, because a very large one is slow to build.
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

    /// Builds a template. Each field is located by encoding the message with two different values
    /// and comparing the bytes, so `encode` may be any codec and may use a field any number of
    /// times.
    pub(super) fn new(shared: &Shared, encode: impl Fn(Fields<'_>) -> Vec<u8>) -> Self {
        let key_digits = shared.options.key_digits();
        let (zeros, ones) = ("0".repeat(SERIAL_DIGITS), "1".repeat(SERIAL_DIGITS));
        let bodies = [b'0', b'1'].map(|digit| shared.payload.blank(digit));
        let blank = Fields {
            key: &zeros[..key_digits],
            serial: &zeros,
            transaction: &zeros,
            number: 0,
            transaction_number: 0,
            body: &bodies[0],
        };
        let mut head = encode(blank);
        let locate = |fields: Fields<'_>, width: usize| -> Vec<_> {
            let changed = encode(fields);
            differences(&head, &changed).step_by(width).map(|start| start..start + width).collect()
        };
        let key = locate(Fields { key: &ones[..key_digits], ..blank }, key_digits);
        let serial = locate(Fields { serial: &ones, ..blank }, SERIAL_DIGITS);
        let transaction = locate(Fields { transaction: &ones, ..blank }, SERIAL_DIGITS);
        let stamp = locate(Fields { body: &bodies[1], ..blank }, shared.options.body.stamp_size());
        let number = locate(Fields { number: -1, ..blank }, size_of::<i64>());
        let transaction_number =
            locate(Fields { transaction_number: -1, ..blank }, size_of::<i64>());
        // Only OpenWire has anything after the body: its properties, which may hold the key.
        let end = key.iter().chain(&stamp).map(|field| field.end).max();
        let tail = head.split_off(end.expect("an encoded message contains its stamp")).into();
        head.shrink_to_fit();
        Self { head, tail, key, serial, transaction, number, transaction_number, stamp }
    }

    /// Returns a sequence number as OpenWire carries it, where numbers begin at one.
    pub(super) fn number(sequence: u64) -> i64 {
        sequence.cast_signed() + 1
    }

    /// Returns a sequence number in the form that messages carry it.
    pub(super) fn serial(sequence: u64) -> [u8; SERIAL_DIGITS] {
        let mut digits = [0; SERIAL_DIGITS];
        write_digits::<16>(sequence, &mut digits);
        digits
    }

    /// Patches the template for `stamp`, and returns the message's head and tail. `first` is the
    /// sequence number of the first message in its transaction.
    #[inline]
    pub(super) fn patch(&mut self, shared: &Shared, stamp: Stamp, first: u64) -> (&[u8], &Bytes) {
        let message = &mut self.head;
        for field in &self.key {
            let key = shared.routing.key(stamp.sequence);
            write_digits::<10>(key.into(), &mut message[field.clone()]);
        }
        for field in &self.serial {
            write_digits::<16>(stamp.sequence, &mut message[field.clone()]);
        }
        for field in &self.transaction {
            write_digits::<16>(first, &mut message[field.clone()]);
        }
        for (fields, sequence) in
            [(&self.number, stamp.sequence), (&self.transaction_number, first)]
        {
            for field in fields {
                message[field.clone()].copy_from_slice(&Self::number(sequence).to_be_bytes());
            }
        }
        for field in &self.stamp {
            shared.payload.write_stamp(stamp, &mut message[field.clone()]);
        }
        (&self.head, &self.tail)
    }
}

/// Returns the offsets at which two messages of equal length differ. Whole blocks are compared
/// first, to skip a large body quickly.
fn differences(one: &[u8], other: &[u8]) -> impl Iterator<Item = usize> {
    const BLOCK: usize = 4096;
    let blocks = (0..one.len()).step_by(BLOCK).map(|start| start..one.len().min(start + BLOCK));
    let unequal = blocks.filter(|block| one[block.clone()] != other[block.clone()]);
    unequal.flatten().filter(|&at| one[at] != other[at])
}
