//! Lists how much of their quotas the users have used.

use ferrymq_jms::Refusal;

use super::index::{ListQuery, Page};
use super::manager::Manager;

/// What one user has of the things that a quota limits. An amount without a limit is `None`.
#[derive(Clone, Debug)]
pub struct QuotaSnapshot {
    /// The name of the user.
    pub user: String,
    /// The number of open connections.
    pub connections: Option<QuotaUse>,
    /// The number of queues, subscriptions and temporary destinations.
    pub destinations: Option<QuotaUse>,
    /// The size of the stored messages.
    pub stored: Option<QuotaUse>,
}

/// An amount and its limit.
#[derive(Clone, Copy, Debug)]
pub struct QuotaUse {
    /// How much is in use. It can exceed a limit that has been lowered.
    pub used: usize,
    /// How much may be in use.
    pub limit: usize,
}

impl QuotaUse {
    /// Returns the percentage that is in use. An unused limit of zero is a prohibition and not a
    /// shortage, so it gives zero.
    pub fn percent(self) -> usize {
        self.used.saturating_mul(100) / self.limit.max(1)
    }
}

impl QuotaSnapshot {
    /// Returns the highest of the user's percentages, or `None` if nothing is limited.
    pub fn percent(&self) -> Option<usize> {
        let all = [self.connections, self.destinations, self.stored];
        all.into_iter().flatten().map(QuotaUse::percent).max()
    }
}

impl Manager {
    /// Returns the users with a quota who have connected or own something, fullest first. The user
    /// must be an administrator.
    pub fn all_quotas(&self) -> Result<Vec<QuotaSnapshot>, Refusal> {
        self.require_admin()?;
        let snapshots = self.router().tenants.all().into_iter().map(|tenant| {
            let [connections, destinations, stored] = tenant.limited_budgets().map(|budget| {
                budget.map(|budget| QuotaUse { used: budget.used(), limit: budget.limit() })
            });
            QuotaSnapshot { user: tenant.name().into(), connections, destinations, stored }
        });
        let mut all: Vec<_> = snapshots.filter(|quota| quota.percent().is_some()).collect();
        all.sort_by(|a, b| b.percent().cmp(&a.percent()).then_with(|| a.user.cmp(&b.user)));
        Ok(all)
    }

    /// Returns a page of [`Self::all_quotas`]. The query searches the users' names, and its order is
    /// ignored.
    pub fn quotas(&self, query: &ListQuery) -> Result<Page<QuotaSnapshot>, Refusal> {
        let (mut all, search) = (self.all_quotas()?, query.search_text());
        all.retain(|quota| quota.user.to_lowercase().contains(&search));
        let total = all.len();
        Ok(query.page(all.into_iter(), Some(total)))
    }
}
