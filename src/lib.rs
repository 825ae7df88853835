//! FerryMQ: a message broker in which stock STOMP and AMQP 1.0 clients talk to each other.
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
//! # Inside
//!
//! ```text
//! socket -> codec -> protocol connection -> JMS message -> router -> queue -> protocol connection -> socket
//!                                                                      |
//!                                                                   journal
//! ```
//!
//! The protocols and the model are the crates under `protocols/`. Here, `server` drives their
//! connections, `router` has every rule of messaging, and `store` is the journal.

#[doc(hidden)]
pub mod cli;
mod config;
mod embed;
mod formats;
mod links;
mod server;

pub use embed::{Broker, Builder, Client, Consumer, Delivery, Error, Message, Subscription};
pub use ferrymq_jms::{Body, Condition, Refusal, Type, Value};

/// The manual's examples are tests too.
#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
struct Manual;
