//! Fixtures that the integration tests share: a broker process, a frame-level STOMP client, a
//! fault-injecting proxy and load generators.

#![allow(dead_code, reason = "each test binary uses a part of this")]

mod broker;
mod load;
mod proxy;
mod stomp;
mod traffic;
mod users;

pub(crate) use broker::*;
#[allow(unused_imports, reason = "not every test binary speaks STOMP")]
pub(crate) use {load::*, proxy::*, stomp::*, traffic::*, users::*};
