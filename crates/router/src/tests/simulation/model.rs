//! What the broker should hold, as plain lists, and each state that a crash may take it back to.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use ferrymq_jms::{Delivery, Outcome};

use ferrymq_store::{KeyHash, key_hash};

pub(super) const MAX_FAILURES: u16 = 3;

/// Where messages wait. All subscriptions are on the topic `t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Queue(&'static str),
    /// The one named `even` selects the messages with even numbers.
    Durable(&'static str),
    NonDurable,
    DeadLetters(&'static str),
}

pub(super) const PLACES: [Place; 8] = [
    Place::Queue("a"),
    Place::Queue("b"),
    Place::Durable("all"),
    Place::Durable("even"),
    Place::NonDurable,
    Place::DeadLetters("a"),
    Place::DeadLetters("b"),
    Place::DeadLetters("t"),
];

/// A message's index in [`Model::sent`].
pub(super) type Number = usize;

/// An index into the history since the last start.
pub(super) type Version = usize;

pub(super) struct Sent {
    pub(super) to: &'static str,
    pub(super) encoded: Bytes,
    pub(super) persistent: bool,
    pub(super) priority: u8,
    pub(super) duplicate_id: Option<String>,
}

/// What is kept across a restart, or, with all else added, what the running broker has.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Contents {
    /// Each message with its failures, in the order of delivery. Dead letters are in no promised
    /// order, so they go by number.
    pub(super) places: BTreeMap<Place, Vec<(Number, u16)>>,
    pub(super) duplicate_ids: BTreeSet<KeyHash>,
}

#[derive(Default)]
pub(super) struct Model {
    pub(super) sent: Vec<Sent>,
    contents: Contents,
    /// What would be kept, after each command that changed it.
    history: Vec<Contents>,
    /// No crash may go back beyond this.
    confirmed: Version,
    /// The duplicate ids since the last start, each with the version that has its first message.
    originals: BTreeMap<KeyHash, Version>,
    /// For each message that was committed since the last start, the version that has it.
    commits: BTreeMap<Number, Version>,
    /// What was delivered since the last start, and what of that is with a consumer now.
    delivered: BTreeSet<(Place, Number)>,
    held: BTreeSet<(Place, Number)>,
    /// What a consumer may have looked at, ever.
    seen: BTreeSet<(Place, Number)>,
}

impl Place {
    pub(super) fn is_subscription(self) -> bool {
        matches!(self, Self::Durable(_) | Self::NonDurable)
    }

    /// Where its failures go, for the places in which the simulation lets messages fail.
    pub(super) fn dead_letters(self) -> Option<Self> {
        match self {
            Self::Queue(name) => Some(Self::DeadLetters(name)),
            Self::Durable(_) => Some(Self::DeadLetters("t")),
            Self::NonDurable | Self::DeadLetters(_) => None,
        }
    }
}

impl Contents {
    pub(super) fn empty() -> Self {
        let queues = PLACES.into_iter().filter(|place| !place.is_subscription());
        Self { places: queues.map(|place| (place, Vec::new())).collect(), ..Self::default() }
    }
}

impl Model {
    pub(super) fn new() -> Self {
        Self { contents: Contents::empty(), history: vec![Contents::empty()], ..Self::default() }
    }

    /// How many messages a place has, if it exists.
    pub(super) fn len(&self, place: Place) -> Option<usize> {
        self.contents.places.get(&place).map(Vec::len)
    }

    pub(super) fn create(&mut self, place: Place) {
        self.contents.places.entry(place).or_default();
    }

    pub(super) fn delete(&mut self, place: Place) {
        self.contents.places.remove(&place);
    }

    /// Returns the version that confirming it vouches for, if it is a duplicate.
    pub(super) fn send(&mut self, n: Number, in_transaction: bool) -> Version {
        let Sent { to, persistent, priority, ref duplicate_id, .. } = self.sent[n];
        // That is the next, if this message is kept.
        let version = if persistent { self.history.len() } else { 0 };
        if let Some(id) = duplicate_id.as_deref().map(key_hash) {
            if let Some(original) = self.originals.get(&id) {
                return *original;
            }
            self.originals.insert(id, version);
            self.contents.duplicate_ids.extend(persistent.then_some(id));
        }
        for (place, messages) in &mut self.contents.places {
            let takes = match *place {
                Place::Queue(name) => name == to,
                Place::Durable("even") => to == "t" && n.is_multiple_of(2),
                Place::Durable(_) | Place::NonDurable => to == "t",
                Place::DeadLetters(_) => false,
            };
            if takes {
                let at = messages.partition_point(|(it, _)| self.sent[*it].priority >= priority);
                messages.insert(at, (n, 0));
                if in_transaction && *place != Place::NonDurable {
                    self.commits.insert(n, version);
                }
            }
        }
        0
    }

