//! FerryMQ: a message broker in which stock STOMP, AMQP 1.0 and OpenWire clients talk to each other.
//!
//! As a library, it runs a [`Broker`] inside your program or test, with [`Client`]s that use no
//! socket:
//!
//! ```
//! use ferrymq::{Broker, Message};
//!
//! let broker = Broker::in_memory()?;
//! broker.block_on(async {
//!     let mut client = broker.client();
//!     client.send("greetings", &Message::text("hello")).await?;
//!     let mut greetings = client.subscribe("greetings").await?;
//!     let delivery = greetings.receive().await?;
//!     assert_eq!(delivery.text().unwrap(), "hello");
//!     delivery.ack()
//! })?;
//! # Ok::<(), ferrymq::Error>(())
//! ```
//!
//! # Cargo features
//!
//! All features are on by default. With `default-features = false` the library is still a complete
//! broker, with every protocol, TLS, WebSocket, users, the journal, bridges, networks of brokers,
//! the HTTP API and the metrics.
//!
//! | Feature | What it adds |
//! |---|---|
//! | `cli` | The `ferrymq` binary and all of its commands. The library does not use it. |
//! | `console` | The web console on the HTTP port. |
//! | `postgres` | The journal in PostgreSQL, with failover. Only the binary can use it. |
//!
//! # How it works
//!
//! ```text
//! socket -> codec -> protocol connection -> JMS message -> router -> queue -> protocol connection -> socket
//!                                                                      |
//!                                                                   journal
//! ```
//!
//! The protocols and the JMS model are the crates under `protocols/`. The messaging rules are in
//! `ferrymq-router`, and the journal is in `ferrymq-store`. This crate has the settings, the server
//! that drives the connections, and the embedding API.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod config;
mod embed;
mod formats;
mod links;
mod server;

pub use ferrymq_jms::{Body, Condition, Refusal, Type, Value};

pub use embed::{Broker, Builder, Client, Consumer, Delivery, Error, Message, Subscription};

/// Runs the examples in `docs/embedding.md` as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
struct Manual;
