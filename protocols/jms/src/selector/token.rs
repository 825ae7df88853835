//! Parsers for the keywords, identifiers, literals and symbols of a selector. Each also consumes
//! the white space after its token.

use nom::branch::alt;
use nom::bytes::complete::{tag, tag_no_case, take_till, take_while};
use nom::character::complete::{char, one_of, satisfy};
use nom::combinator::{opt, recognize, verify};
use nom::error::{ErrorKind, ParseError};
use nom::multi::many1_count;
use nom::sequence::{delimited, preceded, terminated};
use nom::{IResult, Parser};

use super::operand::Operand;
use crate::{Condition, Refusal};

const KEYWORDS: [&str; 11] =
    ["AND", "BETWEEN", "ESCAPE", "FALSE", "IN", "IS", "LIKE", "NOT", "NULL", "OR", "TRUE"];

/// The number of characters that an error quotes, starting at the error's position.
const EXCERPT: usize = 24;

pub(super) type Parsed<'a, T> = IResult<&'a str, T, SyntaxError<'a>>;

/// The reason why a text is not a valid selector.
pub(super) struct SyntaxError<'a> {
    /// The remaining text, starting at the error's position.
    rest: &'a str,
    problem: Problem,
}

#[derive(Clone, Copy)]
pub(super) enum Problem {
    Expected(&'static str),
    DeeperThan(usize),
}

impl Problem {
    /// Returns a fatal error at the start of `rest`, after which no alternative is tried.
    pub(super) fn at(self, rest: &str) -> nom::Err<SyntaxError<'_>> {
        nom::Err::Failure(SyntaxError { rest, problem: self })
    }
}

impl SyntaxError<'_> {
    /// Converts the error to a refusal. Its position counts the characters of `text` from 1.
    pub(super) fn refusal(&self, text: &str) -> Refusal {
        let position = text.chars().count() - self.rest.chars().count() + 1;
        match self.problem {
            Problem::Expected(expected) => {
                let found = match self.rest {
                    "" => "the end".to_owned(),
                    rest => format!("{:?}", rest.chars().take(EXCERPT).collect::<String>()),
                };
                Condition::Invalid.because(format!(
                    "invalid selector at position {position}: expected {expected}, found {found}"
                ))
            }
            Problem::DeeperThan(limit) => Condition::LimitExceeded.because(format!(
                "the selector nests too deeply at position {position}: limits.nesting is {limit}"
            )),
        }
    }
}

impl<'a> ParseError<&'a str> for SyntaxError<'a> {
    fn from_error_kind(rest: &'a str, _: ErrorKind) -> Self {
        Self { rest, problem: Problem::Expected("a value") }
    }

    fn append(_: &'a str, _: ErrorKind, other: Self) -> Self {
        other
    }
}

/// Wraps `parser` so that a mismatch is a fatal error, which says that `expected` was expected.
pub(super) fn expect<'a, T>(
    expected: &'static str,
    mut parser: impl Parser<&'a str, Output = T, Error = SyntaxError<'a>>,
) -> impl FnMut(&'a str) -> Parsed<'a, T> {
    move |input| match parser.parse(input) {
        Err(nom::Err::Error(_)) => Err(Problem::Expected(expected).at(input)),
        other => other,
    }
}

fn whitespace(input: &str) -> Parsed<'_, ()> {
    Ok((skip_whitespace(input), ()))
}

/// Skips white space, and the `/* comments */` that ActiveMQ allows.
pub(super) fn skip_whitespace(input: &str) -> &str {
    let mut rest = input.trim_start();
    while let Some((_, after)) = rest.strip_prefix("/*").and_then(|text| text.split_once("*/")) {
        rest = after.trim_start();
    }
    rest
}

pub(super) fn symbol<'a>(symbol: &'static str) -> impl FnMut(&'a str) -> Parsed<'a, &'a str> {
    move |input| terminated(tag(symbol), whitespace).parse(input)
}

pub(super) fn keyword<'a>(keyword: &'static str) -> impl FnMut(&'a str) -> Parsed<'a, &'a str> {
    move |input| verify(word(false), |word: &str| word.eq_ignore_ascii_case(keyword)).parse(input)
}

/// Parses a Java identifier or a keyword.
fn word<'a>(hyphens: bool) -> impl FnMut(&'a str) -> Parsed<'a, &'a str> {
    // Java counts currency signs as letters, and allows combining accents after the first
    // character.
    let begins = |c: char| c.is_alphabetic() || matches!(c, '_' | '$' | '¢'..='¥' | '₠'..='₿');
    let continues = move |c: char| {
        begins(c) || c.is_numeric() || matches!(c, '\u{300}'..='\u{36f}') || hyphens && c == '-'
    };
    move |input| {
        terminated(recognize((satisfy(begins), take_while(continues))), whitespace).parse(input)
    }
}

