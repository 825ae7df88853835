//! Splits a byte stream into frames, however the stream is fragmented.

use std::borrow::Cow;
use std::task::Poll;

use bytes::{Buf, Bytes, BytesMut};
use ferrymq_jms::heap::{self, HeapSize};
use ferrymq_jms::scan::find;
use ferrymq_jms::{Condition, Limits, PartialMessage, Refusal, Spool};
use memchr::memchr;
use nom::bytes::complete::tag;
use nom::character::complete::{space0, usize as decimal};
use nom::combinator::all_consuming;
use nom::sequence::delimited;
use nom::{IResult, Parser};

use super::{Command, Frame, Head, Version};

const LONGEST_COMMAND_LINE: usize = "UNSUBSCRIBE\r\n".len();

/// The number of bytes of a malformed line that an error quotes.
const MAX_QUOTED: usize = 64;

/// An incomplete frame is moved to the spool once this many of its bytes have arrived.
const SPOOL_THRESHOLD: usize = 256 << 10;

/// Splits a byte stream into [`Frame`]s.
///
/// The decoder remembers how far it has scanned, so a frame costs the same however it is
/// fragmented. It refuses a frame as soon as the frame is certain to exceed a limit.
#[derive(Debug)]
pub struct Decoder {
    version: Version,
    limits: Limits,
    scan: ScanState,
    /// The bytes of the last frame that was returned, which are kept until the next call.
    frame: Bytes,
    spooled: Option<Box<Spooled>>,
}

/// A frame that is being moved from the input to a spool.
#[derive(Debug)]
struct Spooled {
    partial: Box<dyn PartialMessage>,
    /// A copy of the frame's head, so that its `receipt` can be found after an error.
    head: Box<[u8]>,
    is_complete: bool,
}

/// How far the frame at the start of the input has been scanned.
#[derive(Debug, Default)]
struct ScanState {
    command: Option<Command>,
    /// The offset after the last complete line.
    lines_end: usize,
    /// The offset at which the search for the next line feed or NUL resumes.
    searched: usize,
    header_count: usize,
    content_length: Option<usize>,
    in_body: bool,
    /// The number of the frame's bytes that have been moved from the input to the spool.
    spooled_bytes: usize,
}

/// The last frame is not included, because the call that finds no further frame releases it.
impl HeapSize for Decoder {
    #[inline]
    fn heap_size(&self) -> usize {
        let size =
            |spooled: &Spooled| heap::boxed::<Spooled>() + heap::allocation(spooled.head.len());
        self.spooled.as_deref().map_or(0, size)
    }
}

impl Decoder {
    /// Creates a decoder that enforces the `message_size`, `header_size` and `header_count` of
    /// `limits`.
    ///
    /// `CONNECT` and `CONNECTED` are decoded in the same way in every version. A decoder has no
    /// state between frames, so create a new one once the version is negotiated.
    pub fn new(version: Version, limits: &Limits) -> Self {
        let scan = ScanState::default();
        Self { version, limits: *limits, scan, frame: Bytes::new(), spooled: None }
    }

