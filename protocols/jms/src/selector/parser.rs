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
use super::candidate::Variable;
use super::expression::{Expression, Strings};
use super::like::Pattern;
use super::operand::{Arithmetic, Comparison, Operand};
use super::token::{Fault, Parsed, Problem, expect, identifier, keyword, number, sign, string};

/// A rule of the grammar.
type Rule = for<'a> fn(Grammar, &'a str) -> Parsed<'a, Expression>;

/// The condition that `text` spells, and the conversion that its prefixes leave in force.
pub(super) fn parse(
    text: &str,
    conversion: Conversion,
    max_depth: usize,
) -> Result<(Expression, Conversion), Fault<'_>> {
    let grammar = Grammar { conversion, hyphens: false, depth: 0, max_depth };
    let (input, grammar) = grammar.prefixes(text.trim_start()).finish()?;
    let end = expect("an operator or the end", eof);
    let whole = terminated(|input| grammar.or(input), end).parse(input);
    let checked = whole.and_then(|(rest, whole)| Ok((rest, boolean(whole, input)?)));
    Ok((checked.finish()?.1, grammar.conversion))
}

#[derive(Clone, Copy)]
struct Grammar {
    conversion: Conversion,
    /// Whether a bare name may have hyphens.
    hyphens: bool,
    depth: usize,
    max_depth: usize,
}

impl Grammar {
    /// ActiveMQ's switches, of which the last one wins.
    fn prefixes(self, input: &str) -> Parsed<'_, Self> {
        let prefix = alt((
            value((Some(Conversion::AllStrings), None), sign("convert_string_expressions:")),
            value((Some(Conversion::Untyped), None), sign("no_convert_string_expressions:")),
            value((None, Some(true)), sign("hyphenated_props:")),
            value((None, Some(false)), sign("no_hyphenated_props:")),
        ));
        let switch = |grammar: Self, (conversion, hyphens): (Option<_>, Option<_>)| Self {
            conversion: conversion.unwrap_or(grammar.conversion),
            hyphens: hyphens.unwrap_or(grammar.hyphens),
            ..grammar
        };
        fold_many0(prefix, || self, switch).parse(input)
    }

    /// The grammar inside the parenthesis or prefix operator that begins `input`.
    fn nested(self, input: &str) -> Result<Self, nom::Err<Fault<'_>>> {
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
        joint: &'static str,
        part: Rule,
        join: fn(Vec<Expression>) -> Expression,
    ) -> Parsed<'a, Expression> {
        let (mut rest, first) = part(self, input)?;
        let mut parts = Vec::new();
        while let Ok((after, _)) = keyword(joint)(rest) {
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
        // With hyphens, `not-found` is a name.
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
            _ => test_of_name(rest, left, input),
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
        let (rest, _) = sign("(")(input)?;
        let (rest, inner) = self.nested(input)?.or(rest)?;
        expect("an operator or \")\"", sign(")"))(rest).map(|(rest, _)| (rest, inner))
    }

    fn signed(self, input: &str) -> Parsed<'_, Expression> {
        let factor = alt((value(1, sign("+")), value(-1, sign("-"))));
        let (rest, factor) = expect("a value", factor)(input)?;
        let (rest, operand) = self.nested(input)?.number(rest, Self::unary)?;
        // Unlike a subtraction from zero, a product keeps the sign of -0.0.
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

    /// What `rule` reads, if that can be true or false.
    fn condition(self, input: &str, rule: Rule) -> Parsed<'_, Expression> {
        rule(self, input).and_then(|(rest, found)| Ok((rest, boolean(found, input)?)))
    }

    /// What `rule` reads, if that can be a number.
    fn number(self, input: &str, rule: Rule) -> Parsed<'_, Expression> {
        rule(self, input).and_then(|(rest, found)| Ok((rest, numeric(found, input)?)))
    }
}

/// `IS NULL`, `IN` or `LIKE`, if one follows `left`, which began at `start`.
fn test_of_name<'a>(input: &'a str, left: Expression, start: &'a str) -> Parsed<'a, Expression> {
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

fn boolean(expression: Expression, start: &str) -> Result<Expression, nom::Err<Fault<'_>>> {
    let fault = Problem::Expected("a condition").at(start);
    expression.may_be_boolean().then_some(expression).ok_or(fault)
}

fn numeric(expression: Expression, start: &str) -> Result<Expression, nom::Err<Fault<'_>>> {
    let fault = Problem::Expected("a number").at(start);
    expression.may_be_number().then_some(expression).ok_or(fault)
}

fn variable(expression: Expression, start: &str) -> Result<Variable, nom::Err<Fault<'_>>> {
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
        value(Comparison::Equal, sign("=")),
        value(Comparison::NotEqual, alt((sign("<>"), sign("!=")))),
        value(Comparison::LessOrEqual, sign("<=")),
        value(Comparison::Less, sign("<")),
        value(Comparison::GreaterOrEqual, sign(">=")),
        value(Comparison::Greater, sign(">")),
    ))
    .parse(input)
}

fn additive(input: &str) -> Parsed<'_, Arithmetic> {
    alt((value(Arithmetic::Add, sign("+")), value(Arithmetic::Subtract, sign("-")))).parse(input)
}

fn multiplicative(input: &str) -> Parsed<'_, Arithmetic> {
    alt((
        value(Arithmetic::Multiply, sign("*")),
        value(Arithmetic::Divide, sign("/")),
        value(Arithmetic::Remainder, sign("%")),
    ))
    .parse(input)
}

fn strings(input: &str) -> Parsed<'_, Strings> {
    let strings = separated_list1(sign(","), expect("a string", string))
        .map(|strings| Strings(strings.into_iter().map(Box::from).collect()));
    delimited(expect("\"(\"", sign("(")), strings, expect("\",\" or \")\"", sign(")"))).parse(input)
}

/// All that follows `LIKE`.
fn pattern(input: &str) -> Parsed<'_, Pattern> {
    let character = expect("a string of one character", map_opt(string, |s| s.parse().ok()));
    (expect("a string", string), opt(preceded(keyword("ESCAPE"), character)))
        .map(|(pattern, escape)| Pattern::new(&pattern, escape))
        .parse(input)
}
