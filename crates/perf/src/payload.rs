//! Message bodies. Each is a stamp followed by filler that is the same throughout a run.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use super::options::Body;

/// The size of a stamp in a binary body. A text body has it in hexadecimal, at twice this size.
pub(super) const STAMP_BYTES: usize = 16;
/// The approximate number of bytes that a frame adds to a body.
pub(super) const FRAME_BYTES: u64 = 200;

/// The keys of a map body. The first entry holds the stamp, and the filler is divided among the
/// others.
const MAP_KEYS: [&str; 9] = ["stamp", "f1", "f2", "f3", "f4", "f5", "f6", "f7", "f8"];

/// Identifies a message and records when it was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub(super) producer: u16,
    /// The sequence number, which starts at 1 for each producer and has 48 bits.
    pub(super) sequence: u64,
    /// The send time in microseconds since the run's epoch, which has 48 bits.
    pub(super) sent_at: u64,
}

impl fmt::Display for Stamp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "message {} of producer {}", self.sequence, self.producer)
    }
}

/// Builds and checks the bodies of one run. A body that was built from another seed fails the
/// check.
pub(super) struct Payload {
    seed: u64,
    kind: Body,
    filler: Vec<u8>,
}

impl Payload {
    pub(super) fn new(kind: Body, size: usize, seed: Option<u64>) -> Self {
        let seed = mix(seed.unwrap_or_else(|| RandomState::new().hash_one("seed")));
        let noise = (1..).flat_map(|index: u64| mix(mix(index) ^ seed).to_le_bytes());
        let to_filler = |byte| if kind == Body::Bytes { byte } else { b'a' + byte % 26 };
        Self { seed, kind, filler: noise.map(to_filler).take(size - kind.stamp_size()).collect() }
    }

    pub(super) fn size(&self) -> usize {
        self.kind.stamp_size() + self.filler.len()
    }

    /// Returns a body in which every byte of the stamp is the placeholder `digit`.
    pub(super) fn blank(&self, digit: u8) -> Vec<u8> {
        [&vec![digit; self.kind.stamp_size()][..], &self.filler].concat()
    }

    /// Splits a text body into the entries of a map body.
    pub(super) fn entries<'a>(&self, body: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let (stamp, filler) = body.split_at(self.kind.stamp_size());
        let pieces = (1..MAP_KEYS.len()).map(|index| &filler[self.piece(index)]);
        MAP_KEYS.into_iter().zip([stamp].into_iter().chain(pieces))
    }

    pub(super) fn write_stamp(&self, stamp: Stamp, field: &mut [u8]) {
        let bits = self.bits(stamp);
        if self.kind == Body::Bytes {
            field.copy_from_slice(&bits.to_be_bytes());
        } else {
            let (high, low) = field.split_at_mut(STAMP_BYTES);
            write_digits::<16>((bits >> 64) as u64, high);
            write_digits::<16>(bits as u64, low);
        }
    }

    /// Returns the stamp of `body`, or `None` if the body was altered.
    #[inline]
    pub(super) fn decode(&self, body: &[u8]) -> Option<Stamp> {
        let (stamp, filler) = body.split_at_checked(self.kind.stamp_size())?;
        self.read_stamp(stamp).filter(|_| filler == self.filler)
    }

    /// Returns the stamp of a map body, or `None` if the map was altered. A broker may reorder the
    /// entries.
    pub(super) fn decode_map<'a>(
        &self,
        entries: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Option<Stamp> {
        let (mut stamp, mut seen) = (None, [false; MAP_KEYS.len()]);
        for (key, value) in entries {
            let index = MAP_KEYS.iter().position(|known| known.as_bytes() == key)?;
            seen[index] = true;
            match index {
                0 => stamp = self.read_stamp(value),
                _ if *value == self.filler[self.piece(index)] => {}
                _ => return None,
            }
        }
        stamp.filter(|_| !seen.contains(&false))
    }

    /// Returns the range of the filler that belongs to the map entry at `index`.
    fn piece(&self, index: usize) -> std::ops::Range<usize> {
        let end = |index| self.filler.len() * index / (MAP_KEYS.len() - 1);
        end(index - 1)..end(index)
    }

    #[inline]
    fn read_stamp(&self, bytes: &[u8]) -> Option<Stamp> {
        let bits = match self.kind {
            Body::Bytes => u128::from_be_bytes(bytes.try_into().ok()?),
            Body::Text | Body::Map => read_hexadecimal(bytes.try_into().ok()?)?,
        };
        let stamp = Stamp {
            producer: (bits >> 64) as u16,
            sequence: (bits >> 80) as u64,
            sent_at: bits as u64 >> 16,
        };
        (self.bits(stamp) == bits).then_some(stamp)
    }

    #[inline]
    fn bits(&self, stamp: Stamp) -> u128 {
        let identity = stamp.sequence << 16 | u64::from(stamp.producer);
        let time = stamp.sent_at << 16;
        let check = mix(mix(identity ^ self.seed) ^ time) >> 48;
        u128::from(identity) << 64 | u128::from(time | check)
    }
}

/// Writes `value` into `field`, padded with leading zeros.
#[inline]
pub(super) fn write_digits<const BASE: u64>(mut value: u64, field: &mut [u8]) {
    for digit in field.iter_mut().rev() {
        *digit = b"0123456789abcdef"[(value % BASE) as usize];
        value /= BASE;
    }
}

/// Parses lower-case hexadecimal. No branch depends on a digit, because the processor could not
/// predict it.
fn read_hexadecimal(digits: &[u8; 2 * STAMP_BYTES]) -> Option<u128> {
    let is_digit = |digit: &u8| digit.is_ascii_digit() | (b'a'..=b'f').contains(digit);
    let value = |digit: &u8| u128::from((digit & 15) + 9 * (digit >> 6));
    let valid = digits.iter().fold(true, |valid, digit| valid & is_digit(digit));
    valid.then(|| digits.iter().fold(0, |bits, digit| bits << 4 | value(digit)))
}

/// Applies Fibonacci hashing, folded so that every input bit affects the top bits of the output.
fn mix(value: u64) -> u64 {
    (value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: Stamp = Stamp { producer: 65_535, sequence: (1 << 48) - 1, sent_at: 123_456 };

    fn stamped(kind: Body) -> (Payload, Vec<u8>) {
        let payload = Payload::new(kind, 50, Some(7));
        let mut body = payload.blank(0);
        payload.write_stamp(STAMP, &mut body[..kind.stamp_size()]);
        (payload, body)
    }

    #[test]
    fn a_stamp_survives_the_trip_unless_a_bit_flips_or_a_byte_goes_missing() {
        for (payload, body) in [Body::Bytes, Body::Text].map(stamped) {
            assert_eq!(payload.decode(&body), Some(STAMP));
            for bit in 0..body.len() * 8 {
                let mut altered = body.clone();
                altered[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(payload.decode(&altered), None, "bit {bit}");
                assert_eq!(payload.decode(&body[..bit / 8]), None);
            }
        }
    }

    #[test]
    fn a_map_may_be_reordered_but_not_cut_or_changed() {
        let (payload, body) = stamped(Body::Map);
        let mut entries: Vec<_> = payload.entries(str::from_utf8(&body).unwrap()).collect();
        entries.reverse();
        let decode = |entries: &[(&str, &str)]| {
            payload.decode_map(entries.iter().map(|(k, v)| (k.as_bytes(), v.as_bytes())))
        };
        assert_eq!(decode(&entries), Some(STAMP));
        assert_eq!(decode(&entries[1..]), None);
        entries[0].1 = "other";
        assert_eq!(decode(&entries), None);
    }
}
