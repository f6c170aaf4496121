//! What the doctor has to say.

use crate::text::printable;
use serde::Serialize;
use std::fmt::Display;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Plugin,
    Transports,
    Devices,
    Limits,
    Settings,
    Paths,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// A transport or a device that a job would not use.
    Unused,
    Note,
    /// A job would run, but slower or less safely than it could.
    Warning,
    /// A job would not run on Weft.
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    topic: Topic,
    level: Level,
    subject: String,
    reason: String,
    remedy: Option<String>,
}

impl Finding {
    pub fn remedy(&mut self, remedy: impl Display) {
        self.remedy = Some(remedy.to_string());
    }
}

#[derive(Default, Serialize)]
pub struct Findings(Vec<Finding>);

impl Findings {
    pub fn add(
        &mut self,
        topic: Topic,
        level: Level,
        subject: impl Display,
        reason: impl Display,
    ) -> &mut Finding {
        let (subject, reason) = (subject.to_string(), reason.to_string());
        self.0.push(Finding { topic, level, subject, reason, remedy: None });
        self.0.last_mut().expect("it was just added")
    }

    /// Adds an error's message, which gives its next step, if it has one, after a semicolon.
    pub fn add_error(
        &mut self,
        topic: Topic,
        level: Level,
        subject: impl Display,
        error: &str,
        otherwise: &str,
    ) {
        let error = error.replace("; its last warning: ", ": ");
        let (reason, remedy) = error.split_once("; ").unwrap_or((&error, otherwise));
        self.add(topic, level, subject, reason).remedy(remedy);
    }

    pub fn first_problem(&self) -> Option<String> {
        let problem = self.0.iter().find(|finding| finding.level == Level::Problem)?;
        Some(format!("{}: {}", problem.subject, problem.reason))
    }

    /// The topic's heading and findings.
    pub fn text(&self, topic: Topic) -> String {
        let heading = match topic {
            Topic::Plugin => "Plugin",
            Topic::Transports => "Transports",
            Topic::Devices => "Interfaces and ports",
            Topic::Limits => "Limits",
            Topic::Settings => "Settings",
            Topic::Paths => "Paths to the other host",
        };
        let mut text = format!("{heading}\n");
        for finding in self.0.iter().filter(|finding| finding.topic == topic) {
            let mark = match finding.level {
                Level::Ok => "ok",
                Level::Unused => "unused",
                Level::Note => "note",
                Level::Warning => "warning",
                Level::Problem => "PROBLEM",
            };
            let (subject, reason) = (printable(&finding.subject), printable(&finding.reason));
            text += &format!("  {mark:<7}  {subject}: {reason}\n");
            if let Some(remedy) = &finding.remedy {
                text += &format!("           -> {}\n", printable(remedy));
            }
        }
        text
    }
}
