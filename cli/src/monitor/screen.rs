//! Draws `weft top`.

use super::NOBODY;
use super::summary::{
    Health, OPTIONAL_COLUMNS, RAIL_COLUMNS, RANK_COLUMNS, Summary, TableRow, WAIT_COLUMNS,
};
use crate::text::printable;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, Wrap};

/// A table's title and header.
const HEADING: usize = 2;
const WIDEST_COLUMN: usize = 32;

/// Draws the rails from line `scroll` on, which it keeps in range.
pub fn draw(frame: &mut Frame<'_>, summary: &Summary, scroll: &mut usize) {
    let Summary { ranks, rails, waits, problems } = summary;
    let third = usize::from(frame.area().height) / 3;
    let height =
        |lines: &[TableRow]| Constraint::Length((HEADING + lines.len().min(third) + 1) as u16);
    let [top, middle, bottom, trouble, keys] = frame.area().layout(&Layout::vertical([
        height(ranks),
        Constraint::Fill(1),
        height(waits),
        Constraint::Length(if problems.is_empty() { 0 } else { 3 }),
        Constraint::Length(1),
    ]));
    let wrapped = |text: &str| Paragraph::new(printable(text)).wrap(Wrap { trim: true });
    frame.render_widget(wrapped(&problems.join("; ")).red(), trouble);
    frame.render_widget("q quits; the arrows scroll the rails".dim(), keys);
    if ranks.is_empty() {
        let message = format!("Waiting: {NOBODY}");
        return frame.render_widget(wrapped(&message), top.union(middle));
    }
    *scroll = (*scroll).min(rails.len().saturating_sub(room(middle)));
    table(frame, top, "Ranks", &RANK_COLUMNS, ranks, 0);
    table(frame, middle, "Rails", &RAIL_COLUMNS, rails, *scroll);
    match waits.is_empty() {
        true => frame.render_widget(titled("No request has been pending for a second"), bottom),
        false => table(frame, bottom, "Oldest pending requests", &WAIT_COLUMNS, waits, 0),
    }
}

fn room(area: Rect) -> usize {
    usize::from(area.height).saturating_sub(HEADING)
}

fn titled(title: &str) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(format!("{title} ").bold())
}

fn table(
    frame: &mut Frame<'_>,
    area: Rect,
    title: &str,
    columns: &[&'static str],
    lines: &[TableRow],
    first: usize,
) {
    let shown = &lines[first..lines.len().min(first + room(area))];
    let title = match shown.len() < lines.len() {
        true => format!("{title} {}-{} of {}", first + 1, first + shown.len(), lines.len()),
        false => title.into(),
    };
    let is_worth_showing = |&at: &usize| {
        !OPTIONAL_COLUMNS.iter().any(|&(name, blank)| {
            name == columns[at] && lines.iter().all(|line| line.cells[at] == blank)
        })
    };
    let places = || (0..columns.len()).filter(is_worth_showing);
    let width = |at: usize| {
        let name = columns[at];
        // Rates keep their room, so that the columns stand still.
        let least = if matches!(name, "SEND" | "RECEIVE") { "1.00 GB/s".len() } else { name.len() };
        let widths = shown.iter().map(|line| printable(&line.cells[at]).chars().count());
        let width = widths.fold(least, usize::max).min(WIDEST_COLUMN) as u16;
        if at + 1 == columns.len() { Constraint::Min(least as u16) } else { Constraint::Max(width) }
    };
    let row = |line: &TableRow| {
        Row::new(places().map(|at| printable(&line.cells[at]))).style(match line.health {
            Health::Fine => Style::new(),
            Health::Notable => Style::new().yellow(),
            Health::Bad => Style::new().red().bold(),
        })
    };
    let table = Table::new(shown.iter().map(row), places().map(width))
        .header(Row::new(places().map(|at| columns[at])).reversed())
        .column_spacing(if area.width < 100 { 1 } else { 3 })
        .block(titled(&title));
    frame.render_widget(table, area);
}
