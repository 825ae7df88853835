//! Fuzzes the frames that replicas exchange. The first byte picks the kind of frame.

pub(super) use ferrymq_store_raft::fuzzing::{check, seeds};

pub(super) const DICTIONARY: &str = "mq1:7000 [::1]:1";
