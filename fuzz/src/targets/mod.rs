//! The list of targets. Each has one file or folder here, which is how `fuzz/run` finds their
//! names.

use super::Target;

macro_rules! targets {
    ($($name:ident)*) => {
        /// Every fuzz target.
        pub const TARGETS: [Target; [$(stringify!($name)),*].len()] = [$(Target {
            name: stringify!($name),
            check: $name::check,
            seeds: $name::seeds,
            words: $name::DICTIONARY,
        }),*];
    };
}

mod addresses;
mod amqp_codec;
mod amqp_connection;
mod bodies;
mod import;
mod journal;
mod node_link;
mod openwire_codec;
mod openwire_connection;
mod replica_frames;
mod selectors;
mod stomp_codec;
mod stomp_connection;
mod websocket;

targets! {
    addresses amqp_codec amqp_connection bodies import journal node_link
    openwire_codec openwire_connection replica_frames selectors
    stomp_codec stomp_connection websocket
}
