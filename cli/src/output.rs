//! Where a command's answer goes: stdout, as text or JSON.

use crate::exit::{Failure, Result};
use crate::text::printable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

/// The version of the JSON documents. It rises when a field changes its meaning or goes away.
const FORMAT_VERSION: u32 = 1;

pub struct Output {
    pub json: bool,
    /// `None` once muted.
    stdout: Option<Box<dyn Write>>,
    /// JSON mode prints one document at most.
    answered: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, stdout: Some(Box::new(io::stdout())), answered: false }
    }

    /// Keeps stdout for the answer, and sends whatever a plugin or a child prints there to stderr.
    pub fn reserve_stdout(&mut self) {
        if let Ok(stdout) = io::stdout().as_fd().try_clone_to_owned() {
            self.stdout = self.stdout.take().map(|_| Box::new(File::from(stdout)) as _);
            // SAFETY: both descriptors are the standard ones, which stay open.
            unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
        }
    }

    /// Drops the answer, where a peer or a report gives it. Failures still reach stderr.
    pub fn mute(&mut self) {
        self.stdout = None;
    }

    pub fn is_muted(&self) -> bool {
        self.stdout.is_none()
    }

    /// Prints to stdout whatever the mode. A reader that has left, such as `head`, is no error.
    pub fn write(&mut self, text: &str) -> Result<()> {
        let Some(stdout) = &mut self.stdout else { return Ok(()) };
        match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::usage(format!("cannot write to stdout: {cause}")))
            }
            _ => Ok(()),
        }
    }

    /// Prints part of the answer for people, which JSON mode leaves out.
    pub fn text(&mut self, text: &str) -> Result<()> {
        if self.json { Ok(()) } else { self.write(text) }
    }

    /// In JSON mode, prints the fields of `answer` and the format's version.
    pub fn document(&mut self, answer: &impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Document<T> {
            version: u32,
            #[serde(flatten)]
            answer: T,
        }
        if !self.json || std::mem::replace(&mut self.answered, true) {
            return Ok(());
        }
        let document = Document { version: FORMAT_VERSION, answer };
        self.write(&(serde_json::to_string_pretty(&document).map_err(Failure::failed)? + "\n"))
    }

    pub fn failure(&mut self, failure: &Failure) {
        note(&failure.message);
        // The message is on stderr already.
        let _ = self.document(&serde_json::json!({ "error": failure.message }));
    }
}

/// Tells the user something on stderr.
pub fn note(message: &str) {
    // There is nowhere left to report a failure to.
    let _ = io::stderr().write_all(format!("weft: {}\n", printable(message)).as_bytes());
}

/// A bar on stderr if that is a terminal, which clears itself when dropped.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}");
    ProgressBar::new(steps as u64)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
