//! The metrics of a replica.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::{Metric, encode_value};
use crate::replicas::{GroupView, ReplicaRole};

const GROUP: [Metric<GroupView>; 4] = [
    ("replica_has_leader", Gauge, "1 while this replica reaches a leader", |group| {
        group.leader.is_some().into()
    }),
    ("replica_term", Gauge, "The Raft term", |group| group.term),
    ("replica_elections", Counter, "Elections that this replica has seen", |group| group.elections),
    ("replica_repairs", Counter, "Damaged segments that it has repaired", |group| group.repairs),
];

impl Collector for GroupView {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, kind, help, value) in GROUP {
            encode_value(encoder.encode_descriptor(name, help, None, kind)?, kind, value(self))?;
        }
        let roles = ReplicaRole::ALL.map(|role| (role.name(), u64::from(role == self.own_role())));
        let members = || self.items.iter().map(|member| (member.address.as_str(), member));
        let reachable = members().map(|(address, member)| (address, member.reachable.into()));
        let lags = members().filter_map(|(address, member)| Some((address, member.lag?)));
        for (name, help, label, values) in [
            ("replica_role", "1 for the role that this replica has", "role", roles.to_vec()),
            ("replica_reachable", "1 while a member answers", "replica", reachable.collect()),
            (
                "replica_lag_entries",
                "Committed entries that a member lacks",
                "replica",
                lags.collect(),
            ),
        ] {
            let mut family = encoder.encode_descriptor(name, help, None, Gauge)?;
            for (text, value) in values {
                encode_value(family.encode_family(&[(label, text)])?, Gauge, value)?;
            }
        }
        Ok(())
    }
}
