//! `ferrymq perf`: a load generator for any STOMP or AMQP 1.0 broker.
//!
//! Each message body starts with a stamp, which holds the producer's index, a sequence number and
//! the send time. The verifier uses the stamps to measure latency, and to detect any message that
//! was lost, repeated, reordered, misrouted or altered.

mod amqp;
mod client;
mod connection;
mod error;
mod nats;
mod openwire;
mod options;
mod payload;
mod producer;
mod properties;
mod report;
mod routing;
mod shared;
mod stomp;
mod supervisor;
mod template;
mod verifier;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, thread};

use ferrymq_net::{ClientTlsSettings, Dialer};
use tokio::runtime::{Builder, Runtime};

pub use error::Error;
pub use options::Options;

use report::Report;
use shared::Shared;

/// Runs the load against the broker and prints a report, even if the run fails part of the way.
///
/// # Errors
/// Fails if the options contradict each other, or if the broker cannot be reached, refuses a
/// request or does not deliver exactly what was sent.
pub fn run(options: Options) -> Result<(), Error> {
    options.validate()?;
    let runtime = runtime(options.threads()).map_err(Error::Local)?;
    let dialer = Dialer::new(&ClientTlsSettings {
        ca: options.tls_ca.clone(),
        ..ClientTlsSettings::default()
    })?;
    let shared = Arc::new(Shared::new(options, dialer));
    if shared.options.until_eof {
        watch_input(Arc::clone(&shared)).map_err(Error::Local)?;
    }
    let outcome = runtime.block_on(supervisor::supervise(&shared));
    let report = Report::new(&shared, outcome.as_ref().err());
    runtime.shutdown_background();

    let printed = report.write(&mut io::stdout(), shared.options.json);
    outcome.and(printed.map_err(Error::Local))
}

/// Builds the runtime. A single thread uses the current-thread runtime, so that no connection has
/// to wake another thread.
fn runtime(threads: usize) -> io::Result<Runtime> {
    match threads {
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

/// Starts a thread that ends the sending when standard input ends.
fn watch_input(shared: Arc<Shared>) -> io::Result<()> {
    let watch = move || {
        // A read error counts as the end of the input.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        shared.input_ended.store(true, Ordering::Relaxed);
    };
    thread::Builder::new().spawn(watch).map(drop)
}
