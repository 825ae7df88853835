//! The notices at the top of the overview: everything that needs attention and is not a queue.

use ferrymq_jms::Refusal;
use ferrymq_router::manage::{BrokerSnapshot, Manager, QuotaSnapshot};
use maud::{Markup, html};

use crate::console::format::{count, duration, plural, sentence};
use crate::console::layout::NavSection;
use crate::console::settings::reload_notices;
use crate::console::urls::Link;
use crate::console::widgets::Tone;
use crate::context::Context;
use crate::replicas::{GroupView, ReplicaRole};

/// A transaction manager that works ends a prepared branch well within this time.
const LONG_IN_DOUBT_MS: u64 = 60_000;

/// A replica that lacks more entries than this is lagging. The alert rules use the same number.
const MAX_LAG: u64 = 1000;

/// A quota is nearly used up from this percentage on.
const NEARLY_FULL_PERCENT: usize = 90;

/// Renders a notice for each problem, the gravest first.
pub(super) fn all(
    manager: &Manager,
    context: &Context,
    broker: &BrokerSnapshot,
    quotas: &[QuotaSnapshot],
) -> Result<Markup, Refusal> {
    Ok(html! {
        @if let Some(cause) = &broker.shortage {
            p.callout.bad { b { "Producers may be waiting. " } (sentence(cause)) }
        }
        @if let Some(damage) = manager.router().damage() {
            p.callout.bad {
                b { "Stored data is damaged. " } (sentence(&damage)) " The log names the queues."
            }
        }
        @if let Some(group) = &context.group { (replicas(&group.view())) }
        (links(manager, context)?)
        (transactions(broker))
        (schedules(broker))
        (quotas_in_use(quotas))
        (reload_notices(&context.reload_state()))
    })
}

fn replicas(GroupView { items, .. }: &GroupView) -> Markup {
    let down = items.iter().filter(|member| !member.reachable).count();
    let behind = (items.iter().filter(|member| member.reachable))
        .filter(|member| member.role == ReplicaRole::Learner || member.lag > Some(MAX_LAG))
        .count();
    let page = (NavSection::REPLICAS.link(), "replicas");
    html! {
        (notice(Tone::Bad, some_of(down, items.len(), "replica", "down"), &page))
        (notice(Tone::Warning, some_of(behind, items.len(), "replica", "catching up"), &page))
    }
}

fn links(manager: &Manager, context: &Context) -> Result<Markup, Refusal> {
    let (bridges, network) = (context.bridges(manager)?, context.network(manager)?);
    let bridges_down = bridges.iter().filter(|bridge| !bridge.connected).count();
    let unlinked = network.nodes.iter().filter(|node| !node.linked).count();
    // A peer that cannot be dialled is usually one of the nodes that are not linked.
    let peers = (unlinked == 0 && !network.failures.is_empty())
        .then(|| format!("{} cannot be reached.", plural(network.failures.len(), "peer")));
    let nodes = some_of(unlinked, network.nodes.len(), "other node", "not linked").or(peers);
    let page = (NavSection::LINKS.link(), "links");
    Ok(html! {
        (notice(Tone::Bad, some_of(bridges_down, bridges.len(), "bridge", "down"), &page))
        (notice(Tone::Bad, nodes, &page))
    })
}

fn transactions(broker: &BrokerSnapshot) -> Markup {
    let text = broker.oldest_in_doubt_ms.filter(|age| *age > LONG_IN_DOUBT_MS).map(|age| {
        let branches = plural(broker.in_doubt, "XA transaction");
        format!("{branches} {} in doubt, the oldest for {}.", verb(broker.in_doubt), duration(age))
    });
    notice(Tone::Bad, text, &(NavSection::TRANSACTIONS.link(), "transactions"))
}

fn schedules(broker: &BrokerSnapshot) -> Markup {
    let text = some_of(broker.blocked_schedules, broker.schedules, "schedule", "blocked");
    notice(Tone::Warning, text, &(NavSection::SCHEDULES.link(), "schedules"))
}

fn quotas_in_use(quotas: &[QuotaSnapshot]) -> Markup {
    let users = quotas.iter().filter(|quota| quota.percent() >= Some(NEARLY_FULL_PERCENT)).count();
    let text = (users > 0)
        .then(|| format!("{} {} at or near a quota.", plural(users, "user"), verb(users)));
    notice(Tone::Warning, text, &(Link::to("quotas"), "quotas"))
}

/// Returns a sentence such as `1 of 3 replicas is down.`, unless `number` is zero.
fn some_of(number: usize, total: usize, noun: &str, state: &str) -> Option<String> {
    (number > 0)
        .then(|| format!("{} of {} {} {state}.", count(number), plural(total, noun), verb(number)))
}

fn verb(number: usize) -> &'static str {
    if number == 1 { "is" } else { "are" }
}

/// Renders a notice if there is a `text`, with a link to the page that has the details.
fn notice(tone: Tone, text: Option<String>, (link, subject): &(Link, &str)) -> Markup {
    html! {
        @if let Some(text) = text {
            p class={ "callout " (tone.class()) } {
                b { (text) } " " a href=(link) { "See the " (subject) "." }
            }
        }
    }
}
