//! Searches message bodies for a text.

use ferrymq_jms::{Body, Condition, Message, Refusal, Value, json};
use memchr::memmem::Finder;

/// The length of the longest text that can be searched for.
const MAX_TEXT_BYTES: usize = 1000;

/// A body is converted to upper case in pieces of this size, so that a large one is never copied.
const PIECE_BYTES: usize = 64 << 10;

/// A text that the body of a message must contain. Case is ignored.
#[derive(Clone, Debug)]
pub struct BodySearch(Box<Finder<'static>>);

impl BodySearch {
    /// Creates the search for `text`, which must be neither empty nor very long.
    pub fn new(text: &str) -> Result<Self, Refusal> {
        if !(1..=MAX_TEXT_BYTES).contains(&text.len()) {
            let reason = format!("the text to search for must have 1 to {MAX_TEXT_BYTES} bytes");
            return Err(Condition::Invalid.because(reason));
        }
        // Unlike lower case, the upper case of a character does not depend on its neighbours.
        Ok(Self(Finder::new(&text.to_uppercase()).into_owned().into()))
    }

    /// Returns whether the body contains the text. A structured body is searched as JSON.
    pub(super) fn matches(&self, message: &Message) -> bool {
        let value = match message.body() {
            Body::Message => return false,
            Body::Text(bytes) | Body::Bytes(bytes) | Body::Serialized(bytes) => {
                return self.occurs_in(&bytes);
            }
            Body::Map(entries) => Value::Map(entries),
            Body::Stream(values) => Value::List(values),
            Body::Object(value) => value,
        };
        self.occurs_in(json::to_text(&value).as_bytes())
    }

    fn occurs_in(&self, bytes: &[u8]) -> bool {
        // The pieces overlap by the longest possible match, in which each character has four bytes.
        let length = PIECE_BYTES + 4 * self.0.needle().len();
        (0..bytes.len()).step_by(PIECE_BYTES).any(|start| {
            let piece = &bytes[start..bytes.len().min(start + length)];
            let upper_case = match str::from_utf8(piece) {
                Ok(text) => text.to_uppercase(),
                Err(_) => String::from_utf8_lossy(piece).to_uppercase(),
            };
            self.0.find(upper_case.as_bytes()).is_some()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_found_in_any_case_across_pieces_and_among_binary_data() {
        let search = BodySearch::new("Größe ος").unwrap();
        for start in PIECE_BYTES - 14..PIECE_BYTES + 2 {
            let body = [&vec![0xff; start], "GRÖSSE ΟΣΟ".as_bytes(), &[0; 9]].concat();
            assert!(search.occurs_in(&body), "{start}");
            assert!(!search.occurs_in(&body[..start + 10]), "{start}");
        }
    }
}
