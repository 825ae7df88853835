//! Formats numbers, times and users' text for display.

use std::fmt::Debug;

use bytesize::ByteSize;
use ferrymq_system::clock;
use indicatif::HumanCount;

/// Formats a number with thousands separators, such as `12,345`.
pub(super) fn count(number: impl TryInto<u64>) -> String {
    HumanCount(number.try_into().unwrap_or(u64::MAX)).to_string()
}

/// Formats a number with its noun, such as `1 message` or `2 messages`.
pub(super) fn plural(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// Formats a number in about three digits, such as `0.5`, `120` or `1.5k`.
pub(super) fn compact(number: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, unit) = units.into_iter().find(|(size, _)| number >= *size).unwrap_or((1.0, ""));
    let digits = format!("{:.*}", usize::from(number / size < 100.0), number / size);
    format!("{}{unit}", digits.trim_end_matches(".0"))
}

pub(super) fn size(bytes: impl TryInto<u64>) -> String {
    ByteSize(bytes.try_into().unwrap_or(u64::MAX)).to_string()
}

/// Formats a duration in the largest unit of which it has at least two, such as `119 s` or `2 min`.
pub(super) fn duration(millis: u64) -> String {
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "min")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| millis >= 2 * length).unwrap_or((1000, "s"));
    format!("{} {unit}", count(millis / length))
}

/// Formats the time that has passed since a timestamp.
pub(super) fn age(millis: i64) -> String {
    duration(clock::millis_since(millis))
}

/// Formats a timestamp relative to now, such as `in 5 s` or `3 min ago`.
pub(super) fn relative(millis: i64) -> String {
    match millis.saturating_sub(clock::now().millis()) {
        -999..=999 => "now".into(),
        ahead @ 0.. => format!("in {}", duration(ahead.unsigned_abs())),
        behind => format!("{} ago", duration(behind.unsigned_abs())),
    }
}

/// Formats a timestamp in full, such as `2027-01-01 08:30:00.000 UTC`.
pub(super) fn date_time(millis: i64) -> String {
    match clock::rfc3339(millis) {
        Some(time) => time.replace('T', " ").replace('Z', " UTC"),
        None => format!("{millis} ms after 1970"),
    }
}

/// Formats the hour and minute of a timestamp, such as `at 08:30 UTC`.
pub(super) fn time_of_day(millis: i64) -> String {
    let minutes = millis.div_euclid(60_000).rem_euclid(24 * 60);
    format!("at {:02}:{:02} UTC", minutes / 60, minutes % 60)
}

/// Truncates `text` to `max_chars` characters. Control characters, which a browser would hide or
/// act on, are replaced with visible symbols.
pub(super) fn clip(text: &str, max_chars: usize) -> String {
    let mut characters = text.chars().map(|character| match character {
        '\n' | '\r' | '\t' => character,
        '\0'..' ' => char::from_u32(0x2400 + u32::from(character)).unwrap_or('\u{fffd}'),
        // Bidirectional controls would reverse the text that follows them.
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{7f}'..='\u{9f}' => '\u{fffd}',
        _ => character,
    });
    let mut clipped: String = characters.by_ref().take(max_chars).collect();
    clipped.extend(characters.next().map(|_| '…'));
    clipped
}

/// Formats one of the broker's error reasons as a sentence, with a capital and a full stop.
pub(super) fn sentence(reason: &str) -> String {
    let mut rest = reason.trim_end_matches('.').chars();
    let first = rest.next().into_iter().flat_map(char::to_uppercase);
    first.chain(rest).chain(['.']).collect()
}

/// Returns the name of a one-word enum variant as it is spelled in a URL.
pub(super) fn keyword(variant: impl Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn numbers_are_grouped_or_shortened() {
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!([0.0, 0.5, 100.0, 1500.0, 2e6].map(compact), ["0", "0.5", "100", "1.5k", "2M"]);
        assert_eq!(
            [999, 119_000, 120_000, 7_200_000].map(duration),
            ["0 s", "119 s", "2 min", "2 h"]
        );
    }

    #[test]
    fn hidden_characters_are_shown() {
        assert_eq!(clip("a\0b\u{202e}c\nd", 6), "a␀b\u{fffd}c\n…");
    }

    #[test]
    fn a_time_past_the_calendar_stays_a_number() {
        const END_OF_9999: i64 = 253_402_300_799_999;
        assert_eq!(time_of_day(END_OF_9999), "at 23:59 UTC");
        assert_eq!(date_time(END_OF_9999), "9999-12-31 23:59:59.999 UTC");
        assert_eq!(date_time(END_OF_9999 + 1), "253402300800000 ms after 1970");
    }

    proptest! {
        #[test]
        fn any_time_that_a_sender_chooses_can_be_shown(millis: i64) {
            let shown = [date_time(millis), time_of_day(millis), relative(millis), age(millis)];
            prop_assert!(shown.iter().all(|text| text.len() < 40));
        }
    }
}
