//! Decides which dead letters failed for the same reason.

use std::fmt;
use std::str::FromStr;

use ferrymq_jms::{DeadLetter, Message};
use uuid::Uuid;
use uuid::fmt::Hyphenated;
use xxhash_rust::xxh3::xxh3_128;

/// What stands for a number or an id in a pattern.
const PLACEHOLDER: char = '#';

/// The characters that join the parts of one number, address or time.
const JOINERS: [char; 7] = ['.', ',', ':', '-', '/', '_', '+'];

/// A word of this many hexadecimal letters is an id, even without a digit.
const MIN_HEX_LETTERS: usize = 8;
/// A word of this length that has a digit is an id if its characters keep changing their kind.
const MIN_RANDOM_LENGTH: usize = 12;

/// Identifies the dead letters that have one origin and the same [pattern](reason_pattern) of
/// reason. It is a hash of those, so it stays the same across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReasonGroupId(pub(super) u128);

impl ReasonGroupId {
    /// Returns the group of a message. All messages that are not dead letters form one group.
    pub(in crate::manage) fn of(message: &Message) -> Self {
        Self(dead_letter(message).map_or(
            0,
            |DeadLetter { origin, subscription, reason, .. }| {
                let (pattern, name) = (reason_pattern(reason), origin.name());
                let numbers = [origin.kind() as u64, subscription.unwrap_or(0), name.len() as u64];
                let numbers = numbers.map(u64::to_le_bytes);
                xxh3_128(&[numbers.as_flattened(), name.as_bytes(), pattern.as_bytes()].concat())
            },
        ))
    }
}

impl fmt::Display for ReasonGroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for ReasonGroupId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
        id.map(Self).ok_or_else(|| format!("{text:?} is not a group that the broker listed"))
    }
}

pub(super) fn dead_letter(message: &Message) -> Option<&DeadLetter> {
    message.broker_annotations()?.dead_letter.as_ref()
}

/// Returns `reason` with `#` in place of each number and id.
pub(super) fn reason_pattern(reason: &str) -> String {
    let (mut pattern, mut rest) = (String::with_capacity(reason.len()), reason);
    while let Some(start) = rest.find(|character: char| character.is_ascii_alphanumeric()) {
        pattern += &rest[..start];
        rest = &rest[start..];
        let uuid = rest.get(..Hyphenated::LENGTH).filter(|text| Uuid::try_parse(text).is_ok());
        let word_length = rest.bytes().take_while(u8::is_ascii_alphanumeric).count();
        let word = uuid.unwrap_or(&rest[..word_length]);
        rest = &rest[word.len()..];
        if uuid.is_some() || is_id(word) {
            push_placeholder(&mut pattern);
        } else if let Some(digits) = word.find(is_digit) {
            pattern += &word[..digits];
            push_placeholder(&mut pattern);
            pattern += word[digits..].trim_start_matches(is_digit);
        } else {
            pattern += word;
        }
    }
    pattern + rest
}

fn is_digit(character: char) -> bool {
    character.is_ascii_digit()
}

/// Returns whether a whole word is a number or an id. In a word such as `order17` or `30ms`, only
/// the digits are.
fn is_id(word: &str) -> bool {
    let kind = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
    let runs = || word.as_bytes().chunk_by(|a, b| kind(a) == kind(b));
    let digit_runs = runs().filter(|run| run[0].is_ascii_digit()).count();
    let is_hex = word.trim_start_matches("0x").bytes().all(|byte| byte.is_ascii_hexdigit());
    match digit_runs {
        0 => is_hex && word.len() >= MIN_HEX_LETTERS,
        1 => is_hex || word.len() >= MIN_RANDOM_LENGTH && 2 * runs().count() >= word.len(),
        _ => true,
    }
}

/// Adds a placeholder, which takes in a minus sign or a placeholder that is joined to it.
fn push_placeholder(pattern: &mut String) {
    let joined = pattern.strip_suffix(JOINERS).and_then(|text| text.strip_suffix(PLACEHOLDER));
    let signed = pattern.strip_suffix('-').filter(|text| !text.ends_with(char::is_alphanumeric));
    pattern.truncate(joined.or(signed).unwrap_or(pattern).len());
    pattern.push(PLACEHOLDER);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn numbers_and_ids_are_replaced_and_words_are_kept() {
        for (reason, pattern) in [
            ("no such order-17 (row 1,234)", "no such order-# (row #)"),
            ("user42 timed out after 30ms", "user# timed out after #ms"),
            ("10.0.0.7:5432 refused at 2027-01-04T08:30:00Z", "# refused at #Z"),
            ("cus_Nf3kLpQzXwAbcd got an Http2StreamError", "cus_# got an Http#StreamError"),
            ("a Base64Exception faced ID:ferrymq-17-4", "a Base#Exception faced ID:ferrymq-#"),
            ("订单17不存在", "订单#不存在"),
        ] {
            assert_eq!(reason_pattern(reason), pattern);
        }
    }

    fn number_or_id() -> impl Strategy<Value = String> {
        prop_oneof![
            any::<i64>().prop_map(|number| number.to_string()),
            any::<(i32, u16)>().prop_map(|(whole, part)| format!("{whole}.{part}")),
            any::<u128>().prop_map(|bits| Uuid::from_u128(bits).to_string()),
            any::<u64>().prop_map(|bits| format!("{bits:#x}")),
            any::<std::net::Ipv4Addr>().prop_map(|address| address.to_string()),
            "[a-f]{8}(-[a-f]{4}){3}-[a-f]{12}",
            "[0-9A-F]{8,40}",
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_pattern_has_all_the_words_and_none_of_the_ids(
            parts in prop::collection::vec(("[g-zé]{1,9}[ =('\"]", number_or_id()), 0..5),
        ) {
            let reason: String = parts.iter().map(|(word, id)| format!("{word}{id}; ")).collect();
            let pattern: String = parts.iter().map(|(word, _)| format!("{word}#; ")).collect();
            prop_assert_eq!(reason_pattern(&reason), pattern);
        }

        #[test]
        fn any_text_has_a_pattern_without_digits(reason in "[0-9a-fx#.é -]{0,60}|.*") {
            let pattern = reason_pattern(&reason);
            prop_assert!(!pattern.contains(is_digit) && pattern.len() <= reason.len());
        }
    }
}
