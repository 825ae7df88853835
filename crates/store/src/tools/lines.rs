//! Reads and writes JSON lines. Each line ends with a checksum of itself and all earlier lines.

use std::io::{BufRead, Read, Write};

use crc32fast::Hasher;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Error;

/// The first line identifies the file. Its low limit stops an unrelated file from being read far.
const MAX_FIRST_LINE: u64 = 4 << 10;
/// Enough for the largest message that a broker accepts, in base64, with room to spare.
const MAX_LINE: u64 = 3 << 29;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Returns the checksum field that replaces the closing brace of a line's object.
fn checksum_suffix(checksum: &Hasher) -> String {
    format!(r#","crc":"{:08x}"}}"#, checksum.clone().finalize())
}

pub(super) struct LineWriter<W> {
    output: W,
    line: Vec<u8>,
    checksum: Hasher,
}

impl<W: Write> LineWriter<W> {
    pub(super) fn new(output: W) -> Self {
        Self { output, line: Vec::new(), checksum: Hasher::new() }
    }

    pub(super) fn write(&mut self, object: &impl Serialize) -> Result<(), Error> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, object)
            .expect("an export line can be serialized as JSON");
        self.line.pop();
        self.checksum.update(&self.line);
        self.output.write_all(&self.line).map_err(Error::Write)?;
        writeln!(self.output, "{}", checksum_suffix(&self.checksum)).map_err(Error::Write)
    }

    pub(super) fn flush(&mut self) -> Result<(), Error> {
        self.output.flush().map_err(Error::Write)
    }
}

pub(super) struct LineReader<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    checksum: Hasher,
}

impl<R: BufRead> LineReader<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0, checksum: Hasher::new() }
    }

    /// Reads the next line that is not blank, without verifying it. A byte order mark and trailing
    /// white space, which editors and file transfers may add, are removed.
    pub(super) fn advance(&mut self) -> Result<Option<&[u8]>, Error> {
        let limit = if self.number == 0 { MAX_FIRST_LINE } else { MAX_LINE };
        loop {
            self.line.clear();
            self.number += 1;
            let mut input = self.input.by_ref().take(limit);
            if input.read_until(b'\n', &mut self.line).map_err(Error::Read)? == 0 {
                return Ok(None);
            } else if self.number == 1 && self.line.starts_with(BYTE_ORDER_MARK) {
                self.line.drain(..BYTE_ORDER_MARK.len());
            }
            self.line.truncate(self.line.trim_ascii_end().len());
            if !self.line.is_empty() {
                return Ok(Some(&self.line));
            }
        }
    }

    /// Verifies and parses the line that [`Self::advance`] read.
    pub(super) fn parse<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let content = self.line.len().saturating_sub(checksum_suffix(&self.checksum).len());
        self.checksum.update(&self.line[..content]);
        if self.line[content..] != *checksum_suffix(&self.checksum).as_bytes() {
            let what = "it fails its checksum: it was altered or cut short, \
                or a line before it is missing";
            return Err(self.error(what));
        }
        self.line.truncate(content);
        self.line.push(b'}');
        serde_json::from_slice(&self.line).map_err(|error| self.error(error))
    }

    pub(super) fn error(&self, what: impl ToString) -> Error {
        Error::Line { line: self.number, what: what.to_string() }
    }
}
