//! The grammar. The next token decides each rule, so parsing is linear.
//!
//! ```text
//! or        = and {OR and}
//! and       = not {AND not}
//! not       = NOT not | predicate
//! predicate = sum [(= | <> | != | < | <= | > | >=) sum | [NOT] BETWEEN sum AND sum]
//!           | name [NOT] IN (string {, string}) | name [NOT] LIKE string [ESCAPE string]
//!           | name IS [NOT] NULL
//! sum       = term {(+ | -) term}
//! term      = unary {(* | / | %) unary}
//! unary     = (+ | -) unary | literal | name | (or)
//! ```
//!
//! Rules that recurse call each other directly, because a combinator between them would add its
//! stack frames to every level of nesting.

use nom::branch::alt;
use nom::combinator::{eof, map_opt, not, opt, value};
use nom::multi::{fold_many0, separated_list1};
use nom::sequence::{delimited, preceded, terminated};
use nom::{Finish, Parser};

use super::Conversion;
use super::expression::{Expression, Strings};
use super::like::Pattern;
use super::operand::{Arithmetic, Comparison, Operand};
use super::token::{
    Parsed, Problem, SyntaxError, expect, identifier, keyword, number, skip_whitespace, string,
    symbol,
};
use super::variable::Variable;

/// A rule of the grammar.
type Rule = for<'a> fn(Grammar, &'a str) -> Parsed<'a, Expression>;

/// Parses a selector. Returns its condition, and the conversion that applies after any prefixes in
/// the text.
pub(super) fn parse(
    text: &str,
    conversion: Conversion,
    max_depth: usize,
) -> Result<(Expression, Conversion), SyntaxError<'_>> {
    let grammar = Grammar { conversion, hyphens: false, depth: 0, max_depth };
    let (input, grammar) = grammar.prefixes(skip_whitespace(text)).finish()?;
    let end = expect("an operator or the end", eof);
    let whole = terminated(|input| grammar.or(input), end).parse(input);
    let checked = whole.and_then(|(rest, whole)| Ok((rest, boolean(whole, input)?)));
    Ok((checked.finish()?.1, grammar.conversion))
}

/// The parser's settings and its current nesting depth. Its methods are the grammar's rules.
#[derive(Clone, Copy)]
struct Grammar {
    conversion: Conversion,
    /// Whether an unquoted identifier may contain hyphens.
    hyphens: bool,
    depth: usize,
    max_depth: usize,
}

