//! The journal in PostgreSQL, and the election of the one broker that uses it.
//!
//! Three things keep a second broker out, each for a case that the others miss:
//!
//! | What | Decides | Because |
//! |---|---|---|
//! | an advisory lock | who is active | the server frees it when its holder dies or falls silent |
//! | an epoch, which every write checks | who can write | a write may outlive its broker's lock |
//! | a [`LeaderLease`](ferrymq_store::LeaderLease) | who can speak to clients | a broker may not know that it was deposed |
//!
//! Nothing here reconnects or retries within a term. A write whose answer is lost ends the
//! term unconfirmed, and the next recovery finds out whether it was committed.
//!
//! All of it blocks, and belongs on a thread of its own. `docs/failover.md` says how it behaves.

mod ballot;
mod database;
mod election;
mod fault;
mod keepalive;
mod rows;
mod schema;
mod session;
mod settings;
mod sweeper;
mod term;
mod tls;
mod transfer;

pub use database::Database;
use fault::Fault;
use term::PostgresTerm;
