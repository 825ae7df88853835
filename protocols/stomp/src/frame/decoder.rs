//! Finding where frames end, in a stream that arrives in any pieces.

use std::borrow::Cow;
use std::task::Poll;

use bytes::{Buf, Bytes, BytesMut};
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

/// How much of a peer's bad line an error quotes.
const QUOTED: usize = 64;

/// An unfinished frame goes to the spool once there is this much of it.
const SPOOL_FROM: usize = 256 << 10;

/// Cuts a byte stream into [`Frame`]s.
///
/// It remembers how far it has looked, so a frame costs the same however it is split. It
/// refuses a frame as soon as that is certain to pass a limit.
#[derive(Debug)]
pub struct Decoder {
    version: Version,
    limits: Limits,
    progress: Progress,
    /// The frame that was last returned, until the next call.
    frame: Bytes,
    spooled: Option<Box<Spooled>>,
}

/// A frame that is being moved from the input to a spool.
#[derive(Debug)]
struct Spooled {
    partial: Box<dyn PartialMessage>,
    /// A copy, to salvage from.
    head: Box<[u8]>,
    is_whole: bool,
}

/// What is known of the frame at the start of the input.
#[derive(Debug, Default)]
struct Progress {
    command: Option<Command>,
    /// The end of the last whole line.
    lines_end: usize,
    /// Nothing before this is the end of line or NUL that is looked for.
    searched: usize,
    header_count: usize,
    content_length: Option<usize>,
    in_body: bool,
    /// How much of it has left the input for a spool.
    moved: usize,
}

impl Decoder {
    /// A decoder that keeps to the `message_size`, `header_size` and `header_count` of `limits`.
    ///
    /// `CONNECT` and `CONNECTED` read the same in every version. Between frames a decoder has no
    /// state, so make another when the version is agreed.
    pub fn new(version: Version, limits: &Limits) -> Self {
        let progress = Progress::default();
        Self { version, limits: *limits, progress, frame: Bytes::new(), spooled: None }
    }

