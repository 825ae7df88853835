//! Arithmetic on AMQP's sequence numbers, which wrap around (RFC 1982).

/// Returns how far `a` is ahead of `b`, or zero if it is behind.
#[inline]
pub(super) fn distance_ahead(a: u32, b: u32) -> u32 {
    a.wrapping_sub(b).cast_signed().max(0).cast_unsigned()
}
