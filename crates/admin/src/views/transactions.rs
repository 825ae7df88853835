//! The JSON types for XA branches.

view! {
    /// An XA branch that is in doubt, or that an operator has ended.
    #[schema(as = Transaction)]
    pub(crate) struct BranchView from BranchSnapshot {
        /// The id, as `FORMAT:GLOBAL:BRANCH` with the last two parts in hexadecimal.
        xid: String,
        /// The user who began the branch, or null if the client had no login.
        user: Option<String>,
        /// When the branch was prepared.
        prepared: i64,
        /// How many messages a commit would send.
        sends: usize,
        /// How many stored messages a commit would acknowledge.
        acknowledgements: usize,
        /// Null while the branch is in doubt. Otherwise, whether the operator committed it.
        heuristic_commit: Option<bool>,
    }
}