impl Grammar {
    /// Parses ActiveMQ's option prefixes. If two prefixes conflict, the last one applies.
    fn prefixes(self, input: &str) -> Parsed<'_, Self> {
        let prefix = alt((
            value((Some(Conversion::AllStrings), None), symbol("convert_string_expressions:")),
            value((Some(Conversion::Untyped), None), symbol("no_convert_string_expressions:")),
            value((None, Some(true)), symbol("hyphenated_props:")),
            value((None, Some(false)), symbol("no_hyphenated_props:")),
        ));
        let switch = |grammar: Self, (conversion, hyphens): (Option<_>, Option<_>)| Self {
            conversion: conversion.unwrap_or(grammar.conversion),
            hyphens: hyphens.unwrap_or(grammar.hyphens),
            ..grammar
        };
        fold_many0(prefix, || self, switch).parse(input)
    }

    /// Returns the parser for the inside of the parenthesis or prefix operator at the start of
    /// `input`, or an error if that is nested too deeply.
    fn nested(self, input: &str) -> Result<Self, nom::Err<SyntaxError<'_>>> {
        if self.depth >= self.max_depth {
            return Err(Problem::DeeperThan(self.max_depth).at(input));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn or(self, input: &str) -> Parsed<'_, Expression> {
        self.junction(input, "OR", Self::and, Expression::Or)
    }

    fn and(self, input: &str) -> Parsed<'_, Expression> {
        self.junction(input, "AND", Self::not, Expression::And)
    }

    fn junction<'a>(
        self,
        input: &'a str,
        operator: &'static str,
        part: Rule,
        join: fn(Vec<Expression>) -> Expression,
    ) -> Parsed<'a, Expression> {
        let (mut rest, first) = part(self, input)?;
        let mut parts = Vec::new();
        while let Ok((after, _)) = keyword(operator)(rest) {
            let (after, condition) = self.condition(after, part)?;
            parts.push(condition);
            rest = after;
        }
        if parts.is_empty() {
            return Ok((rest, first));
        }
        parts.insert(0, boolean(first, input)?);
        Ok((rest, join(parts)))
    }

    fn not(self, input: &str) -> Parsed<'_, Expression> {
        // If hyphens are allowed, `not-found` is an identifier and not the operator `NOT`.
        let mut operator = preceded(not(|input| identifier(input, self.hyphens)), keyword("NOT"));
        let Ok((rest, _)) = operator.parse(input) else { return self.predicate(input) };
        let (rest, condition) = self.nested(input)?.condition(rest, Self::not)?;
        Ok((rest, Expression::Not(condition.into())))
    }

    fn predicate(self, input: &str) -> Parsed<'_, Expression> {
        let (rest, left) = self.sum(input)?;
        match (comparison(rest), (opt(keyword("NOT")), keyword("BETWEEN")).parse(rest)) {
            (Ok((rest, comparison)), _) if comparison.is_ordering() => {
                self.compare(rest, numeric(left, input)?, comparison)
            }
            (Ok((rest, comparison)), _) => self.compare(rest, left, comparison),
            (_, Ok((rest, (not, _)))) => self.between(rest, numeric(left, input)?, not),
            _ => identifier_test(rest, left, input),
        }
    }

    fn compare(self, input: &str, left: Expression, how: Comparison) -> Parsed<'_, Expression> {
        let (rest, right) = self.sum(input)?;
        let right = if how.is_ordering() { numeric(right, input)? } else { right };
        Ok((rest, Expression::Compare(how, [left, right].into())))
    }

    fn between<'a>(
        self,
        input: &'a str,
        left: Expression,
        not: Option<&str>,
    ) -> Parsed<'a, Expression> {
        let (rest, lower) = self.number(input, Self::sum)?;
        let (rest, _) = expect("AND", keyword("AND"))(rest)?;
        let (rest, upper) = self.number(rest, Self::sum)?;
        let between = if not.is_some() { Expression::NotBetween } else { Expression::Between };
        Ok((rest, between([left, lower, upper].into())))
    }

    fn sum(self, input: &str) -> Parsed<'_, Expression> {
        self.arithmetic(input, additive, Self::term)
    }

    fn term(self, input: &str) -> Parsed<'_, Expression> {
        self.arithmetic(input, multiplicative, Self::unary)
    }

    fn arithmetic<'a>(
        self,
        input: &'a str,
        operator: fn(&'a str) -> Parsed<'a, Arithmetic>,
        part: Rule,
    ) -> Parsed<'a, Expression> {
        let (mut rest, first) = part(self, input)?;
        let mut steps = Vec::new();
        while let Ok((after, step)) = operator(rest) {
            let (after, operand) = self.number(after, part)?;
            steps.push((step, operand));
            rest = after;
        }
        if steps.is_empty() {
            return Ok((rest, first));
        }
        Ok((rest, Expression::Arithmetic(numeric(first, input)?.into(), steps.into())))
    }

    fn unary(self, input: &str) -> Parsed<'_, Expression> {
        match self.leaf(input) {
            Err(nom::Err::Error(_)) if input.starts_with('(') => self.parenthesized(input),
            Err(nom::Err::Error(_)) => self.signed(input),
            leaf => leaf,
        }
    }

    fn parenthesized(self, input: &str) -> Parsed<'_, Expression> {
        let (rest, _) = symbol("(")(input)?;
        let (rest, inner) = self.nested(input)?.or(rest)?;
        expect("an operator or \")\"", symbol(")"))(rest).map(|(rest, _)| (rest, inner))
    }

    fn signed(self, input: &str) -> Parsed<'_, Expression> {
        let factor = alt((value(1, symbol("+")), value(-1, symbol("-"))));
        let (rest, factor) = expect("a value", factor)(input)?;
        let (rest, operand) = self.nested(input)?.number(rest, Self::unary)?;
        // Negation multiplies by -1, because subtracting from zero would lose the sign of -0.0.
        let step = (Arithmetic::Multiply, Expression::Constant(Operand::Integer(factor)));
        Ok((rest, Expression::Arithmetic(operand.into(), [step].into())))
    }

    fn leaf(self, input: &str) -> Parsed<'_, Expression> {
        let name = |input| identifier(input, self.hyphens);
        let truth = alt((value(true, keyword("TRUE")), value(false, keyword("FALSE"))));
        alt((
            name.map(|name| Expression::Variable(Variable::named(&name))),
            string.map(|text| Expression::String(text.into())),
            alt((number, truth.map(Operand::Boolean))).map(Expression::Constant),
        ))
        .parse(input)
    }

    /// Parses with `rule`, and fails unless the result can be a boolean.
    fn condition(self, input: &str, rule: Rule) -> Parsed<'_, Expression> {
        rule(self, input).and_then(|(rest, found)| Ok((rest, boolean(found, input)?)))
    }

    /// Parses with `rule`, and fails unless the result can be a number.
    fn number(self, input: &str, rule: Rule) -> Parsed<'_, Expression> {
        rule(self, input).and_then(|(rest, found)| Ok((rest, numeric(found, input)?)))
    }
}

