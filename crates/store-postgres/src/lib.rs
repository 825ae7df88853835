//! Keeps FerryMQ's journal in PostgreSQL, and elects the one broker that uses it.
//!
//! Three mechanisms keep a second broker out. Each covers a case that the others miss:
//!
//! | Mechanism | Decides | Why it is needed |
//! |---|---|---|
//! | An advisory lock | who is active | The server frees it when its holder dies or falls silent. |
//! | An epoch, checked by every write | who can write | A write may outlive its broker's lock. |
//! | A leader lease | who can answer clients | A broker may not know that it has lost the lock. |
//!
//! This crate never reconnects or retries within a term. If the reply to a write is lost, the term
//! ends without confirming the write, and the next recovery finds out whether it was committed.
//!
//! Every call that reaches the database blocks, so it must not run in an async task.
//! `docs/failover.md` describes the behaviour.

mod cleaner;
mod connection;
mod database;
mod election;
mod error;
mod keepalive;
mod leader_lock;
mod location;
mod schema;
mod settings;
mod storage;
mod term;
mod tls;

pub use database::Database;
use error::DatabaseError;
use term::PostgresTerm;
