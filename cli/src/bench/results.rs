//! From the samples of each round to the report, whose fields are the JSON and CSV formats.

use super::Opened;
use super::measure::Sample;
use super::plan::{Plan, Traffic};
use crate::exit::{Failure, Result};
use crate::peer::Channel;
use crate::sweep::Data;
use crate::target::Identity;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// The leader, then the other end.
    pub hosts: [String; 2],
    pub plan: Plan,
    pub subjects: Vec<Measured>,
    pub results: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Measured {
    #[serde(flatten)]
    pub identity: Identity,
    pub device: String,
    pub peer_device: String,
    /// The time to open one connection each way.
    pub connect_us: f64,
}

/// One subject at one size. A figure is the median of the rounds, or null if its pattern did not
/// run. A spread is the rounds' range over their median, and a ratio is to the first subject.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Row {
    pub subject: String,
    pub bytes: usize,
    pub depth: usize,
    /// The messages in the timed batches of all patterns and rounds.
    pub messages: u64,
    pub wrong: u64,
    pub latency_p50_us: Option<f64>,
    pub latency_p99_us: Option<f64>,
    /// The longest of all rounds.
    pub latency_max_us: Option<f64>,
    pub latency_spread: Option<f64>,
    pub latency_ratio: Option<f64>,
    pub one_way_gb_per_s: Option<f64>,
    pub one_way_spread: Option<f64>,
    pub one_way_ratio: Option<f64>,
    pub messages_per_s: Option<f64>,
    pub cpu_s_per_gb: Option<f64>,
    pub two_way_gb_per_s: Option<f64>,
    pub two_way_spread: Option<f64>,
    pub two_way_ratio: Option<f64>,
    /// The plan's, since a CSV file has only rows.
    #[serde(default)]
    pub data: Data,
}

pub struct Tally {
    report: Report,
    connect_us: Vec<Vec<f64>>,
    /// By size, subject and pattern.
    samples: BTreeMap<(usize, usize), [Vec<Sample>; 3]>,
}