/// Parses an optional `IS NULL`, `IN` or `LIKE` after `left`. `start` is the input at which `left`
/// began, for error positions.
fn identifier_test<'a>(input: &'a str, left: Expression, start: &'a str) -> Parsed<'a, Expression> {
    if let Ok((rest, _)) = keyword("IS")(input) {
        let (rest, not) =
            terminated(opt(keyword("NOT")), expect("NULL", keyword("NULL"))).parse(rest)?;
        return Ok((rest, negated(not, Expression::IsNull(variable(left, start)?))));
    }
    let (input, not) = opt(keyword("NOT")).parse(input)?;
    if let Ok((rest, _)) = keyword("IN")(input) {
        let (variable, (rest, strings)) = (variable(left, start)?, strings(rest)?);
        Ok((rest, Expression::In { variable, strings: strings.into(), negated: not.is_some() }))
    } else if let Ok((rest, _)) = keyword("LIKE")(input) {
        let (variable, (rest, pattern)) = (variable(left, start)?, pattern(rest)?);
        Ok((rest, Expression::Like { variable, pattern: pattern.into(), negated: not.is_some() }))
    } else if not.is_some() {
        Err(Problem::Expected("BETWEEN, IN or LIKE").at(input))
    } else {
        Ok((input, left))
    }
}

fn boolean(expression: Expression, start: &str) -> Result<Expression, nom::Err<SyntaxError<'_>>> {
    let error = Problem::Expected("a condition").at(start);
    expression.may_be_boolean().then_some(expression).ok_or(error)
}

fn numeric(expression: Expression, start: &str) -> Result<Expression, nom::Err<SyntaxError<'_>>> {
    let error = Problem::Expected("a number").at(start);
    expression.may_be_number().then_some(expression).ok_or(error)
}

fn variable(expression: Expression, start: &str) -> Result<Variable, nom::Err<SyntaxError<'_>>> {
    match expression {
        Expression::Variable(variable) => Ok(variable),
        _ => Err(Problem::Expected("the name of a header or property").at(start)),
    }
}

fn negated(not: Option<&str>, condition: Expression) -> Expression {
    if not.is_some() { Expression::Not(condition.into()) } else { condition }
}

fn comparison(input: &str) -> Parsed<'_, Comparison> {
    alt((
        value(Comparison::Equal, symbol("=")),
        value(Comparison::NotEqual, alt((symbol("<>"), symbol("!=")))),
        value(Comparison::LessOrEqual, symbol("<=")),
        value(Comparison::Less, symbol("<")),
        value(Comparison::GreaterOrEqual, symbol(">=")),
        value(Comparison::Greater, symbol(">")),
    ))
    .parse(input)
}

fn additive(input: &str) -> Parsed<'_, Arithmetic> {
    alt((value(Arithmetic::Add, symbol("+")), value(Arithmetic::Subtract, symbol("-"))))
        .parse(input)
}

fn multiplicative(input: &str) -> Parsed<'_, Arithmetic> {
    alt((
        value(Arithmetic::Multiply, symbol("*")),
        value(Arithmetic::Divide, symbol("/")),
        value(Arithmetic::Remainder, symbol("%")),
    ))
    .parse(input)
}

fn strings(input: &str) -> Parsed<'_, Strings> {
    let strings = separated_list1(symbol(","), expect("a string", string))
        .map(|strings| Strings(strings.into_iter().map(Box::from).collect()));
    delimited(expect("\"(\"", symbol("(")), strings, expect("\",\" or \")\"", symbol(")")))
        .parse(input)
}

/// Parses the pattern and the optional `ESCAPE` clause after `LIKE`.
fn pattern(input: &str) -> Parsed<'_, Pattern> {
    let character = expect("a string of one character", map_opt(string, |s| s.parse().ok()));
    (expect("a string", string), opt(preceded(keyword("ESCAPE"), character)))
        .map(|(pattern, escape)| Pattern::new(&pattern, escape))
        .parse(input)
}
