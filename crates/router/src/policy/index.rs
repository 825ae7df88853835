//! Finds the rules that match a destination, and combines them into its policy.

use std::sync::Arc;

use dashmap::DashMap;
use ferrymq_jms::{Destination, Kind, Target};
use foldhash::HashSet;

use super::names::{QueueName, QueuePattern};
use super::{Policy, PolicyRule, Purpose, TopicPattern};
use crate::Settings;
use crate::queue::Role;
use crate::retention::Retention;
use crate::trie::Trie;

/// What the settings file gives one queue or subscription.
pub(crate) struct Assigned {
    pub(crate) policy: Arc<Policy>,
    /// The limits of a subscription that holds a topic's retained messages. If no policy retains
    /// them any more, it has none.
    pub(crate) retention: Option<Retention>,
    pub(crate) is_declared: bool,
}

/// Clients choose their destinations' names, and with them the rules that match, so the number of
/// policies that are kept for sharing is limited.
const MAX_SHARED_POLICIES: usize = 1024;

/// All policy rules, indexed by pattern. Every matching rule applies, and a later rule overrides an
/// earlier one.
#[derive(Default)]
pub(crate) struct Policies {
    rules: Vec<PolicyRule>,
    /// The indexes of the rules.
    queues: Trie<usize>,
    topics: Trie<usize>,
    declared_topics: Trie<()>,
    expiry_queues: HashSet<Destination>,
    declared: HashSet<Target>,
    /// The policy of each combination of rules that has matched, so that destinations share it.
    by_rules: DashMap<(Vec<usize>, Purpose), Arc<Policy>>,
}

impl Policies {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (rules, declared) = (&settings.rules, settings.declared_targets().collect());
        let mut policies = Self { rules: rules.clone(), declared, ..Self::default() };
        for TopicPattern(pattern) in &settings.topics {
            policies.declared_topics.insert(pattern.name(), 0, ());
        }
        for (index, rule) in rules.iter().enumerate() {
            if let Some(QueuePattern(pattern)) = &rule.queues {
                policies.queues.insert(pattern.name(), index as u64, index);
            }
            if let Some(TopicPattern(pattern)) = &rule.topics {
                policies.topics.insert(pattern.name(), index as u64, index);
            }
            policies.expiry_queues.extend(rule.expiry_queue.clone().map(|QueueName(name)| name));
        }
        policies
    }

    /// Returns whether the configuration declares that `name`, without a prefix, is a topic.
    pub(crate) fn declares_topic(&self, name: &str) -> bool {
        self.declared_topics.matches(&Destination::new(Kind::Topic, name)).next().is_some()
    }

    /// Returns the topic patterns of the rules that turn retention on.
    pub(crate) fn retaining_patterns(&self) -> impl Iterator<Item = &Destination> {
        let retaining = self.rules.iter().filter(|rule| rule.retains());
        retaining.filter_map(|rule| rule.topics.as_ref()).map(|TopicPattern(pattern)| pattern)
    }

    /// Returns what applies to a queue that has this role.
    pub(crate) fn for_role(&self, role: &Role) -> Assigned {
        let policy = match role.policy_name() {
            Some(name) => self.for_destination(name),
            None => self.default_policy(),
        };
        match role {
            // The topic's caps and its expiry queue are meant for its subscribers.
            Role::Subscription(subscription) if subscription.is_retention() => {
                let limits = Some(policy.retention).filter(Retention::is_on).unwrap_or_default();
                let (policy, retention) = (self.default_policy(), Some(limits));
                Assigned { policy, retention, is_declared: false }
            }
            _ => {
                let is_declared = !self.declared.is_empty()
                    && role.target().is_some_and(|target| self.declared.contains(&target));
                Assigned { policy, retention: None, is_declared }
            }
        }
    }

    /// Returns the policy of a destination. Temporary destinations always have the default policy.
    pub(crate) fn for_destination(&self, destination: &Destination) -> Arc<Policy> {
        let (indexes, purpose) = self.matching(destination);
        self.combine(indexes, purpose)
    }

    /// Returns the policy that a destination has before any rule, and the rules that then apply.
    pub(super) fn steps(&self, destination: &Destination) -> (Policy, Vec<PolicyRule>) {
        let (indexes, purpose) = self.matching(destination);
        let rules = indexes.iter().map(|index| self.rules[*index].adapted_to(purpose));
        (purpose.default_policy(), rules.collect())
    }

    fn matching(&self, destination: &Destination) -> (Vec<usize>, Purpose) {
        let patterns = match destination.kind() {
            Kind::Queue => &self.queues,
            Kind::Topic => &self.topics,
            Kind::TemporaryQueue | Kind::TemporaryTopic => return (Vec::new(), Purpose::Ordinary),
        };
        let purpose = match destination {
            queue if queue.holds_dead_letters() => Purpose::DeadLetters,
            queue if self.expiry_queues.contains(queue) => Purpose::Expired,
            _ => Purpose::Ordinary,
        };
        (patterns.matches(destination).copied().collect(), purpose)
    }

    /// Returns the policy that applies where no rule does.
    pub(crate) fn default_policy(&self) -> Arc<Policy> {
        self.combine(Vec::new(), Purpose::Ordinary)
    }

    fn combine(&self, indexes: Vec<usize>, purpose: Purpose) -> Arc<Policy> {
        let key = (indexes, purpose);
        if let Some(policy) = self.by_rules.get(&key) {
            return Arc::clone(&policy);
        }
        let rules = key.0.iter().map(|index| self.rules[*index].adapted_to(purpose));
        let policy =
            Arc::new(rules.fold(purpose.default_policy(), |policy, rule| rule.apply(policy)));
        if self.by_rules.len() < MAX_SHARED_POLICIES {
            self.by_rules.insert(key, Arc::clone(&policy));
        }
        policy
    }
}