/// Parses an identifier: unquoted, in double quotes as in Artemis, or in brackets as in RabbitMQ.
pub(super) fn identifier(input: &str, hyphens: bool) -> Parsed<'_, String> {
    let is_name = |word: &str| !KEYWORDS.iter().any(|keyword| word.eq_ignore_ascii_case(keyword));
    let bracketed = delimited(char('['), take_till(|c| c == ']'), expect("\"]\"", symbol("]")));
    alt((alt((verify(word(hyphens), is_name), bracketed)).map(str::to_owned), |i| quoted(i, "\"")))
        .parse(input)
}

pub(super) fn string(input: &str) -> Parsed<'_, String> {
    quoted(input, "'")
}

/// Parses text that is enclosed in `quote`. A doubled quote inside it stands for one quote.
fn quoted<'a>(input: &'a str, quote: &'static str) -> Parsed<'a, String> {
    let closing = expect("a closing quote", tag(quote));
    let piece = delimited(tag(quote), take_till(|c| quote.starts_with(c)), closing);
    let (rest, pieces) = terminated(recognize(many1_count(piece)), whitespace).parse(input)?;
    Ok((rest, pieces[1..pieces.len() - 1].replace(&quote.repeat(2), quote)))
}

/// Parses a Java number literal. The minus sign is parsed here, because the magnitude of the
/// smallest long does not fit in a long.
pub(super) fn number(input: &str) -> Parsed<'_, Operand<'static>> {
    let (rest, (minus, value)) =
        (opt(symbol("-")), terminated(alt((double, integer)), whitespace)).parse(input)?;
    let number = match (value, minus) {
        (Magnitude::Double(n), None) => Some(Operand::Double(n)),
        (Magnitude::Double(n), Some(_)) => Some(Operand::Double(-n)),
        (Magnitude::Integer(n), None) => 0_i64.checked_add_unsigned(n).map(Operand::Integer),
        (Magnitude::Integer(n), Some(_)) => 0_i64.checked_sub_unsigned(n).map(Operand::Integer),
        (Magnitude::Invalid, _) => None,
    };
    let invalid = || Problem::Expected("a number that is a Java long or double").at(input);
    Ok((rest, number.ok_or_else(invalid)?))
}

enum Magnitude {
    Integer(u64),
    Double(f64),
    /// The literal is out of range, or is octal and contains an 8 or a 9.
    Invalid,
}

fn digits<'a>(radix: u32) -> impl FnMut(&'a str) -> Parsed<'a, &'a str> {
    let more = take_while(move |c: char| c.is_digit(radix) || c == '_');
    let mut digits = recognize((satisfy(move |c| c.is_digit(radix)), more));
    move |input| digits.parse(input)
}

fn integer(input: &str) -> Parsed<'_, Magnitude> {
    let in_radix = alt((
        preceded(tag_no_case("0x"), digits(16)).map(|digits| (digits, 16)),
        preceded(tag_no_case("0b"), digits(2)).map(|digits| (digits, 2)),
        digits(10).map(|digits| (digits, if digits.starts_with('0') { 8 } else { 10 })),
    ));
    let (rest, (digits, radix)) = terminated(in_radix, opt(one_of("lL"))).parse(input)?;
    let value = u64::from_str_radix(&digits.replace('_', ""), radix);
    Ok((rest, value.map_or(Magnitude::Invalid, Magnitude::Integer)))
}

fn double(input: &str) -> Parsed<'_, Magnitude> {
    let mantissa = alt((
        recognize((digits(10), opt((char('.'), opt(digits(10)))))),
        recognize((char('.'), digits(10))),
    ));
    let exponent = (one_of("eE"), opt(one_of("+-")), digits(10));
    let literal = (recognize((mantissa, opt(exponent))), opt(one_of("fFdD")));
    let is_double =
        |(text, suffix): &(&str, Option<char>)| suffix.is_some() || text.contains(['.', 'e', 'E']);
    let (rest, (text, suffix)) = verify(literal, is_double).parse(input)?;
    let text = text.replace('_', "");
    let value = match suffix {
        Some('f' | 'F') => text.parse::<f32>().map(f64::from),
        _ => text.parse(),
    };
    Ok((rest, value.ok().filter(|n| n.is_finite()).map_or(Magnitude::Invalid, Magnitude::Double)))
}
