//! Charts of the last hour.
//!
//! Each line is a separate SVG that stretches to any width, and the stylesheet colours it. The
//! labels are ordinary HTML text, so they stay legible on a phone and follow the theme.

use ferrymq_router::manage::{Figures, HistoryPoint};
use ferrymq_system::clock;
use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use super::format::{compact, count};

const CANVAS: (u32, u32) = (900, 400);

/// A line's CSS class, its name, and the function that returns its height at a point.
type Line = (&'static str, &'static str, fn(&HistoryPoint) -> f64);

/// Renders the chart of rates and the chart of depth side by side. Their legends show the current
/// `figures` and, for the whole broker, the current rate of `published` messages.
pub(super) fn charts(points: &[HistoryPoint], figures: &Figures, published: Option<f64>) -> Markup {
    let Figures { messages, rates, .. } = *figures;
    let current = HistoryPoint { at: clock::now().millis(), messages, rates, published };
    let intake = if published.is_some() { "Published" } else { "In" };
    let rates: [Line; 3] = [
        ("in", intake, |point| point.published.unwrap_or(point.rates.enqueued)),
        ("out", "Delivered", |point| point.rates.delivered),
        ("done", "Acked", |point| point.rates.acknowledged),
    ];
    // The current rates cover only one second, so they would end each line with a spike.
    let depths = [points, &[current]].concat();
    let depth: [Line; 1] = [("in", "Messages", |point| point.messages as f64)];
    html! {
        div #charts .pair data-live {
            (chart("Messages a second", &rates, points, &current))
            (chart("Depth", &depth, &depths, &current))
        }
    }
}

fn chart(title: &str, lines: &[Line], points: &[HistoryPoint], current: &HistoryPoint) -> Markup {
    let heights = lines.iter().flat_map(|(.., height)| points.iter().map(height));
    let top = scale_top(heights.fold(0.0, f64::max));
    let (first, end) = points.first().zip(points.last()).map_or((0, 0), |(a, b)| (a.at, b.at));
    let minutes = ((end - first) / 60_000 + 1).clamp(1, 60);
    html! {
        figure.card.chart {
            figcaption {
                h2 { (title) }
                @for (class, name, height) in lines {
                    span class={ "key " (class) } {
                        (name) " " b { (latest(height(current))) }
                    }
                }
            }
            div.scale aria-hidden="true" {
                @for mark in [top, top / 2.0, 0.0] { span { (compact(mark)) } }
            }
            div.plot role="img" aria-label={ (title) ", on a scale up to " (compact(top)) } {
                @if points.len() < 2 { p { "Recording from now on" } }
                @for (class, _, height) in lines {
                    @let line =
                        points.iter().map(|point| ((point.at - end) as f64 / 60e3, height(point)));
                    div class=(class) { (draw(line, minutes as f64, top).unwrap_or_default()) }
                }
            }
            div.axis aria-hidden="true" { span { (minutes) " min ago" } span { "now" } }
        }
    }
}

/// Draws one line as an SVG. Each point is a time in minutes relative to now, and a height.
fn draw(line: impl Iterator<Item = (f64, f64)>, minutes: f64, top: f64) -> Option<Markup> {
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, CANVAS).into_drawing_area();
        let mut chart =
            ChartBuilder::on(&canvas).build_cartesian_2d(-minutes..0.0, 0.0..top).ok()?;
        let shown = line.filter(|(at, _)| *at >= -minutes);
        chart.draw_series(AreaSeries::new(shown, 0.0, BLACK).border_style(BLACK)).ok()?;
    }
    // The SVG needs no escaping, because it contains no text from users.
    Some(PreEscaped(svg.replacen("<svg", r#"<svg preserveAspectRatio="none""#, 1)))
}

/// Returns the top of the scale: a round number a little above `highest`, whose half is also round.
fn scale_top(highest: f64) -> f64 {
    let needed = (highest * 1.05).max(2.0);
    let magnitude = 10f64.powf(needed.log10().floor());
    let steps = [1.0, 2.0, 4.0, 6.0, 8.0].map(|step| step * magnitude);
    steps.into_iter().find(|top| *top >= needed).unwrap_or(10.0 * magnitude)
}

fn latest(height: f64) -> String {
    if height < 100.0 { compact(height) } else { count(height.round() as u64) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_ends_at_a_round_number_above_the_line() {
        assert_eq!([0.0, 2.0, 70.0, 99.0, 850e3].map(scale_top), [2.0, 4.0, 80.0, 200.0, 1e6]);
    }

    #[test]
    fn a_line_runs_from_corner_to_corner_with_no_inline_style() {
        let svg = draw([(-2.0, 5.0), (-1.0, 0.0), (0.0, 10.0)].into_iter(), 1.0, 10.0).unwrap().0;
        assert!(svg.contains(r#"points="0,399 899,0 ""#) && !svg.contains("style"), "{svg}");
    }
}
