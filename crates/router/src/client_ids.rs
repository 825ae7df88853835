//! Who holds which client id. Each user has ids of its own, so that none can take another's.

use std::sync::Arc;

use dashmap::DashMap;
use ferrymq_jms::{Condition, Refusal};

type UserName = Option<Arc<str>>;

#[derive(Default)]
pub(super) struct ClientIds(DashMap<(UserName, Arc<str>), Holders>);

struct Holders {
    count: usize,
    sole: bool,
}

impl ClientIds {
    pub(super) fn claim(&self, user: UserName, id: &Arc<str>, sole: bool) -> Result<(), Refusal> {
        let entry = self.0.entry((user, Arc::clone(id)));
        let mut holders = entry.or_insert(Holders { count: 0, sole });
        if holders.count > 0 && (sole || holders.sole) {
            let reason = format!("the client id {id:?} is in use by another connection");
            return Err(Condition::ClientIdInUse.because(reason));
        }
        holders.count += 1;
        Ok(())
    }

    pub(super) fn release(&self, user: UserName, id: Arc<str>) {
        self.0.remove_if_mut(&(user, id), |_, holders| {
            holders.count -= 1;
            holders.count == 0
        });
    }
}