    /// Checks a delivery to a place's only consumer.
    pub(super) fn deliver(&mut self, place: Place, delivery: &Delivery) -> Number {
        let n = self.identify(place, delivery);
        let messages = &self.contents.places[&place];
        let at = messages.iter().position(|(it, _)| *it == n);
        let at = at.unwrap_or_else(|| panic!("{place:?} delivered {n}, and has only {messages:?}"));
        if matches!(place, Place::DeadLetters(_)) {
            return n;
        }
        let overtaken = messages[..at].iter().find(|(it, _)| {
            self.sent[*it].priority == self.sent[n].priority
                && !self.delivered.contains(&(place, *it))
        });
        assert_eq!(overtaken, None, "{n} overtook another in {place:?}");
        assert!(self.held.insert((place, n)), "{place:?} delivered {n} twice");
        self.delivered.insert((place, n));
        self.seen.insert((place, n));
        // No crash may undo a transaction of which a consumer has seen a part.
        self.confirm(self.commits.get(&n).copied().unwrap_or(0));
        n
    }

    /// Checks that a delivery is as it was sent, and marked if it must be.
    pub(super) fn identify(&self, place: Place, delivery: &Delivery) -> Number {
        let (encoded, headers) = (delivery.message.encoded(), delivery.message.headers());
        let n: Number = str::from_utf8(&encoded["SEND\nn:".len()..][..6]).unwrap().parse().unwrap();
        let sent = &self.sent[n];
        assert!(*encoded == sent.encoded, "{n} was altered");
        assert_eq!((headers.persistent, headers.priority), (sent.persistent, sent.priority));
        let is_marked = delivery.redeliveries > 0;
        assert!(is_marked || !self.seen.contains(&(place, n)), "{n} is unmarked in {place:?}");
        n
    }

    /// Takes a message back from its consumer, who may say that it never looked.
    pub(super) fn take_back(&mut self, place: Place, n: Number, is_unseen: bool) {
        self.held.remove(&(place, n));
        if is_unseen {
            self.seen.remove(&(place, n));
        }
    }

    pub(super) fn settle(&mut self, place: Place, n: Number, outcome: &Outcome) {
        let messages = self.contents.places.get_mut(&place).unwrap();
        let at = messages.iter().position(|(it, _)| *it == n).unwrap();
        match outcome {
            Outcome::Released | Outcome::Requeued => {}
            Outcome::Accepted => _ = messages.remove(at),
            Outcome::Failed if messages[at].1 + 1 < MAX_FAILURES => messages[at].1 += 1,
            _ => {
                messages.remove(at);
                let dead = self.contents.places.get_mut(&place.dead_letters().unwrap()).unwrap();
                dead.push((n, 0));
                dead.sort_unstable();
            }
        }
    }

    /// Ends a command, which a crash leaves whole or absent. Returns its version, if it made one.
    pub(super) fn end_command(&mut self) -> Version {
        let mut kept = self.contents.clone();
        kept.places.remove(&Place::NonDurable);
        kept.places.values_mut().for_each(|it| it.retain(|(n, _)| self.sent[*n].persistent));
        if self.history.last() == Some(&kept) {
            return 0;
        }
        self.history.push(kept);
        self.history.len() - 1
    }

    pub(super) fn confirm(&mut self, version: Version) {
        self.confirmed = self.confirmed.max(version);
    }

    pub(super) fn confirm_all(&mut self) {
        self.confirm(self.history.len() - 1);
    }

    /// Checks what a restart found, and goes on from that.
    pub(super) fn restart(&mut self, found: Contents) {
        let allowed = &self.history[self.confirmed..];
        assert!(
            allowed.contains(&found),
            "the restart found neither what was confirmed nor a later state\n\
             found:     {:?}\nconfirmed: {:?}\nlatest:    {:?}",
            found.places,
            allowed[0].places,
            allowed[allowed.len() - 1].places,
        );
        *self = Self {
            originals: found.duplicate_ids.iter().map(|id| (*id, 0)).collect(),
            history: vec![found.clone()],
            contents: found,
            sent: std::mem::take(&mut self.sent),
            seen: std::mem::take(&mut self.seen),
            ..Self::default()
        };
    }
}