    /// Takes the next whole frame from `input`, with any heart-beats before it. Call it until it
    /// gives `None`, and then only append to `input`. After an error the stream is beyond use.
    #[inline]
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame<'_>>, Refusal> {
        self.decode_with(input, None)
    }

    /// As [`Self::decode`], but a large frame waits for its end in `spool`, not in `input`.
    #[inline]
    pub(crate) fn decode_with(
        &mut self,
        input: &mut BytesMut,
        spool: Option<&mut dyn Spool>,
    ) -> Result<Option<Frame<'_>>, Refusal> {
        self.frame = Bytes::new();
        if self.progress.command.is_none() {
            input.advance(input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r')).count());
        }
        let whole = match self.spooled {
            None => self.take_from_input(input, spool)?,
            Some(_) => self.take_from_spool(input)?,
        };
        let Some((command, frame)) = whole else { return Ok(None) };
        self.open(command, frame).map(Some)
    }

    /// Reads the frame that `input` begins with, all of which must be there.
    pub fn decode_whole(&mut self, input: Bytes) -> Result<Frame<'_>, Refusal> {
        let cut_short = || Condition::Malformed.because("the frame is cut short");
        let (command, size) = self.measure(&input)?.ok_or_else(cut_short)?;
        self.open(command, input.slice(..size))
    }

    #[inline]
    fn open(&mut self, command: Command, frame: Bytes) -> Result<Frame<'_>, Refusal> {
        let head_size = std::mem::take(&mut self.progress).lines_end;
        self.frame = frame;
        let text = simdutf8::basic::from_utf8(&self.frame[..head_size])
            .map_err(|_| Condition::Malformed.because("a header is not UTF-8"))?;
        let head = Head::new(text, command, self.version);
        head.check_escapes()?;
        Ok(Frame { command, bytes: &self.frame, head })
    }

    /// After an error, a header of the frame at fault, if it came before the fault.
    pub fn salvage<'a>(&'a self, input: &'a [u8], name: &str) -> Option<Cow<'a, str>> {
        let start = self.spooled.as_ref().map_or(input, |spooled| &spooled.head);
        let text = str::from_utf8(start.get(..self.progress.lines_end)?).ok()?;
        Head::new(text, self.progress.command?, self.version).get(name)
    }

    /// The command and size of the frame at the start of `input`, once all of it is there.
    #[inline]
    pub(crate) fn measure(&mut self, input: &[u8]) -> Result<Option<(Command, usize)>, Refusal> {
        if self.progress.command.is_none() {
            self.read_command(input)?;
        }
        let Some(command) = self.progress.command else { return Ok(None) };
        while !self.progress.in_body {
            if !self.read_line(input)? {
                return Ok(None);
            }
        }
        Ok(self.find_end(input)?.map(|size| (command, size)))
    }

    /// The size of the head of the frame that was measured.
    pub(crate) fn head_size(&self) -> usize {
        self.progress.lines_end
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
        let Progress { in_body, lines_end, content_length, .. } = self.progress;
        let Some(spool) = spool.filter(|_| in_body && input.len() >= SPOOL_FROM) else {
            return Ok(None);
        };
        let partial = spool.begin(content_length.map(|length| lines_end + length + 1));
        let head = input[..lines_end].into();
        self.spooled = Some(Box::new(Spooled { partial, head, is_whole: false }));
        self.take_from_spool(input)
    }

    /// Adds to the spooled frame what `input` has of it, and takes it back once it is whole.
    #[cold]
    fn take_from_spool(
        &mut self,
        input: &mut BytesMut,
    ) -> Result<Option<(Command, Bytes)>, Refusal> {
        let is_whole = self.spooled.as_ref().is_some_and(|spooled| spooled.is_whole);
        let rest = if is_whole { Some(0) } else { self.find_end(input)? };
        let Some(spooled) = &mut self.spooled else { return Ok(None) };
        let piece = &input[..rest.unwrap_or(input.len())];
        if !piece.is_empty() {
            spooled.partial.append(piece);
            self.progress.moved += piece.len();
            input.advance(piece.len());
        }
        spooled.is_whole = rest.is_some();
        if spooled.is_whole
            && let Poll::Ready(frame) = spooled.partial.finish()
        {
            let whole = self.progress.command.zip(Some(frame?));
            self.spooled = None;
            return Ok(whole);
        }
        Ok(None)
    }

    #[inline]
    fn read_command(&mut self, input: &[u8]) -> Result<(), Refusal> {
        let window = &input[..input.len().min(LONGEST_COMMAND_LINE)];
        let line = match window.iter().position(|byte| matches!(byte, b'\n' | 0)) {
            Some(end) => &window[..=end],
            None if window.len() < LONGEST_COMMAND_LINE => return Ok(()),
            None => window,
        };
        let name = line.strip_suffix(b"\n").map_or(line, without_return);
        let command = Command::named(name).ok_or_else(|| malformed("unknown command", name))?;
        self.progress.command = Some(command);
        (self.progress.lines_end, self.progress.searched) = (line.len(), line.len());
        Ok(())
    }

    /// Takes in one more line of the head; false if it has not all arrived.
    #[inline(always)]
    fn read_line(&mut self, input: &[u8]) -> Result<bool, Refusal> {
        let Limits { header_size, header_count, message_size, .. } = self.limits;
        let progress = &mut self.progress;
        let window = &input[..input.len().min(header_size).min(message_size)];
        let Some(end) = find(window, progress.searched, [b'\n', 0]) else {
            if window.len() == message_size {
                return Err(too_large(message_size));
            } else if window.len() == header_size {
                let reason = format!("the headers pass the limit of {header_size} bytes");
                return Err(Condition::LimitExceeded.because(reason + " (header_size)"));
            }
            progress.searched = window.len();
            return Ok(false);
        };
        let (start, line) = (progress.lines_end, without_return(&input[progress.lines_end..end]));
        let command = progress.command;
        if input[end] == 0 {
            return Err(bad_line("a NUL comes before the blank line, after", line, command));
        }
        (progress.lines_end, progress.searched) = (end + 1, end + 1);
        if line.is_empty() {
            progress.in_body = true;
            return Ok(true);
        }
        progress.header_count += 1;
        if progress.header_count > header_count {
            let reason = format!("the headers pass the limit of {header_count} entries");
            return Err(Condition::LimitExceeded.because(reason + " (header_count)"));
        }
        let colon = find(window, start, [b':', b'\n']).filter(|colon| *colon < end);
        let (mut name, value) = line.split_at(colon.unwrap_or(start) - start);
        if self.version == Version::V1_0 {
            name = name.trim_ascii();
        }
        if name.is_empty() {
            return Err(bad_line("a header must be name:value, not", line, command));
        }
        if name == b"content-length" && progress.content_length.is_none() {
            let (_, length) = octet_count(value).map_err(|_| {
                malformed("content-length must be a count of octets, not", &value[1..])
            })?;
            progress.content_length = Some(length);
        }
        Ok(true)
    }

    /// How much of `input` belongs to the frame, if it ends there.
    #[inline]
    fn find_end(&mut self, input: &[u8]) -> Result<Option<usize>, Refusal> {
        let (limit, moved) = (self.limits.message_size, self.progress.moved);
        if let Some(length) = self.progress.content_length {
            let end = self.progress.lines_end.saturating_add(length);
            return match input.get(end - moved) {
                _ if end >= limit => Err(too_large(limit)),
                None => Ok(None),
                Some(0) => Ok(Some(end - moved + 1)),
                Some(_) => Err(Condition::Malformed
                    .because(format!("content-length is {length}, but no NUL follows there"))),
            };
        }
        let window = &input[..input.len().min(limit - moved)];
        let searched = self.progress.searched - moved;
        match memchr(0, &window[searched..]) {
            Some(found) => Ok(Some(searched + found + 1)),
            None if moved + window.len() == limit => Err(too_large(limit)),
            None => {
                self.progress.searched = moved + window.len();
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
fn without_return(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Any line of a greeting may be a part of its password.
#[cold]
fn bad_line(what: &str, line: &[u8], command: Option<Command>) -> Refusal {
    match command {
        Some(command) if command.is_greeting() => {
            Condition::Malformed.because(format!("{what} a line of {}", command.name()))
        }
        _ => malformed(what, line),
    }
}

#[cold]
fn malformed(what: &str, text: &[u8]) -> Refusal {
    const PASSCODE: &[u8] = b"passcode";
    // No password may reach an error or the log.
    let secret = text.windows(PASSCODE.len()).position(|it| it.eq_ignore_ascii_case(PASSCODE));
    let shown = secret.map_or(text.len(), |start| start + PASSCODE.len());
    let text = String::from_utf8_lossy(&text[..shown.min(QUOTED)]);
    Condition::Malformed.because(format!("{what} {text:?}"))
}

#[cold]
fn too_large(limit: usize) -> Refusal {
    Condition::TooLarge
        .because(format!("the frame passes the limit of {limit} bytes (message_size)"))
}
