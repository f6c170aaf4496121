use std::fmt;

/// What became of the subject of a [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// A device or transport that is in use.
    Chosen,
    /// A device or transport that is not in use.
    Skipped,
    /// A fact, such as a library's version.
    Note,
    /// Something that the user should change.
    Warning,
}

/// One decision made at start-up, with its reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What became of the subject.
    pub verdict: Verdict,
    /// An interface, a port, a library or a setting.
    pub subject: String,
    /// Why.
    pub reason: String,
    /// What to do about it, if anything can be done.
    pub remedy: Option<String>,
}

impl Finding {
    /// Attaches the next step.
    pub fn remedy(&mut self, remedy: impl Into<String>) {
        self.remedy = Some(remedy.into());
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.verdict {
            Verdict::Chosen => "using ",
            Verdict::Skipped => "not using ",
            Verdict::Note | Verdict::Warning => "",
        };
        write!(f, "{verb}{}: {}", self.subject, self.reason)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

/// The findings of opening a transport. The plugin logs them and `weft doctor` prints them.
#[derive(Clone, Debug, Default)]
pub struct Report {
    findings: Vec<Finding>,
}

impl Report {
    /// Records a finding, and returns it so that a remedy can be attached.
    pub fn add(
        &mut self,
        verdict: Verdict,
        subject: impl Into<String>,
        reason: impl Into<String>,
    ) -> &mut Finding {
        let (subject, reason) = (subject.into(), reason.into());
        self.findings.push(Finding { verdict, subject, reason, remedy: None });
        self.findings.last_mut().expect("it was just added")
    }

    /// The findings, in the order they were made.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }
}
