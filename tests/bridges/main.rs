//! Bridges between two FerryMQs, in both protocols and both directions.

#[path = "../common/mod.rs"]
mod common;
mod failures;
mod mock;
mod moving;
mod refusals;
mod rig;
mod settings;
mod silence;
