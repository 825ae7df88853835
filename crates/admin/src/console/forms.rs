//! The parts that the console's forms share: posted fields, dialogs and the success page.

use std::fmt::Display;

use maud::{Markup, html};
use serde::Deserialize;

use super::format::clip;
use super::layout::HtmlPage;
use super::urls::Link;

/// The fields of a posted form, in order. Only `id` may be repeated.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct FormFields(Vec<(String, String)>);

impl FormFields {
    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.get("confirmed") == Some("yes")
    }

    /// Returns a copy in which the field `name` has this value.
    pub(super) fn with(&self, name: &str, value: impl Display) -> Self {
        let mut fields = self.without(&[name]);
        fields.0.push((name.into(), value.to_string()));
        fields
    }

    pub(super) fn without(&self, names: &[&str]) -> Self {
        Self(self.0.iter().filter(|(name, _)| !names.contains(&name.as_str())).cloned().collect())
    }

    pub(super) fn only(&self, name: &str) -> Self {
        Self(self.0.iter().filter(|(other, _)| other == name).cloned().collect())
    }

    /// Renders the fields that have a value as hidden inputs.
    pub(super) fn hidden(&self) -> Markup {
        html! {
            @for (name, value) in self.0.iter().filter(|(_, value)| !value.is_empty()) {
                input type="hidden" name=(name) value=(value);
            }
        }
    }
}

/// A dialog that asks for a confirmation or for a missing value.
pub(super) struct Dialog<'a> {
    pub(super) title: String,
    pub(super) detail: Markup,
    /// The label of the button that confirms.
    pub(super) confirm_label: &'a str,
    pub(super) is_destructive: bool,
}

impl<'a> Dialog<'a> {
    /// Creates the dialog that confirms an action which cannot be undone.
    pub(super) fn destructive(confirm_label: &'a str, what: &str, detail: &str) -> Self {
        let title = format!("{confirm_label} {}?", clip(what, 100));
        Self { title, detail: html! { p { (detail) } }, confirm_label, is_destructive: true }
    }

    /// Renders the dialog, with the posted `fields` as hidden inputs. The form has no `action`, so
    /// it posts to the URL of the current request.
    pub(super) fn render(self, fields: &FormFields, back: &Link) -> HtmlPage {
        let content = html! {
            form.card.notice method="post" data-question {
                h1 #question { (self.title) }
                (self.detail)
                (fields.with("confirmed", "yes").hidden())
                div.actions {
                    a.button href=(back) data-cancel { "Cancel" }
                    button.primary.danger[self.is_destructive] { (self.confirm_label) }
                }
            }
        };
        HtmlPage::without_section(&self.title, content)
    }
}

/// Returns the page that reports a completed action. The script shows `text` as a toast, and then
/// navigates to `next`.
pub(super) fn success_page(text: &str, next: &Link) -> HtmlPage {
    outcome_page(text, next, false)
}

/// Returns the page that reports an action which was carried out, and did not have the effect that
/// its user must have wanted. The script shows `text` in the form.
pub(super) fn warning_page(text: &str, next: &Link) -> HtmlPage {
    outcome_page(text, next, true)
}

fn outcome_page(text: &str, next: &Link, is_warning: bool) -> HtmlPage {
    let content = html! {
        section.card.notice data-outcome data-warning[is_warning] {
            h1 { (text) }
            a.button.primary href=(next) { "Continue" }
        }
    };
    HtmlPage::without_section("Done", content)
}

pub(super) fn text_field(label: &str, name: &str, example: &str) -> Markup {
    prefilled_field(label, name, example, "")
}

pub(super) fn prefilled_field(label: &str, name: &str, example: &str, value: &str) -> Markup {
    html! {
        label.field {
            (label)
            input name=(name) value=(value) placeholder=(example) required autofocus
                autocomplete="off" spellcheck="false";
        }
    }
}
