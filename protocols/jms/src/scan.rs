//! Fast searches in short text, such as a header. For so few bytes, the overhead of calling
//! `memchr` or the standard library exceeds the cost of the search.

use wide::u8x16;

const WIDTH: usize = 16;

/// Returns the index of the first byte at or after `from` that is one of `needles`. It may read
/// bytes before `from`.
#[inline(always)]
pub fn find<const N: usize>(bytes: &[u8], mut from: usize, needles: [u8; N]) -> Option<usize> {
    let matches = |block: &[u8; WIDTH]| {
        let block = u8x16::from_array(*block);
        let each = needles.map(|needle| block.simd_eq(u8x16::splat(needle)));
        each.into_iter().fold(u8x16::splat(0), |all, one| all | one).to_bitmask()
    };
    let first = |bits: u32, at: usize| (bits != 0).then(|| at + bits.trailing_zeros() as usize);
    while let Some(block) = bytes.get(from..)?.first_chunk() {
        if let found @ Some(_) = first(matches(block), from) {
            return found;
        }
        from += WIDTH;
    }
    match bytes.last_chunk() {
        Some(block) => first(matches(block) >> (WIDTH - (bytes.len() - from)), from),
        None => (from..bytes.len()).find(|at| needles.contains(&bytes[*at])),
    }
}

/// Returns whether all of `bytes` are ASCII.
#[inline(always)]
pub fn is_ascii(bytes: &[u8]) -> bool {
    match (bytes.first_chunk(), bytes.last_chunk()) {
        (Some(first), Some(last)) if bytes.len() <= 16 => {
            (u64::from_ne_bytes(*first) | u64::from_ne_bytes(*last)) & 0x8080_8080_8080_8080 == 0
        }
        _ => bytes.is_ascii(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default()
        })]

        #[test]
        fn the_searches_agree_with_a_plain_loop(text in "[a-z]{0,20}[:\né]?[a-z:]{0,30}", from in 0..60usize) {
            let bytes = text.as_bytes();
            let plain = (from..bytes.len()).find(|at| matches!(bytes[*at], b':' | b'\n'));
            prop_assert_eq!(find(bytes, from, [b':', b'\n']), plain);
            prop_assert_eq!(is_ascii(bytes), bytes.is_ascii());
        }
    }
}
