//! A report for a terminal or a pipe.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};

use super::{Block, Waterfall};
use crate::diagnose::report::attempt::Stage;
use crate::diagnose::report::format::printable;

const WIDTH: usize = 100;
const BAR_WIDTH: usize = 56;
const LABEL_WIDTH: usize = 12;

pub fn render(blocks: &[Block]) -> String {
    let render = |block: &Block| match block {
        Block::Heading(text) => printable(text).to_uppercase() + "\n",
        Block::Text(text) => wrap("", text),
        Block::List(items) => items.iter().map(|item| wrap("- ", item)).collect(),
        Block::Table(rows) => table(rows),
        Block::Card(title, facts) => {
            let facts =
                facts.iter().map(|(label, text)| wrap(&format!("  {label:LABEL_WIDTH$}"), text));
            wrap("", title) + &facts.collect::<String>()
        }
        Block::Waterfalls(waterfalls) => bars(waterfalls),
        Block::Plots(_) | Block::WidePlots(_) => String::new(),
    };
    let mut out = String::new();
    for (index, block) in blocks.iter().enumerate() {
        let stands_apart = matches!(block, Block::Heading(_) | Block::Card(..) | Block::Table(_));
        if stands_apart && index > 0 && !matches!(blocks[index - 1], Block::Heading(_)) {
            out.push('\n');
        }
        out += &render(block);
    }
    out
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is not an error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Breaks `text` between words, and indents each further line as far as `lead` reaches.
fn wrap(lead: &str, text: &str) -> String {
    let (mut out, mut column) = (lead.to_owned(), lead.len());
    for word in printable(text).split(' ') {
        let length = word.chars().count();
        if column > lead.len() {
            let fits = column + 1 + length <= WIDTH;
            out += &if fits { " ".into() } else { format!("\n{}", " ".repeat(lead.len())) };
            column = if fits { column + 1 } else { lead.len() };
        }
        out += word;
        column += length;
    }
    out + "\n"
}

fn table(rows: &[Vec<String>]) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| printable(cell))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index == 0 {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt() + "\n"
}

fn symbol(stage: Stage) -> char {
    match stage {
        Stage::EarlierAttempts => 'e',
        Stage::Backoff => 'b',
        Stage::ModelLoad => 'L',
        Stage::Queue => 'q',
        Stage::FirstToken => '.',
        Stage::BackendQueue => 'Q',
        Stage::Prefill => 'p',
        Stage::Stream => '=',
        Stage::Unanswered => '?',
    }
}

fn bars(waterfalls: &[Waterfall]) -> String {
    let step = Waterfall::axis_ms(waterfalls) / BAR_WIDTH as f64;
    let mut out = String::new();
    for waterfall in waterfalls {
        out += &wrap("", &waterfall.title);
        for row in &waterfall.rows {
            let cell = |index: usize| {
                let middle = (index as f64 + 0.5) * step;
                let span = row
                    .spans
                    .iter()
                    .find(|span| (span.start_ms..span.start_ms + span.ms).contains(&middle));
                span.map_or(' ', |span| symbol(span.stage))
            };
            out += &format!(
                "  |{}| {}\n",
                (0..BAR_WIDTH).map(cell).collect::<String>(),
                printable(&row.label)
            );
        }
    }
    let key: Vec<_> = Waterfall::stages(waterfalls)
        .map(|stage| format!("[{}] {}", symbol(stage), stage.name()))
        .collect();
    out + &wrap("  ", &key.join("  "))
}
