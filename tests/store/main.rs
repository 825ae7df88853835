//! What the real binary keeps through crashes, and `ferrymq store`.

mod backup;
#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod damage;
mod durability;
mod format_1;
mod rig;
mod shared_ids;
