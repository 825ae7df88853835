//! Tests what the real binary keeps through crashes, and the `ferrymq store` commands.

mod backup;
#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod damage;
mod durability;
mod format_1;
mod helpers;
mod quarantine;
mod shared_bodies;
mod shared_ids;
