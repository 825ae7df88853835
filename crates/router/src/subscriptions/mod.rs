//! Topic subscriptions. Each subscription is a queue, with a filter that decides what joins it.

mod registry;
mod subscription;

pub(crate) use registry::SubscriptionRegistry;
pub(crate) use subscription::{BRIDGE_OWNER, Filter, Publisher, Subscription};