impl Tally {
    /// Checks that both ends can run `plan` on the same subjects.
    pub fn new(
        plan: Plan,
        subjects: &[Opened],
        device: usize,
        channel: &mut Channel,
    ) -> Result<Self> {
        let mut ours = Vec::new();
        for (transport, identity) in subjects {
            ours.push((identity.name.clone(), identity.device(device)?.to_owned()));
            let limit = transport.devices()[device].max_message;
            if plan.sizes.iter().any(|&bytes| bytes > limit) {
                let label = &identity.label;
                return Err(Failure::usage(format!(
                    "{label} takes at most {limit} bytes; lower -e"
                )));
            }
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let ours = (host.trim().to_owned(), ours);
        let ((peer, theirs), (host, ours)) = (channel.exchange(&ours)?, ours);
        let names =
            |end: &[(String, String)]| end.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
        // Weft's plugin is named `weft` and its built-in transports by their own names, so only
        // the numbers can be compared.
        if ours.len() != theirs.len() {
            return Err(Failure::usage(format!(
                "{host} measures {:?} and {peer} {:?}; give both the same --plugin and --transport",
                names(&ours),
                names(&theirs)
            )));
        }
        let mut measured: Vec<Measured> = Vec::new();
        for (((_, identity), (_, device)), (_, peer_device)) in
            subjects.iter().zip(ours).zip(theirs)
        {
            let mut identity = identity.clone();
            if subjects.iter().filter(|(_, other)| other.label == identity.label).count() > 1 {
                identity.label += &format!(" #{}", measured.len() + 1);
            }
            measured.push(Measured { identity, device, peer_device, connect_us: 0.0 });
        }
        let report = Report { hosts: [host, peer], plan, subjects: measured, results: Vec::new() };
        Ok(Self { report, connect_us: vec![Vec::new(); subjects.len()], samples: BTreeMap::new() })
    }

    pub fn connected(&mut self, subject: usize, time: Duration) {
        self.connect_us[subject].push(time.as_secs_f64() * 1e6);
    }

    pub fn add(&mut self, subject: usize, bytes: usize, traffic: Traffic, sample: Sample) {
        self.samples.entry((bytes, subject)).or_default()[traffic as usize].push(sample);
    }

    pub fn report(mut self) -> Report {
        for (subject, times) in self.report.subjects.iter_mut().zip(self.connect_us) {
            subject.connect_us = Rounds::of(times).median().unwrap_or_default();
        }
        let mut first = [None; 3];
        for (&(bytes, subject), samples) in &self.samples {
            let [ping_pong, one_way, two_way] = samples;
            let rounds = |samples: &[Sample], figure: &dyn Fn(&Sample) -> f64| {
                Rounds::of(samples.iter().map(figure).collect())
            };
            let rate = |sample: &Sample| sample.messages as f64 / sample.seconds;
            let latency = |rank: usize| rounds(ping_pong, &|sample| sample.latency[rank]);
            let headlines = [latency(0), rounds(one_way, &rate), rounds(two_way, &rate)];
            let medians = headlines.each_ref().map(Rounds::median);
            if subject == 0 {
                first = medians;
            }
            let ratio =
                |at: usize| Some(medians[at]? / first[at]?).filter(|ratio| ratio.is_finite());
            let gigabytes = bytes as f64 / 1e9;
            let cpu = |sample: &Sample| sample.cpu_seconds / (sample.messages as f64 * gigabytes);
            self.report.results.push(Row {
                subject: self.report.subjects[subject].identity.label.clone(),
                bytes,
                depth: self.report.plan.depth_at(bytes),
                messages: samples.iter().flatten().map(|sample| sample.messages).sum(),
                wrong: samples.iter().flatten().map(|sample| sample.wrong).sum(),
                latency_p50_us: medians[0],
                latency_p99_us: latency(1).median(),
                latency_max_us: latency(2).0.last().copied(),
                latency_spread: headlines[0].spread(),
                latency_ratio: ratio(0),
                one_way_gb_per_s: medians[1].map(|rate| rate * gigabytes),
                one_way_spread: headlines[1].spread(),
                one_way_ratio: ratio(1),
                messages_per_s: medians[1],
                cpu_s_per_gb: rounds(one_way, &cpu).median(),
                two_way_gb_per_s: medians[2].map(|rate| rate * gigabytes),
                two_way_spread: headlines[2].spread(),
                two_way_ratio: ratio(2),
                data: self.report.plan.data,
            });
        }
        self.report
    }
}

/// One figure from each round, in rising order.
struct Rounds(Vec<f64>);

impl Rounds {
    fn of(mut figures: Vec<f64>) -> Self {
        figures.retain(|figure| figure.is_finite());
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }

    fn median(&self) -> Option<f64> {
        let len = self.0.len();
        (len > 0).then(|| f64::midpoint(self.0[(len - 1) / 2], self.0[len / 2]))
    }

    fn spread(&self) -> Option<f64> {
        let [least, .., most] = self.0[..] else { return None };
        Some((most - least) / self.median()?).filter(|spread| spread.is_finite())
    }
}

#[cfg(test)]
mod tests {
    use super::{Data, Report, Rounds};

    #[test]
    fn a_report_that_names_no_data_still_opens() {
        let report = serde_json::json!({
            "version": 1,
            "hosts": ["a", "b"],
            "plan": {
                "sizes": [8], "patterns": ["one-way"], "depth": 8, "connections": 1, "rounds": 3,
                "seconds": 0.05
            },
            "subjects": [],
            "results": [{ "subject": "tcp", "bytes": 8, "depth": 8, "messages": 9, "wrong": 0 }]
        });
        let report: Report = serde_json::from_value(report).unwrap();
        assert_eq!([report.plan.data, report.results[0].data], [Data::Random; 2]);
    }

    #[test]
    fn rounds_give_their_median_and_range() {
        let odd = Rounds::of(vec![5.0, 1.0, f64::INFINITY, 2.0]);
        assert_eq!((odd.median(), odd.spread()), (Some(2.0), Some(2.0)));
        assert_eq!(Rounds::of(vec![4.0, 1.0, 2.0, 9.0]).median(), Some(3.0));
        assert_eq!(Rounds::of(vec![4.0]).spread(), None);
        assert_eq!(Rounds::of(Vec::new()).median(), None);
    }
}
