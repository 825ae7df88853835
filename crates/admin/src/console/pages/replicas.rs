//! The page that shows the group of replicas, and its buttons.

use axum::Extension;
use axum::extract::State;
use maud::{Markup, html};
use serde::Deserialize;

use crate::console::extract::{FormBody, LoggedIn};
use crate::console::format::{clip, count};
use crate::console::forms::{Dialog, FormFields, success_page};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::urls::Link;
use crate::console::widgets::{Tone, button, code, empty, fact, heading};
use crate::context::Context;
use crate::extract::QueryParams;
use crate::replicas::{GroupChange, GroupView, ReplicaRole, ReplicaView};

#[derive(Deserialize)]
pub(in crate::console) struct ChangeParams {
    name: String,
    verb: GroupChange,
}

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    State(context): State<Context>,
) -> PageResult {
    manager.require_admin()?;
    let how = code("ferrymq serve --replicas mq1:7000,mq2:7000,mq3:7000 --replica mq1:7000");
    let content = html! {
        (heading(None, "Replicas", html! {}))
        section #replicas .card data-live {
            @match &context.group {
                Some(group) => (card(&group.view())),
                None => (empty("This broker is not replicated", html! { p { (how) } })),
            }
        }
    };
    Ok(HtmlPage::new(NavSection::REPLICAS, "Replicas", content).live())
}

fn card(group: &GroupView) -> Markup {
    html! {
        div.rows {
            table {
                thead { tr { th { "Replica" } th { "Role" } th { "State" } th.number { "Lag" } th {} } }
                tbody { @for member in &group.items { (row(member)) } }
            }
        }
        dl.facts {
            (fact("Term", Some(count(group.term))))
            (fact("Elections since the leader started", Some(count(group.elections))))
            (fact("Segments that the leader has repaired", Some(count(group.repairs))))
        }
    }
}

fn row(member: &ReplicaView) -> Markup {
    let change = |verb, class, label| {
        let link = Link::to("change-replica").with("name", &member.address).with("verb", verb);
        button(&link, class, label, &[])
    };
    html! {
        tr data-key=(member.address) {
            td.name { (member.address) }
            td {
                (match member.role {
                    ReplicaRole::Leader => Tone::Good.badge("Leader"),
                    ReplicaRole::Follower => Tone::Quiet.badge("Follower"),
                    ReplicaRole::Learner => Tone::Warning.badge("Learner"),
                })
            }
            td { (if member.reachable { Tone::Good.badge("Up") } else { Tone::Bad.badge("Down") }) }
            td.number title="Entries of the Raft log that it lacks" { (member.lag.map_or("–".into(), count)) }
            td {
                div.actions {
                    @if member.role == ReplicaRole::Follower && member.reachable {
                        (change("move-leader", "", "Make leader"))
                    }
                    (change("remove", "danger", "Remove"))
                }
            }
        }
    }
}

/// Changes the group, once that is confirmed.
pub(in crate::console) async fn change(
    Extension(manager): LoggedIn,
    State(context): State<Context>,
    QueryParams(ChangeParams { name, verb }): QueryParams<ChangeParams>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    manager.require_admin()?;
    let (label, done, detail) = match verb {
        GroupChange::Add => ("Add", "Added", "It has a vote once it has caught up."),
        GroupChange::Remove => {
            ("Remove", "Removed", "Its copy of the journal is then no longer kept up to date.")
        }
        GroupChange::MoveLeader => (
            "Hand over to",
            "Handing over to",
            "Every client is disconnected, and non-persistent messages are lost.",
        ),
    };
    let (what, back) = (format!("the replica {}", clip(&name, 80)), NavSection::REPLICAS.link());
    if !fields.is_confirmed() {
        return Ok(Dialog::destructive(label, &what, detail).render(&fields, &back));
    }
    context.group()?.change(verb, &name).await?;
    Ok(success_page(&format!("{done} {what}."), &back))
}
