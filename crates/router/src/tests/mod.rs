//! Tests of the whole router, through client sessions and with a simulated clock and disk.

mod durability;
mod multi_queue;
mod paging;
mod queue_model;
mod replay;
mod retention;
mod simulation;
