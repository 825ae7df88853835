//! Permissions, which are granted on patterns of destination names.

use std::fmt;
use std::ops::Not;
use std::str::FromStr;

use ferrymq_jms::{Address, Destination, Kind, Target, Wildcard};
use serde::{Deserialize, Serialize};

/// An action that a user may be allowed on a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// Sending messages.
    Send,
    /// Consuming and browsing messages.
    Consume,
    /// Creating, pausing, purging and deleting, and access to another user's subscription.
    Manage,
}

/// What a user or a role may do. Everything else is denied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Permissions {
    /// The user has every permission on every name, and can see the whole broker.
    #[serde(skip_serializing_if = "Not::not")]
    pub admin: bool,
    /// The user may read the metrics and every destination's figures, but no message.
    #[serde(skip_serializing_if = "Not::not")]
    pub monitor: bool,
    /// The user may forward messages with another user's `JMSXUserID`, as a bridge or node does.
    #[serde(skip_serializing_if = "Not::not")]
    pub trusted: bool,
    /// The names that the user may send to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub send: Vec<Grant>,
    /// The names that the user may consume from and browse.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub consume: Vec<Grant>,
    /// The names that the user may create, pause, purge and delete.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub manage: Vec<Grant>,
}

/// A pattern of destination names, in any address spelling. A pattern without a prefix applies to
/// both queues and topics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Grant {
    target: Target,
    is_for_both_kinds: bool,
}

impl Permission {
    /// Every permission.
    pub const ALL: [Self; 3] = [Self::Send, Self::Consume, Self::Manage];
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "send",
            Self::Consume => "consume",
            Self::Manage => "manage",
        })
    }
}

impl Permissions {
    /// Returns the patterns on which `permission` is granted.
    pub fn grants(&self, permission: Permission) -> &[Grant] {
        match permission {
            Permission::Send => &self.send,
            Permission::Consume => &self.consume,
            Permission::Manage => &self.manage,
        }
    }

    /// Returns the patterns on which `permission` is granted, for editing.
    pub fn grants_mut(&mut self, permission: Permission) -> &mut Vec<Grant> {
        match permission {
            Permission::Send => &mut self.send,
            Permission::Consume => &mut self.consume,
            Permission::Manage => &mut self.manage,
        }
    }

    /// Adds the permissions in `more`.
    pub fn add(&mut self, more: &Self) {
        self.admin |= more.admin;
        self.monitor |= more.monitor;
        self.trusted |= more.trusted;
        for permission in Permission::ALL {
            let grants = self.grants_mut(permission);
            grants.retain(|grant| !more.grants(permission).contains(grant));
            grants.extend_from_slice(more.grants(permission));
        }
    }

    /// Returns whether `permission` is granted on `destination`. A wildcard destination needs a
    /// single grant that covers every name that it matches.
    pub(super) fn allows(
        &self,
        permission: Permission,
        destination: &Destination,
        subscription: Option<&str>,
    ) -> bool {
        self.admin
            || self.grants(permission).iter().any(|grant| grant.covers(destination, subscription))
    }

    /// Returns whether these permissions include all of `earlier`, so that a connection that was
    /// checked against `earlier` needs no new checks.
    pub(super) fn is_superset_of(&self, earlier: &Self) -> bool {
        let keeps = |permission| {
            earlier.grants(permission).iter().all(|grant| self.grants(permission).contains(grant))
        };
        let keeps_flags = !earlier.admin && (self.monitor || !earlier.monitor);
        self.trusted == earlier.trusted
            && (self.admin || (keeps_flags && Permission::ALL.into_iter().all(keeps)))
    }
}

impl Grant {
    fn covers(&self, destination: &Destination, subscription: Option<&str>) -> bool {
        let Target { destination: granted, subscription: only } = &self.target;
        let [pattern, name] = [granted, destination]
            .map(|destination| destination.name().split('.').collect::<Vec<_>>());
        // `*.orders` is not meant to cover the DLQ of `orders` or an exchange's topics, so a grant
        // must spell out the first word of such names.
        let is_reserved = destination.is_on_exchange() || destination.holds_dead_letters();
        let matches_word =
            |granted, requested| granted == requested || Wildcard::of(granted).is_some();
        let is_everything = matches!(pattern[..], [">" | "#"]);
        (self.is_for_both_kinds || granted.kind() == destination.kind())
            && only.as_deref().is_none_or(|only| {
                subscription.is_some_and(|requested| matches_word(only, requested))
            })
            && (!is_reserved || is_everything || pattern[0] == name[0])
            && includes(&pattern, &name)
    }
}