    /// Removes the next complete frame from `input`, with any heart-beats before it. Call this
    /// until it returns `None`, and until the next call only append to `input`. After an error, the
    /// rest of the stream cannot be decoded.
    #[inline]
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame<'_>>, Refusal> {
        self.decode_with(input, None)
    }

    /// Like [`Self::decode`], but moves a large incomplete frame from `input` to `spool`.
    #[inline]
    pub(crate) fn decode_with(
        &mut self,
        input: &mut BytesMut,
        spool: Option<&mut dyn Spool>,
    ) -> Result<Option<Frame<'_>>, Refusal> {
        self.frame = Bytes::new();
        if self.scan.command.is_none() {
            // Some clients pad their frames, or end them with a second NUL.
            let is_filler = |byte: &&u8| matches!(byte, b'\n' | b'\r' | b' ' | b'\t' | 0);
            input.advance(input.iter().take_while(is_filler).count());
        }
        let whole = match self.spooled {
            None => self.take_from_input(input, spool)?,
            Some(_) => self.take_from_spool(input)?,
        };
        Ok(whole.map(|(command, frame)| self.finish_frame(command, frame)))
    }

    /// Decodes the frame at the start of `input`. An incomplete frame is an error.
    pub fn decode_whole(&mut self, input: Bytes) -> Result<Frame<'_>, Refusal> {
        let cut_short = || Condition::Malformed.because("the frame is cut short");
        let (command, size) = self.measure(&input)?.ok_or_else(cut_short)?;
        Ok(self.finish_frame(command, input.slice(..size)))
    }

    /// Keeps a complete frame until the next call, and resets the scan state.
    #[inline]
    fn finish_frame(&mut self, command: Command, frame: Bytes) -> Frame<'_> {
        let head_size = std::mem::take(&mut self.scan).lines_end;
        self.frame = frame;
        let head = Head::new(&self.frame[..head_size], command, self.version);
        Frame { command, bytes: &self.frame, head }
    }

    /// After an error, returns a header of the frame that failed, if the header came before the
    /// error.
    pub fn header_of_failed_frame<'a>(
        &'a self,
        input: &'a [u8],
        name: &str,
    ) -> Option<Cow<'a, str>> {
        let start = self.spooled.as_ref().map_or(input, |spooled| &spooled.head);
        Head::new(start.get(..self.scan.lines_end)?, self.scan.command?, self.version).get(name)
    }

    /// Continues scanning the frame at the start of `input`. Returns its command and size once it
    /// is complete.
    #[inline]
    pub(crate) fn measure(&mut self, input: &[u8]) -> Result<Option<(Command, usize)>, Refusal> {
        if self.scan.command.is_none() {
            self.read_command(input)?;
        }
        let Some(command) = self.scan.command else { return Ok(None) };
        while !self.scan.in_body {
            if !self.read_line(input)? {
                return Ok(None);
            }
        }
        Ok(self.find_end(input)?.map(|size| (command, size)))
    }

    /// Returns the size of the head of the frame that [`Self::measure`] scanned.
    pub(crate) fn head_size(&self) -> usize {
        self.scan.lines_end
    }

    #[inline]
    fn take_from_input(
        &mut self,
        input: &mut BytesMut,
        spool: Option<&mut dyn Spool>,
    ) -> Result<Option<(Command, Bytes)>, Refusal> {
        if let Some((command, size)) = self.measure(input)? {
            return Ok(Some((command, input.split_to(size).freeze())));
        }
        let ScanState { in_body, lines_end, content_length, .. } = self.scan;
        let Some(spool) = spool.filter(|_| in_body && input.len() >= SPOOL_THRESHOLD) else {
            return Ok(None);
        };
        let partial = spool.begin(content_length.map(|length| lines_end + length + 1));
        let head = input[..lines_end].into();
        self.spooled = Some(Box::new(Spooled { partial, head, is_complete: false }));
        self.take_from_spool(input)
    }

    /// Moves the bytes of the spooled frame from `input` to the spool. Returns the frame once it is
    /// complete and the spool has handed it back.
    #[cold]
    fn take_from_spool(
        &mut self,
        input: &mut BytesMut,
    ) -> Result<Option<(Command, Bytes)>, Refusal> {
        let is_complete = self.spooled.as_ref().is_some_and(|spooled| spooled.is_complete);
        let rest = if is_complete { Some(0) } else { self.find_end(input)? };
        let Some(spooled) = &mut self.spooled else { return Ok(None) };
        let piece = &input[..rest.unwrap_or(input.len())];
        if !piece.is_empty() {
            spooled.partial.append(piece);
            self.scan.spooled_bytes += piece.len();
            input.advance(piece.len());
        }
        spooled.is_complete = rest.is_some();
        if spooled.is_complete
            && let Poll::Ready(frame) = spooled.partial.finish()
        {
            let whole = self.scan.command.zip(Some(frame?));
            self.spooled = None;
            return Ok(whole);
        }
        Ok(None)
    }

    #[inline]
    fn read_command(&mut self, input: &[u8]) -> Result<(), Refusal> {
        let visible = &input[..input.len().min(LONGEST_COMMAND_LINE)];
        let line = match visible.iter().position(|byte| matches!(byte, b'\n' | 0)) {
            Some(end) => &visible[..=end],
            None if visible.len() < LONGEST_COMMAND_LINE => return Ok(()),
            None => visible,
        };
        let name = line.strip_suffix(b"\n").map_or(line, <[u8]>::trim_ascii_end);
        let command = Command::named(name).ok_or_else(|| malformed("unknown command", name))?;
        self.scan.command = Some(command);
        (self.scan.lines_end, self.scan.searched) = (line.len(), line.len());
        Ok(())
    }

    /// Scans the next line of the head. Returns false if the line is incomplete.
    #[inline(always)]
    fn read_line(&mut self, input: &[u8]) -> Result<bool, Refusal> {
        let Limits { header_size, header_count, message_size, .. } = self.limits;
        let scan = &mut self.scan;
        let visible = &input[..input.len().min(header_size).min(message_size)];
        let Some(end) = find(visible, scan.searched, [b'\n', 0]) else {
            if visible.len() == message_size {
                return Err(too_large(message_size));
            } else if visible.len() == header_size {
                let reason = format!("the headers pass the limit of {header_size} bytes");
                return Err(Condition::LimitExceeded.because(reason + " (header_size)"));
            }
            scan.searched = visible.len();
            return Ok(false);
        };
        let (start, line) = (scan.lines_end, strip_cr(&input[scan.lines_end..end]));
        let command = scan.command;
        if input[end] == 0 {
            return Err(bad_line("a NUL comes before the blank line, after", line, command));
        }
        (scan.lines_end, scan.searched) = (end + 1, end + 1);
        if line.is_empty() {
            scan.in_body = true;
            return Ok(true);
        }
        scan.header_count += 1;
        if scan.header_count > header_count {
            let reason = format!("the headers pass the limit of {header_count} entries");
            return Err(Condition::LimitExceeded.because(reason + " (header_count)"));
        }
        let colon = find(visible, start, [b':', b'\n']).filter(|colon| *colon < end);
        let (mut name, value) = line.split_at(colon.unwrap_or(start) - start);
        if self.version == Version::V1_0 {
            name = name.trim_ascii();
        }
        if name.is_empty() {
            return Err(bad_line("a header must be name:value, not", line, command));
        }
        // A client that copies the headers of a `MESSAGE` into its `ACK` sends a length but no body.
        if name == b"content-length"
            && scan.content_length.is_none()
            && command.is_some_and(Command::has_body)
        {
            let (_, length) = octet_count(value).map_err(|_| {
                malformed("content-length must be a count of octets, not", &value[1..])
            })?;
            scan.content_length = Some(length);
        }
        Ok(true)
    }

    /// Returns how many bytes of `input` belong to the frame, or `None` if its end has not arrived.
    #[inline]
    fn find_end(&mut self, input: &[u8]) -> Result<Option<usize>, Refusal> {
        let (limit, spooled_bytes) = (self.limits.message_size, self.scan.spooled_bytes);
        if let Some(length) = self.scan.content_length {
            let end = self.scan.lines_end.saturating_add(length);
            return match input.get(end - spooled_bytes) {
                _ if end >= limit => Err(too_large(limit)),
                None => Ok(None),
                Some(0) => Ok(Some(end - spooled_bytes + 1)),
                Some(_) => Err(Condition::Malformed
                    .because(format!("content-length is {length}, but no NUL follows there"))),
            };
        }
        let visible = &input[..input.len().min(limit - spooled_bytes)];
        let searched = self.scan.searched - spooled_bytes;
        match memchr(0, &visible[searched..]) {
            Some(found) => Ok(Some(searched + found + 1)),
            None if spooled_bytes + visible.len() == limit => Err(too_large(limit)),
            None => {
                self.scan.searched = spooled_bytes + visible.len();
                Ok(None)
            }
        }
    }
}

