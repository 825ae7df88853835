//! Which messages a request means.

use ferrymq_jms::{Conversion, MessageId, Selector};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Error, names};
use ferrymq_router::manage::{Action, Handled, Manager, QueueRef, Selection, Stage};

/// Each field narrows the choice. With none of `ids`, `selector`, `state` and `limit`, it must say
/// `all`, so that a slip does not empty a queue.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Choice {
    pub all: bool,
    /// The broker's ids.
    pub ids: Option<Vec<String>>,
    /// A JMS selector.
    pub selector: Option<String>,
    pub state: Option<Stage>,
    /// The most messages to act on.
    pub limit: Option<usize>,
    /// A cursor to begin at. With `ids` it is only a hint, which spares a search.
    pub from: Option<String>,
    /// For a move or copy: a queue, or a subscription such as `topic::name`.
    pub to: Option<String>,
}

impl Choice {
    pub(crate) fn take_goal(&mut self) -> Result<String, Error> {
        self.to.take().ok_or_else(|| Error::bad_request("`to` must say where the messages go"))
    }

    pub(crate) async fn apply(
        self,
        manager: &Manager,
        which: &QueueRef,
        action: Action,
    ) -> Result<Handled, Error> {
        let Self { all, ids, selector, state, limit, from, to } = self;
        let ids = ids.map(|ids| ids.iter().map(|id| parse_id(id)).collect()).transpose()?;
        let selector = selector.map(|text| parse_narrowing_selector(manager, &text)).transpose()?;
        let from = from.map(|from| from.parse()).transpose().map_err(Error::bad_request)?;
        if to.is_some() {
            return Err(Error::bad_request("`to` is only for a move or a copy"));
        } else if !all && ids.is_none() && selector.is_none() && state.is_none() && limit.is_none()
        {
            let reason = "choose messages by `ids`, `selector`, `state` or `limit`, or say `all`";
            return Err(Error::bad_request(reason));
        }
        if let Action::Move(to) | Action::Copy(to) = &action {
            names::check_move_target(manager, to).await?;
        }
        let selection = Selection { ids, selector, stage: state, from };
        Ok(manager.apply(which, &action, &selection, limit).await?)
    }
}

pub(crate) fn parse_id(text: &str) -> Result<MessageId, Error> {
    let unknown = || Error::bad_request(format!("{text:?} is not an id such as ID:ferrymq-1-2"));
    MessageId::parse(text).map(|(id, _)| id).ok_or_else(unknown)
}

/// Parses a selector that limits an action. A blank one is refused, because it is more likely an
/// unset variable than a wish to act on every message.
pub(crate) fn parse_narrowing_selector(manager: &Manager, text: &str) -> Result<Selector, Error> {
    let blank = || Error::bad_request("`selector` is blank: to choose every message, leave it out");
    parse_selector(manager, Some(text))?.ok_or_else(blank)
}

/// Blank text is no selector.
pub(crate) fn parse_selector(
    manager: &Manager,
    text: Option<&str>,
) -> Result<Option<Selector>, Error> {
    Selector::parse(text.unwrap_or_default(), Conversion::Untyped, manager.limits())
        .map_err(|refusal| Error::bad_request(refusal.reason))
}
