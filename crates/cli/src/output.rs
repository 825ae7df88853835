//! Formats output for people and for scripts. Control characters are escaped, so that text from a
//! message or a broker cannot control the terminal.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use ferrymq_system::clock;
use serde::Serialize;

use crate::Failure;

/// Writes a line to standard output.
pub(crate) fn line(text: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{text}").map_err(Failure::from_write_error)
}

/// Writes a line to standard error, and ignores a failure to write it.
pub(crate) fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", escape_for_terminal(text.as_bytes(), &[]));
}

/// Formats `value` as one line of JSON, with all control characters escaped.
pub(crate) fn json(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value)
        .expect("the value has only string keys, so it serializes as JSON");
    if !json.contains(is_control) {
        return json;
    }
    let escape = |c| if is_control(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(escape).collect()
}

/// Escapes invalid UTF-8, and every control character that is not in `kept`.
pub(crate) fn escape_for_terminal(bytes: &[u8], kept: &[char]) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match is_control(c) && !kept.contains(&c) {
                true => shown.extend(c.escape_default()),
                false => shown.push(c),
            }
        }
        let _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

/// Returns whether `c` is a control character or a bidirectional override, which reorders text.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes a table to standard output.
pub(crate) fn table<const N: usize>(
    headings: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<(), Failure> {
    line(&tabulate(headings, rows))
}

/// Formats a table, and escapes its cells. A heading that begins with `>` marks a right-aligned
/// column.
pub fn tabulate<const N: usize>(
    headings: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if let Some(headings) = headings {
        table.set_header(headings.map(|heading| heading.trim_start_matches('>')));
    }
    table.add_rows(
        rows.into_iter().map(|row| row.map(|cell| escape_for_terminal(cell.as_bytes(), &[]))),
    );
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if headings.is_some_and(|headings| headings[index].starts_with('>')) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Formats a duration in its two largest units, down to seconds, such as `3h 25m`.
pub(crate) fn age(millis: u64) -> String {
    let exact = humantime::format_duration(Duration::from_secs(millis / 1000)).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Formats the time since `moment`, a Unix time in milliseconds.
pub(crate) fn since(moment: i64) -> String {
    age(clock::millis_since(moment))
}

pub(crate) fn messages(count: impl Into<u64>) -> String {
    match count.into() {
        1 => "1 message".into(),
        count => format!("{count} messages"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..Default::default() })]

        #[test]
        fn no_control_character_reaches_the_terminal(bytes: Vec<u8>) {
            prop_assert!(!escape_for_terminal(&bytes, &[]).contains(char::is_control));
        }

        #[test]
        fn json_has_no_control_characters_and_reads_back(characters: Vec<char>) {
            let text: String = characters.into_iter().chain(['\u{9b}', '\u{7f}']).collect();
            prop_assert!(!json(&text).contains(is_control));
            prop_assert_eq!(serde_json::from_str::<String>(&json(&text)).unwrap(), text);
        }
    }

    #[test]
    fn only_control_characters_and_invalid_bytes_are_escaped() {
        assert_eq!(escape_for_terminal("é\t\x1b[2J\n".as_bytes(), &['\n']), "é\\t\\u{1b}[2J\n");
        assert_eq!(escape_for_terminal(b"a\xff", &[]), "a\\xff");
    }
}
