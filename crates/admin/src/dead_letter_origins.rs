//! Looks up the subscriptions in which dead letters failed. A letter records only a subscription's id.

use std::collections::{BTreeMap, BTreeSet};

use ferrymq_router::manage::{Manager, ReasonGroup, SubscriptionSnapshot};

/// The subscriptions of some dead letters, as far as they still exist and the user may see them.
pub(crate) struct OriginSubscriptions(BTreeMap<u64, SubscriptionSnapshot>);

impl OriginSubscriptions {
    pub(crate) async fn find(manager: &Manager, ids: BTreeSet<u64>) -> Self {
        let mut found = BTreeMap::new();
        for id in ids {
            found.extend(manager.subscription(id).await.map(|subscription| (id, subscription)));
        }
        Self(found)
    }

    pub(crate) async fn of_groups(manager: &Manager, groups: &[ReasonGroup]) -> Self {
        let ids = groups.iter().filter_map(|group| group.cause.as_ref()?.subscription).collect();
        Self::find(manager, ids).await
    }

    pub(crate) fn get(&self, id: u64) -> Option<&SubscriptionSnapshot> {
        self.0.get(&id)
    }
}