#[inline]
fn octet_count(value: &[u8]) -> IResult<&[u8], usize, ()> {
    all_consuming(delimited((tag(&b":"[..]), space0), decimal, space0)).parse(value)
}

#[inline]
fn strip_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Returns the error for a malformed header line. A line of a handshake frame is not quoted,
/// because it may be part of a password.
#[cold]
fn bad_line(what: &str, line: &[u8], command: Option<Command>) -> Refusal {
    match command {
        Some(command) if command.is_handshake() => {
            Condition::Malformed.because(format!("{what} a line of {}", command.name()))
        }
        _ => malformed(what, line),
    }
}

#[cold]
fn malformed(what: &str, text: &[u8]) -> Refusal {
    const PASSCODE: &[u8] = b"passcode";
    // The quotation stops after `passcode`, so that no password reaches an error or the log.
    let secret =
        text.windows(PASSCODE.len()).position(|candidate| candidate.eq_ignore_ascii_case(PASSCODE));
    let shown = secret.map_or(text.len(), |start| start + PASSCODE.len());
    let text = String::from_utf8_lossy(&text[..shown.min(MAX_QUOTED)]);
    Condition::Malformed.because(format!("{what} {text:?}"))
}

#[cold]
fn too_large(limit: usize) -> Refusal {
    Condition::TooLarge
        .because(format!("the frame passes the limit of {limit} bytes (message_size)"))
}
