//! Parses the part of a request that selects the messages to delete, move, copy or replay.

use ferrymq_jms::{Conversion, MessageId, Selector};
use ferrymq_router::manage::{
    Action, ActionReport, BodySearch, Manager, QueueRef, ReasonGroupId, Selection,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::error::Error;
use crate::names;
use crate::views::messages::StateView;

/// Selects the messages to act on. Each field narrows the selection. A request without `ids`,
/// `selector`, `text`, `group`, `state` or `limit` must set `all`, so that a mistake cannot empty a
/// queue.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Choice)]
pub(crate) struct SelectionRequest {
    /// Confirms that every message is meant, when no other field narrows the selection.
    pub all: bool,
    /// The ids that the broker assigned to the messages.
    pub ids: Option<Vec<String>>,
    /// A JMS selector that the messages must match.
    pub selector: Option<String>,
    /// A text that the bodies of the messages must contain. Case is ignored.
    pub text: Option<String>,
    /// The `group` of dead letters, from the queue's reasons, that the messages must be in.
    pub group: Option<String>,
    /// The state that the messages must be in.
    pub state: Option<StateView>,
    /// The largest number of messages to act on.
    pub limit: Option<usize>,
    /// The cursor at which to start. With `ids`, it is only a hint that shortens the search.
    pub from: Option<String>,
    /// The target of a move or copy: a queue, or a subscription such as `topic::name`.
    pub to: Option<String>,
    /// Whether to answer at once with a job, which goes on if the client disconnects.
    pub background: bool,
}

impl SelectionRequest {
    /// Removes and returns `to`, which a move or copy must have.
    pub(crate) fn take_target(&mut self) -> Result<String, Error> {
        self.to.take().ok_or_else(|| Error::bad_request("`to` must say where the messages go"))
    }

    /// Validates the request and applies `action` to the messages that it selects.
    pub(crate) async fn apply(
        &self,
        manager: &Manager,
        queue_ref: &QueueRef,
        action: Action,
    ) -> Result<ActionReport, Error> {
        let selection = self.parse(manager, Some(&action)).await?;
        Ok(manager.apply(queue_ref, &action, &selection, self.limit).await?)
    }

    /// Validates the request and starts a job that applies `action`.
    pub(crate) async fn start(
        &self,
        manager: &Manager,
        queue_ref: &QueueRef,
        action: Action,
    ) -> Result<Uuid, Error> {
        let selection = self.parse(manager, Some(&action)).await?;
        Ok(manager.start_action(queue_ref, &action, selection, self.limit).await?)
    }

    /// Validates the request and starts a job that counts the messages that it selects.
    pub(crate) async fn start_count(
        &self,
        manager: &Manager,
        queue_ref: &QueueRef,
    ) -> Result<Uuid, Error> {
        Ok(manager.start_search(queue_ref, self.parse(manager, None).await?, self.limit).await?)
    }

    async fn parse(&self, manager: &Manager, action: Option<&Action>) -> Result<Selection, Error> {
        let Self { all, ids, selector, text, group, state, limit, from, to, background: _ } = self;
        let selector = selector.as_ref().map(|text| parse_narrowing_selector(manager, text));
        let ids = ids.as_ref().map(|ids| ids.iter().map(|id| parse_id(id)).collect());
        let selection = Selection {
            ids: ids.transpose()?,
            selector: selector.transpose()?,
            text: parse_text(text.as_deref())?,
            group: parse_group(group.as_deref())?,
            stage: state.map(Into::into),
            from: from.as_deref().map(str::parse).transpose().map_err(Error::bad_request)?,
        };
        if to.is_some() {
            return Err(Error::bad_request("`to` is only for a move or a copy"));
        } else if !all && !selection.depends_on_content() && state.is_none() && limit.is_none() {
            let reason = "choose messages by `ids`, `selector`, `text`, `group`, `state` or \
                `limit`, or say `all`";
            return Err(Error::bad_request(reason));
        }
        if let Some(to) = action.and_then(Action::target) {
            names::check_move_target(manager, to).await?;
        }
        Ok(selection)
    }
}

/// Parses the text that bodies must contain, if there is one. An empty text is refused.
pub(crate) fn parse_text(text: Option<&str>) -> Result<Option<BodySearch>, Error> {
    Ok(text.map(BodySearch::new).transpose()?)
}

/// Parses the id of a group of dead letters, if there is one.
pub(crate) fn parse_group(text: Option<&str>) -> Result<Option<ReasonGroupId>, Error> {
    text.map(str::parse).transpose().map_err(Error::bad_request)
}

pub(crate) fn parse_job_id(text: &str) -> Result<Uuid, Error> {
    text.parse().map_err(|_| Error::bad_request(format!("{text:?} is not the id of a job")))
}

/// Parses a message id that the broker assigned.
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

/// Parses an optional selector. Blank text means that there is no selector.
pub(crate) fn parse_selector(
    manager: &Manager,
    text: Option<&str>,
) -> Result<Option<Selector>, Error> {
    Selector::parse(text.unwrap_or_default(), Conversion::Untyped, &manager.limits())
        .map_err(|refusal| Error::bad_request(refusal.reason))
}
