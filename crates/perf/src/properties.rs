//! The properties that `--properties` puts on every message, and the check that they arrive.

use std::ops::Range;

/// Names and values that are the same on every message.
pub(super) fn properties(count: u16) -> Vec<(String, String)> {
    (0..count).map(|index| (format!("p{index:02}"), format!("value-{index:02}"))).collect()
}

/// Checks one connection's messages. A broker writes the same properties in the same bytes each
/// time, so after the first message one comparison does for all of them.
pub(super) struct PropertyCheck {
    expected: Vec<(String, String)>,
    /// The bytes from the first property to the last, in the latest head that was read in full.
    run: Option<Vec<u8>>,
    /// How many bytes of that head came after them.
    after: usize,
}

impl PropertyCheck {
    pub(super) fn new(count: u16) -> Self {
        Self { expected: properties(count), run: None, after: 0 }
    }

    /// Whether all that precedes a body is known to hold the properties, without reading it.
    #[inline]
    pub(super) fn recognizes(&self, head: &[u8]) -> bool {
        let is_there = |run| head[..head.len().saturating_sub(self.after)].ends_with(run);
        self.expected.is_empty() || self.run.as_deref().is_some_and(is_there)
    }

    /// Whether the properties are among `found`, whose names and values lie in `head`.
    pub(super) fn learn<'a>(
        &mut self,
        head: &'a [u8],
        found: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> bool {
        let offset = |at: *const u8| at.addr() - head.as_ptr().addr();
        let mut missing: Vec<_> = self.expected.iter().collect();
        let mut span: Option<Range<usize>> = None;
        for (name, value) in found {
            let is_it = |(n, v): &&(String, String)| (n.as_bytes(), v.as_bytes()) == (name, value);
            if let Some(index) = missing.iter().position(is_it) {
                missing.remove(index);
                let start = span.map_or(offset(name.as_ptr()), |span| span.start);
                span = Some(start..offset(value.as_ptr_range().end));
            }
        }
        if let Some(span) = span.filter(|_| missing.is_empty()) {
            // With the byte on either side, so that a longer name or value does not pass.
            let span = span.start.saturating_sub(1)..head.len().min(span.end + 1);
            (self.after, self.run) = (head.len() - span.end, Some(head[span].to_vec()));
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
