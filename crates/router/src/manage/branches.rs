//! Lists the XA branches that are in doubt, and ends them in place of their transaction manager.

use ferrymq_jms::{BranchStep, Refusal, Xid};
use tracing::warn;

use super::index::{ListQuery, Page};
use super::manager::Manager;
use crate::Router;
use crate::transactions::{Branch, BranchSummary, Decider, unknown_branch};

/// An XA branch that is prepared, or that an operator has ended.
#[derive(Clone, Debug)]
pub struct BranchSnapshot {
    /// The text form of the branch's id.
    pub xid: String,
    /// The user who began the branch.
    pub user: Option<String>,
    /// When the branch was prepared, in milliseconds since the Unix epoch.
    pub prepared: i64,
    /// How many messages a commit would send.
    pub sends: usize,
    /// How many stored messages a commit would acknowledge.
    pub acknowledgements: usize,
    /// Whether the branch was committed, if an operator has ended it.
    pub heuristic_commit: Option<bool>,
}

impl Manager {
    /// Returns a page of the branches, oldest first. The query searches their ids and users, and its
    /// order is ignored.
    pub fn branches(&self, query: &ListQuery) -> Result<Page<BranchSnapshot>, Refusal> {
        self.require_admin()?;
        let search = query.search_text();
        let mut all: Vec<_> = snapshots(self.router()).collect();
        all.retain(|BranchSnapshot { xid, user, .. }| {
            xid.contains(&search) || user.iter().any(|user| user.to_lowercase().contains(&search))
        });
        all.sort_by_key(|branch| branch.prepared);
        let total = all.len();
        Ok(query.page(all.into_iter(), Some(total)))
    }

    /// Returns one branch.
    pub fn branch(&self, xid: &Xid) -> Result<BranchSnapshot, Refusal> {
        self.require_admin()?;
        let branch = self.router().branches.find(xid, &mut self.new_effects());
        branch.and_then(|branch| snapshot(&branch)).ok_or_else(|| unknown_branch(xid))
    }

    /// Commits, rolls back or forgets a branch that has been prepared, and returns once that is durable.
    pub async fn end_branch(&self, xid: &Xid, step: BranchStep) -> Result<(), Refusal> {
        self.require_admin()?;
        let (router, mut effects) = (self.router(), self.new_effects());
        let branch = router.branches.find(xid, &mut effects).filter(|branch| !branch.is_open());
        let branch = branch.ok_or_else(|| unknown_branch(xid))?;
        branch.advance(step, Decider::Operator, router, &mut effects)?;
        let user = self.user().name().map(|name| &**name);
        warn!(user, %xid, ?step, "an operator ended an XA branch");
        router.disk.written(&effects).await;
        Ok(())
    }
}

/// Returns when each branch that is in doubt was prepared.
pub(super) fn in_doubt_since(router: &Router) -> Vec<i64> {
    let summaries = router.branches.closed(None).into_iter().filter_map(|branch| branch.summary());
    summaries.filter(|found| found.heuristic_commit.is_none()).map(|found| found.prepared).collect()
}

fn snapshots(router: &Router) -> impl Iterator<Item = BranchSnapshot> {
    router.branches.closed(None).into_iter().filter_map(|branch| snapshot(&branch))
}

fn snapshot(branch: &Branch) -> Option<BranchSnapshot> {
    let BranchSummary { user, prepared, sends, acknowledgements, heuristic_commit } =
        branch.summary()?;
    let (xid, user) = (branch.xid.to_string(), user.as_deref().map(String::from));
    Some(BranchSnapshot { xid, user, prepared, sends, acknowledgements, heuristic_commit })
}
