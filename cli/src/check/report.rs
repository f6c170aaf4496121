//! The results of `weft check` as text, JSON and JUnit XML.

use crate::exit::Result;
use crate::output::Output;
use crate::target::Identity;
use crate::text::{self, markup, printable};
use serde::{Deserialize, Serialize};
use weft_conformance::{Case, Grade};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    Skip,
}

#[derive(Serialize)]
pub struct Row {
    name: &'static str,
    grade: &'static str,
    summary: &'static str,
    pub result: Verdict,
    /// The fault, or why the case was skipped.
    reason: Option<String>,
    pub consequence: Option<&'static str>,
    pub rerun: Option<String>,
    /// The last lines that a failed case printed.
    pub log: Vec<String>,
    pub seconds: f64,
}

fn grade(case: &Case) -> &'static str {
    match case.grade {
        Grade::Required => "required",
        Grade::Robust => "robust",
    }
}

impl Row {
    pub fn new(case: &Case, result: Verdict, reason: Option<String>) -> Self {
        let (name, grade, summary) = (case.name, grade(case), case.summary);
        let (consequence, rerun, log, seconds) = Default::default();
        Self { name, grade, summary, result, reason, consequence, rerun, log, seconds }
    }

    fn is_required(&self) -> bool {
        self.grade == "required"
    }

    /// A failure's explanation, a labelled line at a time.
    fn details(&self) -> Vec<(&'static str, &str)> {
        let known = [
            ("fault", self.reason.as_deref()),
            ("in NCCL", self.consequence),
            ("rerun", self.rerun.as_deref()),
        ];
        let known = known.into_iter().filter_map(|(label, text)| Some((label, text?)));
        known.chain(self.log.iter().map(|line| ("stderr", line.as_str()))).collect()
    }

    pub fn text(&self) -> String {
        let Self { name, grade, summary, .. } = self;
        let line =
            |mark, about: &str| format!("{mark}  {grade:<8}  {name:<25}  {}\n", printable(about));
        match self.result {
            Verdict::Pass => line("pass", summary),
            Verdict::Skip => line("skip", self.reason.as_deref().unwrap_or_default()),
            Verdict::Fail => {
                let detail = |(label, text)| format!("      {label:>8}: {}\n", printable(text));
                let details: String = self.details().into_iter().map(detail).collect();
                line(if self.is_required() { "FAIL" } else { "weak" }, summary) + &details
            }
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    subject: Identity,
    /// Whether the exit status is 0.
    pub passed: bool,
    cases: Vec<Row>,
    #[serde(skip)]
    strict: bool,
}

impl Report {
    pub fn new(subject: Identity, cases: Vec<Row>, strict: bool) -> Self {
        let mut report = Self { subject, passed: false, cases, strict };
        report.passed = !report.cases.iter().any(|row| report.counts_against(row));
        report
    }

    fn counts_against(&self, row: &Row) -> bool {
        row.result == Verdict::Fail && (row.is_required() || self.strict)
    }

    pub fn summary(&self) -> String {
        let tally = |required: bool| {
            let count = |verdict| {
                let rows = self.cases.iter().filter(|row| row.is_required() == required);
                rows.filter(|row| row.result == verdict).count()
            };
            let [passed, failed, skipped] =
                [Verdict::Pass, Verdict::Fail, Verdict::Skip].map(count);
            format!("{passed} passed, {failed} failed, {skipped} skipped")
        };
        format!(
            "\nNCCL requires:             {}\nA robust plugin also does: {}\n",
            tally(true),
            tally(false)
        )
    }

    /// A failure that does not count in the exit status is shown as skipped, with its fault.
    pub fn junit(&self) -> String {
        let (mut body, mut failures, mut skipped) = (String::new(), 0, 0);
        for row in &self.cases {
            let Row { name, grade, seconds, .. } = row;
            let reason = markup(row.reason.as_deref().unwrap_or_default());
            let detail = |(label, text)| format!("{label}: {}\n", markup(text));
            let details: String = row.details().into_iter().map(detail).collect();
            let inside = if row.result == Verdict::Pass {
                String::new()
            } else if self.counts_against(row) {
                failures += 1;
                format!("<failure message=\"{reason}\">{details}</failure>")
            } else {
                skipped += 1;
                let prefix =
                    if row.result == Verdict::Fail { "failed, and not required: " } else { "" };
                format!("<skipped message=\"{prefix}{reason}\"/>")
            };
            body += &format!(
                "<testcase classname=\"{grade}\" name=\"{name}\" time=\"{seconds:.3}\">{inside}</testcase>\n"
            );
        }
        let (name, tests) = (markup(&self.subject.to_string()), self.cases.len());
        let time: f64 = self.cases.iter().map(|row| row.seconds).sum();
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n<testsuite name=\"{name}\" \
             tests=\"{tests}\" failures=\"{failures}\" errors=\"0\" skipped=\"{skipped}\" \
             time=\"{time:.3}\">\n{body}</testsuite>\n</testsuites>\n"
        )
    }
}

pub fn list(cases: &[&Case], output: &mut Output) -> Result<()> {
    let row = |case: &&Case| [case.name, grade(case), case.summary].map(String::from).into();
    output.text(&text::table(&cases.iter().map(row).collect::<Vec<_>>(), 3))?;
    let entry = |case: &&Case| {
        let Case { name, summary, consequence, .. } = case;
        serde_json::json!({ "name": name, "grade": grade(case), "summary": summary, "consequence": consequence })
    };
    output.document(&serde_json::json!({ "cases": cases.iter().map(entry).collect::<Vec<_>>() }))
}
