//! Matches `LIKE` patterns in one pass over the text.
//!
//! The `%` signs split a pattern into runs of fixed length. The first run must match the start of
//! the text, and the last run must match its end. Each run in between takes its earliest match,
//! which leaves the most text for the later runs, so the search never backtracks.

use memchr::memmem::Finder;

use crate::heap::{self, Buffer};

/// One position in a run: a literal character, or `None` for the wildcard `_`.
type Position = Option<char>;

/// A compiled pattern.
pub(super) struct Pattern {
    first: Vec<Position>,
    middle: Vec<Search>,
    /// The run after the last `%`, or `None` if the pattern has no `%`.
    last: Option<Vec<Position>>,
}

impl Pattern {
    /// Compiles a pattern. The `escape` character makes the next character literal if that is a
    /// wildcard or another escape. Anywhere else it matches itself, as in ActiveMQ.
    pub(super) fn new(pattern: &str, escape: Option<char>) -> Self {
        let is_escapable = |next: &char| matches!(next, '%' | '_') || Some(*next) == escape;
        let mut runs = Vec::new();
        let mut run = Vec::new();
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                _ if Some(character) == escape => {
                    run.push(characters.next_if(is_escapable).or(escape));
                }
                '%' => runs.push(std::mem::take(&mut run)),
                '_' => run.push(None),
                _ => run.push(Some(character)),
            }
        }
        let mut runs = runs.into_iter();
        let Some(first) = runs.next() else {
            return Self { first: run, middle: Vec::new(), last: None };
        };
        let middle = runs.filter(|run| !run.is_empty()).map(|run| Search::new(&run)).collect();
        Self { first, middle, last: Some(run) }
    }

    pub(super) fn heap_size(&self) -> usize {
        let ends = self.first.buffer_size() + self.last.as_ref().map_or(0, Vec::buffer_size);
        ends + self.middle.buffer_size() + self.middle.iter().map(Search::heap_size).sum::<usize>()
    }

    pub(super) fn matches(&self, text: &str) -> bool {
        let mut rest = text.chars();
        if !self.first.iter().all(|position| fits(*position, rest.next())) {
            return false;
        }
        let Some(last) = &self.last else { return rest.as_str().is_empty() };
        last.iter().rev().all(|position| fits(*position, rest.next_back()))
            && self.middle.iter().try_fold(rest.as_str(), |rest, run| run.after(rest)).is_some()
    }
}

fn fits(position: Position, found: Option<char>) -> bool {
    found.is_some() && (position.is_none() || position == found)
}

/// The search for a run between two `%` signs, which may match anywhere in the text.
enum Search {
    Literal(Box<Finder<'static>>),
    /// A run that contains `_`. It is searched with the Shift-And algorithm, which tracks all
    /// partial matches at once, with 64 positions in each machine word.
    Gapped {
        words: Vec<Masks>,
        last_position: u64,
    },
}

impl Search {
    /// Compiles the search for `run`, which must not be empty.
    fn new(run: &[Position]) -> Self {
        match run.iter().copied().collect::<Option<String>>() {
            Some(literal) => Self::Literal(Box::new(Finder::new(&literal).into_owned())),
            None => Self::Gapped {
                words: run.chunks(Masks::POSITIONS).map(Masks::new).collect(),
                last_position: 1 << ((run.len() - 1) % Masks::POSITIONS),
            },
        }
    }

    fn heap_size(&self) -> usize {
        match self {
            Self::Literal(finder) => {
                heap::boxed::<Finder<'_>>() + heap::allocation(finder.needle().len())
            }
            Self::Gapped { words, .. } => {
                words.buffer_size()
                    + words.iter().map(|word| word.characters.buffer_size()).sum::<usize>()
            }
        }
    }

    /// Returns the text after the first match of the run in `text`.
    fn after<'t>(&self, text: &'t str) -> Option<&'t str> {
        match self {
            Self::Literal(finder) => {
                text.get(finder.find(text.as_bytes())? + finder.needle().len()..)
            }
            Self::Gapped { words, last_position } => {
                // Bit n is set while the text read so far ends with the first n + 1 positions of
                // the run.
                let partial: &mut [u64] =
                    if words.len() == 1 { &mut [0] } else { &mut vec![0; words.len()] };
                let mut rest = text.chars();
                while partial.last()? & last_position == 0 {
                    let character = rest.next()?;
                    let mut carry = 1;
                    for (bits, word) in partial.iter_mut().zip(words) {
                        let advanced = *bits << 1 | carry;
                        carry = *bits >> (Masks::POSITIONS - 1);
                        *bits = if advanced == 0 { 0 } else { advanced & word.mask_of(character) };
                    }
                }
                Some(rest.as_str())
            }
        }
    }
}

/// The bit masks for up to 64 positions of a run.
struct Masks {
    gaps: u64,
    /// The mask of the positions at which each character occurs, sorted by character.
    characters: Vec<(char, u64)>,
}

impl Masks {
    const POSITIONS: usize = u64::BITS as usize;

    fn new(positions: &[Position]) -> Self {
        let mut word = Self { gaps: 0, characters: Vec::new() };
        for (bit, position) in positions.iter().enumerate() {
            match position.map(|character| (character, word.search(character))) {
                None => word.gaps |= 1 << bit,
                Some((_, Ok(index))) => word.characters[index].1 |= 1 << bit,
                Some((character, Err(index))) => {
                    word.characters.insert(index, (character, 1 << bit))
                }
            }
        }
        word
    }

    /// Returns the mask of the positions that `character` matches.
    fn mask_of(&self, character: char) -> u64 {
        self.gaps | self.search(character).map_or(0, |index| self.characters[index].1)
    }

    fn search(&self, character: char) -> Result<usize, usize> {
        self.characters.binary_search_by_key(&character, |(known, _)| *known)
    }
}
