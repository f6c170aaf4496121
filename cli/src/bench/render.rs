//! The report as a table and as CSV.

use super::results::{Measured, Report, Row};
use crate::exit::{Failure, Result};
use crate::text::{self, figure, printable};

/// What was run, in two sentences.
pub fn method(report: &Report) -> String {
    let (plan, [leader, follower]) = (&report.plan, &report.hosts);
    let plural = |count: usize| if count == 1 { "" } else { "s" };
    format!(
        "From {leader} to {follower}: {} connection{} each way, depth {}, the median of {} round{} of {} ms. Data: {}.",
        plan.connections,
        plural(plan.connections),
        plan.depth,
        plan.rounds,
        plural(plan.rounds),
        figure(plan.seconds * 1e3),
        plan.data.describe(),
    )
}

pub fn introduce(subject: &Measured) -> String {
    let Measured { identity, device, peer_device, connect_us } = subject;
    format!("{identity}; {device} to {peer_device}; connects in {} µs", figure(*connect_us))
}

pub const KEY: &str = "Latency is half a round trip, and CPU time is that of both ends. ± is half the range of the rounds.";

/// Two rows of headings, then a row for each result. Columns with no figures are left out.
pub fn cells(report: &Report) -> Vec<Vec<String>> {
    type Cell<'a> = &'a dyn Fn(&Row) -> Option<String>;
    let compares = report.subjects.len() > 1;
    let spread = |spread: Option<f64>| spread.map(|spread| format!("{:.0}%", spread * 50.0));
    let ratio = |ratio: Option<f64>| ratio.filter(|_| compares).map(|ratio| format!("{ratio:.2}x"));
    let columns: [(&str, &str, Cell<'_>); _] = [
        ("", "subject", &|row| compares.then(|| row.subject.clone())),
        ("", "size", &|row| Some(text::size(row.bytes))),
        ("latency", "p50 µs", &|row| row.latency_p50_us.map(figure)),
        ("", "±", &|row| spread(row.latency_spread)),
        ("", "ratio", &|row| ratio(row.latency_ratio)),
        ("", "p99 µs", &|row| row.latency_p99_us.map(figure)),
        ("", "max µs", &|row| row.latency_max_us.map(figure)),
        ("one-way", "GB/s", &|row| row.one_way_gb_per_s.map(figure)),
        ("", "±", &|row| spread(row.one_way_spread)),
        ("", "ratio", &|row| ratio(row.one_way_ratio)),
        ("", "msg/s", &|row| row.messages_per_s.map(figure)),
        ("CPU", "s/GB", &|row| row.cpu_s_per_gb.map(figure)),
        ("two-way", "GB/s", &|row| row.two_way_gb_per_s.map(figure)),
        ("", "±", &|row| spread(row.two_way_spread)),
        ("", "ratio", &|row| ratio(row.two_way_ratio)),
        ("", "wrong", &|row| Some(row.wrong.to_string())),
    ];
    let mut rows = vec![Vec::new(); 2 + report.results.len()];
    for (group, heading, cell) in columns {
        let cells: Vec<_> = report.results.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            let cells = cells.into_iter().map(|cell| cell.unwrap_or("-".into()));
            let column = [group.into(), heading.into()].into_iter().chain(cells);
            rows.iter_mut().zip(column).for_each(|(row, cell)| row.push(cell));
        }
    }
    rows
}

pub fn text(report: &Report) -> String {
    let compares = report.subjects.len() > 1;
    let mut text = String::new();
    for subject in &report.subjects {
        let label = if compares { format!("{}: ", subject.identity.label) } else { String::new() };
        text += &(printable(&(label + &introduce(subject))) + "\n");
    }
    let table = text::table(&cells(report), usize::from(compares));
    format!("{text}{}\n\n{table}\n{KEY}\n", printable(&method(report)))
}

pub fn csv(report: &Report) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in &report.results {
        let row = Row { subject: text::cell(&row.subject), ..row.clone() };
        writer.serialize(row).map_err(Failure::failed)?;
    }
    String::from_utf8(writer.into_inner().map_err(Failure::failed)?).map_err(Failure::failed)
}
