//! The results, as JSON and in the columns of nccl-tests.

use super::{Args, Collective, Device};
use crate::sweep::Data;
use crate::target::Identity;
use crate::text::printable;
use clap::ValueEnum;
use serde::{Serialize, Serializer};
use weft_collectives::{Communicator, Operator, Route};

#[derive(Serialize)]
pub struct Timing {
    pub time_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    pub wrong: u64,
}

#[derive(Serialize)]
pub struct Row {
    pub bytes: usize,
    pub count: usize,
    /// Elements, on all ranks, out of place and in place together.
    pub wrong: u64,
    #[serde(serialize_with = "route_name")]
    pub route: Option<Route>,
    pub out_of_place: Timing,
    pub in_place: Timing,
}

/// Its name in JSON, and what it means for GPU memory.
fn describe(route: Route) -> (&'static str, &'static str) {
    match route {
        Route::Direct => ("direct", "registered directly (peermem)"),
        Route::DmaBuf => ("dma-buf", "registered directly (dma-buf)"),
        _ => ("staged", "staged through pinned host memory"),
    }
}

fn route_name<S: Serializer>(route: &Option<Route>, serializer: S) -> Result<S::Ok, S::Error> {
    route.map(|route| describe(route).0).serialize(serializer)
}

#[derive(Serialize)]
pub struct Report {
    operation: Collective,
    ranks: usize,
    device: Device,
    #[serde(rename = "type")]
    datatype: &'static str,
    data: Data,
    operator: Option<&'static str>,
    root: Option<usize>,
    transport: String,
    results: Vec<Row>,
    #[serde(skip)]
    network: String,
}

impl Report {
    pub(super) fn new(args: &Args, job: &Communicator, identity: &Identity) -> Self {
        Self {
            operation: args.collective,
            ranks: job.ranks(),
            device: args.device,
            datatype: args.datatype().name(),
            data: args.data,
            operator: args.operation().operator().map(Operator::name),
            root: args.operation().root(),
            transport: identity.name.clone(),
            results: Vec::new(),
            network: printable(&format!("{identity}, on {}", job.device_name())),
        }
    }

    pub fn heading(&self) -> String {
        let operation = self.operation.to_possible_value().expect("none is hidden");
        let memory = if self.device == Device::Cuda { "GPU" } else { "host" };
        let line = |left: [&str; 5], timing: [&str; 4]| {
            let timing = timing.map(String::from);
            columns('#', left.map(String::from), [timing.clone(), timing])
        };
        format!(
            "# {} of {memory} memory among {} ranks, over {}\n# Data: {}\n#{:>72}{:>35}\n{}{}",
            operation.get_name(),
            self.ranks,
            self.network,
            self.data.describe(),
            "out-of-place",
            "in-place",
            line(["size", "count", "type", "redop", "root"], ["time", "algbw", "busbw", "#wrong"]),
            line(["(B)", "(elements)", "", "", ""], ["(us)", "(GB/s)", "(GB/s)", ""]),
        )
    }

    /// Keeps a row, and returns its line.
    pub fn add(&mut self, row: Row) -> String {
        let left = [
            row.bytes.to_string(),
            row.count.to_string(),
            self.datatype.into(),
            self.operator.unwrap_or("none").into(),
            self.root.map_or("-1".into(), |root| root.to_string()),
        ];
        let timings = [&row.out_of_place, &row.in_place].map(|timing| {
            let Timing { time_us, algbw_gb_s: algbw, busbw_gb_s: busbw, wrong } = timing;
            [
                format!("{time_us:.2}"),
                format!("{algbw:.2}"),
                format!("{busbw:.2}"),
                wrong.to_string(),
            ]
        });
        self.results.push(row);
        columns(' ', left, timings)
    }

    pub fn footing(&self) -> String {
        let mut text = String::new();
        let routed: Vec<_> =
            self.results.iter().filter_map(|row| Some((row.route?, row.bytes))).collect();
        for run in routed.chunk_by(|a, b| a.0 == b.0).filter(|_| self.device == Device::Cuda) {
            let ((route, first), (_, last)) = (run[0], run[run.len() - 1]);
            text += &format!("# GPU memory, {first} to {last} B: {}\n", describe(route).1);
        }
        let busbw = |row: &Row| (row.out_of_place.busbw_gb_s + row.in_place.busbw_gb_s) / 2.0;
        let mean = self.results.iter().map(busbw).sum::<f64>() / self.results.len() as f64;
        let (wrong, verdict) = (self.wrong(), if self.wrong() == 0 { "OK" } else { "FAILED" });
        text + &format!(
            "# Out of bounds values : {wrong} {verdict}\n# Avg bus bandwidth    : {mean:.4}\n"
        )
    }

    pub fn wrong(&self) -> u64 {
        self.results.iter().fold(0, |sum, row| sum.saturating_add(row.wrong))
    }
}

fn columns(mark: char, left: [String; 5], timings: [[String; 4]; 2]) -> String {
    let [size, count, datatype, operator, root] = left;
    let [first, second] = timings
        .map(|[time, algbw, busbw, wrong]| format!("{time:>11} {algbw:>7} {busbw:>7} {wrong:>7}"));
    let line = format!(
        "{mark}{size:>11} {count:>12} {datatype:>6} {operator:>6} {root:>5} {first} {second}"
    );
    line.trim_end().to_owned() + "\n"
}
