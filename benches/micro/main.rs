//! Micro-benchmarks of the work that is done for each message, with no socket and no router.
//!
//! `cargo bench` runs them all. `cargo bench -- translation` runs those with `translation` in their
//! name.

mod amqp_fixture;
mod codecs;
mod samples;
mod selectors;
mod stomp_fixture;
mod translation;

/// The same allocator as the broker uses, because some of the measured code allocates.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    divan::main();
}
