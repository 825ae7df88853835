//! The page that lists the repeating and cron schedules.

use axum::Extension;
use ferrymq_router::manage::ScheduleSnapshot;
use maud::{Markup, html};

use crate::ScheduleView;
use crate::console::extract::LoggedIn;
use crate::console::format::{clip, count, date_time, relative};
use crate::console::layout::{HtmlPage, NavSection, PageResult};
use crate::console::lists::{ListParams, ListTable};
use crate::console::urls::Link;
use crate::console::widgets::{Tone, button, cell, code, empty, heading};
use crate::extract::QueryParams;

pub(in crate::console) async fn show(
    Extension(manager): LoggedIn,
    QueryParams(params): QueryParams<ListParams>,
) -> PageResult {
    let table = ListTable::new(&NavSection::SCHEDULES.link(), params);
    let page = manager.schedules(&table.query).await;
    let columns = html! {
        th { "Destination" } th.minor { "Timing" } th { "Next" } th.number.minor { "Sent" }
        th.minor { "User" } th {}
    };
    let advice = html! {
        p {
            "A message with " (code("AMQ_SCHEDULED_PERIOD")) " or " (code("AMQ_SCHEDULED_CRON"))
            " starts one."
        }
    };
    let content = html! {
        (heading(None, "Schedules", html! {}))
        (table.show(&page, columns, row, empty("There are no schedules", advice)))
    };
    Ok(HtmlPage::new(NavSection::SCHEDULES, "Schedules", content).live())
}

fn row(snapshot: &ScheduleSnapshot) -> Markup {
    let schedule = ScheduleView::from(snapshot.clone());
    let cancel = Link::to("cancel-schedule").with("name", &schedule.id);
    html! {
        tr data-key=(schedule.id) {
            td.name { (clip(&schedule.destination, 200)) br; span.muted { (schedule.id) } }
            td.name.minor { (clip(&schedule.timing(), 100)) }
            td.name title=(date_time(schedule.next)) {
                @if let Some(reason) = &schedule.blocked {
                    (Tone::Bad.badge("Blocked")) br; span.muted { (clip(reason, 300)) }
                } @else {
                    (relative(schedule.next))
                }
            }
            (cell(&count(schedule.fired), true))
            td.minor { (clip(schedule.user.as_deref().unwrap_or("–"), 100)) }
            td { (button(&cancel, "danger", "Delete", &[])) }
        }
    }
}
