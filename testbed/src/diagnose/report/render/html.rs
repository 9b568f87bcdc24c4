//! A report as one page that loads nothing and runs nothing.

use super::{Block, Plot, Waterfall};
use crate::diagnose::report::attempt::Stage;
use crate::diagnose::report::format::{self, printable};

pub const DOCTYPE: &str = "<!doctype html>";
const HEAD: &str = r#"<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tokenclock report</title>"#;
const STYLE: &str = include_str!("page.css");

pub fn render(blocks: &[Block]) -> String {
    let body: String = blocks.iter().map(|block| element(block) + "\n").collect();
    let head = format!("{DOCTYPE}\n{HEAD}\n<style>\n{STYLE}</style></head>");
    format!("{head}<body>\n<h1>tokenclock report</h1>\n{body}</body></html>\n")
}

/// An element that holds only text. Every word on the page, outside the plots, comes through here.
fn text(tag: &str, words: &str) -> String {
    format!("<{tag}>{}</{tag}>", html_escape::encode_safe(&printable(words)))
}

fn each<T>(items: impl IntoIterator<Item = T>, element: impl Fn(T) -> String) -> String {
    items.into_iter().map(element).collect()
}

fn element(block: &Block) -> String {
    match block {
        Block::Heading(words) => text("h2", words),
        Block::Text(words) => text("p", words),
        Block::List(items) => format!("<ul>{}</ul>", each(items, |item| text("li", item))),
        Block::Table(rows) => {
            let row = |(index, row): (usize, &Vec<String>)| {
                format!(
                    "<tr>{}</tr>\n",
                    each(row, |cell| text(if index == 0 { "th" } else { "td" }, cell))
                )
            };
            format!("<div class=scroll><table>{}</table></div>", each(rows.iter().enumerate(), row))
        }
        Block::Card(title, facts) => {
            let facts = each(facts, |(label, words)| text("dt", label) + &text("dd", words));
            format!("<div class=card>{}<dl>{facts}</dl></div>", text("h3", title))
        }
        Block::Waterfalls(waterfalls) => bars(waterfalls),
        Block::Plots(plots) => format!("<div class=plots>{}</div>", each(plots, figure)),
        Block::WidePlots(plots) => each(plots, wide_figure),
    }
}

fn key<'a>(entries: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let entry = |(name, color)| {
        format!("<span><i style=\"background:{color}\"></i>{}</span>", text("bdi", name))
    };
    format!("<div class=key>{}</div>", each(entries, entry))
}

fn figure(plot: &Plot) -> String {
    let key = key(plot.key.iter().map(|(name, color)| (name.as_str(), color.as_str())));
    let picture = plot.svg.clone().unwrap_or_else(|| text("p", "Unobserved."));
    format!("<figure>{}{picture}{key}</figure>\n", text("figcaption", &plot.title))
}

/// Its key stands beside its caption, to keep the time axes close together.
fn wide_figure(plot: &Plot) -> String {
    let key = key(plot.key.iter().map(|(name, color)| (name.as_str(), color.as_str())));
    let (caption, picture) = (text("figcaption", &plot.title), plot.svg.as_deref().unwrap_or(""));
    format!("<figure class=wide>{caption}{key}<div class=scroll>{picture}</div></figure>\n")
}

fn color(stage: Stage) -> &'static str {
    match stage {
        Stage::EarlierAttempts => "#8a8f98",
        Stage::Backoff => "#c5c9d0",
        Stage::ModelLoad => "#cc79a7",
        Stage::Queue => "#d55e00",
        Stage::FirstToken => "#56b4e9",
        Stage::BackendQueue => "#e69f00",
        Stage::Prefill => "#0072b2",
        Stage::Stream => "#009e73",
        Stage::Unanswered => "#4a3b5c",
    }
}

fn bars(waterfalls: &[Waterfall]) -> String {
    let axis_ms = Waterfall::axis_ms(waterfalls);
    let mut out = key(Waterfall::stages(waterfalls).map(|stage| (stage.name(), color(stage))));
    for waterfall in waterfalls {
        let rows = each(&waterfall.rows, |row| {
            let spans = each(&row.spans, |span| {
                let [x, width] = [span.start_ms, span.ms].map(|ms| 100.0 * ms / axis_ms);
                let tip =
                    text("title", &format!("{}: {}", span.stage.name(), format::time(span.ms)));
                let fill = color(span.stage);
                format!(
                    r#"<rect x="{x:.2}%" width="{width:.2}%" height="14" fill="{fill}">{tip}</rect>"#
                )
            });
            let label = text("bdi", &row.label);
            format!(r#"<div class=label>{label}</div><svg width="100%" height="14">{spans}</svg>"#)
        });
        out += &format!("<div class=call>{}{rows}</div>\n", text("h3", &waterfall.title));
    }
    out
}
