//! The properties that `--properties` puts on every message, and the check that they arrive.

use std::ops::Range;

/// Returns the property names and values, which are the same on every message.
pub(super) fn properties(count: u16) -> Vec<(String, String)> {
    (0..count).map(|index| (format!("p{index:02}"), format!("value-{index:02}"))).collect()
}

/// Checks the properties of one connection's messages. A broker encodes the same properties as the
/// same bytes each time, so every message after the first needs only one comparison. A message's
/// "head" is all of its bytes before the body.
pub(super) struct PropertyCheck {
    expected: Vec<(String, String)>,
    /// The bytes from the first property to the last, in the latest head that was fully parsed.
    known_bytes: Option<Vec<u8>>,
    /// The number of bytes that followed `known_bytes` in that head.
    suffix_len: usize,
}

impl PropertyCheck {
    pub(super) fn new(count: u16) -> Self {
        Self { expected: properties(count), known_bytes: None, suffix_len: 0 }
    }

    /// Returns whether `head` has the known property bytes at the known position. It does not parse
    /// `head`.
    #[inline]
    pub(super) fn recognizes(&self, head: &[u8]) -> bool {
        let is_present =
            |known_bytes| head[..head.len().saturating_sub(self.suffix_len)].ends_with(known_bytes);
        self.expected.is_empty() || self.known_bytes.as_deref().is_some_and(is_present)
    }

    /// Returns whether `found` includes every expected property, and if so remembers their bytes.
    /// The names and values in `found` must be slices of `head`.
    pub(super) fn learn<'a>(
        &mut self,
        head: &'a [u8],
        found: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> bool {
        let offset = |at: *const u8| at.addr() - head.as_ptr().addr();
        let mut missing: Vec<_> = self.expected.iter().collect();
        let mut span: Option<Range<usize>> = None;
        for (name, value) in found {
            let is_match =
                |(n, v): &&(String, String)| (n.as_bytes(), v.as_bytes()) == (name, value);
            if let Some(index) = missing.iter().position(is_match) {
                missing.remove(index);
                let start = span.map_or(offset(name.as_ptr()), |span| span.start);
                span = Some(start..offset(value.as_ptr_range().end));
            }
        }
        if let Some(span) = span.filter(|_| missing.is_empty()) {
            // One more byte on each side is included, so that a longer name or value does not
            // match.
            let span = span.start.saturating_sub(1)..head.len().min(span.end + 1);
            (self.suffix_len, self.known_bytes) =
                (head.len() - span.end, Some(head[span].to_vec()));
        }
        missing.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(check: &mut PropertyCheck, head: &str) -> bool {
        let pairs = head.split(' ').filter_map(|pair| pair.split_once('='));
        let found = pairs.map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        check.recognizes(head.as_bytes()) || check.learn(head.as_bytes(), found)
    }

    #[test]
    fn properties_may_move_but_not_change_or_go_missing() {
        let mut check = PropertyCheck::new(2);
        assert!(passes(&mut check, "id=9 p00=value-00 p01=value-01 end"));
        assert!(check.recognizes(b"id=10 p00=value-00 p01=value-01 end"));
        assert!(!passes(&mut check, "id=9 xp00=value-00 p01=value-01 end"));
        assert!(!passes(&mut check, "id=9 p00=value-00 p01=value-02 end"));
        assert!(!passes(&mut check, "id=9 p00=value-00 p00=value-00 end"));
        assert!(passes(&mut check, "p01=value-01 id=9 p00=value-00"));
    }
}