/// Returns whether `pattern` matches every name that `name` matches. Both may have wildcards.
fn includes(pattern: &[&str], name: &[&str]) -> bool {
    // `reached[n]` says whether the words of the pattern so far include the first `n` words of
    // `name`.
    let mut reached: Vec<_> = (0..=name.len()).map(|length| length == 0).collect();
    for granted in pattern {
        let matches_word = |requested: &str| match (Wildcard::of(granted), Wildcard::of(requested))
        {
            (_, Some(Wildcard::AnyWords)) => false,
            (wildcard, _) => wildcard.is_some() || *granted == requested,
        };
        if Wildcard::of(granted) == Some(Wildcard::AnyWords) {
            (1..reached.len()).for_each(|end| reached[end] |= reached[end - 1]);
        } else {
            for end in (0..reached.len()).rev() {
                reached[end] = end > 0 && reached[end - 1] && matches_word(name[end - 1]);
            }
        }
    }
    reached[name.len()]
}

/// Refuses a pattern such as `orders*`, which looks like a wildcard but would match only that
/// literal name.
pub fn check_wildcards(pattern: &Target) -> Result<(), &'static str> {
    let mut words = pattern.destination.name().split('.').chain(pattern.subscription.as_deref());
    match words.any(|word| word.contains(['*', '>']) && Wildcard::of(word).is_none()) {
        true => Err("a wildcard is a whole word between dots, as in orders.* or orders.>"),
        false => Ok(()),
    }
}

impl FromStr for Grant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = Address::parse(text, |_| Kind::Queue).map_err(|refusal| refusal.reason)?;
        let [target] = address.targets() else {
            return Err("expected one pattern; give each on its own".into());
        };
        if target.destination.kind().is_temporary() {
            return Err("temporary destinations need no permission".into());
        }
        check_wildcards(target)?;
        let is_for_both_kinds = Address::is_bare(text) && target.subscription.is_none();
        Ok(Self { target: target.clone(), is_for_both_kinds })
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_for_both_kinds {
            true => f.write_str(self.target.destination.name()),
            false => Address::from(self.target.clone()).fmt(f),
        }
    }
}

impl TryFrom<String> for Grant {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Grant> for String {
    fn from(grant: Grant) -> Self {
        grant.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_grant_covers_what_it_names_and_no_more() {
        for (grant, yes, no) in [
            ("a.>", "/queue/a /topic/a.b.c /topic/a.*.# /topic/a.b::q", "/queue/ab /topic/*.b"),
            ("/topic/a.*", "/topic/a.b /topic/a.*", "/queue/a.b /topic/a.> /topic/a"),
            ("*.*", "/queue/a.b", "/queue/DLQ.a /exchange/x/b"),
            ("DLQ.*", "/queue/DLQ.a", "/queue/a"),
            ("Consumer.*.VirtualTopic.>", "VirtualTopic.x::q", "/topic/VirtualTopic.x t::q"),
            (">", "/queue/DLQ.a /exchange/x/b /topic/#", ""),
            (
                "Consumer.q.VirtualTopic.>",
                "VirtualTopic.x::q",
                "VirtualTopic.x::r /topic/VirtualTopic.x",
            ),
        ] {
            let grant: Grant = grant.parse().unwrap();
            assert_eq!(grant.to_string().parse().as_ref(), Ok(&grant));
            let covers = |text: &str| {
                let address = Address::parse(text, |_| Kind::Queue).unwrap();
                grant.covers(address.destination(), address.targets()[0].subscription.as_deref())
            };
            yes.split_whitespace().for_each(|name| assert!(covers(name), "{grant} {name}"));
            no.split_whitespace().for_each(|name| assert!(!covers(name), "{grant} {name}"));
        }
    }

    fn phrase(words: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
        prop::collection::vec(prop::sample::select(words), 1..4)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 5000, ..Default::default()
        })]

        #[test]
        fn an_allowed_wildcard_matches_no_name_that_the_grant_lacks(
            grant in phrase(&["a", "b", "*", ">"]),
            wildcard in phrase(&["a", "b", "*", ">"]),
            name in phrase(&["a", "b", "c"]),
        ) {
            if includes(&grant, &wildcard) && includes(&wildcard, &name) {
                prop_assert!(includes(&grant, &name));
            }
        }
    }
}
