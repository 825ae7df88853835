//! Writing for people and for scripts. No text of a message or a broker can command a terminal.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::Failure;
use ferrymq_system::clock;

/// Writes a line to standard output.
pub(super) fn line(text: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{text}").map_err(Failure::of_output)
}

/// Writes a line to standard error, where nobody may be reading.
pub(super) fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(text.as_bytes(), &[]));
}

/// One line of JSON, with escapes for all that a terminal would obey.
pub(super) fn json(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("its keys are strings");
    if !json.contains(is_command) {
        return json;
    }
    let escape = |c| if is_command(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(escape).collect()
}

/// Shows as escapes what is no UTF-8, and all that a terminal would obey except what is `kept`.
pub(super) fn harmless(bytes: &[u8], kept: &[char]) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match is_command(c) && !kept.contains(&c) {
                true => shown.extend(c.escape_default()),
                false => shown.push(c),
            }
        }
        let _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

/// Control characters, and those that reorder the text around them.
fn is_command(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes a table to standard output.
pub(super) fn table<const N: usize>(
    headings: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<(), Failure> {
    line(&tabulate(headings, rows))
}

/// A heading that begins with `>` is that of a column of numbers.
pub(in crate::cli) fn tabulate<const N: usize>(
    headings: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if let Some(headings) = headings {
        table.set_header(headings.map(|heading| heading.trim_start_matches('>')));
    }
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| harmless(cell.as_bytes(), &[]))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if headings.is_some_and(|headings| headings[index].starts_with('>')) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// To the second, in its two largest units, such as `3h 25m`.
pub(super) fn age(millis: u64) -> String {
    let exact = humantime::format_duration(Duration::from_secs(millis / 1000)).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// The age of a moment in milliseconds since 1970.
pub(super) fn since(moment: i64) -> String {
    age(clock::millis_since(moment))
}

pub(super) fn messages(count: impl Into<u64>) -> String {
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
        fn no_bytes_reach_a_terminal_as_a_command(bytes: Vec<u8>) {
            prop_assert!(!harmless(&bytes, &[]).contains(char::is_control));
        }

        #[test]
        fn json_is_harmless_and_reads_back(characters: Vec<char>) {
            let text: String = characters.into_iter().chain(['\u{9b}', '\u{7f}']).collect();
            prop_assert!(!json(&text).contains(is_command));
            prop_assert_eq!(serde_json::from_str::<String>(&json(&text)).unwrap(), text);
        }
    }

    #[test]
    fn what_is_harmless_stays_as_it_is() {
        assert_eq!(harmless("é\t\x1b[2J\n".as_bytes(), &['\n']), "é\\t\\u{1b}[2J\n");
        assert_eq!(harmless(b"a\xff", &[]), "a\\xff");
    }
}
